"""The tile scale and the whole-image pass as one end-to-end graph, and its PyTorch reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolov10_runtime.backends import Backend
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.geometry.letterbox import apply_letterbox, scale_and_pad
from yolov10_runtime.geometry.scales import compute_scale_masks, merge_scales
from yolov10_runtime.postprocess.selection import Detections, PostprocessConfig

from .end_to_end import EndToEndModel


def build_end_to_end_graph(graph: nn.Module, info: ModelInfo) -> nn.Module:
    """Wraps a DenseExportModel to map (n, h, w, 3) uint8 RGB to `info.max_det` detections."""
    if info.tile and info.whole_image_pass:
        return _TwoScaleGraph(graph, info)
    return EndToEndModel(graph, info)


class _TwoScaleGraph(nn.Module):
    def __init__(self, graph: nn.Module, info: ModelInfo) -> None:
        super().__init__()
        self.tiled = EndToEndModel(graph, info)
        self.whole = EndToEndModel(graph, replace(info, tile=None))
        self.decode = _MergeScales(info)  # IGNORED_NODE_PATTERNS matches this name

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return self.decode(self.tiled(image), self.whole(image))


class _MergeScales(nn.Module):
    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        assert info.tile and info.max_det
        self.tile, self.max_det = info.tile, info.max_det
        self.max_whole_det = min(info.default_max_det, info.max_det)

    def forward(self, tiled: tuple[Tensor, ...], whole: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        whole = tuple(output[:, : self.max_whole_det] for output in whole)
        passes: list[Any] = [outputs[:3] for outputs in (tiled, whole)]
        masks = compute_scale_masks(
            Detections(*passes[0]), Detections(*passes[1]), self.tile, torch
        )
        is_kept = torch.cat(masks, 1).float()
        boxes, scores, labels, class_scores = (torch.cat(pair, 1) for pair in zip(tiled, whole))
        scores, indices = (scores * is_kept).topk(self.max_det)

        def gather_rows(table: Tensor) -> Tensor:
            return table.gather(1, indices[..., None].expand(-1, -1, int(table.shape[2])))

        class_scores = gather_rows(class_scores * is_kept[..., None])
        return gather_rows(boxes), scores, labels.gather(1, indices), class_scores


class ScalingReference(Backend):
    """Reproduces around `backend` the scaling and merging of an end-to-end graph with a tile.

    With `keeps_suppressed`, the rows that the merge drops are appended to its result. Rounding may
    resolve a near tie differently in the export, which must not count as a mismatch.
    """

    def __init__(self, backend: Backend, info: ModelInfo, keeps_suppressed: bool) -> None:
        self.backend, self.info, self.keeps_suppressed = backend, info, keeps_suppressed

    def detect_batch(
        self, images: Sequence[np.ndarray], selection: PostprocessConfig, throughput: bool
    ) -> list[Detections]:
        return [self._detect_image(pixels, selection) for pixels in images]

    def _detect_image(self, pixels: np.ndarray, selection: PostprocessConfig) -> Detections:
        info = self.info
        assert info.tile
        inputs = [scale_and_pad(pixels, info.imgsz / info.tile, info.stride)]
        if info.whole_image_pass:
            inputs.append(apply_letterbox(pixels, info.imgsz))
        passes = []
        for scaled, transform in inputs:
            detections = self.backend.detect(scaled, selection)
            passes.append(detections.restore(transform, pixels.shape))
        if not info.whole_image_pass:
            return passes[0]
        merged = merge_scales(passes[0], passes[1], info.tile)
        if self.keeps_suppressed:
            return Detections.concatenate([merged, *passes])
        return merged
