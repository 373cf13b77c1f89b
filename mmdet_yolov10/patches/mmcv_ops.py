"""Lets mmdet run without mmcv's compiled extension. torchvision provides the common ops."""

import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torchvision.ops as vision
from torch import Tensor

from yolov10_runtime.errors import ConfigError


class _Extension:
    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        offset_boxes = boxes.float() + boxes.new_tensor([0, 0, offset, offset])
        return vision.nms(offset_boxes, scores.float(), iou_threshold)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_unavailable(*args: Any, **kwargs: Any) -> NoReturn:
            raise ConfigError(
                f"This model calls mmcv's compiled op '{name}', which mmcv-lite lacks. "
                "Install a compiled mmcv."
            )

        return raise_unavailable


def deform_conv2d(
    features: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *groups: int,
) -> Tensor:
    """Replaces mmcv's op for TOODHead. torchvision infers `groups` from the tensors' shapes."""
    return vision.deform_conv2d(features, offset, weight, None, stride, padding, dilation)


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """Replaces mmcv's op for RoIAlign, and for the mask targets of Mask R-CNN."""
    if pool_mode != "avg":
        raise ConfigError(f"RoIAlign needs a compiled mmcv for pool_mode={pool_mode!r}.")
    return vision.roi_align(features, rois, output_size, spatial_scale, sampling_ratio, aligned)


def sigmoid_focal_loss(
    logits: Tensor, labels: Tensor, gamma: float, alpha: float, weight: None, reduction: str
) -> Tensor:
    """Replaces mmcv's op for (N, C) `logits` and (N,) `labels`, where label C is background."""
    targets = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    return vision.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma, reduction)


def install() -> None:
    """Replaces the compiled extension with torchvision's ops, if `mmcv._ext` is missing."""
    if importlib.util.find_spec("mmcv._ext") is None:
        from mmcv.utils import ext_loader

        # A fake module in sys.modules would make mmcv_full_available() return True.
        ext_loader.load_ext = lambda name, funcs: _Extension()
        ops = importlib.import_module("mmcv.ops")
        vars(ops).update(deform_conv2d=deform_conv2d, sigmoid_focal_loss=sigmoid_focal_loss)
        for module in (ops, importlib.import_module("mmcv.ops.roi_align")):
            vars(module).update(roi_align=roi_align)
