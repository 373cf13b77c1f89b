"""Counts each class's training targets after the real pipeline, on a bounded number of samples."""

import copy
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
from mmdet.structures import DetDataSample

from yolov10_runtime.errors import DataError, format_truncated_list

from ...utils.random_state import isolate_random_state
from ...utils.wrappers import get_metainfo, iter_transforms, unwrap_datasets
from ..dataset import YOLOv10Dataset
from ..tile_planning import compute_long_sides, group_by_label
from ..transforms import YOLOv10LoadImage

# The limits at `effort=1`. None is a time, so that the result does not depend on the machine.
_MAX_SAMPLES, _MAX_DECODED_PIXELS, _MAX_SCANNED_IMAGES = 96, 16_000_000, 500
_RANDOM_SAMPLE_FRACTION = 0.25  # of those limits; the rest probes the classes that were missed
_PROBE_SAMPLES = 32  # per class
_MAX_MEASURED_BOXES = 256  # per class
_MIN_PROBES = 3  # classes that are probed even if very large images exhaust the limits
_PROBE_QUANTILES = np.array([0.5, 1, 0.75, 0])  # of a class's box sizes


@dataclass
class TargetAudit:
    """The result of `audit_targets`.

    Attributes:
        classes: The dataset's class names.
        sample_count: The number of samples that were run through the pipeline.
        target_counts: The number of targets in those samples, by label.
        lost_labels: The labels that have boxes but never yield a target. A label in neither
            collection has no box or was not sampled.
    """

    classes: Sequence[str]
    sample_count: int = 0
    target_counts: Counter[int] = field(default_factory=Counter)
    lost_labels: list[int] = field(default_factory=list)

    def get_class_name(self, label: int) -> str:
        """Return the name of `label`, or its number if the dataset does not name it."""
        return self.classes[label] if label < len(self.classes) else str(label)

    def format_summary(self) -> str:
        """Return one log line with the three lowest target counts."""
        rows = sorted(self.target_counts.items(), key=lambda row: row[1])
        counts = format_truncated_list(
            (f"{self.get_class_name(label)} {count}" for label, count in rows), 3
        )
        unchecked_count = len(self.classes) - len(rows) - len(self.lost_labels)
        suffix = f" {unchecked_count} class(es) were not sampled." if unchecked_count > 0 else ""
        return f"Targets in {self.sample_count} training samples: {counts or 'none'}.{suffix}"

    def format_finding(self) -> str | None:
        """Return the message that names the lost classes, or None if there are none."""
        if not self.lost_labels:
            return None
        names = format_truncated_list(map(self.get_class_name, self.lost_labels))
        return (
            f"The training pipeline leaves no targets of {names}, so they cannot be learned. "
            "Their boxes are too small at this imgsz (use --tile N or a larger --imgsz), too "
            "large for a tile (use whole_image_pass=True), or dropped by a transform"
        )

    def validate_targets(self) -> None:
        """Raise DataError if a class is lost and no other class has a target."""
        if self.lost_labels and not self.target_counts:
            raise DataError(f"{self.format_finding()}.")


def audit_targets(dataset: Any, effort: int = 1) -> TargetAudit:
    """Count the targets of each class in samples from a copy of the training pipeline.

    Random samples come first. Each class that they miss is then probed with images that contain it,
    without the other classes' boxes, so that a rare class is not mistaken for a lost one. No random
    or transform state changes.

    Args:
        dataset: Any mmdet dataset or dataset wrapper.
        effort: Multiplies the limits on samples and on decoded pixels.

    Returns:
        The counts, and the classes that the pipeline loses.
    """
    audit = TargetAudit(get_metainfo(dataset).get("classes") or ())
    inner_datasets = list(filter(len, unwrap_datasets(dataset)))
    lost_labels = set()
    with isolate_random_state():
        for inner_dataset in inner_datasets:
            try:
                pipeline = copy.deepcopy(inner_dataset.pipeline)
            except TypeError:  # a custom transform holds a lock or an open file
                continue
            sampler = _PipelineSampler(inner_dataset, pipeline, audit, effort / len(inner_datasets))
            sampler.count_random_samples()
            probes = _find_probe_indices(inner_dataset, effort).items()
            missing = (probe for probe in probes if probe[0] not in audit.target_counts)
            for probe_count, (label, indices) in enumerate(missing):
                if probe_count >= _MIN_PROBES and not sampler.has_budget():
                    break
                if sampler.is_class_lost(label, indices):
                    lost_labels.add(label)
    audit.lost_labels = sorted(lost_labels - set(audit.target_counts))
    return audit


class _PipelineSampler:
    """A private copy of one dataset's pipeline, which adds its targets to `audit`."""

    def __init__(self, dataset: Any, pipeline: Any, audit: TargetAudit, effort: float) -> None:
        self.dataset, self.pipeline, self.audit, self.effort = dataset, pipeline, audit, effort
        self.sample_count, self.decoded_pixels, self.decoded_paths = 0, 0, set[str]()
        self.has_cache = self.has_unknown_output = False
        for transform in iter_transforms(self.pipeline):
            if isinstance(transform, YOLOv10LoadImage):
                transform.cache_mb = math.inf  # the pixel limit bounds it
                self.has_cache = True

    def has_budget(self, fraction: float = 1) -> bool:
        """Return whether less than `fraction` of the sample and pixel limits has been used."""
        return (
            self.sample_count < fraction * self.effort * _MAX_SAMPLES
            and self.decoded_pixels < fraction * self.effort * _MAX_DECODED_PIXELS
        )

    def count_random_samples(self) -> None:
        """Count random samples. Past the pixel limit, it reuses the cached images."""
        sample_count = math.ceil(_RANDOM_SAMPLE_FRACTION * self.effort * _MAX_SAMPLES)
        indices: list[int] = []
        for _ in range(sample_count):
            if self.has_budget(_RANDOM_SAMPLE_FRACTION):
                indices.append(np.random.randint(len(self.dataset)))
                self.count_targets(indices[-1])
            elif self.has_cache:
                self.count_targets(random.choice(indices))

    def count_targets(self, index: int, only_label: int | None = None) -> None:
        """Run sample `index` through the pipeline, optionally with only one label's boxes."""
        info = self.dataset.get_data_info(index)
        if only_label is not None:
            info["instances"] = [
                instance for instance in info["instances"] if instance["bbox_label"] == only_label
            ]
        if not (self.has_cache and info.get("img_path") in self.decoded_paths):
            self.decoded_pixels += info.get("height", 0) * info.get("width", 0)
            self.decoded_paths.add(info.get("img_path"))
        self.sample_count += 1
        self.audit.sample_count += 1
        labels = _get_target_labels(self.pipeline(info))
        self.has_unknown_output |= labels is None
        self.audit.target_counts.update(labels or ())

    def is_class_lost(self, label: int, indices: list[int]) -> bool:
        """Return whether samples of `indices`, with only `label`'s boxes, never yield a target."""
        for transform in iter_transforms(self.pipeline):
            if hasattr(transform, "start_epoch"):  # so that every mosaic tile has `label`
                transform.start_epoch(closed=False, batch_size=1)
        for index in islice(cycle(indices), _PROBE_SAMPLES):
            self.count_targets(index, label)
            if label in self.audit.target_counts or self.has_unknown_output:
                return False
        return True


def _get_target_labels(sample: Any) -> list[int] | None:
    """Return a sample's target labels, or None for an unknown format such as MultiBranch's."""
    if sample is None:
        return []
    if isinstance(sample.get("data_samples"), DetDataSample):
        instances = sample["data_samples"].get("gt_instances")
        return instances.labels.tolist() if instances and "labels" in instances else []
    if "gt_bboxes_labels" not in sample:
        return None
    labels = np.asarray(sample["gt_bboxes_labels"])  # a dataset wrapper packs it later
    return labels[~np.asarray(sample.get("gt_ignore_flags", labels < 0), bool)].tolist()


def _find_probe_indices(dataset: Any, effort: int) -> dict[int, list[int]]:
    """Return, by label, dataset indices that span the class's box sizes from the median out.

    The classes with the most extreme sizes come first, as those are what a pipeline loses.
    """
    indices, labels, boxes = _get_box_columns(dataset, effort)
    groups = []  # (median side, rows by size)
    for rows in group_by_label(labels):
        rows = rows[:: math.ceil(len(rows) / _MAX_MEASURED_BOXES)]
        sides = compute_long_sides(boxes[rows])
        groups.append((np.sort(sides)[len(rows) // 2], rows[sides.argsort()]))
    groups.sort(key=lambda group: group[0])
    probes = {}
    for _, rows in islice(chain.from_iterable(zip(groups, reversed(groups))), len(groups)):
        probe_rows = rows[(_PROBE_QUANTILES * (len(rows) - 1)).astype(int)]
        probes[int(labels[rows[0]])] = indices[probe_rows].tolist()
    return probes


def _get_box_columns(dataset: Any, effort: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the dataset index, label and coordinates of the non-crowd boxes, or of a subset."""
    if isinstance(dataset, YOLOv10Dataset):
        table, image_to_index = dataset.labels, np.full(len(dataset.labels), -1)
        image_to_index[dataset.data_list] = np.arange(len(dataset))
        indices = image_to_index[table.image_indices]
        rows = np.flatnonzero((indices >= 0) & ~table.is_crowd)
        return indices[rows], table.labels[rows], table.boxes[rows]
    stride = math.ceil(len(dataset) / (effort * _MAX_SCANNED_IMAGES))
    boxes = np.array(
        [
            (index, instance["bbox_label"], *instance["bbox"])
            for index in range(0, len(dataset), stride)
            for instance in dataset.get_data_info(index).get("instances") or ()
            if not instance.get("ignore_flag")
        ]
    ).reshape(-1, 6)
    return boxes[:, 0].astype(int), boxes[:, 1].astype(int), boxes[:, 2:]
