"""The Python API, from training to export, on generated data."""

import json
import shutil

import numpy as np
import pytest

import mmdet_yolov10
from mmdet_yolov10 import YOLOv10Inferencer, evaluate, export, load_dataset, train
from mmdet_yolov10.weights import read_checkpoint, save_checkpoint
from tests.support.common import (
    assert_same_weights,
    build_quick_flags,
    predict_one,
    read_log,
    run_command,
    run_python,
)
from yolov10_runtime import errors
from yolov10_runtime.errors import DataError, WeightsError

AP = "coco/bbox_mAP"
NO_PLOTS = {"default_hooks.report.plots": False}


def test_the_error_classes_are_exported():
    for error_class in (value for value in vars(errors).values() if isinstance(value, type)):
        if issubclass(error_class, errors.UserError):
            assert getattr(mmdet_yolov10, error_class.__name__) is error_class


def test_training_learns(learned):
    assert learned.metrics[AP] > 0.6 and learned.metrics["coco/bbox_mAP_50"] > 0.85


def test_a_checkpoint_is_evaluated_without_a_config(learned, tmp_path):
    assert run_command("test", learned.best, "--work-dir", tmp_path) == 0
    assert json.loads((tmp_path / "metrics.json").read_text()) == learned.metrics


@pytest.mark.parametrize(("export_format", "name"), [("onnx", "model.onnx"), ("openvino", "model")])
def test_an_export_evaluates_and_predicts_like_its_checkpoint(
    export_format, name, learned, tmp_path
):
    path = export(learned.best, format=export_format, out=tmp_path / name)
    data = learned.work_dir.parent / "data"
    metrics = evaluate(path, data=data, work_dir=tmp_path, cfg_options=NO_PLOTS)
    assert metrics[AP] == pytest.approx(learned.metrics[AP], abs=1e-3)
    info = load_dataset(data, "val").get_data_info(0)
    detections = predict_one(YOLOv10Inferencer(path, padding="square"), info["img_path"], max_det=1)
    boxes = [i["bbox"] for i in info["instances"] if i["bbox_label"] == detections["labels"][0]]
    assert np.abs(np.subtract(boxes, detections["bboxes"])).max(1).min() < 3


def test_exports_and_cached_graphs_run_without_torch(learned, shapes, tmp_path):
    exported = export(learned.best, out=tmp_path / "model.onnx")
    expected = predict_one(
        YOLOv10Inferencer(learned.best, device="cpu"), shapes / "val2017/000001.jpg"
    )
    result = run_python(f"""
import json, sys
sys.modules.update(dict.fromkeys(["torch", "mmengine", "mmcv", "mmdet", "mmdet_yolov10"]))
from yolov10_runtime import YOLOv10Inferencer
for weights in {[str(exported), str(learned.best)]!r}:
    inferencer = YOLOv10Inferencer(weights, device="cpu")
    result = inferencer({str(shapes / "val2017/000001.jpg")!r}, return_vis=True)
print(json.dumps(result["predictions"][0]))
""")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == expected and expected["labels"]


def test_two_runs_in_one_process_have_equal_weights_and_separate_logs(shapes, tmp_path):
    first = train("yolov10_n_coco", **build_quick_flags(shapes, tmp_path))
    log = read_log(tmp_path)
    second = train("yolov10_n_coco", **build_quick_flags(shapes, tmp_path))
    assert (first.work_dir, second.work_dir) == (tmp_path, tmp_path / "run2")
    assert_same_weights(first.last, second.last)
    assert read_log(tmp_path) == log and "Epoch(train) [2]" in read_log(second.work_dir)


def test_tta_maps_flipped_boxes_back(learned, tmp_path):
    flags = dict(tta=True, work_dir=tmp_path)
    tta_ap = evaluate(learned.best, cfg_options=NO_PLOTS, **flags)[AP]
    # The shapes are symmetric, so flipped images alone score well only if boxes are flipped back.
    flipped_only = {
        **NO_PLOTS,
        "tta_pipeline.1.transforms": [
            [dict(type="RandomFlip", prob=1.0)],
            [dict(type="YOLOv10Letterbox", imgsz=96)],
            [dict(type="YOLOv10PackInputs")],
        ],
    }
    flipped_ap = evaluate(learned.best, cfg_options=flipped_only, **flags)[AP]
    assert len({tta_ap, flipped_ap, learned.metrics[AP]}) == 3
    assert min(tta_ap, flipped_ap) > learned.metrics[AP] - 0.05


def test_shared_classes_are_evaluated_and_the_others_are_logged(learned, tmp_path):
    data = shutil.copytree(learned.work_dir.parent / "data", tmp_path / "data")
    for file in data.glob("annotations/*.json"):
        file.write_text(file.read_text().replace('"square"', '"crate"').replace('"disc"', '"Disc"'))
    options = {**NO_PLOTS, "test_evaluator.classwise": True}
    all_metrics = evaluate(learned.best, cfg_options=options, work_dir=tmp_path / "all")
    shared_metrics = evaluate(learned.best, data=data, cfg_options=options, work_dir=tmp_path)
    expected = [all_metrics[f"coco/{name}_precision"] for name in ("disc", "triangle")]
    assert (
        shared_metrics[AP] == pytest.approx(np.mean(expected))
        and shared_metrics["coco/best_f1"] > 0.8
    )
    assert "these classes are left out: crate." in read_log(tmp_path)
    options["test_dataloader.dataset.metainfo.classes"] = ("triangle",)
    assert evaluate(learned.best, cfg_options=options, work_dir=tmp_path)[AP] == expected[1]
    options["test_dataloader.dataset.metainfo.classes"] = ("crate",)
    with pytest.raises(DataError, match="no boxes of the classes"):
        evaluate(learned.best, data=data, cfg_options=options, work_dir=tmp_path)


def test_a_checkpoints_pipeline_cannot_name_code(learned, tmp_path):
    content = read_checkpoint(learned.best).content
    content["meta"]["cfg"] = content["meta"]["cfg"].replace("'LoadAnnotations'", "'os.getcwd'")
    save_checkpoint(content, tmp_path / "a.pth")
    with pytest.raises(WeightsError, match="give its config"):
        evaluate(tmp_path / "a.pth", work_dir=tmp_path)
