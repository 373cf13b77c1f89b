"""Distributed training on CPUs, which MMEngine's launchers do not support."""

import os
import subprocess

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.dist import init_dist
from mmengine.model import convert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from torch import nn

from yolov10_runtime.errors import ConfigError

from .sync_batch_norm import enable_cpu_sync_batch_norm

# Each launcher's variables for rank, world size and local rank.
_ENVIRONMENT_VARIABLES = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


def start_process_group(launcher: str, dist_cfg: dict, device: torch.device) -> None:
    """Initializes the default process group, unless there is one: with gloo on a CPU.

    Args:
        launcher: "pytorch", "slurm" or "mpi". "none" does nothing.
        dist_cfg: The config's `env_cfg.dist_cfg`.
        device: The device of this process.

    Raises:
        ConfigError: The launcher's environment variables are not set.
    """
    if launcher == "none" or dist.is_initialized():
        return
    rank, world_size, local_rank = _ENVIRONMENT_VARIABLES[launcher]
    if rank not in os.environ:
        raise ConfigError(
            f"--launcher {launcher} needs {rank} to be set: start the command with torchrun, "
            "srun or mpirun, or omit --launcher."
        )
    if device.type != "cpu":
        init_dist(launcher, **dist_cfg)
        return
    if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    os.environ.setdefault("MASTER_PORT", str(dist_cfg.get("port", 29500)))
    os.environ.setdefault("LOCAL_RANK", os.environ.get(local_rank, "0"))
    dist.init_process_group(
        "gloo", rank=int(os.environ[rank]), world_size=int(os.environ[world_size])
    )


def wrap_cpu_model(model: nn.Module, wrapper_cfg: dict | None, cfg: Config) -> nn.Module:
    """Returns `model` in its distributed wrapper, as Runner.wrap_model does on a GPU.

    Args:
        model: A model on the CPU.
        wrapper_cfg: The config's `model_wrapper_cfg`.
        cfg: Provides `sync_bn` and `find_unused_parameters`.
    """
    if (sync_bn := cfg.get("sync_bn")) is not None:
        if sync_bn != "torch":
            raise ConfigError(f"On a CPU, sync_bn must be 'torch', got {sync_bn!r}.")
        model = convert_sync_batchnorm(model, sync_bn)
    wrapper_cfg = wrapper_cfg or dict(
        broadcast_buffers=False, find_unused_parameters=cfg.get("find_unused_parameters", False)
    )
    with enable_cpu_sync_batch_norm(model):
        return MODEL_WRAPPERS.build(
            {"type": "MMDistributedDataParallel", **wrapper_cfg, "module": model}
        )
