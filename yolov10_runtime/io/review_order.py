"""Ranks model-labelled images by how much correction they are likely to need."""

from collections.abc import Sequence

import numpy as np

from ..media.thumbnails import NEAR_DUPLICATE_DISTANCE, compute_descriptors

MIN_CANDIDATE_SCORE = 0.05
MAX_REVIEW_ROWS = 10_000  # each image is compared with the listed ones, so this bounds the time


def compute_uncertainty(scores: np.ndarray, score_thr: float) -> float:
    """Returns the expected number of corrections, taking each of `scores` as a probability.

    A box above `score_thr` is written and may be false; one below it is omitted and may be true.
    """
    return float(np.where(scores > score_thr, 1 - scores, scores).sum())


def rank_for_review(uncertainties: Sequence[float], thumbnails: np.ndarray) -> dict[int, int]:
    """Orders N images by descending uncertainty, omitting near-duplicates of earlier ones.

    Args:
        uncertainties: one value for each image.
        thumbnails: (N, 256), from `compute_thumbnail`.

    Returns:
        For at most MAX_REVIEW_ROWS image indices, in order, the number of omitted near-duplicates.
    """
    descriptors, indices, counts = compute_descriptors(thumbnails), list[int](), list[int]()
    listed = np.empty_like(descriptors[:MAX_REVIEW_ROWS])
    norms = np.empty(len(listed), np.float32)
    for index in np.argsort(np.negative(uncertainties), kind="stable").tolist():
        vector, count = descriptors[index], len(indices)
        distances = norms[:count] - 2 * (listed[:count] @ vector) + vector @ vector
        if count and distances.min() < NEAR_DUPLICATE_DISTANCE**2:
            counts[distances.argmin()] += 1
        elif count == MAX_REVIEW_ROWS:
            break
        else:
            listed[count], norms[count] = vector, vector @ vector
            indices.append(index)
            counts.append(0)
    return dict(zip(indices, counts))
