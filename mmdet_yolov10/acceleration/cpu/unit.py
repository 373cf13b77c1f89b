"""Switches a model's convolution units to the CPU kernels."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ...models.fuse import has_hooks
from ...models.layers import ConvUnit
from . import depthwise, norm_act, packed, winograd
from .allocator import keep_freed_memory, use_huge_pages


class TrainingConvUnit(ConvUnit):
    """A ConvUnit that trains with the CPU kernels wherever they apply."""

    def forward(self, x: Tensor) -> Tensor:
        for kernel in (winograd, depthwise) if self._can_bypass(self.conv) else ():
            if kernel.is_applicable(x, self.conv):
                return self.apply_norm_act(kernel.convolve(x, self.conv))
        return super().forward(x)

    def apply_norm_act(self, x: Tensor) -> Tensor:
        if self._can_bypass(self.norm, self.act) and norm_act.is_applicable(x, self.norm, self.act):
            return norm_act.apply_norm_silu(x, self.norm)
        return super().apply_norm_act(x)

    def _can_bypass(self, *layers: nn.Module) -> bool:
        # torch.compile cannot trace these kernels, and does its own fusion.
        return self.training and not is_compiling() and not has_hooks(*layers)


class PackedConvUnit(ConvUnit):
    """A fused ConvUnit as one kernel, for inference."""

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if packed.is_native_bf16_enabled():
            return packed.apply_conv_silu(x.bfloat16(), conv, *self._bf16_parameters)
        if torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        if conv.bias is not None and winograd.is_faster(x, conv, is_training=False):
            output = winograd.apply_kernel(x, self._winograd_kernel)
            return F.silu(output.add_(conv.bias[:, None, None]), inplace=True)
        return packed.apply_conv_silu(x, conv, conv.weight, conv.bias)

    @cached_property
    def _winograd_kernel(self) -> Tensor:
        return winograd.transform_kernel(self.conv.weight).mT.contiguous().mT

    @cached_property
    def _bf16_parameters(self) -> list[Tensor]:
        return [tensor.detach().bfloat16() for tensor in self.conv.parameters()]


def accelerate(model: nn.Module, huge_pages: bool = False) -> None:
    """Switches `model` to the CPU kernels in place, and makes glibc keep freed memory.

    Parameters, names and hooks do not change. Layers that are not on a CPU keep PyTorch's kernels.

    Args:
        model: Any module. Its fused ConvUnits afterwards support inference only.
        huge_pages: Whether to reserve transparent huge pages, if the model is on a CPU.
    """
    keep_freed_memory()
    if huge_pages and next(model.parameters()).is_cpu:
        use_huge_pages()
    for unit in model.modules():
        if type(unit) not in (ConvUnit, TrainingConvUnit):
            continue
        assert isinstance(unit, ConvUnit)
        if not isinstance(unit.norm, nn.Identity):
            unit.__class__ = TrainingConvUnit if unit.conv.weight.is_cpu else ConvUnit
        elif packed.is_applicable(unit.conv, unit.act) and not has_hooks(*unit.children()):
            unit.__class__ = PackedConvUnit
