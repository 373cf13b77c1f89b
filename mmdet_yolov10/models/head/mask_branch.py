"""The layers that turn the neck's features into mask prototypes and coefficients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import ConvUnit

_HIDDEN_CHANNELS = 128
_OUTPUT_GAIN = 0.1  # so that the first masks are near 0.5 everywhere


class PrototypeNetwork(nn.Module):
    """Merges all levels, and outputs the prototypes at twice the finest level's resolution."""

    def __init__(
        self, in_channels: Sequence[int], channels: int, count: int, norm_cfg: dict, act_cfg: dict
    ) -> None:
        super().__init__()
        unit = partial(ConvUnit, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.laterals = nn.ModuleList(unit(width, channels) for width in in_channels)
        self.layers = nn.Sequential(
            unit(channels, channels, 3, depthwise=True),
            unit(channels, channels),
            nn.Conv2d(channels, 4 * count, 1),
            nn.PixelShuffle(2),
        )

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Returns (batch, count, 2 * height, 2 * width), given one map per level, finest first."""
        *finer, merged = (lateral(feature) for lateral, feature in zip(self.laterals, features))
        for level in reversed(finer):
            merged = level + F.interpolate(merged, level.shape[2:])
        return self.layers(merged)


class CoefficientTower(nn.Module):
    """Maps one anchor's features to its mask coefficients, so it runs on any set of anchors.

    All levels share the layers after the first, which then learn from every object.
    """

    def __init__(self, in_channels: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(n, _HIDDEN_CHANNELS) for n in in_channels)
        output = nn.Linear(_HIDDEN_CHANNELS, out_channels)
        with torch.no_grad():
            output.weight *= _OUTPUT_GAIN
        self.layers = nn.Sequential(
            nn.LayerNorm(_HIDDEN_CHANNELS),
            nn.SiLU(),
            nn.Linear(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS),
            nn.LayerNorm(_HIDDEN_CHANNELS),
            nn.SiLU(),
            output,
        )


class MaskBranch(nn.Module):
    """The prototypes, and a CoefficientTower for each of `group_count` class groups.

    DualAssignMaskHead documents the other arguments.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        group_count: int,
        channels: int,
        num_prototypes: int,
        grid_size: int,
        norm_cfg: dict,
        act_cfg: dict,
    ) -> None:
        super().__init__()
        self.prototypes = PrototypeNetwork(in_channels, channels, num_prototypes, norm_cfg, act_cfg)
        self.num_prototypes, self.coefficient_count = num_prototypes, num_prototypes + grid_size**2
        self.groups = nn.ModuleList(
            CoefficientTower(in_channels, self.coefficient_count) for _ in range(group_count)
        )
        self.level_count = len(in_channels)

    def compute_prototypes(self, features: Sequence[Tensor]) -> Tensor:
        """Returns (batch, K, height, width), given the features of each level or of each tower."""
        return self.prototypes(features[: self.level_count])

    def compute_coefficients(self, vectors: Tensor, tower_index: int) -> Tensor:
        """Returns the (..., coefficients) of (..., channels) features of one box tower's level."""
        group, level = divmod(tower_index, self.level_count)
        tower: Any = self.groups[group]
        projection = tower.projections[level]
        return tower.layers(projection(vectors.to(projection.weight.dtype)))

    def compute_dense_coefficients(self, features: Sequence[Tensor]) -> Tensor:
        """Returns (batch, anchors, coefficients) for every anchor of each tower's features."""
        levels = (feature.flatten(2).transpose(1, 2) for feature in features)
        return torch.cat([self.compute_coefficients(x, i) for i, x in enumerate(levels)], 1)

    def select_coefficients(self, features: Sequence[Tensor], anchor_indices: Tensor) -> Tensor:
        """Returns (batch, k, coefficients) for (batch, k) indices into those anchors only."""
        parts, start = [], 0
        for index, feature in enumerate(features):
            vectors = feature.flatten(2).transpose(1, 2)
            rows = (anchor_indices - start)[..., None]
            is_on_level = (rows >= 0) & (rows < vectors.shape[1])
            vectors = vectors.gather(1, (rows * is_on_level).expand(-1, -1, int(vectors.shape[2])))
            parts.append(self.compute_coefficients(vectors, index).float() * is_on_level)
            start = start + feature.shape[2] * feature.shape[3]
        return sum(parts[1:], parts[0])
