"""Initialises the weights of new classes from the loaded classes that respond to their boxes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from torch import Tensor

from ...models.head.decode import decode_dense_predictions
from ...models.head.dual_assign import DualAssignHead
from ...models.head.towers import BranchOutput

_MAX_OBJECTS_PER_IMAGE, _ANCHORS_PER_OBJECT = 100, 10
# By tower index: the weight and bias of a tower's last layer.
ClassWeights = dict[int, tuple[Tensor, Tensor]]


@torch.no_grad()
def initialize_new_class_weights(
    model: Any,
    source_state: Mapping[str, Tensor],
    new_labels: Sequence[int],
    batches: Iterable[dict],
    dtype: torch.dtype | None,
) -> dict[int, int]:
    """Sets each new class's row to a mean of the loaded rows, weighted by squared response.

    A loaded class's response is its best score times IoU on each object of the new class, summed.
    Classes that look alike get nearly equal means, and the layers before them would then get no
    gradient that separates them. So each row keeps the difference between its random initial value
    and those of the classes with similar weights, which is 0 for a class that has none.

    Args:
        model: The detector, which is changed in place if its head is a DualAssignHead.
        source_state: The checkpoint's tensors under the model's names, with its own class rows.
        new_labels: The model's class indices to initialise.
        batches: Collated batches that contain those classes, before the data preprocessor.
        dtype: The autocast dtype, or None for float32.

    Returns:
        For each initialised label, the checkpoint's class index with the highest response. A class
        without any response keeps its row and is omitted.
    """
    head = getattr(model, "bbox_head", None)
    if not isinstance(head, DualAssignHead):
        return {}
    towers = np.flatnonzero(head.tower_classes[:, new_labels[0]]).tolist()  # they share a group
    rows = {
        name: branch_rows
        for name in head.branches
        if (branch_rows := _get_class_weights(source_state, head, name, towers))
    }
    if not rows:
        return {}
    responses = _measure_responses(model, *next(iter(rows.items())), batches, dtype)
    new_labels = [label for label in new_labels if responses[label].any()]
    weights = (2 * responses[new_labels].log()).softmax(1)
    directions = F.normalize(weights)
    similarities = F.normalize(directions @ directions.T, p=1)
    for name, levels in rows.items():
        for level, (weight, bias) in levels.items():
            layer = getattr(head, name).cls_towers[level][-1]
            initial = layer.weight[new_labels]
            differences = initial - torch.tensordot(similarities, initial, 1)
            layer.weight[new_labels] = torch.tensordot(weights, weight, 1) + differences
            layer.bias[new_labels] = weights @ bias
    return dict(zip(new_labels, weights.argmax(1).tolist()))


def _get_class_weights(
    state: Mapping[str, Tensor], head: DualAssignHead, branch: str, towers: Sequence[int]
) -> ClassWeights:
    rows = {}
    for level in towers:
        tower = getattr(head, branch).cls_towers[level]
        name = f"bbox_head.{branch}.cls_towers.{level}.{len(tower) - 1}"
        weight, bias = state.get(f"{name}.weight"), state.get(f"{name}.bias")
        target = tower[-1].weight
        if weight is not None and bias is not None and weight.shape[1:] == target.shape[1:]:
            rows[level] = weight.to(target), bias.to(target)
    return rows


def _measure_responses(
    model: Any, branch: str, rows: ClassWeights, batches: Iterable[dict], dtype: torch.dtype | None
) -> Tensor:
    """Returns the (model classes, loaded classes) matrix of responses."""
    head, bias = model.bbox_head, next(iter(rows.values()))[1]
    towers, responses = getattr(head, branch), bias.new_zeros(head.num_classes, len(bias))
    model.eval()
    for batch in batches:
        data = model.data_preprocessor(batch, False)
        with torch.autocast(bias.device.type, dtype, enabled=dtype is not None):
            features = [*model.extract_feat(data["inputs"])] * head.group_count
            output = BranchOutput(
                [F.conv2d(towers.cls_towers[i][:-1](features[i]), *rows[i]) for i in rows],
                [towers.box_towers[i](features[i]) for i in rows],
            )
        predictions = decode_dense_predictions(output, [head.tower_strides[i] for i in rows])
        for boxes, logits, sample in zip(*predictions, data["data_samples"]):
            ground_truth = sample.gt_instances.to(bias.device)
            gt_boxes = get_box_tensor(ground_truth.bboxes)[:_MAX_OBJECTS_PER_IMAGE].float()
            labels = ground_truth.labels[:_MAX_OBJECTS_PER_IMAGE]
            ious = bbox_overlaps(gt_boxes, boxes)
            top_ious, anchor_indices = ious.topk(min(_ANCHORS_PER_OBJECT, len(boxes)))
            scores = logits[anchor_indices].sigmoid() * (top_ious * (top_ious > 0.5))[..., None]
            responses.index_add_(0, labels, scores.amax(1).nan_to_num(0))
    model.train()
    return responses
