"""Rejects a --cfg-options key that would have no effect."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import NoReturn

from mmengine.config import Config

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.options import SHORTHAND

from ..utils.config_tree import HEAD_TYPES, STAGES, is_type

# The top-level keys that MMEngine's Runner, MMDetection's tools and this package read.
_TOP_LEVEL_KEYS = (
    *("model", "data_preprocessor", "optim_wrapper", "param_scheduler", "auto_scale_lr"),
    *(f"{stage}_{suffix}" for stage in STAGES for suffix in ("dataloader", "cfg")),
    *("val_evaluator", "test_evaluator", "tta_model", "tta_pipeline", "default_hooks"),
    *("custom_hooks", "custom_imports", "load_from", "resume", "launcher", "env_cfg", "log_level"),
    *("log_processor", "visualizer", "default_scope", "randomness", "experiment_name", "work_dir"),
    *("runner_type", "model_wrapper_cfg", "find_unused_parameters", "sync_bn", "compile"),
    *("activation_checkpointing", "efficient_conv_bn_eval", "strategy", "device", "num_classes"),
    *("verbose", *SHORTHAND),
)
_TEST_CFG_KEYS = ("score_thr", "max_per_img", "multi_label", "branch", "nms_iou")


def validate_cfg_options(cfg: Config, cfg_options: dict) -> None:
    """Raises ConfigError if no component of `cfg` reads one of the dotted keys in `cfg_options`."""
    imports = cfg.get("custom_imports", {}).get("imports", [])
    has_custom_code = imports not in ([], "mmdet_yolov10", ["mmdet_yolov10"])  # may read any key
    is_plugin_head = is_type(cfg.model.get("bbox_head"), *HEAD_TYPES)
    for key in cfg_options:
        root, *path = key.split(".")
        if root not in _TOP_LEVEL_KEYS and not (has_custom_code and root in cfg):
            reason = ": it is a variable whose value was copied when the config was read"
            _raise_unused_key(key, root, _TOP_LEVEL_KEYS, reason if root in cfg else "")
        if is_plugin_head and key.startswith("model.test_cfg.") and path[1] not in _TEST_CFG_KEYS:
            reason = f": DualAssignHead takes {', '.join(_TEST_CFG_KEYS)}"
            _raise_unused_key(key, path[1], _TEST_CFG_KEYS, reason)


def _raise_unused_key(key: str, name: str, valid_names: Sequence[str], reason: str) -> NoReturn:
    hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, valid_names, 1))
    raise ConfigError(f"Nothing reads the option {key}{reason}.{hint}")
