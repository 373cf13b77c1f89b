"""The AP50 that each error type costs, after TIDE (Bolya et al., 2020).

Unlike TIDE, only the errors at one score threshold are corrected: those that the plots show.
Without a threshold, some low-scoring box of another class lies on nearly every missed object.
"""

import numpy as np

from ..matching import UNMATCHED, MatchTable
from .classification import DetectionErrors, ErrorType

_RECALL_LEVELS = np.linspace(0, 1, 101)  # COCO's


def compute_error_costs(
    table: MatchTable, errors: DetectionErrors, threshold: float
) -> dict[ErrorType, float]:
    """Computes the AP50 that correcting each error type alone would gain.

    Args:
        table: The matches of all images.
        errors: The result of `classify_errors` at `threshold`.
        threshold: The score that a missed object's new detection gets.

    Returns:
        The gain for each type, in [0, 1].
    """
    scores, ground_truth = table.detections.scores, table.ground_truth
    # Row t holds each object's score after correcting type t. The last row corrects nothing.
    true_scores = np.tile(table.matched_scores, (len(ErrorType) + 1, 1))
    gains = errors.take(~np.isin(errors.types, (ErrorType.BACKGROUND, ErrorType.REPEATED)))
    gained_scores = np.append(scores, threshold)[gains.detections]  # -1 selects the threshold
    np.maximum.at(true_scores, (gains.types, gains.objects), gained_scores)
    types = np.full(len(scores) + 1, -1, np.int8)
    types[errors.detections] = errors.types

    false_positives = np.flatnonzero(table.matches == UNMATCHED)
    false_positives = false_positives[np.argsort(table.detections.labels[false_positives])]
    false_labels = table.detections.labels[false_positives]
    classes = np.unique(ground_truth.labels[~ground_truth.is_ignored])
    aps = np.zeros(len(true_scores))
    for label in classes:
        rows = false_positives[slice(*np.searchsorted(false_labels, (label, label + 1)))]
        rows = rows[np.argsort(scores[rows])]
        false_scores, false_types = scores[rows], types[rows]
        is_class = (ground_truth.labels == label) & ~ground_truth.is_ignored
        for corrected, class_scores in enumerate(true_scores[:, is_class]):
            aps[corrected] += _compute_ap(class_scores, false_scores[false_types != corrected])
    return dict(zip(ErrorType, ((aps - aps[-1]) / max(len(classes), 1)).tolist()))


def _compute_ap(true_scores: np.ndarray, false_scores: np.ndarray) -> float:
    """Returns the AP, given each object's score or -inf, and ascending false positive scores."""
    scores = np.sort(true_scores)[::-1]
    true_counts = np.arange(1, len(scores) + 1)
    false_counts = len(false_scores) - np.searchsorted(false_scores, scores, side="right")
    precision = np.where(np.isfinite(scores), true_counts / (true_counts + false_counts), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[np.searchsorted(true_counts / len(scores), _RECALL_LEVELS)].mean())
