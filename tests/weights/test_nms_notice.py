"""Weights that Ultralytics selected with NMS cause a warning when they run without it."""

import logging

import pytest
import torch

from mmdet_yolov10 import YOLOv10Inferencer, evaluate
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import generate_official_state, read_log, run_command
from tests.weights.test_weights import build_ultralytics_module

NOTICE = "selected with NMS"


def write_ultralytics_checkpoint(path, **head_attributes):
    with pytest.MonkeyPatch.context() as patch:
        model = build_ultralytics_module(generate_official_state("n"), patch)
        model.names = dict(enumerate(["disc", *map(str, range(1, 80))]))
        vars(model.get_submodule("model.23")).update(head_attributes)
        torch.save(dict(model=model, train_args=dict(imgsz=64)), path)
    return path


@pytest.fixture(scope="module")
def nms_weights(tmp_path_factory):
    return write_ultralytics_checkpoint(tmp_path_factory.mktemp("nms") / "best.pt", _end2end=False)


@pytest.mark.parametrize("attributes", [{}, dict(_end2end=True)])
def test_nms_free_checkpoints_are_not_marked(attributes, tmp_path):
    path = write_ultralytics_checkpoint(tmp_path / "best.pt", **attributes)
    assert not read_checkpoint(path).selected_with_nms


def test_conversion_keeps_selected_with_nms(nms_weights, tmp_path):
    assert run_command("convert", nms_weights, tmp_path / "converted.pth") == 0
    assert read_checkpoint(tmp_path / "converted.pth").selected_with_nms


@pytest.mark.parametrize("nms", [False, True])
def test_prediction_suggests_nms_flag(nms, nms_weights, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("yolov10_runtime"), "handlers", [caplog.handler])
    YOLOv10Inferencer(nms_weights, backend="torch", nms=nms)
    assert (NOTICE in caplog.text and "pass --nms" in caplog.text) != nms


@pytest.mark.parametrize(("nms", "backend"), [(False, None), (False, "torch"), (True, None)])
def test_evaluation_suggests_nms_flag(nms, backend, nms_weights, shapes, tmp_path):
    flags = dict(data=shapes, work_dir=tmp_path, backend=backend, nms=nms)
    evaluate(nms_weights, cfg_options={"default_hooks.report.plots": False}, **flags)
    last_line = read_log(tmp_path).splitlines()[-1]
    assert (NOTICE in last_line and "pass --nms" in last_line) != nms
