"""Reads and writes a sample's targets under mmdet's contract: they are in the pixels of `img`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.polygons import clip_polygon

from ...utils.masks import Polygons, build_masks, extract_polygons, parse_segmentation
from ..annotations import EMPTY_POLYGON, join_parts, split_polygons

_READ_ONLY_MESSAGE = (
    "After a YOLOv10 transform, `instances` is a read-only view. Change `gt_bboxes`, "
    "`gt_bboxes_labels` and `gt_ignore_flags` instead, or move your transform before the loader."
)


class _ReadOnlyInstance(dict):
    """An element of `instances` that rejects assignments, which would have no effect."""

    def __setitem__(self, key: str, value: Any) -> None:
        raise ConfigError(_READ_ONLY_MESSAGE)

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)  # copies are mutable

    def __missing__(self, key: str) -> Any:
        if key == "mask":  # LoadAnnotations(with_mask=True)
            raise ConfigError(
                "LoadAnnotations cannot load masks after a YOLOv10 transform. Put it before, or "
                "use YOLOv10LoadImage(with_mask=True)."
            )
        raise KeyError(key)


@dataclass(frozen=True, eq=False)
class Targets(Sequence):
    """A sample's objects as arrays.

    It is also a lazy, read-only `instances` list in the pixels of `img`, so that a later
    LoadAnnotations reloads the current boxes.
    """

    boxes: np.ndarray  # (n, 4) x1, y1, x2, y2
    labels: np.ndarray  # (n,) int64
    ignore_flags: np.ndarray  # (n,) bool
    polygons: Sequence[np.ndarray] = ()  # n arrays (see `join_polygons`), or empty
    scale: tuple[float, float] = (1, 1)  # (x, y) from `boxes` and `polygons` to the pixels of `img`
    mask_type: type | None = None  # of `gt_masks`; None if the polygons only refine the boxes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return _ReadOnlyInstance(
            bbox=(self.boxes[index] * (self.scale * 2)).tolist(),
            bbox_label=int(self.labels[index]),
            ignore_flag=int(self.ignore_flags[index]),
        )

    def get_image_boxes(self) -> np.ndarray:
        """Return a new (n, 4) float32 array in the pixels of `img`."""
        boxes = self.boxes if self.scale == (1, 1) else self.boxes * (self.scale * 2)
        return boxes.astype(np.float32)

    def get_image_polygons(self) -> list[Polygons]:
        """Return each object's polygons in the pixels of `img`."""
        return [split_polygons(points * self.scale) for points in self.polygons]

    def rescale(self, old_shape: Sequence[int], new_shape: Sequence[int]) -> "Targets":
        """Return the targets after `img` is resized between these (height, width) shapes."""
        if old_shape[:2] == new_shape[:2]:
            return self
        scale_x = self.scale[0] * (new_shape[1] / old_shape[1])
        scale_y = self.scale[1] * (new_shape[0] / old_shape[0])
        return replace(self, scale=(scale_x, scale_y))

    def drop_ignored(self) -> "Targets":
        """Return the targets without crowd and ignored regions."""
        return self.select(~self.ignore_flags) if np.count_nonzero(self.ignore_flags) else self

    def select(self, mask: np.ndarray) -> "Targets":
        """Return the targets for which the (n,) boolean `mask` is true."""
        polygons = list(compress(self.polygons, mask))
        columns = (self.boxes[mask], self.labels[mask], self.ignore_flags[mask])
        return Targets(*columns, polygons, self.scale, self.mask_type)


def validate_no_seg_map(results: dict, transform: object) -> None:
    """Raise ConfigError if the sample has a semantic map, which `transform` would misalign."""
    if "gt_seg_map" in results:
        raise ConfigError(
            f"{type(transform).__name__} supports instance masks (with_mask=True), but not "
            "semantic maps (with_seg=True)."
        )


def crop_polygons(points: np.ndarray, box: Sequence[float]) -> np.ndarray:
    """Return the part of an object's joined polygons that lies in an x1, y1, x2, y2 `box`."""
    if not ((points < box[:2]).any() or (points > box[2:]).any()):
        return points
    return join_parts([clip_polygon(part, box) for part in split_polygons(points)])


def get_targets(results: dict, transform: object, mask_type: type | None = None) -> Targets:
    """Return the sample's `gt_bboxes` and `gt_masks`, or its `instances` if they are not loaded.

    Args:
        results: A pipeline's sample dict.
        transform: The caller, for error messages.
        mask_type: If set, the masks of `instances` are loaded, to become `gt_masks` of this class.

    Raises:
        ConfigError: The sample has a semantic map, or its `instances` no longer match `img`.
    """
    validate_no_seg_map(results, transform)
    targets = _get_box_targets(results, transform, mask_type)
    if (masks := results.get("gt_masks")) is None:
        return targets
    polygons = list(map(join_parts, extract_polygons(masks)))
    columns = (targets.get_image_boxes(), targets.labels, targets.ignore_flags)
    return Targets(*columns, polygons, mask_type=type(masks))


def _get_box_targets(results: dict, transform: object, mask_type: type | None) -> Targets:
    targets = results.get("instances", ())
    if not isinstance(targets, Targets):
        if "ori_instances" in results:
            raise ConfigError(_READ_ONLY_MESSAGE)
        targets = _parse_instances(targets, mask_type)
    elif "gt_bboxes" not in results:
        return targets
    is_warped = "homography_matrix" in results or "letterbox" in results
    if "gt_bboxes" not in results:
        shape = results["img"].shape[:2] if "img" in results else None
        if is_warped or (shape and shape != tuple(results.get("ori_shape", shape))):
            raise ConfigError(
                f"A transform before {type(transform).__name__} moved the pixels while no boxes "
                "were loaded. Put LoadAnnotations directly after the image's loader."
            )
        return targets
    boxes, labels = results["gt_bboxes"], results["gt_bboxes_labels"]
    boxes = boxes if isinstance(boxes, np.ndarray) else get_box_tensor(boxes).numpy()
    ignore_flags = np.asarray(results.get("gt_ignore_flags", np.zeros(len(boxes))), bool)
    if is_warped or not np.array_equal(boxes, targets.get_image_boxes()):
        return Targets(boxes, labels, ignore_flags)  # no builtin transform moves the polygons
    return replace(targets, labels=labels, ignore_flags=ignore_flags)


def set_image_and_targets(
    results: dict, image: np.ndarray, targets: Targets, lazy: bool = False
) -> None:
    """Set `img` and every key that holds targets. The dataset's list moves to `ori_instances`.

    Args:
        results: A pipeline's sample dict, which is modified.
        image: (H, W, 3) BGR pixels.
        targets: The objects, whose `scale` maps them to `image`.
        lazy: Omit `gt_bboxes` and `gt_masks`, because the next transform calls `get_targets`.
    """
    results.setdefault("ori_instances", results.get("instances"))
    results.update(img=image, img_shape=image.shape[:2], instances=targets)
    if lazy:
        results.pop("gt_bboxes", None)
        results.pop("gt_masks", None)
        return
    if targets.mask_type:
        polygons = targets.get_image_polygons()
        results["gt_masks"] = build_masks(polygons, image.shape, targets.mask_type)
    results.update(
        gt_bboxes=HorizontalBoxes(torch.from_numpy(targets.get_image_boxes()), clone=False),
        gt_bboxes_labels=targets.labels.copy(),
        gt_ignore_flags=targets.ignore_flags.copy(),
    )


def _parse_instances(instances: Sequence[dict], mask_type: type | None) -> Targets:
    """Convert mmdet's list of instance dicts to arrays."""
    return Targets(
        np.array([instance["bbox"] for instance in instances], np.float64).reshape(-1, 4),
        np.array([instance["bbox_label"] for instance in instances], np.int64),
        np.array([instance.get("ignore_flag", 0) for instance in instances], bool),
        [_get_polygon(instance, bool(mask_type)) for instance in instances],
        mask_type=mask_type,
    )


def _get_polygon(instance: dict, decodes_rle: bool) -> np.ndarray:
    mask = instance.get("mask")
    if isinstance(mask, list) or (mask and decodes_rle):
        return join_parts(parse_segmentation(mask))
    return instance.get("polygon", EMPTY_POLYGON)
