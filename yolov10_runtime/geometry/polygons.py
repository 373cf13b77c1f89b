"""Conversion between bitmaps and polygons, and polygon clipping.

A polygon is an (n, 2) array of x and y, with the origin at the top left pixel's corner. As in COCO,
it covers the pixels whose centres it encloses an odd number of times, and an object is the union of
its polygons. A hole is therefore joined to its outline by a bridge of zero width.
"""

from collections.abc import Sequence

import cv2
import hotcoco
import numpy as np

from .bitmaps import EMPTY_BITMAP, Bitmap, decode_rle


def trace_polygons(bitmap: Bitmap, tolerance: float = 0) -> list[np.ndarray]:
    """Returns one float32 polygon for each connected part of `bitmap`, with its holes.

    Args:
        bitmap: The mask.
        tolerance: How far, in pixels, an edge may deviate from the outline. With 0, the polygons
            follow the pixels' edges, and cover exactly the same pixels.
    """
    if not bitmap.pixels.any():
        return []
    # OpenCV's contours pass through pixel centres. At twice the size, they round to the corners.
    doubled = cv2.resize(bitmap.pixels.view(np.uint8), None, None, 2, 2, cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts: dict[int, list[np.ndarray]] = {}
    for index, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3].tolist())):
        corners = (contour[:, 0] + 1) // 2 + (bitmap.left, bitmap.top)
        ring = corners[(corners != np.roll(corners, 1, 0)).any(1)].astype(np.float32)
        parts.setdefault(index if parent < 0 else parent, []).append(
            _simplify_ring(ring, tolerance) if tolerance else ring
        )
    return [connect_polygons(rings) for rings in parts.values()]


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Returns `ring` with fewer points, or unchanged if that would alter its area by a tenth."""
    # The midpoints of a staircase's steps lie on the line that it approximates, unlike its corners.
    steps = np.roll(ring, -1, 0) - ring
    offsets = np.sign(steps) / 2
    points = np.stack([ring + offsets, ring + steps - offsets], 1).reshape(-1, 2)
    simplified = cv2.approxPolyDP(points, tolerance, closed=True)[:, 0]
    area_ratio = cv2.contourArea(simplified) / cv2.contourArea(ring)
    return simplified if abs(area_ratio - 1) < 0.1 else ring


def connect_polygons(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """Joins one or more polygons by bridges of zero width from the one with the most points."""
    main, *others = sorted(polygons, key=len, reverse=True)
    detours: dict[int, list[np.ndarray]] = {}
    for other in others:
        index = int(np.square(main - other[0]).sum(1).argmin())
        other = np.roll(other, -int(np.square(other - main[index]).sum(1).argmin()), 0)
        detours.setdefault(index, []).extend([main[index, None], other, other[:1]])
    pieces, start = [], 0
    for index in sorted(detours):
        pieces += [main[start:index], *detours[index]]
        start = index
    return np.concatenate([*pieces, main[start:]])


def encode_polygons(polygons: Sequence, shape: Sequence[int]) -> dict:
    """Returns the COCO RLE of one or more polygons, or flat x, y lists, in a (height, width)."""
    coordinates = [np.ravel(polygon).tolist() for polygon in polygons]
    return hotcoco.mask.merge(hotcoco.mask.frPyObjects(coordinates, *map(int, shape[:2])))


def rasterize_polygons(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> Bitmap:
    """Returns the pixels that `polygons` cover in an image of this (height, width)."""
    if not len(polygons):
        return EMPTY_BITMAP
    points, size = np.concatenate(polygons), (shape[1], shape[0])
    low = np.floor(points.min(0)).clip(0, size).astype(int)
    width, height = np.ceil(points.max(0)).clip(0, size) - low
    if not width * height:
        return EMPTY_BITMAP
    rle = encode_polygons([polygon - low for polygon in polygons], (height, width))
    return decode_rle(rle, *low.tolist())


def clip_polygon(polygon: np.ndarray, box: Sequence[float]) -> np.ndarray:
    """Returns the part of `polygon` in an xyxy `box`, which may have no points.

    Parts that the box separates stay joined by edges along its sides (Sutherland-Hodgman).
    """
    for side, limit in enumerate(box):
        depths = (polygon[:, side % 2] - limit) * (1 if side < 2 else -1)
        if (is_inside := depths >= 0).all():
            continue
        following = np.arange(1 - len(polygon), 1)
        is_crossing = is_inside != is_inside[following]
        fractions = depths / np.where(is_crossing, depths - depths[following], 1)
        crossings = polygon + (polygon[following] - polygon) * fractions[:, None]
        polygon = np.stack([polygon, crossings], 1)[np.stack([is_inside, is_crossing], 1)]
    return polygon
