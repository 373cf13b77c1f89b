"""Selects the dtype of mixed precision from the hardware."""

import torch
from mmengine.utils.dl_utils import mmcv_full_available
from torch import nn

from yolov10_runtime.errors import ConfigError

DTYPES = dict(fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16)


def has_cpu_bf16() -> bool:
    """Returns whether the CPU has native bfloat16 instructions."""
    # oneDNN also claims bf16 on plain AVX-512, where it is emulated and slower than fp32.
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def uses_compiled_ops(model: nn.Module) -> bool:
    """Returns whether `model` may call mmcv's CUDA ops, which lack bf16, as builtin heads do."""
    packages = ("mmcv.ops.", "mmdet.models.dense_heads.", "mmdet.models.roi_heads.")
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    return mmcv_full_available() and any(cls.__module__.startswith(packages) for cls in classes)


def get_autocast_dtype(
    amp: bool | str, device: torch.device, model: nn.Module | None = None
) -> torch.dtype | None:
    """Selects the dtype for autocast.

    Args:
        amp: False, True, "bf16", "fp16", or "auto", which needs native hardware support.
        device: The device that computes.
        model: If it may call mmcv's CUDA ops, True means fp16 and "auto" means off.

    Returns:
        The dtype, or None for float32 without autocast.

    Raises:
        ConfigError: `amp` has another value.
    """
    if amp not in (False, True, "auto", "bf16", "fp16"):
        raise ConfigError(f"amp must be True, False, 'auto', 'bf16' or 'fp16', got {amp!r}.")
    if not amp:
        return None
    if amp in ("bf16", "fp16"):
        return DTYPES[str(amp)]
    if device.type == "cuda" and model is not None and uses_compiled_ops(model):
        return torch.float16 if amp is True else None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if amp is True or (device.type == "cpu" and has_cpu_bf16()) else None
