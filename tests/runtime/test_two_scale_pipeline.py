"""Prediction and evaluation map both passes back to the image, checked with an exact detector."""

import cv2
import numpy as np
import pytest

from mmdet_yolov10 import YOLOv10Inferencer
from mmdet_yolov10.datasets.transforms import YOLOv10Letterbox
from mmdet_yolov10.models.tiled_inference import detect_at_tile_scale
from tests.support.common import predict_one
from yolov10_runtime.backends import Backend
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.geometry.boxes import compute_pairwise_iou
from yolov10_runtime.geometry.scale_translate import ScaleTranslate
from yolov10_runtime.postprocess.selection import Detections

IMGSZ, TILE = 128, 192


def detect_rectangles(pixels):
    """Labels by colour channel. Like a trained model, it misses what exceeds its input size."""
    boxes, labels = [], []
    for label in (0, 1):
        mask = (pixels[..., label] > 127).astype(np.uint8)
        for x, y, width, height, _ in cv2.connectedComponentsWithStats(mask)[2][1:]:
            if min(width, height) >= 2 and max(width, height) <= IMGSZ:
                boxes.append([x, y, x + width, y + height])
                labels.append(label)
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(boxes, np.full(len(boxes), 0.9, np.float32), np.array(labels, int))


class RectangleBackend(Backend):
    info = ModelInfo(["a", "b"], [8], IMGSZ, "one2one", tile=TILE, whole_image_pass=True)

    def detect_batch(self, images, selection, throughput):
        return list(map(detect_rectangles, images))


def make_image(seed):
    """Returns an image, and its boxes and labels: one large, one of a tile's size, and 5 small."""
    generator = np.random.default_rng(seed)
    image = np.zeros((*generator.integers(900, 1100, 2), 3), np.uint8)
    corners = [(20, 30), (600, 100), *((150 * n + 40, 700) for n in range(5))]
    sides = [generator.integers(350, 500), generator.integers(100, 260), *[30] * 5]
    corners = corners + generator.integers(40, size=(7, 2))
    boxes, labels = (
        np.hstack([corners, corners + np.c_[sides, sides]]),
        generator.integers(2, size=7),
    )
    for (x1, y1, x2, y2), label in zip(boxes, labels):
        image[y1:y2, x1:x2, label] = 255
    return image, boxes, labels


@pytest.mark.parametrize("seed", range(8))
def test_each_object_is_detected_once(seed, monkeypatch):
    image, boxes, labels = make_image(seed)
    monkeypatch.setattr("yolov10_runtime.inferencer.open_backend", lambda *_: RectangleBackend())
    if seed % 2:
        monkeypatch.setattr("yolov10_runtime.backends.info.ONE_PASS_PIXELS", 0)
        monkeypatch.setattr("yolov10_runtime.backends.info.TILE_SIDE", 512)
    prediction = predict_one(YOLOv10Inferencer("rectangles.onnx"), image)

    sample = YOLOv10Letterbox(IMGSZ, tile=TILE, whole_image_pass=True)(dict(img=image))
    evaluated = detect_at_tile_scale(
        lambda images, meta: list(map(detect_rectangles, images)),
        sample["img"],
        sample,
        {},
        RectangleBackend.info.get_tile_shape(sample["img_shape"]),
        batch_size=3,
    )
    for actual_boxes, actual_labels in (
        (np.array(prediction["bboxes"]), prediction["labels"]),
        (
            ScaleTranslate(*sample["letterbox"]).restore_boxes(evaluated.boxes, image.shape),
            evaluated.labels,
        ),
    ):
        is_match = (compute_pairwise_iou(boxes, actual_boxes) > 0.85) & (
            labels[:, None] == actual_labels
        )
        assert is_match.sum(1).tolist() == [1] * 7 and len(actual_boxes) == 7
