"""Decides, for each class, whether training needs tiles, whole images or both, and how many."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from yolov10_runtime.errors import format_truncated_list
from yolov10_runtime.geometry.boxes import compute_box_areas
from yolov10_runtime.geometry.scales import MAX_TILE_OBJECT_RATIO

from .annotations import AnnotationTable

TILED_IMGSZ = 320  # for the same pixel count, small tiles give more optimizer steps
# Square roots of box areas in the network's input, in pixels.
_FINEST_STRIDE, _SMALL_SIDE, _TARGET_SIDE = 8, 16, 20
_MIN_SUBSTRIDE_FRACTION = 0.25  # of a class's boxes; requires tiles whatever the median is
_MIN_SMALL_BOX_COUNT = 10  # fewer may be annotation errors
_MIN_SCALE_GAIN = 1.5
_DEFAULT_IMGSZ, _MIN_SMALL_CLASS_FRACTION = 640, 0.25
_LARGE_PERCENTILE = 98  # of a class's box sides; larger ones are outliers
_COVERAGE = 0.65  # an epoch's tiles, as a fraction of the images' area
_TILES_PER_WHOLE_IMAGE, _MAX_WHOLE_IMAGE_COUNT = 4, 8


class TileChoice(NamedTuple):
    """The tile side in source pixels (None for whole images), and one log line with the reason."""

    tile: int | None
    reason: str


class _SmallClass(NamedTuple):
    """The box size of a class that needs tiles. Tuples sort by `side`."""

    side: float  # the median of its small boxes, in source pixels
    fitted_side: float  # the same without tiles, in the network's pixels
    scale: float  # from source pixels to the network's, with tiles


def compute_long_sides(boxes: np.ndarray) -> np.ndarray:
    """Return the longer side (n,) of each (x1, y1, x2, y2) box."""
    return (boxes[:, 2:] - boxes[:, :2]).max(1)


def group_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices into the (n,) non-negative `labels` of each distinct label, in order."""
    # NumPy sorts narrow integers by radix, in linear time.
    order = np.argsort(labels.astype(np.min_scalar_type(labels.max(initial=0))), kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


def _iter_class_rows(table: AnnotationTable) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the label and the non-crowd box indices of each class that has any."""
    rows = np.flatnonzero(~table.is_crowd)
    for group in group_by_label(table.labels[rows]):
        yield int(table.labels[rows[group[0]]]), rows[group]


def choose_tile(table: AnnotationTable, imgsz: int, tiled_imgsz: int) -> TileChoice:
    """Choose a tile side that enlarges the classes that are too small at `imgsz`.

    Args:
        table: The training annotations.
        imgsz: The network's input size without tiles.
        tiled_imgsz: The network's input size with tiles.

    Returns:
        The tile side in source pixels, or None if no class gains enough, and the reason.
    """
    small_classes = _find_small_classes(table, imgsz, tiled_imgsz)
    if imgsz < _DEFAULT_IMGSZ:
        # A low imgsz is chosen for speed, which tiles would undo for the sake of a few classes.
        box_counts = np.bincount(table.labels[~table.is_crowd])
        if (
            len(small_classes) < _MIN_SMALL_CLASS_FRACTION * np.count_nonzero(box_counts)
            and 2 * box_counts[list(small_classes)].sum() < box_counts.sum()
        ):
            at_default = _find_small_classes(table, _DEFAULT_IMGSZ, _DEFAULT_IMGSZ)
            small_classes = {
                label: small_class
                for label, small_class in small_classes.items()
                if label in at_default
            }
    if not small_classes:
        return TileChoice(None, f"No class needs tiles at imgsz {imgsz}: training on whole images.")
    smallest = min(small_classes.values())
    tile = max(round(tiled_imgsz / smallest.scale / 32) * 32, tiled_imgsz)
    names = format_truncated_list((table.classes[label] for label in small_classes), 1)
    return TileChoice(
        tile,
        f"Boxes of {names} are {smallest.fitted_side:.0f} px at imgsz {imgsz}: training on "
        f"{tile} px tiles at imgsz {tiled_imgsz} (see --tile).",
    )


def _find_small_classes(
    table: AnnotationTable, imgsz: int, tiled_imgsz: int
) -> dict[int, _SmallClass]:
    """Return, by label, the classes that are too small at `imgsz` and that tiles would enlarge."""
    sides, long_sides = np.sqrt(compute_box_areas(table.boxes)), compute_long_sides(table.boxes)
    image_sides = table.shapes.max(1)[table.image_indices]
    fitted_sides = sides * imgsz / image_sides
    min_count = min(_MIN_SMALL_BOX_COUNT, np.count_nonzero(~table.is_crowd) / 2)
    medians, max_scale = {}, 1.0
    for label, rows in _iter_class_rows(table):
        small_rows = rows[fitted_sides[rows] < _SMALL_SIDE]
        if len(small_rows) >= min_count and (
            2 * len(small_rows) >= len(rows)
            or np.mean(fitted_sides[rows] < _FINEST_STRIDE) >= _MIN_SUBSTRIDE_FRACTION
        ):
            medians[label] = np.median(sides[small_rows]), np.median(fitted_sides[small_rows])
        # Objects that are too small for the whole-image pass must fit a tile.
        tiled_rows = rows[long_sides[rows] * tiled_imgsz / image_sides[rows] < _SMALL_SIDE]
        if len(tiled_rows):
            largest = np.percentile(long_sides[tiled_rows], _LARGE_PERCENTILE)
            max_scale = min(max_scale, MAX_TILE_OBJECT_RATIO * tiled_imgsz / largest)
    return {
        label: _SmallClass(side, fitted_side, scale)
        for label, (side, fitted_side) in medians.items()
        if (scale := min(_TARGET_SIDE / side, max_scale)) * side >= _MIN_SCALE_GAIN * fitted_side
    }


def find_large_classes(table: AnnotationTable, tile: int) -> list[str]:
    """Return the classes with objects that are too large for tiles of `tile` source pixels."""
    # An image that fits one tile is never cropped.
    is_large = compute_long_sides(table.boxes) > MAX_TILE_OBJECT_RATIO * tile
    is_large &= table.shapes.max(1)[table.image_indices] > tile
    return [
        table.classes[label]
        for label, rows in _iter_class_rows(table)
        if np.mean(is_large[rows]) > 1 - _LARGE_PERCENTILE / 100
    ]


def count_samples(
    shapes: np.ndarray,
    boxes: np.ndarray,
    image_indices: np.ndarray,
    tile: int,
    whole_image_pass: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Count each image's training samples per epoch.

    Tiles cover most of an image, but are few if it has few objects. An image without large objects
    is still sampled whole once, as background for the whole-image pass.

    Args:
        shapes: (N, 2) image heights and widths.
        boxes: (M, 4) x1, y1, x2, y2 in source pixels.
        image_indices: (M,) indices into `shapes`.
        tile: The tile side in source pixels.
        whole_image_pass: Whether whole images are sampled too.

    Returns:
        The (N,) tile counts and the (N,) whole-image counts.
    """
    is_large = whole_image_pass & (compute_long_sides(boxes) > MAX_TILE_OBJECT_RATIO * tile)
    small_counts, large_counts = (
        np.bincount(image_indices[mask], minlength=len(shapes)) for mask in (~is_large, is_large)
    )
    covering_counts = (_COVERAGE * np.maximum(shapes / tile, 1).prod(1)).round()
    tile_counts = np.minimum(covering_counts, 4 * small_counts + 2).clip(1).astype(int)
    whole_counts = np.minimum(-(-tile_counts // _TILES_PER_WHOLE_IMAGE), _MAX_WHOLE_IMAGE_COUNT)
    return tile_counts, np.where(large_counts, whole_counts, int(whole_image_pass))
