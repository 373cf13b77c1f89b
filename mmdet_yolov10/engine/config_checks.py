"""Rejects configs that would train without an error, but not as the user intends."""

from typing import Any

from mmengine.config import Config

from yolov10_runtime.errors import ConfigError, format_truncated_list
from yolov10_runtime.options import SHORTHAND

from .optim import YOLOv10OptimWrapper
from .optim.schedulers import list_recipe_schedulers


def validate_no_shorthand(cfg: Config) -> None:
    """Raise ConfigError if `cfg` has a shorthand key, such as `data`, that was not resolved."""
    if keys := [key for key in SHORTHAND if key in cfg]:
        raise ConfigError(
            f"The config sets {format_truncated_list(keys, 6)}, which the built-in Runner does not "
            "read. Pass it through mmdet_yolov10.resolve(cfg), or use tools/train.py or "
            "YOLOv10Runner."
        )


def validate_class_count(model: Any, dataset: Any) -> None:
    """Raise ConfigError if `model.bbox_head.num_classes` differs from the dataset's class count."""
    classes = dataset.metainfo.get("classes") if isinstance(dataset.metainfo, dict) else None
    class_count = getattr(getattr(model, "bbox_head", None), "num_classes", None)
    if classes and class_count and class_count != len(classes):
        raise ConfigError(
            f"The model has {class_count} classes, and the data has {len(classes)}. Set "
            f"model.bbox_head.num_classes={len(classes)}; mmdet_yolov10.resolve(cfg) does so."
        )


def validate_optimization(runner: Any) -> None:
    """Raise ConfigError if two settings of `runner` scale or schedule the same optimiser value."""
    is_auto_scaled = (runner.auto_scale_lr or {}).get("enable")
    if is_auto_scaled and isinstance(runner.optim_wrapper, YOLOv10OptimWrapper):
        raise ConfigError(
            "auto_scale_lr would scale twice: YOLOv10OptimWrapper sums the loss over images, "
            "so its updates already scale with the batch size. Set auto_scale_lr.enable=False."
        )
    for scheduler in list_recipe_schedulers(runner):
        name = scheduler.param_name
        if sum(other.param_name == name for other in runner.param_schedulers) > 1:
            raise ConfigError(
                f"{type(scheduler).__name__} sets {name} for the whole run. Remove it or the "
                f"other {name} scheduler from param_scheduler."
            )
