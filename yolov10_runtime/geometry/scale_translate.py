"""The axis-aligned affine transform that letterboxing and the training augmentations share."""

from typing import NamedTuple

import numpy as np


class ScaleTranslate(NamedTuple):
    """The transform `x -> scale * x + shift` on each axis. A negative `scale_x` mirrors."""

    scale_x: float
    scale_y: float
    shift_x: float = 0
    shift_y: float = 0

    def compose(self, other: "ScaleTranslate") -> "ScaleTranslate":
        """Returns the transform that applies this one first and `other` second."""
        return ScaleTranslate(
            self.scale_x * other.scale_x,
            self.scale_y * other.scale_y,
            self.shift_x * other.scale_x + other.shift_x,
            self.shift_y * other.scale_y + other.shift_y,
        )

    def invert(self) -> "ScaleTranslate":
        """Returns the transform from target pixels to source pixels."""
        scale_x, scale_y = 1 / self.scale_x, 1 / self.scale_y
        return ScaleTranslate(scale_x, scale_y, -self.shift_x * scale_x, -self.shift_y * scale_y)

    def to_opencv_matrix(self) -> np.ndarray:
        """Returns the (2, 3) matrix for OpenCV, whose origin is a pixel's centre."""
        return np.array(
            [
                [self.scale_x, 0, self.shift_x + (self.scale_x - 1) / 2],
                [0, self.scale_y, self.shift_y + (self.scale_y - 1) / 2],
            ]
        )

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Maps (..., 2) xy points from source pixels to target pixels, in float64."""
        return points * self[:2] + self[2:]

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Maps (n, 4) xyxy boxes from source pixels to target pixels, in float64."""
        boxes = boxes * (self[:2] * 2) + self[2:] * 2
        return boxes[:, [2, 1, 0, 3]] if self.scale_x < 0 else boxes

    def transform_extent(self, width: float, height: float) -> tuple[float, float, float, float]:
        """Returns the xyxy box, in target pixels, of a source image of `width` by `height`."""
        left, right = sorted((self.shift_x, width * self.scale_x + self.shift_x))
        return left, self.shift_y, right, height * self.scale_y + self.shift_y

    def restore_boxes(self, boxes: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
        """Inverts `transform_boxes` for positive scales, and clips to the source image.

        Args:
            boxes: (n, 4) xyxy in target pixels.
            image_shape: the source image's (height, width, ...).

        Returns:
            (n, 4) xyxy in source pixels. float32 input stays float32.
        """
        scale, shift = np.array([self[:2] * 2, self[2:] * 2], np.float32)
        limits = np.array(image_shape[1::-1] * 2, np.float32)
        return np.minimum(np.maximum((boxes - shift) / scale, 0), limits)
