"""Detects that the training data loader limits a GPU's throughput."""

import time
from typing import Any

import torch
from mmengine.logging import print_log

_WINDOW_SECONDS = 20
_MAX_IDLE_FRACTION = 0.25


class LoaderMonitor:
    """Measures the time that a GPU is idle between steps, and logs it once if it exceeds 25%.

    Args:
        loader: The training data loader.
        device: The training device. On any but a CUDA device, nothing is measured.
    """

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader, self._device, self._is_active = loader, device, device.type == "cuda"
        self._step_end_time = self._step_start_time = self._idle_seconds = self._total_seconds = 0.0

    def start_step(self, batch_index: int) -> None:
        """Record that the batch at `batch_index` in the epoch has been loaded."""
        now = time.perf_counter()
        if self._is_active and batch_index:  # an epoch's first batch follows validation
            self._total_seconds += now - self._step_start_time
            if torch.cuda.current_stream(self._device).query():
                self._idle_seconds += now - self._step_end_time
            if self._total_seconds > _WINDOW_SECONDS:
                self._log_if_loader_bound(self._idle_seconds / self._total_seconds)
                self._idle_seconds = self._total_seconds = 0.0
        self._step_start_time = now

    def end_step(self) -> None:
        """Record that the step has been enqueued, and that loading the next batch begins."""
        self._step_end_time = time.perf_counter()

    def _log_if_loader_bound(self, idle_fraction: float) -> None:
        if idle_fraction > _MAX_IDLE_FRACTION:
            self._is_active = False
            print_log(
                f"The loader is the limit: training waits for its {self._loader.num_workers} "
                f"workers {idle_fraction:.0%} of the time. Use more CPU cores, smaller image "
                "files or a larger YOLOv10LoadImage.cache_mb.",
                "current",
            )
