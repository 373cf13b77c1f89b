"""COCO's average precision, computed by hotcoco."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from yolov10_runtime.geometry.boxes import convert_to_xywh

from .matching import MATCH_IOU, MIN_IOU, MatchedImage

COCO_MAX_DETECTIONS = 100
_BATCH_SIZE = 64  # images per hotcoco update
_MAX_PARTITION_SIZE = 500
type _Partition = tuple[MatchedImage, np.ndarray, np.ndarray]  # detection and object indices


class CocoResult(NamedTuple):
    """COCOeval's accumulated arrays. An entry without objects is -1."""

    precision: np.ndarray  # (IoU thresholds, recall levels, classes, size ranges)
    recall: np.ndarray  # (IoU thresholds, classes, size ranges)
    iou_type: str = "bbox"

    def summarize(self) -> dict[str, float]:
        """Returns the APs under CocoMetric's keys, and `<iou_type>_AR`, each in [0, 1] or -1."""
        precision = self.precision
        arrays = {
            "mAP": precision[..., 0],
            "mAP_50": precision[0, ..., 0],
            "mAP_75": precision[5, ..., 0],
            **{f"mAP_{size}": precision[..., index] for index, size in enumerate("sml", 1)},
            "AR": self.recall[..., 0],
        }
        return {f"{self.iou_type}_{key}": compute_valid_mean(arrays[key]) for key in arrays}


def compute_valid_mean(values: np.ndarray) -> float:
    """Returns the mean of the entries other than -1, or -1 if there are none."""
    valid = values[values > -1]
    return float(valid.mean()) if valid.size else -1.0


def evaluate_coco(
    images: Sequence[MatchedImage], num_classes: int, iou_type: str = "bbox"
) -> CocoResult:
    """Runs COCO's evaluation at its ten IoU thresholds.

    If an image has more than 100 objects, COCO's limit of 100 detections is lifted, since it would
    make an AP of 1 unreachable.

    Args:
        images: One or more results of `match_image`.
        num_classes: The number of classes; labels are below it.
        iou_type: 'bbox', or 'segm' for the images' `masks`. An object without a mask is then
            ignored like a crowd region.
    """
    params = hotcoco.Params(iou_type)
    params.max_dets = [COCO_MAX_DETECTIONS]
    if any(len(image.ground_truth.labels) > COCO_MAX_DETECTIONS for image in images):
        params.max_dets = [max(1, *(len(image.matches) for image in images))]
    categories = [dict(id=label + 1, name=str(label)) for label in range(num_classes)]
    stream = hotcoco.StreamingEval(categories, iou_type, params=params)
    # The first allows for rounding. Masks can match although their boxes do not.
    min_iou = MATCH_IOU - 0.01 if iou_type == "bbox" else MIN_IOU
    partitions = enumerate((part for i in images for part in _iter_partitions(i, min_iou)), 1)
    for batch in batched(partitions, _BATCH_SIZE):
        stream.update(*_convert_to_coco(batch, iou_type))
    evaluation = stream.finalize()
    evaluation.accumulate()
    result = evaluation.eval
    assert result is not None
    precision, recall = (np.asarray(result[key])[..., 0] for key in ("precision", "recall"))
    return CocoResult(precision, recall, iou_type)


def _iter_partitions(image: MatchedImage, min_iou: float) -> Iterator[_Partition]:
    """Splits a crowded image into sets of boxes that cannot match, as hotcoco is quadratic."""
    object_count = len(image.ground_truth.labels)
    if object_count <= _MAX_PARTITION_SIZE:
        yield image, np.arange(len(image.matches)), np.arange(object_count)
        return
    edges = image.overlaps.take(image.overlaps.ious >= min_iou)
    node_count = object_count + len(image.matches)
    graph = coo_array(
        (edges.ious, (object_count + edges.detections, edges.objects)), (node_count,) * 2
    )
    components = connected_components(graph, directed=False)[1]
    partitions = (np.cumsum(np.bincount(components)) // _MAX_PARTITION_SIZE)[components]
    for partition in np.unique(partitions):
        object_mask, detection_mask = np.split(partitions == partition, [object_count])
        yield image, np.flatnonzero(detection_mask), np.flatnonzero(object_mask)


def _convert_to_coco(
    partitions: Iterable[tuple[int, _Partition]], iou_type: str
) -> tuple[list[dict], list[dict], Any]:
    """Returns COCO images and annotations, and results: dicts for masks, or an (N, 7) array."""
    images, annotations, results = [], list[dict](), list[Any]()
    for image_id, (image, rows, indices) in partitions:
        masks, objects = image.masks if iou_type == "segm" else None, image.ground_truth
        height, width = masks.shape if masks else (1, 1)
        images.append(dict(id=image_id, width=width, height=height))
        is_crowd = objects.is_crowd | (masks.is_box_only if masks else False)
        columns = (convert_to_xywh(objects.boxes), objects.labels + 1, is_crowd * 1, objects.areas)
        for index, *values in zip(indices, *(column[indices].tolist() for column in columns)):
            fields = dict(zip(("bbox", "category_id", "iscrowd", "area"), values))
            annotations.append(dict(fields, id=len(annotations) + 1, image_id=image_id))
            if masks:
                annotations[-1]["segmentation"] = masks.objects[index]
        scores, category_ids = image.detections.scores[rows], image.detections.labels[rows] + 1
        if masks:
            results += [
                dict(image_id=image_id, category_id=id_, score=score, segmentation=rle)
                for id_, score, rle in zip(
                    category_ids.tolist(), scores.tolist(), (masks.detections[i] for i in rows)
                )
            ]
        else:
            boxes = convert_to_xywh(image.detections.boxes[rows].astype(np.float64))
            image_ids = np.full(len(rows), image_id)
            results.append(np.column_stack([image_ids, boxes, scores, category_ids]))
    return images, annotations, results if iou_type == "segm" else np.concatenate(results)
