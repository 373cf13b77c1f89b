"""HSV augmentation of a whole batch on the training device, which offloads the data loader."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from yolov10_runtime.errors import ConfigError

from ..weights import normalization


def scale_hsv(images: Tensor, gains: Tensor) -> Tensor:
    """Multiplies the hue, saturation and value of each image by its gains.

    Args:
        images: (batch, 3, height, width) RGB in [0, 1].
        gains: (batch, 3) multipliers of hue, saturation and value.

    Returns:
        New RGB images of the same shape, in [0, 1].
    """
    red, green, blue = images.unbind(1)
    hue_gain, saturation_gain, value_gain = gains[:, :, None, None].unbind(1)
    value = torch.maximum(torch.maximum(red, green), blue)
    minimum = torch.minimum(torch.minimum(red, green), blue)
    chroma = value - minimum
    # Hue is in units of 60 degrees from red. Its distance from cyan has a closed form, whereas
    # the usual three cases would need masks, which are several times slower than arithmetic.
    from_cyan = (red - green).add_(minimum.sub_(blue)).div_(chroma + 1e-9).add_(2)
    hue = from_cyan.copysign_((blue - green).sub_(1e-9)).add_(3).mul_(hue_gain)

    saturation = chroma.div_(value + 1e-9).mul_(saturation_gain).clamp_(max=1)
    value = value.mul_(value_gain).clamp_(max=1)
    chroma = saturation.mul_(value)
    output = torch.empty_like(images)
    for channel, peak in enumerate((0, 2, 4)):
        # A channel is at its maximum within 60 degrees of its hue, and its minimum beyond 120.
        attenuation = (hue - peak).abs_().sub_(3).abs_().neg_().add_(2).clamp_(0, 1)
        torch.addcmul(value, chroma, attenuation, value=-1, out=output[:, channel])
    return output


@MODELS.register_module()
class YOLOv10BatchHSV(nn.Module):
    """Random HSV jitter, for a preprocessor's `batch_augments`. It needs RGB/255 input.

    Args:
        hue: Each image's hue is multiplied by a uniform draw from [1 - hue, 1 + hue].
        saturation: The same for saturation.
        value: The same for value.
    """

    def __init__(self, hue: float = 0.015, saturation: float = 0.7, value: float = 0.4) -> None:
        super().__init__()
        self.gain_ranges = (hue, saturation, value)

    def validate_input(self, preprocessor: nn.Module) -> None:
        """Raises ConfigError unless `preprocessor` outputs RGB/255."""
        if normalization.get_normalization(preprocessor) != normalization.RGB_UNIT:
            raise ConfigError(
                "YOLOv10BatchHSV works on RGB/255. Under another normalisation, set "
                "batch_augments=None and put a transform such as YOLOXHSVRandomAug in the pipeline."
            )

    def forward(self, inputs: Tensor, samples: Any) -> tuple[Tensor, Any]:
        gains = 1 + (2 * torch.rand(len(inputs), 3) - 1) * torch.tensor(self.gain_ranges)
        gains = gains.to(inputs.device, non_blocking=True)
        chunk_size = 1 if inputs.is_cpu else len(inputs)  # one image stays in a CPU's cache
        for images, image_gains in zip(inputs.split(chunk_size), gains.split(chunk_size)):
            images.copy_(scale_hsv(images, image_gains))
        return inputs, samples
