"""Formats model-labelled images as the files that labelling tools import."""

import json
import tempfile
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import hotcoco
import numpy as np
import yaml

from ..geometry.boxes import convert_to_xywh
from ..geometry.polygons import connect_polygons, encode_polygons
from ..prediction import Prediction
from .writer import format_yolo_rows

DATASET_DIRECTORY_NAME = "dataset"
_DESCRIPTION = "Model-labelled by mmdet_yolov10"
# Predictions by their image's POSIX path below the format's image directory.
type Images = dict[str, Prediction]


class LabelFormat(NamedTuple):
    """A dataset layout.

    Attributes:
        image_directory: relative to the dataset's directory.
        format_files: takes the images and the class names; returns each label file's text by path.
    """

    image_directory: str
    format_files: Callable[[Images, Sequence[str]], dict[str, str]]


def _get_polygons(prediction: Prediction, joins_parts: bool) -> list[list[np.ndarray]]:
    """Returns each mask's polygons, or nothing without masks. With `joins_parts`, each has one."""
    objects = [] if prediction.masks is None else prediction.masks.to_polygons()
    return [[connect_polygons(parts)] if joins_parts else parts for parts in objects]


def _build_coco(images: Images, classes: Sequence[str], joins_parts: bool = False) -> dict:
    entries, annotations = [], list[dict]()
    for image_id, (name, prediction) in enumerate(images.items(), 1):
        height, width = prediction.shape
        entries.append(dict(id=image_id, file_name=name, width=width, height=height))
        boxes = convert_to_xywh(prediction.bboxes.astype(np.float64).round(2)).round(2).tolist()
        polygons = _get_polygons(prediction, joins_parts)
        for box, label, parts in zip_longest(boxes, prediction.labels.tolist(), polygons):
            fields = dict(bbox=box, area=round(box[2] * box[3], 2), iscrowd=0, segmentation=[])
            if parts:
                area = int(hotcoco.mask.area(encode_polygons(parts, prediction.shape)))
                fields.update(area=area, segmentation=[part.ravel().tolist() for part in parts])
            ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=label + 1)
            annotations.append(ids | fields)
    categories = [dict(id=i, name=name, supercategory="") for i, name in enumerate(classes, 1)]
    content = dict(images=entries, annotations=annotations, categories=categories)
    return dict(info=dict(description=_DESCRIPTION), licenses=[], **content)


def _format_coco(images: Images, classes: Sequence[str]) -> dict[str, str]:
    return {"annotations/instances_train.json": json.dumps(_build_coco(images, classes))}


def _format_cvat(images: Images, classes: Sequence[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "annotations.xml")
        # hotcoco would write each part as an object.
        hotcoco.COCO(_build_coco(images, classes, joins_parts=True)).to_cvat(str(path))
        return {path.name: path.read_text("utf-8")}


def _get_yolo_label_name(image_name: str) -> str:
    """Returns the label file of an image below `images/train`, relative to the dataset."""
    return f"labels/train/{PurePosixPath(image_name).with_suffix('.txt')}"


def _format_yolo(images: Images, classes: Sequence[str]) -> dict[str, str]:
    # hotcoco's writer has no subdirectories, and its data.yaml names no images.
    settings = dict(path="./", train="train.txt", names=dict(enumerate(classes)))
    return {
        **{_get_yolo_label_name(name): format_yolo_rows(item) for name, item in images.items()},
        "train.txt": "".join(f"images/train/{name}\n" for name in images),
        "data.yaml": f"# {_DESCRIPTION}\n"
        + yaml.safe_dump(settings, allow_unicode=True, sort_keys=False),
    }


def _build_label_studio_task(name: str, prediction: Prediction, classes: Sequence[str]) -> dict:
    (height, width), regions = prediction.shape, list[dict]()
    percentages = convert_to_xywh(prediction.bboxes.astype(np.float64)) / ((width, height) * 2)
    rows = zip((100 * percentages).tolist(), prediction.labels, prediction.scores.tolist())
    polygons = _get_polygons(prediction, joins_parts=True)
    region_type = "polygonlabels" if polygons else "rectanglelabels"
    for index, (box, label, score) in enumerate(rows):
        value: dict = dict(zip(("x", "y", "width", "height"), box), rotation=0)
        if polygons:
            value = dict(points=(100 * polygons[index][0] / (width, height)).tolist(), closed=True)
        regions.append(
            dict(
                id=f"box{index}",
                type=region_type,
                from_name="label",
                to_name="image",
                original_width=width,
                original_height=height,
                image_rotation=0,
                value=value | {region_type: [classes[label]]},
                score=score,
            )
        )
    score = float(prediction.scores.mean()) if regions else 0.0
    return dict(
        data=dict(image=f"/data/local-files/?d={DATASET_DIRECTORY_NAME}/images/{quote(name)}"),
        predictions=[dict(model_version="mmdet_yolov10", score=score, result=regions)],
    )


def _format_label_studio(images: Images, classes: Sequence[str]) -> dict[str, str]:
    tasks = [_build_label_studio_task(name, item, classes) for name, item in images.items()]
    labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in classes)
    has_masks = any(item.masks is not None for item in images.values())
    tag = "PolygonLabels" if has_masks else "RectangleLabels"
    interface = (
        '<View>\n  <Image name="image" value="$image" zoom="true"/>\n'
        f'  <{tag} name="label" toName="image">\n{labels}  </{tag}>\n</View>\n'
    )
    return {"tasks.json": json.dumps(tasks), "label_config.xml": interface}


LABEL_FORMATS = {
    "coco": LabelFormat("images/train", _format_coco),
    "yolo": LabelFormat("images/train", _format_yolo),
    "cvat": LabelFormat("images", _format_cvat),
    "label-studio": LabelFormat("images", _format_label_studio),
}
