"""Numeric flags and keywords are rejected outside their ranges, before any file is read."""

import numpy as np
import pytest

from mmdet_yolov10 import YOLOv10Inferencer, export, resolve
from tests.support.common import run_command
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.options import OPTION_SPECS
from yolov10_runtime.ranges import validate_ranges

POSITIONALS = dict(
    train=["train", "missing.py"],
    predict=["predict", "missing.pth", "missing.jpg"],
    export=["export", "missing.pth", "--format=onnx", "--out=model.onnx"],
    design=["analyze", "design", "missing.py"],
)


def test_every_numeric_flag_has_a_range():
    names = {name for name, spec in OPTION_SPECS.items() if spec.type in (int, float)}
    names -= {"tile", "score_thr"}  # validated against the model
    assert {"threads", "tolerance"} <= names
    for name in names:
        below_minimum = OPTION_SPECS[name].bounds[0] - 1
        for value in (below_minimum, float("nan"), float("inf"), True, "1"):
            with pytest.raises(ConfigError, match=name):
                validate_ranges({name: value})
        validate_ranges({name: np.int64(1)})


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *(("train", flag) for flag in ("--patience=-1", "--seed=-1", "--seed=4294967296")),
        *(("predict", flag) for flag in ("--threads=-1", "--threads=0", "--threads=100000")),
        *(("predict", flag) for flag in ("--nms-iou=nan", "--vid-stride=0", "--batch-size=0")),
        *(("predict", f"--line={line}") for line in ("nan,0,5,5", "0,0,inf,5", "1e30,0,5,5")),
        ("predict", "--line=5,5,5,5"),
        ("export", "--max-det=0"),
        ("design", "--tolerance=nan"),
    ],
)
def test_an_invalid_flag_is_one_error_line(command, flag, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert run_command(*POSITIONALS[command], flag) == 1
    name = flag[2:].partition("=")[0].replace("-", "_")
    assert (error := capsys.readouterr().err).startswith(f"error: {name} must be")
    assert error.count("\n") == 1 and not any(tmp_path.iterdir())


def test_invalid_keywords_are_rejected():
    with pytest.raises(ConfigError, match=r"threads must be .* got -1"):
        YOLOv10Inferencer("missing.pth", threads=-1)
    with pytest.raises(ConfigError, match=r"batch_size must be a whole number .* got 1\.5"):
        export("missing.pth", out="model.onnx", batch_size=1.5)
    for name in ("patience", "seed"):
        with pytest.raises(ConfigError, match=f"{name} must be"):
            resolve("yolov10_n_coco", "train", **{name: -1})


def test_boundary_values_are_accepted():
    validate_ranges(dict(patience=0, seed=2**32 - 1, nms_iou=1, line=(-5, 0, 5.5, 0), threads=None))
