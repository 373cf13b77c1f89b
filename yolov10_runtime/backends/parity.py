"""Checks that a backend reproduces PyTorch's detections."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from ..errors import WeightsError
from ..postprocess.masks import InstanceMask
from ..postprocess.selection import PostprocessConfig
from .base import Backend

_COMPARED_ROW_COUNT = 20


def create_probe_image(height: int, width: int) -> np.ndarray:
    """Returns a deterministic, smooth (height, width, 3) uint8 image of random colours."""
    # At half contrast: saturated colours can drive a briefly trained model's activations to 50
    # times those of real images, where PyTorch's own rounding error exceeds the tolerance.
    blobs = np.random.default_rng(0).integers(64, 192, (6, 6, 3), np.uint8)
    return cv2.resize(blobs, (width, height), interpolation=cv2.INTER_CUBIC)


def validate_parity(
    backend: Backend, reference: Backend, images: Sequence[np.ndarray], tolerance: float
) -> None:
    """Checks that each of `backend`'s best detections has a counterpart in `reference`'s.

    Args:
        backend: the backend under test.
        reference: the same model in PyTorch.
        images: (height, width, 3) uint8 BGR network inputs.
        tolerance: the maximum box error as a fraction of the image's long side. Scores and mask
            logits may have a relative error of 10 times this.

    Raises:
        WeightsError: if an error exceeds `tolerance`, or `backend` returns no detections.
    """
    selection = PostprocessConfig(0, backend.info.clamp_max_detections(300))
    for pixels in images:
        actual = backend.detect(pixels, selection).take(slice(_COMPARED_ROW_COUNT))
        # Anchors with nearly equal scores may be reordered, so the reference returns many more.
        expected = reference.detect(pixels, PostprocessConfig(0, 3000))
        if backend.info.letterboxes:  # such a graph also clips its boxes
            expected = replace(expected, boxes=expected.boxes.clip(0, pixels.shape[1::-1] * 2))
        distances = np.maximum(
            np.abs(actual.boxes[:, None] - expected.boxes).max(2) / max(pixels.shape),
            np.abs(actual.scores[:, None] / (expected.scores + 1e-30) - 1) / 10,
        )
        distances[actual.labels[:, None] != expected.labels] = np.inf
        is_tied = actual.scores <= expected.scores[-1:] * (1 + 10 * tolerance)
        error = np.where(is_tied, 0, distances.min(1, initial=np.inf)).max(initial=0)
        if actual.masks is not None and expected.masks is not None and not is_tied.all():
            pairs = zip(actual.masks[~is_tied], expected.masks[distances.argmin(1)[~is_tied]])
            # The median, as an end-to-end graph clips the boxes at the border before the masks.
            error = max(error, np.median([_compute_mask_error(*pair) for pair in pairs]) / 10)
        if len(actual.scores):
            error = max(error, abs(actual.scores[0] / expected.scores[0] - 1) / 10)
        if not len(actual.scores) or not error <= tolerance:
            raise WeightsError(
                f"{backend.description} does not reproduce PyTorch on a "
                f"{pixels.shape[1]}x{pixels.shape[0]} image: error {error:.2g} > {tolerance}."
            )


def _compute_mask_error(actual: InstanceMask, expected: InstanceMask) -> float:
    """Returns the mean error of the logits, relative to their mean magnitude or to 1."""
    (patch,), (reference,) = actual.patches, expected.patches
    errors = np.abs(cv2.resize(patch, reference.shape[::-1]) - reference)
    return float(errors.mean() / max(np.abs(reference).mean(), 1))
