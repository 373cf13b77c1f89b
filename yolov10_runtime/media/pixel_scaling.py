"""Converts 16-bit and transparent images to 8-bit BGR.

A model records the version of this conversion that it was trained with, as `pixel_scaling`.
Version 1 scales by the bit depth and discards alpha. Version 2 also stretches a narrow range of
16-bit values, and composites transparent pixels over a contrasting background.
"""

from collections.abc import Iterator

import cv2
import numpy as np

LEGACY_PIXEL_SCALING, PIXEL_SCALING = 1, 2
STRIP_PIXELS = 2**21  # bounds the temporary arrays for a large image
_SENSOR_BITS = (8, 10, 12, 14, 16)
_MIN_USED_RANGE = 0.5  # of the bit depth's range; a narrower one is stretched
_TAIL_FRACTION = 0.01  # of the samples, at each end, which may be outliers
_BACKGROUND_LEVELS = (255, 114, 0)  # in order of preference
_MIN_CONTRAST = 64  # grey levels


def convert_to_bgr8(
    samples: np.ndarray, alpha: np.ndarray | None, pixel_scaling: int
) -> np.ndarray:
    """Converts an image's samples to the network's 8-bit input.

    Args:
        samples: (height, width, 3) BGR or (height, width) grey, as uint8 or uint16. Not modified.
        alpha: (height, width) uint8 straight (not premultiplied) opacity, or None.
        pixel_scaling: the version of the conversion.

    Returns:
        A contiguous (height, width, 3) uint8 BGR array.
    """
    is_legacy = pixel_scaling == LEGACY_PIXEL_SCALING
    # Screen capture APIs fill an unused alpha channel with 0.
    if is_legacy or alpha is None or alpha.min() == alpha.max():
        alpha = None
    if samples.itemsize == 2:
        samples = _build_lookup_table(_count_values(samples, alpha, 2**16), is_legacy)[samples]
    image = np.ascontiguousarray(samples)
    image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image
    return image if alpha is None else _composite_over_background(image, alpha)


def _iter_strips(image: np.ndarray) -> Iterator[slice]:
    row_count = STRIP_PIXELS // image.shape[1] + 1
    return (slice(top, top + row_count) for top in range(0, len(image), row_count))


def _count_values(samples: np.ndarray, alpha: np.ndarray | None, bin_count: int) -> np.ndarray:
    """Returns the histogram of the samples that are not fully transparent."""
    histogram = np.zeros(bin_count, np.int64)
    for rows in _iter_strips(samples):
        visible = samples[rows] if alpha is None else samples[rows][alpha[rows] > 0]
        histogram += np.bincount(visible.ravel(), minlength=bin_count)
    return histogram


def _build_lookup_table(histogram: np.ndarray, is_legacy: bool) -> np.ndarray:
    """Returns the uint8 level of each 16-bit value."""
    values, levels = np.flatnonzero(histogram), np.arange(len(histogram))
    # Sensors write 10, 12 or 14 bits into 16.
    shift = next(bits - 8 for bits in _SENSOR_BITS if bits >= int(values[-1]).bit_length())
    is_widened = shift == 0 or not (values % 257).any()  # 8-bit data in a 16-bit container
    if not (is_legacy or is_widened):
        low, high = _estimate_value_range(values, histogram[values])
        if 0 < high - low < _MIN_USED_RANGE * (256 << shift):
            return ((levels - low) * 255 / (high - low)).round().clip(0, 255).astype(np.uint8)
    return (levels >> shift).clip(max=255).astype(np.uint8)


def _estimate_value_range(values: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    """Returns the lowest and highest of the ascending `values`, without no-data and outliers."""
    is_measured = (values > 0) & (values < 2**16 - 1)  # the usual no-data values
    if is_measured.sum() > 1:
        values, counts = values[is_measured], counts[is_measured]
    ranks = counts.sum() * np.array([_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    low, high = values[np.searchsorted(counts.cumsum(), ranks)]
    if margin := high - low:  # without one, the tails are the only objects
        values = values[(values >= low - margin) & (values <= high + margin)]
    return int(values[0]), int(values[-1])


def _composite_over_background(image: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Blends `image` over the background level that the fewest of its visible pixels resemble."""
    histogram = _count_values(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), alpha, 256)
    background = min(
        _BACKGROUND_LEVELS,
        key=lambda level: histogram[np.abs(np.arange(256) - level) < _MIN_CONTRAST].sum(),
    )
    result = np.empty_like(image)
    for rows in _iter_strips(image):
        opacity = alpha[rows, :, None].astype(np.uint16)
        result[rows] = (image[rows] * opacity + background * (255 - opacity) + 127) // 255
    return result
