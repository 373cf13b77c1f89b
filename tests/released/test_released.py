"""Checkpoints, exports and run directories of version 0.1 still open and resume."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from mmdet.apis import init_detector
from mmengine.config import Config

from mmdet_yolov10 import ConfigError, YOLOv10Inferencer, evaluate, train
from mmdet_yolov10.config.files import load_config
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import predict_one, write_child_config


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("run/expected.json").read_text())


@pytest.mark.parametrize("name", ["best.pth", "model.onnx", "openvino"])
def test_predictions_are_unchanged(name, expected):
    image = np.random.RandomState(0).randint(0, 256, (64, 64, 3)).astype(np.uint8)
    detections = predict_one(
        YOLOv10Inferencer(f"run/{name}", precision="fp32"), image, score_thr=0, max_det=1
    )
    assert detections["scores"] == pytest.approx(expected["best_detection"]["scores"], rel=1e-5)
    assert detections["bboxes"] == expected["best_detection"]["bboxes"]


@pytest.mark.skipif(cv2.__version__ < "5", reason="the expected losses were recorded with OpenCV 5")
def test_the_run_resumes_to_the_same_weights(expected):
    last = read_checkpoint(train("run/tiny.py", resume=True).last)
    assert last.content["ema"]["updates"] == expected["ema_updates_at_epoch_3"]
    history = last.content["message_hub"]["runtime_info"]["history"]
    losses = {str(epoch): row["loss"] for epoch, row in history.items()}
    assert losses == pytest.approx(expected["history"], rel=1e-3)
    averaged = last.state_dict | last.content["ema"]["statistics"]
    for name, values in expected["weights_at_epoch_3"].items():
        assert averaged[name].flatten()[:3].tolist() == pytest.approx(values, abs=2e-5)


def test_a_dumped_config_evaluates_trains_and_works_with_init_detector(expected):
    assert evaluate("run/best.pth", config="run/tiny.py") == evaluate("run/best.pth")
    assert init_detector("run/tiny.py", "run/best.pth", device="cpu").bbox_head.num_classes == 3
    assert train("run/tiny.py", epochs=1).last == Path("run/run2/epoch_1.pth").absolute()


def test_a_dumped_schedule_hook_is_migrated_to_its_successors(expected):
    dumped = Config.fromfile("run/tiny.py")
    dumped.default_hooks.schedule.update(
        nominal_batch_size=8, final_lr_share=0.2, warmup_momentum=0.5
    )
    dumped.optim_wrapper.paramwise_cfg = dict(lr_mults=dict(neck=3))
    cfg = load_config(dumped)
    lr, momentum = cfg.param_scheduler
    assert (lr.final_share, momentum.start, "schedule" in cfg.default_hooks) == (0.2, 0.5, False)
    assert cfg.default_hooks.accumulation.nominal_batch_size == 8
    assert cfg.optim_wrapper.paramwise_cfg == dict(
        flat_decay_mult=0, custom_keys=dict(neck=dict(lr_mult=3))
    )


@pytest.mark.parametrize(
    "text",
    [
        "default_hooks = dict(schedule=dict(nominal_batch_size=8))",
        "optim_wrapper = dict(paramwise_cfg=dict(lr_mults=dict(neck=3)))",
    ],
)
def test_a_handwritten_config_with_removed_keys_is_rejected(text, tmp_path):
    with pytest.raises(ConfigError, match="no longer read"):
        load_config(write_child_config(tmp_path, "yolov10_n_coco", text))
