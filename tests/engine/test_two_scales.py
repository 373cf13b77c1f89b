"""Tiny and large objects in one dataset: both are learned, and every predictor detects both."""

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample

from mmdet_yolov10 import YOLOv10Inferencer, evaluate, export, load_dataset, resolve, train
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import assert_same_weights, build_detector, build_quick_flags, predict_one
from tests.support.tray_dataset import write_trays
from yolov10_runtime.geometry.boxes import compute_pairwise_iou

FINETUNE = "yolov10_n_finetune"


@pytest.fixture(scope="module")
def trays(tmp_path_factory):
    return write_trays(tmp_path_factory.mktemp("trays"), 8, (384, 512), grid=(3, 4))


@pytest.fixture(scope="module")
def tray_run(trays, n_weights, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("tray_run")
    flags = build_quick_flags(trays, work_dir, weights=n_weights, imgsz=96)
    return train(FINETUNE, **dict(flags, epochs=4, batch_size=8))


@pytest.mark.parametrize(
    ("flags", "options", "expected"),
    [
        ({}, {}, True),
        (dict(tile=128), {}, True),
        (dict(tile=512), {}, False),
        (dict(tile="off"), {}, False),
        ({}, {"train_dataloader.dataset.pipeline.0.whole_image_pass": False}, False),
    ],
)
def test_training_and_evaluation_agree_on_whole_image_pass(
    flags, options, expected, trays, seeded_n
):
    cfg = resolve(FINETUNE, "train", options, data=trays, imgsz=96, weights=seeded_n, **flags)
    for loader, index in (("train", 0), ("val", 1), ("test", 1)):
        transform = cfg[f"{loader}_dataloader"].dataset.pipeline[index]
        assert transform.get("whole_image_pass", False) == expected
    assert resolve(cfg, "train").to_dict() == cfg.to_dict()


def assert_detects_both_classes(inferencer, trays):
    labels = load_dataset(trays, "val").labels
    matched_labels, detection_count = [], 0
    for index in range(len(labels)):
        rows = labels.get_box_indices(index)
        prediction = predict_one(inferencer, labels.get_path(index))
        is_match = (
            compute_pairwise_iou(labels.boxes[rows], np.reshape(prediction["bboxes"], (-1, 4)))
            > 0.5
        )
        is_match &= labels.labels[rows, None] == prediction["labels"]
        matched_labels += labels.labels[rows][is_match.any(1)].tolist()
        detection_count += len(prediction["labels"])
    assert (np.bincount(matched_labels, minlength=2) >= 0.75 * np.bincount(labels.labels)).all()
    assert len(matched_labels) > 0.7 * detection_count


def evaluate_ap50(weights, trays, work_dir, **flags):
    options = {"default_hooks.report.plots": False}
    metrics = evaluate(weights, data=trays, work_dir=work_dir, cfg_options=options, **flags)
    return metrics["coco/bbox_mAP_50"]


def test_both_classes_are_learned(tray_run, trays, tmp_path, monkeypatch):
    best, expected = tray_run.best, tray_run.metrics["coco/bbox_mAP_50"]
    assert expected > 0.85 and read_checkpoint(best).whole_image_pass
    assert evaluate_ap50(best, trays, tmp_path) == expected
    assert evaluate_ap50(best, trays, tmp_path, config=FINETUNE) == expected
    assert evaluate_ap50(best, trays, tmp_path, tta=True) > 0.85
    assert_detects_both_classes(YOLOv10Inferencer(best, "torch"), trays)
    for module in ("mmdet_yolov10.models.detector", "yolov10_runtime.backends.info"):
        monkeypatch.setattr(f"{module}.ONE_PASS_PIXELS", 0)
        monkeypatch.setattr(f"{module}.TILE_SIDE", 256)
    assert evaluate_ap50(best, trays, tmp_path) > 0.85
    assert_detects_both_classes(YOLOv10Inferencer(best, "torch"), trays)


@pytest.mark.parametrize("options", [{}, dict(dynamic=True), dict(end_to_end=True)], ids=str)
def test_exports_detect_both_classes(options, tray_run, trays, tmp_path):
    path = export(tray_run.best, out=tmp_path / "model.onnx", **options)
    assert evaluate_ap50(path, trays, tmp_path) > 0.85
    assert_detects_both_classes(YOLOv10Inferencer(path), trays)


def test_training_at_both_scales_resumes_exactly(tmp_path):
    data = write_trays(tmp_path / "data", 2, (192, 256), grid=(2, 2))
    options = {"default_hooks.checkpoint.max_keep_ckpts": -1}
    first = train("yolov10_n_coco", **build_quick_flags(data, tmp_path / "a", options, tile=96))
    second = train("yolov10_n_coco", resume=tmp_path / "a/epoch_1.pth", work_dir=tmp_path / "b")
    assert read_checkpoint(second.last).whole_image_pass
    assert_same_weights(first.last, second.last)


def test_a_large_image_is_preprocessed_one_tile_at_a_time(monkeypatch):
    monkeypatch.setattr("mmdet_yolov10.models.detector.ONE_PASS_PIXELS", 128**2)
    monkeypatch.setattr("mmdet_yolov10.models.detector.TILE_SIDE", 128)
    model, input_shapes = build_detector().eval(), []
    model.data_preprocessor.register_forward_hook(
        lambda module, args, output: input_shapes.append(output["inputs"].shape)
    )
    meta = dict(tile=64, ori_shape=(224, 320), img_shape=(224, 320), letterbox=(1, 1, 0, 0))
    image = torch.zeros(3, 224, 320, dtype=torch.uint8)
    with torch.no_grad():
        model.test_step(dict(inputs=[image], data_samples=[DetDataSample(metainfo=meta)]))
    assert input_shapes == [(1, 3, 128, 128)] * 6
