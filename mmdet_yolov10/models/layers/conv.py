"""The convolution, normalisation and activation unit that all layers are built from."""

import torch
from mmcv.cnn import build_activation_layer, build_norm_layer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..fuse import Fusable

NORM_CFG = dict(type="BN", eps=1e-3, momentum=0.03)
ACT_CFG = dict(type="SiLU")  # not in place, for which autograd would copy the input


class ConvUnit(Fusable):
    """A bias-free convolution with "same" padding, then normalisation and activation.

    Unlike mmcv's ConvModule, it keeps PyTorch's initialisation, which the training recipe assumes.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Odd kernel side.
        stride: Stride of the convolution.
        depthwise: Whether the convolution has one group per input channel.
        norm_cfg: Config of the normalisation layer.
        act_cfg: Config of the activation layer, or None for no activation.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        depthwise: bool = False,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict | None = ACT_CFG,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding=kernel_size // 2,
            groups=in_channels if depthwise else 1,
            bias=False,
        )
        self.norm: nn.Module = build_norm_layer(norm_cfg, out_channels)[1]
        self.act: nn.Module = build_activation_layer(act_cfg) if act_cfg else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_norm_act(self.conv(x))

    def apply_norm_act(self, x: Tensor) -> Tensor:
        """Returns the normalised and activated form of the convolution's output `x`."""
        return self.act(self.norm(x))

    @property
    def is_foldable(self) -> bool:
        """Whether the normalisation can be folded into the convolution's weights."""
        return isinstance(self.norm, _BatchNorm) and self.norm.track_running_stats

    @torch.no_grad()
    def fuse(self) -> None:
        if self.is_foldable:
            self.conv = fuse_conv_bn_eval(self.conv, self.norm)  # type: ignore[arg-type]
            self.norm = nn.Identity()
        if isinstance(self.act, nn.SiLU):
            self.act.inplace = True
