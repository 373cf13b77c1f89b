"""Assigns an error type to each false positive and false negative at a score threshold."""

from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..matching import MATCH_IOU, UNMATCHED, MatchTable


class ErrorType(IntEnum):
    """A false positive that overlaps several objects gets the type with the highest value."""

    BACKGROUND = 0
    POOR_BOX = 1
    REPEATED = 2
    WRONG_CLASS = 3
    MISSED = 4

    @property
    def display_name(self) -> str:
        """The name in plots and on the console, such as 'poor box'."""
        return self.name.lower().replace("_", " ")


class DetectionErrors(NamedTuple):
    """E errors, as (E,) arrays of indices into a `MatchTable`."""

    types: np.ndarray  # ErrorType values
    images: np.ndarray
    detections: np.ndarray  # -1 for MISSED
    objects: np.ndarray  # -1 for BACKGROUND

    def take(self, index: np.ndarray | slice) -> "DetectionErrors":
        """Returns the errors that a mask, an index array or a slice selects."""
        return DetectionErrors(*(column[index] for column in self))


def mark_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Returns a mask that is True where a value of the 1-D array occurs for the first time."""
    mask = np.zeros(len(values), bool)
    mask[np.unique(values, return_index=True)[1]] = True
    return mask


def classify_errors(table: MatchTable, threshold: float) -> DetectionErrors:
    """Classifies the errors of the detections that score above `threshold`.

    Returns:
        The false positives in the table's order, followed by the missed objects. An object that
        a false positive is attributed to does not count as missed.
    """
    scores, ground_truth = table.detections.scores, table.ground_truth
    is_false_positive = (table.matches == UNMATCHED) & (scores > threshold)
    is_false_negative = ~ground_truth.is_ignored & (table.matched_scores <= threshold)
    pairs = table.overlaps.take(is_false_positive[table.overlaps.detections])
    is_same_class = table.detections.labels[pairs.detections] == ground_truth.labels[pairs.objects]
    # A loose box beside an object that has a true positive is on something else.
    loose_types = ErrorType.POOR_BOX * (is_same_class & is_false_negative[pairs.objects])
    tight_types = np.where(is_same_class, ErrorType.REPEATED, ErrorType.WRONG_CLASS)
    pair_types = np.where(pairs.ious >= MATCH_IOU, tight_types, loose_types)
    order = np.argsort(-pair_types, kind="stable")  # within a type, the highest IoU stays first
    order = order[(pair_types[order] > 0) & ~ground_truth.is_ignored[pairs.objects[order]]]
    best = order[mark_first_occurrences(pairs.detections[order])]

    detections = np.flatnonzero(is_false_positive)
    types, objects = np.full_like(detections, ErrorType.BACKGROUND), np.full_like(detections, -1)
    rows = np.searchsorted(detections, pairs.detections[best])
    types[rows], objects[rows] = pair_types[best], pairs.objects[best]
    # Only an object's highest-scoring detection counts as a wrong class.
    rows = np.flatnonzero(types == ErrorType.WRONG_CLASS)
    is_outscored = scores[detections[rows]] <= table.matched_scores[objects[rows]]
    types[rows[is_outscored | ~mark_first_occurrences(objects[rows])]] = ErrorType.REPEATED

    missed = np.setdiff1d(np.flatnonzero(is_false_negative), objects)
    return DetectionErrors(
        np.append(types, np.full_like(missed, ErrorType.MISSED)),
        np.append(table.detection_images[detections], table.object_images[missed]),
        np.append(detections, np.full_like(missed, -1)),
        np.append(objects, missed),
    )


def count_confusions(table: MatchTable, num_classes: int, threshold: float) -> list[list[int]]:
    """Computes the confusion matrix of the detections that score above `threshold`.

    Each object counts once. It is in another class's column if it has a WRONG_CLASS error.

    Returns:
        The nonzero entries as sorted [actual class, predicted class, count] rows. The class
        `num_classes` is the background.
    """
    errors, ground_truth = classify_errors(table, threshold), table.ground_truth
    false_positives = errors.take(errors.types != ErrorType.MISSED)
    false_labels = table.detections.labels[false_positives.detections]
    is_wrong_class = false_positives.types == ErrorType.WRONG_CLASS
    confused = false_positives.objects[is_wrong_class]
    predicted = np.where(table.matched_scores > threshold, ground_truth.labels, num_classes)
    # A true positive that a wrong class outscores counts against the background instead.
    predicted[confused], false_labels[is_wrong_class] = (
        false_labels[is_wrong_class],
        predicted[confused],
    )
    is_counted = ~ground_truth.is_ignored
    counts = Counter(zip(ground_truth.labels[is_counted].tolist(), predicted[is_counted].tolist()))
    counts.update((num_classes, label) for label in false_labels.tolist() if label < num_classes)
    return [[*pair, count] for pair, count in sorted(counts.items())]
