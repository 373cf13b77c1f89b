"""The official ONNX layout, rectangular inputs, and state dicts for the official model."""

import ast
import json

import numpy as np
import onnx
import pytest
import safetensors
import torch

from mmdet_yolov10 import YOLOv10Inferencer, evaluate, export
from mmdet_yolov10.models.build import load_detector
from mmdet_yolov10.weights import build_metadata, read_checkpoint
from tests.support.common import (
    assert_same_detections,
    build_detector,
    load_official_shapes,
    load_onnx_graph,
    load_shipped_config,
    predict_one,
    run_command,
)
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.media.images import read_image


def test_official_layout_with_a_rectangular_input(learned, learned_data, tmp_path):
    file = tmp_path / "model.onnx"
    arguments = ("--layout", "official", "--batch-size", 2, "--out", file)
    assert run_command("export", "--imgsz", 64, 96, learned.best, *arguments) == 0
    model = onnx.load(file)
    shapes = {
        tensor.name: [dim.dim_value for dim in tensor.type.tensor_type.shape.dim]
        for tensor in (*model.graph.input, *model.graph.output)
    }
    assert shapes == dict(images=[2, 3, 64, 96], output0=[2, 300, 6])
    assert "Mod" not in {node.op_type for node in model.graph.node}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert ast.literal_eval(metadata["names"]) == {0: "disc", 1: "square", 2: "triangle"}
    assert (metadata["imgsz"], metadata["stride"], metadata["task"]) == ("[64, 96]", "32", "detect")

    image = read_image(learned_data / "val2017/000001.jpg")[0]  # it has the input's shape
    reference = YOLOv10Inferencer(learned.best, "torch", precision="fp32", raw=True)
    expected = predict_one(reference, image, multi_label=True)
    planes = np.float32(image[..., ::-1].transpose(2, 0, 1) / 255)
    rows = load_onnx_graph(file)(np.stack([planes] * 2))[0][1]
    rows = rows[rows[:, 4] > 0.25]
    boxes = rows[:, :4].clip(0, (96, 64, 96, 64))
    assert_same_detections(
        dict(bboxes=boxes, scores=rows[:, 4], labels=rows[:, 5].tolist()), expected
    )
    actual = predict_one(YOLOv10Inferencer(file, raw=True), image)
    assert_same_detections(actual, predict_one(reference, image))
    options = {"test_dataloader.dataset.pipeline.1.padding": "rect"}
    scores = [
        evaluate(weights, data=learned_data, work_dir=tmp_path, cfg_options=options)
        for weights in (file, learned.best)
    ]
    assert scores[0]["coco/bbox_mAP"] == pytest.approx(scores[1]["coco/bbox_mAP"], abs=1e-3)


def test_dynamic_official_layout_always_has_300_rows(learned, tmp_path):
    file = export(learned.best, out=tmp_path / "model.onnx", layout="official", dynamic=True)
    for shape in ((3, 3, 32, 32), (1, 3, 160, 128)):
        assert load_onnx_graph(file)(np.zeros(shape, np.float32))[0].shape == (shape[0], 300, 6)


@pytest.mark.parametrize("seed", range(8))
def test_letterbox_fits_any_image_into_a_rectangle(seed):
    generator = np.random.default_rng(seed)
    shape, target = generator.integers(8, 400, 2), (32 * generator.integers(1, 8, 2)).tolist()
    pixels, transform = apply_letterbox(np.zeros((*shape, 3), np.uint8), target)
    rows, columns = np.nonzero(pixels[..., 0] == 0)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert list(pixels.shape[:2]) == target and 0 in box[:2]
    np.testing.assert_allclose(transform.transform_boxes(np.array([[0, 0, *shape[::-1]]])), [box])


@pytest.mark.parametrize(
    "flags",
    [
        *(dict(layout="official", **{name: True}) for name in ("raw", "nms", "end_to_end")),
        *(dict(imgsz=(64, 96), **{name: True}) for name in ("dynamic", "end_to_end")),
        *(dict(imgsz=imgsz) for imgsz in ((64, 90), (64,), (0, 64))),
        dict(imgsz=(64, 96), tile=96),
    ],
)
def test_conflicting_flags_are_rejected(flags, learned, tmp_path):
    with pytest.raises(ConfigError, match=r"imgsz|--layout"):
        export(learned.best, out=tmp_path / "model.onnx", **flags)


def save_n(path, class_count, width):
    torch.manual_seed(0)
    options = {"model.bbox_head.num_classes": class_count, "model.bbox_head.cls_channels": width}
    names = [f"class {index}" for index in range(class_count)]
    meta = build_metadata(load_shipped_config(**options).model, names, 64)
    torch.save(dict(meta=meta, state_dict=build_detector(**options).state_dict()), path)
    return path


@pytest.mark.parametrize(
    ("class_count", "width", "flags", "expected"),
    [(3, 64, [], (3, 64)), (120, 80, [], (120, 100)), (3, 80, ["--pad-classes"], (80, 80))],
)
def test_official_state_has_official_widths(class_count, width, flags, expected, tmp_path):
    source, out = save_n(tmp_path / "a.pth", class_count, width), tmp_path / "b.safetensors"
    assert run_command("convert", source, out, "--to", "official", *flags) == 0
    with safetensors.safe_open(out, "pt") as file:
        assert set(file.keys()) == set(load_official_shapes()["n"])
        assert file.get_tensor("model.23.cv3.1.2.weight").shape[:2] == expected
        assert len(json.loads(file.metadata()["names"])) == expected[0]
    image = torch.rand(2, 3, 64, 64)
    before, after = (load_detector(read_checkpoint(f)).train()(image)[1] for f in (source, out))
    for original, padded in zip(before.cls_logits, after.cls_logits):
        torch.testing.assert_close(padded[:, :class_count], original)
        assert not padded[:, class_count:].sigmoid().any()


def test_conversion_says_why_the_official_model_cannot_load(learned, tmp_path, capsys):
    reasons = {
        save_n(tmp_path / "a.pth", 3, 80): "--pad-classes",
        learned.best: "no official scale",
    }
    for source, reason in reasons.items():
        assert run_command("convert", source, tmp_path / "b.pt", "--to", "official") == 1
        assert reason in capsys.readouterr().err and not (tmp_path / "b.pt").exists()
