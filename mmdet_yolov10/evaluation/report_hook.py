"""The hook that writes metrics, plots and error analysis to the work directory."""

import json
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.runner import BaseLoop, IterBasedTrainLoop

from yolov10_runtime.io.output_directory import get_output_directory, get_source_identity
from yolov10_runtime.nms_notice import format_nms_notice

from ..utils.config_tree import is_type
from ..utils.console import log_detail
from ..utils.wrappers import unwrap_datasets, unwrap_detector
from ..weights import Checkpoint
from .category_ids import propagate_category_ids
from .class_table import MAX_CONSOLE_CLASSES, format_class_table
from .error_analysis.diagnosis import DIAGNOSIS_FILES, write_diagnosis
from .matching import build_match_table
from .metric import YOLOv10Metric
from .plots.reports import HISTORY_FILES, REPORT_FILES, plot_history, plot_report
from .show_directory import draw_comparison, plan_drawings
from .trend import describe_trend

_BEST_REPORT, _TEST_PLOTS = "best_report.json", "test_plots"
RUN_SOURCE = "train"  # the manifest's source for a run's checkpoints, pointer and plots
RUN_FILES = (_BEST_REPORT, *HISTORY_FILES, *REPORT_FILES)
_TEST_FILES = (
    "metrics.json",
    *(f"{_TEST_PLOTS}/{name}" for name in REPORT_FILES + DIAGNOSIS_FILES),
)


@HOOKS.register_module()
class YOLOv10ReportHook(Hook):
    """Plots the best epoch after training; after a test, logs and writes the results.

    A test logs a table by class, and writes `metrics.json` and `test_plots/`. All but
    `metrics.json` and the training curves need a `YOLOv10Metric`.

    Args:
        plots: Whether to write the plots, their CSV files and the error analysis.
        show_dir: A directory for a drawing of each test image, with its labels on the left and its
            predictions on the right.
        score_thr: The score above which predictions are drawn in `show_dir`.
    """

    priority = "LOWEST"  # after the checkpoint hook has selected the best epoch

    def __init__(self, plots: bool = True, show_dir: str | None = None, score_thr: float = 0.25):
        self.plots, self.show_dir, self.score_thr = plots, show_dir, score_thr
        self._selected_with_nms = False

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self._selected_with_nms = Checkpoint("", checkpoint).selected_with_nms

    def before_run(self, runner: Any) -> None:
        for loop in (runner._val_loop, runner._test_loop):
            if isinstance(loop, BaseLoop):
                propagate_category_ids(loop.dataloader.dataset, loop.evaluator.metrics)

    def before_train(self, runner: Any) -> None:
        if is_main_process() and not runner.iter:
            get_output_directory(runner.work_dir).archive_conflicts(RUN_FILES, None)
        if runner.val_loop:  # a resumed run has just evaluated its best weights again
            _save_best_report(runner)

    def before_val_epoch(self, runner: Any) -> None:
        _archive_metric_files(runner.val_evaluator, get_source_identity(runner.work_dir))

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        _record_metric_files(runner.val_evaluator, get_source_identity(runner.work_dir))
        best = runner.message_hub.get_info("best")
        is_training = runner.message_hub.get_info("max_iters") is not None
        if is_training and (best is None or best.get("iter") == runner.iter):
            _save_best_report(runner)

    @master_only
    def after_train(self, runner: Any) -> None:
        report_path = Path(runner.work_dir, _BEST_REPORT)
        history = runner.message_hub.get_info("history") or {}
        unit = "iteration" if isinstance(runner.train_loop, IterBasedTrainLoop) else "epoch"
        # A run must not fail at its end, so conflicting files are archived, the user's too.
        with get_output_directory(runner.work_dir).stage_report(
            RUN_SOURCE, include_user_files=True
        ) as directory:
            if self.plots and history:
                plot_history(history, unit, directory)
            if self.plots and report_path.is_file():
                plot_report(json.loads(report_path.read_bytes()), directory)
        if trend := describe_trend(history, unit):
            runner.logger.info(trend)

    def before_test_epoch(self, runner: Any) -> None:
        source = _get_test_source(runner)
        get_output_directory(runner.work_dir).validate_writable(
            _TEST_FILES, source, allow_archiving=True
        )
        if self.show_dir:
            self._drawing_names = plan_drawings(runner.test_dataloader.dataset, self.show_dir)
        _archive_metric_files(runner.test_evaluator, source)
        for metric in _list_reporting_metrics(runner.test_evaluator)[:1]:
            metric.keep_images = self.plots

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self.show_dir:
            return
        classes = runner.test_evaluator.dataset_meta["classes"]
        for sample in outputs:
            name, source = (
                self._drawing_names[sample.img_path],
                get_source_identity(sample.img_path),
            )
            with get_output_directory(self.show_dir).write_atomically(name, source) as path:
                draw_comparison(sample.to_dict(), classes, self.score_thr, path)

    @master_only
    def after_test_epoch(self, runner: Any, metrics: Any = None) -> None:
        source = _get_test_source(runner)
        _record_metric_files(runner.test_evaluator, source)
        with get_output_directory(runner.work_dir).stage_report(source) as directory:
            _write_json(directory / "metrics.json", metrics, indent=2)
            for metric in _list_reporting_metrics(runner.test_evaluator):
                runner.logger.info(table := format_class_table(metric.report, MAX_CONSOLE_CLASSES))
                if (full_table := format_class_table(metric.report)) != table:
                    log_detail(full_table)
                if metric.images:
                    # A subdirectory, since the work directory may hold a training run's plots.
                    plots = directory / _TEST_PLOTS
                    plot_report(metric.report, plots)
                    matches, metric.images = build_match_table(metric.images), []
                    runner.logger.info(write_diagnosis(matches, metric.report, plots))
                    runner.logger.info(
                        f"Plots and suspect labels: {Path(runner.work_dir, plots.name)}"
                    )
        self._warn_if_selected_with_nms(runner)

    def _warn_if_selected_with_nms(self, runner: Any) -> None:
        """Warns if weights that were validated with NMS are tested without it."""
        detector, weights = unwrap_detector(runner.model), runner._load_from
        if is_type(runner.cfg.get("model"), "YOLOv10BackendDetector"):
            info, weights = detector.backend.info, runner.cfg.model.weights
            selected_with_nms, branch = info.selected_with_nms, info.branch
        else:
            selected_with_nms = self._selected_with_nms
            branch = getattr(getattr(detector, "bbox_head", None), "test_branch", None)
        if selected_with_nms and branch == "one2one":
            runner.logger.warning(format_nms_notice(str(weights)))


def _write_json(path: Path, content: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(content, indent=indent, default=float))


def _list_reporting_metrics(evaluator: Any) -> list[YOLOv10Metric]:
    """Returns the metrics that compute a `report`. The first one's is plotted."""
    return [m for m in evaluator.metrics if isinstance(m, YOLOv10Metric) and not m.format_only]


@master_only
def _save_best_report(runner: Any) -> None:
    """Saves the latest validation's report, so that a resumed run can plot it too."""
    if (metrics := _list_reporting_metrics(runner.val_evaluator)) and metrics[0].report:
        with get_output_directory(runner.work_dir).stage_report(
            RUN_SOURCE, include_user_files=True
        ) as directory:
            _write_json(directory / _BEST_REPORT, metrics[0].report)


def _get_test_source(runner: Any) -> list:
    """Returns the manifest's source for a test's outputs: its weights and its data."""
    weights = runner._load_from or runner.cfg.get("model", {}).get("weights") or runner.work_dir
    datasets = unwrap_datasets(runner.test_dataloader.dataset)
    paths = [getattr(d, key, None) or "" for d in datasets for key in ("data_root", "ann_file")]
    splits = (getattr(dataset, "split", None) for dataset in datasets)
    return [*map(get_source_identity, [weights, *paths]), *splits]


def _list_metric_files(evaluator: Any) -> list[Path]:
    """Returns the files that the evaluator's metrics write themselves."""
    results = (
        Path(f"{metric.outfile_prefix}.{iou_type}.json")
        for metric in evaluator.metrics
        if getattr(metric, "outfile_prefix", None)
        for iou_type in getattr(metric, "iou_types", ("bbox", "segm"))
    )
    dumps = (getattr(metric, "out_file_path", None) for metric in evaluator.metrics)
    return [*results, *(Path(p) for p in dumps if p)]


@master_only
def _archive_metric_files(evaluator: Any, source: object) -> None:
    """Moves files from another source out of the way of those that the metrics will write."""
    for file in _list_metric_files(evaluator):
        get_output_directory(file.parent).archive_conflicts([file.name], source)
        get_output_directory(file.parent).break_hard_link(file.name, source)


@master_only
def _record_metric_files(evaluator: Any, source: object) -> None:
    """Adds the files that the metrics wrote to the output manifest."""
    for file in filter(Path.is_file, _list_metric_files(evaluator)):
        get_output_directory(file.parent).record(file.name, source)
