"""A convolution and its SiLU as one oneDNN kernel, for inference on a CPU.

It uses the operator that torch.compile generates for this pattern.
"""

import platform

import torch
from torch import Tensor, nn

from ...utils.precision import has_cpu_bf16

_HAS_BF16 = has_cpu_bf16()


def is_applicable(conv: nn.Conv2d, act: nn.Module) -> bool:
    """Returns whether the kernel can replace `act(conv(x))`: float32 weights on an x86 CPU."""
    return (
        type(act) is nn.SiLU
        and conv.weight.is_cpu
        and conv.weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and platform.machine().lower() in ("x86_64", "amd64")
    )


def is_native_bf16_enabled() -> bool:
    """Returns whether CPU autocast is set to bf16, and the CPU has bf16 instructions."""
    return (
        _HAS_BF16
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
    )


def apply_conv_silu(x: Tensor, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `silu(conv(x))`, without gradients.

    Args:
        x: The (batch, channels, height, width) input.
        conv: Provides the padding, stride, dilation and groups.
        weight: The weight of `conv`, in the dtype of `x`.
        bias: Its bias in that dtype, or None.
    """
    # The weights are not prepacked: a layout for one input size slows down all others.
    x = x.contiguous(memory_format=torch.channels_last)
    geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, "swish", [], "")
