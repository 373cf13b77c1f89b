"""The intrinsic rank of each stage: the normalized numerical rank of its last convolution."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yolov10_runtime.errors import ConfigError

from ..evaluation.plots.charts import create_chart, save_table
from ..models import CIB, C2f


def get_stages(model: Any) -> dict[int, tuple[str, C2f]]:
    """Returns {number: (module name, module)}: the backbone's stages from 1, then the neck's."""
    stages = [(name, module) for name, module in model.named_modules() if isinstance(module, C2f)]
    if not stages:
        raise ConfigError("This model has no YOLOv10 stages.")
    return dict(enumerate(stages, 1))


def compute_intrinsic_rank(weight: Tensor) -> float:
    """Returns the count of singular values above half the largest, divided by C_out.

    Args:
        weight: A (C_out, C_in, H, W) convolution kernel.
    """
    values = torch.linalg.svdvals(weight.detach().double().flatten(1))
    return int((values > values[0] / 2).sum()) / len(weight)


def compute_stage_ranks(model: Any) -> dict[int, float]:
    """Returns the intrinsic rank, in [0, 1], of each stage of `get_stages` by its number."""
    ranks = {}
    for number, (_, stage) in get_stages(model).items():
        block: Any = stage.blocks[-1]
        # A depthwise kernel's rank is uninformative, so a CIB's last 1x1 is used.
        layers = (block.project if isinstance(block, CIB) else block).modules()
        if convolutions := [layer for layer in layers if isinstance(layer, torch.nn.Conv2d)]:
            ranks[number] = compute_intrinsic_rank(convolutions[-1].weight)
    return ranks


def write_report(model: Any, directory: Path) -> str:
    """Writes rank.csv and rank.png to `directory`, and returns the table as text."""
    ranks = compute_stage_ranks(model)
    with create_chart(directory / "rank.png", 6, 4) as axes:
        axes.bar_label(axes.bar(list(ranks), list(ranks.values())), fmt="%.2f")
        axes.set(xlabel="stage", ylabel="intrinsic rank", xticks=list(ranks))
    rows = [
        [number, name, type(stage.blocks[-1]).__name__, ranks[number]]
        for number, (name, stage) in get_stages(model).items()
        if number in ranks
    ]
    return save_table(directory / "rank.csv", [["stage", "module", "block", "rank"], *rows])
