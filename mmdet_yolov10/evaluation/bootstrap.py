"""Each class's AP on resampled images, for confidence intervals.

hotcoco's bootstrap gives an interval for the mean over classes only.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array

from .matching import IGNORED, MatchedImage, build_match_table, match_greedily

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_LEVELS = np.linspace(0, 1, 101)


def draw_image_counts(image_count: int, sample_count: int) -> np.ndarray:
    """Returns how often each image is in each seeded bootstrap sample, as (images, samples)."""
    probabilities = np.full(image_count, 1 / image_count)
    return np.random.default_rng(0).multinomial(image_count, probabilities, sample_count).T.copy()


def compute_resampled_ap(
    images: Sequence[MatchedImage], class_count: int, image_counts: np.ndarray
) -> np.ndarray:
    """Computes COCO's AP of each class, with each image repeated as `image_counts` says.

    Args:
        images: N results of `match_image`.
        class_count: The number of classes; labels are below it.
        image_counts: (N, samples) integers.

    Returns:
        (classes, samples) fractions; NaN where a sample has no object of the class.
    """
    table, weights = build_match_table(images), image_counts.astype(np.float32)
    matches = [
        np.concatenate([match_greedily(image, threshold) for image in images])
        for threshold in _IOU_THRESHOLDS
    ]
    order = np.argsort(-table.detections.scores, kind="stable")
    labels, objects = table.detections.labels[order], table.ground_truth
    ap = np.full((class_count, weights.shape[1]), np.nan)
    for label in np.unique(objects.labels[~objects.is_ignored]):
        rows, is_target = order[labels == label], (objects.labels == label) & ~objects.is_ignored
        object_counts = image_counts[table.object_images[is_target]].sum(0)
        values = [
            _compute_ap(table.detection_images[rows], match[rows], weights, object_counts)
            for match in matches
        ]
        ap[label] = np.where(object_counts > 0, np.mean(values, 0), np.nan)
    return ap


def _compute_ap(
    images: np.ndarray, matches: np.ndarray, weights: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """Returns each sample's AP at one IoU threshold, given detections by descending score."""
    images, is_true = images[matches != IGNORED], matches[matches != IGNORED] >= 0
    if not is_true.any():
        return np.zeros(len(object_counts))
    # Precision matters only at true positives, so the detections up to each are summed at once.
    segments = is_true.cumsum() - is_true
    shape = (int(is_true.sum()) + 1, len(weights))
    segment_images = coo_array((np.ones(len(images), np.float32), (segments, images)), shape)
    detection_counts = (segment_images.tocsr() @ weights)[:-1].cumsum(0)
    true_counts = weights[images[is_true]].cumsum(0)
    precision = true_counts / np.maximum(detection_counts, 1)
    precision = np.maximum.accumulate(precision[::-1])[::-1]
    recall = true_counts.astype(np.float64) / np.maximum(object_counts, 1)
    level_counts = np.diff(np.searchsorted(_RECALL_LEVELS, recall, "right"), axis=0, prepend=0)
    return (precision * level_counts).sum(0) / len(_RECALL_LEVELS)
