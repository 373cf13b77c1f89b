"""Finds the label files of a VOC, CVAT or LabelMe dataset, and divides them into splits."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from yolov10_runtime.errors import DataError

from ..source_files import is_image, list_source_images
from .cvat import read_cvat
from .labelme import read_labelme
from .shape_annotations import Reader, ShapeAnnotationSplit
from .split_names import (
    find_class_directories,
    get_split_aliases,
    list_visible_entries,
    parse_split_name,
)
from .text import read_lines, read_text
from .voc import read_voc

_FORMATS: dict[str, tuple[str, str, Reader]] = {
    "Pascal VOC XML": (".xml", r"<annotation[\s>]", read_voc),
    "CVAT XML": (".xml", r"<annotations[\s>]", read_cvat),
    "LabelMe JSON": (".json", r'"shapes"\s*:|"imagePath"', read_labelme),
}
_SAMPLED_FILE_COUNT = 5  # files per directory that determine its format


def find_shape_annotation_splits(
    root: Path, files: Sequence[str], label_file: Path | None = None
) -> dict[str, ShapeAnnotationSplit]:
    """Find the splits of a VOC, CVAT or LabelMe dataset.

    Args:
        root: The dataset's directory.
        files: The paths of all files below `root`.
        label_file: If set, the only label file to consider.

    Returns:
        The reader of each split by name; '' for labels that name no split. Empty if no file has one
        of these formats.
    """
    for format_name, (suffix, marker, _) in _FORMATS.items():
        candidates = (
            [label_file] if label_file else [Path(f) for f in files if f.lower().endswith(suffix)]
        )
        if label_paths := _filter_by_format(candidates, marker):
            return _build_splits(root, files, format_name, label_paths)
    return {}


def _build_splits(
    root: Path, files: Sequence[str], format_name: str, label_paths: list[Path]
) -> dict[str, ShapeAnnotationSplit]:
    """Assign label files to splits by CVAT subset, VOC image set or directory name."""
    reader = _FORMATS[format_name][2]
    images, image_root = list(filter(is_image, files)), root
    if not images:  # `root` is the label directory
        image_root = root.parent
        for entry in list_visible_entries(image_root):
            if re.search("im(a?g)e?s?$", entry.name.lower()):
                images += list_source_images(entry)

    read_image_sets = functools.cache(lambda directory: _read_image_sets(directory, image_root))
    directory_splits = _assign_directories(root, label_paths, reader)
    # Each row is a label file, the VOC image set that lists it, and the CVAT subset to read.
    rows_by_split: dict[str, list[tuple[Path, Path | None, str | None]]] = defaultdict(list)
    for file in label_paths:
        directory_split = directory_splits[file.parent]
        if reader is read_cvat:
            file_subsets = dict.fromkeys(annotation.subset for annotation in read_cvat(file)[1])
            has_train = "train" in map(parse_split_name, file_subsets)
            for subset in file_subsets:
                split = parse_split_name(subset) or directory_split or parse_split_name(file.stem)
                if has_train and subset.lower() in ("", "default"):  # tasks without a subset
                    split = "train"
                rows_by_split[split or ""].append((file, None, subset))
            continue
        image_sets = read_image_sets(file.parent)
        listed_splits = [split for split, (_, stems) in image_sets.items() if file.stem in stems]
        if "train" not in image_sets:
            listed_splits = listed_splits or [directory_split]
        for split in listed_splits:
            list_file = image_sets[split][0] if split in image_sets else None
            rows_by_split[split].append((file, list_file, None))

    siblings: list[ShapeAnnotationSplit] = []
    for name, rows in rows_by_split.items():
        columns = (dict.fromkeys(v for v in column if v is not None) for column in zip(*rows))
        label_files, list_files, subsets = map(tuple, columns)
        selection = (label_files, list_files, subsets)
        siblings.append(
            ShapeAnnotationSplit(
                image_root, name, format_name, reader, *selection, images, siblings
            )
        )
    return {split.name: split for split in siblings}


def _assign_directories(root: Path, files: Sequence[Path], reader: Reader) -> dict[Path, str]:
    """Return the split that the path of each directory of label files names, or ''."""
    files_by_directory = _group_by_directory(files)
    parts = {directory: directory.relative_to(root).parts for directory in files_by_directory}
    children: dict[tuple[str, ...], set[str]] = {}
    for path in parts.values():
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], set()).add(name)
    mixed_directories = {
        parent: sorted(names)
        for parent, names in children.items()
        if any(map(parse_split_name, names)) and not all(map(parse_split_name, names))
    }
    classes: set[str] = set()
    for group in files_by_directory.values() if mixed_directories else ():
        for file in group[:_SAMPLED_FILE_COUNT]:
            with suppress(DataError):  # reported when its split is read
                for annotation in reader(file)[1]:
                    classes.update(shape.name for shape in annotation.shapes.values())
    class_directories = {
        (*parent, name)
        for parent, names in mixed_directories.items()
        for name in find_class_directories(names, sorted(classes))
    }

    def find_split(path: tuple[str, ...]) -> str:
        names = (name for end, name in enumerate(path, 1) if path[:end] not in class_directories)
        return next(filter(None, map(parse_split_name, names)), "")

    return {directory: find_split(path) for directory, path in parts.items()}


def _group_by_directory(files: Iterable[Path]) -> dict[Path, list[Path]]:
    groups: dict[Path, list[Path]] = {}
    for file in files:
        groups.setdefault(file.parent, []).append(file)
    return groups


def _filter_by_format(files: Sequence[Path], marker: str) -> list[Path]:
    """Return the files of the directories in which one of the first few matches `marker`."""
    return [
        file
        for group in _group_by_directory(files).values()
        if any(
            re.search(marker, read_text(path, errors="replace"))
            for path in group[:_SAMPLED_FILE_COUNT]
        )
        for file in group
    ]


def _read_image_sets(directory: Path, root: Path) -> dict[str, tuple[Path, set[str]]]:
    """Return each split's list file in the nearest ImageSets, and the stems that it lists."""
    ancestors = (path for path in (directory, *directory.parents) if path.is_relative_to(root))
    candidates = [path / "ImageSets" / inner for path in ancestors for inner in ("Main", "")]
    files = {f.name.lower(): f for path in reversed(candidates) for f in list_visible_entries(path)}
    image_sets = {}
    for split in ("val", "test", "train"):
        aliases = [*get_split_aliases(split), *["trainval"] * (split == "train")]
        if file := next(filter(None, (files.get(f"{alias}.txt") for alias in aliases)), None):
            names = {line.replace("\\", "/").rpartition("/")[2] for line in read_lines(file)}
            image_sets[split] = file, {os.path.splitext(n)[0] if is_image(n) else n for n in names}
            if file.stem.lower() == "trainval" and "val" in image_sets:
                image_sets[split][1].difference_update(image_sets["val"][1])
    return image_sets
