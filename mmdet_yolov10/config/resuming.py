"""The steps that find the run to resume, with its stored config and its checkpoint."""

import os
from pathlib import Path
from typing import Any

from mmengine.config import Config

from yolov10_runtime.geometry.letterbox import STRIDE

from ..engine import run_directory
from ..utils.config_tree import DATASET_TYPE, get_dataset_configs, get_imgsz, get_tile, is_type
from ..weights import read_checkpoint
from ..weights.hub import HUB_NAME
from .context import ResolveContext
from .files import load_config


def load_stored_config(context: ResolveContext, work_dir: str) -> None:
    """Finds the checkpoint that the `resume` flag selects, and switches to its run's config.

    If the run's dumped config is missing, the flags are recovered from the checkpoint instead.
    """
    resume: Any = context.options.resume
    filename, changes = context.cfg.filename, context.changes
    directory = run_directory.find_latest_run(Path(work_dir))
    checkpoint: Any = run_directory.find_last_checkpoint(directory)
    if resume not in (True, "auto"):
        directory, checkpoint = Path(resume).parent, resume
    context.edits, context.original_load_from = {}, None
    context.resume_checkpoint = checkpoint and os.fspath(checkpoint)
    dumped = run_directory.find_config_file(directory, filename)
    if dumped.is_file():
        context.cfg = load_config(dumped)
        changes.info(f"Resuming with the run's own config, {dumped}.")
        source = Path(filename or dumped)
        if source.is_file() and source.stat().st_mtime > dumped.stat().st_mtime:
            changes.warn(f"Changes to {source} do not affect this run; use flags or --cfg-options.")
    elif stored := checkpoint and read_checkpoint(checkpoint).config:
        context.set_default_options(flags := _recover_flags(stored))
        changes.warn(
            f"{dumped} is missing, so only these settings are restored from the checkpoint: "
            f"{', '.join(flags)}. Repeat the run's --cfg-options."
        )
    if not checkpoint:
        changes.warn(f"{work_dir} has no checkpoint to resume; starting a new run.")


def _recover_flags(stored: Config) -> dict[str, Any]:
    """Extracts flags from a checkpoint's config, whose components are untrusted and not built."""
    flags = {}
    datasets = get_dataset_configs(stored, "train")
    if datasets and all(is_type(d, DATASET_TYPE) and not d.get("ann_file") for d in datasets):
        imgsz, roots = get_imgsz(stored, "val"), [dataset.data_root for dataset in datasets]
        flags = dict(
            data=roots if len(roots) > 1 else roots[0],
            imgsz=None if imgsz and imgsz % STRIDE else imgsz,  # a builtin Resize's scale
            tile=None if len(roots) > 1 else get_tile(stored, "train") or "off",
        )
    flags |= dict(
        keep_classes=stored.model.get("keep_classes"),
        epochs=stored.train_cfg.get("max_epochs"),
        batch_size=stored.train_dataloader.get("batch_size"),
        amp=stored.optim_wrapper.get("amp"),
        seed=stored.get("randomness", {}).get("seed"),
        patience=(stored.get("default_hooks", {}).get("checkpoint") or {}).get("patience"),
    )
    return {key: value for key, value in flags.items() if value is not None}


def select_checkpoint(context: ResolveContext) -> None:
    """Sets `resume` and `load_from`, so that the initial weights are never resumed from."""
    cfg, load_from = context.cfg, context.cfg.get("load_from")
    is_initial = load_from in (None, context.initial_weights) or HUB_NAME.fullmatch(str(load_from))
    if context.resume_checkpoint:
        cfg.resume, cfg.load_from = True, context.resume_checkpoint
    elif cfg.get("resume") and is_initial:
        last = run_directory.find_last_checkpoint(run_directory.find_latest_run(Path(cfg.work_dir)))
        # MMDetection's --resume clears load_from.
        cfg.load_from = str(last) if last else load_from or context.original_load_from
        cfg.resume = bool(last)
