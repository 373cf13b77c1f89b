"""The dual-assignment head with instance masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from yolov10_runtime.errors import ConfigError

from ..layers import ACT_CFG, NORM_CFG
from .assigner import Positives
from .candidates import Candidates, CandidateTable
from .dual_assign import CandidateTables, DualAssignHead
from .mask_branch import MaskBranch
from .mask_loss import build_mask_targets, compute_mask_logits, group_by_object, sample_prototypes


class MaskBranchOutput(NamedTuple):
    """A BranchOutput with the inputs of its masks, whose coefficients need selected anchors."""

    cls_logits: list[Tensor]
    box_logits: list[Tensor]
    features: list[Tensor]  # (batch, channels, height, width) for each tower
    prototypes: Tensor  # (batch, num_prototypes, height, width)


@MODELS.register_module()
class DualAssignMaskHead(DualAssignHead):
    """A DualAssignHead that also predicts an instance mask for each detection, without NMS.

    A mask's logits are a weighted sum of the image's prototypes, plus a coarse grid that is
    stretched over its box. An anchor's coefficients are those weights and that grid. The positives
    of both branches train them, with the branch's target scores as weights.

    Args:
        num_classes: Number of object classes.
        in_channels: Number of channels of each input level, or one number for all levels.
        num_prototypes: Number of prototypes. They have half the first level's stride.
        prototype_channels: Width of the layers that compute them; `in_channels[0]` by default.
        grid_size: Side of the grid, which lets a mask learn its class's shape in few steps.
        mask_size: The loss compares masks at this many points on each axis of the object's box.
        loss_mask: Config of a sigmoid loss that takes one weight per mask, such as DiceLoss;
            YOLOv10MaskLoss by default.
        **kwargs: DualAssignHead's other arguments.
    """

    mask_branch: MaskBranch

    def __init__(
        self,
        num_classes: int,
        in_channels: int | Sequence[int],
        *,
        num_prototypes: int = 16,
        prototype_channels: int | None = None,
        grid_size: int = 8,
        mask_size: int = 24,
        loss_mask: dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, in_channels, **kwargs)
        channels = self.in_channels[0] if prototype_channels is None else prototype_channels
        sizes = dict(
            prototype_channels=channels, num_prototypes=num_prototypes, grid_size=grid_size
        )
        for name, value in dict(sizes, mask_size=mask_size).items():
            if value < 1:
                raise ConfigError(f"DualAssignMaskHead: {name} must be at least 1, got {value}.")
        layers = (kwargs.get("norm_cfg", NORM_CFG), kwargs.get("act_cfg", ACT_CFG))
        self.mask_branch = MaskBranch(
            self.in_channels, self.group_count, channels, num_prototypes, grid_size, *layers
        )
        self.mask_size = mask_size
        self.criterion.loss_mask = MODELS.build(loss_mask or dict(type="YOLOv10MaskLoss"))
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Sets the training mode. The layers that a frozen group's masks need stay frozen."""
        super().train(mode)
        for group in self.frozen_groups:
            self.mask_branch.groups[group].requires_grad_(False)
            self.mask_branch.prototypes.requires_grad_(False).eval()
        return self

    def forward(self, features: Sequence[Tensor]) -> tuple[MaskBranchOutput, ...]:  # type: ignore[override]
        """Returns the raw outputs of `self.branches`, given one (batch, c, h, w) map per level."""
        outputs = super().forward(features)
        prototypes = self.mask_branch.compute_prototypes(features)
        maps = [features[index % len(features)] for index in self._active_towers]
        return tuple(MaskBranchOutput(*output, maps, prototypes) for output in outputs)

    def build_candidate_tables(
        self,
        targets: Sequence[InstanceData],
        level_shapes: Sequence[Sequence[int]],
        unlisted_labels: Sequence[Sequence[int]] = (),
    ) -> CandidateTables:
        """Returns DualAssignHead's tables, with the mask targets of each image's `masks`."""
        tables = super().build_candidate_tables(targets, level_shapes, unlisted_labels)
        if any(len(instances) and "masks" not in instances for instances in targets):
            return tables  # `assign` needs no masks
        masks = build_mask_targets(targets, next(iter(tables.values())).boxes, self.mask_size)
        return {size: table._replace(masks=masks) for size, table in tables.items()}

    def _compute_matched_losses(
        self, outputs: Sequence, matches: Sequence[tuple], table: CandidateTable
    ) -> dict[str, Tensor]:
        losses = super()._compute_matched_losses(outputs, matches, table)
        features, prototypes = outputs[0].features, outputs[0].prototypes
        if table.masks is None:
            raise ConfigError(
                "DualAssignMaskHead needs gt_masks. Set with_mask=True in the training pipeline's "
                "YOLOv10LoadImage or LoadAnnotations."
            )
        targets = table.masks.flatten(1).float()
        origins = table.rectangles[4, 0]  # each object's image's first location on the first level
        images = origins // features[0][0, 0].numel()
        boxes = table.boxes * (2 / self.strides[0])
        samples = sample_prototypes(prototypes, boxes, images, self.mask_size)
        for name, match in zip(self.branches, matches):
            inputs = [samples, *features]
            if name == "one2one" and self.detach_one2one:
                inputs = [tensor.detach() for tensor in inputs]
            loss = self._compute_mask_loss(inputs[0], inputs[1:], targets, *match)
            losses[f"loss_{name}_mask"] = loss
        return losses

    def _compute_mask_loss(
        self,
        samples: Tensor,
        features: Sequence[Tensor],
        targets: Tensor,
        candidates: Candidates,
        positives: Positives,
    ) -> Tensor:
        if not len(positives.pairs):
            # Still part of the graph, so that every parameter gets a gradient under DDP.
            return samples.sum() + self._gather_coefficients(features, positives.pairs).sum()
        objects = candidates.objects[positives.pairs]
        slots, is_positive = group_by_object(objects, positives.used, len(targets))
        weights = positives.targets[slots] * is_positive * targets.amax(1, keepdim=True)
        locations = candidates.locations[positives.pairs[slots.flatten()]]
        coefficients = self._gather_coefficients(features, locations)
        logits = compute_mask_logits(samples, coefficients.unflatten(0, slots.shape))
        return self.criterion.loss_mask(  # type: ignore[operator]
            logits.flatten(0, 1),
            targets[:, None].expand_as(logits).flatten(0, 1),
            weight=weights.flatten(),
            avg_factor=positives.targets.sum().clamp(min=1),
        )

    def _gather_coefficients(self, features: Sequence[Tensor], locations: Tensor) -> Tensor:
        """Returns the (n, coefficients) at Candidates' `locations`, with static shapes."""
        parts, start = [], 0
        for index, feature in zip(self._active_towers, features):
            vectors = feature.permute(0, 2, 3, 1).reshape(-1, feature.shape[1])
            rows = (locations - start).clamp(0, len(vectors) - 1)
            part = self.mask_branch.compute_coefficients(vectors.index_select(0, rows), index)
            parts.append(part * (rows == locations - start)[:, None])
            start += len(vectors)
        return torch.stack(parts).sum(0)
