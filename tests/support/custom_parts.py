"""A user's module, with a custom block, plugin and loss."""

import torch
from mmdet.models.losses import GIoULoss
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import nn


@MODELS.register_module()
class CustomBlock(nn.Sequential):
    def __init__(self, in_channels, out_channels):
        super().__init__(nn.ReLU(inplace=True), nn.Conv2d(in_channels, out_channels, 3, padding=1))


@MODELS.register_module()
class CustomGate(BaseModule):
    """A residual convolution that is initialised to the identity."""

    def __init__(self, in_channels):
        super().__init__(init_cfg=dict(type="Constant", layer="Conv2d", val=0))
        self.conv = nn.Conv2d(in_channels, in_channels, 1)

    def forward(self, x):
        return x + self.conv(x)


@MODELS.register_module()
class CustomLoss(GIoULoss):
    def __init__(self):
        super().__init__()
        self.register_buffer("sample_count", torch.zeros(()))
