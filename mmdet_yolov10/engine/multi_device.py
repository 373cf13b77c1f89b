"""Runs a job on several devices of one machine, through torchrun's launcher."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from yolov10_runtime.errors import ConfigError, TrainingError

from ..utils.devices import resolve_device

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def parse_device_list(device: object) -> list[torch.device] | None:
    """Returns the devices in `device`, such as "0,1" or [0, 1], or None if it is not a list."""
    names: Any = device.split(",") if isinstance(device, str) and "," in device else device
    if not isinstance(names, list | tuple):
        return None
    devices = [resolve_device(str(name).strip()) for name in names if str(name).strip()]
    gpus = [device for device in devices if device.type == "cuda"]
    if not devices or len(set(gpus)) not in (0, len(devices)):
        raise ConfigError(f"device is {device!r}; list each GPU once, as in 0,1,2,3.")
    return devices


def run_on_devices(job: Callable, devices: list[torch.device], /, *args: Any, **flags: Any) -> Any:
    """Calls `job(*args, **flags)` in one new process for each device.

    Args:
        job: `train` or `evaluate`. Its `device` and `launcher` flags are set here.
        devices: The devices in rank order. With only one, `job` runs in this process.

    Returns:
        The result of rank 0.

    Raises:
        ConfigError: A launcher has already started this process.
        TrainingError: A process failed.
    """
    if len(devices) == 1:
        return job(*args, **dict(flags, device=str(devices[0])))
    if "LOCAL_RANK" in os.environ or flags.get("launcher", "none") != "none":
        raise ConfigError("device lists several devices, but a launcher has started this process.")
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    rendezvous: Any = dict(rdzv_backend="c10d", rdzv_endpoint="localhost:0", local_addr="localhost")
    config = LaunchConfig(1, 1, len(devices), run_id=uuid.uuid4().hex, max_restarts=0, **rendezvous)
    flags = dict(flags, device=devices[0].type, launcher="pytorch")
    try:
        with _set_environment(devices):
            return elastic_launch(config, _run_rank)(job, args, flags)[0]
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        details: Any = failure.message
        message = details["message"] if isinstance(details, dict) else details
        raise TrainingError(f"The process of rank {rank} failed: {message}") from None


def _run_rank(job: Callable, args: tuple, flags: dict) -> Any:
    result = job(*args, **flags)
    dist.destroy_process_group()  # only after success: NCCL would wait here for the other ranks
    return result


@contextmanager
def _set_environment(devices: list[torch.device]) -> Iterator[None]:
    original = dict(os.environ)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    if devices[0].type == "cuda":
        visible = original.get(_VISIBLE_DEVICES)
        ids = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
        os.environ[_VISIBLE_DEVICES] = ",".join(ids[device.index] for device in devices)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)
