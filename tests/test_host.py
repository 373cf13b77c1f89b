"""The plugin with MMDetection's APIs and components."""

import json
import re

import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import RUNNERS, VISUALIZERS
from mmengine.runner.checkpoint import _load_checkpoint

from mmdet_yolov10 import config_path, evaluate
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.models.layers import ConvUnit
from mmdet_yolov10.patches import mmcv_ops
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import build_train_arguments, load_shipped_config, run_command, run_python
from yolov10_runtime.errors import WeightsError

TELEVISION_BOX = [4.82, 167.14, 154.72, 262.79]


def test_init_detector_and_det_inferencer_load_official_weights(assets, n_weights, tmp_path):
    image, path = str(assets / "data/coco/val2017/000000000139.jpg"), config_path("yolov10_n_coco")
    model = init_detector(path, n_weights, device="cpu")
    detections = inference_detector(model, image).pred_instances
    assert detections.bboxes[0].tolist() == pytest.approx(TELEVISION_BOX, abs=0.5)
    assert model.dataset_meta["classes"][detections.labels[0]] == "tv"
    result = DetInferencer(path, n_weights, "cpu", show_progress=False)(image, out_dir=tmp_path)
    assert result["predictions"][0]["bboxes"][0] == pytest.approx(TELEVISION_BOX, abs=0.5)
    assert (tmp_path / "vis/000000000139.jpg").is_file()
    with pytest.raises(WeightsError, match="does not fit"):
        init_detector(config_path("yolov10_s_coco"), n_weights, device="cpu")


def test_builtin_dataset_transforms_metric_and_tensorboard_work(
    learned, shapes, tmp_path, monkeypatch
):
    """Built and run the way mmdet's own train.py and test.py do it."""
    cfg = load_shipped_config(
        imgsz=96, epochs=1, batch_size=4, work_dir=str(tmp_path), weights=str(learned.best)
    )
    cfg.model = read_checkpoint(learned.best).model
    for stage, split in (("train", "train2017"), ("val", "val2017"), ("test", "val2017")):
        labels = str(shapes / f"annotations/instances_{split}.json")
        loader = cfg[f"{stage}_dataloader"]
        loader.dataset = dict(
            type="CocoDataset",
            ann_file=labels,
            data_prefix=dict(img=str(shapes / split)),
            metainfo=dict(classes=("disc", "square", "triangle")),
            pipeline=loader.dataset.pipeline,
        )
    cfg.train_dataloader.dataset.pipeline = [
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations"),
        dict(type="YOLOv10Mosaic", copy_paste=0.5),
        dict(type="RandomFlip", prob=0.5),
        dict(type="PackDetInputs"),
    ]
    cfg.val_evaluator = dict(type="CocoMetric", ann_file=labels)
    cfg.test_evaluator = dict(type="YOLOv10Metric", ann_file=labels)
    cfg.model.test_cfg.score_thr = 0
    cfg.visualizer.vis_backends = [dict(type="TensorboardVisBackend")]
    cfg.default_hooks.report.plots = False
    # As after DetInferencer: the visualiser's name is taken before the process's first runner.
    VISUALIZERS.build(dict(type="DetLocalVisualizer", name=cfg.visualizer.name))
    monkeypatch.setattr("mmdet_yolov10.engine.runner._RUNNER_COUNTER", iter([1, 10**6]))
    runner = RUNNERS.build(cfg)
    runner.train()
    runner.visualizer.close()
    assert any(tmp_path.rglob("events.out.tfevents.*"))
    cfg.load_from = str(tmp_path / "best.pth")
    # CocoMetric in validation and YOLOv10Metric in the test agree, to three decimals.
    best = read_checkpoint(cfg.load_from).meta["best"]["score"]
    assert (
        RUNNERS.build(cfg).test()["coco/bbox_mAP"] == pytest.approx(best, abs=6e-4) and best > 0.05
    )
    assert DetInferencer(weights=cfg.load_from, device="cpu").model.bbox_head.num_classes == 3


def test_a_config_with_an_mmdet_base_trains_resumes_and_evaluates(shapes, tmp_path):
    name = "rtmdet_tiny_nms_free"
    workers = [f"{stage}_dataloader.num_workers=0" for stage in ("train", "val", "test")]
    options = ["--cfg-options", *workers, "model.backbone.init_cfg=None"]
    assert run_command(*build_train_arguments(shapes, tmp_path, 1, name), *options) == 0
    assert run_command(*build_train_arguments(shapes, tmp_path, 2, name), *options, "--resume") == 0
    flags = ["--data", shapes, "--imgsz", 64, "--work-dir", tmp_path, *options]
    assert run_command("test", name, tmp_path / "epoch_2.pth", *flags) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert evaluate(tmp_path / "epoch_2.pth", work_dir=tmp_path / "without_config") == metrics
    assert torch.load(tmp_path / "epoch_2.pth", weights_only=True)["meta"]["epoch"] == 2


def test_custom_labels_under_coco_class_names_are_rejected(shapes, tmp_path, capsys):
    dataset = "train_dataloader.dataset"
    options = [f"{dataset}.data_root={shapes}", "model.backbone.init_cfg=None"]
    options += ["val_cfg=None", "val_dataloader=None", "val_evaluator=None"]
    options += [f"{dataset}.filter_cfg=None", "train_dataloader.num_workers=0"]
    assert (
        run_command(
            "train", "rtmdet_tiny_nms_free", "--work-dir", tmp_path, "--cfg-options", *options
        )
        == 1
    )
    assert "no boxes of the classes in its metainfo" in capsys.readouterr().err


def test_importing_the_plugin_does_not_change_builtin_models():
    result = run_python(
        """
import torch, mmcv.utils.ext_loader as loader, importlib.util, unittest.mock
if importlib.util.find_spec('mmcv._ext') is None:
    loader.load_ext = lambda *args: unittest.mock.Mock()
from mmdet.utils import register_all_modules
from mmdet.registry import MODELS
register_all_modules()
def compute_outputs():
    torch.manual_seed(0)
    model = MODELS.build(dict(
        type='RTMDet', backbone=dict(type='CSPNeXt', widen_factor=0.125, deepen_factor=0.1),
        neck=dict(type='FPN', in_channels=[32, 64, 128], out_channels=8, num_outs=5),
        bbox_head=dict(type='RetinaHead', num_classes=2, in_channels=8, feat_channels=8)))
    model.init_weights()
    return model(torch.rand(2, 3, 64, 64))[0]
before, registered = compute_outputs(), dict(MODELS.module_dict)
import mmdet_yolov10
assert all(map(torch.equal, before, compute_outputs()))
assert all(MODELS.module_dict[name] is cls for name, cls in registered.items())
"""
    )
    assert result.returncode == 0, result.stderr


def test_a_missing_mmengine_is_reported_without_a_traceback():
    result = run_python("import sys; sys.modules['mmengine'] = None; import mmdet_yolov10.cli")
    assert result.returncode == 1
    assert "[standalone]" in result.stderr and "Traceback" not in result.stderr


def test_torchvision_replaces_the_compiled_ops():
    from mmcv.ops import nms
    from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    assert nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]
    logits, labels = torch.randn(4, 3), torch.tensor([0, 3, 2, 3])
    expected = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], reduction="none")
    torch.testing.assert_close(
        mmcv_ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, "none"), expected
    )
    features, offset = torch.rand(1, 2, 3, 3), torch.zeros(1, 4, 3, 3)
    offset[:, 1] = 1  # the first channel samples one pixel to the right
    sampled = mmcv_ops.deform_conv2d(features, offset, torch.ones(2, 1, 1, 1), 1, 0, 1, 2, 2)
    torch.testing.assert_close(sampled[0, 0, :, :2], features[0, 0, :, 1:])
    torch.testing.assert_close(sampled[0, 1], features[0, 1])


def test_other_checkpoints_load_unchanged(tmp_path):
    state = {"model.0.conv.weight": torch.ones(1, 1, 1, 1)}
    torch.save(state, tmp_path / "other.pth")
    torch.testing.assert_close(_load_checkpoint(str(tmp_path / "other.pth")), state)
    moved = _load_checkpoint(str(tmp_path / "other.pth"), map_location="meta")
    assert moved["model.0.conv.weight"].is_meta
    with pytest.raises(FileNotFoundError):
        _load_checkpoint(str(tmp_path / "missing.pth"))


def test_fusing_skips_third_party_layers():
    class WithFuse(torch.nn.Module):  # as mmdet's FPG has
        def fuse(self, fuse_dict):
            raise AssertionError

        rearrange = fuse

    fused = create_fused_copy(torch.nn.Sequential(WithFuse(), ConvUnit(1, 1)), rearrange=True)
    assert isinstance(fused[1].norm, torch.nn.Identity)


def test_importing_the_plugin_adds_no_hook_to_torch():
    tables = [
        v
        for name, v in vars(torch.nn.modules.module).items()
        if re.fullmatch("_global_.*hooks", name)
    ]
    assert tables and not any(tables)
