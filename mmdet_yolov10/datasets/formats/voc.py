"""Pascal VOC XML, as VOCdevkit, LabelImg, CVAT and Roboflow write it, with one file per image."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from yolov10_runtime.errors import DataError

from ..annotations import compute_bounds, rotate_points
from .shape_annotations import ImageAnnotation, parse_image_size
from .text import read_xml


def read_voc(file: Path) -> tuple[tuple, list[ImageAnnotation]]:
    """Return a VOC file's declared classes (none) and a list with its one annotation.

    Raises:
        DataError: The file is not valid Pascal VOC XML.
    """
    root = read_xml(file)
    if root.tag != "annotation":
        raise DataError(f"{file} is not Pascal VOC: it starts with <{root.tag}>.")
    # The label file's name comes first, because <filename> is stale after images are renamed.
    names = [file.name, *filter(None, [(root.findtext("filename") or "").strip()])]
    annotation = ImageAnnotation(
        names, parse_image_size(root.findtext("size/height"), root.findtext("size/width"))
    )
    for entry in root.iterfind("object"):
        with annotation.parse_next_object():
            if entry.find("robndbox") is None:
                box, degrees = _parse_floats(entry, "bndbox", "xmin", "ymin", "xmax", "ymax"), 0.0
                for attribute in entry.iterfind("attributes/attribute[name='rotation']"):  # CVAT's
                    degrees = float(attribute.findtext("value") or 0)
            else:  # roLabelImg's
                x, y, width, height, angle = _parse_floats(
                    entry, "robndbox", "cx", "cy", "w", "h", "angle"
                )
                box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
                degrees = math.degrees(angle)
            annotation.has_rotated_boxes |= bool(degrees % 90)
            box = compute_bounds(rotate_points(box, degrees)) if degrees else box
            is_difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            annotation.add_shape(entry.findtext("name"), box, difficult=is_difficult)
    return (), [annotation]


def _parse_floats(entry: Element, parent: str, *names: str) -> list[float]:
    texts = {child.tag: child.text or "" for child in entry.iterfind(f"{parent}/*")}
    return [float(texts[name]) for name in names]
