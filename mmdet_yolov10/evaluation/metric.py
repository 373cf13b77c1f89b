"""The evaluation metric: COCO's box and mask AP, the best F1, and the data for plots."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, product
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from yolov10_runtime.errors import ConfigError, DataError
from yolov10_runtime.geometry.bitmaps import decode_rle
from yolov10_runtime.geometry.boxes import convert_to_xywh
from yolov10_runtime.geometry.polygons import trace_polygons
from yolov10_runtime.io.files import atomic_write
from yolov10_runtime.postprocess.selection import Detections

from ..datasets.formats.coco import group_instances, read_coco
from .category_ids import get_category_ids
from .coco_ap import CocoResult, compute_valid_mean, evaluate_coco
from .error_analysis.classification import count_confusions
from .matching import MatchedImage, build_match_table, match_image
from .operating_point import THRESHOLDS, DetectionCounts, count_detections, find_best_threshold
from .records import build_ground_truth, encode_masks, extract_detections

_EXAMPLE_COUNT = 8


@METRICS.register_module()
class YOLOv10Metric(BaseMetric):
    """COCO's box and mask AP as unrounded fractions, with the best F1 and its score threshold.

    Detections of a class that an image's dataset does not list are ignored. Each dataset with a
    `name` also gets `<name>/bbox_mAP` and `<name>/bbox_mAP_50`, and the same for masks.

    Args:
        ann_file: A COCO JSON file with the ground truth. By default, each data sample's
            `instances` are used.
        outfile_prefix: Also writes the detections as COCO results, to `<prefix>.bbox.json`, and
            with masks to `<prefix>.segm.json`.
        collect_device: The device on which ranks exchange their results: 'cpu' or 'gpu'.
        prefix: The prefix of the metric keys. Defaults to 'coco'.
        metric: 'bbox', 'segm', or a list of both. Box AP is always computed. `segm_mAP` comes
            first, so that it selects the best checkpoint. F1 and error analysis use the boxes.
        classwise: Adds each class's AP as `<class>_precision`, as CocoMetric does.
        format_only: Writes the results file and computes no metrics.
        **kwargs: CocoMetric's other arguments, which must be None.

    Attributes:
        category_ids: Each class's COCO category id, or None for a class that the data lacks.
        report: The latest evaluation's metrics and plot data, which JSON can hold.
        keep_images: Whether an evaluation stores each image's matches in `images`.

    Raises:
        ConfigError: If an argument needs CocoMetric, or `format_only` has no `outfile_prefix`.
    """

    default_prefix = "coco"

    def __init__(
        self,
        ann_file: str | None = None,
        outfile_prefix: str | None = None,
        collect_device: str = "cpu",
        prefix: str | None = None,
        metric: str | Sequence[str] = "bbox",
        classwise: bool = False,
        format_only: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(collect_device, prefix)
        names = {metric} if isinstance(metric, str) else set(metric)
        self.iou_types = ["segm"] * ("segm" in names) + ["bbox"]
        if not names <= {"bbox", "segm"}:
            kwargs["metric"] = metric
        if unknown := {name: value for name, value in kwargs.items() if value is not None}:
            raise ConfigError(f"YOLOv10Metric does not take {unknown}. Use CocoMetric for that.")
        if format_only and not outfile_prefix:
            raise ConfigError("YOLOv10Metric: format_only needs an outfile_prefix.")
        self.ann_file, self.outfile_prefix = ann_file, outfile_prefix
        self.classwise, self.format_only = classwise, format_only
        self.category_ids: list | None = None
        self.report: dict[str, Any] = {}
        self.keep_images = False
        self.images: list[MatchedImage] = []
        self._instances_by_image: dict[Any, list[dict]] | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        """Matches each sample's predictions to its ground truth, on this rank."""
        for sample in data_samples:
            instances, with_masks = self._get_instances(sample), "segm" in self.iou_types
            detections, masks = extract_detections(sample, with_masks), None
            unlisted = [label for label, id_ in enumerate(self.category_ids or ()) if id_ is None]
            if unlisted := unlisted or sample.get("unlisted_labels", []):
                detections = detections.take(~np.isin(detections.labels, unlisted))
            image_id, path = sample.get("img_id"), sample.get("img_path", "")
            if with_masks:
                _validate_masks(detections, instances)
                assert detections.masks is not None
                masks = encode_masks(detections.masks, instances, tuple(sample["ori_shape"][:2]))
                detections = replace(detections, masks=None)
            image = match_image(detections, build_ground_truth(instances), image_id, path)
            image = replace(image, dataset_name=sample.get("dataset_name"), masks=masks)
            self.results.append(image)

    def compute_metrics(self, results: list[MatchedImage]) -> dict[str, float]:
        """Returns `CocoResult.summarize`'s keys, `best_f1` and `best_f1_thr`, and sets `report`."""
        for iou_type in self.iou_types if self.outfile_prefix else ():
            self._write_results(results, iou_type)
        if self.format_only:
            return {}
        classes = self.dataset_meta["classes"]
        cocos = [evaluate_coco(results, len(classes), iou_type) for iou_type in self.iou_types]
        table = build_match_table(results)
        counts = count_detections(table, len(classes))
        curves = counts.compute_curves()
        threshold = find_best_threshold(curves["f1"])
        metrics = {key: value for coco in cocos for key, value in coco.summarize().items()}
        metrics.update(best_f1=float(curves["f1"].max()), best_f1_thr=threshold)
        names = list(dict.fromkeys(image.dataset_name for image in results if image.dataset_name))
        for name, iou_type in product(names, self.iou_types):
            part = [image for image in results if image.dataset_name == name]
            summary = evaluate_coco(part, len(classes), iou_type).summarize()
            keys = (f"{iou_type}_mAP", f"{iou_type}_mAP_50")
            metrics.update((f"{name}/{key}", summary[key]) for key in keys)
        examples = results[:: math.ceil(len(results) / _EXAMPLE_COUNT)]
        self.report = dict(
            metrics=metrics,
            classes=list(classes),
            images=len(results),
            datasets=names,
            per_class=[_summarize_class(cocos, counts, c, threshold) for c in range(len(classes))],
            f1_curve={name: values.tolist() for name, values in curves.items()},
            confusion=count_confusions(table, len(classes), threshold),
            examples=[_serialize_example(image, threshold) for image in examples],
        )
        self.images = list(results) if self.keep_images else []
        rows = zip(classes, self.report["per_class"]) if self.classwise else ()
        key = "mask_ap" if "segm" in self.iou_types else "ap"
        return metrics | {f"{name}_precision": row[key] for name, row in rows if row["objects"]}

    def _get_instances(self, sample: dict) -> list[dict]:
        """Returns the sample's annotations, from `ann_file` if that is set."""
        if not self.ann_file:
            if "instances" not in sample:
                raise ConfigError(
                    "YOLOv10Metric needs ann_file, or 'instances' among the meta_keys."
                )
            return sample["instances"]
        if self._instances_by_image is None:
            content = read_coco(Path(self.ann_file))
            ids = get_category_ids(content["categories"], self.dataset_meta["classes"])
            # CocoDataset numbers its classes in the file's order, whatever order metainfo has.
            if set(self.category_ids or ()) != set(ids):
                self.category_ids = ids
            self._instances_by_image = group_instances(content, self.category_ids or ())
        if sample["img_id"] not in self._instances_by_image:
            raise DataError(f"{self.ann_file} has no image with id {sample['img_id']}.")
        return self._instances_by_image[sample["img_id"]]

    def _write_results(self, images: list[MatchedImage], iou_type: str) -> None:
        """Writes the detections in COCO's results format."""
        path = Path(f"{self.outfile_prefix}.{iou_type}.json")
        if not self.category_ids:
            message = f"The dataset has no category ids, so those in {path} count from 0."
            print_log(message, "current", logging.WARNING)
        ids = self.category_ids or range(len(self.dataset_meta["classes"]))
        rows = [
            dict(image_id=image.image_id, category_id=ids[label], bbox=box, score=score)
            for image in images
            for box, score, label in zip(
                convert_to_xywh(image.detections.boxes).tolist(),
                image.detections.scores.tolist(),
                image.detections.labels.tolist(),
            )
        ]
        if iou_type == "segm":
            rles = (rle for image in images if image.masks for rle in image.masks.detections)
            rows = [dict(row, segmentation=rle) for row, rle in zip(rows, rles, strict=True)]
        with atomic_write(path) as file:
            file.write(json.dumps(rows).encode())


def _validate_masks(detections: Detections, instances: Sequence[dict]) -> None:
    if detections.masks is None:
        raise ConfigError("YOLOv10Metric has metric='segm', but the model predicts no masks.")
    if instances and not any("mask" in instance for instance in instances):
        raise ConfigError(
            "YOLOv10Metric has metric='segm', but the samples' instances have no mask. Set "
            "with_mask=True in YOLOv10Dataset."
        )


def _summarize_class(
    cocos: Sequence[CocoResult], counts: DetectionCounts, label: int, threshold: float
) -> dict[str, Any]:
    """Returns one class's entry of `report`, with precision and recall at `threshold`."""
    curves, index = counts.compute_curves(label), np.searchsorted(THRESHOLDS, threshold)
    *segm, coco = cocos
    return dict(
        dict(mask_ap=compute_valid_mean(segm[0].precision[:, :, label, 0])) if segm else {},
        objects=int(counts.objects[label]),
        ap=compute_valid_mean(coco.precision[:, :, label, 0]),
        ap50=compute_valid_mean(coco.precision[0, :, label, 0]),
        precision=curves["precision"][index] if counts.detections[label, index] else None,
        recall=curves["recall"][index],
        threshold=find_best_threshold(curves["f1"]) if curves["f1"].any() else None,
        precision50=coco.precision[0, :, label, 0].round(4).tolist(),
    )


def _serialize_example(image: MatchedImage, threshold: float) -> dict[str, Any]:
    """Returns an image's objects and detections under the keys that best_report.json stores."""
    detections = image.detections.take(image.detections.scores > threshold)
    boxes, labels, is_ignored, _ = image.ground_truth
    example: dict[str, Any] = dict(
        path=image.path,
        truth=[boxes[~is_ignored].tolist(), labels[~is_ignored].tolist()],
        found=[detections.boxes.tolist(), detections.labels.tolist(), detections.scores.tolist()],
    )
    if masks := image.masks:
        tolerance = max(masks.shape) / 1000  # about half a pixel of a thumbnail

        def trace_rle(rle: dict) -> list[list]:
            return [part.ravel().tolist() for part in trace_polygons(decode_rle(rle), tolerance)]

        objects = compress(zip(masks.objects, masks.is_box_only), ~is_ignored)
        example["polygons"] = dict(
            truth=[[] if is_box_only else trace_rle(rle) for rle, is_box_only in objects],
            found=list(map(trace_rle, masks.detections[: len(detections)])),
        )
    return example
