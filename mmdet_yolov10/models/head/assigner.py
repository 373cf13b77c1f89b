"""Consistent task-aligned assignment: one matching rule for both branches of the head."""

from typing import NamedTuple

import torch
from mmdet.models.task_modules import AssignResult, BaseAssigner
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from yolov10_runtime.errors import ConfigError

from .boxes import compute_complete_iou
from .candidates import Candidates, find_point_candidates

_DEFAULT_ALPHA, _DEFAULT_BETA = 0.5, 6.0


class Positives(NamedTuple):
    """The positive samples, in `topk` slots per object so that shapes are static."""

    pairs: Tensor  # (slots,) indices into the Candidates
    targets: Tensor  # (slots,) target scores in [0, 1]; 0 in unused slots
    used: Tensor  # (slots,) whether the slot holds a positive
    metrics: Tensor  # (slots,) alignment metrics, score^alpha * CIoU^beta


@TASK_UTILS.register_module()
class ConsistentTaskAlignedAssigner(BaseAssigner):
    """Assigns each object the `topk` anchors in its box with the highest score^alpha * CIoU^beta.

    Args:
        topk: Maximum number of positive anchors per object; 1 gives one-to-one assignment.
        alpha: Exponent of the class score. By default the head's value, if it passes one as
            TOODHead does, or else 0.5.
        beta: Exponent of the CIoU. By default the head's value, or else 6.
        min_size: Boxes are expanded to this width and height, in pixels, when their candidate
            anchors are collected, so that an object between anchor points still has positives.
    """

    def __init__(
        self,
        topk: int = 10,
        alpha: float | None = None,
        beta: float | None = None,
        min_size: float = 0,
    ) -> None:
        if topk < 1:
            raise ConfigError(f"The assigner's topk must be at least 1, got {topk}.")
        self.topk, self.alpha, self.beta, self.min_size = topk, alpha, beta, min_size

    @torch.no_grad()
    def match(
        self,
        candidates: Candidates,
        scores: Tensor,
        boxes: Tensor,
        alpha: float | None = None,
        beta: float | None = None,
    ) -> Positives:
        """Selects the positives among the candidates, without synchronising with the device.

        Args:
            candidates: The n (object, anchor) pairs.
            scores: (n,) each anchor's predicted probability of its object's class.
            boxes: (n, 4) each anchor's predicted xyxy box, in pixels.
            alpha: The head's score exponent, if it has one.
            beta: The head's CIoU exponent, if it has one.

        Returns:
            The positives and their target scores. Each anchor has at most one object.
        """
        objects = candidates.objects
        if not len(objects):
            return Positives(objects, scores, objects.bool(), scores)
        gt_boxes = candidates.boxes.index_select(0, objects)
        # Non-finite predictions must reach the loss as NaN without breaking the indexing here.
        ious = compute_complete_iou(gt_boxes, boxes).nan_to_num_(0).clamp_(min=0)
        alpha = _resolve_exponent("alpha", self.alpha, alpha, _DEFAULT_ALPHA)
        beta = _resolve_exponent("beta", self.beta, beta, _DEFAULT_BETA)
        metrics = scores.pow(alpha).nan_to_num_(0).mul_(ious.pow(beta))

        pairs, used = _select_topk_per_object(candidates, metrics, self.topk)
        pairs, used = _resolve_conflicts(candidates, ious, pairs, used)
        gt_indices, metrics = objects[pairs], metrics[pairs] * used
        count = len(candidates.boxes)
        max_ious = _compute_group_max(ious[pairs] * used, gt_indices, count)[gt_indices]
        max_metrics = _compute_group_max(metrics, gt_indices, count)[gt_indices]
        return Positives(pairs, metrics * max_ious / (max_metrics + 1e-9), used, metrics)

    @torch.no_grad()
    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        alpha: float | None = None,
        beta: float | None = None,
    ) -> AssignResult:
        """Assigns one image's anchors, with MMDetection's assigner interface.

        Args:
            pred_instances: `priors`, xyxy `bboxes` and (anchors, classes) `scores`. The scores are
                probabilities if `alpha` is passed, as TOODHead does, and otherwise logits.
            gt_instances: The ground truth's xyxy `bboxes` and `labels`.
            gt_instances_ignore: Not used.
            alpha: The head's score exponent, if it has one.
            beta: The head's CIoU exponent, if it has one.

        Returns:
            The assignment. Both `max_overlaps` and `assign_metrics` hold the target score:
            RTMDetHead reads the former, and TOODHead's normalisation then has no effect.
        """
        boxes, labels = get_box_tensor(gt_instances.bboxes).float(), gt_instances.labels
        points = _get_anchor_points(get_box_tensor(pred_instances.priors).float())
        candidates = find_point_candidates(points, boxes, labels, self.min_size)
        scores = pred_instances.scores[candidates.locations, labels[candidates.objects]].float()
        predicted_boxes = get_box_tensor(pred_instances.bboxes)[candidates.locations].float()
        scores = scores.sigmoid() if alpha is None else scores
        positives = self.match(candidates, scores, predicted_boxes, alpha, beta)

        pairs = positives.pairs[positives.used]
        locations, objects = candidates.locations[pairs], candidates.objects[pairs]
        gt_inds = labels.new_zeros(len(points)).index_put_((locations,), objects + 1)
        assigned = labels.new_full((len(points),), -1).index_put_((locations,), labels[objects])
        targets = points.new_zeros(len(points))
        targets[locations] = positives.targets[positives.used]
        result = AssignResult(len(boxes), gt_inds, targets, assigned)
        result.assign_metrics = targets
        return result


def _resolve_exponent(
    name: str, configured: float | None, from_head: float | None, default: float
) -> float:
    if configured is not None and from_head is not None and configured != from_head:
        raise ConfigError(
            f"The assigner has {name}={configured}, but the head passes {name}={from_head} "
            "from train_cfg. Set it in one place."
        )
    return next(value for value in (configured, from_head, default) if value is not None)


def _get_anchor_points(priors: Tensor) -> Tensor:
    """Returns (n, 2) points from priors that are (x, y), (x, y, stride, stride) or xyxy boxes."""
    if priors.shape[1] == 2 or torch.equal(priors[:, 2], priors[:, 3]):
        return priors[:, :2]
    return (priors[:, :2] + priors[:, 2:]) / 2


def _compute_group_max(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")


def _compute_group_argmax(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Returns the first index of each group's maximum, or the last index for an empty group."""
    # Non-negative floats sort like their bit patterns, so value and index fit in one int64 key.
    reversed_indices = torch.arange(len(values) - 1, -1, -1, device=values.device)
    keys = (values.view(torch.int32).long() << 32) | reversed_indices
    return len(values) - 1 - (_compute_group_max(keys, groups, count) & 0xFFFFFFFF)


def _select_topk_per_object(
    candidates: Candidates, metrics: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    objects, counts = candidates.objects, candidates.per_object
    if k == 1:
        pairs, exists = _compute_group_argmax(metrics, objects, len(counts)), counts > 0
    else:
        order = ((objects + 1 << 32) - metrics.view(torch.int32)).argsort(stable=True)
        rank = torch.arange(k, device=metrics.device)
        slots = (counts.cumsum(0) - counts)[:, None] + rank
        pairs = order[slots.clamp_(max=len(order) - 1).flatten()]
        exists = (rank < counts[:, None]).flatten()
    return pairs, exists & (metrics[pairs] > 0)


def _resolve_conflicts(
    candidates: Candidates, ious: Tensor, pairs: Tensor, used: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives an anchor that several objects select to its candidate object with the highest CIoU."""
    count, selected = candidates.num_locations, candidates.locations[pairs]
    selection_counts = pairs.new_zeros(count).index_add_(0, selected, used.long())[selected]
    best_pairs = _compute_group_argmax(ious, candidates.locations, count)[selected]
    slots = torch.arange(1, len(pairs) + 1, device=pairs.device)
    is_retained = _compute_group_max(slots * used, selected, count)[selected] == slots
    return torch.where(selection_counts > 1, best_pairs, pairs), is_retained
