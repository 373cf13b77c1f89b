import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData

from mmdet_yolov10.models import ConsistentTaskAlignedAssigner, DualAssignHead
from mmdet_yolov10.models.head.boxes import compute_complete_iou
from mmdet_yolov10.models.head.decode import decode_dense_predictions
from mmdet_yolov10.models.head.towers import BranchOutput
from tests.support.common import build_instances, generate_boxes
from yolov10_runtime.errors import ConfigError, DataError

STRIDES = (8, 16, 32)


def generate_output(images, classes, height, width, seed):
    torch.manual_seed(seed)
    sizes = [(height // stride, width // stride) for stride in STRIDES]
    slope = -0.5 * torch.arange(16).repeat(4)[:, None, None]
    return BranchOutput(
        [torch.randn(images, classes, *size) for size in sizes],
        [torch.randn(images, 64, *size) + slope for size in sizes],
    )


def build_priors(height, width):
    return torch.tensor(
        [
            [(x + 0.5) * s, (y + 0.5) * s, s, s]
            for s in STRIDES
            for y in range(height // s)
            for x in range(width // s)
        ]
    )


def assign_naively(points, boxes, scores, ground_truth, k):
    """Applies the paper's rule one object at a time; returns {anchor: (object, target score)}."""
    candidates_by_anchor, selections_by_anchor = {}, {}
    for index, (box, label) in enumerate(zip(ground_truth.bboxes, ground_truth.labels)):
        anchor_indices = (
            ((points[:, :2] > box[:2]) & (points[:, :2] < box[2:])).all(1).nonzero()[:, 0]
        )
        ious = compute_complete_iou(
            box.expand(len(anchor_indices), 4), boxes[anchor_indices]
        ).clamp(min=0)
        metrics = scores[anchor_indices, label] ** 0.5 * ious**6
        rows = list(zip(anchor_indices.tolist(), ious.tolist(), metrics.tolist()))
        for anchor_index, iou, metric in rows:
            candidates_by_anchor.setdefault(anchor_index, []).append((iou, -index, metric))
        for anchor_index, iou, metric in sorted(rows, key=lambda row: -row[2])[:k]:
            if metric > 0:
                selections_by_anchor.setdefault(anchor_index, []).append((iou, -index, metric))
    assignments = {
        anchor_index: max(candidates_by_anchor[anchor_index] if len(c) > 1 else c)
        for anchor_index, c in selections_by_anchor.items()
    }
    maxima = {}
    for iou, gt_index, metric in assignments.values():
        maxima[gt_index] = np.maximum(maxima.get(gt_index, 0), (iou, metric))
    return {
        c: (-o, m * maxima[o][0] / (maxima[o][1] + 1e-9)) for c, (_, o, m) in assignments.items()
    }


def assign_with_head(head, output, targets, image):
    ((candidates, positives),) = head.assign([output], targets)
    anchor_counts = [level[0, 0].numel() for level in output.cls_logits]
    locations = [
        (i, sum(anchor_counts[:n]) + c)
        for n in range(3)
        for i in range(len(targets))
        for c in range(anchor_counts[n])
    ]
    first = sum(len(target) for target in targets[:image])
    pairs = positives.pairs[positives.used]
    rows = (
        candidates.locations[pairs],
        candidates.objects[pairs],
        positives.targets[positives.used],
    )
    actual = zip(*(row.tolist() for row in rows))
    return {
        locations[location][1]: (gt_index - first, t)
        for location, gt_index, t in actual
        if locations[location][0] == image
    }


def assert_same_assignment(actual, expected):
    assert {c: o for c, (o, _) in actual.items()} == {c: o for c, (o, _) in expected.items()}
    targets = [[side[anchor_index][1] for anchor_index in expected] for side in (actual, expected)]
    assert targets[0] == pytest.approx(targets[1], rel=1e-3, abs=1e-7)


def generate_ground_truth(generator, count, height, width, max_size=None):
    boxes = generate_boxes(generator, count, width, height, max_size)
    return build_instances(np.c_[boxes, generator.integers(0, 3, count)])


@pytest.mark.parametrize(("branch", "k"), [("one2many", 10), ("one2one", 1)])
@pytest.mark.parametrize("seed", range(8))
def test_assignment_equals_naive_implementation(seed, branch, k):
    generator = np.random.default_rng(seed)
    targets = [
        generate_ground_truth(generator, generator.integers(0, 25), 64, 96) for _ in range(3)
    ]
    if seed % 2:  # edges exactly on anchor points
        for target in targets:
            target.bboxes = (target.bboxes / 4).round() * 4
    output, head = generate_output(3, 3, 64, 96, seed), DualAssignHead(3, 8, branches=[branch])
    boxes, logits = decode_dense_predictions(output, STRIDES)
    for image, ground_truth in enumerate(targets):
        expected = assign_naively(
            build_priors(64, 96), boxes[image], logits[image].sigmoid(), ground_truth, k
        )
        assert_same_assignment(assign_with_head(head, output, targets, image), expected)


def test_5000_boxes_are_assigned_without_a_dense_mask():
    generator = np.random.default_rng(0)
    targets = [
        generate_ground_truth(generator, count, 320, 320, max_size=30) for count in (2, 5000, 0, 1)
    ]
    output, head = generate_output(4, 3, 320, 320, 0), DualAssignHead(3, 8, branches=["one2many"])
    boxes, logits = decode_dense_predictions(output, STRIDES)
    expected = assign_naively(build_priors(320, 320), boxes[1], logits[1].sigmoid(), targets[1], 10)
    assert_same_assignment(assign_with_head(head, output, targets, 1), expected)
    with torch.profiler.profile(profile_memory=True) as profile:
        head.assign([output], targets)
    dense_mask_bytes = 4 * 5000 * 2100
    assert max(event.cpu_memory_usage for event in profile.events()) < dense_mask_bytes / 20


@pytest.mark.parametrize("convention", ["tood", "rtmdet"])
def test_assign_supports_mmdet_head_conventions(convention):
    ground_truth, points = (
        generate_ground_truth(np.random.default_rng(1), 9, 64, 96),
        build_priors(64, 96),
    )
    boxes, logits = (
        part[0] for part in decode_dense_predictions(generate_output(1, 3, 64, 96, 1), STRIDES)
    )
    assigner = ConsistentTaskAlignedAssigner()
    if convention == "tood":
        anchors = torch.cat(
            [points[:, :2] - 4 * points[:, 2:], points[:, :2] + 4 * points[:, 2:]], 1
        )
        predicted = InstanceData(priors=anchors, scores=logits.sigmoid(), bboxes=boxes)
        result = assigner.assign(predicted, ground_truth, None, 0.5, 6)
    else:
        predicted = InstanceData(priors=points, scores=logits, bboxes=boxes)
        result = assigner.assign(predicted, ground_truth, None)
    anchor_indices = result.gt_inds.nonzero()[:, 0].tolist()
    actual = {
        c: (result.gt_inds[c].item() - 1, result.max_overlaps[c].item()) for c in anchor_indices
    }
    assert_same_assignment(
        actual, assign_naively(points, boxes, logits.sigmoid(), ground_truth, 10)
    )
    assert not assigner.assign(predicted, build_instances([])).gt_inds.any()
    with pytest.raises(ConfigError, match=r"alpha=0\.5.*alpha=1"):
        ConsistentTaskAlignedAssigner(alpha=0.5).assign(predicted, ground_truth, None, 1, 6)


@pytest.mark.parametrize(("min_size", "has_positives"), [(0, False), (16, True)])
def test_min_size_gives_positives_to_box_between_anchors(min_size, has_positives):
    head = DualAssignHead(3, 8, branches=["one2one"], one2one_assigner=dict(min_size=min_size))
    output = generate_output(1, 3, 64, 64, 0)
    ((candidates, _),) = head.assign([output], [build_instances([[6, 6, 10, 10, 0]])])
    assert candidates.per_level[0] == 4 * has_positives  # at stride 8
    for logits in output.box_logits:  # every side one stride long, as a trained head has here
        logits[:, 1::16] = 30
    assert (
        bool(assign_with_head(head, output, [build_instances([[4.5, 4.5, 7.5, 7.5, 0]])], 0))
        == has_positives
    )


def test_out_of_range_label_raises():
    with pytest.raises(DataError, match=r"to 7.*num_classes=3"):
        output = generate_output(1, 3, 64, 64, 0)
        DualAssignHead(3, 8).loss_by_feat([output, output], [build_instances([[0, 0, 30, 30, 7]])])


def test_loss_does_not_synchronize_with_the_device():
    """Meta tensors have no values, so anything that would make the host wait raises."""
    head = DualAssignHead(3, 8).to("meta")
    features = [torch.empty(2, 8, 64 // stride, 96 // stride, device="meta") for stride in STRIDES]
    targets = [generate_ground_truth(np.random.default_rng(0), count, 64, 96) for count in (5, 0)]
    sum(head.loss_by_feat(head(features), targets).values()).backward()
    assert all(parameter.grad is not None for parameter in head.parameters())
