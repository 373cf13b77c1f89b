"""Accumulates gradients until an optimiser step covers the recipe's number of images."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from ...utils.console import log_detail
from ...utils.wrappers import get_device_batch_size
from ..optim import YOLOv10LR, YOLOv10OptimWrapper


@HOOKS.register_module()
class YOLOv10AccumulationHook(Hook):
    """Sets the number of batches per step of YOLOv10OptimWrapper, and scales weight decay.

    The number rises linearly from 1 during YOLOv10LR's warm-up, and is limited to one epoch.
    Gradients that are pending at the end of an epoch are discarded. If the wrapper has
    `accumulative_counts`, that number is used instead.

    Args:
        nominal_batch_size: The target number of images per optimiser step, over all devices.
            Weight decay is multiplied by the actual number divided by this one.
    """

    def __init__(self, nominal_batch_size: int = 64) -> None:
        self.nominal_batch_size = nominal_batch_size
        self._target_batch_count: float | None = None  # None if the wrapper's count applies

    def before_run(self, runner: Any) -> None:
        # Read now, because resuming replaces them with values that are already scaled.
        groups = getattr(runner.optim_wrapper, "param_groups", [])
        self._base_weight_decays = [group.get("weight_decay", 0) for group in groups]

    def before_train(self, runner: Any) -> None:
        wrapper, loader = runner.optim_wrapper, runner.train_dataloader
        if not isinstance(wrapper, YOLOv10OptimWrapper):
            runner.logger.warning(
                f"{type(wrapper).__name__} averages the loss over images, but the recipe's "
                "learning rates assume YOLOv10OptimWrapper's sum. nominal_batch_size is ignored."
            )
            return
        batch_size = get_device_batch_size(loader) * runner.world_size
        if not wrapper.has_fixed_counts:  # a step longer than an epoch would never be taken
            batch_count = max(self.nominal_batch_size / batch_size, 1)
            self._target_batch_count = min(batch_count, len(loader))
        image_count = batch_size * round(self._target_batch_count or wrapper.batches_per_step)
        for group, weight_decay in zip(wrapper.param_groups, self._base_weight_decays):
            group["weight_decay"] = weight_decay * image_count / self.nominal_batch_size
        scale = image_count / self.nominal_batch_size
        message = f"{image_count} images per optimiser step; weight decay is scaled by {scale:g}."
        if image_count == batch_size == self.nominal_batch_size:
            log_detail(message)
        else:
            runner.logger.info(message)

    def before_train_epoch(self, runner: Any) -> None:
        if self._target_batch_count:
            runner.optim_wrapper.zero_grad()

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self._target_batch_count:
            schedulers = (s for s in runner.param_schedulers or () if isinstance(s, YOLOv10LR))
            progress = next((scheduler.warmup_progress for scheduler in schedulers), 1)
            runner.optim_wrapper.batches_per_step = round(
                1 + (self._target_batch_count - 1) * progress
            )
