"""The steps that apply what the user set, in order of increasing precedence."""

import os
from contextlib import suppress
from functools import reduce
from operator import getitem

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.options import SHORTHAND
from yolov10_runtime.ranges import validate_ranges

from ..datasets.index import find_splits
from ..utils.config_tree import (
    DATASET_TYPE,
    HEAD_TYPES,
    flatten_config,
    get_dataset_configs,
    is_type,
)
from .cfg_options import validate_cfg_options
from .context import ResolveContext
from .files import import_custom_modules
from .shorthand import apply_shorthand


def apply_config_shorthand(context: ResolveContext) -> None:
    """Replaces the config's shorthand keys with standard keys, unless a flag overrides them."""
    cfg = context.cfg
    if not context.options.resume:
        _warn_unused_variables(context)
    keys = (*context.shorthand, *context.cfg_options, *cfg)
    context.is_flip_configured |= any(key.endswith(("flip", ".prob")) for key in keys)
    context.initial_weights = os.fspath(context.options.weights or cfg.get("weights") or "")
    configured = {key: cfg.pop(key) for key in SHORTHAND if key in cfg}
    if context.task == "test" and ("amp",) not in context.edits:
        configured.pop("amp", None)  # in a config file, it refers to training
    configured = {key: value for key, value in configured.items() if key not in context.shorthand}
    validate_ranges(configured, automatic=["batch_size"])
    apply_shorthand(context, configured)


def restore_edits(context: ResolveContext) -> None:
    """Rewrites the values that a script set, which the config's shorthand may have replaced."""
    for (*path, key), value in context.edits.items():
        if value is not None and (path or key not in (*SHORTHAND, "work_dir", "launcher")):
            with suppress(KeyError, IndexError):
                reduce(getitem, path, context.cfg)[key] = value


def apply_flags(context: ResolveContext) -> None:
    """Writes `context.options` to the standard keys."""
    cfg, options = context.cfg, context.options
    apply_shorthand(context, context.shorthand)
    if options.seed is not None:
        cfg.merge_from_dict({"randomness.seed": options.seed})
    if options.device is not None:
        cfg.device = str(options.device)
    if options.verbose:
        cfg.verbose = True
    if options.patience is not None:
        if not is_type(cfg.get("default_hooks", {}).get("checkpoint"), "YOLOv10CheckpointHook"):
            raise ConfigError("patience needs YOLOv10CheckpointHook as default_hooks.checkpoint.")
        cfg.default_hooks.checkpoint.patience = options.patience
    if options.cuda_graphs is not None and is_type(cfg.get("train_cfg"), "YOLOv10TrainLoop"):
        cfg.train_cfg.cuda_graphs = bool(options.cuda_graphs)
    elif options.cuda_graphs:
        raise ConfigError("cuda_graphs needs YOLOv10TrainLoop as train_cfg.type.")
    if context.task == "test":
        _set_test_split(context)
    if options.nms:
        if not is_type(cfg.model.get("bbox_head"), *HEAD_TYPES):
            raise ConfigError("--nms selects a branch of DualAssignHead, which this model lacks.")
        cfg.merge_from_dict({"model.test_cfg.branch": "one2many"})
    if options.show_dir:
        hook = dict(type="YOLOv10ReportHook", show_dir=str(options.show_dir))
        cfg.merge_from_dict({"default_hooks.report": hook})


def apply_cfg_options(context: ResolveContext) -> None:
    """Merges `context.cfg_options`, and imports the modules that they add."""
    validate_cfg_options(context.cfg, context.cfg_options)
    context.cfg.merge_from_dict(context.cfg_options)
    import_custom_modules(context.cfg)


def _set_test_split(context: ResolveContext) -> None:
    """Selects the `split` flag's split, or "test" if `data` is that split's COCO file."""
    for dataset in get_dataset_configs(context.cfg, "test"):
        if split := context.options.split:
            if not is_type(dataset, DATASET_TYPE) or dataset.get("ann_file"):
                raise ConfigError("--split needs --data, because the config's test set is fixed.")
            dataset.split = split
        elif (
            context.options.data
            and dataset.data_root.lower().endswith(".json")
            and str(find_splits(dataset.data_root).get("test")) == dataset.data_root
        ):
            dataset.split = "test"


def _warn_unused_variables(context: ResolveContext) -> None:
    """Warns about top-level variables that resemble shorthand but have no effect."""
    cfg = context.cfg
    if not is_type(cfg.get("train_cfg"), "YOLOv10TrainLoop"):
        return
    configured = flatten_config([cfg.train_cfg, *get_dataset_configs(cfg, "train")])
    for name, shorthand in (("data_root", "data"), ("max_epochs", "epochs")):
        used = [str(value) for path, value in configured.items() if path[-1] in (name, "ann_file")]
        if name in cfg and not any(value.startswith(str(cfg[name])) for value in used):
            context.changes.warn(f"The top-level {name} has no effect. Did you mean {shorthand}?")
