"""The YOLOv10 detector and its components, registered with MMDetection."""

from .backbone import YOLOv10Backbone
from .detector import YOLOv10Detector
from .head import (
    ConsistentTaskAlignedAssigner,
    DualAssignHead,
    DualAssignMaskHead,
    YOLOv10CIoULoss,
    YOLOv10ClassLoss,
    YOLOv10MaskLoss,
)
from .hsv_augmentation import YOLOv10BatchHSV
from .layers import CIB, PSA, SPPF, C2f, SCDown
from .neck import YOLOv10PAFPN
from .preprocessor import YOLOv10Preprocessor

__all__ = [
    "CIB",
    "PSA",
    "SPPF",
    "C2f",
    "ConsistentTaskAlignedAssigner",
    "DualAssignHead",
    "DualAssignMaskHead",
    "SCDown",
    "YOLOv10Backbone",
    "YOLOv10BatchHSV",
    "YOLOv10CIoULoss",
    "YOLOv10ClassLoss",
    "YOLOv10Detector",
    "YOLOv10MaskLoss",
    "YOLOv10PAFPN",
    "YOLOv10Preprocessor",
]
