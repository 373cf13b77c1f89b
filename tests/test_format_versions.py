"""Checkpoints and exports are written as format 4, and the earlier formats keep their meaning."""

import json

import cv2
import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS

from mmdet_yolov10 import resolve, train
from mmdet_yolov10.weights import Checkpoint, build_metadata, read_checkpoint
from tests.support.common import build_quick_flags
from tests.support.tray_dataset import write_dataset
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.media.pixel_scaling import LEGACY_PIXEL_SCALING, PIXEL_SCALING

FORMAT_3_FIELDS = dict(whole_image_pass=True, pixel_scaling=PIXEL_SCALING, split=dict(val=["a"]))
LEGACY_DEFAULTS = dict(whole_image_pass=False, pixel_scaling=LEGACY_PIXEL_SCALING, split=None)


def get_format_3_fields(description):
    return {name: getattr(description, name) for name in FORMAT_3_FIELDS}


def test_formats_3_and_4_round_trip():
    meta = build_metadata({}, ["a"], 320, 640, **FORMAT_3_FIELDS)
    assert meta["yolov10"]["format_version"] == 4
    meta["yolov10"]["format_version"] = 3
    assert get_format_3_fields(Checkpoint("new.pth", dict(meta=meta))) == FORMAT_3_FIELDS
    text = ModelInfo(["a"], [8], 320, "one2one", **FORMAT_3_FIELDS).to_json()
    assert json.loads(text)["format_version"] == 4
    assert get_format_3_fields(ModelInfo.from_json(text, "new.onnx")) == FORMAT_3_FIELDS
    fields = dict(json.loads(text), format_version=3)
    del fields["has_masks"]
    assert ModelInfo.from_json(json.dumps(fields), "old.onnx") == ModelInfo.from_json(text, "")


@pytest.mark.parametrize("version", [1, 2])
def test_older_formats_keep_legacy_defaults(version):
    meta = dict(yolov10=dict(format_version=version, model={}, imgsz=320))
    assert get_format_3_fields(Checkpoint("old.pth", dict(meta=meta))) == LEGACY_DEFAULTS
    fields = dict(classes=["a"], strides=[8], imgsz=320, branch="one2one", format_version=version)
    info = ModelInfo.from_json(json.dumps(fields), "old.onnx")
    assert get_format_3_fields(info) == LEGACY_DEFAULTS


def test_third_party_weights_use_current_pixel_scaling():
    assert Checkpoint("other.pth", dict(state_dict={})).pixel_scaling == PIXEL_SCALING


@pytest.mark.parametrize("version", [LEGACY_PIXEL_SCALING, PIXEL_SCALING])
def test_stored_pixel_scaling_is_kept_except_in_a_new_run(version, tmp_path):
    data = write_dataset(tmp_path / "data", ["a"], (64, 64), *[[[(0, 8, 8, 40, 40)]] * 2] * 2)
    narrow_range = np.linspace(30_000, 31_000, 64 * 64).reshape(64, 64).astype(np.uint16)
    cv2.imwrite(str(data / "images/val/0.png"), narrow_range)
    train("yolov10_n_coco", **build_quick_flags(data, tmp_path / "run", epochs=1))
    path = tmp_path / "run/epoch_1.pth"
    content = torch.load(path, weights_only=True)
    content["meta"]["yolov10"]["pixel_scaling"] = version
    torch.save(content, path)

    def is_stretched(cfg):
        return np.ptp(DATASETS.build(cfg.test_dataloader.dataset)[0]["inputs"].numpy()) > 100

    expected = version == PIXEL_SCALING
    assert (
        is_stretched(resolve("yolov10_n_coco", "test", data=data, weights=path, imgsz=64))
        == expected
    )
    assert is_stretched(resolve("yolov10_n_coco", "train", data=data, weights=path))
    resumed = train("yolov10_n_coco", resume=path, epochs=2, work_dir=tmp_path / "resumed")
    assert read_checkpoint(resumed.last).pixel_scaling == version
