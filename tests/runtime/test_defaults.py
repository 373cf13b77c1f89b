"""The inferencer's default postprocessing, its backend selection, and its use in processes."""

import os
import pickle

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from mmdet_yolov10 import YOLOv10Inferencer, export
from mmdet_yolov10.weights import read_checkpoint, save_checkpoint
from tests.support.common import (
    assert_same_detections,
    generate_boxes,
    needs_onnxruntime,
    predict_one,
    run_command,
    run_python,
)
from yolov10_runtime.backends import auto_selection, select_onnx_backend
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.io.files import get_cache_directory
from yolov10_runtime.postprocess.nms import DUPLICATE_IOU, apply_nms
from yolov10_runtime.postprocess.selection import Detections


@pytest.fixture
def image(learned):
    return str(learned.work_dir.parent / "data/val2017/000001.jpg")


@pytest.mark.parametrize(("height", "padded"), [(480, 512), (427, 448), (433, 480), (630, 640)])
def test_margin_padding_adds_16_pixels_up_to_imgsz(height, padded):
    pixels, transform = apply_letterbox(np.zeros((height, 640, 3), np.uint8), 640, "margin")
    assert (pixels.shape[:2], transform.shift_y) == ((padded, 640), (padded - height) // 2)


@pytest.mark.parametrize("seed", range(10))
def test_duplicate_removal_equals_nms_at_0_8(seed):
    generator = np.random.default_rng(seed)
    boxes = generate_boxes(generator, 40, 600, 400).repeat(3, 0) + generator.normal(0, 4, (120, 4))
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
    actual = Detections(boxes, np.linspace(1, 0, 120).round(1), generator.integers(2, size=120))
    kept = apply_nms(actual, DUPLICATE_IOU, 120).boxes
    ranks = torch.arange(120.0, 0, -1).double()
    expected = batched_nms(torch.from_numpy(boxes), ranks, torch.from_numpy(actual.labels), 0.8)
    assert len(kept) < 120 and np.array_equal(kept, boxes[expected])


def test_raw_keeps_duplicates_and_uses_rect_padding(n_weights, photo):
    default, raw = (YOLOv10Inferencer(n_weights, score_thr=0.02, raw=raw) for raw in (False, True))
    for inferencer, padding, has_duplicates in ((default, "margin", False), (raw, "rect", True)):
        actual = next(inferencer.stream(photo))
        kept = apply_nms(
            Detections(actual.bboxes, actual.scores, actual.labels), DUPLICATE_IOU, 300
        )
        assert (inferencer.padding, len(kept.scores) < len(actual.scores)) == (
            padding,
            has_duplicates,
        )


def test_conversions_and_exports_keep_the_best_threshold_and_max_det(learned, seeded_n, tmp_path):
    content = read_checkpoint(learned.best).content
    content["meta"]["yolov10"]["model"]["test_cfg"]["max_per_img"] = 700
    save_checkpoint(content, crowded := tmp_path / "crowded.pth")
    assert run_command("convert", crowded, tmp_path / "converted.pth") == 0
    exports = [export(crowded, format=k, out=tmp_path / f"m.{k}") for k in ("onnx", "openvino")]
    for weights in (crowded, tmp_path / "converted.pth", *exports):
        selection = YOLOv10Inferencer(weights, score_thr="best").resolve_selection()
        assert selection[:2] == (learned.metrics["coco/best_f1_thr"], 700)
    assert 0 < read_checkpoint(learned.last).best_score_thr < 1
    for weights, nms in ((seeded_n, False), (learned.best, True)):
        with pytest.raises(ConfigError, match="no best threshold"):
            YOLOv10Inferencer(weights, "torch", score_thr="best", nms=nms)


def test_reaching_max_det_is_logged_once(learned, image, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "yolov10_runtime.pipeline._log.warning", lambda *line: warnings.append(line)
    )
    inferencer = YOLOv10Inferencer(learned.best)
    count = len(predict_one(inferencer, image)["scores"])
    assert len(predict_one(inferencer, image, max_det=count)["scores"]) == count > 1
    assert not warnings
    inferencer([image, image], max_det=count - 1)
    assert [line[1:] for line in warnings] == [(image, count - 1)]


def test_a_damaged_graph_is_rebuilt(learned, image, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOV10_CACHE", str(tmp_path))
    expected = predict_one(YOLOv10Inferencer(learned.best, select_onnx_backend()), image)
    (graph,) = get_cache_directory("models").glob("*/model.onnx")
    with graph.open("r+b") as file:
        file.seek(graph.stat().st_size // 2)
        file.write(bytes(100_000))
    assert predict_one(YOLOv10Inferencer(learned.best, select_onnx_backend()), image) == expected


def test_batches_give_the_same_results_in_order(learned, monkeypatch):
    directory = learned.work_dir.parent / "data/val2017"
    inferencer = YOLOv10Inferencer(learned.best, "torch")
    images = [
        actual.frame.image[: 64 - 30 * (i % 2)]
        for i, actual in enumerate(inferencer.stream(directory))
    ]
    expected, sizes = inferencer(images[:12], score_thr=0.05)["predictions"], []
    inferencer.backend.network.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    actual = inferencer(images[:12], batch_size=4, score_thr=0.05)["predictions"]
    assert sizes == [4, 4, 2, 2]  # full batches first, then each shape's remainder
    for result, expected_result in zip(actual, expected, strict=True):
        assert_same_detections(result, expected_result)


def test_the_inferencer_works_after_pickling_and_after_a_fork(learned, image):
    inferencer = YOLOv10Inferencer(learned.best, classes="disc", score_thr=0.01)
    assert predict_one(pickle.loads(pickle.dumps(inferencer)), image) == predict_one(
        inferencer, image
    )
    code = f"""
import multiprocessing
from yolov10_runtime import YOLOv10Inferencer
from yolov10_runtime.extras import has_extra

def predict_labels(model):
    try:
        return (model or inferencer)({image!r})["predictions"][0]["labels"]
    except ValueError as error:
        return "spawn" in str(error)

for backend in ("torch", *filter(has_extra, ["onnxruntime"]), "auto", "openvino"):
    inferencer = YOLOv10Inferencer({str(learned.best)!r}, backend, imgsz=128)
    expected = predict_labels(None) if backend != "openvino" else bool(predict_labels(None))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(predict_labels, [None, inferencer]).get(40) == [expected] * 2, backend
"""
    assert (process := run_python(code)).returncode == 0, process.stderr


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Linux only")
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_all_threads_respect_the_cpu_affinity(backend, learned, image):
    YOLOv10Inferencer(learned.best, backend)
    code = f"""
import os
os.sched_setaffinity(0, [core := min(os.sched_getaffinity(0))])
from yolov10_runtime import YOLOv10Inferencer
inferencer = YOLOv10Inferencer({str(learned.best)!r}, {backend!r})
inferencer([{image!r}] * 5)
assert all(os.sched_getaffinity(int(task)) == {{core}} for task in os.listdir("/proc/self/task"))
"""
    assert (process := run_python(code)).returncode == 0, process.stderr


@pytest.mark.parametrize("rebuild", ["parameter", "old parameter", "old tensor", "attributes"])
def test_every_tensor_pickle_format_is_read(rebuild, learned, tmp_path):
    class LegacyPickle:
        def __init__(self, tensor):
            self.tensor = tensor

        def __reduce_ex__(self, protocol):
            if rebuild == "old parameter":
                return torch.nn.Parameter, (self.tensor, False)
            return torch._utils._rebuild_tensor, self.tensor.__reduce_ex__(protocol)[1][:4]

    def wrap_tensor(tensor):
        if rebuild == "attributes":
            (tensor := tensor.clone()).note = 1
            return tensor
        return torch.nn.Parameter(tensor, False) if rebuild == "parameter" else LegacyPickle(tensor)

    state = dict(read_checkpoint(learned.best).state_dict)
    torch.save(
        dict(state_dict={name: wrap_tensor(t) for name, t in state.items()}), tmp_path / "a.pth"
    )
    torch.testing.assert_close(dict(read_checkpoint(tmp_path / "a.pth").state_dict), state)


@needs_onnxruntime
def test_without_bf16_auto_times_the_backends_once(learned, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOV10_CACHE", str(tmp_path))
    latencies, measurements = (
        dict(OnnxRuntimeBackend=1.0, OpenVinoBackend=0.99, TorchBackend=0.5),
        [],
    )
    monkeypatch.setattr(auto_selection, "_has_gpu", lambda: False)
    monkeypatch.setattr(
        auto_selection,
        "_measure_latency",
        lambda backend: measurements.append(1) or latencies[type(backend).__name__],
    )
    selected = [
        type(YOLOv10Inferencer(learned.best, precision="fp32", brief=brief).backend).__name__
        for brief in (False, False, True)
    ]
    assert (selected, len(measurements)) == (
        ["TorchBackend", "TorchBackend", "OnnxRuntimeBackend"],
        15,
    )
