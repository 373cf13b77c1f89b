"""Measured BatchNorm statistics, automatic flipping, unused options, and unusual class names."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from mmdet_yolov10 import evaluate, resolve, train
from mmdet_yolov10.config.flipping import find_chiral_classes
from mmdet_yolov10.engine.hooks import ema
from mmdet_yolov10.models.build import load_detector
from mmdet_yolov10.weights import read_checkpoint
from tests.datasets.test_splits import generate_image, write_yolo_dataset
from tests.support.common import (
    NO_PLOTS,
    ROOT,
    build_quick_flags,
    build_runner,
    build_train_arguments,
)
from yolov10_runtime.errors import ConfigError


def write_dataset_with_classes(directory, classes):
    return write_yolo_dataset(
        directory / "data", {f"{n}.jpg": generate_image(n) for n in range(5)}, classes
    )


def test_a_short_run_saves_and_validates_measured_batch_norm_statistics(
    shapes, seeded_n, tmp_path, monkeypatch
):
    batches, validated = [], []
    monkeypatch.setattr(ema, "measure_statistics", measure := Mock(wraps=ema.measure_statistics))
    flags = dict(weights=seeded_n, batch_size=8, epochs=3, hook=lambda _, b: batches.append(b))
    runner = build_runner(shapes, tmp_path, "yolov10_n_finetune", **flags)
    name = "bbox_head.one2one.cls_towers.0.3.norm.running_var"
    evaluate_metrics = runner.val_evaluator.evaluate
    runner.val_evaluator.evaluate = lambda size: (
        validated.append(runner.model.state_dict()[name].clone()) or evaluate_metrics(size)
    )
    runner.train()
    saved = read_checkpoint(tmp_path / "epoch_3.pth")
    model = load_detector(saved).train()
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = None  # the cumulative average of the batches
        norm.num_batches_tracked.zero_()
    measured_batches = measure.call_args.args[2]
    assert [len(batch["inputs"]) for batch in measured_batches] == [8] * 8
    assert measured_batches[-1] is batches[-1]
    with torch.no_grad():
        for batch in measured_batches:
            model(model.data_preprocessor(batch)["inputs"])
    for key in (key for key in saved.state_dict if "running_" in key):
        torch.testing.assert_close(
            saved.state_dict[key], model.state_dict()[key], rtol=0.01, atol=0.01
        )
    assert not torch.allclose(saved.state_dict[name], saved.content["ema"]["statistics"][name], 0.1)
    assert torch.equal(validated[-1], saved.state_dict[name])
    frozen = "backbone.stem.norm.running_var"
    assert torch.equal(saved.state_dict[frozen], read_checkpoint(seeded_n).state_dict[frozen])


def test_statistics_measured_on_a_tiny_dataset_preserve_ap(learned, shapes, tmp_path):
    """At a learning rate of 0, only the measured statistics can change the score."""
    expected = evaluate(learned.best, data=shapes, work_dir=tmp_path)["coco/bbox_mAP"]
    options = {"model": read_checkpoint(learned.best).model, "optim_wrapper.optimizer.lr": 0}
    for seed in range(3):
        flags = dict(weights=learned.best, imgsz=96, epochs=1, seed=seed)
        run = train(
            "yolov10_n_coco", **build_quick_flags(shapes, tmp_path / str(seed), options, **flags)
        )
        assert run.metrics["coco/bbox_mAP"] > expected - 0.1


def test_measuring_statistics_does_not_change_training(shapes, tmp_path, monkeypatch):
    options = {"default_hooks.checkpoint": dict(by_epoch=False, interval=1)}  # in mid-epoch
    states = []
    for sample_batches in (ema.sample_batches, lambda *args: []):
        monkeypatch.setattr(ema, "sample_batches", sample_batches)
        runner = build_runner(shapes, tmp_path / str(len(states)), options=options, epochs=1)
        states.append(runner.train().state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_chiral_class_names_are_detected():
    chiral = [
        "arrow_left",
        "TurnRight",
        "LEFT HAND",
        "turnleft",
        "eye_L",
        "eye_R",
        "左转",
        "b",
        "d",
    ]
    achiral = [
        "bright light",
        "copyright",
        "upright piano",
        "cleft",
        "size L",
        "p",
        "eastern bluebir",
    ]
    assert find_chiral_classes([*achiral, *chiral]) == chiral


@pytest.mark.parametrize(
    ("classes", "flags", "probability"),
    [
        ("cat\ndog", {}, 0.5),
        ("cat\ndog", dict(flip=False), 0),
        ("cat\ndog", dict(cfg_options=dict(flip=0)), 0),
        ("arrow_left\narrow_right", {}, 0),
        ("arrow_left\narrow_right", dict(flip=True), 0.5),
    ],
)
def test_flipping_is_disabled_for_chiral_classes_unless_requested(
    classes, flags, probability, tmp_path, capsys
):
    data = write_dataset_with_classes(tmp_path, classes)
    cfg = resolve("yolov10_n_coco", "train", data=data, work_dir=tmp_path, **flags)
    assert resolve(cfg).train_dataloader.dataset.pipeline[1].flip == probability
    assert ("Flipping is off" in capsys.readouterr().out) == ("left" in classes and not probability)
    builtin_cfg = resolve(
        "retinanet_yolov10n_gn_fpn", "train", data=data, work_dir=tmp_path, **flags
    )
    transforms = builtin_cfg.train_dataloader.dataset.pipeline
    assert [transform.prob for transform in transforms if transform.type == "RandomFlip"] == [
        probability
    ]


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("fliplr", "mean flip"),
        ("lr", "lr"),
        ("train_pipeline.0.prob", "a variable"),
        ("model.test_cfg.conf", "takes score_thr"),
    ],
)
def test_an_unused_option_raises_with_a_hint(key, hint):
    with pytest.raises(ConfigError, match=f"Nothing reads.*{hint}"):
        resolve("rtmdet_tiny_nms_free", "train", {key: 0})


def test_class_names_are_not_expanded_as_config_templates(tmp_path):
    classes = ("{{ fileDirname }}", "{{_base_.x}}", "{{$HOME:x}}", "left")
    data = write_dataset_with_classes(tmp_path, "\n".join(classes))
    train("yolov10_n_coco", **build_quick_flags(data, tmp_path / "run", epochs=1))
    result = train("yolov10_n_coco", resume=True, work_dir=tmp_path / "run", epochs=2)
    cfg = type(resolve("yolov10_n_coco")).fromfile(tmp_path / "run/yolov10_n_coco.py")
    assert (
        cfg.val_dataloader.dataset.model_classes == classes == read_checkpoint(result.last).classes
    )
    with pytest.raises(ConfigError, match="confuse left"):
        evaluate(result.last, tta=True, work_dir=tmp_path / "test")


def test_class_names_are_escaped_in_an_ascii_locale(tmp_path):
    data = write_dataset_with_classes(tmp_path, "红色\n蓝色")
    ascii_only = dict(os.environ, LC_ALL="POSIX", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    for arguments in (
        ["check_data", data, "--imgsz", 64, "--work-dir", tmp_path / "check"],
        [*build_train_arguments(data, tmp_path / "run", 1), "--cfg-options", NO_PLOTS],
    ):
        command = [sys.executable, "-m", "mmdet_yolov10", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, env=ascii_only, cwd=ROOT)
        assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
        assert "\\u84dd\\u8272" in result.stdout
