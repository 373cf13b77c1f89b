"""Samples the training inputs of a tiled image: random tiles, and the whole image."""

from dataclasses import replace

import numpy as np

from yolov10_runtime.geometry.boxes import compute_box_areas
from yolov10_runtime.geometry.letterbox import PAD_VALUE, compute_fitted_size, resize
from yolov10_runtime.geometry.scale_translate import ScaleTranslate
from yolov10_runtime.geometry.scales import MAX_TILE_OBJECT_RATIO, MIN_WHOLE_OBJECT_RATIO

from ..tile_planning import compute_long_sides, count_samples
from .targets import Targets, crop_polygons

_OBJECT_TILE_PROBABILITY = 0.8  # that a tile is placed around an object, and not uniformly
_MIN_VISIBLE_FRACTION = 0.3
_MIN_WHOLE_IMAGE_SIDE = 8  # pixels: the finest stride


def should_sample_whole_image(shape: tuple[int, int], boxes: np.ndarray, tile: int) -> bool:
    """Decide at random, in the ratio of `count_samples`, whether a sample is the whole image.

    Args:
        shape: The image's (height, width) in source pixels.
        boxes: (n, 4) x1, y1, x2, y2 in source pixels.
        tile: The tile side in source pixels.
    """
    image_indices = np.zeros(len(boxes), int)
    (tile_count,), (whole_count,) = count_samples(
        np.array([shape]), boxes, image_indices, tile, True
    )
    return np.random.randint(tile_count + whole_count) < whole_count


def sample_random_tile(
    image: np.ndarray, targets: Targets, size: int, prefers_small_objects: bool
) -> tuple[np.ndarray, Targets]:
    """Crop a random tile, usually around an object.

    Args:
        image: (H, W, 3) uint8 at the tile scale.
        targets: The objects of `image`.
        size: The tile side in the pixels of `image`.
        prefers_small_objects: Place no tile around an object that is too large for it.

    Returns:
        The (size, size, 3) crop, padded with grey, and the targets that are at least 30% visible.
    """
    boxes = candidates = targets.boxes * (targets.scale * 2)
    if prefers_small_objects:
        candidates = boxes[compute_long_sides(boxes) <= MAX_TILE_OBJECT_RATIO * size]
    max_corner = np.maximum((image.shape[1] - size, image.shape[0] - size), 0)
    corner = np.random.random(2) * (max_corner + 1)
    if len(candidates) and np.random.random() < _OBJECT_TILE_PROBABILITY:
        box = candidates[np.random.randint(len(candidates))]
        corner = box[:2] - np.random.random(2) * (size - (box[2:] - box[:2]))
    left, top = corner.clip(0, max_corner).astype(int).tolist()
    pixels = np.full((size, size, 3), PAD_VALUE, np.uint8)
    crop = image[top : top + size, left : left + size]
    pixels[: crop.shape[0], : crop.shape[1]] = crop
    clipped = (boxes - (left, top) * 2).clip(0, size)
    is_visible = compute_box_areas(clipped) >= _MIN_VISIBLE_FRACTION * compute_box_areas(boxes)
    visible = targets.select(is_visible)
    polygons = []
    if targets.mask_type:
        transform = ScaleTranslate(*targets.scale, -left, -top)
        polygons = [
            crop_polygons(transform.transform_points(points), (0, 0, size, size))
            for points in visible.polygons
        ]
    return pixels, replace(visible, boxes=clipped[is_visible], polygons=polygons, scale=(1, 1))


def sample_whole_image(
    image: np.ndarray, targets: Targets, size: int
) -> tuple[np.ndarray, Targets]:
    """Return `image` with its long side at `size`, and the targets that remain detectable.

    `image` is at the tile scale, where a tile has the side `size`.
    """
    pixels = resize(image, *compute_fitted_size(image.shape[0], image.shape[1], size))
    min_side = _MIN_WHOLE_IMAGE_SIDE * max(image.shape[:2]) / size
    sides = compute_long_sides(targets.get_image_boxes())
    targets = targets.select(sides >= min(min_side, MIN_WHOLE_OBJECT_RATIO * size))
    return pixels.copy() if pixels is image else pixels, targets.rescale(image.shape, pixels.shape)
