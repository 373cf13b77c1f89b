"""Saves the latest checkpoints and the best one, and stops a run that no longer improves."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import IterBasedTrainLoop

from yolov10_runtime.errors import ConfigError, OutputError, WeightsError, format_truncated_list
from yolov10_runtime.io.output_directory import get_output_directory
from yolov10_runtime.ranges import validate_ranges

from ...evaluation.report_hook import RUN_SOURCE
from ...utils.console import format_metric, log_detail
from ...utils.logs import mute_logs
from ...weights import Checkpoint, read_checkpoint
from ...weights.checkpoint import report_write_errors
from ..loops import evaluate_checkpoint
from ..run_directory import (
    BEST_CHECKPOINT_NAME,
    POINTER_FILE_NAME,
    is_run_file,
    list_checkpoints,
    read_pointer,
    save_atomically,
    write_run_file,
)


@HOOKS.register_module()
class YOLOv10CheckpointHook(CheckpointHook):
    """A CheckpointHook that writes atomically, keeps best.pth, and can stop training early.

    An old checkpoint is removed only after its successor is on disk, and only if this run wrote it.

    Args:
        interval: The number of epochs, or of iterations if `by_epoch=False`, between checkpoints.
        max_keep_ckpts: The number of latest checkpoints to keep; -1 keeps all.
        save_best: The metric that selects best.pth, "auto" for the evaluator's first metric, or
            None. In a list, each further metric selects a best_<metric>.pth.
        rule: "greater" or "less", or a list with one for each metric. By default "less" if the
            metric's name contains one of CheckpointHook's `less_keys`, and otherwise "greater".
        patience: Stop after this many epochs without a new best.pth. None or 0 never stops.
        **kwargs: CheckpointHook's other arguments. `out_dir` must be a local directory.

    Raises:
        ConfigError: If an argument or `rule` is unknown, or `out_dir` is a URL.
    """

    def __init__(
        self,
        interval: int = 1,
        max_keep_ckpts: int = 3,
        save_best: str | list[str] | None = "auto",
        rule: str | list[str] | None = None,
        patience: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(interval, max_keep_ckpts=max_keep_ckpts, **kwargs)
        self.keys = [save_best] if isinstance(save_best, str) else list(save_best or ())
        self.rules = list(rule) if isinstance(rule, list | tuple) else [rule] * len(self.keys)
        if self.args or not set(self.rules) <= {None, *self.rule_map} or "://" in str(self.out_dir):
            raise ConfigError(
                "YOLOv10CheckpointHook takes CheckpointHook's arguments, with a local out_dir; "
                f"got {dict(self.args, rule=rule, out_dir=self.out_dir)}."
            )
        validate_ranges(dict(patience=patience))
        self.patience, self._is_training, self.last_ckpt = patience, False, ""
        self._best_records: dict[int, dict[str, Any]] = {}  # by index in `keys`

    def before_train(self, runner: Any) -> None:
        with mute_logs():  # MMEngine warns about its own deprecated calls
            super().before_train(runner)
        log_detail(f"Checkpoints go to {self.out_dir}")
        self._is_training, self._saved_iteration = True, runner.iter
        self._last_validation: tuple[int, float | None] = (-1, None)  # iteration, score threshold
        self._validate_no_earlier_run(runner)
        if runner.iter and is_main_process():
            self._register_pointer(runner)
        runner.message_hub.pop_info("best")
        runner.message_hub.pop_info("best_ckpt")
        for index in reversed(range(len(self.keys))) if runner.iter and runner.val_loop else ():
            if self._get_best_path(index).is_file():
                self._revalidate_best(runner, index)

    def _validate_no_earlier_run(self, runner: Any) -> None:
        """Raise OutputError if a new run would overwrite checkpoints in `out_dir`."""
        # YOLOv10Runner selects a free work_dir, but `out_dir` or another runner bypasses that.
        best_paths = filter(Path.exists, map(self._get_best_path, range(len(self.keys))))
        existing_paths = [*list_checkpoints(Path(self.out_dir), self.filename_tmpl), *best_paths]
        if existing_paths and not runner.iter:
            raise OutputError(
                f"This run would overwrite {format_truncated_list(existing_paths, 3)}. Resume "
                "that run, or choose another work_dir."
            )

    def _register_pointer(self, runner: Any) -> None:
        """Add last_checkpoint to the manifest, as version 0.2 did not, if it is accurate."""
        target = read_pointer(Path(runner.work_dir))
        output_directory = get_output_directory(runner.work_dir)
        is_accurate = target and target.resolve() == Path(runner._load_from or "").resolve()
        if is_accurate and POINTER_FILE_NAME not in output_directory.list_names(RUN_SOURCE):
            output_directory.record(POINTER_FILE_NAME, RUN_SOURCE)

    def _revalidate_best(self, runner: Any, index: int) -> None:
        """Score the best checkpoint again, because the data or the settings may have changed."""
        path = self._get_best_path(index)
        try:
            checkpoint = read_checkpoint(path)
            if not {"best", "epoch", "iter"} <= checkpoint.meta.keys():
                raise WeightsError(f"{path} was not selected by a training run.")
            meta, metrics = checkpoint.meta, evaluate_checkpoint(runner, checkpoint)
        except WeightsError as error:
            runner.logger.warning(f"{error} The next validation moves that file to earlier/.")
            return
        best = self._record_best(runner, index, metrics, meta["epoch"], meta["iter"])
        score = format_metric(best["metric"], best["score"])
        runner.logger.info(f"{path.name} was validated again: {best['metric']} is {score}.")
        if is_main_process() and best["score"] != meta.get("best", {}).get("score"):
            meta.update(best=best, best_score_thr=_get_score_threshold(metrics))
            _rewrite_checkpoint(checkpoint)

    def after_train(self, runner: Any) -> None:
        self._is_training = False
        # An early stop can fall between two periodic checkpoints.
        if self.save_last and runner.iter > self._saved_iteration:
            step = runner.epoch if self.by_epoch else runner.iter
            self._save_checkpoint_with_step(
                runner, step, dict(epoch=runner.epoch, iter=runner.iter)
            )
        iteration, threshold = self._last_validation  # it ran after that checkpoint was saved
        is_saved = iteration == self._saved_iteration and self.last_ckpt
        if threshold and is_saved and is_main_process() and is_run_file(Path(self.last_ckpt)):
            last = read_checkpoint(self.last_ckpt)
            last.meta["best_score_thr"] = threshold
            _rewrite_checkpoint(last)
        super().after_train(runner)
        if best := self._best_records.get(0):
            by_iteration = isinstance(runner.train_loop, IterBasedTrainLoop)
            position = f"iteration {best['iter']}" if by_iteration else f"epoch {best['epoch']}"
            if best["iter"]:
                runner.logger.info(f"{BEST_CHECKPOINT_NAME} holds the weights of {position}.")
            else:
                runner.logger.warning(
                    f"Training did not improve {best['metric']}, so {BEST_CHECKPOINT_NAME} holds "
                    "the initial weights."
                )

    def _save_checkpoint_with_step(self, runner: Any, step: int, meta: dict) -> None:
        path = Path(self.out_dir, self.filename_tmpl.format(step))
        self.last_ckpt, self._saved_iteration = str(path), meta["iter"]
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        self._save_atomically(runner, path, meta, self.save_optimizer)
        if is_main_process():
            with write_run_file(Path(runner.work_dir, POINTER_FILE_NAME)) as pointer:
                pointer.write_bytes(os.fsencode(path))
            if self.max_keep_ckpts > 0:
                paths = list_checkpoints(path.parent, self.filename_tmpl)
                run_paths = list(filter(is_run_file, paths[: paths.index(path) + 1]))
                for old_path in run_paths[: -self.max_keep_ckpts]:
                    get_output_directory(old_path.parent).remove(old_path.name, RUN_SOURCE)

    def _save_atomically(self, runner: Any, path: Path, meta: dict, is_resumable: bool) -> None:
        """Save a checkpoint; with the optimiser's and schedulers' state if `is_resumable`."""
        has_schedulers = (
            is_resumable and self.save_param_scheduler and bool(runner.param_schedulers)
        )
        options = dict(save_optimizer=is_resumable, save_param_scheduler=has_schedulers, meta=meta)
        save_atomically(runner.save_checkpoint, path, **options)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        self._last_validation = (runner.iter, _get_score_threshold(metrics or {}))
        if not (self._is_training and self.keys and metrics):
            return
        for index, rule in enumerate(self.rules):
            key = self._get_metric_key(index, metrics)
            rule = rule or ("less" if any(word in key for word in self.less_keys) else "greater")
            best_score = self._best_records.get(index, {}).get("score", math.nan)
            if math.isnan(best_score) or self.rule_map[rule](metrics[key], best_score):
                record = self._record_best(runner, index, metrics, runner.epoch, runner.iter)
                meta = dict(epoch=runner.epoch, iter=runner.iter, best=record)
                meta["best_score_thr"] = _get_score_threshold(metrics)
                self._save_atomically(runner, self._get_best_path(index), meta, is_resumable=False)
        self._stop_if_stale(runner)

    def _stop_if_stale(self, runner: Any) -> None:
        """Stop training if best.pth is at least `patience` epochs old."""
        best = self._best_records[0]
        epoch_count = runner.epoch - best["epoch"]
        if isinstance(runner.train_loop, IterBasedTrainLoop):
            epoch_count = (runner.iter - best["iter"]) // len(runner.train_dataloader)
        if self.patience and epoch_count >= self.patience:
            runner.logger.info(
                f"Stopping early: {best['metric']} has not improved for {epoch_count} epochs "
                f"(patience={self.patience})."
            )
            runner.train_loop.stop_training = True

    def _get_metric_key(self, index: int, metrics: dict) -> str:
        """Return the key in `metrics` that `keys[index]` names."""
        key = next(iter(metrics)) if self.keys[index] == "auto" else self.keys[index]
        if key not in metrics:
            raise ConfigError(f"save_best is {key!r}, but the metrics are {', '.join(metrics)}.")
        return key

    def _get_best_path(self, index: int) -> Path:
        """Return the path of the checkpoint that `keys[index]` selects."""
        name = f"best_{self.keys[index].replace('/', '_')}.pth" if index else BEST_CHECKPOINT_NAME
        return Path(self.out_dir, name)

    def _record_best(
        self, runner: Any, index: int, metrics: dict, epoch: int, iteration: int
    ) -> dict:
        """Store and return the best score for `keys[index]`, with its epoch and iteration."""
        key = self._get_metric_key(index, metrics)
        best = dict(metric=key, score=float(metrics[key]), epoch=epoch, iter=iteration)
        self._best_records[index] = best
        if not index:
            self.best_ckpt_path = str(self._get_best_path(index))
            info = dict(best=best, best_ckpt=self.best_ckpt_path, best_metrics=metrics)
            runner.message_hub.update_info_dict(info)
        return best


def _rewrite_checkpoint(checkpoint: Checkpoint) -> None:
    """Write the modified content of `checkpoint` back to its file, atomically."""
    path = Path(checkpoint.source)
    with (
        report_write_errors(path),
        write_run_file(path, is_archive=True) as partial,
        partial.open("wb") as file,
    ):
        torch.save(checkpoint.content, file)


def _get_score_threshold(metrics: dict) -> float | None:
    """Return the score threshold with the best F1, or None if F1 is 0 or was not computed."""
    f1, threshold = (
        next((value for key, value in metrics.items() if key.endswith(name)), None)
        for name in ("best_f1", "best_f1_thr")
    )
    return float(threshold) if f1 and threshold else None
