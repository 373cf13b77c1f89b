"""The candidates of label assignment: (object, anchor) pairs with the anchor inside the box.

Their number depends only on the ground-truth boxes. It is therefore known on the host, and no
operation on them has to synchronise with the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from yolov10_runtime.errors import DataError

_TENSOR_FIELDS = ("rectangles", "boxes", "labels", "is_unlisted", "masks")


@dataclass
class Candidates:
    """The n (object, anchor) pairs of a batch.

    A location is an anchor's index in the whole batch, ordered by level, image, row and column.
    """

    objects: Tensor  # (n,) each pair's index into `boxes` and `labels`
    locations: Tensor  # (n,)
    anchor_points: Tensor  # (n, 2) in pixels
    per_object: Tensor  # (objects,) the number of pairs
    boxes: Tensor  # (objects, 4) ground-truth xyxy boxes in pixels
    labels: Tensor  # (objects,)
    num_locations: int
    per_level: Sequence[int] = ()  # the number of pairs; they are ordered by level


def expand_to_min_size(boxes: np.ndarray, min_size: float) -> np.ndarray:
    """Returns (n, 4) xyxy `boxes`, grown about their centres to sides of at least `min_size`."""
    margin = np.maximum(min_size - (boxes[:, 2:] - boxes[:, :2]), 0) / 2
    return boxes + np.concatenate([-margin, margin], axis=1)


class CandidateTable(NamedTuple):
    """A batch's candidates as one rectangle of anchors for each level and object."""

    # (8, levels, objects): the anchor count, column count, first column, first row, the image's
    # first location, the object index, the level's width, and its stride
    rectangles: Tensor
    boxes: Tensor  # (objects, 4) in pixels
    labels: Tensor  # (objects,)
    per_level: tuple[int, ...]  # the number of pairs
    level_sizes: tuple[int, ...]  # the number of locations
    is_unlisted: Tensor  # (images, classes) True where a class is neither target nor background
    has_unlisted: bool  # whether `is_unlisted` may hold a True
    masks: Tensor | None = None  # (objects, size, size) mask targets in the boxes

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: t for name in _TENSOR_FIELDS if (t := getattr(self, name)) is not None}

    def to(self, device: torch.device) -> "CandidateTable":
        moved: dict = {name: t.to(device, non_blocking=True) for name, t in self.tensors.items()}
        return self._replace(**moved)


def build_candidate_table(
    targets: Sequence[InstanceData],
    level_shapes: Sequence[Sequence[int]],
    strides: Sequence[int],
    level_classes: np.ndarray,
    min_size: float = 0,
    unlisted_labels: Sequence[Sequence[int]] = (),
) -> CandidateTable:
    """Computes the anchors inside each ground-truth box of a batch.

    Args:
        targets: Each image's xyxy `bboxes` in input pixels, and `labels`.
        level_shapes: Each feature map's (height, width).
        strides: Each feature map's stride in pixels.
        level_classes: (levels, classes) mask of the classes that each level detects.
        min_size: Boxes count as at least this wide and high, in pixels.
        unlisted_labels: For each image, the classes that its dataset does not label.

    Returns:
        The table, on the host.

    Raises:
        DataError: If a label is outside [0, num_classes).
    """
    boxes = torch.cat([get_box_tensor(t.bboxes).reshape(-1, 4) for t in targets]).float().cpu()
    labels = torch.cat([t.labels for t in targets]).long().cpu()
    num_classes = level_classes.shape[1]
    if len(labels) and not 0 <= labels.min() <= labels.max() < num_classes:
        raise DataError(
            f"The labels range from {int(labels.min())} to {int(labels.max())}, "
            f"but the head has num_classes={num_classes}."
        )
    image_indices = np.repeat(np.arange(len(targets)), [len(t.labels) for t in targets])
    search_boxes = expand_to_min_size(np.nan_to_num(boxes.numpy().astype(np.float64)), min_size)

    is_unlisted = np.zeros((len(targets), num_classes), bool)
    for row, image_labels in zip(is_unlisted, unlisted_labels):
        row[list(image_labels)] = True
    is_unlisted[image_indices, labels.numpy()] = False  # a transform may mix in other images

    levels, level_sizes = [], list[int]()
    for (height, width), stride, is_detected in zip(level_shapes, strides, level_classes):
        first = np.floor(search_boxes[:, :2] / stride + 0.5).clip(0, (width, height))
        stop = np.ceil(search_boxes[:, 2:] / stride - 0.5).clip(first, (width, height))
        columns, rows = (stop - first).T
        origin = sum(level_sizes) + image_indices * (height * width)
        constants = np.broadcast_to([[width], [stride]], (2, len(boxes)))
        counts = columns * rows * is_detected[labels.numpy()]
        levels.append([counts, columns, *first.T, origin, np.arange(len(boxes)), *constants])
        level_sizes.append(len(targets) * height * width)
    rectangles = np.stack(levels, axis=1).astype(np.int64)
    per_level = tuple(rectangles[0].sum(1).tolist())
    return CandidateTable(
        torch.from_numpy(rectangles),
        boxes,
        labels,
        per_level,
        tuple(level_sizes),
        torch.from_numpy(is_unlisted),
        bool(is_unlisted.any()),
    )


def pad_candidate_table(
    table: CandidateTable, object_count: int, per_level: Sequence[int]
) -> CandidateTable:
    """Returns `table` with `object_count` objects and `per_level` pairs, and the same losses.

    The added objects, of which there must be at least one, have boxes without area. Their overlap
    is 0, so they never become positives or win a conflict.
    """
    padding_count = object_count - len(table.labels)
    indices = np.arange(padding_count)
    padding_pairs = np.subtract(per_level, table.per_level)[:, None]
    sizes = np.array(table.level_sizes)[:, None]
    padding = np.zeros((8, len(per_level), padding_count), np.int64)
    # Spread over objects and locations, as atomic operations on one address are serial.
    padding[0] = padding_pairs // padding_count + (indices < padding_pairs % padding_count)
    padding[4] = sizes.cumsum(0) - sizes + indices % sizes
    padding[5] = len(table.labels) + indices
    padding[[1, 7]] = 1  # one column in a level of width 0: every pair is at the first location
    return table._replace(
        rectangles=torch.from_numpy(np.concatenate([table.rectangles.numpy(), padding], 2)),
        boxes=F.pad(table.boxes, (0, 0, 0, padding_count)),
        labels=F.pad(table.labels, (0, padding_count)),
        masks=None if table.masks is None else F.pad(table.masks, (0, 0, 0, 0, 0, padding_count)),
        per_level=tuple(per_level),
        has_unlisted=True,  # so that the operations do not depend on the batch
    )


def expand_candidate_table(table: CandidateTable) -> Candidates:
    """Returns every pair in the table's rectangles, on its device and without synchronising."""
    rectangles, total = table.rectangles.flatten(1), sum(table.per_level)
    count = rectangles[0]
    rectangle_indices = torch.repeat_interleave(count, output_size=total)
    columns, left, top, origin, objects, width, stride = (
        row.index_select(0, rectangle_indices) for row in rectangles[1:]
    )
    rank = torch.arange(total, device=count.device) - (count.cumsum(0) - count)[rectangle_indices]
    row = rank // columns
    x, y = left + rank - row * columns, top + row
    return Candidates(
        objects,
        origin + y * width + x,
        torch.stack([(x + 0.5) * stride, (y + 0.5) * stride], 1),
        table.rectangles[0].sum(0),
        table.boxes,
        table.labels,
        sum(table.level_sizes),
        table.per_level,
    )


def find_point_candidates(
    points: Tensor, boxes: Tensor, labels: Tensor, min_size: float
) -> Candidates:
    """Finds the candidates of one image from an explicit list of anchor points.

    Args:
        points: (anchors, 2) x and y in pixels.
        boxes: (objects, 4) ground-truth xyxy boxes in pixels.
        labels: (objects,) class indices.
        min_size: Boxes count as at least this wide and high, in pixels.

    Returns:
        The pairs, whose locations are indices into `points`.
    """
    search_boxes = boxes.new_tensor(expand_to_min_size(boxes.cpu().numpy(), min_size))
    x, y = points.t()
    inside = [
        (x > chunk[:, :1]) & (y > chunk[:, 1:2]) & (x < chunk[:, 2:3]) & (y < chunk[:, 3:])
        for chunk in search_boxes.split(256)
    ]
    objects, locations = torch.cat(inside).nonzero(as_tuple=True)
    per_object = torch.bincount(objects, minlength=len(boxes))
    return Candidates(objects, locations, points[locations], per_object, boxes, labels, len(points))
