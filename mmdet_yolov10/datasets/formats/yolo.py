"""YOLO text labels: one file for each image, one box or polygon on each line."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yolov10_runtime.errors import DataError, format_truncated_list
from yolov10_runtime.io.files import is_visible

from ..annotations import (
    ROTATED_BOXES,
    AnnotationTable,
    AnnotationTableBuilder,
    join_polygons,
    validate_box_count,
)
from ..cache import get_file_stamp, load_cached_table, memoize_in_index
from ..source_files import list_source_images
from .class_lists import ClassList, find_class_lists, validate_class_order
from .split_names import parse_split_name
from .text import read_lines

# Boxes may extend beyond their image, but a larger coordinate must be in pixels.
_MAX_NORMALIZED_VALUE = 2.0
_SIXTH_COLUMN = (
    "file(s) have a sixth column, which is ignored; if it is an angle, these rotated boxes are "
    "read as axis-aligned"
)


@dataclass(frozen=True)
class YoloSplit:
    """The YOLO labels of one split.

    Attributes:
        sources: Image directories, or text files that list images.
        root: The dataset's directory.
        classes: The dataset's class names.
        has_keypoints: Whether the values after a box are keypoints, and not a polygon.
        yaml_file: The data.yaml that defines the class indices. If None, each directory's class
            list does.
    """

    sources: tuple[Path, ...]
    root: Path
    classes: tuple[str, ...]
    has_keypoints: bool = False
    yaml_file: Path | None = None

    def __str__(self) -> str:
        return format_truncated_list(self.sources)

    @property
    def label_files(self) -> tuple[Path, ...]:
        """The image lists and directories, without the per-image label files."""
        return self.sources

    @memoize_in_index
    def _list_images(self) -> list[str]:
        listings = (
            list_source_images(source) if source.is_dir() else _read_image_list(source, self.root)
            for source in self.sources
        )
        return list(dict.fromkeys(path for paths in listings for path in paths))

    def has_labels(self) -> bool:
        """Return whether any of up to 1,000 evenly spaced images has a label file."""
        images = self._list_images()
        return any(_match_label_files(images[:: len(images) // 1000 + 1], find_orphans=False)[0])

    @memoize_in_index
    def read(self) -> AnnotationTable:
        """Return the unvalidated annotations, with coordinates normalized to [0, 1].

        Raises:
            DataError: There are no images or label files, or a class index is out of range.
        """
        images = self._list_images()
        if not images:
            raise DataError(f"There are no images in {self}.")
        files, orphans = _match_label_files(images, all(source.is_dir() for source in self.sources))
        if not any(files):
            raise DataError(
                f"No image in {self} has a label file. For {images[0]}, "
                f"{_get_label_stems(images[0])[0]}.txt was expected."
            )
        stamps = [file and get_file_stamp(file) for file in files]
        class_indices = self._map_class_indices(self._find_class_lists(files))
        dependencies = (images, files, stamps, orphans, class_indices)
        return load_cached_table(
            self, dependencies, lambda: self._parse(images, files, orphans, class_indices)
        )

    def find_class_lists(self) -> list[ClassList]:
        """Return the class lists in the directories of this split's label files."""
        files, _ = _match_label_files(self._list_images(), find_orphans=False)
        return list(dict.fromkeys(self._find_class_lists(files).values()))

    def _find_class_lists(self, files: list[str | None]) -> dict[str, ClassList]:
        return find_class_lists(sorted({os.path.dirname(f) for f in files if f}), self.root)

    def _map_class_indices(self, class_lists: Mapping[str, ClassList]) -> dict[str, list[int]]:
        """Return each directory's classes as indices in `classes`, if it has its own order."""
        for class_list in class_lists.values() if self.yaml_file else ():
            validate_class_order(class_list, self.classes, self.yaml_file)
        return {
            directory: list(map(self.classes.index, names))
            for directory, (_, names) in class_lists.items()
            if not self.yaml_file and names != self.classes[: len(names)]
        }

    def describe_box(self, table: AnnotationTable, box_index: int) -> str:
        """Return the label file and line number of a box of `table`, for messages."""
        stems = _get_label_stems(table.get_path(table.image_indices[box_index]))
        stem = next((stem for stem in stems if os.path.isfile(f"{stem}.txt")), stems[0])
        return f"{stem}.txt, line {table.source_positions[box_index]}"

    def _parse(
        self,
        images: list[str],
        files: list[str | None],
        orphans: list[str],
        class_indices: Mapping[str, list[int]],
    ) -> AnnotationTable:
        """Parse each image's label file. `orphans` are the label files without an image."""
        builder = AnnotationTableBuilder()
        kept_images: list[str] = []
        builder.skipped_items += [("image", f"{file}: no image has this name") for file in orphans]
        match_counts = Counter(files)
        for image, file in zip(images, files):
            try:
                if file and match_counts[file] > 1:
                    raise DataError(f"{file} matches {match_counts[file]} images with that stem")
                lines = read_lines(file) if file else []
            except DataError as error:
                builder.skipped_items.append(("image", f"{image}: {error}"))
                continue
            classes = class_indices.get(os.path.dirname(file or ""), range(len(self.classes)))
            if add_rows(builder, len(kept_images), lines, file or "", classes, self.has_keypoints):
                kept_images.append(image)
            else:  # as background, it would teach the model to miss its objects
                builder.skipped_items.append(("image", f"{image}: none of its labels can be read"))
        table = builder.build(
            list(self.classes), kept_images, range(len(kept_images)), [(0, 0)] * len(kept_images)
        )
        label_files = dict(zip(images, files))
        rotated_images = _find_rotated_boxes(table)
        table.notes += [
            (ROTATED_BOXES, str(label_files[kept_images[image]])) for image in rotated_images
        ]
        return table


def _find_rotated_boxes(table: AnnotationTable) -> list[int]:
    """Return the images that have rotated boxes, given as four corners.

    Among polygons with other numbers of corners, a quadrilateral is only a polygon.
    """
    is_quadrilateral, is_rotated = table.classify_quadrilaterals(tolerance=1e-3)
    if 2 * is_quadrilateral.sum() <= np.count_nonzero(np.diff(table.polygon_spans)):
        return []
    return np.unique(table.image_indices[is_rotated]).tolist()


def add_rows(
    builder: AnnotationTableBuilder,
    image_index: int,
    lines: list[str],
    file: str,
    class_indices: Sequence[int],
    has_keypoints: bool = False,
) -> bool:
    """Add the rows of one label file to `builder`, with normalized coordinates.

    Args:
        builder: Receives the boxes, and a skipped item for each invalid row.
        image_index: The index of the file's image.
        lines: The file's stripped lines.
        file: The file's path, for messages.
        class_indices: The dataset's label for each of the file's class indices.
        has_keypoints: Whether the values after a box are keypoints.

    Returns:
        False if the file has rows and none is valid.

    Raises:
        DataError: A class index is out of range, or there are too many rows.
    """
    rows = [
        (line_number, line) for line_number, line in enumerate(lines, 1) if line and line[0] != "#"
    ]
    validate_box_count(len(rows), file)
    is_readable, has_sixth_column, num_classes = not rows, False, len(class_indices)
    for line_number, line in rows:
        try:
            label, box, polygon, sixth_value = _parse_row(line, has_keypoints)
        except ValueError as error:
            builder.skipped_items.append(("box", f"{file}, line {line_number}: {error}"))
            continue
        if not 0 <= label < num_classes:
            raise DataError(
                f"{file}, line {line_number}: class {label}, but the {num_classes} class names "
                f"go from 0 to {num_classes - 1}. Do these labels and names belong together?"
            )
        builder.add_box(image_index, class_indices[label], box, line_number, polygon)
        is_readable, has_sixth_column = True, has_sixth_column or sixth_value != 0
    if has_sixth_column:
        builder.notes.append((_SIXTH_COLUMN, file))
    return is_readable


def _parse_row(line: str, has_keypoints: bool) -> tuple[int, list[float], list[float], float]:
    """Return a row's class, box, polygon, and ignored sixth value (0 if absent)."""
    try:
        label, *values = map(float, line.partition("#")[0].split())
    except ValueError:
        raise ValueError(f"{line[:60]!r} is not numbers with spaces between them") from None
    if not label.is_integer():
        raise ValueError(f"the class {label} is not an integer")
    sixth_value = values[4] if len(values) == 5 else 0
    is_box = len(values) in (4, 5) or (has_keypoints and len(values) > 4)
    if is_box:
        values = values[:4]
    elif len(values) < 6 or len(values) % 2:
        raise ValueError(f"{len(values)} values after the class are neither a box nor a polygon")
    if _MAX_NORMALIZED_VALUE < max(values) < math.inf:
        raise ValueError(f"{max(values):g} is not normalised to 0..1; are these pixels?")
    if is_box:
        x, y, width, height = values
        return (
            int(label),
            [x - width / 2, y - height / 2, x + width / 2, y + height / 2],
            [],
            sixth_value,
        )
    xs, ys = values[::2], values[1::2]
    box = [min(xs), min(ys), max(xs), max(ys)] if math.isfinite(sum(values)) else [math.nan] * 4
    return int(label), box, join_polygons([values]), 0


def _read_image_list(list_file: Path, root: Path) -> list[str]:
    """Read a list of image paths, resolved against the base that matches the most files."""
    lines = [line.replace("\\", "/") for line in read_lines(list_file) if line and line[0] != "#"]
    sample = lines[:: max(len(lines) // 20, 1)]

    def resolve_path(line: str, base: Path, dropped_count: int) -> str:
        return os.path.normpath(os.path.join(base, line.split("/", dropped_count)[-1]))

    # CVAT starts each line with data/, and other lists hold paths of another machine.
    depth = max((line.count("/") for line in sample), default=0)
    candidates = [
        (base, dropped_count)
        for dropped_count in range(depth + 1)
        for base in (list_file.parent, root)
    ]
    candidate = max(
        candidates,
        key=lambda candidate: sum(
            os.path.isfile(resolve_path(line, *candidate)) for line in sample
        ),
    )
    return [resolve_path(line, *candidate) for line in lines]


def _get_label_stems(image: str) -> list[str]:
    """Return an image's candidate label paths without suffix: under labels/, or beside it."""
    stem = os.path.splitext(image)[0]
    for name in ("images", "Images", "JPEGImages"):
        before, separator, after = stem.rpartition(f"{os.sep}{name}{os.sep}")
        if separator:
            return [*(os.path.join(before, n, after) for n in ("labels", "Labels")), stem]
    directory, name = os.path.split(stem)
    return [stem, os.path.join(directory, "labels", name)]


def _match_label_files(images: list[str], find_orphans: bool) -> tuple[list[str | None], list[str]]:
    """Return each image's label file or None, and optionally the files without an image."""
    label_stems = [_get_label_stems(image) for image in images]
    text_files: dict[str, str] = {}
    for directory in {os.path.dirname(stem) for stems in label_stems for stem in stems}:
        for name in os.listdir(directory) if os.path.isdir(directory) else ():
            if name.lower().endswith(".txt") and is_visible(name):
                text_files[os.path.join(directory, name[:-4])] = os.path.join(directory, name)
    files = []
    for image, stems in zip(images, label_stems):
        # Some tools keep the image's suffix, as in photo.jpg.txt.
        spellings = (stem + suffix for suffix in ("", os.path.splitext(image)[1]) for stem in stems)
        files.append(next((text_files[stem] for stem in spellings if stem in text_files), None))
    unused_files = sorted(set(text_files.values()).difference(files)) if find_orphans else []
    return files, [file for file in unused_files if not _is_metadata_file(Path(file).stem.lower())]


def _is_metadata_file(stem: str) -> bool:
    """Return whether a text file's lowercase stem is that of a class list, readme or split list."""
    return (
        stem.startswith(("classes", "labels", "readme", "license"))
        or parse_split_name(stem) == stem
    )
