"""Stride-2 depthwise convolutions in bf16, for training on a CPU.

oneDNN has no kernel for their input gradient, and its fallback takes thirty times as long as the
forward pass. That gradient equals a stride-1 convolution of the zero-dilated output gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _StridedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, None, 2, 1, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        dilated = torch.zeros_like(x, memory_format=torch.channels_last)
        dilated[:, :, ::2, ::2] = gradient
        geometry = ([2, 2], [1, 1], [1, 1], False, [0, 0], len(weight), [False, True, False])
        gradients = torch.ops.aten.convolution_backward(gradient, x, weight, None, *geometry)
        return F.conv2d(dilated, weight.flip(2, 3), None, 1, 1, 1, len(weight)), gradients[1]


def is_applicable(x: Tensor, conv: nn.Conv2d) -> bool:
    """Returns whether `conv` is a stride-2 depthwise 3x3 that trains on `x` in bf16 on a CPU."""
    return (
        x.is_cpu
        and x.dtype == torch.bfloat16
        and x.requires_grad
        and type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (2, 2), conv.out_channels)
        and conv.bias is None
        and torch.is_autocast_enabled("cpu")
    )


def convolve(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Returns `conv(x)` for (batch, channels, height, width) input, with a faster backward pass."""
    return _StridedDepthwise.apply(x, conv.weight.to(x.dtype))
