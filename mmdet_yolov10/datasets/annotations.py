"""A split's annotations as flat arrays, which forked loader workers share without copying."""

import json
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from yolov10_runtime.errors import DataError

MAX_BOXES_PER_IMAGE = 20_000
# The area assigned to difficult objects: COCO evaluation ignores areas above its largest range.
DIFFICULT_AREA = 1e11
ROTATED_BOXES = "file(s) have rotated boxes, which are converted to their axis-aligned bounds"
EMPTY_POLYGON = np.empty((0, 2), np.float32)
_IMAGE_COLUMNS = ("paths", "image_ids", "shapes", "digests", "thumbnails")
_BOX_COLUMNS = (
    "image_indices",
    "boxes",
    "labels",
    "is_crowd",
    "areas",
    "source_positions",
    "polygon_spans",
    "mask_spans",
)


@dataclass
class AnnotationTable:
    """The annotations of N images and their M boxes. Boxes are sorted by image.

    Attributes:
        classes: The class name of each label.
        paths: (N,) image paths, as bytes.
        image_ids: (N,) COCO image ids, or consecutive integers.
        shapes: (N, 2) heights and widths in pixels; 0 if unknown before validation.
        image_indices: (M,) index of each box's image.
        boxes: (M, 4) x1, y1, x2, y2 in source pixels.
        labels: (M,) indices into `classes`.
        is_crowd: (M,) true for crowd, ignored and difficult boxes, which are not targets.
        areas: (M,) in square pixels; NaN if unknown before validation.
        source_positions: (M,) line or annotation numbers in the label file, for messages.
        polygon_spans: (M, 2) start and stop of each box's rows in `polygon_points`.
        polygon_points: (P, 2) x, y in the layout of `join_polygons`.
        mask_spans: (M, 2) start and stop of each box's bytes in `mask_data`.
        mask_data: uint8 JSON lists of bitmap masks, which `encoded_masks` describes and decodes.
        skipped_items: The (kind, message) of each invalid item that was dropped.
        notes: The (message without its count, file) of each finding about a retained item.
        category_ids: The COCO id of each class, or None for a class that the data lacks.
        excluded_classes: The classes whose boxes were dropped because they were not requested.
        split_summary: One log line that describes the automatic split, if there is one.
        label_files: (N,) label file paths as bytes, for VOC, CVAT and LabelMe.
        digests: (N,) file size and CRC-32 in one int64. Set by validation.
        thumbnails: (N, 256) flattened 16x16 grey images. Set by validation.
    """

    classes: list[str]
    paths: np.ndarray
    image_ids: np.ndarray
    shapes: np.ndarray
    image_indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    is_crowd: np.ndarray
    areas: np.ndarray
    source_positions: np.ndarray
    polygon_spans: np.ndarray
    polygon_points: np.ndarray
    mask_spans: np.ndarray
    mask_data: np.ndarray
    skipped_items: list[tuple[str, str]] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    category_ids: list = field(default_factory=list)
    excluded_classes: list[str] = field(default_factory=list)
    split_summary: str | None = None
    label_files: Any = None
    digests: Any = None
    thumbnails: Any = None

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def unlisted_labels(self) -> tuple[int, ...]:
        """The classes that the data does not list, and so may show without a box."""
        return tuple(label for label, id_ in enumerate(self.category_ids) if id_ is None)

    @property
    def has_masks(self) -> bool:
        """Whether any target has a bitmap, or a polygon that is not just its box."""
        table = self.take_boxes(~self.is_crowd)
        # Converters from box formats often fill `segmentation` with the box's corners.
        is_quadrilateral, is_rotated = table.classify_quadrilaterals(tolerance=0.01)
        is_outline = (np.diff(table.polygon_spans)[:, 0] > 0) & ~is_quadrilateral
        return bool(np.diff(table.mask_spans).any() or is_outline.any() or is_rotated.any())

    def classify_quadrilaterals(self, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (M,) masks of the polygons with four corners, and of the rotated ones.

        Those have an edge that deviates from both axes by more than `tolerance`.
        """
        starts, stops = self.polygon_spans.T
        is_quadrilateral = stops - starts == 6  # with the closing point and the NaN point
        corners = self.polygon_points[starts[is_quadrilateral, None] + np.arange(5)]
        is_rotated = is_quadrilateral.copy()
        is_rotated[is_quadrilateral] = (abs(np.diff(corners, axis=1)).min(2) > tolerance).any(1)
        return is_quadrilateral, is_rotated

    def get_path(self, image_index: int) -> str:
        """Return the file path of the image at `image_index`."""
        return os.fsdecode(self.paths[image_index])

    def get_box_indices(self, image_index: int) -> slice:
        """Return the rows of the box columns that belong to the image at `image_index`."""
        return slice(*np.searchsorted(self.image_indices, (image_index, image_index + 1)).tolist())

    def take_boxes(self, indices: np.ndarray) -> "AnnotationTable":
        """Return a table with all images, and the boxes that an index array or mask selects."""
        return replace(self, **{name: getattr(self, name)[indices] for name in _BOX_COLUMNS})

    def take_images(self, keep_mask: np.ndarray) -> "AnnotationTable":
        """Return a table with the images that the (N,) `keep_mask` selects, and their boxes."""
        if keep_mask.all():
            return self
        table = self.take_boxes(keep_mask[self.image_indices])
        names = (*_IMAGE_COLUMNS, "label_files")
        columns = {n: column[keep_mask] for n in names if (column := getattr(self, n)) is not None}
        return replace(
            table, image_indices=(np.cumsum(keep_mask) - 1)[table.image_indices], **columns
        )


def concatenate_tables(first: AnnotationTable, second: AnnotationTable) -> AnnotationTable:
    """Return `first` extended by the images that only `second` has.

    Both tables must be validated and have the same classes. Colliding image ids are renumbered.
    """
    second = second.take_images(~np.isin(second.paths, first.paths))
    second = replace(
        second,
        image_indices=second.image_indices + len(first),
        polygon_spans=second.polygon_spans + len(first.polygon_points),
        mask_spans=second.mask_spans + len(first.mask_data),
    )
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(first, name), getattr(second, name)])
        for name in (*_IMAGE_COLUMNS, *_BOX_COLUMNS, "polygon_points", "mask_data")
    }
    if len(np.unique(columns["image_ids"])) < len(columns["image_ids"]):
        columns["image_ids"] = np.arange(len(columns["image_ids"]))
    for name in ("skipped_items", "notes", "excluded_classes"):
        columns[name] = list(dict.fromkeys(getattr(first, name) + getattr(second, name)))
    ids = zip(first.category_ids, second.category_ids)
    columns["category_ids"] = [other if id_ is None else id_ for id_, other in ids]
    return replace(first, label_files=None, **columns)


def validate_box_count(box_count: int, location: object) -> None:
    """Raise a DataError that names `location` if one image's `box_count` exceeds the limit."""
    if box_count > MAX_BOXES_PER_IMAGE:
        raise DataError(
            f"{location} has {box_count:,} boxes; the limit for one image is "
            f"{MAX_BOXES_PER_IMAGE:,}. Split the image into tiles."
        )


def join_polygons(polygons: Sequence[Sequence[float]]) -> list[float]:
    """Concatenate an object's polygons, each closed and followed by a NaN point.

    Each pair of consecutive points is then an edge, or has a NaN and fails every comparison.

    Args:
        polygons: Flat x, y lists. Those with fewer than three points are dropped.

    Returns:
        One flat x, y list.
    """
    coordinates: list[float] = []
    for polygon in polygons:
        if len(polygon) >= 6 and len(polygon) % 2 == 0:
            coordinates += [*polygon, polygon[0], polygon[1], np.nan, np.nan]
    return coordinates


def join_parts(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return an object's (n, 2) polygons as one (points, 2) array; `split_polygons` inverts it."""
    joined = join_polygons([part.ravel().tolist() for part in parts])
    return np.array(joined, np.float32).reshape(-1, 2)


def split_polygons(points: np.ndarray) -> list[np.ndarray]:
    """Return the (n, 2) polygons in `points`, a result of `join_polygons` as rows of x and y."""
    ends = np.flatnonzero(np.isnan(points[:, 0])).tolist()
    return [points[start + 1 : end - 1] for start, end in zip([-1, *ends], ends)]


def build_ellipse(center: Sequence[float], radii: Sequence[float], degrees: float = 0) -> list:
    """Return a flat x, y polygon of an ellipse that is rotated clockwise."""
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    points = (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)) * 1j ** (degrees / 90)
    return (points + complex(*center)).view(np.float64).tolist()


def compute_bounds(points: np.ndarray) -> list[float]:
    """Return the x1, y1, x2, y2 box that encloses the (n, 2) x, y `points`."""
    return [*points.min(0), *points.max(0)]


def rotate_points(box: Sequence[float], degrees: float) -> np.ndarray:
    """Return the (4, 2) corners of an x1, y1, x2, y2 box rotated clockwise about its center."""
    corners = np.array(box, np.float64)[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    cos, sin, center = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), corners.mean(0)
    return ((corners - center) @ [[cos, sin], [-sin, cos]] + center).round(6)


class AnnotationTableBuilder:
    """Collects boxes in compact buffers, and builds an AnnotationTable from them."""

    def __init__(self) -> None:
        self.skipped_items: list[tuple[str, str]] = []
        self.notes: list[tuple[str, str]] = []
        self._integers, self._floats, self._points = array("q"), array("d"), array("f")
        self._mask_data = bytearray()

    def add_box(
        self,
        image_index: int,
        label: int,
        box: Sequence[float],
        source_position: int,
        polygon: Sequence[float] = (),
        is_crowd: bool = False,
        area: float = np.nan,
        encoded_masks: Sequence[dict] = (),
    ) -> None:
        """Append one box. The arguments are one row of AnnotationTable's box columns.

        `box` is x1, y1, x2, y2, and `polygon` is the result of `join_polygons`.
        """
        start, mask_start = len(self._points) // 2, len(self._mask_data)
        if encoded_masks:
            self._mask_data += json.dumps(encoded_masks).encode()
        self._points.extend(array("f", polygon))
        self._floats.extend((*box, area))
        spans = (start, len(self._points) // 2, mask_start, len(self._mask_data))
        self._integers.extend((image_index, label, is_crowd, source_position, *spans))

    def build(
        self,
        classes: list[str],
        paths: Sequence[str],
        image_ids: Sequence,
        shapes: Sequence | np.ndarray,
    ) -> AnnotationTable:
        """Return the table of the added boxes, given each image's path, id and (height, width)."""
        integers = np.frombuffer(self._integers, np.int64).reshape(-1, 8)
        floats = np.frombuffer(self._floats, np.float64).reshape(-1, 5)
        table = AnnotationTable(
            classes,
            paths=np.array([os.fsencode(path) for path in paths], np.bytes_),
            image_ids=np.array(image_ids),
            shapes=np.array(shapes, np.int64).reshape(-1, 2),
            image_indices=integers[:, 0],
            boxes=floats[:, :4],
            labels=integers[:, 1],
            is_crowd=integers[:, 2].astype(bool),
            areas=floats[:, 4],
            source_positions=integers[:, 3],
            polygon_spans=integers[:, 4:6],
            polygon_points=np.frombuffer(self._points, np.float32).reshape(-1, 2),
            mask_spans=integers[:, 6:],
            mask_data=np.frombuffer(self._mask_data, np.uint8),
            skipped_items=self.skipped_items,
            notes=self.notes,
        )
        return table.take_boxes(np.argsort(table.image_indices, kind="stable"))
