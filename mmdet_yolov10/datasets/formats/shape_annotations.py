"""The shared part of VOC, CVAT and LabelMe: shapes with class names, and image lookup by name."""

import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolov10_runtime.errors import DataError, format_truncated_list

from ..annotations import (
    DIFFICULT_AREA,
    ROTATED_BOXES,
    AnnotationTable,
    AnnotationTableBuilder,
    compute_bounds,
    join_polygons,
    validate_box_count,
)
from ..cache import get_file_stamp, load_cached_table, memoize_in_index
from .split_names import get_canonical_split
from .text import PARSE_ERRORS, EntityError, describe_parse_error

# Directory names that describe a file type instead of a subset of the data.
_FILE_TYPE_DIRECTORY = re.compile(
    r"(jpeg)?(images?|imgs?)|ann[a-z]*|label[a-z]*|xmls?|jsons?|voc|cvat|\.+", re.I
)
_RESERVED_NAMES = ("__ignore__", "_background_")  # LabelMe labels that mark no object
IGNORE_FLAGS = ("difficult", "ignore")


class Shape(NamedTuple):
    """One object: its class name, x1, y1, x2, y2 box and flat x, y polygons, in pixels."""

    name: str
    box: Sequence[float]
    polygons: Sequence[Sequence[float]]
    is_difficult: bool
    position: int  # counts from 1 within the image
    encoded_masks: Sequence[dict]


@dataclass
class ImageAnnotation:
    """One image's shapes, as parsed from a label file."""

    names: list[str]  # candidate image names, the likeliest first
    size: tuple[int, int]  # (height, width); 0 if the file omits it
    subset: str = ""
    extract_image: Callable[[], Path] | None = None  # saves the image embedded in the label file
    shapes: dict[Hashable, Shape] = field(default_factory=dict)  # by position, or class and group
    errors: list[tuple[str, str]] = field(default_factory=list)  # (kind, message)
    is_optional: bool = False  # a video frame without objects, whose file may be absent
    has_rotated_boxes: bool = False
    _position: int = 0

    @contextmanager
    def parse_next_object(self) -> Iterator[None]:
        """Advance to the next object, and record a parse error in the block instead of raising."""
        self._position += 1
        try:
            yield
        except PARSE_ERRORS as error:
            self.errors.append(("box", f"object {self._position}: {describe_parse_error(error)}"))

    def add_shape(
        self,
        name: Any,
        box: Sequence,
        polygons: Sequence = (),
        difficult: bool = False,
        group: Hashable = None,
        encoded_masks: Sequence[dict] = (),
    ) -> None:
        """Add the current object, with its x1, y1, x2, y2 `box` and flat x, y `polygons`.

        Shapes with the same class and the same `group` other than None are merged into one. A
        `_background_` polygon is a hole in the earlier objects' masks, as LabelMe paints it.

        Raises:
            ValueError: `name` is not a class name.
        """
        if not isinstance(name, str | int) or not str(name).strip():
            raise ValueError("it has no class name")
        name, box = str(name).strip(), list(map(float, box))
        shape = Shape(name, box, polygons, difficult, self._position, encoded_masks)
        key = self._position if group is None else (shape.name, group)
        if existing := self.shapes.get(key):
            box = compute_bounds(np.reshape([existing.box, shape.box], (4, 2)))
            shape = existing._replace(
                box=box,
                polygons=[*existing.polygons, *polygons],
                encoded_masks=[*existing.encoded_masks, *encoded_masks],
            )
        if shape.name not in _RESERVED_NAMES:
            self.shapes[key] = shape
        elif shape.name == "_background_":
            self._add_holes(shape)

    def _add_holes(self, hole: Shape) -> None:
        left, top, right, bottom = hole.box
        for key, shape in self.shapes.items():
            x1, y1, x2, y2 = shape.box
            overlaps = x1 < right and left < x2 and y1 < bottom and top < y2
            if overlaps and (shape.polygons or shape.encoded_masks):
                masks = [*shape.encoded_masks, *(dict(hole=part) for part in hole.polygons)]
                self.shapes[key] = shape._replace(encoded_masks=masks)

    def skip_shape(self, kind: str) -> None:
        """Record that the current object is dropped because shapes of type `kind` have no area."""
        self.errors.append(("shape", f"object {self._position}: a {kind} has no area"))


def parse_image_size(height: Any, width: Any) -> tuple[int, int]:
    """Convert a label file's values to (height, width) in pixels; (0, 0) if they are invalid."""
    try:
        return round(float(height)) % 2**31, round(float(width)) % 2**31
    except (TypeError, ValueError, OverflowError):
        return 0, 0


# Maps a label file to its declared class names and its annotations.
Reader = Callable[[Path], tuple[Sequence[str], Sequence[ImageAnnotation]]]


@dataclass(frozen=True)
class ShapeAnnotationSplit:
    """The VOC, CVAT or LabelMe label files of one split."""

    root: Path
    name: str
    format_name: str
    read_file: Reader = field(repr=False)
    files: tuple[Path, ...] = field(repr=False)
    list_files: tuple[Path, ...] = field(repr=False)  # the VOC image sets that selected `files`
    subsets: tuple[str, ...] = field(repr=False)  # the CVAT subsets to read; all if empty
    image_paths: Sequence[str] = field(repr=False, compare=False)  # to match the labels with
    siblings: list["ShapeAnnotationSplit"] = field(repr=False, compare=False)

    def __str__(self) -> str:
        locations = self.files if len(self.files) == 1 else {f.parent: 0 for f in self.files}
        return format_truncated_list(self.list_files or locations, 3)

    @property
    def label_files(self) -> tuple[Path, ...]:
        """The files that this split reads."""
        return (*self.files, *self.list_files)

    @property
    def classes(self) -> list[str]:
        """The class names of all splits: sorted, or for CVAT in the declared order."""
        tables = [split.read() for split in self.siblings]
        names = list(dict.fromkeys(name for table in tables for name in table.classes))
        return names if self.format_name == "CVAT XML" else sorted(names)

    @memoize_in_index
    def read(self) -> AnnotationTable:
        """Return the unvalidated annotations in pixels, from the cache if no file has changed."""
        dependencies = (
            self.files,
            list(map(get_file_stamp, self.files)),
            self.subsets,
            self.image_paths,
        )
        return load_cached_table(self, dependencies, self._parse)

    def describe_box(self, table: AnnotationTable, box_index: int) -> str:
        """Return the file, object number and image of a box of `table`, for messages."""
        image_index = table.image_indices[box_index]
        file = os.fsdecode(table.label_files[image_index])
        return (
            f"{file}, object {table.source_positions[box_index]} (on {table.get_path(image_index)})"
        )

    def _parse(self) -> AnnotationTable:
        """Parse the label files, and match each annotation with its image."""
        builder, finder = AnnotationTableBuilder(), _ImageFinder(self.root, self.image_paths)
        classes: dict[str, int] = {}
        image_rows: list[tuple[str, tuple[int, int], bytes]] = []
        for file in self.files:
            try:
                declared_classes, annotations = self.read_file(file)
            except EntityError:
                raise
            except DataError as error:
                builder.skipped_items.append(("image", str(error)))
                continue
            if any(annotation.has_rotated_boxes for annotation in annotations):
                builder.notes.append((ROTATED_BOXES, str(file)))
            for name in (name for name in declared_classes if name not in _RESERVED_NAMES):
                classes.setdefault(name, len(classes))
            for annotation in (
                entry for entry in annotations if not self.subsets or entry.subset in self.subsets
            ):
                location = f"{file} ({annotation.names[-1]})"
                validate_box_count(len(annotation.shapes), location)
                builder.skipped_items += [
                    (kind, f"{location}, {message}") for kind, message in annotation.errors
                ]
                try:
                    path = finder.find_image(file, annotation)
                    if annotation.errors and not annotation.shapes:  # it is not background
                        raise DataError("none of its labels is a box")
                except DataError as error:
                    if not annotation.is_optional:
                        builder.skipped_items.append(("image", f"{location}: {error}"))
                    continue
                for (
                    name,
                    box,
                    polygons,
                    is_difficult,
                    position,
                    masks,
                ) in annotation.shapes.values():
                    label = classes.setdefault(name, len(classes))
                    polygon = join_polygons(polygons)
                    area = DIFFICULT_AREA if is_difficult else np.nan
                    builder.add_box(
                        len(image_rows), label, box, position, polygon, is_difficult, area, masks
                    )
                image_rows.append((path, annotation.size, os.fsencode(file)))
        paths, sizes, files = zip(*image_rows) if image_rows else ((), (), ())
        table = builder.build(list(classes), paths, range(len(image_rows)), sizes)
        table.label_files = np.array(files, np.bytes_)
        return table


class _ImageFinder:
    """Finds an image by name, preferring the directory that corresponds to its label file's."""

    def __init__(self, root: Path, image_paths: Sequence[str]) -> None:
        self._root = root
        self._index: dict[tuple, list[str]] = {}
        self._subset_keys: set[tuple[str, ...]] = set()
        for path in image_paths:
            directory, name = os.path.split(path)
            self._subset_keys.add(subset_key := self._get_subset_key(directory))
            for key in (subset_key, None):
                self._index.setdefault((key, os.path.splitext(name)[0]), []).append(path)

    def _get_subset_key(self, directory: str) -> tuple[str, ...]:
        """Return the parts of a directory's path that identify a subset of the data."""
        words = directory.removeprefix(str(self._root)).replace(os.sep, "/").split("/")
        return tuple(
            get_canonical_split(word)
            for word in words
            if word and not _FILE_TYPE_DIRECTORY.fullmatch(word)
        )

    def find_image(self, file: Path, annotation: ImageAnnotation) -> str:
        """Return the path of the image that `annotation` labels. Raises DataError if not unique."""
        suffix = os.path.splitext(annotation.names[-1])[1].lower()
        keys = [
            (self._get_subset_key(f"{file.parent}/{subset}/{directory}"), os.path.splitext(name)[0])
            for directory, _, name in (
                n.replace("\\", "/").rpartition("/") for n in annotation.names
            )
            for subset in (annotation.subset, "")
        ]
        # An optional frame would otherwise be taken from another subset, whose objects it lacks.
        allows_any_subset = not (annotation.is_optional and len(self._subset_keys) > 1)
        for key in [*keys, *((None, stem) for _, stem in keys if allows_any_subset)]:
            matches = self._index.get(key, [])[:50]
            # VOC stores masks as PNG files with the same stems as the images.
            matches = [path for path in matches if path.lower().endswith(suffix)] or matches
            if len(matches) > 1:
                raise DataError(f"it matches several images: {format_truncated_list(matches, 3)}")
            if matches:
                return matches[0]
        if annotation.extract_image:
            return str(annotation.extract_image())
        raise DataError(f"there is no such image below {self._root}")
