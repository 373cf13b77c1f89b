"""The positions of images and objects on the mosaic canvas, of which only a crop is rendered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from yolov10_runtime.geometry.letterbox import compute_fitted_size, resize
from yolov10_runtime.geometry.scale_translate import ScaleTranslate

from ..annotations import EMPTY_POLYGON
from .targets import Targets


class MosaicSample(NamedTuple):
    """A decoded image, with its (n, 4) boxes, (n,) labels and n polygons in label pixels."""

    image: np.ndarray
    scale: tuple[float, float]  # (x, y) from label pixels to `image`
    boxes: np.ndarray
    labels: np.ndarray
    polygons: Sequence[np.ndarray]
    path: str


class MosaicTile(NamedTuple):
    """One sample and its position on the canvas."""

    sample: MosaicSample
    image_transform: ScaleTranslate  # from `sample.image` to the canvas

    @property
    def label_transform(self) -> ScaleTranslate:
        """The transform from the sample's label pixels to the canvas."""
        return ScaleTranslate(*self.sample.scale).compose(self.image_transform)


@dataclass
class MosaicLayout:
    """Images and their n objects on a square canvas.

    Attributes:
        size: The canvas side in pixels.
        tiles: The images.
        boxes: (n, 4) x1, y1, x2, y2 in canvas pixels.
        labels: (n,) class indices.
        polygons: Each object's polygon in label pixels, and the tile that maps it to the canvas.
        pasted_count: The number of final objects that are pasted over the tiles by their polygons.
    """

    size: int
    tiles: list[MosaicTile]
    boxes: np.ndarray
    labels: np.ndarray
    polygons: list[tuple[np.ndarray, MosaicTile]]
    pasted_count: int = 0


def build_mosaic_sample(image: np.ndarray, targets: Targets, imgsz: int, path: str) -> MosaicSample:
    """Return `image` as uint8 with its long side at `imgsz`, with its non-ignored targets."""
    if image.dtype != np.uint8:  # such as PhotoMetricDistortion's floats
        image = image.round().clip(0, 255).astype(np.uint8)
    resized = resize(
        np.ascontiguousarray(image), *compute_fitted_size(image.shape[0], image.shape[1], imgsz)
    )
    targets = targets.drop_ignored().rescale(image.shape, resized.shape)
    polygons = targets.polygons or [EMPTY_POLYGON] * len(targets)
    return MosaicSample(resized, targets.scale, targets.boxes, targets.labels, polygons, path)


def _build_layout(size: int, tiles: list[MosaicTile]) -> MosaicLayout:
    """Collect the tiles' objects in canvas pixels, dropping those outside the canvas."""
    boxes = np.concatenate(
        [tile.label_transform.transform_boxes(tile.sample.boxes) for tile in tiles]
    )
    boxes = boxes.clip(0, size)
    labels = np.concatenate([tile.sample.labels for tile in tiles])
    polygons = [(polygon, tile) for tile in tiles for polygon in tile.sample.polygons]
    kept_indices = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    return MosaicLayout(
        size,
        tiles,
        boxes[kept_indices],
        labels[kept_indices],
        [polygons[i] for i in kept_indices.tolist()],
    )


def build_centered_layout(sample: MosaicSample, imgsz: int) -> MosaicLayout:
    """Return a layout with one sample centered on a canvas of side `imgsz`."""
    height, width = sample.image.shape[:2]
    transform = ScaleTranslate(1, 1, (imgsz - width) // 2, (imgsz - height) // 2)
    return _build_layout(imgsz, [MosaicTile(sample, transform)])


def build_mosaic_layout(samples: list[MosaicSample], imgsz: int) -> MosaicLayout:
    """Return a layout of four samples that meet at a random point of a 2 * `imgsz` canvas."""
    x, y = np.random.randint(imgsz // 2, 3 * imgsz // 2, 2).tolist()
    tiles = []
    for sample, (is_left, is_above) in zip(samples, ((1, 1), (0, 1), (1, 0), (0, 0))):
        height, width = sample.image.shape[:2]
        tiles.append(
            MosaicTile(sample, ScaleTranslate(1, 1, x - is_left * width, y - is_above * height))
        )
    return _build_layout(2 * imgsz, tiles)
