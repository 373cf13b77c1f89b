"""Merges the detections of the tile scale with those of the whole-image pass.

Sizes are box long sides as fractions of the tile side. Training uses the same two limits.
"""

from typing import Any

import numpy as np

from ..postprocess.selection import Detections

MAX_TILE_OBJECT_RATIO = 0.75  # a larger object is truncated in most training tiles
MIN_WHOLE_OBJECT_RATIO = MAX_TILE_OBJECT_RATIO / 2  # a smaller one is left to the tile scale
_DUPLICATE_IOU, _FRAGMENT_OVERLAP = 0.5, 0.7
_LARGE_OBJECT_WEIGHT = 2  # multiplies a large object's whole-image score in comparisons


def compute_scale_masks(
    tiled: Detections, whole: Detections, tile: float, xp: Any = np
) -> tuple[Any, Any]:
    """Selects one detection per object from the two passes.

    A duplicate loses to the higher score. A large whole-image detection also removes the
    fragments of its object from `tiled`, but not the small objects in front of it.

    Args:
        tiled, whole: the two passes, in the same pixels. Fields may have leading batch dimensions.
        tile: the tile side in those pixels.
        xp: `numpy` or `torch`, so that end-to-end exports trace this same function.

    Returns:
        The boolean masks (..., n) of the detections to keep from `tiled` and from `whole`.
    """

    def measure_boxes(low: Any, high: Any) -> tuple[Any, Any]:
        sides = (high - low).clip(min=0)
        return sides[..., 0] * sides[..., 1], xp.maximum(sides[..., 0], sides[..., 1]) / tile

    # Rows are tiled detections, and columns are whole-image detections.
    rows, columns = tiled.boxes[..., :, None, :], whole.boxes[..., None, :, :]
    row_scores, column_scores = tiled.scores[..., :, None], whole.scores[..., None, :]
    row_areas, row_sizes = measure_boxes(rows[..., :2], rows[..., 2:])
    column_areas, column_sizes = measure_boxes(columns[..., :2], columns[..., 2:])
    intersections, _ = measure_boxes(
        xp.maximum(rows[..., :2], columns[..., :2]), xp.minimum(rows[..., 2:], columns[..., 2:])
    )
    is_eligible = column_sizes >= MIN_WHOLE_OBJECT_RATIO
    is_comparable = is_eligible & (tiled.labels[..., :, None] == whole.labels[..., None, :])
    is_duplicate = is_comparable & (
        intersections > _DUPLICATE_IOU * (row_areas + column_areas - intersections)
    )
    is_fragment = (intersections > _FRAGMENT_OVERLAP * row_areas) & (
        row_sizes >= MIN_WHOLE_OBJECT_RATIO
    )
    is_dominant = (column_sizes > MAX_TILE_OBJECT_RATIO) & (
        _LARGE_OBJECT_WEIGHT * column_scores >= row_scores
    )
    is_replaced = is_duplicate & (is_dominant | (column_scores > row_scores))
    keep_tiled = ~(is_replaced | (is_comparable & is_fragment & is_dominant)).any(-1)
    return keep_tiled, is_eligible[..., 0, :] & ~(is_duplicate & keep_tiled[..., None]).any(-2)


def merge_scales(tiled: Detections, whole: Detections, tile: float) -> Detections:
    """Merges one image's tile-scale and whole-image detections into one per object.

    Args:
        tiled, whole: the two passes, in the same pixels.
        tile: the tile side in those pixels.

    Returns:
        The rows that `compute_scale_masks` keeps, by descending score.
    """
    # Smaller boxes can be neither duplicates nor fragments. This bounds the pairwise arrays.
    sides = (tiled.boxes[:, 2:] - tiled.boxes[:, :2]).max(1)
    keep_tiled = sides < _DUPLICATE_IOU * MIN_WHOLE_OBJECT_RATIO * tile
    candidates = np.flatnonzero(~keep_tiled)
    keep_tiled[candidates], keep_whole = compute_scale_masks(tiled.take(candidates), whole, tile)
    return Detections.concatenate([tiled.take(keep_tiled), whole.take(keep_whole)]).sort_by_score()
