"""Builds the runner of a resolved config, and reports when it runs out of GPU memory."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from logging import FileHandler
from typing import Any

import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.hooks import Hook

from yolov10_runtime.errors import ConfigError, TrainingError

from ..acceleration.cuda.memory import PROBE_SIZES, estimate_max_batch_size
from ..utils.read_cache import stop_caching_reads
from ..utils.wrappers import get_device_batch_size, unwrap_model


class _StopCachingHook(Hook):
    """Frees the cached dataset index and checkpoint once the loop is about to start."""

    def before_train(self, runner: Any) -> None:
        stop_caching_reads()

    before_test = before_train


@contextmanager
def open_runner(cfg: Config) -> Iterator[Any]:
    """Builds the runner for one job, and closes its log file afterwards.

    Args:
        cfg: A resolved config. Its `runner_type` defaults to YOLOv10Runner.

    Yields:
        The runner. It stops the enclosing `cache_reads` block when its loop starts.

    Raises:
        TrainingError: The GPU ran out of memory. The message suggests a batch size.
    """
    runner_class = RUNNERS.get(name := cfg.get("runner_type", "YOLOv10Runner"))
    if runner_class is None:
        raise ConfigError(f"runner_type is {name!r}, which is not registered.")
    runner = getattr(runner_class, "from_resolved", runner_class.from_cfg)(cfg)
    runner.register_hook(_StopCachingHook(), "LOWEST")
    try:
        yield runner
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # they hold the batch's activations
        raise TrainingError(_describe_memory_error(runner)) from None
    finally:
        for handler in [h for h in runner.logger.handlers if isinstance(h, FileHandler)]:
            runner.logger.removeHandler(handler)
            handler.close()


def _describe_memory_error(runner: Any) -> str:
    if runner._train_loop is None:
        size = get_device_batch_size(runner.test_dataloader)
        suggestion = f"--batch-size {size // 2}" if size > 1 else "a smaller --imgsz"
        return f"The GPU ran out of memory at batch size {size}. Try {suggestion}."
    model, loader = unwrap_model(runner.model), runner.train_dataloader
    size, device = get_device_batch_size(loader), next(model.parameters()).device
    samples = [loader.dataset[index % len(loader.dataset)] for index in range(max(PROBE_SIZES))]
    dtype = getattr(runner.optim_wrapper, "dtype", None)
    max_size = min(estimate_max_batch_size(model, samples, dtype, device), 3 * size // 4)
    suggestion = (
        f"--batch-size {max_size}, which should fit" if max_size else "a smaller --imgsz or model"
    )
    return f"{device} ran out of memory at batch size {size}. Use {suggestion}."
