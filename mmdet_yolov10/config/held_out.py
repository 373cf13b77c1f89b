"""Keeps the weights' training images out of validation, or reports them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mmengine.config import Config

from yolov10_runtime.errors import DataError

from ..datasets.annotations import AnnotationTable
from ..datasets.audit.findings import find_leaks, format_finding
from ..datasets.dataset import DatasetSelection
from ..datasets.index import SplitSource, find_source, read_source
from ..datasets.splitting.hold_out import Task, select_held_out
from ..datasets.splitting.split_record import BY_NAME, SplitRecord, encode_held_out, get_checksums
from ..utils.config_tree import STAGES, get_plugin_datasets
from ..weights import Checkpoint
from .change_log import ChangeLog

# Testing decodes a training split for comparison only up to this size, or 5 times the test split's.
_MAX_COMPARED_IMAGES = 2000


def get_initial_record(checkpoint: Checkpoint | None, classes: Sequence[str]) -> SplitRecord:
    """Returns the split record that constrains a run on `classes` that starts from `checkpoint`."""
    if not (checkpoint and checkpoint.split):
        return SplitRecord()
    record = SplitRecord(**checkpoint.split)
    # Version 0.1 recorded no images, so only its classes identify its dataset.
    is_unrelated = record.held_out == BY_NAME and set(classes).isdisjoint(checkpoint.classes or ())
    return SplitRecord() if is_unrelated else record


def _iter_sources(cfg: Config, *stages: str) -> Iterator[tuple[Any, SplitSource]]:
    for node in get_plugin_datasets(cfg, *stages):
        try:
            source = DatasetSelection.from_config(node).find_source()
        except DataError:  # it is raised again if this dataset is ever used
            continue
        yield node, source


def pin_held_out(cfg: Config, record: SplitRecord, task: Task) -> None:
    """Writes the validation images to `held_out` in each dataset with an automatic split.

    Args:
        cfg: The config to modify.
        record: The images that the weights were trained and validated on.
        task: "train", "resume" or "test"; see `select_held_out`.
    """
    keys: dict[object, str] = {}
    for node, source in _iter_sources(cfg, *STAGES):
        if source.holds_out:
            if source.files not in keys:
                labels = read_source(source)
                is_val = select_held_out(labels, source.files, source.held_out, record, task)
                keys[source.files] = encode_held_out(get_checksums(labels)[is_val])
            node.held_out = keys[source.files]


def report_leaks(cfg: Config, stage: str, record: SplitRecord, changes: ChangeLog) -> None:
    """Warns of evaluation images that duplicate training images.

    Args:
        cfg: A config whose `held_out` keys are set.
        stage: "val" or "test". Test images are also compared with the dataset's training split.
        record: The images that the weights were trained on.
        changes: Receives the warnings.
    """
    if stage != "test" and not record.trained:
        return  # the setup hook compares a run's own splits
    for node, source in _iter_sources(cfg, stage):
        if source.name == "train":
            continue
        labels = DatasetSelection.from_config(node).load_labels()
        findings = []
        if len(leaked := np.flatnonzero(np.isin(get_checksums(labels), record.decode_trained()))):
            name = "" if source.name == "all" else f"{source.name} "
            text = f"{len(leaked)} of {len(labels)} {name}images are a copy of a train image"
            findings = [(f"{text} of these weights", list(map(labels.get_path, leaked.tolist())))]
        elif stage == "test" and source.name != "all" and not source.holds_out:
            train = _read_training_split(node, max(_MAX_COMPARED_IMAGES, 5 * len(labels)))
            findings = find_leaks(source.name, labels, "train", train) if train else []
        for finding in findings:
            changes.warn(f"{format_finding(finding)} Scores on them are too high.")


def _read_training_split(node: Any, max_images: int) -> AnnotationTable | None:
    try:
        source = None if node.get("ann_file") else find_source(node.data_root, "train")
        is_small = source is not None and len(source.files.read()) <= max_images
        return read_source(source) if source and is_small else None
    except DataError:  # testing does not need it
        return None
