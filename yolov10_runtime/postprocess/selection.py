"""The detection result type, and top-k selection of (anchor, class) pairs by score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..geometry.scale_translate import ScaleTranslate
from .masks import MaskOutputs, build_mask_array, decode_mask

_MAX_SORTED_PAIRS = 4096  # up to this count, sorting is cheaper than a preselection
_COLUMNS = ("boxes", "scores", "labels", "anchor_indices", "masks")


@dataclass(frozen=True, slots=True, eq=False)
class Detections:
    """The detections of one image, one per row.

    Attributes:
        boxes: (n, 4) xyxy in pixels.
        scores: (n,) probabilities.
        labels: (n,) class indices.
        anchor_indices: (n,) indices into the dense outputs of the forward pass that produced each
            row: level by level, each in row-major order. For an export that selects anchors
            itself, they index its output rows. None if no decoder produced the detections.
        masks: (n,) InstanceMask objects, in the pixels of `boxes`. None without masks.
        mask_outputs: the forward pass's outputs from which `decode_masks` computes `masks`.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    anchor_indices: np.ndarray | None = None
    masks: np.ndarray | None = None
    mask_outputs: MaskOutputs | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, index: np.ndarray | slice) -> "Detections":
        """Returns the rows that a slice, an index array or a boolean mask selects."""
        return Detections(
            self.boxes[index],
            self.scores[index],
            self.labels[index],
            None if self.anchor_indices is None else self.anchor_indices[index],
            None if self.masks is None else self.masks[index],
            self.mask_outputs and self.mask_outputs.take(index),
        )

    def decode_masks(self) -> "Detections":
        """Replaces `mask_outputs`, if there are any, with `masks`. Call it once rows are final."""
        if not self.mask_outputs:
            return self
        assert self.anchor_indices is not None
        prototypes, extent, coefficients = self.mask_outputs
        _, rows, inverse = np.unique(self.anchor_indices, return_index=True, return_inverse=True)
        masks = (decode_mask(prototypes, extent, coefficients[i], self.boxes[i]) for i in rows)
        return replace(self, masks=build_mask_array(masks)[inverse], mask_outputs=None)

    def transform(self, transform: ScaleTranslate) -> "Detections":
        """Maps boxes and masks to the target pixels of `transform`; boxes become float64."""
        return self._move(transform.transform_boxes(self.boxes), transform)

    def restore(self, transform: ScaleTranslate, image_shape: tuple[int, ...]) -> "Detections":
        """Maps boxes and masks back through `transform`, into an image of this (height, width)."""
        return self._move(transform.restore_boxes(self.boxes, image_shape), transform.invert())

    def _move(self, boxes: np.ndarray, transform: ScaleTranslate) -> "Detections":
        masks = self.masks
        if masks is not None:
            moved = {mask: mask.transform(transform) for mask in set(masks)}  # rows share them
            masks = build_mask_array(map(moved.__getitem__, masks))
        return Detections(boxes, self.scores, self.labels, self.anchor_indices, masks)

    def sort_by_score(self) -> "Detections":
        """Returns the rows by descending score. Ties keep their order."""
        return self.take(np.argsort(-self.scores, kind="stable"))

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        """Joins the rows of one or more `parts`. An optional column is kept if all have it."""
        columns = {name: [getattr(part, name) for part in parts] for name in _COLUMNS}
        joined: dict[str, Any] = {
            name: np.concatenate(arrays)
            for name, arrays in columns.items()
            if all(array is not None for array in arrays)
        }
        return Detections(**joined)


class PostprocessConfig(NamedTuple):
    """Which (anchor, class) pairs become detections.

    Attributes:
        score_thr: a detection's score must exceed this probability.
        max_detections: the maximum number of detections per image.
        multi_label: if False, each anchor gives its best class only.
        classes: the labels to keep, or None for all. Applied before the other settings.
    """

    score_thr: float = 0.001
    max_detections: int = 300
    multi_label: bool = True
    classes: tuple[int, ...] | None = None


def select_anchors(
    logits: Sequence[np.ndarray], selection: PostprocessConfig
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Selects one image's highest-scoring (anchor, class) pairs.

    Args:
        logits: (..., classes) class logits of each level.
        selection: the threshold, limit and class filter.

    Returns:
        The (n,) anchor indices over all levels, scores and labels, by descending score.
    """
    threshold = compute_logit(selection.score_thr)
    num_classes = logits[0].shape[-1]
    flat = [level.reshape(-1) for level in logits]
    masks = [level > threshold for level in flat]
    if sum(map(np.count_nonzero, masks)) > _MAX_SORTED_PAIRS:
        cutoff = _compute_cutoff_logit(logits, selection)
        masks = [mask & (level >= cutoff) for mask, level in zip(masks, flat)]
    pair_indices = [np.flatnonzero(mask) for mask in masks]
    values = np.concatenate([level[indices] for level, indices in zip(flat, pair_indices)])
    starts = np.cumsum([0, *map(len, flat)])
    anchor_indices, labels = np.divmod(
        np.concatenate([h + s for h, s in zip(pair_indices, starts)]), num_classes
    )

    order = np.arange(len(values))
    if selection.classes is not None:
        order = order[np.isin(labels, selection.classes)]
    order = order[np.argsort(-values[order], kind="stable")]
    if not selection.multi_label:
        order = order[np.sort(np.unique(anchor_indices[order], return_index=True)[1])]
    order = order[: selection.max_detections]
    return anchor_indices[order], compute_scores(values[order]), labels[order]


def _compute_cutoff_logit(logits: Sequence[np.ndarray], selection: PostprocessConfig) -> float:
    """Returns the k-th highest of the anchors' best logits, below which no pair is selected."""
    columns = slice(None) if selection.classes is None else list(selection.classes)
    best = np.concatenate([m[..., columns].max(-1, initial=-np.inf).ravel() for m in logits])
    if len(best) <= selection.max_detections:
        return -math.inf
    return np.partition(best, -selection.max_detections)[-selection.max_detections]


def compute_scores(logits: np.ndarray) -> np.ndarray:
    """Returns the float32 sigmoid of `logits`, without overflow."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float32)))


def compute_logit(probability: float) -> float:
    """Returns the inverse sigmoid of `probability`: -inf at 0 or less, and inf at 1 or more."""
    if not 0 < probability < 1:
        return -math.inf if probability <= 0 else math.inf
    return math.log(probability / (1 - probability))
