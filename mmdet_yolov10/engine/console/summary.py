"""The lines that open a run, and the metrics that end a test."""

from collections import defaultdict
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop

from yolov10_runtime.errors import format_truncated_list

from ...datasets import YOLOv10Dataset
from ...evaluation import YOLOv10Metric, YOLOv10ReportHook
from ...utils.config_tree import get_imgsz, is_type
from ...utils.console import format_metric, format_table
from ...utils.precision import DTYPES, get_autocast_dtype
from ...utils.wrappers import get_device_batch_size, get_metainfo, unwrap_datasets, unwrap_detector
from ..optim.schedulers import list_recipe_schedulers

_PRECISION_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class SummaryHook(Hook):
    """Logs a run's model, device, precision and data, and the metrics of an evaluation."""

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._is_training = False

    def before_train(self, runner: Any) -> None:
        self._is_training = True
        loaders = dict(train=runner.train_dataloader)
        if runner.val_loop:
            loaders["val"] = runner.val_dataloader
        wrapper = runner.optim_wrapper
        dtype = getattr(wrapper, "dtype", None)
        if hasattr(wrapper, "loss_scaler"):  # MMEngine's AmpOptimWrapper
            dtype = wrapper.cast_dtype or torch.float16
        # An OptimWrapperDict has no single optimiser.
        rates = [_describe_rates(runner)] if hasattr(wrapper, "optimizer") else []
        _log_summary(runner, loaders, dtype, _describe_schedule(runner), *rates)

    def after_train(self, runner: Any) -> None:
        self._is_training = False

    def before_val(self, runner: Any) -> None:
        if not self._is_training:
            _log_evaluation_summary(runner, "val", runner.val_loop)

    def before_test(self, runner: Any) -> None:
        _log_evaluation_summary(runner, "test", runner.test_loop)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        if not self._is_training:
            _log_metrics(runner, metrics or {})

    def after_test_epoch(self, runner: Any, metrics: Any = None) -> None:
        # YOLOv10ReportHook shows the results of YOLOv10Metric in its table by class.
        has_report = any(isinstance(hook, YOLOv10ReportHook) for hook in runner.hooks)
        reported_prefixes = tuple(
            f"{metric.prefix}/"
            for metric in runner.test_evaluator.metrics
            if has_report and isinstance(metric, YOLOv10Metric) and not metric.format_only
        )
        items = (metrics or {}).items()
        _log_metrics(runner, {k: v for k, v in items if not k.startswith(reported_prefixes)})


def _log_evaluation_summary(runner: Any, stage: str, loop: Any) -> None:
    """Log the summary of a validation or test `loop`."""
    model = unwrap_detector(runner.model)
    amp = "fp16" if getattr(loop, "fp16", False) else getattr(loop, "amp", False)
    dtype = get_autocast_dtype(amp, next(model.parameters()).device, model)
    _log_summary(runner, {stage: loop.dataloader}, dtype)


def _log_summary(
    runner: Any, loaders: dict[str, Any], dtype: torch.dtype | None, *extra_lines: str
) -> None:
    """Log the opening lines. `loaders` is keyed by stage, and its first entry is the main one."""
    stage, loader = next(iter(loaders.items()))
    lines = []
    # For an export, the runtime has already logged its backend and precision.
    if not is_type(runner.cfg.get("model"), "YOLOv10BackendDetector"):
        lines += [_describe_model(runner, stage), _describe_device(runner, loader, dtype)]
    splits = [_describe_dataset(name, item.dataset) for name, item in loaders.items()]
    if classes := get_metainfo(loader.dataset).get("classes"):
        splits.insert(0, _format_count(len(classes), "class", "classes"))
    lines += [f"Data: {'; '.join(splits)}", *extra_lines, f"Log: {runner.logger.log_file}"]
    for line in lines:
        runner.logger.info(line)


def _describe_model(runner: Any, stage: str) -> str:
    """Return the line with the detector's type, source file, parameter count and input size."""
    model = unwrap_detector(runner.model)
    # An evaluation's config may be a template whose model the checkpoint has replaced.
    source = (stage != "train" and runner._load_from) or runner.cfg.filename
    name = f" ({Path(source).name.removesuffix('.py')})" if source else ""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    line = f"Model: {type(model).__name__}{name}, {parameter_count / 1e6:.2f}M parameters"
    imgsz = get_imgsz(runner.cfg, stage)
    return f"{line}, imgsz {imgsz}" if imgsz else line


def _describe_device(runner: Any, loader: Any, dtype: torch.dtype | None) -> str:
    """Return the line with the device, the precision, and the settings of `loader`."""
    device = next(runner.model.parameters()).device
    if device.type == "cuda":
        parts = [f"{device} ({torch.cuda.get_device_name(device)})"]
    else:
        parts = [f"{device} ({_format_count(torch.get_num_threads(), 'thread')})"]
    parts += [_PRECISION_NAMES.get(dtype or torch.float32, str(dtype))]
    parts += [f"batch size {get_device_batch_size(loader)}"]
    parts += [_format_count(loader.num_workers, "loader worker")]
    suffix = f", in each of {runner.world_size} processes" if runner.world_size > 1 else ""
    return f"Device: {', '.join(parts)}{suffix}"


def _describe_dataset(stage: str, dataset: Any) -> str:
    """Return the image count of `dataset`, and the box count if it is known without a scan."""
    parts = unwrap_datasets(dataset)
    if not all(isinstance(part, YOLOv10Dataset) for part in parts):
        return f"{stage} {_format_count(len(dataset), 'image')}"
    image_count = sum(len(part.labels) for part in parts)
    box_count = sum(int((~part.labels.is_crowd).sum()) for part in parts)
    name = "+".join(dict.fromkeys(part.split for part in parts))
    text = f"{name} {_format_count(image_count, 'image')}, "
    text += _format_count(box_count, "box", "boxes")
    # Tiling, `indices`, filters and dataset wrappers change the number of samples.
    if len(dataset) != image_count:
        text += f", {_format_count(len(dataset), 'sample')}"
    return text


def _describe_schedule(runner: Any) -> str:
    """Return the line with the length of training, and the position at which it resumes."""
    if isinstance(runner.train_loop, IterBasedTrainLoop):
        length, position = _format_count(runner.max_iters, "iteration"), f"iteration {runner.iter}"
    else:
        epoch_length = _format_count(len(runner.train_dataloader), "iteration")
        length = f"{_format_count(runner.max_epochs, 'epoch')} of {epoch_length}"
        position = f"epoch {runner.epoch}"
    return f"Schedule: {length}" + (f", resumed after {position}" if runner.iter else "")


def _describe_rates(runner: Any) -> str:
    """Return the line with each parameter group's learning rate, before scheduling."""
    optimizer = runner.optim_wrapper.optimizer
    groups = optimizer.param_groups
    rates = [group.get("initial_lr", group["lr"]) for group in groups]
    for scheduler in list_recipe_schedulers(runner):
        rates = scheduler.base_values if scheduler.param_name == "lr" else rates
    names = {p: name for name, p in unwrap_detector(runner.model).named_parameters()}
    names_by_rate: dict[float, list[str]] = defaultdict(list)
    for group, rate in zip(groups, rates):
        names_by_rate[rate] += [names[p] for p in group["params"] if p in names]
    base_rate = optimizer.defaults.get("lr", rates[0])
    others = [(rate, names) for rate, names in names_by_rate.items() if names and rate != base_rate]
    keys = (runner.cfg.get("optim_wrapper", {}).get("paramwise_cfg") or {}).get("custom_keys", ())
    parts = [f"{base_rate:.3g}", *(f"{_name_parameters(n, keys)} {rate:.3g}" for rate, n in others)]
    return f"Learning rate: {format_truncated_list(parts, 4)}"


def _name_parameters(names: list[str], custom_keys: Iterable[str]) -> str:
    """Return the keys that select the dotted `names`, or their last common part, or their count."""
    keys = [key for key in custom_keys if any(key in name for name in names)]
    if all(any(key in name for key in keys) for name in names):
        return " and ".join(keys)
    common = set.intersection(*(set(name.split(".")) for name in names))
    shared = [part for part in names[0].split(".") if part in common and not part.isdigit()]
    return shared[-1] if shared else _format_count(len(names), "tensor")


def _format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` with its noun, such as "1 image" or "1,200 images"."""
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def _log_metrics(runner: Any, metrics: dict[str, Any]) -> None:
    """Log the numeric values of `metrics` as a table."""
    rows = [(k, format_metric(k, float(v))) for k, v in metrics.items() if isinstance(v, Real)]
    if rows:
        runner.logger.info(format_table(("metric", "value"), rows))
