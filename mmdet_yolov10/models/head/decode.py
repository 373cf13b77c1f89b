"""The PyTorch decoder for GPUs and exports.

On a CPU, `detect_batch` uses the NumPy decoder, which computes boxes for selected anchors only.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolov10_runtime.geometry.tiles import compute_max_detections
from yolov10_runtime.postprocess.decode import decode_detections, unpack_detections
from yolov10_runtime.postprocess.nms import NMS_IOU
from yolov10_runtime.postprocess.selection import Detections, PostprocessConfig

from .boxes import convert_distances_to_boxes, decode_dfl_distances
from .mask_branch import MaskBranch
from .towers import Branch, BranchOutput

_PADDING_LOGIT = -1e4  # below any logit that a network outputs


def get_postprocess_config(test_cfg: dict, meta: dict) -> tuple[PostprocessConfig, float]:
    """Returns the detection filter and the NMS IoU threshold for one image.

    Args:
        test_cfg: May have `score_thr`, `max_per_img`, `multi_label` and `nms_iou`.
        meta: The image's metainfo. With `tile`, the maximum count grows with `img_shape`.
    """
    max_detections = test_cfg.get("max_per_img", 300)
    if meta.get("tile"):
        max_detections = compute_max_detections(meta["img_shape"], max_detections)
    multi_label = test_cfg.get("multi_label", True)
    config = PostprocessConfig(test_cfg.get("score_thr", 0.001), max_detections, multi_label)
    return config, test_cfg.get("nms_iou", NMS_IOU)


def decode_dense_predictions(output: BranchOutput, strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Decodes every anchor of a branch's output, whose levels have `strides` in pixels.

    Returns:
        (batch, anchors, 4) xyxy boxes in input pixels and (batch, anchors, classes) logits, both
        float32. Anchors are ordered by level, row and column.
    """
    boxes = []
    for logits, stride in zip(output.box_logits, strides):
        ys, xs = (torch.arange(n, device=logits.device).float() + 0.5 for n in logits.shape[2:])
        anchor_points = torch.stack(torch.meshgrid(ys, xs, indexing="ij")[::-1], -1)
        distances = decode_dfl_distances(logits.permute(0, 2, 3, 1))
        boxes.append((convert_distances_to_boxes(anchor_points, distances) * stride).flatten(1, 2))
    scores = [logits.permute(0, 2, 3, 1).flatten(1, 2) for logits in output.cls_logits]
    return torch.cat(boxes, 1), torch.cat(scores, 1).float()


def select_topk_anchors(
    boxes: Tensor, logits: Tensor, max_anchors: int, padded: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Selects the k anchors with the highest class logit, with static shapes.

    The k best (anchor, class) pairs are all among them.

    Args:
        boxes: (batch, anchors, 4) boxes.
        logits: (batch, anchors, classes) class logits.
        max_anchors: k, which is lowered to the number of anchors unless `padded`.
        padded: Whether to pad to k with rows that score 0. TensorRT needs a constant k.

    Returns:
        (batch, k, 4) boxes, (batch, k, classes) logits and (batch, k) anchor indices.
    """
    max_logits = logits.amax(-1)
    count = max_anchors if padded else min(int(max_logits.shape[1]), max_anchors)
    if padded:
        padding = max_logits[:, :1] * 0 + max_logits.new_tensor([[_PADDING_LOGIT] * max_anchors])
        max_logits = torch.cat([max_logits, padding], 1)
    values, anchor_indices = (part[..., None] for part in max_logits.topk(count))
    if padded:
        anchor_indices = anchor_indices * (values > _PADDING_LOGIT)
    boxes = boxes.gather(1, anchor_indices.expand(-1, -1, 4))
    logits = logits.gather(1, anchor_indices.expand(-1, -1, int(logits.shape[2])))
    return boxes, torch.minimum(logits, values) if padded else logits, anchor_indices[..., 0]


@torch.no_grad()
def detect_batch(
    branch: Branch,
    features: Sequence[Tensor],
    strides: Sequence[int],
    selection: PostprocessConfig,
    mask_branch: MaskBranch | None = None,
) -> list[Detections]:
    """Runs one branch of the head and selects its detections, without NMS.

    Args:
        branch: The towers.
        features: One (batch, channels, height, width) map per tower.
        strides: Each tower's stride in pixels.
        selection: The score threshold, maximum count and class filter.
        mask_branch: If set, the results have `mask_outputs`.

    Returns:
        Each image's detections in input pixels, by descending score, on the host.
    """
    device = features[0].device
    if device.type != "cpu" or not branch.box_towers[0].is_local:
        allowed = None
        if selection.classes is not None:
            allowed = build_class_mask(selection.classes, branch.class_count).to(device)
        limits = (selection.max_detections, selection.multi_label, allowed)
        outputs = compute_top_outputs(branch, mask_branch, features, strides, *limits)
        input_shape = [side * strides[0] for side in features[0].shape[2:]]
        return unpack_batch({k: v.cpu() for k, v in outputs.items()}, selection, input_shape)

    def split_images(levels: Sequence[Tensor]) -> Iterator[tuple[np.ndarray, ...]]:
        return zip(*(level.detach().permute(0, 2, 3, 1).float().numpy() for level in levels))

    towers = [
        partial(decode_anchors, tower, mask_branch, index)
        for index, tower in enumerate(branch.box_towers)
    ]
    prototypes: Iterable = repeat(())
    if mask_branch:
        prototypes = split_images([mask_branch.compute_prototypes(features)])
    images = zip(split_images(branch.classify(features)), split_images(features), prototypes)
    with torch.autocast("cpu", enabled=False):
        return [
            decode_detections(logits, maps, strides, towers, selection, *image_prototypes)
            for logits, maps, image_prototypes in images
        ]


def decode_anchors(
    tower: Any, mask_branch: MaskBranch | None, index: int, feature: np.ndarray, *anchors: Any
) -> np.ndarray:
    """Runs the BoxTower at `index` as a DistanceDecoder, and appends any mask coefficients."""
    distances = tower.decode_anchors(feature, *anchors)
    if not mask_branch:
        return distances
    coefficients = mask_branch.compute_coefficients(torch.from_numpy(feature[anchors]), index)
    return np.hstack([distances, coefficients.float().numpy()])


def compute_top_outputs(
    branch: Branch,
    mask_branch: MaskBranch | None,
    features: Sequence[Tensor],
    strides: Sequence[int],
    *limits: Any,
) -> dict[str, Tensor]:
    """Runs the towers on every anchor, and selects detections with static shapes.

    Returns:
        The `rows` of `select_top_rows`, which takes `limits` after the logits. With `mask_branch`,
        each row ends with its coefficients, and there are (batch, height, width, K) `prototypes`.
    """
    output = branch(features)
    with torch.autocast(features[0].device.type, enabled=False):
        rows = select_top_rows(*decode_dense_predictions(output, strides), *limits)
    if not mask_branch:
        return dict(rows=rows)
    coefficients = mask_branch.select_coefficients(features, rows[..., 6].long())
    prototypes = mask_branch.compute_prototypes(features).permute(0, 2, 3, 1)
    return dict(
        rows=torch.cat([rows, coefficients], -1), prototypes=prototypes.float().contiguous()
    )


def unpack_batch(
    outputs: dict[str, Tensor], selection: PostprocessConfig, input_shape: Sequence[int]
) -> list[Detections]:
    """Converts `compute_top_outputs`' result, on the host, for inputs of this (height, width)."""
    prototypes = outputs["prototypes"].numpy() if "prototypes" in outputs else repeat(None)
    pairs = zip(outputs["rows"].numpy(), prototypes)
    return [unpack_detections(rows, selection, maps, input_shape) for rows, maps in pairs]


def build_class_mask(classes: Sequence[int] | None, class_count: int) -> Tensor:
    """Returns (class_count,) booleans on the host; all true if `classes` is None."""
    mask = torch.full((class_count,), classes is None)
    mask[list(classes or ())] = True
    return mask


def select_top_rows(
    boxes: Tensor, logits: Tensor, count: int, multi_label: bool, allowed: Tensor | None = None
) -> Tensor:
    """Selects each image's highest-scoring detections, with static shapes.

    Args:
        boxes: (batch, anchors, 4) xyxy boxes.
        logits: (batch, anchors, classes) class logits.
        count: Number of rows per image; fewer if there are fewer candidates.
        multi_label: Whether an anchor may be returned for several classes.
        allowed: (classes,) mask. The other classes get a logit of -inf.

    Returns:
        (batch, count, 7) rows of box, logit, label and anchor index, by descending logit.
    """
    if allowed is not None:
        logits = torch.where(allowed, logits, -torch.inf)
    if multi_label:
        boxes, logits, topk_indices = select_topk_anchors(boxes, logits, count)
        values, pairs = logits.flatten(1).topk(min(count, logits[0].numel()))
        anchors, labels = pairs // logits.shape[2], pairs % logits.shape[2]
        anchor_indices = topk_indices.gather(1, anchors)
    else:
        max_logits, labels = logits.max(-1)
        values, anchors = max_logits.topk(min(count, max_logits.shape[1]))
        labels = labels.gather(1, anchors)
        anchor_indices = anchors
    boxes = boxes.gather(1, anchors[..., None].expand(-1, -1, 4))
    # float32 represents the indices exactly below 2**24.
    columns = [values, labels.to(values.dtype), anchor_indices.to(values.dtype)]
    return torch.cat([boxes, torch.stack(columns, -1)], -1)
