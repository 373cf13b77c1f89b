"""Logs losses without a device synchronisation per step, and stops a diverged run."""

from collections import defaultdict
from typing import Any, NoReturn

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import LoggerHook, RuntimeInfoHook
from mmengine.runner import IterBasedTrainLoop

from yolov10_runtime.errors import TrainingError, format_truncated_list

MAX_NON_FINITE_BATCHES = 10  # without a successful optimiser step between them


@HOOKS.register_module()
class YOLOv10RuntimeInfoHook(RuntimeInfoHook):
    """A RuntimeInfoHook that defers reading losses from a GPU, and detects non-finite steps.

    On a GPU it reads the losses once per LoggerHook interval and at the end of an epoch. It logs
    the images of a non-finite batch. It raises TrainingError after 10 such batches, or a whole
    epoch, without a finite optimiser step; at once if the optimiser wrapper cannot skip a step.

    The message hub's "history" maps each epoch, or each validated iteration in an iteration-based
    loop, to its mean losses and validation metrics.
    """

    logged_step_count = 0  # the steps whose losses have reached the message hub

    def before_train(self, runner: Any) -> None:
        super().before_train(runner)
        self._by_iteration = isinstance(runner.train_loop, IterBasedTrainLoop)
        self._history = runner.message_hub.runtime_info.get("history", {})
        runner.message_hub.update_info("history", self._history)
        # For each batch: its scalars, whether it ended an optimiser step, and its data samples.
        self._unread_steps: list[tuple[dict[str, torch.Tensor], bool, list]] = []
        self._loss_values: dict[str, list[float]] = defaultdict(list)
        self._non_finite_batches: list[list[str]] = []  # the image paths of each
        self._is_step_skipped = self._has_finite_step = False
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        is_cpu = next(runner.model.parameters()).is_cpu
        self._read_interval = 1 if is_cpu else min(intervals, default=50)

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        wrapper = runner.optim_wrapper
        scalars = {name: value.detach() for name, value in outputs.items()}
        scalars["finite"] = getattr(wrapper, "finite", scalars["loss"].isfinite())
        is_step_end = not getattr(wrapper, "pending_batch_count", 0)
        if is_step_end and getattr(wrapper, "grad_norm", None) is not None:
            scalars["grad_norm"] = wrapper.grad_norm.nan_to_num(0, 0)
        self._unread_steps.append((scalars, is_step_end, data_batch["data_samples"]))
        is_last = self.end_of_epoch(runner.train_dataloader, batch_idx)
        if is_last or self.every_n_inner_iters(batch_idx, self._read_interval):
            self._read_scalars(runner)

    def after_train_epoch(self, runner: Any) -> None:
        self._update_history(runner, runner.iter if self._by_iteration else runner.epoch + 1)
        if self._non_finite_batches and not self._has_finite_step:
            self._raise_non_finite_error(runner)
        self._is_step_skipped = self._has_finite_step = False

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        super().after_val_epoch(runner, metrics)
        if self.last_loop_stage == "train":
            position = runner.iter if self._by_iteration else runner.epoch
            self._update_history(runner, position).update(metrics)

    def _update_history(self, runner: Any, position: int) -> dict:
        """Store the mean losses since the previous call at `position`, and return that row."""
        self._read_scalars(runner)
        row = self._history.setdefault(position, {})
        row.update((name, sum(values) / len(values)) for name, values in self._loss_values.items())
        self._loss_values.clear()
        return row

    def _read_scalars(self, runner: Any) -> None:
        """Copy the scalars of all unread steps to the host in one transfer, and log them."""
        tensors = [
            value.float() for scalars, _, _ in self._unread_steps for value in scalars.values()
        ]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        for scalars, is_step_end, samples in self._unread_steps:
            values = dict(zip(scalars, numbers))
            if values.pop("finite"):
                self.logged_step_count += 1
                for name, value in values.items():
                    runner.message_hub.update_scalar(f"train/{name}", value)
                    self._loss_values[name].append(value)
            else:
                self._handle_non_finite_batch(runner, samples)
            if is_step_end and not self._is_step_skipped:
                self._non_finite_batches, self._has_finite_step = [], True
            self._is_step_skipped &= not is_step_end
        self._unread_steps.clear()

    def _handle_non_finite_batch(self, runner: Any, samples: list) -> None:
        """Warn with the image paths of `samples`, or raise if training cannot continue."""
        paths = [
            path
            for sample in samples
            for path in sample.get("img_paths") or [sample.get("img_path", "?")]
        ]
        self._non_finite_batches.append(paths)
        self._is_step_skipped = True
        can_skip = any(hasattr(runner.optim_wrapper, name) for name in ("finite", "loss_scaler"))
        if not can_skip or len(self._non_finite_batches) >= MAX_NON_FINITE_BATCHES:
            self._raise_non_finite_error(runner)
        names = format_truncated_list(dict.fromkeys(paths), 8)
        runner.logger.warning(f"Skipped a step whose loss is not finite. Its images: {names}.")

    def _raise_non_finite_error(self, runner: Any) -> NoReturn:
        paths = dict.fromkeys(path for batch in self._non_finite_batches for path in batch)
        raise TrainingError(
            f"The loss or its gradient was not finite for {len(self._non_finite_batches)} batches "
            f"since the last finite step, in epoch {runner.epoch + 1}. Saved checkpoints are "
            "intact. Try --no-amp or a lower learning rate, and inspect the images: "
            f"{format_truncated_list(paths, 32)}."
        )
