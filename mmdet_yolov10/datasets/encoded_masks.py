"""Decodes the bitmap masks of label files to polygons, for the datasets that load masks.

A reader stores an object's masks as it finds them, so that reading only boxes costs nothing. Each
is a dict with one of these keys:

- `coco`: a COCO RLE of the whole image.
- `cvat`: CVAT's row-major run lengths, with the `box` (left, top, width, height) that they fill.
- `png`: LabelMe's base64 image, with the `origin` (left, top) of its first pixel.
- `hole`: a flat x, y polygon that is removed from the object.
"""

import base64
import io
import json
from dataclasses import replace

import numpy as np
from PIL import Image

from yolov10_runtime.geometry.bitmaps import (
    Bitmap,
    compress_rle,
    crop_bitmap,
    decode_rle,
    subtract_bitmap,
    unite_bitmaps,
)
from yolov10_runtime.geometry.polygons import rasterize_polygons, trace_polygons

from .annotations import AnnotationTable, join_parts, split_polygons
from .formats.text import PARSE_ERRORS, describe_parse_error


def decode_masks(table: AnnotationTable, rows: np.ndarray) -> tuple[AnnotationTable, list[str]]:
    """Replaces encoded masks with polygons that cover the same pixels.

    Args:
        table: Validated annotations.
        rows: (M,) mask of the objects to decode.

    Returns:
        The new table, and a message for each invalid mask. Its object keeps only its box.
    """
    spans, points, errors = table.polygon_spans.copy(), [table.polygon_points], []
    point_count = len(table.polygon_points)
    for row in np.flatnonzero(rows & (table.mask_spans[:, 1] > table.mask_spans[:, 0])).tolist():
        try:
            polygons = _decode_object(table, row)
        except (*PARSE_ERRORS, OSError) as error:
            path, position = table.get_path(table.image_indices[row]), table.source_positions[row]
            errors.append(f"object {position} (on {path}): {describe_parse_error(error)}")
            polygons = []
        points.append(join_parts(polygons))
        spans[row] = point_count, (point_count := point_count + len(points[-1]))
    if len(points) == 1:
        return table, errors
    return replace(table, polygon_spans=spans, polygon_points=np.concatenate(points)), errors


def _decode_object(table: AnnotationTable, row: int) -> list[np.ndarray]:
    shape = table.shapes[table.image_indices[row]].tolist()
    entries = json.loads(table.mask_data[slice(*table.mask_spans[row])].tobytes())
    polygons = split_polygons(table.polygon_points[slice(*table.polygon_spans[row])])
    parts = [_decode_entry(entry, shape) for entry in entries if "hole" not in entry]
    bitmap = unite_bitmaps([rasterize_polygons(polygons, shape), *parts])
    holes = [np.reshape(entry["hole"], (-1, 2)) for entry in entries if "hole" in entry]
    return trace_polygons(subtract_bitmap(bitmap, rasterize_polygons(holes, shape)))


def _decode_entry(entry: dict, shape: list[int]) -> Bitmap:
    """Decodes one mask of an image of this (height, width). Raises one of PARSE_ERRORS."""
    if "coco" in entry:
        rle, runs = compress_rle(entry["coco"]), entry["coco"]["counts"]
        if rle["size"] != shape:
            raise ValueError(f"the mask's size is {rle['size']}, but the image's is {shape}")
        if isinstance(runs, list) and sum(map(int, runs)) != shape[0] * shape[1]:
            raise ValueError("the mask's runs do not fill its image")
        return decode_rle(rle)
    if "cvat" in entry:
        left, top, width, height = map(round, entry["box"])
        _validate_size(width, height, shape)
        runs = np.array(entry["cvat"].split(","), np.int64)
        if runs.sum() != width * height or runs.min() < 0:
            raise ValueError(f"the mask's runs do not fill its {width}x{height} box")
        pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    else:
        left, top = map(int, entry["origin"])
        with Image.open(io.BytesIO(base64.b64decode(entry["png"])), formats=["PNG"]) as image:
            _validate_size(*image.size, shape)
            pixels = np.asarray(image.convert("L"))
    return crop_bitmap(pixels, left, top)


def _validate_size(width: int, height: int, shape: list[int]) -> None:
    if height > 2 * shape[0] or width > 2 * shape[1]:  # a mask may extend beyond its image
        raise ValueError(f"the mask is {width}x{height}, but the image {shape[1]}x{shape[0]}")
