"""The dual-assignment head: towers, assigner, losses and decoding."""

from .assigner import ConsistentTaskAlignedAssigner
from .dual_assign import DualAssignHead
from .dual_assign_mask import DualAssignMaskHead
from .losses import YOLOv10CIoULoss, YOLOv10ClassLoss
from .mask_loss import YOLOv10MaskLoss

__all__ = [
    "ConsistentTaskAlignedAssigner",
    "DualAssignHead",
    "DualAssignMaskHead",
    "YOLOv10CIoULoss",
    "YOLOv10ClassLoss",
    "YOLOv10MaskLoss",
]
