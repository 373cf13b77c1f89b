"""Fast spatial pyramid pooling."""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from .conv import ACT_CFG, NORM_CFG, ConvUnit


@MODELS.register_module()
class SPPF(nn.Module):
    """Fast spatial pyramid pooling: three chained 5x5 max-pools, merged with their input.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels; `in_channels` by default.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation layers.
        linear: Whether the first convolution has no activation, as in some Ultralytics 8.4
            releases.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
        linear: bool = False,
    ) -> None:
        super().__init__()
        half, width = in_channels // 2, out_channels or in_channels
        self.reduce = ConvUnit(
            in_channels, half, norm_cfg=norm_cfg, act_cfg=None if linear else act_cfg
        )
        self.merge = ConvUnit(4 * half, width, norm_cfg=norm_cfg, act_cfg=act_cfg)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.reduce(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, stride=1, padding=2))
        return self.merge(torch.cat(parts, 1))
