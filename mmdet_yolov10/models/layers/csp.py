"""The cross-stage partial block C2f, which is the body of every stage."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from yolov10_runtime.errors import ConfigError

from .cib import CIB
from .conv import ACT_CFG, NORM_CFG, ConvUnit
from .custom import build_block


class Bottleneck(nn.Module):
    """Two 3x3 convolutions, with an optional residual connection."""

    def __init__(self, channels: int, residual: bool, norm_cfg: dict, act_cfg: dict) -> None:
        super().__init__()
        self.residual = residual
        self.first = ConvUnit(channels, channels, 3, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.second = ConvUnit(channels, channels, 3, norm_cfg=norm_cfg, act_cfg=act_cfg)

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.residual else y


@MODELS.register_module()
class C2f(nn.Module):
    """Runs a chain of blocks on half the channels and merges every intermediate output.

    Maps (batch, in_channels, height, width) to (batch, out_channels, height, width).

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels; `in_channels` by default.
        num_blocks: Number of blocks in the chain.
        block: 'bottleneck', 'cib', or a registry config, which is built with `in_channels` and, if
            its class accepts it, `out_channels`.
        residual: Whether bottlenecks have a residual connection. CIBs always have one.
        large_kernel: Whether CIBs use the 7x7 kernel.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation layers.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        num_blocks: int = 1,
        block: str | dict = "bottleneck",
        residual: bool = True,
        large_kernel: bool = False,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
    ) -> None:
        super().__init__()
        if not isinstance(block, dict) and block not in ("bottleneck", "cib"):
            raise ConfigError(
                f"C2f: block must be 'bottleneck', 'cib' or dict(type=...), got {block!r}."
            )
        out_channels = out_channels or in_channels
        hidden_channels = out_channels // 2
        self.entry = ConvUnit(in_channels, 2 * hidden_channels, norm_cfg=norm_cfg, act_cfg=act_cfg)

        def create_block() -> nn.Module:
            if isinstance(block, dict):
                return build_block(block, hidden_channels)
            if block == "cib":
                return CIB(hidden_channels, large_kernel, True, norm_cfg, act_cfg)
            return Bottleneck(hidden_channels, residual, norm_cfg, act_cfg)

        self.blocks = nn.ModuleList(create_block() for _ in range(num_blocks))
        concat_channels = (2 + num_blocks) * hidden_channels
        self.merge = ConvUnit(concat_channels, out_channels, norm_cfg=norm_cfg, act_cfg=act_cfg)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_blocks(self.entry(x))

    def forward_blocks(self, x: Tensor) -> Tensor:
        """Returns the layer's output, given the output `x` of `self.entry`."""
        hidden_channels = self.entry.conv.out_channels // 2
        # Slicing copies less, but its gradient is a full-size tensor, so training uses split.
        if self.training:
            parts = list(x.split(hidden_channels, 1))
            y = parts[1].contiguous(memory_format=torch.channels_last)
        else:
            parts, y = [x], x[:, hidden_channels:]
        for block in self.blocks:
            # A custom block may modify its input in place.
            y = block(y if type(block) in (Bottleneck, CIB) else y.clone())
            parts.append(y)
        return self.merge(torch.cat(parts, 1))
