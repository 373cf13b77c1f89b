"""Matches detections to objects once, for F1, the confusion matrix and error analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from yolov10_runtime.geometry.boxes import compute_box_areas, compute_pairwise_intersections
from yolov10_runtime.postprocess.selection import Detections

from .records import EncodedMasks, GroundTruth

MATCH_IOU = 0.5
MIN_IOU = 0.1  # a detection with less overlap is on the background, as in TIDE
UNMATCHED, IGNORED = -1, -2
_CHUNK_SIZE = 320  # at least the default max_det, so that most images need one chunk


class Overlaps(NamedTuple):
    """The P pairs with an IoU of at least MIN_IOU, by detection index and then descending IoU."""

    detections: np.ndarray  # (P,) detection indices
    objects: np.ndarray  # (P,) object indices
    ious: np.ndarray  # (P,) intersection over the detection's area for a crowd region

    def take(self, index: np.ndarray) -> "Overlaps":
        """Returns the pairs that a mask or an index array selects."""
        return Overlaps(*(column[index] for column in self))


@dataclass(frozen=True)  # MMEngine's result collection would turn a NamedTuple into a tuple
class MatchedImage:
    """One image's N detections, by descending score, matched to its objects."""

    image_id: Any
    path: str
    detections: Detections
    ground_truth: GroundTruth
    overlaps: Overlaps
    matches: np.ndarray  # (N,) object index, UNMATCHED or IGNORED
    dataset_name: str | None = None  # set if the image's dataset is reported separately
    masks: EncodedMasks | None = None  # set for mask AP


@dataclass(frozen=True)
class MatchTable:
    """The concatenated arrays of all `MatchedImage`s: N detections and M objects in total."""

    paths: list[str]
    detections: Detections  # by image, then by descending score
    detection_images: np.ndarray  # (N,) indices into `paths`
    ground_truth: GroundTruth
    object_images: np.ndarray  # (M,) indices into `paths`
    overlaps: Overlaps
    matches: np.ndarray  # (N,) object index, UNMATCHED or IGNORED
    matched_scores: np.ndarray  # (M,) score of each object's true positive, or -inf


def find_overlaps(boxes: np.ndarray, object_boxes: np.ndarray, is_crowd: np.ndarray) -> Overlaps:
    """Finds the overlapping pairs of boxes, without a dense (N, M) matrix.

    Args:
        boxes: (N, 4) xyxy detection boxes.
        object_boxes: (M, 4) xyxy object boxes.
        is_crowd: (M,) mask of the crowd regions.

    Returns:
        The pairs with an IoU of at least MIN_IOU.
    """
    boxes, order = boxes.astype(np.float64), np.argsort(boxes[:, 1])
    chunks = [(order[:0], order[:0], np.empty(0))]
    # Each chunk is a horizontal band, and is compared with the objects in that band only.
    for start in range(0, len(order), _CHUNK_SIZE):
        rows = order[start : start + _CHUNK_SIZE]
        band = boxes[rows]
        is_near = (object_boxes[:, 3] > band[0, 1]) & (object_boxes[:, 1] < band[:, 3].max())
        columns, near_boxes = np.flatnonzero(is_near), object_boxes[is_near]
        intersections = compute_pairwise_intersections(near_boxes, band)
        uncovered = (compute_box_areas(near_boxes)[:, None] - intersections) * ~is_crowd[
            columns, None
        ]
        ious = intersections / np.maximum(compute_box_areas(band) + uncovered, 1e-12)
        column, row = np.nonzero(ious >= MIN_IOU)
        chunks.append((rows[row], columns[column], ious[column, row]))
    overlaps = Overlaps(*map(np.concatenate, zip(*chunks)))
    return overlaps.take(np.lexsort((-overlaps.ious, overlaps.detections)))


def select_matchable(image: MatchedImage | MatchTable, min_iou: float = MATCH_IOU) -> Overlaps:
    """Returns the overlaps with equal classes and an IoU of at least `min_iou`."""
    detections, objects, ious = image.overlaps
    is_same_class = image.detections.labels[detections] == image.ground_truth.labels[objects]
    return image.overlaps.take(is_same_class & (ious >= min_iou))


def match_image(
    detections: Detections, ground_truth: GroundTruth, image_id: Any = None, path: str = ""
) -> MatchedImage:
    """Matches greedily by score at IoU 0.5, as COCO does.

    The matches therefore also hold for the detections above any score threshold.

    Args:
        detections: One image's detections by descending score, in source pixels.
        ground_truth: That image's objects.
        image_id: The image's id in COCO results.
        path: The image's file.
    """
    overlaps = find_overlaps(detections.boxes, ground_truth.boxes, ground_truth.is_crowd)
    image = MatchedImage(image_id, path, detections, ground_truth, overlaps, np.empty(0))
    return replace(image, matches=match_greedily(image, MATCH_IOU))


def match_greedily(image: MatchedImage, min_iou: float) -> np.ndarray:
    """Returns each detection's object index, UNMATCHED or IGNORED, at the threshold `min_iou`."""
    matches, ground_truth = np.full(len(image.detections), UNMATCHED), image.ground_truth
    candidates, matched_objects = select_matchable(image, min_iou), set()
    for detection, index in zip(candidates.detections.tolist(), candidates.objects.tolist()):
        if index in matched_objects or matches[detection] >= 0:
            continue
        if ground_truth.is_ignored[index]:
            matches[detection] = IGNORED  # unless a later candidate is a regular object
        else:
            matches[detection] = index
            matched_objects.add(index)
    return matches


def build_match_table(images: Sequence[MatchedImage]) -> MatchTable:
    """Concatenates one or more images' arrays, and offsets their indices accordingly."""
    merged = Detections.concatenate([image.detections for image in images])
    scores = merged.scores.astype(np.float64)  # NumPy would round a threshold to float32 otherwise
    ground_truth = GroundTruth(*map(np.concatenate, zip(*(i.ground_truth for i in images))))
    detections, objects, ious = map(np.concatenate, zip(*(image.overlaps for image in images)))
    sizes = np.array(
        [(len(i.matches), len(i.ground_truth.labels), len(i.overlaps.ious)) for i in images]
    )
    detection_images, object_images, pair_images = map(np.arange(len(images)).repeat, sizes.T)
    detection_starts, object_starts, _ = (sizes.cumsum(0) - sizes).T
    matches = np.concatenate([image.matches for image in images])
    is_matched = matches >= 0
    matches[is_matched] += object_starts[detection_images[is_matched]]
    matched_scores = np.full(len(object_images), -np.inf)
    matched_scores[matches[is_matched]] = scores[is_matched]
    detections += detection_starts[pair_images]
    objects += object_starts[pair_images]
    return MatchTable(
        [image.path for image in images],
        Detections(merged.boxes, scores, merged.labels),
        detection_images,
        ground_truth,
        object_images,
        Overlaps(detections, objects, ious),
        matches,
        matched_scores,
    )
