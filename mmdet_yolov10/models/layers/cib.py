"""The compact inverted block and its re-parameterised large kernel."""

from functools import partial

import torch
import torch.nn.functional as F
from mmcv.cnn import build_activation_layer
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..fuse import Fusable
from .conv import ACT_CFG, NORM_CFG, ConvUnit


class LargeKernel(Fusable):
    """Parallel depthwise 7x7 and 3x3 convolutions, which `fuse` merges into one 7x7."""

    def __init__(self, channels: int, norm_cfg: dict = NORM_CFG, act_cfg: dict = ACT_CFG) -> None:
        super().__init__()
        unit = partial(ConvUnit, channels, channels, depthwise=True, norm_cfg=norm_cfg)
        self.large = unit(7, act_cfg=None)
        self.small: ConvUnit | None = unit(3, act_cfg=None)
        self.act = build_activation_layer(act_cfg)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.large(x) if self.small is None else self.large(x) + self.small(x))

    @torch.no_grad()
    def fuse(self) -> None:
        if self.small is None or not self.small.is_foldable:
            return
        self.large.fuse()
        self.small.fuse()
        large, small = self.large.conv, self.small.conv
        assert large.bias is not None and small.bias is not None
        large.weight.add_(F.pad(small.weight, (2, 2, 2, 2)))
        large.bias.add_(small.bias)
        self.small = None


@MODELS.register_module()
class CIB(nn.Module):
    """The compact inverted block: alternating depthwise and pointwise convolutions.

    Maps (batch, in_channels, height, width) to the same shape.

    Args:
        in_channels: Number of input and output channels. The hidden width is twice that.
        large_kernel: Whether the middle depthwise convolution is a re-parameterised 7x7, not a 3x3.
        residual: Whether the input is added to the output.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation layers.
    """

    def __init__(
        self,
        in_channels: int,
        large_kernel: bool = False,
        residual: bool = True,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
    ) -> None:
        super().__init__()
        unit = partial(ConvUnit, norm_cfg=norm_cfg, act_cfg=act_cfg)
        hidden_channels = 2 * in_channels
        self.residual = residual
        self.spatial_in = unit(in_channels, in_channels, 3, depthwise=True)
        self.expand = unit(in_channels, hidden_channels)
        self.spatial_mid = (
            LargeKernel(hidden_channels, norm_cfg, act_cfg)
            if large_kernel
            else unit(hidden_channels, hidden_channels, 3, depthwise=True)
        )
        self.project = unit(hidden_channels, in_channels)
        self.spatial_out = unit(in_channels, in_channels, 3, depthwise=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.spatial_out(self.project(self.spatial_mid(self.expand(self.spatial_in(x)))))
        return x + y if self.residual else y
