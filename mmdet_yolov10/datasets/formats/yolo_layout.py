"""Finds a YOLO dataset's classes and splits, from its data.yaml or its directory layout."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolov10_runtime.errors import DataError, format_truncated_list

from ..source_files import is_image
from .class_lists import ClassList, read_class_list, validate_class_order
from .split_names import (
    find_class_directories,
    get_canonical_split,
    get_split_aliases,
    list_visible_entries,
    parse_split_name,
    select_exact_names,
)
from .text import read_yaml
from .yolo import YoloSplit

YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_LIST_PATTERNS = (
    "classes.txt",
    "*.names",
    "labels/classes.txt",
    "*/*/classes.txt",
    "*/classes.txt",
    "*/*/*/classes.txt",
    "*/obj.names",
)


class UnusedSplitError(DataError):
    """A data.yaml names a split that the labelling tool did not write."""


def find_yolo_splits(root: Path) -> dict[str, YoloSplit | DataError]:
    """Return the YOLO splits in `root` by name; empty without a data.yaml or a class list.

    A missing or ambiguous split maps to a DataError, to be raised only if it is used.
    """
    files = [file for file in list_visible_entries(root) if file.suffix.lower() in YAML_SUFFIXES]
    files = [file for file in files if file.stem.lower() in ("data", "dataset")] or [
        file for file in files if b"names" in file.read_bytes()
    ]
    if len(files) > 1:
        raise DataError(
            f"{root} has several dataset files ({format_truncated_list(files)}). Pass one of them."
        )
    if files:
        return read_yaml_splits(files[0])
    matches = (sorted(root.glob(pattern, case_sensitive=False)) for pattern in _CLASS_LIST_PATTERNS)
    list_file = next((file for files in matches for file in files), None)
    return _build_splits_from_class_lists(root, read_class_list(list_file)) if list_file else {}


def _build_splits_from_class_lists(
    root: Path, first: ClassList
) -> dict[str, YoloSplit | DataError]:
    """Return the splits under the classes of `first`, and then of each directory's own list."""
    splits = _build_splits_from_layout(root, first.names)
    readable = {name: split for name, split in splits.items() if isinstance(split, YoloSplit)}
    lists_by_split = {name: split.find_class_lists() for name, split in readable.items()}
    class_lists = [
        class_list for split_lists in lists_by_split.values() for class_list in split_lists
    ]
    # It is unknown which of several lists applies to a split without one.
    if first.file.parent != root and any(
        not lists_by_split[name] and split.has_labels() for name, split in readable.items()
    ):
        for class_list in class_lists:
            validate_class_order(class_list, first.names, first.file)
    names = dict.fromkeys(name for class_list in class_lists for name in class_list.names)
    classes = (*first.names, *(name for name in names if name not in first.names))
    if classes != first.names:  # they distinguish class directories from splits
        return _build_splits_from_layout(root, classes)
    return splits


def has_labels_without_names(root: Path) -> bool:
    """Return whether `root` has YOLO label files, regardless of any class list."""
    splits = _build_splits_from_layout(root, ()).values()
    return any(isinstance(split, YoloSplit) and split.has_labels() for split in splits)


def _build_splits_from_layout(
    root: Path, classes: tuple[str, ...], yaml_file: Path | None = None
) -> dict[str, YoloSplit | DataError]:
    """Find the splits from the names of the directories or image lists in `root`."""
    base = root / "images" if (root / "images").is_dir() else root
    entries = list_visible_entries(base)
    list_files = [file for file in list_visible_entries(root) if file.suffix == ".txt"]
    directories = [entry for entry in entries if entry.is_dir()]
    paths_by_split = _find_split_directories(directories, root, classes) or _group_by_split(
        list_files
    )
    if not paths_by_split and any(is_image(entry.name) or entry.is_dir() for entry in entries):
        paths_by_split = {"": [base]}
    splits: dict[str, YoloSplit | DataError] = {}
    for split, paths in paths_by_split.items():
        sources = tuple(path / "images" if (path / "images").is_dir() else path for path in paths)
        splits[split] = YoloSplit(sources, root, classes, yaml_file=yaml_file)
        if len(paths) > 1 and paths[0].is_file():
            splits[split] = DataError(
                f"Several lists could be the {split} split: {format_truncated_list(paths)}. "
                f"Rename one to {split}.txt, or name it in a data.yaml."
            )
    return splits


def _find_split_directories(
    directories: list[Path], root: Path, classes: tuple[str, ...]
) -> dict[str, list[Path]]:
    """Return the directories of each split; none if no directory names a split."""
    if not (paths_by_split := _group_by_split(directories)):
        return {}
    split_directories = [path for path in directories if parse_split_name(path.name)]
    other_directories = [
        p
        for p in directories
        if p not in split_directories and YoloSplit((p,), root, ()).has_labels()
    ]
    class_names = find_class_directories(
        [path.name for path in (*split_directories, *other_directories)], classes
    )
    if class_names:
        paths_by_split = _group_by_split(
            [path for path in split_directories if path.name not in class_names]
        )
        other_directories += [path for path in split_directories if path.name in class_names]
        return {**paths_by_split, "": sorted(other_directories)} if paths_by_split else {}
    if default := [
        path for path in other_directories if path.name in ("default", "obj_default_data")
    ]:
        paths_by_split["train"] = [
            *paths_by_split.get("train", ()),
            *default,
        ]  # CVAT's tasks without a subset
    return paths_by_split


def _group_by_split(paths: list[Path]) -> dict[str, list[Path]]:
    """Group paths by the split in their name, preferring exact names."""
    paths_by_split: dict[str, list[Path]] = {}
    for path in paths:
        if split := parse_split_name(path.name):
            paths_by_split.setdefault(split, []).append(path)
    return {split: select_exact_names(paths) for split, paths in paths_by_split.items()}


def read_yaml_splits(file: Path) -> dict[str, YoloSplit | DataError]:
    """Return the splits of a data.yaml by canonical name.

    A split whose path does not exist maps to a DataError, to be raised only if it is used.

    Raises:
        DataError: The file is invalid, or `names` is missing or invalid.
    """
    content = read_yaml(file)
    if not isinstance(content, dict) or "names" not in content:
        raise DataError(f"{file} has no `names`, the list of classes.")
    classes = _parse_class_names(content, file)
    path = content.get("path") if isinstance(content.get("path"), str) else ""
    bases = [file.parent / _parse_path(path or ""), file.parent]
    template = YoloSplit((), file.parent, classes, "kpt_shape" in content, file)
    splits: dict[str, YoloSplit | DataError] = {}
    for key, value in content.items():
        split = get_canonical_split(key)
        if split not in ("train", "val", "test") or value in ("", "null", "~", "None", []):
            continue
        entries = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) for entry in entries):
            raise DataError(f"{file}: `{key}` must be a path or a list of paths.")
        sources = [_resolve_path(entry, bases) for entry in entries]
        if sources == [None]:
            sources = [_find_aliased_path(entries[0], split, file.parent)]
        if None in sources:
            missing = entries[sources.index(None)]
            # Roboflow's data.yaml names a valid/ directory even when the dataset has none.
            error_type = UnusedSplitError if missing == "../valid/images" else DataError
            splits[split] = error_type(f"{file}: `{key}: {missing}` does not exist.")
        else:
            splits[split] = replace(template, sources=tuple(filter(None, sources)))
    default = content.get("default")  # CVAT's tasks without a subset
    if (
        splits
        and isinstance(default, str)
        and default
        and (list_file := _resolve_path(default, bases))
    ):
        train = splits.get("train", template)
        if isinstance(train, YoloSplit):
            splits["train"] = replace(train, sources=(*train.sources, list_file))
    return splits or _build_splits_from_layout(file.parent, classes, file)


def _find_aliased_path(entry: str, split: str, root: Path) -> Path | None:
    """Return the one existing path that is `entry` with another alias of `split`, or None."""
    pattern = re.compile(rf"\b({'|'.join(get_split_aliases(split))})\b", re.I)
    spellings = (case(word) for word in get_split_aliases(split) for case in (str.lower, str.title))
    paths = filter(None, (_resolve_path(pattern.sub(word, entry), [root]) for word in spellings))
    matches = list({path.stat().st_ino: path for path in paths}.values())
    return matches[0] if len(matches) == 1 else None


def _parse_path(text: str) -> Path:
    return Path(text.replace("\\", "/")).expanduser()


def _resolve_path(entry: str, bases: list[Path]) -> Path | None:
    """Return the existing path that a data.yaml `entry` refers to, or None."""
    path = _parse_path(entry)
    # Roboflow writes ../train/images for ./train/images; others write another machine's paths.
    suffix_paths = [bases[-1].joinpath(*path.parts[n:]) for n in range(1, len(path.parts))]
    literal_paths = [base / path for base in bases]
    is_roboflow = path.parts[:1] == ("..",) and len(path.parts) == 3
    candidates = (
        [*suffix_paths[:1], *literal_paths] if is_roboflow else [*literal_paths, *suffix_paths]
    )
    # A bare `images` directory contains all splits, so it matches only if written explicitly.
    return next(
        (
            candidate
            for candidate in candidates
            if candidate.exists()
            and (candidate in literal_paths or candidate != bases[-1] / "images")
        ),
        None,
    )


def _parse_class_names(content: dict[str, Any], file: Path) -> tuple[str, ...]:
    """Return a data.yaml's `names` in index order, after checking them against `nc`."""
    names = content["names"]
    if isinstance(names, dict):
        if set(names) != {str(index) for index in range(len(names))}:
            raise DataError(
                f"{file}: the keys of `names` must count from 0 to {len(names) - 1}, "
                f"and are {format_truncated_list(names)}."
            )
        names = [names[str(index)] for index in range(len(names))]
    if isinstance(names, str) and (file.parent / names).is_file():
        names = list(read_class_list(file.parent / names).names)
    if not (isinstance(names, list) and names and all(n and isinstance(n, str) for n in names)):
        raise DataError(f"{file}: `names` must be a list of class names, or map 0, 1, ... to them.")
    class_count = content.get("nc")
    if isinstance(class_count, str) and class_count not in ("", str(len(names))):
        raise DataError(f"{file}: `nc` is {class_count}, but there are {len(names)} names.")
    return tuple(name.strip() for name in names)
