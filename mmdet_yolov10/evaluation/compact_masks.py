"""Decides whether an evaluation's masks may stay compact instead of becoming dense tensors."""

from typing import Any

from mmengine.hooks import Hook

from .metric import YOLOv10Metric

_INDIFFERENT_PACKAGES = ("mmengine.", "mmdet_yolov10.")  # their hooks need no dense masks


def request_compact_masks(runner: Any, evaluator: Any, data_batch: dict) -> None:
    """Marks a batch's samples with `compact_masks`, unless a consumer expects MMDetection's form.

    That form takes one byte per pixel and detection, or 7 GB for a 24-megapixel image.
    """
    has_plugin_metrics = all(isinstance(metric, YOLOv10Metric) for metric in evaluator.metrics)
    if has_plugin_metrics and not any(map(_reads_outputs, runner.hooks)):
        for sample in data_batch.get("data_samples") or ():
            if hasattr(sample, "set_field"):  # test-time augmentation has lists
                sample.set_field(True, "compact_masks", field_type="metainfo")


def _reads_outputs(hook: Hook) -> bool:
    methods = (hook.after_val_iter, hook.after_test_iter, hook._after_iter)
    is_custom = not all(method.__module__.startswith(_INDIFFERENT_PACKAGES) for method in methods)
    return is_custom and getattr(hook, "draw", True)  # DetVisualizationHook is off by default
