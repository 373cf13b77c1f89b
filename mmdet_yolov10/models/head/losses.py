"""YOLOv10's class and box losses. Its distribution loss is mmdet's DistributionFocalLoss."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn

from .boxes import compute_complete_iou

_CHUNK_ELEMENTS = 2**18  # fits in a CPU's cache


class _SparseBCE(torch.autograd.Function):
    """BCE(x, t) = softplus(x) - t * x, so only the positives need a target."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, index, targets)
        flat = logits.reshape(-1).float()
        # Softplus is computed as in PyTorch's BCE. Its rounding drops many tiny terms, a
        # thousandth of the sum, and the reference losses include that rounding.
        chunks = flat.split(_CHUNK_ELEMENTS) if flat.is_cpu else [flat]
        negatives = torch.stack([F.logsigmoid(chunk).sub_(chunk).sum() for chunk in chunks])
        return -negatives.sum() - (flat[index] * targets).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        logits, index, targets = ctx.saved_tensors
        gradient = logits.reshape(-1).float().sigmoid().index_add_(0, index, -targets).mul_(scale)
        return gradient.to(logits.dtype).view(logits.shape), None, None


@MODELS.register_module()
class YOLOv10ClassLoss(nn.Module):
    """Binary cross-entropy with sparse targets, for DualAssignHead.

    Args:
        loss_weight: Multiplier of the loss.
    """

    def __init__(self, loss_weight: float = 0.5) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, logits: Tensor, index: Tensor, targets: Tensor, avg_factor: Tensor) -> Tensor:
        """Returns the summed loss, times `loss_weight` and divided by `avg_factor`.

        Args:
            logits: (anchors, classes) class logits.
            index: (n,) indices of the positives in the flattened `logits`.
            targets: (n,) target scores of the positives. All other targets are 0.
            avg_factor: The scalar divisor.
        """
        return self.loss_weight * _SparseBCE.apply(logits, index, targets) / avg_factor


@MODELS.register_module()
class YOLOv10CIoULoss(nn.Module):
    """The box loss 1 - CIoU, with the interface of MMDetection's IoU losses.

    Args:
        loss_weight: Multiplier of the loss.
        reduction: 'mean', 'sum' or 'none'.
    """

    def __init__(self, loss_weight: float = 7.5, reduction: str = "mean") -> None:
        super().__init__()
        self.loss_weight, self.reduction = loss_weight, reduction

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """Returns the weighted, reduced loss of paired boxes.

        Args:
            pred: (n, 4) predicted xyxy boxes.
            target: (n, 4) ground-truth xyxy boxes.
            weight: (n,) or (n, 4) weights.
            avg_factor: The divisor of the 'mean' reduction; n by default.
            reduction_override: Replaces `reduction` for this call.
        """
        if weight is not None and weight.dim() > 1:
            weight = weight.mean(-1)
        loss = 1 - compute_complete_iou(pred.float(), target.float())
        reduction = reduction_override or self.reduction
        return self.loss_weight * weight_reduce_loss(loss, weight, reduction, avg_factor)
