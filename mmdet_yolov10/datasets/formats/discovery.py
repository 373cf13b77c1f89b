"""Detects a dataset's label format and finds its splits."""

import os
from pathlib import Path

from yolov10_runtime.errors import DataError, format_truncated_list

from ..cache import memoize_in_index
from ..source_files import list_source_files
from .coco import CocoSplit, find_coco_files, find_sibling_files
from .shape_annotation_layout import find_shape_annotation_splits
from .shape_annotations import ShapeAnnotationSplit
from .split_names import list_visible_entries, select_exact_names
from .unsupported import detect_unsupported_format
from .yolo import YoloSplit
from .yolo_layout import YAML_SUFFIXES, find_yolo_splits, has_labels_without_names, read_yaml_splits

_SUPPORTED_FORMATS_HINT = (
    "Use COCO JSON, YOLO text with a data.yaml or a classes.txt, Pascal VOC XML, CVAT XML or "
    "LabelMe JSON."
)
Split = CocoSplit | YoloSplit | ShapeAnnotationSplit
Splits = dict[str, Split | DataError]


def find_splits(path: str | os.PathLike[str]) -> Splits:
    """Detect a dataset's format and find its splits.

    Args:
        path: A directory, a data.yaml, a COCO JSON file or a CVAT XML file.

    Returns:
        The reader of each split by canonical name; '' for labels that name no split. A missing or
        ambiguous split maps to a DataError, to be raised only if it is used.

    Raises:
        DataError: `path` does not exist or has no labels in a supported format.
    """
    return dict(_discover_splits(Path(os.path.abspath(Path(path).expanduser()))))


@memoize_in_index
def _discover_splits(path: Path) -> Splits:
    """Try YOLO, COCO, and then the shape formats on the absolute `path`."""
    if not path.exists():
        raise DataError(
            f"There is no dataset at {path}. --data takes a directory, a data.yaml or a COCO "
            "JSON file. COCO itself needs annotations/instances_val2017.json and val2017/, and the "
            "same for train2017."
        )
    if path.is_file():
        if path.suffix.lower() in YAML_SUFFIXES:
            return dict(read_yaml_splits(path))
        if path.suffix.lower() == ".json":
            with path.open("rb") as file:
                if b'"images"' not in file.read(2**20):
                    _reject_unsupported_format([str(path)])
            return _select_coco_files(find_sibling_files(path))
        if path.suffix.lower() == ".xml" and (
            cvat_splits := find_shape_annotation_splits(
                path.parent, list_source_files(path.parent), path
            )
        ):
            return dict(cvat_splits)
        _reject_unsupported_format([str(path)])
        raise DataError(
            f"{path} is not a directory, a .yaml, a .json or a CVAT .xml. If it is an archive, "
            "unpack it."
        )
    directories = [entry for entry in list_visible_entries(path) if entry.is_dir()]
    # Unpacking an archive often leaves one directory inside another.
    roots, unlabelled_splits = [path, *(directories if len(directories) == 1 else ())], Splits()
    for root in roots:
        yolo_splits: Splits = dict(find_yolo_splits(root))
        # A COCO dataset may have a classes.txt or a data.yaml too.
        if any(
            isinstance(split, YoloSplit) and split.has_labels() for split in yolo_splits.values()
        ):
            return yolo_splits
        if splits := _select_coco_files(find_coco_files(root)):
            return splits
        unlabelled_splits = unlabelled_splits or yolo_splits
    files = list_source_files(path)
    if splits := dict(find_shape_annotation_splits(path, files)) or unlabelled_splits:
        return splits
    _reject_unsupported_format(files)
    if any(map(has_labels_without_names, roots)):
        raise DataError(
            f"{path} has YOLO labels, but their class names are missing. Add a classes.txt with "
            "one name on each line, or a data.yaml with `names`."
        )
    raise DataError(f"{path} has no labels that can be found. {_SUPPORTED_FORMATS_HINT}")


def _reject_unsupported_format(files: list[str]) -> None:
    """Raise a DataError that names the format if `files` are in an unsupported one."""
    if description := detect_unsupported_format(files):
        raise DataError(
            f"The labels are {description}, which is not supported. {_SUPPORTED_FORMATS_HINT}"
        )


def _select_coco_files(files_by_split: dict[str, list[Path]]) -> Splits:
    """Select one COCO file per split; an ambiguous split maps to a DataError."""
    splits: Splits = {}
    for name, candidates in files_by_split.items():
        files = select_exact_names(candidates)
        message = f"Several files could be the labels: {format_truncated_list(files)}. Pass one."
        splits[name] = CocoSplit(files[0]) if len(files) == 1 else DataError(message)
    return splits
