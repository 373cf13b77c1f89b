"""A run directory and exports of version 0.2, with `tile`, still open, evaluate and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmdet_yolov10 import YOLOv10Inferencer, evaluate, export, train
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import predict_one
from yolov10_runtime.media.images import read_image

MODEL_NAMES = ["best.pth", "model.onnx", "openvino"]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_2.tar.xz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_predicts(weights, expected_detections):
    image = read_image("data/val2017/000001.jpg")[0]
    actual = predict_one(
        YOLOv10Inferencer(weights, precision="fp32"), image, score_thr=0, max_det=3
    )
    assert actual["labels"] == expected_detections["labels"]
    np.testing.assert_allclose(actual["scores"], expected_detections["scores"], rtol=1e-4)
    np.testing.assert_allclose(actual["bboxes"], expected_detections["bboxes"], atol=1e-3)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_predictions_are_unchanged(name, expected):
    assert_predicts(f"run/{name}", expected["detections"][name])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_metrics_are_unchanged(name, expected):
    metrics, expected_metrics = evaluate(f"run/{name}", data="data"), expected["metrics"][name]
    assert {key: metrics[key] for key in expected_metrics} == pytest.approx(expected_metrics)


def test_a_new_export_of_the_checkpoint_keeps_its_tile(expected):
    path = export("run/best.pth", out="new.onnx")
    assert_predicts(path, expected["detections"]["model.onnx"])


@pytest.mark.parametrize("config", ["tiny.py", "run/tiny.py"])
def test_the_run_resumes_to_the_same_weights(config, expected):
    # The dumped config names the absolute path at which the data was generated.
    last = read_checkpoint(train(config, work_dir="run", resume=True, data="data").last)
    assert Path(last.source) == Path("run/epoch_60.pth").absolute() and last.tile == 96
    assert last.content["ema"]["updates"] == expected["ema_updates"]
    history = last.content["message_hub"]["runtime_info"]["history"]
    losses = {epoch: history[int(epoch)]["loss"] for epoch in expected["history"]}
    assert losses == pytest.approx(expected["history"], rel=1e-3)
    averaged = last.state_dict | last.content["ema"]["statistics"]
    for name, values in expected["final_weights"].items():
        assert averaged[name].flatten()[:3].tolist() == pytest.approx(values, abs=2e-5)
