"""Resizing and letterboxing, shared by training, evaluation, prediction and export."""

from collections.abc import Sequence

import cv2
import numpy as np

from ..errors import ConfigError
from .scale_translate import ScaleTranslate

PAD_VALUE = 114
STRIDE = 32
MARGIN = 16  # pixels; training images always have padding around them
MAX_IMGSZ, MAX_ZOOM = 8192, 8


def validate_imgsz(imgsz: int, stride: int = STRIDE) -> int:
    """Returns `imgsz`. Raises ConfigError unless it is a multiple of `stride` up to MAX_IMGSZ."""
    if not isinstance(imgsz, int) or not stride <= imgsz <= MAX_IMGSZ or imgsz % stride:
        raise ConfigError(
            f"imgsz is {imgsz!r}; use a multiple of {stride} up to {MAX_IMGSZ}, such as 320 or 640."
        )
    return imgsz


def validate_tile(tile: object, imgsz: int) -> int:
    """Returns `tile`. Raises ConfigError unless it is an integer >= `imgsz` / MAX_ZOOM."""
    if isinstance(tile, bool) or not isinstance(tile, int) or tile * MAX_ZOOM < imgsz:
        raise ConfigError(
            f"tile is {tile!r}; use 'off', or the tile side in source pixels, which at "
            f"imgsz {imgsz} must be at least {imgsz // MAX_ZOOM}."
        )
    return tile


def compute_fitted_size(height: int, width: int, imgsz: int) -> tuple[int, int]:
    """Returns the (height, width) with the same aspect ratio and a long side of `imgsz` pixels."""
    return compute_scaled_size((height, width), imgsz / max(height, width))


def get_reduction_factor(shape: tuple[int, ...], size: tuple[int, ...]) -> int:
    """Returns the side of the box filter for resizing from `shape` to `size`, both (height, width).

    It is 1 up to a ratio of 2, where bilinear interpolation reads every pixel. Beyond that, it is
    the largest power of two that does not exceed the ratio of the long sides.
    """
    source_side, target_side = max(shape[:2]), max(size[:2])
    if source_side <= 2 * target_side:
        return 1
    return 1 << (source_side // target_side).bit_length() - 1


def resize(
    image: np.ndarray, height: int, width: int, full_shape: tuple[int, int] | None = None
) -> np.ndarray:
    """Resizes with anti-aliasing: a box filter of `get_reduction_factor`, then bilinear.

    A JPEG decoder's reduced output is the same box filter, and so replaces its first steps.

    Args:
        image: (rows, columns) or (rows, columns, channels).
        full_shape: the original's (height, width), if `read_image` decoded a reduced `image`.

    Returns:
        A (height, width, ...) array; `image` itself if it has that size.
    """
    shape, decoded_factor = _get_source_geometry(image, full_shape)
    factor = max(get_reduction_factor(shape, (height, width)), decoded_factor)
    image = _average_blocks(image, factor // decoded_factor)
    if image.shape[:2] == (height, width):
        return image
    if shape[0] % factor == shape[1] % factor == 0:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    # The last row and column cover less than `factor` pixels, so the scale is not a size ratio.
    scale_y, scale_x = height * factor / shape[0], width * factor / shape[1]
    image = cv2.resize(image, None, None, scale_x, scale_y, cv2.INTER_LINEAR)
    return np.ascontiguousarray(image[:height, :width])


def _get_source_geometry(
    image: np.ndarray, full_shape: tuple[int, int] | None
) -> tuple[tuple[int, int], int]:
    """Returns the (height, width) that `image` was reduced from, and the decoder's factor."""
    for factor in (1, 2, 4, 8):
        if full_shape and image.shape[:2] == tuple(-(-side // factor) for side in full_shape):
            return full_shape, factor
    return (image.shape[0], image.shape[1]), 1


def _average_blocks(image: np.ndarray, factor: int) -> np.ndarray:
    """Reduces by a power of two. The last row and column fill partial blocks, as in a JPEG."""
    bottom, right = -image.shape[0] % factor, -image.shape[1] % factor
    if bottom or right:
        image = cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    for _ in range(factor.bit_length() - 1):  # INTER_AREA is fastest at a ratio of exactly 2
        image = cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_AREA)
    return image


def apply_letterbox(
    image: np.ndarray,
    imgsz: int | Sequence[int],
    padding: str = "square",
    stride: int = STRIDE,
    full_shape: tuple[int, int] | None = None,
) -> tuple[np.ndarray, ScaleTranslate]:
    """Scales an image's long side to `imgsz`, and pads it evenly with PAD_VALUE.

    Args:
        image: (rows, columns, 3) uint8.
        imgsz: the output's long side in pixels, or a (height, width) to fit the image into.
        padding: the short side's length. 'square': `imgsz`. 'rect': the next multiple of `stride`.
            'margin': the next multiple that adds at least MARGIN pixels, up to `imgsz`. 'bucket':
            that, rounded up to 3/5, 4/5 or all of `imgsz`, which gives five shapes.
        stride: the network's largest stride in pixels.
        full_shape: the original's (height, width), if `read_image` decoded a reduced `image`.

    Returns:
        The contiguous padded image, and the transform from the original's pixels to its pixels.
    """
    full_height, full_width = full_shape or image.shape[:2]
    if isinstance(imgsz, Sequence):
        scale = min(imgsz[0] / full_height, imgsz[1] / full_width)
        size, padded = compute_scaled_size((full_height, full_width), scale), imgsz
    else:
        size = compute_fitted_size(full_height, full_width, imgsz)
        padded = [_compute_padded_length(side, imgsz, padding, stride) for side in size]
    pad_size = (padded[0] - size[0], padded[1] - size[1])
    return _resize_and_pad(image, (full_height, full_width), size, pad_size)


def _compute_padded_length(length: int, imgsz: int, padding: str, stride: int) -> int:
    length += MARGIN * (padding != "rect")
    if padding == "bucket":
        sides = (-(-fifths * imgsz // (5 * stride)) * stride for fifths in (3, 4))
        return next((side for side in sides if side >= length), imgsz)
    return imgsz if padding == "square" else min(length + -length % stride, imgsz)


def compute_scaled_size(shape: tuple[int, ...], scale: float) -> tuple[int, int]:
    """Returns the (height, width) of `shape` times `scale`, rounded and at least 1."""
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)


def scale_and_pad(
    image: np.ndarray, scale: float, stride: int = STRIDE, full_shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, ScaleTranslate]:
    """Scales an image by `scale`, and pads it evenly to multiples of `stride`.

    The other arguments and the return value are those of `apply_letterbox`.
    """
    shape = full_shape or (image.shape[0], image.shape[1])
    height, width = compute_scaled_size(shape, scale)
    return _resize_and_pad(image, shape, (height, width), (-height % stride, -width % stride))


def _resize_and_pad(
    image: np.ndarray, shape: tuple[int, int], size: tuple[int, int], pad_size: tuple[int, int]
) -> tuple[np.ndarray, ScaleTranslate]:
    """Resizes from the original's `shape` to `size`, and adds `pad_size` rows and columns."""
    top, left = pad_size[0] // 2, pad_size[1] // 2
    pixels = resize(image, *size, shape)
    if any(pad_size):
        borders = (top, pad_size[0] - top, left, pad_size[1] - left)
        pixels = cv2.copyMakeBorder(pixels, *borders, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)
    return np.ascontiguousarray(pixels), ScaleTranslate(
        size[1] / shape[1], size[0] / shape[0], left, top
    )
