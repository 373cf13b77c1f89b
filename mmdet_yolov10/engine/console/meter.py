"""Measures the mean losses, the throughput and the remaining time of training."""

import time
from typing import Any

from ..hooks import YOLOv10RuntimeInfoHook


class TrainingMeter:
    """Averages over a window of steps, without synchronising with the device.

    Losses come from the message hub. On a GPU, YOLOv10RuntimeInfoHook writes them there once per
    LoggerHook interval and at the end of an epoch.

    Args:
        runner: A runner whose training is about to start.

    Attributes:
        step_count: The number of steps since this process started training.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        hooks = (hook for hook in runner.hooks if isinstance(hook, YOLOv10RuntimeInfoHook))
        self._runtime_info = next(hooks, None)
        self.step_count, self._first_step_time, self._last_step_time = 0, 0.0, 0.0
        self.reset_window()

    def reset_window(self) -> None:
        """Start a new window for the mean losses and the throughput."""
        self._window_start_time, self._image_count = time.monotonic(), 0
        self._window_start_step = self._count_logged_steps()

    def record_step(self, image_count: int) -> None:
        """Record that a step on `image_count` images, summed over all ranks, has ended."""
        self._last_step_time = time.monotonic()
        if not self.step_count:
            self._first_step_time = self._last_step_time
        self.step_count += 1
        self._image_count += image_count

    def get_mean_losses(self) -> dict[str, float]:
        """Return each loss's mean over the window, by name; empty until the first is logged."""
        step_count = self._count_logged_steps() - self._window_start_step
        return {
            key.removeprefix("train/"): float(values.mean(step_count))
            for key, values in self._runner.message_hub.log_scalars.items()
            if step_count and key.startswith("train/") and "loss" in key
        }

    def get_throughput(self) -> float | None:
        """Return the images per second over the window, or None before its first step."""
        seconds = self._last_step_time - self._window_start_time
        return self._image_count / seconds if self._image_count and seconds > 0 else None

    def estimate_seconds(self, step_count: int) -> float | None:
        """Return the expected duration of `step_count` more steps, or None before two steps.

        The estimate includes validation, and excludes the first step, which includes warm-up.
        """
        if self.step_count < 2:
            return None
        return step_count * (time.monotonic() - self._first_step_time) / (self.step_count - 1)

    def _count_logged_steps(self) -> int:
        """Return the number of steps whose losses have reached the message hub."""
        return self._runtime_info.logged_step_count if self._runtime_info else self.step_count
