"""Tiled inference for images that are too large for one forward pass.

Boxes of adjacent tiles are merged if they match within the tiles' overlap. Boxes of the same tile
are never compared, so touching objects stay separate.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, pairwise, product
from typing import NamedTuple

import cv2
import numpy as np

from ..postprocess.masks import InstanceMask
from ..postprocess.selection import Detections
from .boxes import compute_box_areas, compute_pairwise_iou
from .letterbox import PAD_VALUE, STRIDE
from .scale_translate import ScaleTranslate

ONE_PASS_PIXELS, TILE_SIDE = 2304**2, 1536  # these bound the network's memory
REFERENCE_AREA, REFERENCE_MAX_DETECTIONS = 640**2, 300
_MAX_OVERLAP = 192  # pixels
_MIN_MATCH_IOU = 0.5
_TRUNCATION_MARGIN = 6  # pixels; a box this close to a tile's inner edge may be truncated by it
Window = tuple[int, int, int, int]  # x1, y1, x2, y2


class _Tile(NamedTuple):
    window: np.ndarray
    detections: Detections
    start_index: int  # of its first row among the rows of all tiles


def compute_max_detections(shape: tuple[int, ...], minimum: int) -> int:
    """Returns the detection limit for a network input of (height, width) `shape`.

    It is 300 per 640x640 pixels, and at least `minimum`.
    """
    return max(minimum, math.ceil(REFERENCE_MAX_DETECTIONS * shape[0] * shape[1] / REFERENCE_AREA))


def _compute_spans(length: int, side: int) -> list[tuple[int, int, float, float]]:
    """Returns each tile's (start, end, core start, core end) on an axis. Cores partition it."""
    overlap = min(side // 4, _MAX_OVERLAP)
    count = max(math.ceil((length - overlap) / (side - overlap)), 1)
    starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
    core_edges = [-math.inf, *((a + side + b) / 2 for a, b in pairwise(starts)), math.inf]
    return [
        (start, start + side, low, high)
        for start, low, high in zip(starts, core_edges, core_edges[1:])
    ]


def get_tile_windows(size: tuple[int, ...], tile: tuple[int, int]) -> list[Window]:
    """Returns the xyxy tiles of shape `tile` that cover `size`, both (height, width), by rows."""
    spans = product(_compute_spans(size[0], tile[0]), _compute_spans(size[1], tile[1]))
    return [(span_x[0], span_y[0], span_x[1], span_y[1]) for span_y, span_x in spans]


def detect_in_tiles(
    detect: Callable[[list[np.ndarray]], Sequence[Detections]],
    image: np.ndarray,
    size: tuple[int, int],
    tile: tuple[int, int],
    batch_size: int = 1,
) -> Detections:
    """Detects in overlapping tiles. Only one batch of tiles is in memory at a time.

    Args:
        detect: takes up to `batch_size` contiguous (*tile, 3) images, in `get_tile_windows`'
            order, and returns each one's detections in its own pixels.
        image: (height, width, 3). It is tiled as if it had been resized to `size`.
        size, tile: (height, width), in the network's pixels.

    Returns:
        One detection per object, in the pixels of `size`, by descending score.
    """
    detections: list[Detections] = []
    for windows in batched(get_tile_windows(size, tile), batch_size):
        detections += detect([crop_tile(image, size, window) for window in windows])
    return _merge_tiles(detections, size, tile)


def _merge_tiles(
    tile_detections: Sequence[Detections], shape: tuple[int, int], tile: tuple[int, int]
) -> Detections:
    """Maps each tile's boxes to the image, and reduces each group of matching boxes to one."""
    tiles: dict[tuple[int, int], _Tile] = {}
    margins, core_masks, row_count = [], [], 0
    rows, columns = (list(enumerate(_compute_spans(n, side))) for n, side in zip(shape, tile))
    for ((row, span_y), (column, span_x)), detections in zip(
        product(rows, columns), tile_detections, strict=True
    ):
        window, core = np.array([span_x, span_y]).T.reshape(2, 4)
        detections = detections.transform(ScaleTranslate(1, 1, *window[:2].tolist()))
        low, high = window[:2], np.minimum(window[2:], shape[1::-1])
        boxes = detections.boxes.clip(np.tile(low, 2), np.tile(high, 2))
        detections = replace(detections, boxes=boxes).take(compute_box_areas(boxes) > 0)
        centres = (detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2
        core_masks.append(((centres >= core[:2]) & (centres < core[2:])).all(1))
        # Each box's distance to the nearest tile edge that is not an edge of the image.
        margins.append(np.where(np.isinf(core), np.inf, np.abs(detections.boxes - window)).min(1))
        tiles[row, column] = _Tile(window, detections, row_count)
        row_count += len(detections.scores)
    candidates = Detections.concatenate([tile.detections for tile in tiles.values()])
    boxes, scores = candidates.boxes, candidates.scores
    edge_margins = np.concatenate(margins)
    groups = _label_components(row_count, _iter_matches(tiles))

    order = np.lexsort((-edge_margins, groups))  # in each group, the least truncated box first
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    if not row_count:
        return replace(candidates, boxes=boxes.astype(np.float32))
    best, is_complete = order[starts], edge_margins > _TRUNCATION_MARGIN

    def reduce_groups(function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return function.reduceat(values[order], starts)

    union = np.hstack(
        [reduce_groups(np.minimum, boxes[:, :2]), reduce_groups(np.maximum, boxes[:, 2:])]
    )
    merged = replace(
        candidates.take(best),
        boxes=np.where(is_complete[best, None], boxes[best], union).astype(np.float32),
        scores=np.where(is_complete[best], scores[best], reduce_groups(np.maximum, scores)),
    )
    if merged.masks is not None and candidates.masks is not None:
        parts = np.split(candidates.masks[order], starts[1:])
        for index in np.flatnonzero(~is_complete[best]):
            merged.masks[index] = InstanceMask.unite(list(parts[index]))
    # A group needs a box centred in its tile's core, where the tile has the most context, or two
    # complete boxes, whose centres may each lie just outside their own tile's core.
    is_kept = reduce_groups(np.logical_or, np.concatenate(core_masks)) | (
        reduce_groups(np.add, is_complete * 1) > 1
    )
    return merged.take(is_kept).sort_by_score()


def _iter_matches(tiles: dict[tuple[int, int], _Tile]) -> Iterator[tuple[int, int]]:
    """Yields the row index pairs of adjacent tiles that are mutual best matches in the overlap."""
    for (row, column), tile in tiles.items():
        for offset in ((0, 1), (1, -1), (1, 0), (1, 1)):
            if (other := tiles.get((row + offset[0], column + offset[1]))) is None:
                continue
            low = np.tile(np.maximum(tile.window[:2], other.window[:2]), 2)
            high = np.tile(np.minimum(tile.window[2:], other.window[2:]), 2)
            clipped = [t.detections.boxes.clip(low, high) for t in (tile, other)]
            indices, other_indices = (
                np.flatnonzero(compute_box_areas(boxes) > 0) for boxes in clipped
            )
            if len(indices) and len(other_indices):
                iou = compute_pairwise_iou(clipped[0][indices], clipped[1][other_indices])
                iou *= (
                    tile.detections.labels[indices, None] == other.detections.labels[other_indices]
                )
                best_matches, rows = iou.argmax(1), np.arange(len(indices))
                is_mutual = (iou.argmax(0)[best_matches] == rows) & (
                    iou[rows, best_matches] > _MIN_MATCH_IOU
                )
                yield from zip(
                    tile.start_index + indices[is_mutual],
                    other.start_index + other_indices[best_matches[is_mutual]],
                )


def _label_components(count: int, edges: Iterator[tuple[int, int]]) -> np.ndarray:
    """Returns the lowest index in each node's connected component."""
    groups, (first, second) = np.arange(count), np.array(list(edges), int).reshape(-1, 2).T
    while (groups[first] != groups[second]).any():
        np.minimum.at(groups, first, groups[second])
        np.minimum.at(groups, second, groups[first])
    return groups


def compute_tile_shape(shape: tuple[int, ...], side: int, stride: int = STRIDE) -> tuple[int, int]:
    """Returns the smallest tile that covers an image with as few tiles as a side of `side` does.

    Args:
        shape: the image's (height, width) in the network's pixels.
        side: the maximum tile side in pixels, before rounding up to a multiple of `stride`.

    Returns:
        The tile's (height, width).
    """

    def compute_tile_side(length: int) -> int:
        count, overlap = len(_compute_spans(length, side)), min(side // 4, _MAX_OVERLAP)
        return math.ceil((length + (count - 1) * overlap) / count / stride) * stride

    return compute_tile_side(shape[0]), compute_tile_side(shape[1])


def crop_tile(image: np.ndarray, size: tuple[int, int], window: Window) -> np.ndarray:
    """Crops the xyxy `window` from `image` as if that had been resized to (height, width) `size`.

    Returns:
        A new array of the window's size, filled with PAD_VALUE outside the image.
    """
    x1, y1, x2, y2 = window
    if image.shape[:2] == size and x2 <= size[1] and y2 <= size[0]:
        return image[y1:y2, x1:x2].copy()
    step_y, step_x = image.shape[0] / size[0], image.shape[1] / size[1]
    left, top = max(int(x1 * step_x) - 1, 0), max(int(y1 * step_y) - 1, 0)
    region = image[top : int(y2 * step_y) + 2, left : int(x2 * step_x) + 2]
    matrix = np.array(
        [
            [step_x, 0, (x1 + 0.5) * step_x - 0.5 - left],
            [0, step_y, (y1 + 0.5) * step_y - 0.5 - top],
        ]
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    pixels = cv2.warpAffine(region, matrix, (x2 - x1, y2 - y1), None, flags, cv2.BORDER_REPLICATE)
    pixels[size[0] - y1 :] = pixels[:, size[1] - x1 :] = PAD_VALUE
    return pixels
