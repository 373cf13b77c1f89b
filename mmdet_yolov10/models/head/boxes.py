"""Box arithmetic in torch. Boxes are (x1, y1, x2, y2)."""

import math

import torch
from torch import Tensor

NUM_BINS = 16
_EPS = 1e-7


def compute_complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the (n,) CIoU of paired (n, 4) xyxy boxes.

    Unlike MMDetection's CIoU, it includes the aspect-ratio term at every IoU.
    """
    # Contiguous coordinates let every operation below vectorise.
    a, b = first.t().contiguous(), second.t().contiguous()
    size_a, size_b = a[2:] - a[:2], b[2:] - b[:2]
    intersection_size = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0)
    intersection = intersection_size[0] * intersection_size[1]
    iou = intersection / (size_a[0] * size_a[1] + size_b[0] * size_b[1] - intersection + _EPS)

    enclosing_size = (torch.maximum(a[2:], b[2:]) - torch.minimum(a[:2], b[:2])).square()
    center_offset = (a[:2] + a[2:] - b[:2] - b[2:]).square()
    distance = (center_offset[0] + center_offset[1]) / (
        4 * (enclosing_size[0] + enclosing_size[1] + _EPS)
    )

    angle = torch.atan(size_a[0] / (size_a[1] + _EPS)) - torch.atan(size_b[0] / (size_b[1] + _EPS))
    aspect = (4 / math.pi**2) * angle.square()
    alpha = (aspect / (aspect - iou + (1 + _EPS))).detach()
    return iou - distance - alpha * aspect


def decode_dfl_distances(logits: Tensor) -> Tensor:
    """Converts (..., 64) DFL logits to (..., 4) left, top, right, bottom distances in strides."""
    bins = torch.arange(NUM_BINS, dtype=torch.float32, device=logits.device)
    probabilities = logits.float().reshape(-1, NUM_BINS).softmax(-1)
    return (probabilities @ bins[:, None]).reshape(*logits.shape[:-1], 4)


def convert_distances_to_boxes(anchor_points: Tensor, distances: Tensor) -> Tensor:
    """Converts (..., 2) points and (..., 4) distances to (..., 4) xyxy boxes in the same unit."""
    return torch.cat([anchor_points - distances[..., :2], anchor_points + distances[..., 2:]], -1)
