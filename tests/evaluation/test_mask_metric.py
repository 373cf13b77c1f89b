import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_yolov10 import ConfigError
from mmdet_yolov10.datasets import YOLOv10Dataset
from mmdet_yolov10.evaluation import YOLOv10Metric, coco_ap
from tests.support.common import build_scored_sample, compute_metrics
from tests.support.masks import build_compact_masks, decode_reference, write_coloured_objects
from yolov10_runtime import Masks

KEYS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")


def build_samples(dataset, generator=None, is_compact=True):
    """Predicts each object exactly, or with a `generator` twice, shifted and with random scores."""
    samples = []
    for info in map(dataset.get_data_info, range(len(dataset))):
        shape = (info["height"], info["width"])
        objects = [item for item in info["instances"] if not item["ignore_flag"]]
        objects *= 2 if generator else 1
        masks = np.reshape([decode_reference(o["mask"], shape) for o in objects], (-1, *shape))
        scores = np.ones(len(objects))
        if generator:
            scores = generator.random(len(objects))
            for mask in masks:
                mask[:] = np.roll(mask, generator.integers(-4, 5, 2), (0, 1))
        boxes, labels = ([item[key] for item in objects] for key in ("bbox", "bbox_label"))
        sample = build_scored_sample(boxes, scores, labels, info["instances"], info["img_id"])
        sample["pred_instances"]["masks"] = (
            Masks(build_compact_masks(masks), shape) if is_compact else torch.from_numpy(masks)
        )
        samples.append(dict(sample, ori_shape=shape))
    return samples


def load_with_masks(file, **options):
    return YOLOv10Dataset(ann_file=str(file), test_mode=True, with_mask=True, **options)


def assert_equal_to_pycocotools(file, dataset, prefix, **options):
    metric = YOLOv10Metric(metric=["bbox", "segm"], outfile_prefix=str(prefix), **options)
    metric.category_ids = dataset.cat_ids
    samples = build_samples(dataset, np.random.default_rng(0))
    metrics = compute_metrics(samples, dataset.metainfo["classes"], metric)
    results = json.loads(prefix.with_suffix(".segm.json").read_text())
    for row in results:
        del row["bbox"]  # as CocoMetric does, so that sizes are those of the masks
    coco = COCO(file)
    reference = COCOeval(coco, coco.loadRes(results), "segm")
    reference.params.imgIds = [sample["img_id"] for sample in samples]
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert 0.1 < metrics["coco/segm_mAP"] < 0.9
    actual = [metrics[f"coco/segm_{key}"] for key in KEYS]
    np.testing.assert_allclose(actual, reference.stats[:6], atol=1e-9)


@pytest.mark.parametrize("source", ["samples", "ann_file", "partitions"])
def test_mask_ap_equals_pycocotools(tmp_path, source, monkeypatch):
    file = write_coloured_objects(tmp_path, seed=0, image_count=8)
    if source == "partitions":
        monkeypatch.setattr(coco_ap, "_MAX_PARTITION_SIZE", 2)
    options = dict(ann_file=str(file)) if source == "ann_file" else {}
    assert_equal_to_pycocotools(file, load_with_masks(file), tmp_path / "results", **options)


def test_mask_ap_equals_pycocotools_on_coco(assets, tmp_path):
    file = assets / "data/coco/annotations/instances_val2017.json"
    assert_equal_to_pycocotools(file, load_with_masks(file, indices=50), tmp_path / "results")


@pytest.mark.parametrize("is_compact", [True, False])
def test_perfect_masks_score_one_and_come_first(tmp_path, is_compact):
    dataset = load_with_masks(write_coloured_objects(tmp_path, seed=1))
    samples = build_samples(dataset, is_compact=is_compact)
    del samples[0]["instances"][0]["mask"]  # neither missed, nor the cause of a false positive
    metrics = compute_metrics(samples, "abc", YOLOv10Metric(metric="segm"))
    assert next(iter(metrics.items())) == ("coco/segm_mAP", pytest.approx(1))
    assert metrics["coco/bbox_mAP"] == pytest.approx(1)


def test_mask_ap_names_what_is_missing(tmp_path):
    samples = build_samples(load_with_masks(write_coloured_objects(tmp_path, seed=1)))
    for instance in samples[0]["instances"]:
        del instance["mask"]
    with pytest.raises(ConfigError, match="with_mask=True"):
        compute_metrics(samples[:1], "abc", YOLOv10Metric(metric="segm"))
    del samples[1]["pred_instances"]["masks"]
    with pytest.raises(ConfigError, match="predicts no masks"):
        compute_metrics(samples[1:2], "abc", YOLOv10Metric(metric="segm"))
