"""SyncBN across CPU processes. PyTorch's layer trains on GPUs only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverRanks.apply(gradient)


class CpuSyncBatchNorm(nn.SyncBatchNorm):
    """Normalizes with the statistics of every rank's batch."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        values = x.float()
        variance, mean = torch.var_mean(values, [0, *range(2, x.dim())], correction=0)
        # In float64, since the variance is recovered as a difference of moments.
        moments = [torch.ones_like(mean).double(), mean.double(), variance + mean.double() ** 2]
        count, *sums = _SumOverRanks.apply(torch.stack(moments) * (x.numel() // x.shape[1]))
        mean = sums[0] / count
        variance = (sums[1] / count - mean**2).clamp(min=0)
        if self.track_running_stats:
            self._update_running_stats(mean, variance * count / (count - 1).clamp(min=1))
        shape = (-1, *[1] * (x.dim() - 2))
        scale = (variance + self.eps).rsqrt().float()
        output = (values - mean.float().view(shape)) * scale.view(shape)
        if self.affine:
            output = output * self.weight.view(shape) + self.bias.view(shape)
        return output.to(x.dtype)

    @torch.no_grad()
    def _update_running_stats(self: Any, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.float(), momentum)
        self.running_var.lerp_(variance.float(), momentum)


@contextmanager
def enable_cpu_sync_batch_norm(model: nn.Module) -> Iterator[None]:
    """Makes `model`'s SyncBN layers train on a CPU. Build its DDP wrapper inside this context."""
    norms: list[Any] = [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]
    for norm in norms:
        norm.__class__ = _BatchNorm  # DDP's constructor rejects a SyncBatchNorm on a CPU
    try:
        yield
    finally:
        for norm in norms:
            norm.__class__ = CpuSyncBatchNorm
