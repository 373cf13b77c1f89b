"""Computes the widths, depths and per-stage arguments of a model scale."""

import math
from typing import Any

from yolov10_runtime.errors import ConfigError


def scale_width(base: int, widen_factor: float, max_channels: int) -> int:
    """Returns `min(base, max_channels) * widen_factor` channels, rounded up to a multiple of 8."""
    return math.ceil(min(base, max_channels) * widen_factor / 8) * 8


def scale_depth(base: int, deepen_factor: float) -> int:
    """Returns the block count `base * deepen_factor`, rounded, and at least 1."""
    return max(round(base * deepen_factor), 1)


def expand_per_stage(value: Any, count: int, name: str) -> list:
    """Returns `value` as a list of `count` entries; a single string or dict is repeated.

    Raises:
        ConfigError: If `value` is a sequence of another length. The message calls it `name`.
    """
    if isinstance(value, str | dict):
        return [value] * count
    if len(value) != count:
        raise ConfigError(
            f"{name} has {len(value)} entries, but there are {count} such stages. "
            "Give one value per stage, or a single value for all."
        )
    return list(value)
