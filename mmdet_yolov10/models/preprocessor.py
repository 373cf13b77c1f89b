"""Converts a batch of uint8 BGR images to the network's input."""

from typing import Any

import torch
from mmdet.models.data_preprocessors import DetDataPreprocessor
from mmdet.models.utils.misc import samplelist_boxtype2tensor
from mmdet.registry import MODELS

from yolov10_runtime.geometry.letterbox import PAD_VALUE, STRIDE

from ..utils.devices import upload_to_device
from ..weights.normalization import RGB_UNIT


@MODELS.register_module()
class YOLOv10Preprocessor(DetDataPreprocessor):
    """A DetDataPreprocessor with YOLOv10's defaults, and a fast path for images of equal size.

    Args:
        **kwargs: DetDataPreprocessor's arguments. The defaults here are `mean=[0, 0, 0]`,
            `std=[255, 255, 255]`, `bgr_to_rgb=True`, `pad_size_divisor=32`, `pad_value=114 / 255`
            and `non_blocking=True`.
    """

    def __init__(self, **kwargs: Any) -> None:
        defaults = dict(
            RGB_UNIT, pad_size_divisor=STRIDE, pad_value=PAD_VALUE / 255, non_blocking=True
        )
        super().__init__(**{**defaults, **kwargs})
        self.labels_on_host = False  # DualAssignHead builds its candidate table on the host

    def forward(self, data: dict, training: bool = False) -> dict:
        """Normalises and batches images, and applies `batch_augments` if `training`.

        Args:
            data: `inputs`, uint8 BGR images of shape (3, height, width), and optional
                `data_samples`.
            training: Whether this is a training batch.

        Returns:
            `inputs` as a float32 (batch, 3, height, width) tensor on the device, and
            `data_samples`.
        """
        images, samples = data["inputs"], data.get("data_samples")
        shapes = {tuple(image.shape[1:]) for image in images}
        shape = shapes.pop()
        if shapes or any(side % self.pad_size_divisor for side in shape) or self.pad_mask:
            return super().forward(dict(inputs=list(images), data_samples=samples), training)

        if not isinstance(images, torch.Tensor):
            images = torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
        # Planar layout is much faster here; the conversion to channels-last comes at the end.
        images = upload_to_device(images, self.device).contiguous()
        images = images.flip(1) if self._channel_conversion else images
        inputs = images.to(torch.float32, copy=True)
        if self._enable_normalize:
            inputs.sub_(self.mean).div_(self.std)
        if samples is not None:
            samples = samples if self.labels_on_host else self.cast_data(samples)
            for sample in samples:
                sample.set_metainfo(dict(batch_input_shape=shape, pad_shape=shape))
            samplelist_boxtype2tensor(samples)
        for augment in (training and self.batch_augments) or ():
            inputs, samples = augment(inputs, samples)
        return dict(
            inputs=torch.stack(inputs.unbind(1), -1).permute(0, 3, 1, 2), data_samples=samples
        )
