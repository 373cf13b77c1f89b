"""Writes each shorthand setting, such as `imgsz`, to all the standard keys that depend on it.

MMEngine evaluates a base config before its child, so a top-level variable alone has no effect.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mmdet
import torch
from mmengine.config import Config

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.letterbox import STRIDE, validate_imgsz

from ..utils.config_tree import (
    HEAD_TYPES,
    SIZED_TRANSFORMS,
    find_config_dicts,
    get_imgsz,
    is_type,
    iter_config_dicts,
)
from ..utils.read_cache import read_once
from .context import ResolveContext
from .data_sources import set_data
from .flipping import set_flip
from .tiling import set_tile

_MMDET_DIRECTORY = Path(mmdet.__file__).parent
_BUILTIN_SIZE_KEYS = ("scale", "img_scale", "crop_size", "size", "scales")
_BUILTIN_EPOCH_KEYS = {"begin", "end", "T_max", "milestones", "switch_epoch"}


def apply_shorthand(context: ResolveContext, values: dict[str, Any]) -> None:
    """Writes `values`, by shorthand name, to `context.cfg`. Only `weights` acts on a None."""
    for name, value in values.items():
        if value is not None or name == "weights":
            SETTERS[name](context, os.fspath(value) if isinstance(value, Path) else value)


def set_imgsz(context: ResolveContext, imgsz: int, test_only: bool = False) -> None:
    """Sets the plugin transforms' `imgsz`, and scales the sizes of inherited builtin transforms.

    Args:
        context: Its config is modified.
        imgsz: The long side of the network input, in pixels.
        test_only: Modify only the test pipelines, as the "test" task always does.
    """
    cfg, test_only = context.cfg, test_only or context.task == "test"
    current = get_imgsz(cfg, "test") or get_imgsz(cfg, "val") or get_imgsz(cfg, "train") or 640
    validate_imgsz(imgsz)

    def scale_size(size: Any) -> Any:
        if isinstance(size, list | tuple):
            return type(size)(map(scale_size, size))
        return max(round(size * imgsz / current / STRIDE), 1) * STRIDE

    keys = ["tta_pipeline", "test_dataloader"]
    keys += [] if test_only else ["val_dataloader", "train_dataloader", "custom_hooks"]
    # The sizes of test-time augmentation keep their ratios.
    tta_ids = set(map(id, iter_config_dicts(find_config_dicts(cfg, keys, "TestTimeAug"))))
    for transform in list(iter_config_dicts([cfg.get(key) for key in keys])):
        if is_type(transform, *SIZED_TRANSFORMS):
            is_relative = id(transform) in tta_ids and "imgsz" in transform
            transform["imgsz"] = scale_size(transform["imgsz"]) if is_relative else imgsz
        elif imgsz != current:
            sizes = {
                key: scale_size(transform[key])
                for key in _BUILTIN_SIZE_KEYS
                if isinstance(transform.get(key), list | tuple)
            }
            _update_inherited(context, transform, sizes, "imgsz", force=test_only)


def _set_keep_classes(context: ResolveContext, keep_classes: bool) -> None:
    model = context.cfg.model
    if not keep_classes or context.task == "test":
        model.pop("keep_classes", None)
    elif is_type(model, "YOLOv10Detector") and is_type(model.get("bbox_head"), *HEAD_TYPES):
        model.keep_classes = True
        # The lower rate for small datasets protects the features, which are frozen here.
        for scheduler in find_config_dicts(context.cfg, ["param_scheduler"], "YOLOv10LR"):
            scheduler.pop("full_rate_boxes", None)
    else:
        raise ConfigError("keep_classes needs a YOLOv10Detector with a DualAssignHead.")


def _set_epochs(context: ResolveContext, epochs: int) -> None:
    """Sets `max_epochs`, which the plugin's schedulers follow, and stretches the builtin ones."""
    cfg = context.cfg
    if context.task == "test" or not (loop := cfg.get("train_cfg")):
        return
    if "max_epochs" not in loop:
        raise ConfigError("epochs needs an epoch-based train_cfg; set train_cfg.max_iters instead.")
    if (ratio := epochs / loop.max_epochs) == 1:
        return
    for node in iter_config_dicts([cfg.get("param_scheduler"), cfg.get("custom_hooks")]):
        if node.get("by_epoch", True) and _BUILTIN_EPOCH_KEYS.intersection(node):
            _update_inherited(context, node, _stretch_schedule(node, ratio, epochs), "epochs")
    if loop.get("dynamic_intervals"):
        intervals = [(max(round(epoch * ratio), 1), n) for epoch, n in loop.dynamic_intervals]
        _update_inherited(context, loop, dict(dynamic_intervals=intervals), "epochs")
    loop.max_epochs = epochs


def _stretch_schedule(node: dict, ratio: float, epochs: int) -> dict:
    """Returns the epoch keys of a scheduler or hook for a run that is `ratio` times as long."""
    begin = int(node.get("begin", 0) * ratio)
    end = max(round(node["end"] * ratio), begin + 1) if "end" in node else epochs
    values: dict = dict(begin=begin, end=end, T_max=end - begin)
    values["switch_epoch"] = round(node.get("switch_epoch", 0) * ratio)
    values["milestones"] = [max(round(epoch * ratio), 1) for epoch in node.get("milestones", ())]
    return {key: value for key, value in values.items() if key in node}


def _set_batch_size(context: ResolveContext, batch_size: int | str) -> None:
    if loader := context.cfg.get(f"{context.task or 'train'}_dataloader"):
        loader.batch_size = batch_size


def _set_amp(context: ResolveContext, amp: bool | str) -> None:
    """Sets mixed precision on the test loop for testing, and else on the optimiser wrapper."""
    wrapper = context.cfg.get("optim_wrapper")
    if context.task == "test":
        context.cfg.test_cfg = dict(type="YOLOv10TestLoop", amp=amp)
    elif is_type(wrapper, "YOLOv10OptimWrapper"):
        wrapper.amp = amp
    elif not amp and is_type(wrapper, "AmpOptimWrapper"):
        wrapper.type = "OptimWrapper"
        for key in ("loss_scale", "dtype", "use_fsdp"):
            wrapper.pop(key, None)
    elif amp and torch.cuda.is_available():
        wrapper.type = "AmpOptimWrapper"
    elif amp:
        raise ConfigError("amp on a CPU needs YOLOv10OptimWrapper; AmpOptimWrapper needs a GPU.")


def _update_inherited(
    context: ResolveContext, node: dict, values: dict, setting: str, force: bool = False
) -> None:
    """Updates `node` if it is inherited from an MMDetection config, and otherwise warns."""
    if not (values := {key: value for key, value in values.items() if node.get(key) != value}):
        return
    cfg = context.cfg
    if force or _get_leaf_values(node) in read_once(cfg.text, lambda: _read_mmdet_bases(cfg)):
        node.update(values)
    else:
        kept = ", ".join(f"{key}={node[key]}" for key in values if key in node)
        context.changes.warn(f"{setting} leaves {node.get('type')}({kept}) as it is configured.")


def _read_mmdet_bases(cfg: Config) -> list[dict]:
    """Returns the leaf values of each dict in the MMDetection configs that `cfg.text` names."""
    lines, filename = cfg.text.splitlines(), os.path.abspath(cfg.filename or "")
    roots = (f"{_MMDET_DIRECTORY}{os.sep}", f"{_MMDET_DIRECTORY.parent / 'configs'}{os.sep}")
    files = [line for line in lines if line.startswith(roots) and line.endswith(".py")]
    bases = [Config.fromfile(f).to_dict() for f in files if f != filename or f.startswith(roots[0])]
    return list(map(_get_leaf_values, iter_config_dicts(bases)))


def _get_leaf_values(node: dict) -> dict:
    return {k: v for k, v in node.items() if k != "_scope_" and not any(iter_config_dicts(v))}


SETTERS: dict[str, Callable[[ResolveContext, Any], None]] = dict(
    data=set_data,
    keep_classes=_set_keep_classes,
    imgsz=set_imgsz,
    epochs=_set_epochs,
    batch_size=_set_batch_size,
    amp=_set_amp,
    weights=lambda context, source: context.cfg.update(load_from=source),
    flip=lambda context, flip: set_flip(context.cfg, flip),
    tile=lambda context, tile: set_tile(context.cfg, tile, context.task == "test"),
)
