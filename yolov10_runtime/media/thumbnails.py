"""Small descriptors of images, whose distance shows near-duplicates."""

import cv2
import numpy as np

THUMBNAIL_SIZE = 16
NEAR_DUPLICATE_DISTANCE = 0.15  # between descriptors; unrelated photos are about 1.4 apart


def compute_thumbnail(image: np.ndarray) -> np.ndarray:
    """Returns a (height, width, 3) uint8 BGR image as a flattened 16x16 grey one."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA).ravel()


def compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Normalizes (N, 256) grey thumbnails to (N, 256) float32 vectors of about unit length.

    The result is robust to changes of brightness, contrast, size and compression.
    """
    values = thumbnails.astype(np.float32)
    values -= values.mean(1, keepdims=True)
    return values / (THUMBNAIL_SIZE * (values.std(1, keepdims=True) + 1))
