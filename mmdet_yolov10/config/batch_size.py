"""`batch_size='auto'`: the largest training batch that fits."""

import numpy as np
import psutil
from mmdet.registry import DATASETS
from mmengine.config import Config

from yolov10_runtime.errors import ConfigError

from ..acceleration.cuda.memory import PROBE_SIZES, estimate_max_batch_size
from ..models.build import build_model
from ..utils.config_tree import is_type
from ..utils.devices import count_local_ranks, resolve_device
from ..utils.logs import mute_logs
from ..utils.precision import get_autocast_dtype
from .change_log import ChangeLog

_CPU_BATCH_SIZE = 16
_MIN_BATCHES_PER_EPOCH = 8  # with fewer optimizer steps, a small dataset is underfitted
_LOADER_MEMORY_FRACTION = 0.25


def resolve_batch_size(cfg: Config, worker_count: int, changes: ChangeLog) -> None:
    """Replaces a training `batch_size` of "auto" with a number.

    Args:
        cfg: The config to modify.
        worker_count: The number of data loader workers, whose queued batches use host memory.
        changes: Receives the result and the limit that determined it.

    Raises:
        ConfigError: Not even one image fits in GPU memory.
    """
    loader, device = cfg.get("train_dataloader"), resolve_device(cfg.get("device"))
    if not loader or loader.get("batch_size") != "auto":
        return
    with mute_logs():
        dataset = DATASETS.build(loader.dataset)
    limits = {"the dataset's size": len(dataset) // (_MIN_BATCHES_PER_EPOCH * count_local_ranks())}
    if device.type == "cuda":
        np.random.seed(0)  # the same on every rank; the runner seeds the run afterwards
        samples = [dataset[index] for index in np.random.randint(len(dataset), size=PROBE_SIZES[1])]
        model, wrapper = build_model(cfg.model), cfg.optim_wrapper
        is_plugin = is_type(wrapper, "YOLOv10OptimWrapper")
        amp = wrapper.get("amp", "auto") if is_plugin else is_type(wrapper, "AmpOptimWrapper")
        dtype = get_autocast_dtype(amp, device, model)
        if not (gpu_limit := estimate_max_batch_size(model, samples, dtype, device)):
            raise ConfigError(f"batch_size=1 does not fit on {device}. Reduce imgsz or the model.")
        # Each worker holds two batches, which are then copied to pinned memory.
        queued_bytes = 4 * max(worker_count, 1) * max(s["inputs"].nbytes for s in samples)
        host_bytes = _LOADER_MEMORY_FRACTION * psutil.virtual_memory().total / count_local_ranks()
        limits |= {"GPU memory": gpu_limit, "the loader's memory": int(host_bytes / queued_bytes)}
    else:
        limits["CPU throughput"] = _CPU_BATCH_SIZE
    reason, size = min(limits.items(), key=lambda item: item[1])
    loader.batch_size = size - size % 8 if size > 16 else max(size, 1)
    changes.info(f"batch_size=auto is {loader.batch_size}, limited by {reason}.")
