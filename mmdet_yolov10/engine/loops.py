"""The training loop, and the validation and test loops that run a fused copy of the model."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, TestLoop, ValLoop

from ..acceleration import accelerate
from ..acceleration.cuda import graphs
from ..evaluation.compact_masks import request_compact_masks
from ..models.fuse import create_fused_copy
from ..utils.precision import get_autocast_dtype
from ..utils.wrappers import unwrap_model
from ..weights import Checkpoint, load_strictly
from .captured_step import CapturedTrainStep, find_step_obstacle, log_eager_reason
from .config_checks import validate_no_shorthand
from .loader_monitor import LoaderMonitor


@LOOPS.register_module()
class YOLOv10TrainLoop(EpochBasedTrainLoop):
    """An EpochBasedTrainLoop that can replay each step as a CUDA graph.

    A resumed run first validates the epoch that it resumes from, if validation was due. A new
    run first validates initial weights that know every class, as epoch 0, unless `val_begin` is
    above 1.

    Args:
        runner: The runner, which MMEngine passes.
        *args: EpochBasedTrainLoop's positional arguments.
        cuda_graphs: On a GPU, capture the step as a CUDA graph if the model allows it.
        **kwargs: EpochBasedTrainLoop's arguments, such as `max_epochs` and `val_interval`.
    """

    def __init__(self, runner: Any, *args: Any, cuda_graphs: bool = True, **kwargs: Any) -> None:
        validate_no_shorthand(runner.cfg)  # before the dataset is built from the wrong path
        super().__init__(runner, *args, **kwargs)
        self.cuda_graphs = cuda_graphs
        self.validates_initial_weights = False  # set by YOLOv10WeightsHook
        self.train_step: Callable[[Any], dict] | None = None

    def run(self) -> torch.nn.Module:
        """Train until `max_epochs` or early stopping, and return the model."""
        self._monitor = LoaderMonitor(self.dataloader, next(self.runner.model.parameters()).device)
        try:
            self.runner.call_hook("before_train")
            if self._epoch:
                self._validate_if_due()  # a checkpoint is written before its epoch is validated
            elif self.validates_initial_weights and self.runner.val_loop and self.val_begin <= 1:
                self.runner.val_loop.run()  # so that best.pth is never worse than they are
            while self._epoch < self._max_epochs and not self.stop_training:
                self.run_epoch()
                self._validate_if_due()
            self.runner.call_hook("after_train")
        finally:
            self.train_step = None  # frees the graphs' memory
        return self.runner.model

    def run_iter(self, idx: int, data_batch: Any) -> None:
        """Train on `data_batch`, the batch at index `idx` in the epoch."""
        self._monitor.start_step(idx)
        batch = dict(batch_idx=idx, data_batch=data_batch)
        self.runner.call_hook("before_train_iter", **batch)
        self.train_step = self.train_step or self._build_train_step()
        self.runner.call_hook("after_train_iter", **batch, outputs=self.train_step(data_batch))
        self._iter += 1
        self._monitor.end_step()

    def _build_train_step(self) -> Callable[[Any], dict]:
        """Return a function from a batch to its losses, captured as a graph if possible."""
        model, wrapper = self.runner.model, self.runner.optim_wrapper
        if self.cuda_graphs and graphs.supports_graphs(next(model.parameters()).device):
            if not (reason := find_step_obstacle(model, wrapper)):
                return CapturedTrainStep(model, wrapper)
            log_eager_reason(reason)
        return lambda data_batch: self.runner.model.train_step(data_batch, optim_wrapper=wrapper)

    def _validate_if_due(self) -> None:
        self._decide_current_val_interval()
        is_due = self._epoch >= self.val_begin and self._epoch % self.val_interval == 0
        if self.runner.val_loop is not None and (is_due or self._epoch == self._max_epochs):
            self.runner.val_loop.run()


def _build_fused_step(model: Any, stage: str, amp: bool | str) -> Callable[[Any], list]:
    """Return the `val_step` or `test_step` of a fused copy of `model`, with fp32 outputs."""
    model = create_fused_copy(model, rearrange=True)
    device = model.data_preprocessor.device
    dtype = get_autocast_dtype(amp, device, model)
    accelerate(model, huge_pages=True)
    context: Any = partial(torch.autocast, device.type, dtype) if dtype else nullcontext

    def run_step(data_batch: Any) -> list:
        with torch.no_grad(), context():
            outputs = getattr(model, f"{stage}_step")(data_batch)
        for instances in (sample.pred_instances for sample in outputs if dtype):
            instances.bboxes, instances.scores = instances.bboxes.float(), instances.scores.float()
        return outputs

    return run_step


def evaluate_checkpoint(runner: Any, checkpoint: Checkpoint) -> dict:
    """Validate a checkpoint without changing the runner's model or calling its hooks.

    Args:
        runner: Provides the architecture, the validation data and the evaluator.
        checkpoint: The weights to validate.

    Returns:
        The evaluator's metrics by name; AP is a fraction.

    Raises:
        WeightsError: If the weights do not match the model exactly.
    """
    loop, model = runner.val_loop, copy.deepcopy(unwrap_model(runner.model))
    load_strictly(model, checkpoint.state_dict, checkpoint.source)
    step = _build_fused_step(model, "val", getattr(loop, "amp", False))
    for data_batch in loop.dataloader:
        request_compact_masks(runner, loop.evaluator, data_batch)
        loop.evaluator.process(step(data_batch), data_batch)
    return loop.evaluator.evaluate(len(loop.dataloader.dataset))


class _FusedLoopMixin:
    """Makes a ValLoop or TestLoop run a copy of the model with BatchNorm folded in."""

    stage: str
    runner: Any
    evaluator: Any

    def __init__(self, runner: Any, *args: Any, amp: bool | str = False, **kwargs: Any) -> None:
        validate_no_shorthand(runner.cfg)
        super().__init__(runner, *args, **kwargs)  # type: ignore[call-arg]
        self.amp = "fp16" if kwargs.get("fp16") else amp
        self._step: Callable | None = None

    def run(self) -> dict:
        try:
            return super().run()  # type: ignore[misc]
        finally:
            self._step = None

    def run_iter(self, idx: int, data_batch: Any) -> None:
        # Built lazily, because an EMA hook swaps its weights in after `run` has started.
        self._step = self._step or _build_fused_step(
            unwrap_model(self.runner.model), self.stage, self.amp
        )
        batch = dict(batch_idx=idx, data_batch=data_batch)
        self.runner.call_hook(f"before_{self.stage}_iter", **batch)
        outputs = self._step(data_batch)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook(f"after_{self.stage}_iter", **batch, outputs=outputs)


@LOOPS.register_module()
class YOLOv10ValLoop(_FusedLoopMixin, ValLoop):
    """A ValLoop that runs a copy of the model with BatchNorm folded into the convolutions.

    Args:
        runner: The runner, which MMEngine passes.
        *args: ValLoop's positional arguments.
        amp: The autocast precision: False, True, "auto", "bf16" or "fp16".
        **kwargs: ValLoop's arguments. `fp16=True` is equivalent to `amp="fp16"`.
    """

    stage = "val"


@LOOPS.register_module()
class YOLOv10TestLoop(_FusedLoopMixin, TestLoop):
    """A TestLoop that runs a copy of the model with BatchNorm folded into the convolutions.

    Args:
        runner: The runner, which MMEngine passes.
        *args: TestLoop's positional arguments.
        amp: The autocast precision: False, True, "auto", "bf16" or "fp16".
        **kwargs: TestLoop's arguments. `fp16=True` is equivalent to `amp="fp16"`.
    """

    stage = "test"
