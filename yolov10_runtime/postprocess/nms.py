"""Class-wise non-maximum suppression."""

from typing import Any

import cv2
import numpy as np

from ..geometry.boxes import convert_to_xywh
from .selection import Detections

NMS_IOU = 0.7  # the default for the one-to-many branch
DUPLICATE_IOU = 0.8  # removes the one-to-one branch's near-identical boxes
NMS_CANDIDATES = 30_000


def apply_nms(detections: Detections, iou_threshold: float, max_detections: int) -> Detections:
    """Removes each box whose IoU with a kept, earlier box of its class exceeds `iou_threshold`.

    Args:
        detections: rows by descending score.
        iou_threshold: in [0, 1].
        max_detections: the maximum number of rows to return.

    Returns:
        The first `max_detections` rows that remain, in their original order.
    """
    if len(detections) < 2:
        return detections
    boxes = convert_to_xywh(detections.boxes.astype(np.float64) - detections.boxes.min())
    labels = detections.labels.astype(np.int32)
    ranks = np.arange(len(boxes), 0, -1, dtype=np.float32)  # scores may tie, or be 0
    # OpenCV cannot stop at `max_detections`, and is quadratic. So it runs on a growing prefix.
    count = 2 * max_detections
    while True:
        prefix: list[Any] = [boxes[:count], ranks[:count], labels[:count]]
        kept = cv2.dnn.NMSBoxesBatched(prefix[0], prefix[1], prefix[2], 0, iou_threshold)
        if len(kept) >= max_detections or count >= len(boxes):
            return detections.take(np.ravel(kept)[:max_detections])
        count *= 2
