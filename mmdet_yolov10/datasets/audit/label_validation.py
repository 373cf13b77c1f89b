"""Drops invalid images and boxes, and rejects a split that has too many."""

from dataclasses import replace

import numpy as np

from yolov10_runtime.errors import DataError
from yolov10_runtime.geometry.boxes import compute_box_areas

from ..annotations import AnnotationTable
from ..cache import memoize_in_index
from ..formats.coco import CocoSplit
from ..formats.discovery import Split
from ..formats.yolo import YoloSplit
from .image_metadata import measure_images

_DUPLICATE_BOX = "the same box is listed twice"
_TRUNCATED = "JPEG file(s) are truncated; the part that decodes is used"


@memoize_in_index
def read_validated_split(split: Split) -> AnnotationTable:
    """Read a split, decode its images, and drop the invalid items.

    Returns:
        The table with boxes in pixels, clipped to their images, and with `shapes`, `areas`,
        `digests` and `thumbnails` set. `skipped_items` lists what was dropped.

    Raises:
        DataError: The split cannot be parsed, has no targets, uses the wrong box convention, or has
            too many invalid items.
    """
    table = _drop_invalid_images(split.read(), split)
    if isinstance(split, YoloSplit):
        table = _convert_to_pixels(table)
    else:
        _validate_box_convention(table, split)
    table = _drop_invalid_boxes(table, split)
    _validate_error_rate(table, split)
    return table


def _drop_invalid_images(table: AnnotationTable, split: Split) -> AnnotationTable:
    """Drop images that are unreadable or differ from their declared size; add the metadata."""
    metadata, errors = measure_images(split, table.paths)
    declared, shapes = table.shapes, metadata["shape"].copy()
    for index in np.flatnonzero((declared > 0).all(1) & (declared != shapes).any(1)).tolist():
        (height, width), (declared_height, declared_width) = shapes[index], declared[index]
        is_transposed = (height, width) == (declared_width, declared_height)
        cause = "labelled without its EXIF rotation" if is_transposed else "resized"
        errors.setdefault(
            index,
            f"{table.get_path(index)} is {width}x{height}, but {split} declares "
            f"{declared_width}x{declared_height}: was it {cause}?",
        )
    keep_mask = np.ones(len(table), bool)
    keep_mask[list(errors)] = False
    skipped_items = [*table.skipped_items, *(("image", errors[index]) for index in sorted(errors))]
    truncated = np.flatnonzero(metadata["is_truncated"] & keep_mask).tolist()
    notes = [*table.notes, *((_TRUNCATED, table.get_path(index)) for index in truncated)]
    table = replace(table, shapes=shapes, skipped_items=skipped_items, notes=notes)
    table.digests, table.thumbnails = metadata["digest"], metadata["thumbnail"]
    return _merge_duplicate_images(table.take_images(keep_mask))


def _merge_duplicate_images(table: AnnotationTable) -> AnnotationTable:
    """Merge the entries of an image that is listed twice, which would be evaluated twice."""
    _, first_indices, path_indices = np.unique(table.paths, return_index=True, return_inverse=True)
    if len(first_indices) == len(table):
        return table
    keep_mask = first_indices[path_indices] == np.arange(len(table))
    duplicates = [
        ("copy", f"{table.get_path(i)}: listed again") for i in np.flatnonzero(~keep_mask).tolist()
    ]
    merged = replace(
        table,
        image_indices=first_indices[path_indices][table.image_indices],
        skipped_items=table.skipped_items + duplicates,
    )
    return merged.take_boxes(np.argsort(merged.image_indices, kind="stable")).take_images(keep_mask)


def _get_image_sizes(table: AnnotationTable) -> np.ndarray:
    """Return the (M, 4) width, height, width, height of each box's image."""
    return table.shapes[:, [1, 0, 1, 0]][table.image_indices]


def _convert_to_pixels(table: AnnotationTable) -> AnnotationTable:
    """Scale normalized boxes and polygons to pixels."""
    sizes = _get_image_sizes(table)
    starts, stops = table.polygon_spans.T
    # Spans increase with the box index. Points between them belong to dropped images.
    box_indices = np.repeat(np.arange(len(starts)), np.diff(starts, append=stops[-1:]))
    points = table.polygon_points.copy()
    if len(box_indices):
        points[starts[0] : stops[-1]] *= sizes[:, :2].astype(np.float32)[box_indices]
    return replace(table, boxes=table.boxes * sizes, polygon_points=points)


def _validate_box_convention(table: AnnotationTable, split: Split) -> None:
    """Raise DataError if pixel boxes look normalized, or COCO boxes look like x1, y1, x2, y2."""
    is_finite = np.isfinite(table.boxes).all(1)
    boxes, sizes = table.boxes[is_finite], _get_image_sizes(table)[is_finite]
    if not len(boxes):
        return
    corner, extent = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    if max(corner.max(), extent.max()) <= 1.01 < sizes.min() / 4:
        raise DataError(
            f"{split}: every box is normalised to 0..1, but this format's are in pixels."
        )
    fits_as_xyxy = ((extent > corner) & (extent <= sizes[:, :2] + 1)).all(1).mean() > 0.98
    is_out_of_bounds = (boxes[:, 2:] > 1.05 * sizes[:, :2]).any(1)
    if (
        isinstance(split, CocoSplit)
        and fits_as_xyxy
        and is_out_of_bounds.sum() >= max(2, 0.1 * len(boxes))
    ):
        raise DataError(
            f"{split}: {is_out_of_bounds.sum()} of {len(boxes)} boxes extend far beyond their "
            "images, and would fit as x1, y1, x2, y2. COCO's bbox is x, y, width, height."
        )


def _drop_invalid_boxes(table: AnnotationTable, split: Split) -> AnnotationTable:
    """Clip boxes to their images, fill in areas, and drop invalid and duplicate boxes."""
    raw_boxes = table.boxes
    boxes = np.nan_to_num(raw_boxes).clip(0, _get_image_sizes(table))
    repeated_indices, _ = find_duplicate_boxes(
        table.image_indices, table.labels, table.is_crowd, *boxes.T.view(np.int64)
    )
    checks = {
        "a coordinate is not a finite number": ~np.isfinite(raw_boxes).all(1),
        "the box has no width or no height": (raw_boxes[:, 2:] <= raw_boxes[:, :2]).any(1),
        "the box lies outside its image": (boxes[:, 2:] <= boxes[:, :2]).any(1),
        _DUPLICATE_BOX: np.isin(np.arange(len(boxes)), repeated_indices),
    }
    keep_mask, skipped_items = np.ones(len(boxes), bool), list(table.skipped_items)
    for reason, is_invalid in checks.items():
        kind = "copy" if reason == _DUPLICATE_BOX else "box"
        for box_index in np.flatnonzero(is_invalid & keep_mask).tolist():
            skipped_items.append((kind, f"{split.describe_box(table, box_index)}: {reason}"))
        keep_mask &= ~is_invalid
    areas = np.where(table.areas > 0, table.areas, compute_box_areas(boxes))
    table = replace(table, boxes=boxes, areas=areas, skipped_items=skipped_items)
    return table if keep_mask.all() else table.take_boxes(keep_mask)


def find_duplicate_boxes(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows that equal an earlier row in all the (M,) integer `columns`.

    Returns:
        The indices of those rows, and of the earlier row that each equals.
    """
    # Sorting one hash is several times faster than sorting by seven columns.
    digest = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        digest = (digest ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        digest ^= digest >> np.uint64(29)
    order = np.argsort(digest, kind="stable")
    candidates = np.flatnonzero(digest[order[1:]] == digest[order[:-1]])
    later, earlier = order[candidates + 1], order[candidates]
    is_equal = np.all([column[later] == column[earlier] for column in columns], axis=0)
    return later[is_equal], earlier[is_equal]


def _validate_error_rate(table: AnnotationTable, split: Split) -> None:
    """Raise DataError if invalid items exceed 50%, or both 10 items and 10%, or no box remains."""
    for kind, plural, valid_count in (
        ("box", "boxes", len(table.boxes)),
        ("image", "images", len(table)),
    ):
        errors = [message for item_kind, message in table.skipped_items if item_kind == kind]
        total_count = valid_count + len(errors)
        if len(errors) > total_count / 2 or len(errors) > max(10, total_count / 10):
            examples = "".join(f"\n  {message}" for message in errors[:5])
            raise DataError(
                f"{len(errors)} of {total_count} {plural} in {split} are invalid, which is too "
                f"many to leave out. Examples:{examples}"
            )
    if table.is_crowd.all():
        raise DataError(f"{split} has no labelled object.")
