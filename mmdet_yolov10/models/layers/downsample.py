"""Stride-2 downsampling layers."""

from mmdet.registry import MODELS
from torch import Tensor, nn

from yolov10_runtime.errors import ConfigError

from .conv import ACT_CFG, NORM_CFG, ConvUnit


@MODELS.register_module()
class SCDown(nn.Module):
    """Spatial-channel decoupled downsampling: a 1x1, then a depthwise 3x3 at stride 2.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels; `in_channels` by default.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation after the 1x1 convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
    ) -> None:
        super().__init__()
        width = out_channels or in_channels
        self.pointwise = ConvUnit(in_channels, width, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.depthwise = ConvUnit(width, width, 3, 2, True, norm_cfg, act_cfg=None)

    def forward(self, x: Tensor) -> Tensor:
        return self.depthwise(self.pointwise(x))


def build_downsample(
    layer_type: str, in_channels: int, out_channels: int, norm_cfg: dict, act_cfg: dict
) -> nn.Module:
    """Returns a layer that halves height and width. `layer_type` is 'conv' (3x3) or 'scdown'."""
    if layer_type == "conv":
        return ConvUnit(in_channels, out_channels, 3, 2, norm_cfg=norm_cfg, act_cfg=act_cfg)
    if layer_type == "scdown":
        return SCDown(in_channels, out_channels, norm_cfg, act_cfg)
    raise ConfigError(f"downsample must be 'conv' or 'scdown', got {layer_type!r}.")
