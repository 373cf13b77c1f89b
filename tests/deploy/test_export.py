"""Exported models reproduce PyTorch, and failed exports leave no files."""

import json
import sys

import cv2
import numpy as np
import onnx
import pytest

from mmdet_yolov10 import YOLOv10Inferencer
from mmdet_yolov10.deploy import exporter, quantization
from mmdet_yolov10.weights import build_metadata, save_checkpoint
from tests.support.common import (
    NO_PLOTS,
    assert_same_detections,
    build_batch,
    build_detector,
    load_onnx_graph,
    load_shipped_config,
    needs_onnxruntime,
    predict_one,
    run_command,
)
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.media.images import read_image


def run_export(weights, out, *flags):
    export_format = "onnx" if out.suffix == ".onnx" else "openvino"
    return run_command(
        "export", weights, "--format", export_format, "--out", out, "--imgsz", 192, *flags
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.onnx", []),
        ("a.onnx", ["--dynamic"]),
        ("a.onnx", ["--raw", "--batch-size", 2]),
        ("a.onnx", ["--nms"]),
        ("a.onnx", ["--fp16"]),
        ("directory", []),
        ("a.xml", ["--raw", "--fp16"]),
    ],
)
def test_exports_give_the_same_boxes_on_odd_sizes(name, flags, n_weights, photo, tmp_path):
    assert run_export(n_weights, tmp_path / name, *flags) == 0
    exported = YOLOv10Inferencer(tmp_path / name, precision="fp32")
    options = dict(imgsz=192, padding=exported.padding, nms="--nms" in flags, score_thr=0.3)
    reference = YOLOv10Inferencer(n_weights, "torch", **options)
    assert exported.class_names == reference.class_names
    for image in (photo[:333, :517], photo[100:, 3:214]):
        actual = predict_one(exported, image, score_thr=0.3)
        assert_same_detections(
            actual, predict_one(reference, image), 0.02 if "--fp16" in flags else 1e-3
        )
    if name.endswith(".onnx"):
        model = onnx.load(tmp_path / name)
        onnx.checker.check_model(model)
        operators = {node.op_type for node in model.graph.node}
        assert not operators & {"Mod", "NonZero", "If", "NonMaxSuppression"}
        assert ("TopK" in operators) == (not {"--raw", "--nms"} & set(flags))


def test_onnx_runs_without_the_inferencer(n_weights, photo, tmp_path):
    assert run_export(n_weights, tmp_path / "a.onnx", "--dynamic") == 0
    run_graph = load_onnx_graph(tmp_path / "a.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert json.loads(metadata["preprocessing"])["channel_order"] == "RGB"
    images = np.stack([photo[:416, :, ::-1].transpose(2, 0, 1)] * 2).astype(np.float32) / 255
    boxes, scores, labels, _ = run_graph(images)
    assert (boxes.shape, scores.shape, labels.dtype) == ((2, 300, 4), (2, 300), np.int64)
    assert json.loads(metadata["names"])[labels[1, 0]] == "tv"
    assert run_graph(images[:1, :, :64, :64])[1][0, 84:].max() < 1e-7
    openvino_inferencer = YOLOv10Inferencer(tmp_path / "a.onnx", "openvino", imgsz=640, raw=True)
    assert predict_one(openvino_inferencer, photo[:416])["bboxes"][0] == pytest.approx(
        boxes[0, 0], abs=0.05
    )
    with pytest.raises(ConfigError, match="--max-det"):
        openvino_inferencer(photo, max_det=3000)


@pytest.mark.parametrize("name", ["directory", pytest.param("a.onnx", marks=needs_onnxruntime)])
def test_int8_keeps_recall_and_integer_labels(
    name, assets, n_weights, photo, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(quantization, "CALIBRATION_IMAGES", 24)
    assert run_export(n_weights, tmp_path / name, "--int8", "--data", assets / "data/coco") == 0
    assert "detections at score 0.25" in capsys.readouterr().out
    validation_files = sorted(assets.glob("data/coco/val2017/*.jpg"))[:40]
    actual, expected = (
        list(YOLOv10Inferencer(weights, imgsz=192, padding="square").stream(validation_files))
        for weights in (tmp_path / name, n_weights)
    )
    assert actual[0].labels.dtype == np.int64
    counts = [sum(len(image.labels) for image in predictions) for predictions in (actual, expected)]
    assert counts[0] == pytest.approx(counts[1], rel=0.15)


def replace_first_addition(graph):
    next(node for node in graph.node if node.op_type == "Add").op_type = "Sub"


def swap_input_channels(graph):
    name = next(node for node in graph.node if node.op_type == "Conv").input[1]
    weight = next(tensor for tensor in graph.initializer if tensor.name == name)
    weight.raw_data = onnx.numpy_helper.to_array(weight)[:, ::-1].tobytes()


@pytest.mark.parametrize("corrupt_graph", [replace_first_addition, swap_input_channels])
def test_an_export_that_disagrees_is_not_written(
    corrupt_graph, n_weights, tmp_path, monkeypatch, capsys
):
    build_onnx = exporter.build_dense_onnx

    def build_corrupt_onnx(*arguments):
        model = build_onnx(*arguments)
        corrupt_graph(model.graph)
        return model

    assert run_export(n_weights, tmp_path / "a.onnx") == 0
    monkeypatch.setattr(exporter, "build_dense_onnx", build_corrupt_onnx)
    previous_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run_export(n_weights, tmp_path / "a.onnx") == 1
    assert "does not reproduce PyTorch" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == previous_files


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("name", ["a.onnx", "a.xml"])
def test_a_failed_write_is_one_error_and_keeps_the_earlier_export(name, seeded_n, tmp_path, capsys):
    import resource

    assert run_export(seeded_n, tmp_path / name, "--imgsz", 64) == 0
    previous_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        status = run_export(seeded_n, tmp_path / name, "--imgsz", 96)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and (error := capsys.readouterr().err).count("\n") == 1
    assert error.startswith(f"error: Cannot write {tmp_path / name}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == previous_files


def test_test_command_scores_an_export(assets, n_weights, tmp_path):
    assert run_export(n_weights, tmp_path / "a.onnx") == 0
    flags = ["--data", assets / "data/coco", "--work-dir", tmp_path, "--cfg-options", NO_PLOTS]
    flags.append("test_dataloader.dataset.indices=30")
    scores = []
    for weights in ([tmp_path / "a.onnx"], [n_weights, "--imgsz", 192]):
        assert run_command("test", "yolov10_n_coco", *weights, *flags) == 0
        scores.append(json.loads((tmp_path / "metrics.json").read_text())["coco/bbox_mAP"])
    assert scores[0] == pytest.approx(scores[1], abs=5e-4) and scores[0] > 0.1


@pytest.mark.parametrize("name", ["rtmdet_tiny_nms_free", "yolov10_resnet18"])
def test_other_backbones_with_dual_assign_head_predict_and_export(name, tmp_path):
    model = build_detector(name, **{"model.test_cfg.score_thr": 0}).eval()
    meta = build_metadata(load_shipped_config(name).model, None, 64)
    save_checkpoint(dict(meta=meta, state_dict=model.state_dict()), tmp_path / "mix.pth")
    assert run_export(tmp_path / "mix.pth", tmp_path / "a.onnx") == 0
    data = build_batch([[]], 64, 64)
    expected = model.test_step(data)[0].pred_instances.scores[0].item()
    image = data["inputs"][0].permute(1, 2, 0).numpy()
    actual = predict_one(
        YOLOv10Inferencer(tmp_path / "mix.pth", precision="fp32"), image, score_thr=0
    )
    assert actual["scores"][0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("shape", [(64, 96), (333, 211), (50, 47), (1200, 2001), (1, 1), (3, 900)])
def test_end_to_end_needs_no_letterbox(shape, learned, tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "end_to_end.onnx"
    if not file.exists():
        assert run_export(learned.best, file, "--end-to-end", "--imgsz", 96) == 0
    photo = read_image(learned.work_dir.parent / "data/val2017/000001.jpg")[0]
    image = cv2.resize(photo, shape[::-1])
    run_graph = load_onnx_graph(file)
    boxes, scores, labels, _ = run_graph(image[None, ..., ::-1].copy())
    options = dict(padding="square", raw=True, score_thr=0, max_det=1)
    for weights, backend in ((learned.best, "torch"), (file, "auto")):
        actual = predict_one(YOLOv10Inferencer(weights, backend, **options), image)
        if min(shape) > 3:
            assert actual["labels"] == [labels[0, 0]]
            assert actual["scores"][0] == pytest.approx(scores[0, 0], abs=0.01)
            assert actual["bboxes"][0] == pytest.approx(boxes[0, 0], abs=0.002 * max(shape))
    assert 0 <= boxes.min() <= boxes.max() <= max(shape)
