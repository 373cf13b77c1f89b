"""Propagates the start of an epoch to the data pipeline in every loader worker."""

import random
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop
from torch.utils.data import get_worker_info

from ...datasets.transforms.order import prepare_pipeline
from ...utils.wrappers import get_device_batch_size, iter_transforms, unwrap_datasets


def _seed_generators(*key: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch from the integers in `key`."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def list_epoch_aware_transforms(dataset: Any) -> list:
    """Return the transforms of `dataset`, nested ones too, that have a `start_epoch` method."""
    return [item for item in iter_transforms(dataset) if hasattr(item, "start_epoch")]


class _EpochStartTransform:
    """A pipeline's first transform, which calls `start_epoch` when the shared `state` changes."""

    def __init__(
        self, state: torch.Tensor, transforms: list, seed_key: tuple, batch_size: int
    ) -> None:
        self.state, self.seed_key, self.batch_size = state, seed_key, batch_size
        # Not `transforms`: iter_transforms would then yield each of them twice.
        self.listeners = transforms
        self.previous_state: list[int] = []

    def __call__(self, results: dict) -> dict:
        if (state := self.state.tolist()) != self.previous_state:
            epoch, is_mosaic_closed = state
            if (worker := get_worker_info()) and [epoch] != self.previous_state[:1]:
                _seed_generators(*self.seed_key, epoch, worker.id + 1)
            self.previous_state = state
            for transform in self.listeners:
                transform.start_epoch(closed=bool(is_mosaic_closed), batch_size=self.batch_size)
        return results


@HOOKS.register_module()
class YOLOv10EpochHook(Hook):
    """Seeds each epoch from (seed, rank, epoch), so that resuming is exact, and disables mosaic.

    Args:
        close_mosaic: The number of final epochs without mosaic, mixup and copy-paste. It is
            limited to a third of the run.
    """

    priority = "LOW"  # after hooks that replace the pipeline

    def __init__(self, close_mosaic: int = 10) -> None:
        self.close_mosaic = close_mosaic
        self._state = torch.zeros(2, dtype=torch.int64)  # the epoch, and whether mosaic is closed

    def before_train_epoch(self, runner: Any) -> None:
        loader, loop = runner.train_dataloader, runner.train_loop
        if loader.num_workers:
            self._state.share_memory_()  # so that persistent workers see it
        if hasattr(loader.sampler, "seed"):
            loader.sampler.seed = runner.seed  # it was built before a checkpoint's seed was read
        prepare_pipeline(loader.dataset)  # a PipelineSwitchHook may have replaced it
        transforms = list_epoch_aware_transforms(loader.dataset)
        seed_key, batch_size = (runner.seed, runner.rank, 0), get_device_batch_size(loader)
        epoch_start = _EpochStartTransform(self._state, transforms, seed_key, batch_size)
        for dataset in unwrap_datasets(loader.dataset):
            pipeline = dataset.pipeline.transforms
            if not any(isinstance(transform, _EpochStartTransform) for transform in pipeline):
                pipeline.insert(0, epoch_start)
        self._state[0] = runner.epoch
        self._close_mosaic_if_due(runner, runner.epoch, runner.max_epochs, self.close_mosaic)
        _seed_generators(runner.seed, runner.rank, runner.epoch)
        # A new loader draws a seed and a persistent one does not; keep the global generator equal.
        loader.generator = torch.Generator()
        if isinstance(loop, IterBasedTrainLoop):  # its workers started without `epoch_start`
            loader._iterator = None
            if isinstance(loader.sampler, InfiniteSampler):
                loader.sampler.indices = loader.sampler._indices_of_rank()
            loop.dataloader_iterator = type(loop.dataloader_iterator)(loader)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if isinstance(runner.train_loop, IterBasedTrainLoop):  # the next batch is loaded after this
            iteration_count = self.close_mosaic * len(runner.train_dataloader)
            self._close_mosaic_if_due(runner, runner.iter + 1, runner.max_iters, iteration_count)

    def _close_mosaic_if_due(self, runner: Any, position: int, length: int, duration: int) -> None:
        """Disable mosaic in the final `duration` of `length`, both in epochs or in iterations."""
        if length > position >= length - min(duration, length // 3) and not self._state[1]:
            self._state[1] = 1
            runner.logger.info("Mosaic, mixup and copy-paste are off for the rest of the run.")
