"""Validates --show-dir, and names and draws the images in it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from yolov10_runtime.errors import DataError, OutputError
from yolov10_runtime.geometry.polygons import rasterize_polygons
from yolov10_runtime.io.output_directory import (
    get_output_directory,
    get_source_identity,
    iter_candidate_stems,
)
from yolov10_runtime.media.drawing import add_caption, draw_boxes, draw_masks, save_image
from yolov10_runtime.media.images import read_image

from ..datasets import YOLOv10Dataset
from ..datasets.formats.yolo import YoloSplit
from ..datasets.index import find_splits
from ..datasets.source_files import is_image
from ..utils.masks import parse_segmentation
from ..utils.wrappers import unwrap_datasets
from .records import build_ground_truth, extract_detections


def draw_comparison(sample: Mapping, classes: Sequence[str], score_thr: float, path: Path) -> None:
    """Saves an image with its labels on the left and its predictions on the right.

    Args:
        sample: A data sample in dict form, with `img_path`, `pred_instances` and `instances`.
        classes: The class names.
        score_thr: The score above which predictions are drawn.
        path: The output file.
    """
    ground_truth = build_ground_truth(sample.get("instances", []))
    detections = extract_detections(sample, with_masks=True)
    detections = detections.take(detections.scores > score_thr)
    image, name = read_image(sample["img_path"])[0], Path(sample["img_path"]).name
    left = image.copy()
    if detections.masks is not None:
        objects = (parse_segmentation(item.get("mask")) for item in sample.get("instances", []))
        draw_masks(left, (rasterize_polygons(p, image.shape) for p in objects), ground_truth.labels)
        draw_masks(image, (m.rasterize(image.shape) for m in detections.masks), detections.labels)
    left = draw_boxes(left, ground_truth.boxes, ground_truth.labels, classes)
    right = draw_boxes(image, detections.boxes, detections.labels, classes, detections.scores)
    halves = add_caption(left, "labels"), add_caption(right, "predictions")
    save_image(path, add_caption(np.hstack(halves), name))


def plan_drawings(dataset: Any, show_dir: str) -> dict[str, str]:
    """Returns the name in `show_dir` of each image's drawing, by the image's path.

    Raises:
        OutputError: If `show_dir` is within a directory of the dataset's images, or a drawing
            would replace a user's file.
    """
    paths = dict.fromkeys(dataset.get_data_info(i)["img_path"] for i in range(len(dataset)))
    image_directories = {_resolve_path(directory) for directory in set(map(os.path.dirname, paths))}
    roots = []
    for leaf in unwrap_datasets(dataset):
        if data_root := getattr(leaf, "data_root", None):
            roots.append(root.parent if (root := _resolve_path(data_root)).is_file() else root)
            if isinstance(leaf, YOLOv10Dataset) and not leaf.ann_file:
                image_directories.update(_list_yolo_directories(data_root))
    for directory in (resolved := _resolve_path(show_dir), *resolved.parents):
        is_in_dataset = any(root in directory.parents for root in roots)
        if directory in image_directories or (is_in_dataset and _has_source_images(directory)):
            raise OutputError(
                f"--show-dir {show_dir} is within {directory}, which holds the dataset's images. "
                "The drawings would be read as data: use another --show-dir."
            )
    outputs, names, used_stems = get_output_directory(show_dir), {}, set[str]()
    for path in paths:
        stem = outputs.find_free_stem(
            iter_candidate_stems(Path(path).name), ["{}.jpg"], get_source_identity(path), used_stems
        )
        names[path] = f"{stem}.jpg"
        outputs.validate_writable([names[path]], get_source_identity(path))
    return names


def _resolve_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def _list_yolo_directories(data_root: str) -> list[Path]:
    """Returns the image sources of every split, which a data.yaml may place outside its root."""
    with suppress(DataError):
        splits = (
            split for split in find_splits(data_root).values() if isinstance(split, YoloSplit)
        )
        return [_resolve_path(source) for split in splits for source in split.sources]
    return []


def _has_source_images(directory: Path) -> bool:
    """Returns whether `directory` itself holds images that are not in its output manifest."""
    return any(
        get_output_directory(directory).get_owner(name, None) == "the user"
        for name in (os.listdir(directory) if directory.is_dir() else ())
        if is_image(name)
    )
