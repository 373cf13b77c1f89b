"""The YOLOv10 path-aggregation neck."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from yolov10_runtime.errors import ConfigError

from .contracts import validate_channels
from .fuse import Fusable, has_hooks
from .layers import ACT_CFG, NORM_CFG, C2f, ConvUnit, build_downsample, build_plugins
from .pretrained import StrictlyPretrained
from .scaling import expand_per_stage, scale_depth


@MODELS.register_module()
class YOLOv10PAFPN(StrictlyPretrained, Fusable):
    """A path-aggregation FPN: a top-down path, then a bottom-up path.

    Takes two or more feature maps, finest first and each at twice the stride of the previous one,
    and returns a tuple of `num_outs` maps.

    Args:
        in_channels: Number of channels of each input level.
        widths: Number of channels inside the neck at each input level; `in_channels` by default.
        out_channels: If given, a 1x1 convolution maps every output to this number of channels.
        num_outs: Number of output levels. Those beyond the inputs are coarser levels.
        deepen_factor: Multiplier of the number of blocks in each stage.
        top_down_blocks: 'bottleneck', 'cib' or a registry config; one value, or one for each
            top-down stage in execution order.
        bottom_up_blocks: The same for the bottom-up stages.
        downsample: 'conv' or 'scdown'; one value, or one for each bottom-up stage. By default the
            first is 'conv' and the others are 'scdown'.
        large_kernel: Whether CIBs use the 7x7 kernel.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation layers.
        init_cfg: Initialisation config. `Pretrained` also accepts a whole detector's weights.
        plugins: Dicts of `cfg` and `stages`, as in ResNet. `stages` has one entry per stage,
            top-down stages first, or one per output.
    """

    checkpoint_prefix = "neck"

    def __init__(
        self,
        in_channels: Sequence[int],
        widths: Sequence[int] | None = None,
        out_channels: int | None = None,
        num_outs: int | None = None,
        deepen_factor: float = 0.33,
        top_down_blocks: str | dict | Sequence[str | dict] = "bottleneck",
        bottom_up_blocks: str | dict | Sequence[str | dict] = "bottleneck",
        downsample: str | Sequence[str] | None = None,
        large_kernel: bool = False,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
        init_cfg: dict | list[dict] | None = None,
        plugins: Sequence[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.in_channels, self._upsample_last = list(in_channels), False
        level_count, widths = len(in_channels), list(widths or in_channels)
        num_outs = num_outs or level_count
        if not 2 <= level_count == len(widths) <= num_outs:
            raise ConfigError(
                f"YOLOv10PAFPN has in_channels={self.in_channels}, widths={widths} and "
                f"num_outs={num_outs}. It needs two or more inputs, a width and an output for each."
            )
        widths += widths[-1:] * (num_outs - level_count)
        self.out_channels = [out_channels] * num_outs if out_channels else widths
        if downsample is None:
            downsample = ["conv", *["scdown"] * (num_outs - 2)]
        downsample = expand_per_stage(downsample, num_outs - 1, "YOLOv10PAFPN's downsample")
        down_blocks = expand_per_stage(
            top_down_blocks, level_count - 1, "YOLOv10PAFPN's top_down_blocks"
        )
        up_blocks = expand_per_stage(
            bottom_up_blocks, num_outs - 1, "YOLOv10PAFPN's bottom_up_blocks"
        )

        layer_cfg: dict[str, Any] = dict(norm_cfg=norm_cfg, act_cfg=act_cfg)
        depth = scale_depth(3, deepen_factor)
        stage: Any = partial(
            C2f, num_blocks=depth, residual=False, large_kernel=large_kernel, **layer_cfg
        )
        # The top-down path's output channels at each level; 0 for the extra levels.
        lateral = [*widths[: level_count - 1], in_channels[-1], *[0] * (num_outs - level_count)]
        self.top_down = nn.ModuleList(
            stage(lateral[i + 1] + in_channels[i], out_channels=widths[i], block=block)
            for i, block in zip(reversed(range(level_count - 1)), down_blocks)
        )
        self.downsample = nn.ModuleList(
            build_downsample(layer_type, width, width, **layer_cfg)
            for layer_type, width in zip(downsample, widths)
        )
        self.bottom_up = nn.ModuleList(
            stage(widths[i] + lateral[i + 1], widths[i + 1], block=block)
            for i, block in enumerate(up_blocks)
        )
        self.equalise = nn.ModuleList(
            ConvUnit(width, out_channels, **layer_cfg) if out_channels else nn.Identity()
            for width in widths
        )
        stages: list = [*self.top_down, *self.bottom_up]
        plugins = [_expand_plugin_stages(plugin, num_outs, len(stages)) for plugin in plugins or ()]
        self.plugins = nn.ModuleList(
            build_plugins(plugins, i, len(stages), stage.merge.conv.out_channels)
            for i, stage in enumerate(stages)
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not torch.jit.is_tracing():
            self._validate_inputs(inputs)
        lateral, plugins = [inputs[-1]], iter(self.plugins)
        for stage, finer in zip(self.top_down, inputs[-2::-1]):
            lateral.insert(0, next(plugins)(self._run_top_down_stage(stage, lateral[0], finer)))
        outputs = [lateral[0]]
        for level, (downsample, stage) in enumerate(zip(self.downsample, self.bottom_up), 1):
            parts = [downsample(outputs[-1]), *lateral[level : level + 1]]
            outputs.append(next(plugins)(stage(torch.cat(parts, 1))))
        return tuple(equalise(output) for equalise, output in zip(self.equalise, outputs))

    def rearrange(self) -> None:
        self._upsample_last = True

    def _run_top_down_stage(self, stage: Any, coarse: Tensor, finer: Tensor) -> Tensor:
        bypassed = (stage, stage.entry, stage.entry.conv)
        if not (self._upsample_last or self.training) or has_hooks(*bypassed):
            return stage(torch.cat([_upsample_to(coarse, finer), finer], 1))
        # A 1x1 convolution commutes with nearest upsampling, and costs a quarter before it.
        conv, width = stage.entry.conv, int(coarse.shape[1])
        upsampled = _upsample_to(F.conv2d(coarse, conv.weight[:, :width]), finer)
        merged = F.conv2d(finer, conv.weight[:, width:], conv.bias) + upsampled
        return stage.forward_blocks(stage.entry.apply_norm_act(merged))

    def _validate_inputs(self, inputs: Sequence[Tensor]) -> None:
        validate_channels(inputs, self.in_channels, "The neck YOLOv10PAFPN", "the backbone")
        sizes = [tuple(feature.shape[2:]) for feature in inputs]
        if any(coarse != ((h + 1) // 2, (w + 1) // 2) for (h, w), coarse in pairwise(sizes)):
            raise ConfigError(
                "The neck YOLOv10PAFPN needs each level at twice the stride of the one before, "
                f"but the backbone outputs maps of sizes {sizes}."
            )


def _expand_plugin_stages(plugin: dict, num_outs: int, num_stages: int) -> dict:
    """Converts `stages` from one entry per output to one per stage, of which outputs are last."""
    if len(plugin.get("stages") or ()) != num_outs:
        return plugin
    return dict(plugin, stages=[*[False] * (num_stages - num_outs), *plugin["stages"]])


def _upsample_to(coarse: Tensor, finer: Tensor) -> Tensor:
    upsampled = F.interpolate(coarse, scale_factor=2.0, mode="nearest")
    if torch.jit.is_tracing() or upsampled.shape[2:] == finer.shape[2:]:
        return upsampled
    return upsampled[:, :, : finer.shape[2], : finer.shape[3]]
