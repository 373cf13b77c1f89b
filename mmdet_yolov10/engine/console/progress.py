"""Reports the progress of training and evaluation, as a progress bar and as table rows."""

import math
import time
from typing import Any

import torch
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop

from ...utils.console import is_console_filtered
from .meter import TrainingMeter
from .progress_bar import ProgressBar, is_interactive_terminal
from .table import ProgressTable, format_loss_columns, format_metric_columns

_REFRESH_SECONDS = 0.25
# Without a progress bar, the time after which a row is logged although no validation has run.
_ROW_INTERVAL_SECONDS, _MID_EPOCH_ROW_INTERVAL_SECONDS = 60, 600


class ProgressHook(Hook):
    """Logs one table row for each validation, and draws a progress bar on a terminal.

    Losses and throughput are means over the current epoch or, in an iteration-based loop, over
    the iterations since the previous row. Only rank 0 reports.
    """

    priority = 20  # after the runtime info hook, and before the hooks that log about the next epoch

    def __init__(self) -> None:
        self._bar: ProgressBar | None = None
        self._is_training = False
        self._draw_time = self._row_time = self._evaluation_start_time = -math.inf

    def erase_bar(self) -> None:
        """Erase the progress bar. The runner calls this after an exception too."""
        if self._bar:
            self._bar.close()

    @master_only
    def before_run(self, runner: Any) -> None:
        if is_console_filtered(runner.logger) and is_interactive_terminal():
            self._bar = self._bar or ProgressBar()

    @master_only
    def before_train(self, runner: Any) -> None:
        self._by_iteration = isinstance(runner.train_loop, IterBasedTrainLoop)
        self._unit = "iter" if self._by_iteration else "epoch"
        self._length = runner.max_iters if self._by_iteration else runner.max_epochs
        position_width = len(f"{self._length}.0/{self._length}")
        self._table = ProgressTable(runner.logger, position_width, runner.val_loop is not None)
        self._meter = TrainingMeter(runner)
        self._is_training, self._has_unreported_steps = True, False
        self._row_time = time.monotonic()

    @master_only
    def before_train_epoch(self, runner: Any) -> None:
        self._log_row_if_due(runner)  # only now is it known that no validation followed
        self._meter.reset_window()

    @master_only
    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self._by_iteration:
            self._log_row_if_due(runner)
            if not self._has_unreported_steps:
                self._meter.reset_window()
        elif batch_idx and self._is_row_due(_MID_EPOCH_ROW_INTERVAL_SECONDS):
            tenths = 10 * batch_idx // len(runner.train_dataloader)
            self._log_row(runner, position=f"{runner.epoch}.{tenths}")

    @master_only
    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._meter.record_step(len(data_batch.get("inputs", ())) * runner.world_size)
        self._has_unreported_steps = True
        if not self._is_draw_due():
            return
        if self._by_iteration:
            position, fraction = batch_idx + 1, (batch_idx + 1) / self._length
        else:
            position, fraction = runner.epoch + 1, (batch_idx + 1) / len(runner.train_dataloader)
        losses = format_loss_columns(self._meter.get_mean_losses())
        seconds = self._meter.estimate_seconds(runner.max_iters - runner.iter - 1)
        speed = _format_speed(self._meter.get_throughput(), seconds)
        status = f"loss {losses.pop('loss', '-')}  {speed}"
        terms = "  ".join(f"{name} {value}" for name, value in losses.items())
        self._draw(runner, f"{self._unit} {position}/{self._length}", fraction, status, terms)

    @master_only
    def after_train(self, runner: Any) -> None:
        if self._has_unreported_steps:
            self._log_row(runner)
        self._is_training = False
        self.erase_bar()

    def before_val_epoch(self, runner: Any) -> None:
        self._evaluation_start_time = time.monotonic()
        if not self._is_training:
            self._row_time = self._evaluation_start_time

    before_test_epoch = before_val_epoch

    @master_only
    def after_val_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._report_evaluation(runner, "validating", batch_idx + 1, runner.val_dataloader)

    @master_only
    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._report_evaluation(runner, "testing", batch_idx + 1, runner.test_dataloader)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        if self._is_training:
            self._log_row(runner, metrics)

    def after_test_epoch(self, runner: Any, metrics: Any = None) -> None:
        self.erase_bar()

    def _report_evaluation(self, runner: Any, label: str, batch_count: int, loader: Any) -> None:
        """Show that `batch_count` batches of `loader` have been evaluated."""
        fraction = batch_count / len(loader)
        seconds = max(time.monotonic() - self._evaluation_start_time, 1e-3)
        throughput = fraction * len(loader.dataset) / seconds
        status = _format_speed(throughput, seconds * (1 / fraction - 1))
        if self._is_draw_due() or fraction == 1:  # the metrics may take long to compute
            self._draw(runner, label, fraction, status)
        elif not self._is_training and self._is_row_due(_ROW_INTERVAL_SECONDS):
            self._row_time = time.monotonic()
            runner.logger.info(f"{label} {fraction:4.0%}  {status}")

    def _draw(
        self, runner: Any, label: str, fraction: float, status: str, details: str = ""
    ) -> None:
        """Draw the bar, if there is one, with the reserved GPU memory appended to `status`."""
        if self._bar:
            if (device := next(runner.model.parameters()).device).type == "cuda":
                status += f"  GPU {torch.cuda.memory_reserved(device) / 2**30:.1f} GiB"
            self._bar.draw(label, fraction, status, details)
            self._draw_time = time.monotonic()

    def _is_draw_due(self) -> bool:
        """Return whether there is a bar, and it was last drawn `_REFRESH_SECONDS` ago."""
        return bool(self._bar) and time.monotonic() - self._draw_time >= _REFRESH_SECONDS

    def _is_row_due(self, interval: float) -> bool:
        """Return whether there is no bar, and the previous row is `interval` seconds old."""
        return not self._bar and time.monotonic() - self._row_time >= interval

    def _log_row_if_due(self, runner: Any) -> None:
        """Log a row without metrics, as a heartbeat between distant validations."""
        if self._has_unreported_steps and self._is_row_due(_ROW_INTERVAL_SECONDS):
            self._log_row(runner)

    def _log_row(self, runner: Any, metrics: Any = None, position: str | None = None) -> None:
        """Log a table row. `position` replaces the number of completed epochs."""
        completed = runner.iter if self._by_iteration else runner.epoch
        losses = self._meter.get_mean_losses()
        if not self._meter.step_count:  # a resumed run first validates the epoch that it saved
            losses = (runner.message_hub.get_info("history") or {}).get(completed, {})
        seconds = self._meter.estimate_seconds(runner.max_iters - runner.iter)
        throughput = self._meter.get_throughput()
        self._table.add_row(
            {self._unit: f"{position or completed}/{self._length}", **format_loss_columns(losses)},
            format_metric_columns(metrics or {}),
            {"img/s": _format_throughput(throughput), "time left": _format_duration(seconds)},
        )
        self._row_time, self._has_unreported_steps = time.monotonic(), False


def _format_speed(throughput: float | None, remaining_seconds: float | None) -> str:
    """Return text such as "412 img/s  0:12:30 left"."""
    return f"{_format_throughput(throughput)} img/s  {_format_duration(remaining_seconds)} left"


def _format_throughput(throughput: float | None) -> str:
    """Return `throughput` with one decimal below 100, or "-" for None."""
    return "-" if throughput is None else f"{throughput:.{int(throughput < 100)}f}"


def _format_duration(seconds: float | None) -> str:
    """Return `seconds` as H:MM:SS, or "-" for None."""
    if seconds is None:
        return "-"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
