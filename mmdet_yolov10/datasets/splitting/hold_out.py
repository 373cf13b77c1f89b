"""Selects validation images for a dataset that has none, without leaking training images."""

import os
import zlib
from typing import Literal

import numpy as np

from yolov10_runtime.errors import ConfigError, DataError

from ..annotations import AnnotationTable
from ..audit import near_duplicates
from .split_record import BY_NAME, SplitRecord, decode_held_out, get_checksums
from .stratification import StratifiedSelector, compute_val_size

Task = Literal["train", "resume", "test"]


def select_held_out(
    table: AnnotationTable,
    dataset_name: object,
    held_out: str | None = None,
    record: SplitRecord | None = None,
    task: Task = "test",
) -> np.ndarray:
    """Select the validation images, none of which has been trained on.

    Args:
        table: The validated annotations of all N images.
        dataset_name: Identifies the dataset in error messages.
        held_out: The config's encoded validation images, which take precedence over `record`'s.
        record: The split record of the weights that are trained further or evaluated.
        task: 'test' keeps an earlier split unchanged, 'resume' adds new duplicates of its images,
            and 'train' extends it to the usual fraction of each class.

    Returns:
        The (N,) boolean mask of the validation images.

    Raises:
        DataError: There are fewer than two labelled images.
        ConfigError: Every candidate has been trained on.
    """
    record = record or SplitRecord()
    is_labelled = np.bincount(table.image_indices[~table.is_crowd], minlength=len(table)) > 0
    if is_labelled.sum() < 2:
        return _select_by_name(table, is_labelled, dataset_name)
    is_held_out = _match_held_out(table, record.held_out, is_labelled, dataset_name)
    if record.trained is None:  # any other image of this dataset may have been trained on
        is_trained = ~is_held_out & is_held_out.any()
    else:
        is_trained = np.isin(get_checksums(table), record.decode_trained())
    if (is_configured := _match_held_out(table, held_out, is_labelled, dataset_name)).any():
        is_held_out = is_configured
    if is_held_out.all():  # also if all images are identical, and so are on both sides
        is_held_out, is_trained = np.zeros((2, len(table)), bool)
    is_held_out = is_held_out & ~is_trained

    is_kept = is_held_out[is_labelled].any() and (task != "train" or is_configured.any())
    has_new_images = record.trained is not None and not (is_held_out | is_trained).all()
    if is_kept and not (task == "resume" and has_new_images):
        return is_held_out
    selector = StratifiedSelector(table, _hash_names(table), is_trained)
    is_val = selector.add_duplicates(is_held_out) if is_kept else selector.select(is_held_out)
    for candidate in (is_val, is_held_out):
        if candidate[is_labelled].any():
            return candidate
    if not is_trained.any():  # all are copies of one image; collect_findings reports it
        return _select_by_name(table, is_labelled, dataset_name)
    remedy = "Score them with --split all." if task == "test" else "Add images or a val split."
    raise ConfigError(
        f"{dataset_name} has no validation split, and none can be held out: the weights were "
        f"trained on {is_trained.sum()} of its {len(table)} images, and the others are "
        f"duplicates, background or needed for training. {remedy}"
    )


def _match_held_out(
    table: AnnotationTable, held_out: str | None, is_labelled: np.ndarray, dataset_name: object
) -> np.ndarray:
    """Return the (N,) mask of `held_out`'s images; all false if it is from another dataset."""
    if held_out == BY_NAME:
        return _select_by_name(table, is_labelled, dataset_name)
    checksums = decode_held_out(held_out)
    is_match = np.isin(get_checksums(table), checksums)
    expected_collisions = len(table) * len(checksums) / 2**32
    is_same_dataset = is_match.sum() > min(1000 * expected_collisions, len(checksums) / 2)
    return is_match & is_same_dataset


def _hash_names(table: AnnotationTable) -> np.ndarray:
    """Return (N,) pseudo-random priorities that depend on neither --seed nor the file order."""
    names = (
        near_duplicates.get_original_name(table.get_path(index)) for index in range(len(table))
    )
    return np.array([zlib.crc32(os.fsencode(name)) * 2654435761 % 2**32 for name in names])


def _select_by_name(
    table: AnnotationTable, is_labelled: np.ndarray, dataset_name: object
) -> np.ndarray:
    """Select by a hash of the file name alone, as version 0.1 did."""
    priorities = _hash_names(table)
    unique_priorities = np.unique(priorities[is_labelled])
    if len(unique_priorities) < 2:
        raise DataError(f"{dataset_name} needs at least two labelled images, to hold one out.")
    return priorities <= unique_priorities[compute_val_size(len(unique_priorities)) - 1]
