"""Selects the device of a job, and copies tensors to it."""

import os
from functools import cache

import torch
from mmengine.device import get_device

from yolov10_runtime.errors import ConfigError


def resolve_device(name: str | int | None) -> torch.device:
    """Parses a device name.

    Args:
        name: "cpu", "cuda", "cuda:1" or a GPU index. None selects MMEngine's default device,
            but the CPU in place of MPS.

    Returns:
        The device. A CUDA device has an index, by default that of the local rank.

    Raises:
        ConfigError: The name is invalid, or the GPU does not exist.
    """
    name = get_device().replace("mps", "cpu") if name in (None, "") else str(name)
    try:
        device = torch.device(f"cuda:{name}" if name.isdigit() else name)
    except RuntimeError:
        raise ConfigError(
            f"device is {name!r}; use 'cpu', 'cuda' or 'cuda:1'. Only train and test take a list."
        ) from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"device is {name!r}, but PyTorch sees {count} GPUs.")
    if device.index is None:  # which would mean device 0 in every other thread
        rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID"))
        return torch.device("cuda", int(rank) % count if rank else torch.cuda.current_device())
    return device


def count_local_ranks() -> int:
    """Returns how many processes of this job share the machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def upload_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns `tensor` on `device`. From pinned memory it is copied while earlier work runs."""
    if device.type != "cuda" or not tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    current, stream = torch.cuda.current_stream(device), _get_upload_stream(device)
    with torch.cuda.stream(stream):
        copy = tensor.to(device, non_blocking=True)
    current.wait_stream(stream)
    copy.record_stream(current)
    return copy


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # from a pool that no capture stream comes from


def validate_not_mps(device: torch.device) -> None:
    """Raises ConfigError if `device` is Apple's MPS."""
    if device.type == "mps":
        raise ConfigError(
            "Training and testing do not support MPS, which lacks an operation that label "
            "assignment needs. Use --device cpu, which is YOLOv10Runner's default on a Mac."
        )
