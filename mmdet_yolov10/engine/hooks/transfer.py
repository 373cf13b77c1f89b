"""Adapts loaded weights to the training data before fine-tuning starts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import broadcast
from mmengine.hooks import Hook

from yolov10_runtime.errors import ConfigError, format_truncated_list

from ...utils.wrappers import get_device_batch_size, get_metainfo, unwrap_detector
from ..transfer.batch_norm import renormalize_batch_norm
from ..transfer.class_weights import initialize_new_class_weights
from .epoch import list_epoch_aware_transforms
from .weights import find_weights_hook

_BATCH_NORM_IMAGES, _IMAGES_PER_CLASS, _MAX_IMAGES, _MAX_SCANNED_IMAGES = 64, 32, 256, 5000


@HOOKS.register_module()
class YOLOv10TransferHook(Hook):
    """Adapts loaded weights to the data, from a few training images, before a new run starts.

    It needs YOLOv10WeightsHook, and does nothing on resuming.

    Args:
        new_classes: Whether, in a DualAssignHead, a class that the weights lack is initialised from
            the loaded classes that score highly on its boxes.
        renormalise: Whether BatchNorm layers take this data's statistics, with their affine
            parameters adjusted to keep the outputs. It applies only if every layer was loaded,
            apart from a mask branch.
    """

    priority = "VERY_HIGH"  # before the weights hook releases its transfer, and before any EMA

    def __init__(self, new_classes: bool = True, renormalise: bool = True) -> None:
        self.new_classes, self.renormalise = new_classes, renormalise

    @torch.no_grad()
    def before_train(self, runner: Any) -> None:
        if runner._resume or not runner._has_loaded:
            return
        if (hook := find_weights_hook(runner)) is None:
            raise ConfigError("YOLOv10TransferHook needs YOLOv10WeightsHook in default_hooks.")
        if (transfer := hook.transfer) is None:
            return
        model, dataset = unwrap_detector(runner.model), runner.train_dataloader.dataset
        classes = get_metainfo(dataset).get("classes") or ()
        dtype = getattr(runner.optim_wrapper, "dtype", None)
        order = np.random.default_rng(0).permutation(len(dataset))[:_MAX_SCANNED_IMAGES].tolist()
        if self.new_classes and transfer.new_classes:
            new_labels = [classes.index(name) for name in transfer.new_classes]
            indices = _select_class_images(new_labels, dataset, order)
            batches = _iter_batches(runner, indices, close_mosaic=True)
            nearest = initialize_new_class_weights(
                model, transfer.source_state, new_labels, batches, dtype
            )
            if nearest and (names := transfer.source_classes):
                pairs = [f"{classes[label]} ({names[source]})" for label, source in nearest.items()]
                runner.logger.info(
                    f"New classes start from known ones: {format_truncated_list(pairs)}."
                )
        if self.renormalise and (transfer.is_complete or transfer.lacks_only_masks):
            batches = _iter_batches(runner, order[:_BATCH_NORM_IMAGES], close_mosaic=False)
            new_layers = model.bbox_head.mask_branch.modules() if transfer.lacks_only_masks else ()
            renormalize_batch_norm(model, batches, dtype, set(new_layers))
        for tensor in filter(torch.is_tensor, model.state_dict().values()):
            broadcast(tensor)  # the ranks saw different augmentations


def _select_class_images(labels: Sequence[int], dataset: Any, order: list[int]) -> list[int]:
    """Returns the indices of about _IMAGES_PER_CLASS images for each of `labels`."""
    image_counts, selected = Counter[int](), []
    for index in order:
        instances = dataset.get_data_info(index).get("instances", ())
        present = {instance["bbox_label"] for instance in instances}.intersection(labels)
        if any(image_counts[label] < _IMAGES_PER_CLASS for label in present):
            image_counts.update(present)
            selected.append(index)
    return selected[:_MAX_IMAGES]


def _iter_batches(runner: Any, indices: list[int], close_mosaic: bool) -> Iterator[dict]:
    """Yields the training samples at `indices` in collated batches."""
    loader = runner.train_dataloader
    dataset, batch_size = loader.dataset, get_device_batch_size(loader)
    transforms = list_epoch_aware_transforms(dataset)
    for transform in transforms:
        transform.start_epoch(closed=close_mosaic, batch_size=batch_size)
    # Bypasses the loader, whose workers would start before the epoch hook configures them.
    for batch_indices in batched(indices, batch_size):
        yield loader.collate_fn([dataset[index] for index in batch_indices])
    for transform in transforms:
        transform.start_epoch(closed=False, batch_size=batch_size)
