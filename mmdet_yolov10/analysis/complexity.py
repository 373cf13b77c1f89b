"""Parameters, convolution FLOPs and latency, of the training form and of the fused one."""

import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn

from yolov10_runtime.geometry.letterbox import validate_imgsz

from ..evaluation.plots.charts import create_chart, draw_named_bars, save_table
from ..models.fuse import create_fused_copy


def count_parameters(model: nn.Module) -> int:
    """Returns the number of scalar parameters, frozen ones included."""
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def count_convolution_flops(model: nn.Module, images: Tensor) -> int:
    """Returns the FLOPs of all `Conv2d` layers on (B, 3, H, W) `images`: two per multiply-add."""
    counts = []

    def record_flops(conv: nn.Conv2d, inputs: object, output: Tensor) -> None:
        counts.append(2 * output.numel() * conv.weight[0].numel())

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(record_flops))
        _run_forward(model, images)
    return sum(counts)


def _run_forward(model: nn.Module, images: Tensor) -> None:
    if hasattr(model, "roi_head"):  # its second stage depends on the proposals
        model.rpn_head(model.extract_feat(images))  # type: ignore[operator]
    else:
        model(images)


@torch.no_grad()
def measure_latency_ms(model: nn.Module, images: Tensor, repeat_count: int = 10) -> float:
    """Returns the median forward time on (B, 3, H, W) `images`, after two warm-up passes."""
    times = []
    for _ in range(2 + repeat_count):
        start = time.perf_counter()
        _run_forward(model, images)
        if images.is_cuda:
            torch.cuda.synchronize(images.device)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])


def write_report(models: Mapping[str, nn.Module], imgsz: int, device: str, directory: Path) -> str:
    """Writes complexity.csv and complexity.png, and returns the table as text.

    Args:
        models: The detectors by their display names.
        imgsz: The side of the square input, in pixels.
        device: The device on which latency is measured.
        directory: The output directory.
    """
    images = torch.rand(1, 3, validate_imgsz(imgsz), imgsz, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    rows: list[list] = []
    for name, model in models.items():
        model = model.to(device).eval()
        for form, network in (("training", model), ("fused", create_fused_copy(model))):
            flops = count_convolution_flops(network, images) / 1e9
            rows.append(
                [name, form, count_parameters(network), flops, measure_latency_ms(network, images)]
            )
    titles = ["parameters", "convolution GFLOPs", "forward ms"]
    with create_chart(directory / "complexity.png", 14, 1.5 + 0.3 * len(rows), columns=3) as panels:
        names = [f"{row[0]} {row[1]}" for row in rows]
        for column, (axes, title) in enumerate(zip(panels, titles), 2):
            draw_named_bars(axes, names, [row[column] for row in rows], title)
    return save_table(directory / "complexity.csv", [["model", "form", *titles], *rows])
