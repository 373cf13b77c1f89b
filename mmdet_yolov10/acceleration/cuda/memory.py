"""Estimates the largest training batch that fits on a GPU."""

import copy
import gc
import os
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dataset import pseudo_collate

PROBE_SIZES = (2, 6)
_USABLE_FRACTION = 0.8  # the rest is for fragmentation, crowded batches and validation
_COPIES_OF_WEIGHTS = 8  # gradients, moments, the EMA, and the copies that checks and scoring make


def estimate_max_batch_size(
    model: Any, samples: Sequence[dict], dtype: torch.dtype | None, device: torch.device
) -> int:
    """Returns how many images fit, from the peak memory of two small steps; 0 if none does.

    Args:
        model: a detector. A copy of it is run.
        samples: packed training samples, at least `max(PROBE_SIZES)`.
        dtype: of autocast, or None for fp32.
    """
    gc.collect()
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    if "LOCAL_RANK" in os.environ:  # every rank must reach the same size, so none counts its own
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        free_bytes = total_bytes = int(0.95 * min(other.total_memory for other in devices))
    limit_bytes = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    budget = _USABLE_FRACTION * min(free_bytes, limit_bytes) - _COPIES_OF_WEIGHTS * weight_bytes
    try:
        model = copy.deepcopy(model).to(device).train()
        small, large = (_measure_peak_bytes(model, samples[:n], dtype, device) for n in PROBE_SIZES)
    except torch.OutOfMemoryError:
        return 0
    finally:
        del model
        torch.cuda.empty_cache()
    image_bytes = max((large - small) / (PROBE_SIZES[1] - PROBE_SIZES[0]), 1)
    return max(int(PROBE_SIZES[1] + (budget - large) / image_bytes), 0)


def _measure_peak_bytes(
    model: Any, samples: Sequence[dict], dtype: torch.dtype | None, device: torch.device
) -> int:
    """The memory that a forward pass holds for the backward pass, plus the latter's own peak."""
    model.zero_grad()
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    # Tuning would try algorithms with workspaces that the run need not have.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        data = model.data_preprocessor(pseudo_collate(copy.deepcopy(list(samples))), True)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = model.parse_losses(model(**data, mode="loss"))[0]
        loss.backward()
    return torch.cuda.max_memory_allocated(device) - before
