"""Computes one branch's positives and its three losses from its raw outputs, in fp32."""

from collections.abc import Iterator, Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from yolov10_runtime.errors import ConfigError

from .assigner import ConsistentTaskAlignedAssigner, Positives
from .boxes import NUM_BINS, convert_distances_to_boxes, decode_dfl_distances
from .candidates import Candidates
from .losses import YOLOv10ClassLoss
from .towers import BranchOutput

_MAX_DISTANCE = NUM_BINS - 1.01


def _iter_levels(output: BranchOutput) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yields each level's first location, and its class and box logits as (locations, channels)."""
    start = 0
    for maps in zip(output.cls_logits, output.box_logits):
        # Views, if the maps are channels-last.
        cls_rows, box_rows = (x.permute(0, 2, 3, 1).reshape(-1, x.shape[1]) for x in maps)
        yield start, cls_rows, box_rows
        start += len(cls_rows)


@torch.no_grad()
def find_positives(
    output: BranchOutput,
    strides: Sequence[int],
    candidates: Candidates,
    assigner: ConsistentTaskAlignedAssigner,
) -> Positives:
    """Decodes a branch's predictions at the candidate anchors, and runs the assigner on them.

    Args:
        output: The branch's raw outputs.
        strides: Each level's stride in pixels.
        candidates: The batch's (object, anchor) pairs, ordered by level.
        assigner: The branch's assigner.

    Returns:
        The positives and their target scores.
    """
    labels = candidates.labels.index_select(0, candidates.objects)
    logits, distances = [], []
    for (start, cls_rows, box_rows), stride, locations, level_labels in zip(
        _iter_levels(output),
        strides,
        candidates.locations.split(list(candidates.per_level)),
        labels.split(list(candidates.per_level)),
    ):
        rows = locations - start
        logits.append(cls_rows.reshape(-1).index_select(0, rows * cls_rows.shape[1] + level_labels))
        if len(rows) < len(box_rows):
            distances.append(decode_dfl_distances(box_rows.index_select(0, rows)) * stride)
        else:  # overlapping objects share anchors, so decoding each anchor once is cheaper
            distances.append((decode_dfl_distances(box_rows) * stride).index_select(0, rows))
    boxes = convert_distances_to_boxes(candidates.anchor_points, torch.cat(distances))
    return assigner.match(candidates, torch.cat(logits).float().sigmoid(), boxes)


class Criterion(nn.Module):
    """The class, box and distribution focal losses of one branch, built from their configs."""

    def __init__(self, loss_cls: dict, loss_bbox: dict, loss_dfl: dict) -> None:
        super().__init__()
        self.loss_cls = MODELS.build(loss_cls)
        self.loss_bbox = MODELS.build(loss_bbox)
        self.loss_dfl = MODELS.build(loss_dfl)
        uses_sigmoid = getattr(self.loss_cls, "use_sigmoid", True)
        if not uses_sigmoid or getattr(self.loss_cls, "activated", False):
            raise ConfigError(
                f"DualAssignHead outputs one logit per class, but {loss_cls['type']} is configured "
                "for softmax or for probabilities. Set use_sigmoid=True and activated=False."
            )

    def forward(
        self,
        output: BranchOutput,
        strides: Sequence[int],
        candidates: Candidates,
        positives: Positives,
    ) -> dict[str, Tensor]:
        """Returns the scalar losses `box`, `cls` and `dfl`, divided by the sum of target scores."""
        pairs, targets = positives.pairs, positives.targets
        objects, locations = candidates.objects[pairs], candidates.locations[pairs]
        labels = candidates.labels[objects]
        target_sum = targets.sum().clamp(min=1)

        class_losses, box_logits, level_strides = [], [], []
        for (start, cls_rows, box_rows), stride in zip(_iter_levels(output), strides):
            rows = (locations - start).clamp(0, len(cls_rows) - 1)
            is_on_level = rows == locations - start
            index = rows * cls_rows.shape[1] + labels
            class_losses.append(
                self._compute_class_loss(cls_rows, index, targets * is_on_level, target_sum)
            )
            box_logits.append(box_rows.index_select(0, rows).float() * is_on_level[:, None])
            level_strides.append(is_on_level * stride)
        logits = torch.stack(box_logits).sum(0)
        anchor_strides = torch.stack(level_strides).sum(0)[:, None]
        anchor_points = candidates.anchor_points[pairs] / anchor_strides
        gt_boxes = candidates.boxes[objects] / anchor_strides
        box, dfl = self._compute_box_losses(logits, anchor_points, gt_boxes, targets, target_sum)
        return dict(box=box, cls=torch.stack(class_losses).sum(), dfl=dfl)

    def _compute_class_loss(
        self, logits: Tensor, index: Tensor, targets: Tensor, target_sum: Tensor
    ) -> Tensor:
        if isinstance(self.loss_cls, YOLOv10ClassLoss):
            return self.loss_cls(logits, index, targets, target_sum)
        dense = targets.new_zeros(logits.numel()).index_add_(0, index, targets)
        return self.loss_cls(logits.float(), dense.view(logits.shape), avg_factor=target_sum)

    def _compute_box_losses(
        self,
        logits: Tensor,
        anchor_points: Tensor,
        gt_boxes: Tensor,
        targets: Tensor,
        target_sum: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if not len(logits):
            # Still part of the graph, so that every parameter gets a gradient under DDP.
            return logits.sum(), logits.sum()
        weights = targets[:, None].expand(-1, 4)
        predicted = convert_distances_to_boxes(anchor_points, decode_dfl_distances(logits))
        box = self.loss_bbox(predicted, gt_boxes, weight=weights, avg_factor=target_sum)
        target_distances = torch.cat(
            [anchor_points - gt_boxes[:, :2], gt_boxes[:, 2:] - anchor_points], 1
        )
        dfl = self.loss_dfl(
            logits.reshape(-1, NUM_BINS),
            target_distances.nan_to_num(0).clamp(0, _MAX_DISTANCE).reshape(-1),
            weight=weights.reshape(-1),
            avg_factor=4 * target_sum,
        )
        return box, dfl
