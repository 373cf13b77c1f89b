"""The letterbox and its inverse as tensor operations, around a dense graph."""

from typing import Any

import torch
from torch import Tensor, nn

from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.geometry.letterbox import PAD_VALUE


def _get_reduction_factor(sizes: Tensor, scaled_sizes: Tensor) -> Tensor:
    """The runtime's `get_reduction_factor` for any input size, as a float scalar."""
    source_side, target_side = sizes.max(), scaled_sizes.max()
    powers = torch.tensor([2.0**exponent for exponent in range(1, 24)])
    is_usable = (powers * target_side <= source_side) & (source_side > 2 * target_side)
    return (powers * is_usable.float()).max().clamp(min=1)


def _resample_rows(image: Tensor, row_count: Tensor, centres: Tensor, factor: Tensor) -> Tensor:
    """Averages each `factor` rows of (n, row_count, w, 3), and interpolates at `centres`.

    `centres` are in source pixels from the top edge. Returns floats, (n, len(centres), w, 3).
    """
    block_count: Any = (row_count / factor).ceil()
    block_size: Any = factor
    rows = torch.arange(block_count)[:, None] * factor + torch.arange(block_size)
    blocks = image[:, torch.minimum(rows, row_count - 1).long()].float().sum(2)
    positions = (centres / factor - 0.5).clamp(min=0)
    low = positions.floor()
    upper, lower = (
        blocks.index_select(1, torch.minimum(row, block_count - 1).long()) for row in (low, low + 1)
    )
    return (upper + (lower - upper) * (positions - low)[:, None, None]) / factor


class _Letterbox(nn.Module):
    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.imgsz, self.tile, self.stride = info.imgsz, info.tile, info.stride

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the network's input, and the size, scale and offset, each as (x, y, x, y)."""
        sizes = torch._shape_as_tensor(image)[1:3].float()
        scaled_sizes = (sizes * self.imgsz / (self.tile or sizes.max())).round().clamp(min=1)
        padded: Any = (scaled_sizes / self.stride).ceil() * self.stride
        padded = padded if self.tile else torch.tensor([self.imgsz] * 2).float()
        offsets = ((padded - scaled_sizes) / 2).floor()
        factor = _get_reduction_factor(sizes, scaled_sizes)
        pixels, inside = image, []
        for axis in (0, 1):
            indices = torch.arange(padded[axis] if self.tile else self.imgsz).float()
            indices = indices - offsets[axis]
            inside.append(((indices >= 0) & (indices < scaled_sizes[axis])).float())
            centres = (indices + 0.5) * sizes[axis] / scaled_sizes[axis]
            # Each pass resamples dimension 1, where gathering copies long runs, and transposes.
            pixels = _resample_rows(pixels, sizes[axis], centres, factor).transpose(1, 2)
        pixels = (pixels.permute(0, 3, 1, 2) - PAD_VALUE) * (
            inside[0][:, None] * inside[1]
        ) + PAD_VALUE
        corners = torch.tensor([1, 0, 1, 0])
        return pixels / 255, sizes[corners], (scaled_sizes / sizes)[corners], offsets[corners]


class _RestoreBoxes(nn.Module):
    def forward(self, boxes: Tensor, size: Tensor | None, scale: Tensor, offset: Tensor) -> Tensor:
        boxes = (boxes - offset) / scale
        return boxes if size is None else torch.minimum(boxes.clamp(min=0), size)


class EndToEndModel(nn.Module):
    """Wraps a DenseExportModel to take (n, h, w, 3) uint8 RGB and return boxes in its pixels."""

    def __init__(self, graph: nn.Module, info: ModelInfo) -> None:
        super().__init__()
        # IGNORED_NODE_PATTERNS matches these attribute names.
        self.letterbox, self.graph, self.undo_letterbox = _Letterbox(info), graph, _RestoreBoxes()
        self.has_masks = info.has_masks

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        pixels, *transform = self.letterbox(image)
        boxes, *others = self.graph(pixels)
        if self.has_masks:  # the prototypes also cover the padding
            others[-1] = self.undo_letterbox(others[-1], None, *transform[1:])
        return self.undo_letterbox(boxes, *transform), *others
