"""The commands as functions. Each flag is a keyword here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from yolov10_runtime.io.output_directory import get_output_directory, get_source_identity
from yolov10_runtime.options import PathLike, list_option_names

from .config import resolve
from .config.files import ConfigSource
from .config.scoring import build_test_config
from .datasets.index import NoBoxesError
from .deploy.exporter import ExportOptions, export_model
from .engine.launch import open_runner
from .engine.multi_device import parse_device_list, run_on_devices
from .evaluation.comparison import (
    COMPARISON_FILES,
    Comparison,
    ModelResults,
    compare_results,
    join_results,
    write_comparison,
)
from .utils.read_cache import cache_reads


@dataclass(frozen=True)
class Run:
    """The result of `train`.

    Attributes:
        work_dir: The run directory, which is a subdirectory if the requested one held a run.
        best: The checkpoint with the best validation score, or else the last one.
        last: The latest checkpoint, from which the run can resume. None if none was saved.
        metrics: The validation metrics of `best` by name, such as "coco/bbox_mAP", from 0 to 1.
    """

    work_dir: Path
    best: Path | None
    last: Path | None
    metrics: dict[str, float]


def train(config: ConfigSource, *, cfg_options: dict | None = None, **flags: Any) -> Run:
    """Trains a detector.

    Args:
        config: A file, the name of a shipped config, a `Config` or a dict.
        cfg_options: Values by dotted key, as --cfg-options takes them. They override `flags`.
        **flags: The flags of the train command: `data` (a path or a list), `weights`,
            `keep_classes`, `epochs`, `imgsz`, `batch_size`, `amp`, `flip`, `tile`, `seed`,
            `patience`, `cuda_graphs`, `work_dir`, `launcher`, `verbose`, `resume` (True or a
            checkpoint) and `device`. A list of devices starts one process for each.

    Returns:
        The run directory, the best and last checkpoints, and the validation metrics.

    Raises:
        UserError: A setting, the dataset or the weights are invalid, or training failed.
    """
    if devices := parse_device_list(flags.get("device")):
        return run_on_devices(train, devices, config, cfg_options=cfg_options, **flags)
    with cache_reads(), open_runner(resolve(config, "train", cfg_options, **flags)) as runner:
        runner.train()
    hub = runner.message_hub
    last, best = hub.get_info("last_ckpt"), hub.get_info("best_ckpt") or hub.get_info("last_ckpt")
    latest_metrics = {
        name.removeprefix("val/"): values.current()
        for name, values in hub.log_scalars.items()
        if name.startswith("val/") and not name.endswith("time")
    }
    metrics = dict(hub.get_info("best_metrics") or latest_metrics)
    return Run(Path(runner.work_dir), best and Path(best), last and Path(last), metrics)


def evaluate(
    weights: PathLike,
    *,
    config: ConfigSource | None = None,
    cfg_options: dict | None = None,
    **flags: Any,
) -> dict[str, float]:
    """Evaluates a model on a dataset, and writes metrics.json to `work_dir`.

    Args:
        weights: A checkpoint, an official or Ultralytics file, a hub name or an exported model.
        config: By default, the model, test pipeline and dataset that `weights` describes.
        cfg_options: Values by dotted key, as --cfg-options takes them. They override `flags`.
        **flags: The flags of the test command: `data`, `split`, `imgsz`, `batch_size`, `amp`,
            `tta`, `nms`, `backend`, `show_dir`, `out`, `tile`, `seed`, `device`, `work_dir`,
            `launcher` and `verbose`.

    Returns:
        The metrics by name, such as "coco/bbox_mAP", from 0 to 1.

    Raises:
        UserError: A setting, the dataset or the weights are invalid.
    """
    if devices := parse_device_list(flags.get("device")):
        keywords = dict(flags, config=config, cfg_options=cfg_options)
        return run_on_devices(evaluate, devices, weights, **keywords)
    weights = os.fspath(weights)
    with cache_reads():
        config = config or build_test_config(weights)
        with open_runner(resolve(config, "test", cfg_options, weights=weights, **flags)) as runner:
            return runner.test()


def compare(
    a: PathLike,
    b: PathLike,
    *,
    data: PathLike | Sequence[PathLike],
    work_dir: PathLike = "work_dirs/compare",
    **flags: Any,
) -> Comparison:
    """Scores two models' boxes on the same images, and writes the differences to `work_dir`.

    If the models held out different images of data without a validation split, only those that
    both held out are used.

    Args:
        a: The baseline: a checkpoint, an official or Ultralytics file, a hub name or an export.
        b: The candidate.
        data: A dataset, or a list of them.
        work_dir: Receives comparison.json, changed_images.csv and changed_images.jpg.
        **flags: The flags of the compare command, for both models: `split`, `imgsz`, `tile`,
            `batch_size`, `amp`, `backend` and `device`. By default each has its own scale.

    Returns:
        The APs and their differences, overall and by class, and the images that changed.

    Raises:
        UserError: A setting, the dataset or the weights are invalid.
    """
    if unknown := set(flags) - set(list_option_names("compare")):
        raise TypeError(f"There is no such flag for compare: {', '.join(unknown)}.")
    datasets: Any = data if isinstance(data, list | tuple) else [data]
    source = [*map(get_source_identity, (a, b, *datasets)), flags.get("split")]
    outputs = get_output_directory(work_dir)
    outputs.validate_writable(COMPARISON_FILES, source, allow_archiving=True)
    flags["work_dir"] = Path(work_dir, "logs")
    results = join_results(*([_collect_results(w, d, flags) for d in datasets] for w in (a, b)))
    comparison = compare_results(*results)
    outputs.archive_conflicts(COMPARISON_FILES, source)
    outputs.remove(COMPARISON_FILES[-1], source)  # the drawing, which may not be written again
    with outputs.stage_report(source) as directory:
        write_comparison(comparison, *results, directory)
    return comparison


@cache_reads()
def _collect_results(weights: PathLike, data: PathLike, flags: dict) -> ModelResults | None:
    """Evaluates `weights` without a report. Returns None if `data` has none of their classes."""
    config = build_test_config(os.fspath(weights))
    options = {"default_hooks.report": None, "test_evaluator.metric": "bbox"}
    try:
        cfg = resolve(
            config, "test", dict(options, log_level="WARNING"), weights=weights, data=data, **flags
        )
    except NoBoxesError:
        return None
    with open_runner(cfg) as runner:
        (metric,) = runner.test_evaluator.metrics
        metric.keep_images = True
        runner.test()
    return ModelResults(metric.report["classes"], metric.images)


def export(weights: PathLike, *, format: str = "onnx", out: PathLike, **flags: Any) -> Path:
    """Exports a model, and checks the export's outputs against PyTorch's.

    Args:
        weights: A checkpoint, an official or Ultralytics file, or a hub name.
        format: "onnx" or "openvino".
        out: A .onnx file; for OpenVINO, a directory or a .xml file.
        **flags: The flags of the export command: `config`, `imgsz` (a side, or a height and a
            width), `layout`, `batch_size`, `dynamic`, `end_to_end`, `fp16`, `int8`, `data`, `raw`,
            `nms`, `tile` and `max_det`.

    Returns:
        `out` as a Path.

    Raises:
        UserError: A setting or the weights are invalid, `out` is taken, or the check failed.
    """
    options = ExportOptions(format, **{key: v for key, v in flags.items() if v is not None})
    parity_summary = export_model(os.fspath(weights), Path(out), options)
    print_log(f"Wrote {out}; {parity_summary}.")
    return Path(out)
