"""Class list files, which name the classes of the YOLO labels in and below their directory."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from yolov10_runtime.errors import DataError

from .text import read_lines

_FILE_NAMES = ("classes.txt", "obj.names")


class ClassList(NamedTuple):
    """A classes.txt or obj.names file, and its class names in index order."""

    file: Path
    names: tuple[str, ...]


def read_class_list(file: Path) -> ClassList:
    """Read one class name per line. Raises DataError for an empty line between names."""
    names = "\n".join(read_lines(file)).rstrip().split("\n")
    if "" in names:
        raise DataError(f"{file}, line {names.index('') + 1}: a class has no name.")
    return ClassList(file, tuple(names))


def find_class_lists(directories: Iterable[str], root: Path) -> dict[str, ClassList]:
    """Map each directory to the nearest class list in or above it, if one is below `root`."""

    @functools.cache
    def find_files(parent: Path) -> list[Path]:
        return sorted(parent / name for name in os.listdir(parent) if name.lower() in _FILE_NAMES)

    class_lists = {}
    for directory in directories:
        parents = (p for p in (Path(directory), *Path(directory).parents) if root in p.parents)
        files = (file for parent in parents for file in find_files(parent))
        if file := next((file for file in files if file.is_file() and file.stat().st_size), None):
            class_lists[directory] = read_class_list(file)
    return class_lists


def validate_class_order(class_list: ClassList, names: Sequence[str], source: object) -> None:
    """Raise DataError if a class has different indices in `class_list` and in `names`.

    `source` is the file that defines `names`, for the message.
    """
    for index, name in enumerate(class_list.names):
        if name in names and name not in names[index : index + 1]:
            raise DataError(
                f"{class_list.file} gives {name!r} the index {index}, but {source} gives it "
                f"{names.index(name)}. Correct or remove the file that does not match the labels."
            )
