"""The merge of the tile scale and the whole-image pass keeps one detection per object."""

import numpy as np
import pytest
import torch

from tests.support.common import generate_boxes
from yolov10_runtime.geometry.scales import compute_scale_masks, merge_scales
from yolov10_runtime.postprocess.selection import Detections

TILE = 100


def make_detections(rows):
    """From [x1, y1, x2, y2, score, label] rows."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


@pytest.mark.parametrize(
    ("tiled", "whole", "expected_scores"),
    [
        pytest.param([], [], [], id="empty"),
        pytest.param([[0, 0, 9, 9, 0.3, 0]], [[0, 0, 9, 9, 0.9, 0]], [0.3], id="small object"),
        pytest.param([], [[0, 0, 400, 400, 0.9, 0]], [0.9], id="large object"),
        pytest.param([[0, 0, 90, 90, 0.8, 0]], [], [0.8], id="missed in the whole image"),
        pytest.param([[0, 0, 50, 50, 0.8, 0]], [[1, 1, 52, 52, 0.7, 0]], [0.8], id="tile wins"),
        pytest.param([[0, 0, 50, 50, 0.6, 0]], [[1, 1, 52, 52, 0.7, 0]], [0.7], id="whole wins"),
        pytest.param([[0, 0, 90, 99, 0.8, 0]], [[0, 0, 120, 99, 0.7, 0]], [0.7], id="truncated"),
        pytest.param([[0, 0, 90, 90, 0.8, 0]], [[0, 0, 400, 400, 0.7, 0]], [0.7], id="fragment"),
        pytest.param([[0, 0, 90, 90, 0.8, 0]], [[0, 0, 400, 400, 0.1, 0]], [0.8, 0.1], id="weak"),
        pytest.param([[0, 0, 20, 20, 0.8, 0]], [[0, 0, 400, 400, 0.9, 0]], [0.9, 0.8], id="nested"),
        pytest.param([[0, 0, 90, 90, 0.8, 1]], [[0, 0, 90, 90, 0.9, 0]], [0.9, 0.8], id="classes"),
    ],
)
def test_merge_scales(tiled, whole, expected_scores):
    merged = merge_scales(make_detections(tiled), make_detections(whole), TILE)
    assert merged.scores.tolist() == pytest.approx(expected_scores)


@pytest.mark.parametrize("seed", range(10))
def test_batched_torch_masks_equal_numpy_merge(seed):
    generator = np.random.default_rng(seed)
    tiled, whole = (
        Detections(
            generate_boxes(generator, count, 300, 300, max_side),
            generator.random(count),
            generator.integers(2, size=count),
        )
        for count, max_side in ((300, 70), (60, 120))
    )
    tensors = (
        Detections(
            *(torch.from_numpy(column)[None] for column in (part.boxes, part.scores, part.labels))
        )
        for part in (tiled, whole)
    )
    keep_tiled, keep_whole = (
        mask[0].numpy() for mask in compute_scale_masks(*tensors, TILE, torch)
    )
    assert 0 < keep_tiled.mean() < 1 and 0 < keep_whole.mean() < 1
    expected = sorted([*tiled.scores[keep_tiled], *whole.scores[keep_whole]], reverse=True)
    assert merge_scales(tiled, whole, TILE).scores.tolist() == expected
