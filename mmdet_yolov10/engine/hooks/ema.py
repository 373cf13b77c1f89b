"""The exponential moving average (EMA) of the weights, for evaluation and checkpoints."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import broadcast
from mmengine.hooks import EMAHook, Hook
from mmengine.optim import BaseOptimWrapper
from torch import Tensor

from ...acceleration.cuda.update import CapturedUpdate
from ...utils.wrappers import unwrap_model
from ..transfer.batch_norm import count_lag_iterations, measure_statistics, sample_batches

_MEASURED_IMAGE_COUNT = 64


@HOOKS.register_module()
class YOLOv10EMAHook(Hook):
    """Averages parameters and BatchNorm statistics once per optimiser step.

    Validation and testing use the average. A checkpoint has it as `state_dict`, and has the
    weights that are being trained under `ema`.

    Early in a run, BatchNorm's running statistics lag behind the weights. During that period,
    validation and checkpoints use statistics that are measured on 64 training images: the epoch's
    latest batches and, if those are too few, additional samples.

    Args:
        decay: The final decay. After u steps it is `decay * (1 - exp(-u / ramp_steps))`.
        ramp_steps: The time constant of that ramp, in optimiser steps.
        max_ramp_share: Limits `ramp_steps` to this fraction of the run's iterations, so that a
            short run is averaged too. None sets no limit.
    """

    priority = 49

    def __init__(
        self, decay: float = 0.9999, ramp_steps: float = 2000, max_ramp_share: float | None = None
    ) -> None:
        self.decay, self.ramp_steps, self.max_ramp_share = decay, ramp_steps, max_ramp_share
        self.updates = 0
        self.average: dict[str, Tensor] = {}
        self._resumed_average: Mapping[str, Tensor] | None = None
        self._measured_statistics: dict[str, Tensor] = {}
        self._recent_batches: list[dict] = []  # kept while the running statistics lag
        self._stashed_tensors: dict[str, Tensor] = {}  # the trained values, during evaluation

    def before_train(self, runner: Any) -> None:
        if any(isinstance(hook, EMAHook) for hook in runner.hooks):
            runner.logger.info("The config's EMAHook replaces YOLOv10EMAHook.")
            return
        if self.max_ramp_share:
            self.ramp_steps = min(self.ramp_steps, self.max_ramp_share * runner.max_iters)
        model = unwrap_model(runner.model)
        # The tensors themselves, not detached views: the optimiser wrapper moves their storage.
        state = model.state_dict(keep_vars=True)
        self._model_tensors = {name: t for name, t in state.items() if t.is_floating_point()}
        initial = self._resumed_average or self._model_tensors
        self.average = {
            name: torch.empty_like(t).copy_(initial[name].detach())
            for name, t in self._model_tensors.items()
        }
        self._resumed_average = None
        self._captured_update = CapturedUpdate(
            "The EMA",
            self._update_average,
            lambda: dict(averages=list(self.average.values())),
            next(model.parameters()).device,
        )
        self._lag_iterations = count_lag_iterations(model.train())

    def before_train_epoch(self, runner: Any) -> None:
        self._recent_batches = []  # a run that resumes at this epoch has none either

    @torch.no_grad()
    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self.average:
            return
        wrapper = runner.optim_wrapper
        pending_count = getattr(wrapper, "pending_batch_count", None)
        if wrapper.should_update() if pending_count is None else pending_count == 0:
            self.updates += 1
            decay = self.decay * (1 - math.exp(-self.updates / self.ramp_steps))
            if gradients := getattr(wrapper, "gradients", None):  # new whenever the model changes
                self._captured_update([1 - decay], constants=gradients)
            else:
                self._update_average([1 - decay])
        self._measured_statistics = {}
        is_lagging = runner.iter < self._lag_iterations
        self._recent_batches = [*self._recent_batches, data_batch] if is_lagging else []
        while _count_images(self._recent_batches[1:]) >= _MEASURED_IMAGE_COUNT:
            del self._recent_batches[0]

    def _update_average(self, scalars: Sequence[Any]) -> dict[str, Tensor]:
        """Move the average towards the model by the one value in `scalars`, 1 - decay."""
        (weight,) = scalars
        average, current = list(self.average.values()), list(self._model_tensors.values())
        if torch.is_tensor(weight):  # in a CUDA graph; _foreach_lerp_ takes no such weight
            deltas = torch._foreach_sub(current, average)
            torch._foreach_mul_(deltas, weight)
            torch._foreach_add_(average, deltas)
        else:
            torch._foreach_lerp_(average, current, weight)
        return {}

    def _get_evaluation_state(self, runner: Any) -> dict[str, Tensor]:
        """Return the average, with measured BatchNorm statistics while the running ones lag."""
        if self._recent_batches and not self._measured_statistics:
            model, dtype = unwrap_model(runner.model), getattr(runner.optim_wrapper, "dtype", None)
            # Statistics of a short epoch's few images are so noisy that they can halve the AP.
            missing_count = _MEASURED_IMAGE_COUNT - _count_images(self._recent_batches)
            batches = sample_batches(runner.train_dataloader, missing_count) + self._recent_batches
            self._measured_statistics = measure_statistics(model, self.average, batches, dtype)
        return self.average | self._measured_statistics

    @torch.no_grad()
    def before_val_epoch(self, runner: Any) -> None:
        for name, tensor in self._get_evaluation_state(runner).items() if self.average else ():
            self._stashed_tensors[name] = self._model_tensors[name].clone()
            self._model_tensors[name].copy_(tensor)
            if "running_" in name:  # they differ by rank; evaluate rank 0's, which are saved
                broadcast(self._model_tensors[name])

    @torch.no_grad()
    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        for name, tensor in self._stashed_tensors.items():
            self._model_tensors[name].copy_(tensor)
        self._stashed_tensors = {}

    def before_test_epoch(self, runner: Any) -> None:
        if self.average:
            best_path = runner.message_hub.get_info("best_ckpt")
            hint = f" The best validated ones are in {best_path}." if best_path else ""
            runner.logger.info(f"Testing the averaged (EMA) weights of the last epoch.{hint}")
        self.before_val_epoch(runner)

    after_test_epoch = after_val_epoch

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if not self.average:
            return
        trained = checkpoint["state_dict"]
        checkpoint["state_dict"] = averaged = copy.copy(trained)
        averaged.update(
            (name, tensor.cpu()) for name, tensor in self._get_evaluation_state(runner).items()
        )
        if "optimizer" in checkpoint:
            replaced = {name: self.average[name].cpu() for name in self._measured_statistics}
            checkpoint["ema"] = dict(updates=self.updates, trained=trained, statistics=replaced)

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        # These belong to the weights that the checkpoint replaces.
        self.average, self._measured_statistics, self._recent_batches = {}, {}, []
        is_resuming = runner._resume and isinstance(runner.optim_wrapper, BaseOptimWrapper)
        if is_resuming and (ema := checkpoint.get("ema")):
            saved, replaced = checkpoint["state_dict"], ema.get("statistics", {})
            self.updates, self._resumed_average = ema["updates"], {**saved, **replaced}
            self._measured_statistics = {name: saved[name] for name in replaced}
            checkpoint["state_dict"] = ema["trained"]


def _count_images(batches: Sequence[dict]) -> int:
    """Return the total number of images in collated `batches`."""
    return sum(len(batch["inputs"]) for batch in batches)
