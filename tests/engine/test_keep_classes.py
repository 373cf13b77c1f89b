import numpy as np
import pytest
import torch

from mmdet_yolov10 import YOLOv10Inferencer, compare, evaluate, export, resolve, train
from mmdet_yolov10.models.build import load_detector
from mmdet_yolov10.weights import Checkpoint, build_metadata, read_checkpoint
from mmdet_yolov10.weights.class_groups import plan_class_groups
from mmdet_yolov10.weights.matching import transfer_weights
from tests.support.common import (
    assert_same_detections,
    assert_same_weights,
    fine_tune,
    predict_one,
    read_log,
    run_command,
    write_relabelled_copy,
)
from yolov10_runtime.errors import ConfigError, WeightsError

OLD_CLASSES = ["disc", "square", "triangle"]


@pytest.fixture(scope="module")
def coins(learned_data, tmp_path_factory):
    """The discs under a new name; the other shapes have no labels."""
    directory = tmp_path_factory.mktemp("coins") / "coins"
    return write_relabelled_copy(learned_data, directory, dict(disc="coin"))


@pytest.fixture(scope="module")
def extended(learned, coins, tmp_path_factory):
    return fine_tune(learned.best, coins, tmp_path_factory.mktemp("extended"), keep_classes=True)


def detect(weights, data, classes=None, **options):
    options = dict(backend="torch", precision="fp32", score_thr=0.05) | options
    inferencer = YOLOv10Inferencer(weights, classes=classes, **options)
    return predict_one(inferencer, str(data / "val2017/000001.jpg"))


def test_old_classes_keep_their_scores_and_boxes(learned, extended, coins):
    assert read_checkpoint(extended.best).classes == (*OLD_CLASSES, "coin")
    for options in ({}, dict(nms=True)):
        expected = detect(learned.best, coins, **options)
        assert detect(extended.best, coins, OLD_CLASSES, **options) == expected
    assert extended.metrics["coco/bbox_mAP"] > 0.7
    assert "no longer detect" not in read_log(extended.work_dir)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.onnx", {}), ("b.onnx", dict(layout="official")), ("c", dict(format="openvino"))],
)
def test_exports_detect_old_and_new_classes(name, flags, extended, coins, tmp_path):
    file = export(extended.best, out=tmp_path / name, **flags)
    expected = detect(extended.best, coins, padding="square")
    assert {0, 3} <= set(expected["labels"])
    assert_same_detections(detect(file, coins, backend="auto", padding="square"), expected)


def test_a_config_loads_the_result(extended, coins, learned_data, tmp_path):
    (config,) = extended.work_dir.glob("*.py")
    assert detect(extended.best, coins, config=config) == detect(extended.best, coins)
    metrics = evaluate(extended.best, config=config, data=[learned_data, coins], work_dir=tmp_path)
    assert metrics["coco/coins/bbox_mAP"] == pytest.approx(extended.metrics["coco/bbox_mAP"])


def test_comparison_shows_unchanged_and_added_classes(learned, extended, coins, shapes, tmp_path):
    comparison = compare(learned.best, extended.best, data=[shapes, coins], work_dir=tmp_path)
    assert comparison.overall.difference == pytest.approx(0, abs=1e-3)
    coin = comparison.per_class["coin"]
    assert coin.a is None and coin.b == pytest.approx(extended.metrics["coco/bbox_mAP"])


def test_resuming_is_exact(extended, tmp_path):
    flags = dict(resume=extended.work_dir / "epoch_1.pth", work_dir=tmp_path)
    assert_same_weights(train("yolov10_n_finetune", **flags).last, extended.last)


def test_the_result_takes_further_classes_and_refines_old_ones(extended, learned_data, tmp_path):
    names = dict(triangle="sail", disc="Disc")
    data = write_relabelled_copy(learned_data, tmp_path / "data", names)
    run = fine_tune(extended.best, data, tmp_path / "run", keep_classes=True, epochs=1)
    checkpoint = read_checkpoint(run.last)
    assert checkpoint.classes == (*OLD_CLASSES, "coin", "sail")
    assert checkpoint.class_groups == [1, 0, 0, 2, 3]
    kept = ["square", "triangle", "coin"]
    assert detect(run.last, data, kept) == detect(extended.best, data, kept)
    before, after = (detect(weights, data, ["disc"]) for weights in (extended.best, run.last))
    assert before["scores"] != after["scores"]
    np.testing.assert_allclose(after["bboxes"][0], before["bboxes"][0], atol=2)


def test_without_the_flag_each_class_starts_from_its_own_towers(extended, coins, tmp_path):
    run = fine_tune(extended.best, coins, tmp_path, epochs=1)
    assert read_checkpoint(run.best).class_groups is None
    history = read_checkpoint(run.last).content["message_hub"]["runtime_info"]["history"]
    assert history[0]["coco/bbox_mAP"] == pytest.approx(extended.metrics["coco/bbox_mAP"], abs=1e-3)
    assert "will no longer detect disc, square, triangle." in read_log(run.work_dir)


def test_towers_of_two_groups_cannot_be_merged(extended, learned):
    state = load_detector(read_checkpoint(learned.best)).state_dict()
    with pytest.raises(WeightsError, match="separate towers"):
        transfer_weights(read_checkpoint(extended.best), state, ["disc", "square", "coin"])


def test_invalid_uses_are_rejected(extended, coins, seeded_n, tmp_path, capsys):
    with pytest.raises(ConfigError, match="needs initial weights"):
        resolve("yolov10_n_coco", "train", data=coins, keep_classes=True)
    with pytest.raises(ConfigError, match="needs a YOLOv10Detector with a DualAssignHead"):
        resolve("yolov10_n_rtmdet_head", "train", data=coins, weights=seeded_n, keep_classes=True)
    with pytest.raises(WeightsError, match="does not fit"):  # a random layer would stay frozen
        options = {"model.backbone.num_psa_blocks": 2}
        fine_tune(extended.best, coins, tmp_path, options, keep_classes=True)
    assert run_command("convert", extended.best, tmp_path / "a.pt", "--to", "official") == 1
    assert "--keep-classes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("classes", "trained", "expected"),
    [
        ("abcd", None, ([0, 0, 1, 0], [])),
        ("cd", None, ([0, 0], [])),
        ("abcd", [3], ([0, 0, 1, 2], [0, 1])),
        ("abc", [1, 2], ([0, 1, 2], [0])),
        ("abc", [0, 1], ([0, 0, 1], [1])),
    ],
)
def test_plan_separates_frozen_refined_and_new_classes(classes, trained, expected):
    meta = build_metadata(dict(bbox_head=dict(class_groups=[0, 0, 1])), "abc", 64)
    checkpoint = Checkpoint("", dict(meta=meta, state_dict=dict(weight=torch.zeros(1))))
    assert plan_class_groups(checkpoint, list(classes), trained) == expected
