"""Fits the data loaders to the machine: workers, pinned memory and batch sizes."""

import numpy as np
from mmengine.config import Config

from yolov10_runtime.cores import count_logical_cores

from ..utils.config_tree import STAGES, find_config_dicts, get_imgsz, get_tile
from ..utils.devices import count_local_ranks, resolve_device
from .batch_size import resolve_batch_size
from .context import ResolveContext

_MAX_WORKERS = dict(train=24, val=8, test=12)


def fit_to_machine(context: ResolveContext) -> None:
    """Sets the data loader keys that are missing or "auto"."""
    cfg = context.cfg
    is_cuda = resolve_device(cfg.get("device")).type == "cuda"
    cores = count_logical_cores() // count_local_ranks()
    # On a CPU the model needs the cores far more than the loader does; on a GPU it needs one.
    available = max(cores - 1, min(cores, 2)) if is_cuda else min(cores // 8, 8)
    for stage in (stage for stage in STAGES if cfg.get(f"{stage}_dataloader")):
        loader = cfg[f"{stage}_dataloader"]
        workers = loader.setdefault("num_workers", min(available, _MAX_WORKERS[stage]))
        for key, is_possible in dict(persistent_workers=workers > 0, pin_memory=is_cuda).items():
            if is_possible or key in loader:
                loader[key] = is_possible and loader.get(key, True)
        if stage == "train":
            resolve_batch_size(cfg, workers, context.changes)
            continue
        is_packed = find_config_dicts(loader, ["dataset"], "YOLOv10PackInputs")
        if is_cuda and is_packed and not find_config_dicts(loader, ["dataset"], "TestTimeAug"):
            loader.setdefault("collate_fn", dict(type="yolov10_collate"))
        if loader.get("batch_size", "auto") == "auto":
            loader.batch_size = _get_evaluation_batch_size(cfg, stage, is_cuda)


def _get_evaluation_batch_size(cfg: Config, stage: str, is_cuda: bool) -> int:
    if get_tile(cfg, stage):
        return 1
    if not is_cuda:
        return 8
    # Evaluation needs far less memory than training, so the training batch size always fits.
    size = int(np.clip(32 * (640 / (get_imgsz(cfg, "test") or 640)) ** 2, 1, 32))
    training_size = (cfg.get("train_dataloader") or {}).get("batch_size")
    return min(size, training_size) if isinstance(training_size, int) else size
