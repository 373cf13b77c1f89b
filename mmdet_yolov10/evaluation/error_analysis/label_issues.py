"""Ranks the false positives that may be errors in the annotations."""

import numpy as np

from ..matching import MATCH_IOU, MatchTable, find_overlaps, select_matchable
from .classification import DetectionErrors, ErrorType, classify_errors, mark_first_occurrences


def rank_label_issues(table: MatchTable, threshold: float) -> tuple[DetectionErrors, np.ndarray]:
    """Finds the detections above `threshold` that contradict the annotations.

    Returns:
        The errors, at most one per object, and their (E,) suspicion in [0, 1], by descending
        suspicion. It grows with a detection's score margin over any detection that agrees with
        the annotation, and with how rare its error type is among the detections above that margin.
    """
    errors = classify_errors(table, threshold)
    errors = errors.take(errors.types != ErrorType.MISSED)
    margins = _compute_margins(table, errors, threshold)
    order = np.argsort(-margins, kind="stable")[: np.count_nonzero(margins > 0)]
    errors, margins = errors.take(order), margins[order]
    true_scores = np.sort(table.matched_scores[table.matched_scores > threshold])
    true_counts = len(true_scores) - np.searchsorted(true_scores, margins)
    one_hot_types = errors.types[:, None] == np.arange(len(ErrorType))
    error_counts = one_hot_types.cumsum(0)[one_hot_types]
    suspicions = 1 - (1 - margins) * (error_counts + 1) / (error_counts + true_counts + 2)
    order = np.argsort(-suspicions, kind="stable")
    return errors.take(order), suspicions[order]


def _compute_margins(table: MatchTable, errors: DetectionErrors, threshold: float) -> np.ndarray:
    """Returns each false positive's score margin; it is at most 0 if it raises no new issue."""
    false_positives, objects = table.detections.take(errors.detections), errors.objects
    # The best score that agrees with each annotation. The extra entry is for the object index -1.
    supports, candidates = np.zeros(len(table.matched_scores) + 1), select_matchable(table)
    np.maximum.at(supports, candidates.objects, table.detections.scores[candidates.detections])
    supports[:-1][table.matched_scores > threshold] = np.inf
    # Stacking the images vertically lets one search find the duplicate boxes in all of them.
    boxes = false_positives.boxes
    offsets = errors.images * (2 * float(np.abs(boxes).max(initial=0)) + 1)
    boxes = boxes + offsets[:, None] * [0, 1, 0, 1]
    first, second, ious = find_overlaps(boxes, boxes, np.zeros(len(boxes), bool))
    is_duplicate = np.isin(np.arange(len(boxes)), second[(first < second) & (ious >= MATCH_IOU)])
    is_new = np.where(objects < 0, ~is_duplicate, mark_first_occurrences(objects))
    return np.where(is_new, false_positives.scores - supports[objects], 0)
