"""Recomputes BatchNorm statistics: for new data, and for averaged weights early in a run."""

import copy
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from mmengine.model import revert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...utils.random_state import isolate_random_state
from ...utils.wrappers import get_device_batch_size

_MIN_INITIAL_WEIGHT = 1e-3  # the weight of the initial value in a running statistic


def _get_training_norms(model: nn.Module) -> dict[str, Any]:
    return {
        name: norm
        for name, norm in model.named_modules()
        if isinstance(norm, _BatchNorm) and norm.training and norm.track_running_stats
    }


def count_lag_iterations(model: nn.Module) -> int:
    """Returns the iterations until initial values weigh under 0.1% in the running statistics."""
    momentum = min((norm.momentum or 1 for norm in _get_training_norms(model).values()), default=1)
    return math.ceil(math.log(_MIN_INITIAL_WEIGHT) / math.log1p(-momentum)) if momentum < 1 else 0


def sample_batches(loader: Any, image_count: int) -> list[dict]:
    """Returns full batches from `loader`'s dataset, with at least `image_count` images in total.

    The list is empty if `image_count` is not positive. The result does not depend on the random
    state, and neither that state nor the loader's is changed.
    """
    if image_count <= 0:
        return []
    dataset = copy.deepcopy(loader.dataset)  # transforms such as the mosaic keep recent samples
    batch_size = get_device_batch_size(loader)
    shape = (math.ceil(image_count / batch_size), batch_size)
    with isolate_random_state():
        indices = np.resize(np.random.permutation(len(dataset)), shape).tolist()
        return [loader.collate_fn([dataset[index] for index in row]) for row in indices]


@torch.no_grad()
def measure_statistics(
    model: Any, weights: Mapping[str, Tensor], batches: Sequence[dict], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """Measures BatchNorm statistics on a copy of `model`, without changing the random state.

    Args:
        model: The detector.
        weights: State dict entries that replace the model's, such as an EMA.
        batches: Collated batches, before the data preprocessor.
        dtype: The autocast dtype, or None for float32.

    Returns:
        `running_mean` and `running_var` of each training BatchNorm by state dict name; empty if any
        value is not finite.
    """
    model = revert_sync_batchnorm(copy.deepcopy(model)).train()
    state = model.state_dict()
    for name, tensor in weights.items():
        state[name].copy_(tensor)
    norms, image_count, device = _get_training_norms(model), 0, model.data_preprocessor.device
    with torch.random.fork_rng([device] * (device.type == "cuda")):
        for batch in batches:
            image_count += len(batch["inputs"])
            for norm in norms.values():
                norm.momentum = len(batch["inputs"]) / image_count
            data = model.data_preprocessor(batch, False)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                model(**data, mode="tensor")
    measured = {
        f"{name}.{key}": state[f"{name}.{key}"]
        for name in norms
        for key in ("running_mean", "running_var")
    }
    return measured if all(tensor.isfinite().all() for tensor in measured.values()) else {}


@torch.no_grad()
def renormalize_batch_norm(
    model: Any,
    batches: Iterable[dict],
    dtype: torch.dtype | None,
    excluded: Container[nn.Module] = (),
) -> None:
    """Sets trainable BatchNorm layers to the statistics of `batches`, preserving eval outputs.

    The affine parameters compensate for the change, so the model computes in training mode what it
    did in eval mode. Otherwise, the first batch of new data would shift every layer's output.

    Args:
        model: The detector, which is changed in place and left in training mode.
        batches: Collated batches, before the data preprocessor.
        dtype: The autocast dtype, or None for float32.
        excluded: Layers that are left unchanged.
    """
    norms, measured = _get_training_norms(model.train()).values(), defaultdict(list)

    def record_statistics(norm: Any, inputs: tuple) -> None:
        reduced_dims = [0, *range(2, inputs[0].dim())]
        measured[norm].append(torch.stack(torch.var_mean(inputs[0].float(), reduced_dims)))

    with ExitStack() as stack:
        stack.callback(model.train)
        for norm in norms:
            if norm.affine and norm.weight.requires_grad and norm not in excluded:
                stack.enter_context(norm.register_forward_pre_hook(record_statistics))
        device = model.eval().data_preprocessor.device
        for batch in batches:
            data = model.data_preprocessor(batch, True)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                model(**data, mode="tensor")
    for norm, statistics in measured.items():
        variance, mean = moments = torch.stack(statistics).mean(0)
        if moments.isfinite().all():
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            norm.bias += gain * (mean - norm.running_mean)
            norm.weight.copy_(gain * (variance + norm.eps).sqrt())
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)
