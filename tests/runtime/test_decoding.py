import numpy as np
import pytest
import torch
import torchvision

from mmdet_yolov10.models import DualAssignHead
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.models.head.boxes import decode_dfl_distances
from mmdet_yolov10.models.head.decode import (
    build_class_mask,
    decode_dense_predictions,
    detect_batch,
    select_top_rows,
    unpack_batch,
)
from tests.support.common import generate_boxes
from yolov10_runtime.backends.base import detect_with_dense_graph
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.postprocess.nms import apply_nms
from yolov10_runtime.postprocess.selection import Detections, PostprocessConfig, select_anchors


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_sparse_decoding_equals_dense_decoding(seed):
    torch.manual_seed(seed)
    height, width = np.random.default_rng(seed).integers(1, 9, 2).tolist()
    head = DualAssignHead(4, 8).eval()
    for parameter in head.parameters():  # biases too, or padding with zeros would not matter
        parameter.normal_(std=0.3)
    branch = (create_fused_copy(head) if seed % 2 else head).one2one
    features = [torch.randn(2, 8, height * scale, width * scale) for scale in (4, 2, 1)]
    for feature in features:  # moves the best scores to the borders and corners
        feature[:, :, [0, -1]] *= 3
        feature[:, :, :, [0, -1]] *= 3
    dense = decode_dense_predictions(branch(features), head.strides)
    for selection in (
        PostprocessConfig(0, 1),
        PostprocessConfig(0, 20, multi_label=False),
        PostprocessConfig(0, 300),
        PostprocessConfig(0, 5000, multi_label=False),
        PostprocessConfig(0.5, 30, False, (1, 3)),
        PostprocessConfig(1, 300),
    ):
        sparse = detect_batch(branch, features, head.strides, selection)
        for actual, expected in zip(sparse, select_dense_detections(*dense, selection)):
            assert len(actual) <= selection.max_detections * (selection.score_thr < 1)
            # Equal scores may come in either order, and at the limit either may be left out.
            rows = [np.c_[side.scores, side.labels, side.boxes] for side in (actual, expected)]
            np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)
            untied = (
                rows[0][actual.scores > actual.scores[-1:] + 1e-6]
                if selection.max_detections > 1
                else rows[0]
            )
            assert all(np.abs(rows[1] - row).max(1).min() < 0.02 for row in untied)


@pytest.mark.parametrize("anchor_count", [1, 5, 11, 120])
@torch.no_grad()
def test_patches_give_the_dense_towers_distances(anchor_count):
    torch.manual_seed(anchor_count)
    tower = DualAssignHead(4, 8).eval().one2one.box_towers[0]
    for parameter in tower.parameters():
        parameter.normal_(std=0.3)
    feature = torch.randn(10, 12, 8)
    y, x = np.divmod(torch.randperm(120)[:anchor_count].numpy(), 12)
    dense = decode_dfl_distances(tower(feature.permute(2, 0, 1)[None]).permute(0, 2, 3, 1))
    actual = tower.decode_anchors(feature.numpy(), y, x)
    np.testing.assert_allclose(actual, dense.numpy()[0, y, x], atol=1e-3)


@pytest.mark.parametrize("multi_label", [False, True])
@torch.no_grad()
def test_anchor_indices_address_the_dense_outputs_in_every_decoder(multi_label):
    torch.manual_seed(0)
    head, selection = DualAssignHead(4, 8).eval(), PostprocessConfig(0.4, 30, multi_label)
    for parameter in head.parameters():
        parameter.normal_(std=0.3)
    features = [torch.randn(1, 8, 3 * scale, 5 * scale) for scale in (4, 2, 1)]
    dense = decode_dense_predictions(head.one2one(features), head.strides)
    boxes, scores = dense[0].numpy(), dense[1].sigmoid().numpy()
    scores_with_gaps = scores * (np.arange(scores.shape[1]) % 2)[:, None]
    info = ModelInfo(list("abcd"), head.strides, 160, "one2one", "raw")
    images = [np.zeros((96, 160, 3), np.uint8)]
    for detections in (
        *detect_batch(head.one2one, features, head.strides, selection),
        *select_dense_detections(*dense, selection),
        *detect_with_dense_graph(lambda _: (boxes, scores_with_gaps), info, images, selection),
    ):
        for rows in (detections, apply_nms(detections, 0.3, 20)):
            indices = rows.anchor_indices
            assert len(rows) > 1 and indices.dtype == np.int64
            np.testing.assert_allclose(rows.boxes, boxes[0, indices], atol=0.02)
            np.testing.assert_allclose(rows.scores, scores[0, indices, rows.labels], atol=1e-5)


def select_dense_detections(boxes, logits, selection):
    allowed = build_class_mask(selection.classes, logits.shape[2])
    rows = select_top_rows(boxes, logits, selection.max_detections, selection.multi_label, allowed)
    return unpack_batch(dict(rows=rows), selection, ())


def build_logits(*rows):
    return [torch.logit(torch.tensor(rows)).numpy()]


@pytest.mark.parametrize("classes", [None, (3, 7)])
@pytest.mark.parametrize("multi_label", [False, True])
def test_preselection_equals_a_full_sort(multi_label, classes):
    values = np.random.default_rng(0).normal(size=(900, 20)).astype(np.float32)
    allowed = values[:, classes] if classes else values
    expected = np.sort(allowed if multi_label else allowed.max(1), axis=None)[::-1][:50]
    anchors, _, labels = select_anchors(
        np.split(values, [700]), PostprocessConfig(0, 50, multi_label, classes)
    )
    assert values[anchors, labels].tolist() == expected.tolist()


def test_multi_label_keeps_two_classes_of_one_anchor():
    anchor_logits = build_logits([0.8, 0.7])
    assert select_anchors(anchor_logits, PostprocessConfig(0.25, multi_label=False))[
        2
    ].tolist() == [0]
    assert select_anchors(anchor_logits, PostprocessConfig(0.25))[1] == pytest.approx([0.8, 0.7])


@pytest.mark.parametrize("anchors", [([0.91, 0.92],), ([0.01, 0.92], [0.91, 0.01])])
def test_class_filter_comes_before_the_limit(anchors):
    _, scores, labels = select_anchors(
        build_logits(*anchors), PostprocessConfig(0.25, 1, False, classes=(0,))
    )
    assert (labels.tolist(), scores) == ([0], pytest.approx([0.91]))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("limit", [3, 40, 100])
def test_nms_equals_torchvision(seed, limit):
    generator = np.random.default_rng(seed)
    scores, labels = np.linspace(1, 0, 300), generator.integers(0, 2, 300)
    detections = Detections(generate_boxes(generator, 300, 50, 50), scores, labels)
    expected = torchvision.ops.batched_nms(
        *map(torch.from_numpy, (detections.boxes, scores, labels)), 0.5
    )[:limit]
    assert apply_nms(detections, 0.5, limit).scores.tolist() == scores[expected].tolist()
