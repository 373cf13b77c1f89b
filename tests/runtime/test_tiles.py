"""Tiled inference detects each object once, wherever the tile edges are."""

import cv2
import numpy as np
import pytest

from mmdet_yolov10 import YOLOv10Inferencer
from tests.support.common import predict_one
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.boxes import compute_pairwise_iou
from yolov10_runtime.geometry.letterbox import PAD_VALUE
from yolov10_runtime.geometry.tiles import (
    compute_tile_shape,
    crop_tile,
    detect_in_tiles,
    get_tile_windows,
)
from yolov10_runtime.media.drawing import draw_boxes
from yolov10_runtime.media.images import read_image
from yolov10_runtime.postprocess.selection import Detections


def generate_ground_truth(generator, height, width):
    """Returns disjoint boxes and labels: from tiny to larger than a tile, some in touching rows."""
    boxes = np.empty((0, 4))
    for max_side in [700] * 2 + [200] * 6 + [40] * 60:
        size = np.minimum(generator.uniform(12, max_side, 2), (width, height))
        corner = generator.uniform(0, np.subtract((width, height), size))
        step = size * generator.permutation(2) * (max_side == 40)
        row = np.hstack([corner, corner + size]) + np.arange(4 if step.any() else 1)[
            :, None
        ] * np.tile(step, 2)
        row = row[(row[:, 2] <= width) & (row[:, 3] <= height)]
        if not compute_pairwise_iou(row, boxes).any():
            boxes = np.vstack([boxes, row])
    return boxes, generator.integers(2, size=len(boxes))


@pytest.mark.parametrize("seed", range(60))
def test_each_object_is_detected_once(seed):
    generator = np.random.default_rng(seed)
    shape, side = generator.integers(200, 1300, 2).tolist(), int(generator.choice([256, 320, 640]))
    true_boxes, labels = generate_ground_truth(generator, *shape)

    def detect(window):
        """Returns each object's visible part with noise, and its index as the anchor index."""
        visible = true_boxes.clip(window[:2] * 2, window[2:] * 2) - window[:2] * 2
        is_kept = (visible[:, 2:] - visible[:, :2]).min(1) > generator.uniform(1, 8, len(visible))
        boxes = visible[is_kept] + generator.uniform(-1, 1, (is_kept.sum(), 4))
        return Detections(
            boxes, generator.random(is_kept.sum()), labels[is_kept], np.flatnonzero(is_kept)
        )

    tile, batch_size = compute_tile_shape(shape, side) if seed % 2 else (side, side), 1 + seed % 3
    windows = iter(get_tile_windows(shape, tile))

    def detect_batch(tiles):
        assert len(tiles) <= batch_size and {pixels.shape for pixels in tiles} == {(*tile, 3)}
        return [detect(next(windows)) for _ in tiles]

    image = np.zeros((*shape, 3), np.uint8)
    detections = detect_in_tiles(detect_batch, image, tuple(shape), tile, batch_size)
    is_match = (compute_pairwise_iou(true_boxes, detections.boxes) > 0.6) & (
        labels[:, None] == detections.labels
    )
    assert (is_match.sum(1) == 1).all() and len(detections.boxes) == len(true_boxes) > 0
    assert is_match[detections.anchor_indices, np.arange(len(detections))].all()
    assert (np.diff(detections.scores) <= 0).all()


def test_an_image_without_objects_gives_no_detections():
    empty = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int))
    image = np.zeros((90, 90, 3), np.uint8)
    detections = detect_in_tiles(lambda tiles: [empty], image, (900, 900), (320, 320))
    assert detections.boxes.shape == (0, 4)


@pytest.mark.parametrize("size", [(60, 90), (200, 300), (470, 700)])
def test_a_tile_equals_a_crop_of_the_resized_image(size):
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8), (300, 200))
    resized = np.pad(
        cv2.resize(image, size[::-1]), ((0, 64), (0, 64), (0, 0)), constant_values=PAD_VALUE
    )
    for x, y in ((0, 0), (17, 31), (size[1] - 40, size[0] - 20)):
        window = crop_tile(image, size, (x, y, x + 64, y + 64))
        assert np.abs(window.astype(int) - resized[y : y + 64, x : x + 64]).max() <= 2


def test_tile_works_with_weights_trained_without_it(learned, monkeypatch):
    files = sorted((learned.work_dir.parent / "data/val2017").glob("*.jpg"))[:30]
    image = np.vstack([np.hstack([read_image(f)[0] for f in files[i::5]]) for i in range(5)])
    large = cv2.resize(image, None, fx=2, fy=2)
    inferencer = YOLOv10Inferencer(learned.best, "torch", tile=192, score_thr=0.4)
    one_pass = np.array(predict_one(inferencer, large)["bboxes"])
    monkeypatch.setattr("yolov10_runtime.backends.info.ONE_PASS_PIXELS", 0)
    monkeypatch.setattr("yolov10_runtime.backends.info.TILE_SIDE", 256)
    tiled = np.array(predict_one(inferencer, large)["bboxes"])
    assert len(one_pass) > 40 and (compute_pairwise_iou(one_pass, tiled).max(1) > 0.7).mean() > 0.8
    assert len(predict_one(inferencer, large, score_thr=0, max_det=7)["scores"]) == 7
    inferencer.tile = 64  # the scaled image now exceeds 640x640, which raises the limit
    assert len(predict_one(inferencer, large, score_thr=0)["scores"]) == 1215
    with pytest.raises(ConfigError, match="at least 12"):
        YOLOv10Inferencer(learned.best, tile=1)


def test_tags_do_not_hide_tiny_objects():
    boxes = np.array([[x, y, x + 20, y + 20] for x in range(40, 900, 40) for y in (40, 80)])
    blank, labels = np.zeros((600, 1000, 3), np.uint8), [0] * len(boxes)
    drawn = [draw_boxes(blank.copy(), boxes[:n], labels[:n], ["car"]) for n in (3, len(boxes))]
    assert drawn[0][:38].any() and not drawn[1][:38].any()
    assert not draw_boxes(blank, boxes[:3], labels[:3], ["car"], tags=False)[:38].any()
