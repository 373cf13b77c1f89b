"""Box arithmetic. Boxes are (x1, y1, x2, y2)."""

import numpy as np


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Returns the (n,) areas of (n, 4) xyxy boxes, in square pixels."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def compute_pairwise_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the (n, m) intersection areas of (n, 4) and (m, 4) xyxy boxes."""
    a, b = first.T[:, :, None], second.T[:, None]
    width = np.maximum(np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]), 0)
    return width * np.maximum(np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]), 0)


def compute_pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the (n, m) IoU of (n, 4) and (m, 4) xyxy boxes."""
    intersections = compute_pairwise_intersections(first, second)
    return intersections / (
        compute_box_areas(first)[:, None] + compute_box_areas(second) - intersections + 1e-9
    )


def convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Converts (n, 4) xyxy boxes to (n, 4) left, top, width and height."""
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
