"""Upgrades the configs that version 0.1 dumped into its run directories."""

from mmengine.config import Config

from yolov10_runtime.errors import ConfigError

from ..utils.config_tree import get_plugin_datasets, is_type

_WARMUP_KEYS = {key: key for key in ("warmup_epochs", "min_warmup_iters", "max_warmup_share")}
# The arguments of YOLOv10ScheduleHook, with their names in each of its successors.
_SCHEDULE_KEYS = dict(
    YOLOv10AccumulationHook=dict(nominal_batch_size="nominal_batch_size"),
    YOLOv10LR=dict(_WARMUP_KEYS, final_lr_share="final_share"),
    YOLOv10Momentum=dict(_WARMUP_KEYS, warmup_momentum="start"),
)


def migrate_config(cfg: Config) -> None:
    """Upgrades `cfg` in place if version 0.1 dumped it.

    Raises:
        ConfigError: Another config has a key that only version 0.1 read.
    """
    hooks, wrapper = cfg.get("default_hooks") or {}, cfg.get("optim_wrapper") or {}
    paramwise = dict(wrapper.get("paramwise_cfg") or {})
    if cfg.pop("flags") is None:  # only the dumps of 0.1 have this key
        schedule = hooks.get("schedule")
        if "lr_mults" in paramwise or (schedule and is_type(schedule, "", "YOLOv10ScheduleHook")):
            raise ConfigError(
                "default_hooks.schedule and paramwise_cfg.lr_mults are no longer read. Use "
                "param_scheduler, default_hooks.accumulation and paramwise_cfg.custom_keys."
            )
        return
    cfg.resume, weights = bool(cfg.get("resume") and cfg.get("load_from")), cfg.pop("weights")
    cfg.load_from = cfg.get("load_from") or weights
    for dataset in get_plugin_datasets(cfg, "val", "test"):
        dataset.get("metainfo", {}).pop("classes", None)  # the runner wrote them, not the user
    lr_mults = paramwise.pop("lr_mults", None)
    if is_type(schedule := hooks.pop("schedule", None), "YOLOv10ScheduleHook"):
        accumulation, *schedulers = (
            dict(type=name, **{new: schedule[old] for old, new in keys.items() if old in schedule})
            for name, keys in _SCHEDULE_KEYS.items()
        )
        hooks.update(runtime_info=dict(type="YOLOv10RuntimeInfoHook"), accumulation=accumulation)
        schedulers = [dict(scheduler, convert_to_iter_based=True) for scheduler in schedulers]
        cfg.param_scheduler = cfg.get("param_scheduler") or schedulers
        if paramwise:
            wrapper["constructor"] = "DefaultOptimWrapperConstructor"
        elif wrapper.get("constructor") == "YOLOv10OptimizerConstructor":
            paramwise["flat_decay_mult"] = 0
    if lr_mults is not None:
        paramwise["custom_keys"] = {key: dict(lr_mult=value) for key, value in lr_mults.items()}
    if paramwise:
        wrapper["paramwise_cfg"] = paramwise
