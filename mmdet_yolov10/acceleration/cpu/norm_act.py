"""BatchNorm and SiLU as one operation, which saves memory in training on a CPU.

It stores one tensor for the backward pass, where autograd stores two. It processes rows of several
pixels, since PyTorch's channels-last kernels are slow and imprecise on few channels.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROW_LENGTH = 512


def _reshape_to_rows(x: Tensor) -> Tensor:
    _, channels, height, width = x.shape
    pixels = math.gcd(height * width, 2 ** max((_ROW_LENGTH // channels).bit_length() - 1, 0))
    return x.permute(0, 2, 3, 1).reshape(-1, pixels * channels)


def _reshape_to_map(rows: Tensor, shape: torch.Size) -> Tensor:
    return rows.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)


class _NormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        rows, channels = _reshape_to_rows(x), len(weight)
        count = rows.numel() // channels
        means, variances = torch.batch_norm_update_stats(rows, None, None, 0.0)
        variance_of_means, mean = torch.var_mean(means.view(-1, channels), 0, correction=0)
        variance = variances.view(-1, channels).mean(0).add_(variance_of_means)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
        inverse_std = variance.add_(norm.eps).rsqrt_()
        scale = weight * inverse_std
        coefficients = torch.stack([scale, bias - mean * scale, mean, inverse_std])
        coefficients = coefficients.repeat(1, rows.shape[1] // channels)
        ctx.save_for_backward(x, coefficients)
        output = torch.empty_like(x, memory_format=torch.channels_last)
        F.silu(
            torch.addcmul(coefficients[1], rows, coefficients[0], out=_reshape_to_rows(output)),
            inplace=True,
        )
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        x, (scale, shift, mean, inverse_std) = ctx.saved_tensors
        rows, channels = _reshape_to_rows(x), x.shape[1]
        buffer = torch.addcmul(shift, rows, scale)
        result = _reshape_to_map(buffer, x.shape)
        torch.ops.aten.silu_backward.grad_input(gradient, result, grad_input=result)
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            buffer, rows, scale, None, None, mean, inverse_std, True, 0.0, [False, True, True]
        )
        totals = torch.stack(sums).view(2, -1, channels).sum(1)
        slope, offset = (totals * (-channels / rows.numel())).repeat(1, len(scale) // channels)
        slope = slope * inverse_std
        torch.addcmul((offset - slope * mean) * scale, buffer, scale, out=buffer)
        buffer.addcmul_(rows, slope * scale)
        return result, totals[0], totals[1], None


def is_applicable(x: Tensor, norm: nn.Module, act: nn.Module) -> bool:
    """Returns whether `x` is a large float32 CPU tensor in a training BatchNorm2d and SiLU."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and x.requires_grad
        and x.numel() > 2**19
        and type(act) is nn.SiLU
        and isinstance(norm, nn.BatchNorm2d)
        and bool(norm.training and norm.affine and norm.track_running_stats and norm.momentum)
    )


def apply_norm_silu(x: Tensor, norm: nn.Module) -> Tensor:
    """Returns `silu(norm(x))` for (batch, channels, height, width) input, and updates `norm`."""
    return _NormSiLU.apply(x, norm.weight, norm.bias, norm)
