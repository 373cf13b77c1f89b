"""CVAT XML for images or video, with one file per task or project."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from yolov10_runtime.errors import DataError

from ..annotations import build_ellipse, compute_bounds, rotate_points
from ..cache import memoize_in_index
from .shape_annotations import IGNORE_FLAGS, ImageAnnotation, parse_image_size
from .text import read_xml

_MAX_FRAMES = 1_000_000  # of one task; frame names have six digits


@memoize_in_index  # finding the splits reads the file, and so does each split
def read_cvat(file: Path) -> tuple[list[str], list[ImageAnnotation]]:
    """Return a CVAT XML file's declared class names, and one annotation per image or frame.

    Raises:
        DataError: The file is not valid CVAT XML.
    """
    root, annotations = read_xml(file), []
    if root.tag != "annotations":
        raise DataError(f"{file} is not CVAT's XML: it starts with <{root.tag}>.")
    for image in root.iterfind("image"):
        size = parse_image_size(image.get("height"), image.get("width"))
        annotations.append(ImageAnnotation([image.get("name", "")], size, image.get("subset", "")))
        _add_shapes(annotations[-1], [(shape, shape) for shape in image])
    declared_classes = [
        name
        for label in root.iterfind("meta//labels/label")
        if (name := (label.findtext("name") or "").strip())
        and label.findtext("type") not in ("tag", "points", "polyline", "skeleton")
    ]
    return declared_classes, [*annotations, *_read_frames(root, is_video=not annotations)]


def _read_frames(root: Element, is_video: bool) -> list[ImageAnnotation]:
    """Return the frames that have shapes, and if `is_video`, the tasks' other frames."""
    tasks = root.findall("meta//task") or root.findall("meta/job")
    sizes = {task.findtext("id"): _get_size(task) for task in tasks}
    all_sizes = {_get_size(part) for part in root.iterfind("meta//original_size/..")}
    common_size = all_sizes.pop() if len(all_sizes) == 1 else (0, 0)
    shapes: dict[tuple[str, str], list[tuple[Element, Element]]] = {}
    for track in root.iterfind("track"):
        for shape in (shape for shape in track if shape.get("outside") != "1"):
            key = (track.get("subset", ""), shape.get("frame", "").zfill(6))
            shapes.setdefault(key, []).append((shape, track))
    frames: dict[tuple[str, str], ImageAnnotation] = {}
    for (subset, number), frame_shapes in shapes.items():
        size = sizes.get(frame_shapes[0][1].get("task_id", ""), (0, 0))
        size = size if all(size) else common_size
        frames[subset, number] = ImageAnnotation([f"frame_{number}.png"], size, subset)
        _add_shapes(frames[subset, number], frame_shapes)
    subsets = list(dict.fromkeys(subset for subset, _ in shapes))
    for subset, number in _iter_frame_numbers(tasks, subsets) if is_video and shapes else ():
        empty_frame = ImageAnnotation([f"frame_{number}.png"], (0, 0), subset, is_optional=True)
        frames.setdefault((subset, number), empty_frame)
    return [frames[key] for key in sorted(frames)]


def _get_size(task: Element) -> tuple[int, int]:
    return parse_image_size(
        task.findtext("original_size/height"), task.findtext("original_size/width")
    )


def _iter_frame_numbers(tasks: list[Element], subsets: list[str]) -> Iterator[tuple[str, str]]:
    """Yield (subset, number) for each frame of the tasks; `subsets` are those with shapes.

    A project numbers the frames of a subset's tasks consecutively. A subset without any shape
    has not been annotated, and gives no frames.
    """
    offsets: dict[str, int] = {}
    for task in tasks:
        subset = task.findtext("subset") or "default"
        if len(tasks) == 1 or subsets == [""]:
            subset = subsets[0]
        start, size, step = (
            int(match[1]) if (match := re.search(r"(\d+)", task.findtext(tag) or "")) else 0
            for tag in ("start_frame", "size", "frame_filter")
        )
        step, first = step or 1, offsets.get(subset, 0) + start
        offsets[subset] = first + step * min(size, _MAX_FRAMES)
        if subset in subsets:
            yield from ((subset, f"{n:06}") for n in range(first, offsets[subset], step))


def _add_shapes(annotation: ImageAnnotation, shapes: list[tuple[Element, Element]]) -> None:
    """Add each shape, with the element that has its label and group: itself or its track."""
    parts = [
        (shape, label_element.get("label"), label_element.get("group_id") or "0")
        for shape, label_element in shapes
        if shape.tag != "tag"
    ]
    # A group with a polygon or mask is one object in parts. Grouped boxes are only associated.
    objects = {(name, group) for shape, name, group in parts if shape.tag in ("polygon", "mask")}
    for shape, name, group in parts:
        is_part = group != "0" and (name, group) in objects
        _add_shape(annotation, shape, name, group if is_part else None)


def _add_shape(
    annotation: ImageAnnotation, shape: Element, name: str | None, group: str | None
) -> None:
    """Add a box, polygon, ellipse or mask element, and skip other shapes."""
    is_ignored = any(
        attribute.get("name") in IGNORE_FLAGS and (attribute.text or "").lower() in ("1", "true")
        for attribute in shape.iterfind("attribute")
    )
    add_shape = partial(annotation.add_shape, name, difficult=is_ignored, group=group)

    def parse_floats(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    with annotation.parse_next_object():
        degrees = float(shape.get("rotation") or 0)
        if shape.tag == "box" and not degrees:
            add_shape(parse_floats("xtl", "ytl", "xbr", "ybr"))
        elif shape.tag == "box":
            corners = rotate_points(parse_floats("xtl", "ytl", "xbr", "ybr"), degrees)
            annotation.has_rotated_boxes |= bool(degrees % 90)
            add_shape(compute_bounds(corners), [corners.ravel().tolist()])
        elif shape.tag == "polygon":
            points = np.array([p.split(",") for p in shape.attrib["points"].split(";")], float)
            add_shape(compute_bounds(points.reshape(len(points), 2)), [points.ravel().tolist()])
        elif shape.tag == "ellipse":
            x, y, radius_x, radius_y = parse_floats("cx", "cy", "rx", "ry")
            cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
            half_width = np.hypot(radius_x * cos, radius_y * sin)
            half_height = np.hypot(radius_x * sin, radius_y * cos)
            polygon = build_ellipse((x, y), (radius_x, radius_y), degrees)
            add_shape([x - half_width, y - half_height, x + half_width, y + half_height], [polygon])
        elif shape.tag == "mask":
            left, top, width, height = box = parse_floats("left", "top", "width", "height")
            add_shape(
                [left, top, left + width, top + height],
                encoded_masks=[dict(cvat=shape.get("rle", ""), box=box)],
            )
        else:
            annotation.skip_shape(shape.tag)
