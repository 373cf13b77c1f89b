"""Precision, recall and F1 as functions of the score threshold."""

from typing import NamedTuple

import numpy as np

from .matching import IGNORED, MatchTable

THRESHOLDS = np.arange(1, 100) / 100


class DetectionCounts(NamedTuple):
    """Per-class counts at IoU 0.5, of the detections that score above each of THRESHOLDS."""

    true_positives: np.ndarray  # (classes, thresholds)
    detections: np.ndarray  # (classes, thresholds) true and false positives
    objects: np.ndarray  # (classes,)

    def compute_curves(self, label: int | slice = slice(None)) -> dict[str, np.ndarray]:
        """Returns (thresholds,) arrays `precision`, `recall` and `f1`, with values in [0, 1].

        Args:
            label: A class index. By default, the counts of all classes are summed.
        """
        true_positives = np.atleast_2d(self.true_positives[label]).sum(0)
        detections = np.atleast_2d(self.detections[label]).sum(0)
        objects = self.objects[label].sum()
        return dict(
            precision=np.where(detections > 0, true_positives / np.maximum(detections, 1), 1),
            recall=true_positives / max(objects, 1),
            f1=2 * true_positives / np.maximum(detections + objects, 1),
        )


def count_detections(table: MatchTable, num_classes: int) -> DetectionCounts:
    """Counts each class's true positives, detections and objects, except for ignored ones."""
    scores, labels, objects = table.detections.scores, table.detections.labels, table.ground_truth
    is_counted = (scores > THRESHOLDS[0]) & (table.matches != IGNORED)
    bins = labels[is_counted], np.searchsorted(THRESHOLDS, scores[is_counted]) - 1
    histograms = np.zeros((2, num_classes, len(THRESHOLDS)), np.int64)
    np.add.at(histograms[0], bins, table.matches[is_counted] >= 0)
    np.add.at(histograms[1], bins, 1)
    true_positives, detections = histograms[..., ::-1].cumsum(-1)[..., ::-1]
    object_counts = np.bincount(objects.labels[~objects.is_ignored], minlength=num_classes)
    return DetectionCounts(true_positives, detections, object_counts)


def find_best_threshold(f1: np.ndarray) -> float:
    """Returns the entry of THRESHOLDS with the highest `f1`, or the median of tied entries."""
    best = np.flatnonzero(f1 == f1.max())
    return float(THRESHOLDS[best[len(best) // 2]])
