"""The YOLOv10 backbone."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from yolov10_runtime.errors import ConfigError, WeightsError

from ..weights import normalization
from ..weights.checkpoint import LINEAR_SPPF
from .layers import ACT_CFG, NORM_CFG, PSA, SPPF, C2f, ConvUnit, build_downsample, build_plugins
from .pretrained import StrictlyPretrained
from .scaling import expand_per_stage, scale_depth, scale_width

_BASE_WIDTHS = (64, 128, 256, 512, 1024)
_BASE_DEPTHS = (3, 6, 6, 3)


@MODELS.register_module()
class YOLOv10Backbone(StrictlyPretrained):
    """A stem (stage 0, stride 2) and four stages (strides 4 to 32). The defaults are scale N.

    Maps images (batch, 3, height, width) to a tuple of feature maps, one per `out_indices` entry.
    It refuses weights that were trained with another input normalisation than its detector's.

    Args:
        deepen_factor: Multiplier of the number of blocks in each stage.
        widen_factor: Multiplier of the number of channels.
        max_channels: Upper limit of a stage's channels, applied before `widen_factor`.
        blocks: 'bottleneck', 'cib' or a registry config; one value, or one for each of stages 1 to
            4.
        downsample: 'conv' or 'scdown'; one value, or one for each of stages 1 to 4.
        large_kernel: Whether CIBs use the 7x7 kernel.
        num_psa_blocks: Number of attention blocks at the end of stage 4; 0 omits PSA.
        out_indices: The stages to return, in ascending order. Later stages are not built.
        frozen_stages: Stages up to and including this index do not train; -1 freezes none.
        norm_eval: Whether BatchNorm layers stay in eval mode during training.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation layers.
        init_cfg: Initialisation config. `Pretrained` also accepts a whole detector's weights.
        plugins: Dicts of `cfg` and `stages`, as in ResNet. Each plugin runs after its stages.
        linear_sppf: Whether SPPF's first convolution has no activation. It must match the weights;
            `resolve` sets it from them.
    """

    checkpoint_prefix = "backbone"

    def __init__(
        self,
        deepen_factor: float = 0.33,
        widen_factor: float = 0.25,
        max_channels: int = 1024,
        blocks: str | dict | Sequence[str | dict] = "bottleneck",
        downsample: str | Sequence[str] = ("conv", "conv", "scdown", "scdown"),
        large_kernel: bool = False,
        num_psa_blocks: int = 1,
        out_indices: Sequence[int] = (2, 3, 4),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
        init_cfg: dict | list[dict] | None = None,
        plugins: Sequence[dict] | None = None,
        linear_sppf: bool = False,
    ) -> None:
        super().__init__(init_cfg)
        if not out_indices or list(out_indices) != sorted(set(out_indices) & set(range(5))):
            raise ConfigError(f"out_indices must be ascending values in [0, 4], got {out_indices}.")
        if frozen_stages not in range(-1, 5):
            raise ConfigError(f"frozen_stages must be in [-1, 4], got {frozen_stages}.")
        widths = [scale_width(base, widen_factor, max_channels) for base in _BASE_WIDTHS]
        self.out_indices = tuple(out_indices)
        self.out_channels = [widths[index] for index in out_indices]
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.linear_sppf = linear_sppf
        self.input_normalization: dict | None = None  # see patches/preprocessor_binding.py

        layer_cfg: dict[str, Any] = dict(norm_cfg=norm_cfg, act_cfg=act_cfg)
        blocks = expand_per_stage(blocks, 4, "YOLOv10Backbone's blocks")
        downsample = expand_per_stage(downsample, 4, "YOLOv10Backbone's downsample")
        self.stem = ConvUnit(3, widths[0], 3, 2, **layer_cfg)
        # Stages past the last output would get no gradient, which DDP refuses.
        for i in range(self.out_indices[-1]):
            width, depth = widths[i + 1], scale_depth(_BASE_DEPTHS[i], deepen_factor)
            layers = OrderedDict(
                downsample=build_downsample(downsample[i], widths[i], width, **layer_cfg),
                csp=C2f(width, width, depth, blocks[i], True, large_kernel, **layer_cfg),
            )
            if i == 3:
                layers["sppf"] = SPPF(width, linear=linear_sppf, **layer_cfg)
                if num_psa_blocks:
                    layers["psa"] = PSA(width, num_psa_blocks, **layer_cfg)
            if plugin_layers := build_plugins(plugins, i, 4, width):
                layers["plugins"] = plugin_layers
            self.add_module(f"stage{i + 1}", nn.Sequential(layers))
        self._register_state_dict_hook(_record_metadata)
        self.train()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        outputs = []
        for index, stage in enumerate(self.children()):
            x = stage(x)
            if index in self.out_indices:
                outputs.append(x)
        return tuple(outputs)

    def train(self, mode: bool = True) -> "YOLOv10Backbone":
        super().train(mode)
        for stage in list(self.children())[: self.frozen_stages + 1]:
            stage.eval().requires_grad_(False)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def bind_yolov10_preprocessor(self, preprocessor: nn.Module) -> None:
        """Records the input normalisation of the first detector that takes this backbone."""
        if self.input_normalization is None:
            self.input_normalization = normalization.get_normalization(preprocessor)

    def get_unbuilt_prefixes(self) -> tuple[str, ...]:
        return tuple(f"stage{index}." for index in range(self.out_indices[-1] + 1, 5))

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, local_metadata: dict, *args: Any, **kwargs: Any
    ) -> None:
        normalization.validate_normalization(
            local_metadata.get(normalization.KEY), self.input_normalization
        )
        is_linear = local_metadata.get(LINEAR_SPPF, self.linear_sppf)
        if is_linear != self.linear_sppf and hasattr(self, "stage4"):
            raise WeightsError(
                f"These weights were trained with linear_sppf={is_linear}, but the backbone has "
                f"linear_sppf={self.linear_sppf}. Set model.backbone.linear_sppf={is_linear}."
            )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)


def _record_metadata(
    backbone: YOLOv10Backbone, state_dict: dict, prefix: str, local_metadata: dict
) -> None:
    """Stores the settings that no tensor reveals in the state dict's metadata."""
    local_metadata[normalization.KEY] = backbone.input_normalization
    local_metadata[LINEAR_SPPF] = backbone.linear_sppf
