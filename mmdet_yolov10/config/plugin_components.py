"""Adds the plugin's hooks to a config, and adapts the builtin components next to the plugin's."""

from mmengine.config import Config

from yolov10_runtime.errors import ConfigError

from ..utils.config_tree import (
    STAGES,
    find_config_dicts,
    get_dataset_configs,
    is_type,
    iter_config_dicts,
)
from .context import ResolveContext

_BUILTIN_HOOKS = (
    "runtime_info",
    "timer",
    "sampler_seed",
    "logger",
    "param_scheduler",
    "checkpoint",
)
# The default `meta_keys` of PackDetInputs, without those of flipping.
PACKED_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")


def add_plugin_components(context: ResolveContext) -> None:
    """Adds the hooks, the import and the sample metadata that the plugin's components need."""
    cfg = context.cfg
    cfg.default_hooks = cfg.get("default_hooks") or {}
    hooks = cfg.default_hooks
    for name in ("setup", "weights", "report"):
        hooks[name] = hooks.get(name, dict(type=f"YOLOv10{name.title()}Hook"))
    for name in [name for name in hooks if hooks[name] is None and name not in _BUILTIN_HOOKS]:
        del hooks[name]  # MMEngine accepts None only for the hooks that it adds itself
    imports = cfg.get("custom_imports", {}).get("imports", [])
    if "mmdet_yolov10" not in (imports := [imports] if isinstance(imports, str) else imports):
        cfg.merge_from_dict({"custom_imports.imports": ["mmdet_yolov10", *imports]})
    _pack_ground_truth(cfg)
    for dataset in (*get_dataset_configs(cfg, "val"), *get_dataset_configs(cfg, "test")):
        _keep_scale_metadata(list(iter_config_dicts(dataset.get("pipeline"))))
    _replace_amp_wrapper(cfg.get("optim_wrapper") or {})


def _pack_ground_truth(cfg: Config) -> None:
    """Packs `instances` where a metric has no `ann_file` and so reads them from each sample."""
    for stage in STAGES:
        metrics = iter_config_dicts(cfg.get(f"{stage}_evaluator"))
        if any("type" in metric and not metric.get("ann_file") for metric in metrics):
            for pack in find_config_dicts(cfg, [f"{stage}_dataloader"], "PackDetInputs"):
                keys = pack.get("meta_keys", (*PACKED_KEYS, "flip", "flip_direction"))
                if "instances" not in keys:
                    pack["meta_keys"] = (*keys, "instances")


def _keep_scale_metadata(transforms: list[dict]) -> None:
    """Keeps the metadata that maps predictions and ground truth to the original image."""
    scaling: dict = {}
    for transform in transforms:
        if is_type(transform, "YOLOv10LoadImage", "YOLOv10Letterbox"):
            scaling = transform
        elif scaling and is_type(transform, "Resize", "FixScaleResize", "FixShapeResize"):
            raise ConfigError(
                f"In a validation or test pipeline, {transform['type']} cannot follow "
                f"{scaling['type']}: it overwrites that transform's scale. Remove one of them, "
                "and load the image with LoadImageFromFile."
            )
        elif scaling and is_type(transform, "PackDetInputs"):
            transform["type"] = "YOLOv10PackInputs"


def _replace_amp_wrapper(wrapper: dict) -> None:
    """Converts the result of MMDetection's --amp, which would average the recipe's summed loss."""
    is_plugin = wrapper.get("constructor") == "YOLOv10OptimizerConstructor"
    if is_plugin and is_type(wrapper, "AmpOptimWrapper"):
        if wrapper.pop("loss_scale", "dynamic") != "dynamic":
            raise ConfigError("YOLOv10OptimWrapper scales the loss dynamically; remove loss_scale.")
        amp = dict(bfloat16="bf16", float16="fp16").get(wrapper.pop("dtype", ""), True)
        wrapper.update(type="YOLOv10OptimWrapper", amp=amp)
