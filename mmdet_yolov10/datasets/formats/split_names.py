"""Recognizes split names in file and directory names."""

import re
from collections.abc import Sequence
from pathlib import Path

from yolov10_runtime.classes import match_classes
from yolov10_runtime.io.files import is_visible

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "validating", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def parse_split_name(name: str) -> str | None:
    """Return 'train', 'val' or 'test' if a word in `name` is an alias of it, or else None.

    For example, instances_val2017, valid and obj_Validation_data all give 'val'.
    """
    words = re.findall(r"[a-z]+", name.lower())
    return next((_SPLIT_ALIASES[word] for word in words if word in _SPLIT_ALIASES), None)


def find_class_directories(names: Sequence[str], classes: Sequence[str]) -> set[str]:
    """Return those of the sibling directories `names` that only appear to name a split.

    Examples are train/ beside bus/ and car/, and test_tube/ beside beaker/. All `names` hold
    labelled images.
    """
    is_class = dict(zip(names, (match is not None for match in match_classes(names, classes))))
    split_names = [name for name in names if parse_split_name(name)]
    other_names = [name for name in names if not parse_split_name(name)]
    if len(other_names) >= 2 and list(map(parse_split_name, split_names)) == ["train"]:
        return set(split_names)
    has_class_directories = any(is_class[name] for name in other_names)
    return {name for name in split_names if is_class[name] and has_class_directories}


def get_split_aliases(split: str) -> list[str]:
    """Return the lowercase spellings of a canonical split name, such as 'valid' for 'val'."""
    return [word for word in _SPLIT_ALIASES if _SPLIT_ALIASES[word] == split]


def get_canonical_split(name: str) -> str:
    """Return 'train', 'val' or 'test' if `name` is an alias of it, or else `name`."""
    return _SPLIT_ALIASES.get(name.lower(), name)


def list_visible_entries(directory: Path) -> list[Path]:
    """Return a directory's sorted entries without hidden files; empty if it does not exist."""
    if not directory.is_dir():
        return []
    return sorted(entry for entry in directory.iterdir() if is_visible(entry.name))


def select_exact_names(paths: Sequence[Path]) -> list[Path]:
    """Return the paths whose stem is exactly a split alias, or all paths if there are none.

    This prefers train.txt to train3.txt.
    """
    return [path for path in paths if path.stem.lower() in _SPLIT_ALIASES] or list(paths)
