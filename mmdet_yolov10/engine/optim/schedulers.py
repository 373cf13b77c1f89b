"""The recipe's learning rate and momentum schedules, which adapt to the run's length."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from mmdet.registry import PARAM_SCHEDULERS
from mmengine.logging import print_log
from mmengine.optim import _ParamScheduler
from mmengine.runner import IterBasedTrainLoop

from yolov10_runtime.errors import ConfigError

_MIN_FULL_RATE_ITERATIONS = 75  # scaling keeps lr * iterations at least this many full steps


class RecipeScheduler(_ParamScheduler):
    """Sets one optimiser option as a function of the iteration alone.

    Args:
        optimizer: The optimiser or its wrapper, which MMEngine passes.
        end: The length of the run, in epochs, which MMEngine passes.
        epoch_length: The iterations per epoch. MMEngine passes it if `convert_to_iter_based=True`.
        warmup_epochs: The length of warm-up, in epochs.
        min_warmup_iters: The minimum length of warm-up, in iterations.
        max_warmup_share: The maximum length of warm-up, as a fraction of the run, or None.

    Raises:
        ConfigError: If `epoch_length` is missing.
    """

    param_name: str
    by_epoch = False

    def __init__(
        self,
        optimizer: Any,
        end: int,
        epoch_length: int = 0,
        warmup_epochs: float = 3,
        min_warmup_iters: int = 100,
        max_warmup_share: float | None = None,
    ) -> None:
        if not epoch_length:
            raise ConfigError(f"{type(self).__name__} needs convert_to_iter_based=True.")
        self.optimizer, self.max_warmup_share = optimizer, max_warmup_share
        self.warmup_iterations = max(round(warmup_epochs * epoch_length), min_warmup_iters)
        self.base_values = [group.get(self.param_name) for group in optimizer.param_groups]
        # The learning rate decays once per `period` iterations.
        self.period, self.period_count = epoch_length, end
        self.seek(0)

    @classmethod
    def build_iter_from_epoch(cls, **kwargs: Any) -> "RecipeScheduler":
        return cls(**kwargs)

    @property
    def warmup_progress(self) -> float:
        """The completed fraction of warm-up, in [0, 1]."""
        length = self.warmup_iterations
        if self.max_warmup_share is not None:
            length = min(length, round(self.max_warmup_share * self.period * self.period_count))
        return min(self.last_step / length, 1) if length else 1

    def compute_value(self, base: float) -> float:
        """Return the value at `last_step` for a parameter group whose initial value is `base`."""
        raise NotImplementedError

    def bind_loop(self, loop: Any) -> None:
        """Adopt the length and the current position of the training `loop`."""
        if isinstance(loop, IterBasedTrainLoop):
            self.period, self.period_count = 1, loop.max_iters
            self.seek(loop.iter)
        else:  # by epoch, because a resumed run may have another batch size
            self.seek(loop.epoch * self.period)

    def seek(self, iteration: int) -> None:
        """Set the value of every parameter group to that of the 0-based `iteration`."""
        self.last_step = iteration
        self._last_value = [base and self.compute_value(base) for base in self.base_values]
        for group, value in zip(self.optimizer.param_groups, self._last_value):
            if value is not None:
                group[self.param_name] = value

    def step(self) -> None:
        self.seek(self.last_step + 1)

    def state_dict(self) -> dict:
        return dict(last_step=self.last_step)

    def load_state_dict(self, state_dict: dict) -> None:
        self.seek(state_dict["last_step"])


@PARAM_SCHEDULERS.register_module()
class YOLOv10LR(RecipeScheduler):
    """Warms the learning rate up from 0 by iteration, and decays it linearly by epoch.

    Its config needs `convert_to_iter_based=True`.

    Args:
        optimizer: The optimiser or its wrapper, which MMEngine passes.
        final_share: The fraction of the initial rate that the decay reaches at the end of the run.
        full_rate_boxes: With fewer training boxes than this, the rate is scaled by their ratio,
            because a small dataset overfits quickly. The scale is at least 0.5 and at least
            75 / iterations, and at most 1. 0 disables it.
        **kwargs: The warm-up's length: `warmup_epochs` (3), but at least `min_warmup_iters` (100)
            iterations, and at most the fraction `max_warmup_share` (None) of the run.
    """

    param_name = "lr"

    def __init__(
        self, optimizer: Any, final_share: float = 0.01, full_rate_boxes: int = 0, **kwargs: Any
    ) -> None:
        self.final_share, self.full_rate_boxes = final_share, full_rate_boxes
        self.dataset_scale = 1.0
        super().__init__(optimizer, **kwargs)

    def bind_loop(self, loop: Any) -> None:
        """Adopt the position of the training `loop`, and scale the rate by its box count."""
        box_count = 0
        for box_count in accumulate(iter_box_counts(loop.dataloader.dataset)):
            if box_count >= self.full_rate_boxes:
                break
        if box_count < self.full_rate_boxes:
            min_scale = max(_MIN_FULL_RATE_ITERATIONS / loop.max_iters, 0.5)
            self.dataset_scale = min(max(box_count / self.full_rate_boxes, min_scale), 1)
        if self.dataset_scale < 1:
            print_log(
                f"The learning rate is scaled by {self.dataset_scale:.2f}, because the training "
                f"set has {box_count} boxes (full_rate_boxes={self.full_rate_boxes}).",
                "current",
            )
        super().bind_loop(loop)

    def compute_value(self, base: float) -> float:
        completed_periods = min(self.last_step // self.period, self.period_count)
        decay = 1 - (1 - self.final_share) * completed_periods / self.period_count
        return base * decay * self.warmup_progress * self.dataset_scale


@PARAM_SCHEDULERS.register_module()
class YOLOv10Momentum(RecipeScheduler):
    """Warms the optimiser's `momentum` up linearly. Adam's betas are not changed.

    Its config needs `convert_to_iter_based=True`.

    Args:
        optimizer: The optimiser or its wrapper, which MMEngine passes.
        start: The momentum at the first iteration.
        **kwargs: The warm-up's length: `warmup_epochs` (3), but at least `min_warmup_iters` (100)
            iterations, and at most the fraction `max_warmup_share` (None) of the run.
    """

    param_name = "momentum"

    def __init__(self, optimizer: Any, start: float = 0.8, **kwargs: Any) -> None:
        self.start = start
        super().__init__(optimizer, **kwargs)

    def compute_value(self, base: float) -> float:
        return self.start + (base - self.start) * self.warmup_progress


def list_recipe_schedulers(runner: Any) -> list[RecipeScheduler]:
    """Return the YOLOv10LR and YOLOv10Momentum instances among `runner.param_schedulers`."""
    return [item for item in runner.param_schedulers or () if isinstance(item, RecipeScheduler)]


def iter_box_counts(dataset: Any) -> Iterator[int]:
    """Yield the number of annotated boxes in each image of an mmdet `dataset`, lazily."""
    for index in range(len(dataset)):
        yield len(dataset.get_data_info(index).get("instances") or ())
