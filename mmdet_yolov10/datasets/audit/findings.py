"""Non-fatal findings, such as leaks between splits, and the list of files that were read."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from yolov10_runtime.errors import DataError, format_truncated_list
from yolov10_runtime.media.thumbnails import compute_descriptors

from ..annotations import AnnotationTable
from ..formats.split_names import parse_split_name
from ..index import find_splits, is_default_subset
from ..source_files import is_image, list_source_files
from . import near_duplicates
from .label_validation import find_duplicate_boxes

Finding = tuple[str, list[str]]  # a message with a count, and the affected items


def collect_findings(splits: Mapping[str, AnnotationTable]) -> list[Finding]:
    """Find leaks between splits, class conflicts, untrained classes and the readers' notes.

    Args:
        splits: Validated tables with the same classes, by split name. The first is for training.

    Returns:
        A (message, affected items) pair for each finding.
    """
    train, *_ = splits.values()
    names, leaks, findings = list(splits), list[Finding](), list[Finding]()
    for index, name in enumerate(names):
        for earlier_name in names[:index]:
            leaks += find_leaks(name, splits[name], earlier_name, splits[earlier_name])
        findings.append(
            (f"{name} box(es) are labelled with two classes", _find_class_conflicts(splits[name]))
        )
    trained_labels = {*train.labels[~train.is_crowd].tolist(), *train.unlisted_labels}
    untrained_classes = [
        name for label, name in enumerate(train.classes) if label not in trained_labels
    ]
    findings.append(("class(es) have no training boxes, and cannot be learned", untrained_classes))
    notes: dict[str, list[str]] = {}
    for message, item in dict.fromkeys(note for table in splits.values() for note in table.notes):
        notes.setdefault(message, []).append(item)
    findings += notes.items()
    return leaks + [(f"{len(items)} {message}", items) for message, items in findings if items]


def find_leaks(
    evaluated_name: str, evaluated: AnnotationTable, reference_name: str, reference: AnnotationTable
) -> list[Finding]:
    """Find the images of one split that duplicate images of another.

    Args:
        evaluated_name: The name of `evaluated`, for messages.
        evaluated: The validated table whose images are reported.
        reference_name: The name of `reference`, for messages.
        reference: The validated table to compare with, usually the training split.

    Returns:
        At most one finding each for exact copies, adjacent video frames and near-duplicates.
    """
    tables = (reference, evaluated)
    paths = [table.get_path(image_index) for table in tables for image_index in range(len(table))]
    digests, shapes, thumbnails = (
        np.concatenate([getattr(table, name) for table in tables])
        for name in ("digests", "shapes", "thumbnails")
    )
    descriptors = compute_descriptors(thumbnails)
    image_indices = np.arange(len(paths))
    names = _get_frame_names(paths)
    order = near_duplicates.argsort_names(names)
    frames = near_duplicates.find_adjacent_frames(
        names, order, shapes, descriptors, require_motion=True
    )
    pairs_by_kind = {
        "are a copy of a": near_duplicates.find_duplicates(paths, digests),
        "appear to be a video frame adjacent to a": frames,
        "are a near-duplicate of a": near_duplicates.find_near_duplicates(
            descriptors, image_indices[len(reference) :], image_indices[: len(reference)]
        ),
    }
    total = f"{len(evaluated)} {evaluated_name} images"
    leaks, reported = [], set[int]()
    for kind, pairs in pairs_by_kind.items():
        ordered = np.sort(pairs, axis=1).tolist()
        matches = {second: first for first, second in ordered if first < len(reference) <= second}
        items = [f"{paths[i]} ({paths[matches[i]]})" for i in sorted(matches.keys() - reported)]
        if items:
            leaks.append((f"{len(items)} of {total} {kind} {reference_name} image", items))
        reported.update(matches)
    return leaks


def format_finding(finding: Finding) -> str:
    """Return one sentence with a finding's message and its first few items."""
    return f"{finding[0]}: {format_truncated_list(finding[1])}."


def _get_frame_names(paths: list[str]) -> list[str]:
    """Return the file names, with directories where each directory restarts the numbering."""
    names, first_paths = list(map(near_duplicates.get_original_name, paths)), dict[str, str]()
    restarted_series = {
        near_duplicates.get_series_name(name)
        for name, path in zip(map(os.path.basename, paths), paths)
        if first_paths.setdefault(name, path) != path
    }
    return [
        os.path.join(os.path.dirname(path), name)
        if restarted_series and near_duplicates.get_series_name(name) in restarted_series
        else name
        for name, path in zip(names, paths)
    ]


def _find_class_conflicts(table: AnnotationTable) -> list[str]:
    """Describe each box that appears twice in an image with different classes."""
    later_rows, earlier_rows = find_duplicate_boxes(
        table.image_indices, *table.boxes.round(2).T.view(np.int64)
    )
    return [
        f"{table.get_path(table.image_indices[row])} "
        f"({table.classes[table.labels[earlier_row]]} and {table.classes[table.labels[row]]})"
        for row, earlier_row in zip(later_rows.tolist(), earlier_rows.tolist())
        if table.labels[row] != table.labels[earlier_row]
    ]


def describe_source_files(data: str) -> tuple[list[str], list[Finding]]:
    """Report which files of the dataset at the path `data` are read.

    Returns:
        One "split: location" line per split, and the findings about images and label files that no
        split reads.
    """
    lines, used_paths, root = [], set[str](), Path(data).expanduser().absolute()
    splits = find_splits(root)
    for name, split in splits.items():
        if not name and "train" in splits and not is_default_subset(split):
            continue  # only --split all reads it
        lines.append(f"{name or 'Labels'}: {split}")
        if not isinstance(split, DataError):
            used_paths.update(map(os.path.abspath, split.label_files))
            with suppress(DataError):  # raised again when the split is used
                used_paths.update(
                    os.path.abspath(os.fsdecode(path)) for path in split.read().paths.tolist()
                )
    if root.is_file() and root.stem.lower() not in ("data", "dataset"):
        return lines, []  # its directory may contain unrelated files
    files = list_source_files(root.parent if root.is_file() else root)
    stems = {_get_stem(file) for file in files if is_image(file)}
    unread_files = [file for file in files if os.path.abspath(file) not in used_paths]
    images = [file for file in unread_files if is_image(file)]
    label_files = [file for file in unread_files if _may_hold_labels(file, stems)]
    kinds = (
        ("image(s) are in no split", images),
        ("file(s) that may hold labels are not read", label_files),
    )
    return lines, [
        (f"{len(items)} {message}", _summarize_by_directory(items))
        for message, items in kinds
        if items
    ]


def _get_stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _may_hold_labels(file: str, image_stems: set[str]) -> bool:
    """Return whether `file` is JSON, XML, or a text file named after a split."""
    if file.lower().endswith(".txt"):  # a per-image label file is reported through its image
        is_list = parse_split_name(_get_stem(file)) and _get_stem(file) not in image_stems
        return bool(is_list) and "ImageSets" not in file
    return file.lower().endswith((".json", ".xml"))


def _summarize_by_directory(files: Iterable[str]) -> list[str]:
    """List `files`, replacing more than three in one directory by their count."""
    counts = Counter(map(os.path.dirname, files := list(files)))
    listed_files = [file for file in files if counts[os.path.dirname(file)] <= 3]
    return [
        *(f"{count} in {directory}" for directory, count in counts.most_common() if count > 3),
        *listed_files,
    ]
