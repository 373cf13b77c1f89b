"""Stores gradients in one tensor at fixed addresses, as CUDA graphs require."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 16  # elements; PyTorch's multi-tensor kernels vectorise only aligned tensors


class GradientBuffer:
    """Makes each parameter's `grad` a view of `values`, and keeps its accumulated value.

    Args:
        parameters: The trainable parameters, of one dtype and on one device.

    Attributes:
        values: All gradients, flattened and padded for alignment, shape (N,).
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        self.values = parameters[0].new_zeros(sum(sizes))
        self._views: list[Tensor] = []
        for parameter, part in zip(parameters, self.values.split(sizes)):
            view = part.as_strided(parameter.shape, parameter.stride())
            parameter.grad = view if parameter.grad is None else view.copy_(parameter.grad)
            self._views.append(view)

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Accumulate `gradients`, one for each of `parameters` and of the same shape."""
        torch._foreach_add_(self._views, list(gradients))
