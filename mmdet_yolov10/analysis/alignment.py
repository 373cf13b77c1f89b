"""The supervision gap, and the one-to-one positive's rank among the one-to-many positives."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from yolov10_runtime.errors import ConfigError

from ..datasets import YOLOv10Dataset, load_dataset, yolov10_collate
from ..evaluation.plots.charts import create_chart, save_table
from ..models.head.assigner import Positives
from ..models.head.candidates import Candidates
from ..weights import Checkpoint

TOP_K_VALUES = (1, 5, 10)
Assignment = tuple[Candidates, Positives]


def load_letterboxed_dataset(
    path: str, split: str, checkpoint: Checkpoint, imgsz: int | None
) -> YOLOv10Dataset:
    """Loads a split for the checkpoint's classes, letterboxed and without augmentation.

    Args:
        path: The dataset's directory or label file.
        split: The split's name.
        checkpoint: Supplies the classes, and the default for `imgsz`.
        imgsz: The input side in pixels.
    """
    pipeline = [
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations"),
        dict(type="YOLOv10Letterbox", imgsz=imgsz or checkpoint.imgsz or 640),
        dict(type="YOLOv10PackInputs"),
    ]
    return load_dataset(path, split, pipeline, checkpoint.classes)


def _group_targets_by_object(
    candidates: Candidates, positives: Positives
) -> dict[int, dict[int, float]]:
    """Returns each object's {anchor index: target score}, by descending matching metric."""
    order = positives.metrics.argsort(descending=True, stable=True)
    order = order[positives.used[order]]
    pairs = positives.pairs[order]
    columns = (candidates.objects[pairs], candidates.locations[pairs], positives.targets[order])
    targets_by_object: dict[int, dict[int, float]] = defaultdict(dict)
    for object_index, anchor_index, target in zip(*(column.tolist() for column in columns)):
        targets_by_object[object_index][anchor_index] = target
    return targets_by_object


def compare_assignments(one2many: Assignment, one2one: Assignment) -> list[tuple[float, float]]:
    """Compares the two branches' assignments of one batch.

    Returns:
        (supervision gap, rank) for each object that has a one-to-one positive. The rank is that
        anchor's among the object's one-to-many positives, from 1, or inf if it is not one of them.
    """
    one2many_by_object, results = _group_targets_by_object(*one2many), []
    for object_index, one2one_targets in _group_targets_by_object(*one2one).items():
        anchor_index, target = next(iter(one2one_targets.items()))
        one2many_targets = one2many_by_object[object_index]
        gap = target - 2 * one2many_targets.get(anchor_index, 0) + sum(one2many_targets.values())
        results.append(
            (
                gap,
                list(one2many_targets).index(anchor_index) + 1
                if anchor_index in one2many_targets
                else np.inf,
            )
        )
    return results


@torch.no_grad()
def write_report(model: Any, dataset: YOLOv10Dataset, directory: Path) -> str:
    """Writes alignment.csv and alignment.png to `directory`, and returns the table as text.

    Raises:
        ConfigError: If `model` lacks a branch, or assigns no one-to-one positive in `dataset`.
    """
    head = getattr(model, "bbox_head", None)
    if head is None or len(getattr(head, "branches", ())) != 2:
        raise ConfigError("alignment needs a DualAssignHead with both branches.")
    results = []
    for index in tqdm(range(len(dataset)), unit="image", disable=None):
        data = model.data_preprocessor(yolov10_collate([dataset[index]]))
        targets = [sample.gt_instances for sample in data["data_samples"]]
        results += compare_assignments(*head.assign(model(data["inputs"]), targets))
    if not results:
        raise ConfigError("No object has a one-to-one positive. Has this model been trained?")
    gaps, ranks = np.array(results).T
    fractions = {f"top {k}": float((ranks <= k).mean()) for k in TOP_K_VALUES}
    with create_chart(directory / "alignment.png", 10, 4, columns=2) as (rank_axes, gap_axes):
        rank_axes.bar_label(rank_axes.bar(list(fractions), list(fractions.values())), fmt="%.3f")
        rank_axes.set(
            title="One-to-one positive's rank in one-to-many", ylabel="fraction of objects"
        )
        gap_axes.hist(gaps, bins=40)
        gap_axes.set(title="Supervision gap", xlabel="gap", ylabel="objects")
    rows = [
        ("objects", len(gaps)),
        ("mean supervision gap", float(gaps.mean())),
        *fractions.items(),
    ]
    return save_table(directory / "alignment.csv", [("measure", "value"), *rows])
