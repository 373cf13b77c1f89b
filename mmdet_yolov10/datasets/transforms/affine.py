"""Applies a random scale, translation and crop to a mosaic layout's pixels and boxes."""

import math

import cv2
import numpy as np

from yolov10_runtime.geometry.bitmaps import Bitmap, subtract_bitmap
from yolov10_runtime.geometry.boxes import compute_box_areas, compute_pairwise_intersections
from yolov10_runtime.geometry.letterbox import PAD_VALUE
from yolov10_runtime.geometry.polygons import rasterize_polygons, trace_polygons
from yolov10_runtime.geometry.scale_translate import ScaleTranslate

from ..annotations import join_parts, split_polygons
from .mosaic_layout import MosaicLayout, MosaicTile
from .targets import crop_polygons

Rectangle = tuple[float, float, float, float]
_SUBPIXEL_BITS = 4


def sample_random_view(
    canvas_size: int, imgsz: int, scale: float, translate: float, flip: bool
) -> ScaleTranslate:
    """Sample the transform from a square canvas to the output image.

    Args:
        canvas_size: The canvas side in pixels.
        imgsz: The output side in pixels.
        scale: The zoom is uniform in [1 - scale, 1 + scale].
        translate: The maximum shift of the center, as a fraction of `imgsz`.
        flip: Whether to mirror horizontally.

    Returns:
        The transform from canvas pixels to output pixels.
    """
    random_values = np.random.uniform(-1, 1, 3).tolist()
    zoom = 1 + scale * random_values[0]
    x, y = (
        (0.5 + translate * value) * imgsz - zoom * canvas_size / 2 for value in random_values[1:]
    )
    view = ScaleTranslate(zoom, zoom, x, y)
    return view.compose(ScaleTranslate(-1, 1, imgsz, 0)) if flip else view


def _intersect_rectangles(first: Rectangle, second: Rectangle) -> Rectangle:
    return (
        max(first[0], second[0]),
        max(first[1], second[1]),
        min(first[2], second[2]),
        min(first[3], second[3]),
    )


def _get_visible_region(layout: MosaicLayout, view: ScaleTranslate, imgsz: int) -> Rectangle:
    """Return the rectangle of the output that the canvas covers."""
    return _intersect_rectangles(
        view.transform_extent(layout.size, layout.size), (0, 0, imgsz, imgsz)
    )


def render_layout(layout: MosaicLayout, view: ScaleTranslate, imgsz: int) -> np.ndarray:
    """Warp `layout` by `view` (canvas to output) into a padded (imgsz, imgsz, 3) uint8 image."""
    output = np.full((imgsz, imgsz, 3), PAD_VALUE, np.uint8)
    region = _get_visible_region(layout, view, imgsz)
    for tile in layout.tiles:
        _warp_tile(output, tile, view, region)
    for index in range(len(layout.boxes) - layout.pasted_count, len(layout.boxes)):
        polygon, tile = layout.polygons[index]
        left, top, right, bottom = view.transform_boxes(layout.boxes[index, None])[0].tolist()
        points = tile.label_transform.compose(view).transform_points(polygon)
        _warp_tile(
            output, tile, view, _intersect_rectangles(region, (left, top, right, bottom)), points
        )
    return output


def _warp_tile(
    output: np.ndarray,
    tile: MosaicTile,
    view: ScaleTranslate,
    region: Rectangle,
    polygon: np.ndarray | None = None,
) -> None:
    """Warp a tile into `region` of `output`, masked by `polygon` if there is one."""
    image, transform = tile.sample.image, tile.image_transform.compose(view)
    extent = _intersect_rectangles(
        transform.transform_extent(image.shape[1], image.shape[0]), region
    )
    left, top, right, bottom = (math.ceil(edge - 0.5) for edge in extent)
    if right <= left or bottom <= top:
        return
    matrix = transform.to_opencv_matrix()
    matrix[:, 2] -= left, top
    destination, size = output[top:bottom, left:right], (right - left, bottom - top)
    if polygon is None:
        cv2.warpAffine(image, matrix, size, destination, borderMode=cv2.BORDER_REPLICATE)
        return
    mask = np.zeros(destination.shape[:2], np.uint8)
    fixed_points = (polygon - (left + 0.5, top + 0.5)) * 2**_SUBPIXEL_BITS
    for part in split_polygons(fixed_points):
        cv2.fillPoly(mask, [part.astype(np.int32)], (1,), shift=_SUBPIXEL_BITS)
    cv2.copyTo(
        cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE), mask, destination
    )


def select_visible_objects(
    layout: MosaicLayout, view: ScaleTranslate, imgsz: int
) -> tuple[np.ndarray, np.ndarray]:
    """Transform a layout's boxes by `view`, and drop those that cropping makes too small.

    Returns:
        (n, 4) float32 x1, y1, x2, y2 boxes in the pixels of the `imgsz` output, and their (n,)
        indices in the layout.
    """
    left, top, right, bottom = region = _get_visible_region(layout, view, imgsz)
    unclipped_boxes = view.transform_boxes(layout.boxes)
    boxes = np.minimum(np.maximum(unclipped_boxes, (left, top) * 2), (right, bottom) * 2)
    has_polygon = np.array([len(polygon) > 0 for polygon, _ in layout.polygons], bool)
    # The canvas has already clipped some boxes, so touching the window's edge counts as cropped.
    is_at_edge = (np.abs(boxes - region) < 1e-6).any(1) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    cropped_indices = np.flatnonzero(has_polygon & is_at_edge)
    if len(cropped_indices):
        objects = (layout.polygons[index] for index in cropped_indices.tolist())
        polygons = [
            tile.label_transform.compose(view).transform_points(points) for points, tile in objects
        ]
        boxes[cropped_indices] = compute_clipped_bounds(polygons, region)
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    keep_mask = (width > 2) & (height > 2) & (width < 100 * height) & (height < 100 * width)
    keep_mask &= width * height > np.where(has_polygon, 0.01, 0.1) * compute_box_areas(
        unclipped_boxes
    )
    return boxes[keep_mask].astype(np.float32), np.flatnonzero(keep_mask)


def transform_masks(
    layout: MosaicLayout, view: ScaleTranslate, imgsz: int, indices: np.ndarray
) -> list[np.ndarray]:
    """Return the visible part of each object at `indices`, as joined polygons in output pixels."""
    region = _get_visible_region(layout, view, imgsz)

    def transform_object(index: int) -> np.ndarray:
        points, tile = layout.polygons[index]
        return crop_polygons(tile.label_transform.compose(view).transform_points(points), region)

    def rasterize_object(points: np.ndarray) -> Bitmap:
        return rasterize_polygons(split_polygons(points), (imgsz, imgsz))

    masks = list(map(transform_object, indices.tolist()))
    for pasted in range(len(layout.boxes) - layout.pasted_count, len(layout.boxes)):
        overlaps = compute_pairwise_intersections(layout.boxes[[pasted]], layout.boxes[indices])[0]
        if not len(rows := np.flatnonzero((overlaps > 0) & (indices < pasted))):
            continue
        occluder = rasterize_object(transform_object(pasted))
        for row in rows:
            visible = subtract_bitmap(rasterize_object(masks[row]), occluder)
            masks[row] = join_parts(trace_polygons(visible))
    return masks


def compute_clipped_bounds(polygons: list[np.ndarray], region: Rectangle) -> np.ndarray:
    """Compute the bounding box of the polygon edges that lie in a rectangle.

    Args:
        polygons: n arrays of shape (points, 2), in the layout of `join_polygons`.
        region: x1, y1, x2, y2.

    Returns:
        (n, 4) x1, y1, x2, y2; NaN for a polygon that has no edge in `region`.
    """
    points = np.concatenate([*polygons, polygons[-1][-1:]]).T.copy()
    start, direction = points[:, :-1], points[:, 1:] - points[:, :-1]
    direction[direction == 0] = 1e-12
    low, high = np.array(region).reshape(2, 2, 1)
    # Liang-Barsky clipping: each edge is inside between two fractions of its length.
    at_low, at_high = (low - start) / direction, (high - start) / direction
    entry_fraction = np.maximum(np.maximum(*np.minimum(at_low, at_high)), 0)
    exit_fraction = np.minimum(np.minimum(*np.maximum(at_low, at_high)), 1)
    start = np.where(entry_fraction <= exit_fraction, start, np.nan)
    first, last = start + direction * entry_fraction, start + direction * exit_fraction
    offsets = np.cumsum([0, *map(len, polygons[:-1])])
    minimum = np.fmin.reduceat(np.minimum(first, last), offsets, axis=1)
    maximum = np.fmax.reduceat(np.maximum(first, last), offsets, axis=1)
    return np.concatenate([minimum.clip(low, high), maximum.clip(low, high)]).T
