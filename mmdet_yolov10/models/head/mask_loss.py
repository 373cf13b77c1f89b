"""Mask targets and predictions on a small grid of points in each object's box, and their loss."""

import math
from collections.abc import Sequence

import hotcoco
import numpy as np
import torch
import torch.nn.functional as F
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...utils.masks import extract_polygons


def build_mask_targets(targets: Sequence[InstanceData], boxes: Tensor, size: int) -> Tensor:
    """Samples each object's mask at `size` by `size` points that are evenly spaced in its box.

    Args:
        targets: Each image's `masks`, BitmapMasks or PolygonMasks in input pixels.
        boxes: (objects, 4) xyxy boxes of all the images, on the host.
        size: The number of points on each axis.

    Returns:
        (objects, size, size) uint8 of 0 and 1; all 0 for an object without a mask.
    """
    objects = [parts for item in targets if len(item) for parts in extract_polygons(item.masks)]
    origins, sides = boxes[:, :2].numpy(), (boxes[:, 2:] - boxes[:, :2]).clamp(min=1).numpy()
    polygons = [
        ((part - origin) * scale).ravel().tolist()
        for parts, origin, scale in zip(objects, origins, size / sides)
        for part in parts
    ]
    masks = np.zeros((len(objects), size, size), np.uint8)
    if polygons:
        part_counts = np.array(list(map(len, objects)))
        starts = (part_counts.cumsum() - part_counts)[part_counts > 0]
        pixels = hotcoco.mask.decode(hotcoco.mask.frPyObjects(polygons, size, size))
        masks[part_counts > 0] = np.maximum.reduceat(pixels.transpose(2, 0, 1), starts)
    return torch.from_numpy(masks)


def sample_prototypes(prototypes: Tensor, boxes: Tensor, images: Tensor, size: int) -> Tensor:
    """Interpolates the prototypes at the points of `build_mask_targets`.

    Args:
        prototypes: (batch, K, height, width).
        boxes: (objects, 4) xyxy in the prototypes' cells.
        images: (objects,) each box's index in the batch.
        size: The number of points on each axis.

    Returns:
        (objects, size * size, K) float32.
    """
    _, count, height, width = prototypes.shape
    fractions = (torch.arange(size, device=boxes.device) + 0.5) / size

    def find_neighbours(low: Tensor, high: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Returns the (objects, size, 2) cell indices and weights on one axis."""
        points = torch.lerp(low[:, None], high[:, None], fractions) - 0.5
        points = points.nan_to_num(0).clamp(0, length - 1)
        cells = torch.stack([points.floor(), points.ceil()], -1).long()
        return cells, torch.stack([1 - points.frac(), points.frac()], -1)

    columns, column_weights = find_neighbours(boxes[:, 0], boxes[:, 2], width)
    rows, row_weights = find_neighbours(boxes[:, 1], boxes[:, 3], height)
    rows = (images[:, None, None] * height + rows) * width
    # Unlike grid_sample, indexing needs no equal number of boxes for each image.
    cells = prototypes.permute(0, 2, 3, 1).reshape(-1, count).float()
    samples = cells.new_zeros(len(boxes) * size * size, count)
    for y, x in ((0, 0), (0, 1), (1, 0), (1, 1)):
        indices = (rows[:, :, None, y] + columns[:, None, :, x]).flatten()
        weights = (row_weights[:, :, None, y] * column_weights[:, None, :, x]).view(-1, 1)
        samples = samples.addcmul_(cells.index_select(0, indices), weights)
    return samples.view(len(boxes), size * size, count)


def compute_mask_logits(samples: Tensor, coefficients: Tensor) -> Tensor:
    """Returns (objects, anchors, points) logits, as `decode_mask` computes them in a box.

    Args:
        samples: (objects, points, K), from `sample_prototypes`.
        coefficients: (objects, anchors, K + grid cells).
    """
    _, point_count, count = samples.shape
    size, grid_size = math.isqrt(point_count), math.isqrt(coefficients.shape[2] - count)
    # Each grid cell's bilinear weights. A matrix product is faster than interpolating each grid.
    cells = torch.eye(grid_size**2, device=samples.device).view(1, -1, grid_size, grid_size)
    weights = F.interpolate(cells, size, mode="bilinear").view(-1, point_count)
    shapes = coefficients[..., count:] @ weights
    return shapes.baddbmm(coefficients[..., :count], samples.transpose(1, 2))


def group_by_object(objects: Tensor, is_used: Tensor, object_count: int) -> tuple[Tensor, Tensor]:
    """Arranges the assigner's slots in one row per object, with static shapes.

    A conflict can give an object another's slot. Slots beyond a row's length, `topk`, are dropped.

    Args:
        objects: (object_count * topk,) each slot's object index.
        is_used: (object_count * topk,) whether the slot holds a positive.
        object_count: The number of objects.

    Returns:
        The (object_count, topk) slot indices, and the mask of those that hold a positive.
    """
    keys, order = torch.where(is_used, objects, object_count).sort(stable=True)
    indices = torch.arange(object_count, device=objects.device)
    ranks = torch.arange(len(objects) // object_count, device=objects.device)
    positions = torch.searchsorted(keys, indices)[:, None] + ranks
    is_valid, positions = positions < len(keys), positions.clamp(max=len(keys) - 1)
    return order[positions], is_valid & (keys[positions] == indices[:, None])


@MODELS.register_module()
class YOLOv10MaskLoss(nn.Module):
    """The sum of each mask's mean binary cross-entropy and its Dice loss.

    Args:
        loss_weight: The weight of the sum.
    """

    def __init__(self, loss_weight: float = 2.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(self, pred: Tensor, target: Tensor, weight: Tensor, avg_factor: Tensor) -> Tensor:
        """Returns the scalar loss of (n, points) logits and targets, weighted by (n,) `weight`."""
        entropy = F.binary_cross_entropy_with_logits(pred, target, reduction="none").mean(1)
        scores = pred.sigmoid()
        dice = 2 * (scores * target).sum(1) / (scores.square().sum(1) + target.sum(1) + 1e-3)
        return self.loss_weight * weight_reduce_loss(entropy + 1 - dice, weight, "mean", avg_factor)
