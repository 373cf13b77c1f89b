"""The NumPy decoder: selects anchors by class score, and computes boxes for those only."""

from collections.abc import Callable, Sequence

import numpy as np

from .masks import MaskOutputs
from .selection import Detections, PostprocessConfig, compute_logit, compute_scores, select_anchors

# (a level's features, y, x) -> (n, 4) distances in strides at n distinct anchors. A mask model's
# coefficients follow in further columns.
DistanceDecoder = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def build_mask_outputs(
    prototypes: np.ndarray | None, input_shape: Sequence[int], coefficients: np.ndarray
) -> MaskOutputs | None:
    """Returns the MaskOutputs for a network input of (height, width); None without prototypes."""
    if prototypes is None:
        return None
    extent = (0, 0, input_shape[1], input_shape[0])
    return MaskOutputs(np.ascontiguousarray(prototypes), extent, coefficients)


def unpack_detections(
    rows: np.ndarray,
    selection: PostprocessConfig,
    prototypes: np.ndarray | None = None,
    input_shape: Sequence[int] = (),
) -> Detections:
    """Converts one image's rows from the torch decoder to Detections.

    Args:
        rows: (n, 7) xyxy box, logit, label and anchor index, by descending logit. A mask model's
            coefficients follow in further columns.
        selection: supplies the score threshold and the maximum number of detections.
        prototypes: a mask model's (height, width, K) prototypes.
        input_shape: with `prototypes`, the network input's (height, width).
    """
    count = np.count_nonzero(
        rows[: selection.max_detections, 4] > compute_logit(selection.score_thr)
    )
    rows = rows[:count]
    labels, anchor_indices = rows[:, 5:7].T.astype(np.int64, order="C")
    boxes, scores = rows[:, :4].copy(), compute_scores(rows[:, 4])
    mask_outputs = build_mask_outputs(prototypes, input_shape, rows[:, 7:])
    return Detections(boxes, scores, labels, anchor_indices, mask_outputs=mask_outputs)


def decode_detections(
    logits: Sequence[np.ndarray],
    features: Sequence[np.ndarray],
    strides: Sequence[int],
    towers: Sequence[DistanceDecoder],
    selection: PostprocessConfig,
    prototypes: np.ndarray | None = None,
) -> Detections:
    """Decodes one image, running the box towers at the selected anchors only.

    Args:
        logits: (height, width, classes) for each level.
        features: (height, width, channels) for each level.
        strides: each level's stride in pixels.
        towers: each level's box tower.
        selection: which (anchor, class) pairs to keep.
        prototypes: a mask model's (height, width, K) prototypes.

    Returns:
        Detections in the network input's pixels, by descending score.
    """
    anchor_indices, scores, labels = select_anchors(logits, selection)
    boxes = np.empty((len(anchor_indices), 4), np.float32)
    start, coefficients = 0, np.empty((len(boxes), 0), np.float32)
    for feature, stride, tower in zip(features, strides, towers):
        height, width = feature.shape[:2]
        rows = np.flatnonzero((anchor_indices >= start) & (anchor_indices < start + height * width))
        if len(rows):
            unique_indices, inverse = np.unique(anchor_indices[rows] - start, return_inverse=True)
            y, x = np.divmod(unique_indices, width)
            anchor_points = np.stack([x, y, x, y], axis=1) + 0.5
            outputs = tower(feature, y, x)
            boxes[rows] = (anchor_points + outputs[:, :4] * (-1, -1, 1, 1))[inverse] * stride
            if prototypes is not None:
                if not coefficients.size:
                    coefficients = np.empty((len(boxes), outputs.shape[1] - 4), np.float32)
                coefficients[rows] = outputs[inverse, 4:]
        start += height * width
    input_shape = [side * strides[0] for side in features[0].shape[:2]]
    mask_outputs = build_mask_outputs(prototypes, input_shape, coefficients)
    return Detections(boxes, scores, labels, anchor_indices, mask_outputs=mask_outputs)
