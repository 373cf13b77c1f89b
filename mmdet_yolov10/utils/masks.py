"""Converts between MMDetection's mask classes and this package's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.structures.mask import BitmapMasks, PolygonMasks

from yolov10_runtime.geometry.bitmaps import compress_rle, crop_bitmap, decode_rle
from yolov10_runtime.geometry.polygons import rasterize_polygons, trace_polygons
from yolov10_runtime.masks import Masks
from yolov10_runtime.postprocess.masks import InstanceMask, build_mask_array

# The polygon of an object that has only a box. MMDetection needs three points, and ignores an
# object without any.
POINT_POLYGON = (0.0,) * 6
type Polygons = list[np.ndarray]  # one object's parts, each (points, 2)


def parse_segmentation(segmentation: Any) -> Polygons:
    """Returns the polygons of a COCO `segmentation`: flat x, y sequences, an RLE, or None."""
    if isinstance(segmentation, dict):
        return trace_polygons(decode_rle(compress_rle(segmentation)))
    parts = (part for part in segmentation or () if len(part) >= 6 and len(part) % 2 == 0)
    polygons = (np.reshape(part, (-1, 2)) for part in parts)
    return [points for points in polygons if (points != points[0]).any()]


def extract_polygons(masks: BitmapMasks | PolygonMasks) -> list[Polygons]:
    """Returns each object's polygons, which cover the same pixels; none for an empty mask."""
    if isinstance(masks, PolygonMasks):
        return [parse_segmentation(parts) for parts in masks.masks]
    return [trace_polygons(crop_bitmap(bitmap)) for bitmap in masks.masks]


def build_masks(objects: Sequence[Polygons], shape: Sequence[int], mask_type: type) -> Any:
    """Returns `objects` as a `mask_type`, BitmapMasks or PolygonMasks, of this (height, width)."""
    height, width = shape[:2]
    if issubclass(mask_type, PolygonMasks):
        flat = [
            [part.flatten() for part in parts] or [np.array(POINT_POLYGON)] for parts in objects
        ]
        return PolygonMasks(flat, height, width)
    masks = BitmapMasks(np.zeros((len(objects), height, width), np.uint8), height, width)
    for mask, parts in zip(masks.masks, objects):
        bitmap = rasterize_polygons(parts, shape)
        mask[bitmap.region] = bitmap.pixels
    return masks


def convert_to_compact_masks(masks: Any) -> np.ndarray | None:
    """Returns `masks`, a Masks or an (n, height, width) tensor, as InstanceMask objects."""
    if masks is None or isinstance(masks, Masks):
        return None if masks is None else masks.items
    bitmaps = map(crop_bitmap, masks.numpy(force=True))
    return build_mask_array(map(InstanceMask.from_bitmap, bitmaps))
