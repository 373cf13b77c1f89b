"""The dataset index: maps a split name to its label files and their validated annotations.

Inside a `cache_reads` block, each directory listing, parse and validation happens once.
"""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from mmengine.logging import MMLogger, print_log

from yolov10_runtime.classes import match_classes, merge_classes
from yolov10_runtime.errors import DataError, format_truncated_list

from ..utils.console import log_detail
from .annotations import AnnotationTable, concatenate_tables
from .audit.label_validation import read_validated_split
from .cache import memoize_in_index
from .formats.coco import CocoSplit
from .formats.discovery import Split, Splits, find_splits
from .formats.shape_annotations import ShapeAnnotationSplit
from .formats.split_names import get_canonical_split
from .formats.yolo_layout import UnusedSplitError
from .splitting.hold_out import select_held_out

_MAX_LOGGED_ITEMS = 50  # in the log file
_MAX_SHOWN_ITEMS = 3  # on the console


class NoBoxesError(DataError):
    """A split has no box of the requested classes."""


def _get_split(splits: Splits, name: str, path: object) -> Split:
    """Return the split called `name`, or raise its error or one that lists the available splits."""
    if name not in splits:
        available = ", ".join(name or "(unnamed)" for name in splits) or "none"
        raise DataError(f"{path} has no '{name}' split. Its splits: {available}.")
    split = splits[name]
    if isinstance(split, DataError):
        raise split
    return split


class SplitSource(NamedTuple):
    """The label files of one split.

    Attributes:
        name: The canonical split name, or 'all'.
        files: The reader of the split's label files.
        class_source: The reader whose class list applies to the whole dataset.
        holds_out: Whether `files` is divided into train and val automatically.
        held_out: The validation images of an earlier run, as `encode_held_out` returns them.
        other_files: Further readers that belong to this split, or the errors of unreadable ones.
    """

    name: str
    files: Split
    class_source: Split
    holds_out: bool = False
    held_out: str | None = None
    other_files: tuple[Split | DataError, ...] = ()

    @property
    def classes(self) -> list[str]:
        """The dataset's distinct class names, in label order."""
        return list(dict.fromkeys(self.class_source.classes))


def find_source(path: str | os.PathLike[str], split: str) -> SplitSource:
    """Find the label files of a split.

    Args:
        path: A dataset's directory, data.yaml, COCO JSON file or CVAT XML file.
        split: A split name in any known spelling, or 'all'.

    Returns:
        The split's source. Without a validation split, 'train' and 'val' share their files.

    Raises:
        DataError: The dataset or the split does not exist.
    """
    name, splits = get_canonical_split(split), find_splits(path)
    if "" in splits and "train" not in splits:
        splits["train"] = splits.pop("")
    lacks_val = isinstance(splits.get("val"), UnusedSplitError | None)
    holds_out = name in ("train", "val") and "train" in splits and lacks_val
    names = ["train" if holds_out else name]
    if name == "all":
        present = (key for key in splits if not isinstance(splits[key], UnusedSplitError))
        names = sorted(present, key=lambda key: key != "train") or ["train"]
    elif names == ["train"] and is_default_subset(splits.get("")):
        names.append("")
    files, other_files = _get_split(splits, names[0], path), tuple(splits[key] for key in names[1:])
    train = splits.get("train")
    class_source = train if isinstance(train, CocoSplit) else files
    return SplitSource(name, files, class_source, holds_out, other_files=other_files)


def is_default_subset(split: Split | DataError | None) -> bool:
    """Return whether `split` is CVAT's COCO file of tasks without a subset (training data)."""
    return isinstance(split, CocoSplit) and split.file.stem == "instances_default"


def read_source(source: SplitSource) -> AnnotationTable:
    """Return the validated annotations of all of `source`'s files, before any hold-out."""
    split_tables = [read_validated_split(source.files)]
    for files in source.other_files:
        try:
            if isinstance(files, DataError):
                raise files
            split_tables.append(read_validated_split(files))
        except DataError as error:  # test splits are often published without labels
            if source.name != "all":
                raise
            skipped_items = [*split_tables[0].skipped_items, ("split", f"a whole split: {error}")]
            split_tables[0] = replace(split_tables[0], skipped_items=skipped_items)
    if isinstance(source.files, ShapeAnnotationSplit):  # each split lists only the classes it uses
        classes = source.classes
        split_tables = [
            replace(_remap_classes(split_table, classes, None), category_ids=[])
            for split_table in split_tables
        ]
    elif len(split_tables) > 1:
        classes = functools.reduce(merge_classes, (t.classes for t in split_tables), list[str]())
        split_tables = [_remap_classes(split_table, classes, None) for split_table in split_tables]
    return functools.reduce(concatenate_tables, split_tables)


@memoize_in_index
def _select_val_mask(source: SplitSource) -> np.ndarray:
    """Return the (image_count,) mask of the validation images of a source that holds some out."""
    return select_held_out(read_source(source), source.files, source.held_out)


@memoize_in_index
def _read_partition(source: SplitSource) -> AnnotationTable:
    """Return the labels of `source`, which is one side of the automatic split if there is one."""
    table = read_source(source)
    if not source.holds_out:
        return table
    is_val = _select_val_mask(source._replace(name="train"))
    summary = f"No validation split, so one is held out: {is_val.sum()} of {len(table)} images."
    table = replace(table, split_summary=summary)
    return table.take_images(is_val if source.name == "val" else ~is_val)


def load_labels(
    source: SplitSource,
    classes: Sequence[str] | None = None,
    class_subset: Sequence[str] | None = None,
) -> AnnotationTable:
    """Return a split's validated annotations, after the automatic split if there is one.

    Args:
        source: The split to read.
        classes: The class names that labels index. Boxes of other classes are dropped. Defaults to
            `class_subset`, or else to `source.classes`.
        class_subset: If set, boxes of classes outside it are dropped too.

    Raises:
        DataError: No box remains, or neither class list is set and a box has a class that the
            training split lacks.
    """
    table = _remap_classes(
        _read_partition(source), classes or class_subset or source.classes, class_subset
    )
    if not (classes or class_subset):
        validate_known_classes(table, source.files)
    if table.is_crowd.all():
        raise NoBoxesError(
            f"{source.files} has no boxes of the classes "
            f"{format_truncated_list(class_subset or table.classes, 10)}. "
            f"Its classes are {format_truncated_list(table.excluded_classes, 10)}."
        )
    return table


@memoize_in_index
def _log_once(logger: MMLogger, message: str, level: int) -> None:
    """Log a message once per logger, although the train and val datasets may both have it."""
    print_log(message, logger, level)


def log_labels(
    table: AnnotationTable, source: SplitSource, class_subset: Sequence[str] | None
) -> None:
    """Log the automatic split and the dropped items of `table`, a result of `load_labels`."""
    source_table, warnings = _read_partition(source), []
    logger = MMLogger.get_current_instance()
    if table.split_summary:
        _log_once(logger, table.split_summary, logging.INFO)
    for index, (_, text) in enumerate(table.skipped_items[:_MAX_LOGGED_ITEMS]):
        if index < _MAX_SHOWN_ITEMS:
            warnings.append(f"Left out {text}")
        else:
            log_detail(f"Left out {text}")
    if len(table.skipped_items) > _MAX_SHOWN_ITEMS:
        split = "train" if source.holds_out else source.name
        summary = f"{len(table.skipped_items)} item(s) of the {split} split were left out."
        warnings.append(f"{summary} tools/check_data.py lists them all.")
    if ignored_count := int(source_table.is_crowd.sum()):
        log_detail(
            f"{ignored_count} box(es) of the {source.name} split are marked as crowd, ignore or "
            "difficult, and are not targets."
        )
    if source.holds_out and source.name == "val":
        tables = (_read_partition(source._replace(name="train")), source_table)
        if len(missing := np.setdiff1d(*(side.labels[~side.is_crowd] for side in tables))):
            names = format_truncated_list(
                (source_table.classes[i] for i in missing), _MAX_LOGGED_ITEMS
            )
            warnings.append(
                f"These classes have too few independent images to be validated: {names}."
            )
    matches = match_classes(source_table.classes, class_subset or ())
    if absent := [
        repr(name) for index, name in enumerate(class_subset or ()) if index not in matches
    ]:
        warnings.append(
            f"metainfo names {format_truncated_list(absent)}, which {source.files} lacks."
        )
    if table.excluded_classes:
        names = format_truncated_list(table.excluded_classes, _MAX_LOGGED_ITEMS)
        warnings.append(f"The {source.name} split's boxes of these classes are left out: {names}.")
    for message in warnings:
        _log_once(logger, message, logging.WARNING)


def validate_known_classes(table: AnnotationTable, location: object) -> None:
    """Raise a DataError that names `location` if `table.excluded_classes` is not empty."""
    if table.excluded_classes:
        names = format_truncated_list(map(repr, table.excluded_classes))
        raise DataError(
            f"{location} has boxes of {names}, which the training split does not have. "
            f"Its classes are {format_truncated_list(map(repr, table.classes), 10)}."
        )


def _remap_classes(
    table: AnnotationTable, classes: Sequence[str], class_subset: Sequence[str] | None
) -> AnnotationTable:
    """Relabel the boxes as indices into `classes`, matched by name, and drop the unmatched."""
    matches = match_classes(table.classes, classes)
    if class_subset:
        subset_matches = match_classes(table.classes, class_subset)
        matches = [
            None if index is None else match for match, index in zip(matches, subset_matches)
        ]
    used_labels = np.unique(table.labels).tolist()
    new_labels = np.array([-1 if match is None else match for match in matches])[table.labels]
    category_ids = dict(zip(matches, table.category_ids or range(len(matches))))
    renumbered = replace(
        table,
        classes=list(classes),
        labels=new_labels,
        category_ids=[category_ids.get(label) for label in range(len(classes))],
        excluded_classes=[table.classes[label] for label in used_labels if matches[label] is None],
    )
    return renumbered.take_boxes(new_labels >= 0) if renumbered.excluded_classes else renumbered
