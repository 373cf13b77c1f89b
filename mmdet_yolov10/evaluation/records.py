"""Converts one data sample's predictions and annotations to NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from yolov10_runtime.geometry.bitmaps import compress_rle
from yolov10_runtime.geometry.boxes import compute_box_areas
from yolov10_runtime.geometry.polygons import encode_polygons
from yolov10_runtime.postprocess.selection import Detections

from ..datasets.annotations import DIFFICULT_AREA
from ..utils.masks import convert_to_compact_masks, parse_segmentation


class GroundTruth(NamedTuple):
    """M annotated objects."""

    boxes: np.ndarray  # (M, 4) xyxy, in source pixels
    labels: np.ndarray  # (M,) class indices
    is_ignored: np.ndarray  # (M,) True for crowd regions and VOC's difficult objects
    areas: np.ndarray  # (M,) in square pixels, for COCO's size ranges

    @property
    def is_crowd(self) -> np.ndarray:
        """(M,) mask of the ignored boxes that match by intersection over the detection's area."""
        return self.is_ignored & (self.areas < DIFFICULT_AREA)


def build_ground_truth(instances: Sequence[Mapping]) -> GroundTruth:
    """Converts MMDetection's `instances` to arrays.

    Args:
        instances: Dicts with `bbox` (xyxy) and `bbox_label`, and optionally `ignore_flag` and
            `area`, which defaults to the box's area.
    """
    boxes = np.array([instance["bbox"] for instance in instances], np.float64).reshape(-1, 4)
    areas = np.array([instance.get("area", np.nan) for instance in instances], np.float64)
    return GroundTruth(
        boxes,
        np.array([instance["bbox_label"] for instance in instances], np.int64),
        np.array([instance.get("ignore_flag", 0) for instance in instances], bool),
        np.where(np.isnan(areas), compute_box_areas(boxes), areas),
    )


def extract_detections(sample: Mapping, with_masks: bool = False) -> Detections:
    """Returns the `pred_instances` of a data sample in dict form, by descending score.

    With `with_masks`, the result has the sample's masks, if there are any.
    """
    instances = sample["pred_instances"]
    boxes, scores, labels = (
        instances[key].numpy(force=True) for key in ("bboxes", "scores", "labels")
    )
    masks = convert_to_compact_masks(instances.get("masks")) if with_masks else None
    return Detections(boxes, scores, labels, masks=masks).sort_by_score()


@dataclass(frozen=True)
class EncodedMasks:
    """One image's masks as compressed COCO RLEs."""

    shape: tuple[int, int]
    detections: list[dict]
    objects: list[dict]
    is_box_only: np.ndarray  # (M,) true for an object without a mask, whose RLE is its box


def encode_masks(masks: np.ndarray, instances: Sequence[Mapping], shape: tuple) -> EncodedMasks:
    """Encodes the detections' InstanceMask objects and the annotations' `mask` at this shape."""
    encoded = {mask: mask.rasterize(shape).encode(shape) for mask in set(masks)}
    objects, is_box_only = [], np.zeros(len(instances), bool)
    for index, instance in enumerate(instances):
        if isinstance(segmentation := instance.get("mask"), dict):
            objects.append(compress_rle(segmentation))
            continue
        polygons = parse_segmentation(segmentation)
        is_box_only[index] = not polygons
        corners = np.take(instance["bbox"], [0, 1, 2, 1, 2, 3, 0, 3])
        objects.append(encode_polygons(polygons or [corners], shape))
    return EncodedMasks(shape, [encoded[mask] for mask in masks], objects, is_box_only)
