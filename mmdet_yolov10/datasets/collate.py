"""Transfers a batch from a loader worker as one uint8 tensor and one small pickle."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import FUNCTIONS
from torch.utils.data import get_worker_info


class _ArrayPickler(pickle.Pickler):
    """Pickles tensors as NumPy arrays, which is faster for small ones."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor:
            return torch.from_numpy, (obj.numpy(),)
        return NotImplemented


class _SampleList(list):
    """Data samples that are sent as one pickle instead of one shared-memory file per tensor."""

    def __reduce__(self) -> tuple:
        buffer = io.BytesIO()
        _ArrayPickler(buffer).dump(list(self))
        return pickle.loads, (buffer.getvalue(),)


@FUNCTIONS.register_module()
def yolov10_collate(items: Sequence[dict]) -> dict:
    """Collate packed samples into a batch for mmdet's data preprocessors.

    Args:
        items: Dicts with `inputs`, a (3, H, W) uint8 tensor, and `data_samples`, a DetDataSample.

    Returns:
        A dict with `data_samples` as a list and `inputs`. In a loader worker, equally sized images
        become one (B, 3, H, W) channels-last tensor in shared memory. Otherwise they remain a list.
    """
    inputs: Any = [item["inputs"] for item in items]
    samples = [item["data_samples"] for item in items]
    if get_worker_info() is None:
        return dict(inputs=inputs, data_samples=samples)
    if len({image.shape for image in inputs}) == 1:
        pixels = [image.permute(1, 2, 0) for image in inputs]
        storage = torch.UntypedStorage._new_shared(len(pixels) * pixels[0].nbytes)
        batch = pixels[0].new_empty(0).set_(storage).view(-1, *pixels[0].shape)
        for destination, image in zip(batch.numpy(), pixels):
            destination[:] = image.numpy()
        inputs = batch.permute(0, 3, 1, 2)
    return dict(inputs=inputs, data_samples=_SampleList(samples))
