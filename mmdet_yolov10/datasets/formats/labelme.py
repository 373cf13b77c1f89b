"""LabelMe JSON, as LabelMe and AnyLabeling write it, with one file per image."""

import base64
import hashlib
from functools import partial
from pathlib import Path

import numpy as np

from yolov10_runtime.errors import DataError
from yolov10_runtime.io.files import atomic_write, get_cache_directory

from ..annotations import build_ellipse, compute_bounds
from .shape_annotations import IGNORE_FLAGS, ImageAnnotation, parse_image_size
from .text import read_json

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_ROTATED_SHAPES = ("rotation", "oriented_rectangle")


def read_labelme(file: Path) -> tuple[tuple, list[ImageAnnotation]]:
    """Return a LabelMe file's declared classes (none) and a list with its one annotation.

    Raises:
        DataError: The file is not valid LabelMe JSON.
    """
    content = read_json(file)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise DataError(f"{file} is not LabelMe JSON: it has no list of shapes.")
    size = parse_image_size(content.get("imageHeight"), content.get("imageWidth"))
    annotation = ImageAnnotation([file.name, str(content.get("imagePath") or file.name)], size)
    if isinstance(content.get("imageData"), str):
        annotation.extract_image = partial(_extract_image, content["imageData"], file)
    for shape in content["shapes"]:
        with annotation.parse_next_object():
            if (shape_type := shape.get("shape_type") or "polygon") in _SHAPES_WITHOUT_AREA:
                annotation.skip_shape(shape_type)
                continue
            points = np.array(shape["points"], float).reshape(len(shape["points"]), 2)
            polygons = [points.ravel().tolist()] * (shape_type in ("polygon", *_ROTATED_SHAPES))
            if shape_type == "circle":
                radius = np.hypot(*(points[1] - points[0]))
                polygons = [build_ellipse(points[0], (radius, radius))]
                points = points[0] + [[-radius], [radius]]
            box = compute_bounds(points)
            masks = [dict(png=shape.get("mask"), origin=box[:2])] * (shape_type == "mask")
            flags = {**shape, **(shape["flags"] if isinstance(shape.get("flags"), dict) else {})}
            is_ignored = any(flags.get(name) is True for name in IGNORE_FLAGS)
            is_part = shape_type in ("polygon", "mask") and shape.get("group_id") is not None
            group = str(shape["group_id"]) if is_part else None
            annotation.add_shape(shape["label"], box, polygons, is_ignored, group, masks)
            annotation.has_rotated_boxes |= shape_type in _ROTATED_SHAPES
    return (), [annotation]


def _extract_image(image_data: str, file: Path) -> Path:
    """Write a base64 image to the cache directory, and return its path."""
    try:
        data = base64.b64decode(image_data)
    except ValueError:
        raise DataError("the image is missing, and its imageData is not valid base64") from None
    path = (
        get_cache_directory("images") / hashlib.sha256(data).hexdigest()[:16] / f"{file.stem}.jpg"
    )
    if not path.is_file():
        with atomic_write(path) as stream:
            stream.write(data)
    return path
