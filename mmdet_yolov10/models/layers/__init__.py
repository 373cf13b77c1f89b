"""The building blocks of the backbone, the neck and the head."""

from .cib import CIB, LargeKernel
from .conv import ACT_CFG, NORM_CFG, ConvUnit
from .csp import Bottleneck, C2f
from .custom import build_plugins, get_registered_class
from .downsample import SCDown, build_downsample
from .psa import PSA
from .sppf import SPPF

__all__ = [
    "ACT_CFG",
    "CIB",
    "NORM_CFG",
    "PSA",
    "SPPF",
    "Bottleneck",
    "C2f",
    "ConvUnit",
    "LargeKernel",
    "SCDown",
    "build_downsample",
    "build_plugins",
    "get_registered_class",
]
