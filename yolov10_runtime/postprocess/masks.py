"""Instance masks as low-resolution logits in their boxes, decoded from prototypes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from ..geometry.bitmaps import EMPTY_BITMAP, Bitmap, unite_bitmaps
from ..geometry.scale_translate import ScaleTranslate

_MIN_PATCH_SIDE = 24  # so that a small object's shape grid keeps its resolution


class MaskOutputs(NamedTuple):
    """A forward pass's mask outputs for n detections. `decode_mask` documents the fields."""

    prototypes: np.ndarray
    extent: Sequence[float]
    coefficients: np.ndarray  # one row for each detection

    def take(self, index: np.ndarray | slice) -> "MaskOutputs":
        """Returns the outputs for the detections that `index` selects."""
        return self._replace(coefficients=self.coefficients[index])


@dataclass(frozen=True, slots=True, eq=False)
class InstanceMask:
    """One object's mask: where any patch of logits, stretched over its box, is positive.

    Its memory does not depend on the image's size. Only an object on a tile seam has several
    patches.

    Attributes:
        patches: k arrays of (height, width) float32 logits.
        boxes: (k, 4) xyxy in pixels.
    """

    patches: tuple[np.ndarray, ...]
    boxes: np.ndarray

    @staticmethod
    def from_bitmap(bitmap: Bitmap) -> "InstanceMask":
        """Returns a mask that rasterises to `bitmap`."""
        rows, columns = bitmap.region
        box = np.array([[columns.start, rows.start, columns.stop, rows.stop]], np.float64)
        return InstanceMask((bitmap.pixels.astype(np.float32) - 0.5,), box)

    @staticmethod
    def unite(masks: Sequence["InstanceMask"]) -> "InstanceMask":
        """Returns the union of one or more masks."""
        patches = tuple(patch for mask in masks for patch in mask.patches)
        return InstanceMask(patches, np.concatenate([mask.boxes for mask in masks]))

    def transform(self, transform: ScaleTranslate) -> "InstanceMask":
        """Returns the mask in the target pixels of a `transform` with positive scales."""
        return InstanceMask(self.patches, transform.transform_boxes(self.boxes))

    def rasterize(self, shape: Sequence[int]) -> Bitmap:
        """Returns the mask's pixels in an image of this (height, width)."""
        pairs = zip(self.patches, self.boxes.tolist())
        return unite_bitmaps([_rasterize_patch(patch, box, shape) for patch, box in pairs])


def _rasterize_patch(patch: np.ndarray, box: list[float], shape: Sequence[int]) -> Bitmap:
    left, top, right, bottom = (  # the pixels whose centres are in the box
        min(max(math.ceil(edge - 0.5), 0), limit)
        for edge, limit in zip(box, (shape[1], shape[0]) * 2)
    )
    if right <= left or bottom <= top:
        return EMPTY_BITMAP
    step_x, step_y = patch.shape[1] / (box[2] - box[0]), patch.shape[0] / (box[3] - box[1])
    to_patch = ScaleTranslate(step_x, step_y, (left - box[0]) * step_x, (top - box[1]) * step_y)
    return Bitmap(_resample(patch, to_patch, right - left, bottom - top) > 0, left, top)


def _resample(source: np.ndarray, to_source: ScaleTranslate, width: int, height: int) -> np.ndarray:
    """Returns (height, width) bilinear samples of `source`, whose border is replicated."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    matrix = to_source.to_opencv_matrix()
    return cv2.warpAffine(source, matrix, (width, height), None, flags, cv2.BORDER_REPLICATE)


def build_mask_array(masks: Iterable[InstanceMask]) -> np.ndarray:
    """Returns `masks` as an (n,) array of objects, which is indexed like the other columns."""
    return np.fromiter(masks, object)


def decode_mask(
    prototypes: np.ndarray, extent: Sequence[float], coefficients: np.ndarray, box: np.ndarray
) -> InstanceMask:
    """Computes one object's mask logits, inside its box only.

    Args:
        prototypes: The image's (height, width, K) prototypes.
        extent: The xyxy rectangle that the prototypes cover, in the pixels of `box`.
        coefficients: K weights of the prototypes, and then a square grid of logits by rows, which
            is stretched over the box and added.
        box: (4,) xyxy in pixels. It is clipped to `extent`.
    """
    map_height, map_width, count = prototypes.shape
    left, top, right, bottom = (
        min(max(edge, extent[axis]), extent[axis + 2])
        for edge, axis in zip(np.nan_to_num(box).tolist(), (0, 1, 0, 1))
    )
    x0, x1, width, step_x, shift_x = _plan_axis(left, right, extent[0], extent[2], map_width)
    y0, y1, height, step_y, shift_y = _plan_axis(top, bottom, extent[1], extent[3], map_height)
    logits = prototypes[y0:y1, x0:x1] @ coefficients[:count]
    patch = _resample(logits, ScaleTranslate(step_x, step_y, shift_x, shift_y), width, height)
    grid = coefficients[count:].reshape(math.isqrt(len(coefficients) - count), -1)
    patch += cv2.resize(grid, (width, height))
    return InstanceMask((patch,), np.array([[left, top, right, bottom]]))


def _plan_axis(
    low: float, high: float, origin: float, end: float, cell_count: int
) -> tuple[int, int, int, float, float]:
    """Returns a box side's range of cells, its patch's length, and the step and shift into them."""
    low, high = ((edge - origin) * cell_count / (end - origin) for edge in (low, max(low, high)))
    start, stop = max(int(low) - 1, 0), int(high) + 2
    length = max(math.ceil(high - low), _MIN_PATCH_SIDE)
    return start, stop, length, (high - low) / length, low - start
