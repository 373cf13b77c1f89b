"""Partial self-attention."""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from yolov10_runtime.errors import ConfigError

from .conv import ACT_CFG, NORM_CFG, ConvUnit


class Attention(nn.Module):
    """Multi-head self-attention over a feature map, with a depthwise positional encoding."""

    def __init__(self, channels: int, norm_cfg: dict = NORM_CFG) -> None:
        super().__init__()
        max_heads = max(1, channels // 64)
        self.num_heads = max(n for n in range(1, max_heads + 1) if channels % n == 0)
        self.value_size = channels // self.num_heads
        self.key_size = self.value_size // 2
        qkv_channels = channels + 2 * self.key_size * self.num_heads
        self.qkv = ConvUnit(channels, qkv_channels, norm_cfg=norm_cfg, act_cfg=None)
        self.position = ConvUnit(channels, channels, 3, 1, True, norm_cfg, act_cfg=None)
        self.project = ConvUnit(channels, channels, norm_cfg=norm_cfg, act_cfg=None)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        sizes = [self.key_size, self.key_size, self.value_size]
        qkv = self.qkv(x).permute(0, 2, 3, 1).reshape(batch, -1, self.num_heads, sum(sizes))
        query, key, value = qkv.transpose(1, 2).split(sizes, dim=-1)

        def merge_heads(heads: Tensor) -> Tensor:
            return heads.transpose(1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)

        context = self._attend(query, key, value)
        return self.project(merge_heads(context) + self.position(merge_heads(value)))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype = value.dtype
        if torch.jit.is_tracing():
            if dtype == torch.float16:  # an exported MatMul would overflow: q.k can exceed 65,504
                query, key, value = query.float(), key.float(), value.float()
        elif query.is_cpu:  # the fused CPU kernel needs equal sizes, and is twice as fast
            query, key = (F.pad(x, (0, self.value_size - self.key_size)) for x in (query, key))
        output = F.scaled_dot_product_attention(query, key, value, scale=self.key_size**-0.5)
        return output if output.dtype == dtype else output.to(dtype)


class AttentionBlock(nn.Module):
    """Attention and a feed-forward network, each with a residual connection."""

    def __init__(self, channels: int, norm_cfg: dict, act_cfg: dict) -> None:
        super().__init__()
        self.attention = Attention(channels, norm_cfg)
        self.ffn = nn.Sequential(
            ConvUnit(channels, 2 * channels, norm_cfg=norm_cfg, act_cfg=act_cfg),
            ConvUnit(2 * channels, channels, norm_cfg=norm_cfg, act_cfg=None),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.ffn(x)


@MODELS.register_module()
class PSA(nn.Module):
    """Partial self-attention: attention blocks on half of the channels.

    Maps (batch, in_channels, height, width) to the same shape.

    Args:
        in_channels: Number of input and output channels; at least 4.
        num_blocks: Number of attention blocks.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation layers.
    """

    def __init__(
        self,
        in_channels: int,
        num_blocks: int = 1,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
    ) -> None:
        super().__init__()
        if in_channels < 4:
            raise ConfigError(f"PSA: in_channels must be at least 4, got {in_channels}.")
        self.half_width = half = in_channels // 2
        self.entry = ConvUnit(in_channels, 2 * half, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.blocks = nn.Sequential(
            *(AttentionBlock(half, norm_cfg, act_cfg) for _ in range(num_blocks))
        )
        self.merge = ConvUnit(2 * half, in_channels, norm_cfg=norm_cfg, act_cfg=act_cfg)

    def forward(self, x: Tensor) -> Tensor:
        bypass, attended = self.entry(x).split([self.half_width] * 2, dim=1)
        return self.merge(torch.cat([bypass, self.blocks(attended)], 1))
