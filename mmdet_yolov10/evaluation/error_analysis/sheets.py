"""Draws contact sheets of the worst images, and of a crop around each suspect label."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.geometry.scale_translate import ScaleTranslate
from yolov10_runtime.media.drawing import (
    CAPTION_COLOR,
    add_caption,
    build_contact_sheet,
    draw_boxes,
    draw_tag,
    save_image,
)
from yolov10_runtime.media.images import read_image

from ..matching import MatchTable
from .classification import DetectionErrors, ErrorType

WORST_IMAGE_COUNT = 8
_IMAGE_SIZE, _CROP_COUNT, _CROP_SIZE, _LEGEND_HEIGHT = 480, 24, 240, 20
_TRUE_COLOR = (60, 160, 0)
_ERROR_COLORS = {
    ErrorType.MISSED: (220, 110, 0),
    ErrorType.BACKGROUND: (30, 30, 220),
    ErrorType.WRONG_CLASS: (200, 40, 190),
    ErrorType.POOR_BOX: (0, 135, 240),
    ErrorType.REPEATED: (170, 170, 0),
}


def draw_worst_images(
    table: MatchTable,
    errors: DetectionErrors,
    images: Iterable[int],
    classes: Sequence[str],
    threshold: float,
    path: Path,
) -> None:
    """Saves a sheet of images with their true positives, and a color for each error type.

    Args:
        table: The matches of all images.
        errors: The result of `classify_errors` at `threshold`.
        images: Image indices. The first WORST_IMAGE_COUNT whose files exist are drawn.
        classes: The class names.
        threshold: The score threshold.
        path: The output file.
    """
    thumbnails = []
    is_true_positive = (table.matches >= 0) & (table.detections.scores > threshold)
    for index in islice((i for i in images if Path(table.paths[i]).is_file()), WORST_IMAGE_COUNT):
        image, shape = read_image(table.paths[index], _IMAGE_SIZE)
        image, letterbox = apply_letterbox(image, _IMAGE_SIZE, full_shape=shape)
        true_positives = table.detections.take(is_true_positive & (table.detection_images == index))
        boxes, labels = letterbox.transform_boxes(true_positives.boxes), true_positives.labels
        image = draw_boxes(image.copy(), boxes, labels, classes, tags=False, color=_TRUE_COLOR)
        image_errors = errors.take(errors.images == index)
        for error_type, color in _ERROR_COLORS.items():
            selected = image_errors.take(image_errors.types == error_type)
            is_missed = error_type is ErrorType.MISSED
            source = table.ground_truth if is_missed else table.detections
            rows = selected.objects if is_missed else selected.detections
            boxes = letterbox.transform_boxes(source.boxes[rows])
            draw_boxes(image, boxes, source.labels[rows], classes, color=color)
        caption = f"{len(labels)} true, {len(image_errors.types)} wrong or missed"
        thumbnails.append(add_caption(image, f"{Path(table.paths[index]).name}: {caption}"))
    sheet = _build_sheet(thumbnails, 4)
    legend = [("true", _TRUE_COLOR), *((t.display_name, c) for t, c in _ERROR_COLORS.items())]
    legend.append((f"at score {threshold}", CAPTION_COLOR))
    tags = np.hstack([draw_tag(text, color, _LEGEND_HEIGHT) for text, color in legend])
    header = np.full((_LEGEND_HEIGHT, *sheet.shape[1:]), 255, np.uint8)
    header[:, : tags.shape[1]] = tags[:, : header.shape[1]]
    save_image(path, np.vstack([header, sheet]))


def draw_label_issues(
    table: MatchTable, issues: DetectionErrors, classes: Sequence[str], path: Path
) -> None:
    """Saves a sheet with a crop around each of the first 24 `issues`, numbered by its rank.

    Args:
        table: The matches of all images.
        issues: The errors from `rank_label_issues`.
        classes: The class names.
        path: The output file.
    """
    issues, crops = issues.take(slice(_CROP_COUNT)), {}
    for index in np.unique(issues.images):
        if not (file := Path(table.paths[index])).is_file():
            continue
        ranks = np.flatnonzero(issues.images == index)
        annotations = [_get_annotation(table, issues.objects[rank], classes) for rank in ranks]
        detections = table.detections.take(issues.detections[ranks])
        box_sets = [
            np.vstack([box, other]) for box, (other, _) in zip(detections.boxes, annotations)
        ]
        transforms = list(map(_compute_crop_transform, box_sets))
        image, shape = read_image(str(file), scale=max(t.scale_x for t in transforms) / 2)
        for row, (rank, transform) in enumerate(zip(ranks, transforms)):
            crop, boxes = (
                _crop_image(image, shape, transform),
                transform.transform_boxes(box_sets[row]),
            )
            color, label = _ERROR_COLORS[issues.types[rank]], detections.labels[row]
            for box, box_color in reversed(list(zip(boxes, (color, _TRUE_COLOR)))):
                draw_boxes(crop, box, [label], classes, tags=False, color=box_color)
            crop = add_caption(
                crop, f"predicted: {classes[label]} {detections.scores[row]:.2f}", color
            )
            crop = add_caption(crop, f"label: {annotations[row][1]}", _TRUE_COLOR)
            crops[rank] = add_caption(crop, f"{rank + 1}. {file.name}")
    save_image(path, _build_sheet([crops[rank] for rank in sorted(crops)], 6))


def _get_annotation(
    table: MatchTable, index: int, classes: Sequence[str]
) -> tuple[np.ndarray, str]:
    """Returns an object's (1, 4) box and class name, or no box and 'none' for the index -1."""
    if index < 0:
        return np.empty((0, 4)), "none"
    return table.ground_truth.boxes[[index]], classes[table.ground_truth.labels[index]]


def _build_sheet(images: list[np.ndarray], columns: int) -> np.ndarray:
    """Returns a contact sheet, or a placeholder that replaces the sheet of an earlier test."""
    placeholder = add_caption(np.zeros((0, _IMAGE_SIZE, 3), np.uint8), "none")
    return build_contact_sheet(images, min(len(images), columns)) if images else placeholder


def _compute_crop_transform(boxes: np.ndarray) -> ScaleTranslate:
    """Returns the transform that centers `boxes` in a crop, with some context around them."""
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    scale = _CROP_SIZE / (1.2 * (high - low).max() + 48)
    return ScaleTranslate(
        scale, scale, *(_CROP_SIZE / 2 - scale * (low + high) / 2).round().tolist()
    )


def _crop_image(image: np.ndarray, shape: tuple[int, int], transform: ScaleTranslate) -> np.ndarray:
    """Applies `transform`, which is for the source `shape`, to a possibly downscaled `image`."""
    scale_y, scale_x = transform.scale_x * np.divide(shape, image.shape[:2])
    left, top = transform.shift_x + (scale_x - 1) / 2, transform.shift_y + (scale_y - 1) / 2
    matrix = np.array([[scale_x, 0, left], [0, scale_y, top]])
    return cv2.warpAffine(image, matrix, (_CROP_SIZE, _CROP_SIZE), borderValue=(255, 255, 255))
