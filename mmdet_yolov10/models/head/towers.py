"""One branch of the head: a box tower and a class tower on every level."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.postprocess.sparse_towers import run_tower_by_patch

from ...weights.class_groups import ABSENT_LOGIT
from ..layers import ConvUnit
from .boxes import NUM_BINS, decode_dfl_distances


class BranchOutput(NamedTuple):
    """The raw outputs of one branch."""

    cls_logits: list[Tensor]  # (batch, classes, height, width) for each level
    box_logits: list[Tensor]  # (batch, 64, height, width) for each level


class BoxTower(nn.Sequential):
    """Two 3x3 ConvUnits and a 1x1 convolution that outputs one level's DFL logits."""

    def decode_patches(self, patches: Tensor, inside: Tensor) -> Tensor:
        """Runs the tower on feature patches, without padding.

        Args:
            patches: (n, height + 4, width + 4, channels) features, with a margin of two anchors.
            inside: (n, height + 2, width + 2, 1) mask that is 0 outside the feature map. It zeroes
                the hidden layer there, as the dense tower's padding does.

        Returns:
            (n, height, width, 4) left, top, right and bottom distances in strides.
        """
        first, second, predictor = self
        hidden = _run_without_padding(first, patches.permute(0, 3, 1, 2))
        hidden = _run_without_padding(second, hidden * inside.permute(0, 3, 1, 2))
        return decode_dfl_distances(predictor(hidden).permute(0, 2, 3, 1))

    def decode_anchors(self, feature: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Returns (n, 4) distances in strides at anchors (y, x) of an (h, w, channels) map."""

        def run_tower(patches: np.ndarray, inside: np.ndarray) -> np.ndarray:
            return self.decode_patches(torch.from_numpy(patches), torch.from_numpy(inside)).numpy()

        return run_tower_by_patch(run_tower, feature, y, x)

    @property
    def is_local(self) -> bool:
        """Whether the tower can run on patches; GroupNorm, for example, needs the whole map."""
        norms = [unit.norm for unit in self if isinstance(unit, ConvUnit)]
        return all(
            isinstance(norm, nn.Identity)
            or (isinstance(norm, _BatchNorm) and norm.track_running_stats and not norm.training)
            for norm in norms
        )


def _run_without_padding(unit: nn.Module, x: Tensor) -> Tensor:
    assert isinstance(unit, ConvUnit)
    return unit.act(unit.norm(F.conv2d(x, unit.conv.weight, unit.conv.bias)))


class Branch(nn.Module):
    """A box tower and a class tower for each entry of `in_channels` and `strides`.

    `tower_classes` is a (towers, classes) mask of the classes that each tower detects.
    DualAssignHead documents the other arguments.
    """

    def __init__(
        self,
        tower_classes: np.ndarray,
        in_channels: Sequence[int],
        strides: Sequence[int],
        box_channels: int,
        cls_channels: int,
        cls_tower: str,
        norm_cfg: dict,
        act_cfg: dict,
    ) -> None:
        super().__init__()
        if cls_tower not in ("light", "plain"):
            raise ConfigError(f"cls_tower is {cls_tower!r}; use 'light' or 'plain'.")
        self.class_count = tower_classes.shape[1]
        unit = partial(ConvUnit, norm_cfg=norm_cfg, act_cfg=act_cfg)

        def build_cls_layers(width: int) -> list[ConvUnit]:
            if cls_tower == "plain":
                return [unit(width, cls_channels, 3)]
            return [unit(width, width, 3, depthwise=True), unit(width, cls_channels)]

        self.box_towers = nn.ModuleList(
            BoxTower(
                unit(width, box_channels, 3),
                unit(box_channels, box_channels, 3),
                _build_predictor(box_channels, 4 * NUM_BINS, bias=1.0),
            )
            for width in in_channels
        )
        self.cls_towers = nn.ModuleList(
            nn.Sequential(
                *build_cls_layers(width),
                *build_cls_layers(cls_channels),
                _build_class_predictor(cls_channels, is_detected, stride),
            )
            for width, stride, is_detected in zip(in_channels, strides, tower_classes)
        )

    def classify(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Returns each class tower's (batch, classes, height, width) logits, given its features."""
        return [tower(feature) for tower, feature in zip(self.cls_towers, features, strict=True)]

    def forward(
        self, features: Sequence[Tensor], indices: Sequence[int] | None = None
    ) -> BranchOutput:
        """Runs the towers at `indices`, or else all. `features` has one map for every tower."""
        indices = range(len(self.box_towers)) if indices is None else indices
        boxes = [self.box_towers[index](features[index]) for index in indices]
        return BranchOutput([self.cls_towers[index](features[index]) for index in indices], boxes)


@torch.no_grad()
def _build_class_predictor(in_channels: int, is_detected: np.ndarray, stride: int) -> nn.Conv2d:
    # The prior is five objects in a 640x640 image.
    prior = math.log(5 / int(is_detected.sum()) / (640 / stride) ** 2)
    conv, absent = _build_predictor(in_channels, len(is_detected), prior), ~is_detected
    assert conv.bias is not None
    if absent.any():
        conv.weight[absent], conv.bias[absent] = 0, ABSENT_LOGIT
    return conv


def _build_predictor(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 1)
    assert conv.bias is not None
    nn.init.constant_(conv.bias, bias)
    return conv
