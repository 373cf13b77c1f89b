"""Opening a runtime: its first calls, its real device, and its absence."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from mmdet_yolov10 import YOLOv10Inferencer, export
from tests.support.common import assert_same_detections, predict_one, run_python
from yolov10_runtime import backends, extras
from yolov10_runtime.backends import BackendOptions, auto_selection, onnx_runtime, open_vino
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.backends.parity import create_probe_image
from yolov10_runtime.errors import ConfigError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
THREAD_COUNT = 4


class OverlapRecorder:
    """A mock inference that gives other threads the time to enter it."""

    def __init__(self):
        self.barrier, self.overlapped = threading.Barrier(2), False

    def __call__(self, *args, **kwargs):
        with suppress(threading.BrokenBarrierError):
            self.barrier.wait(timeout=0.5)
            self.overlapped = True
        return Mock()


def compile_mock_model(infer):
    core = Mock()
    core.compile_model.return_value.create_infer_request.return_value.infer = infer
    return open_vino.CompiledModel(core, None, {})


@pytest.mark.parametrize("model_count", [1, THREAD_COUNT])
def test_first_openvino_inferences_never_overlap(model_count):
    recorder = OverlapRecorder()
    models = [compile_mock_model(recorder) for _ in range(model_count)]
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(lambda index: models[index % model_count](), range(THREAD_COUNT)))
    assert not recorder.overlapped


def test_later_openvino_inferences_run_concurrently():
    barrier = threading.Barrier(THREAD_COUNT, timeout=60)
    model = compile_mock_model(infer := Mock())
    model()
    infer.side_effect = lambda *args, **kwargs: Mock(index=barrier.wait())
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(lambda _: model(), range(THREAD_COUNT)))
    assert infer.call_count == 1 + THREAD_COUNT


def open_mock_onnx_runtime(monkeypatch, device, loaded_providers):
    runtime = Mock(get_available_providers=lambda: [CUDA, CPU])
    runtime.InferenceSession.return_value = Mock(
        get_providers=lambda: loaded_providers, get_inputs=list
    )
    monkeypatch.setattr(onnx_runtime, "import_extra", lambda name: runtime)
    info, options = ModelInfo(["a"], [32], 64, "one2one"), BackendOptions(device, threads=2)
    return onnx_runtime.OnnxRuntimeBackend(Path("model.onnx"), options, info), runtime


@pytest.mark.parametrize(
    ("device", "providers", "description", "warning_count"),
    [
        ("cuda:1", [CUDA, CPU], f"on cuda:1 ({CUDA})", 0),
        ("cuda:1", [CPU], f"on cpu ({CPU})", 1),
        (None, [CPU], f"on cpu ({CPU})", 0),
    ],
)
def test_onnx_runtime_reports_its_provider(
    device, providers, description, warning_count, monkeypatch
):
    monkeypatch.setattr(onnx_runtime._log, "warning", warning := Mock())
    backend, runtime = open_mock_onnx_runtime(monkeypatch, device, providers)
    assert backend.description == f"ONNX Runtime {description}"
    assert warning.call_count == warning_count
    assert backend.stream_count == (1 if CUDA in providers else 2)
    assert ((CUDA, dict(device_id=1)) in runtime.InferenceSession.call_args[0][2]) == bool(device)


@pytest.mark.parametrize("device", ["cuda:x", "cuda:-1", "cudas", "mps"])
def test_onnx_runtime_rejects_an_invalid_device(device, monkeypatch):
    with pytest.raises(ConfigError, match=f"device is '{device}'"):
        open_mock_onnx_runtime(monkeypatch, device, [CPU])


@pytest.fixture
def without_onnxruntime(monkeypatch):
    has_extra = extras.has_extra
    for module in (extras, backends, auto_selection):
        monkeypatch.setattr(
            module, "has_extra", lambda *names: "onnxruntime" not in names and has_extra(*names)
        )


@pytest.mark.parametrize(
    ("version", "message"), [((3, 14), r"\[onnx\]"), ((3, 15), "no build for Python 3.15")]
)
@pytest.mark.usefixtures("without_onnxruntime")
def test_requesting_a_missing_runtime_gives_the_reason(version, message, monkeypatch, tmp_path):
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=version, modules=sys.modules))
    (weights := tmp_path / "never_read.pth").touch()
    with pytest.raises(ConfigError, match=message):
        YOLOv10Inferencer(weights, "onnxruntime")
    with pytest.raises(ConfigError, match=message):
        export(weights, out=tmp_path / "model.onnx", int8=True, data="never_read")


@pytest.mark.usefixtures("without_onnxruntime")
def test_openvino_replaces_a_missing_onnx_runtime(n_weights, photo, tmp_path):
    options = dict(imgsz=128, padding="square", precision="fp32")
    expected = predict_one(YOLOv10Inferencer(n_weights, "torch", **options), photo, score_thr=0.05)
    for weights in (n_weights, export(n_weights, out=tmp_path / "model.onnx", imgsz=128)):
        inferencer = YOLOv10Inferencer(weights, brief=True, **options)
        assert inferencer.backend.description.startswith("OpenVINO")
        assert_same_detections(predict_one(inferencer, photo, score_thr=0.05), expected)


def test_prediction_works_when_the_graph_cache_is_full(seeded_n, monkeypatch):
    monkeypatch.setattr(backends, "load_cached_graphs", Mock(side_effect=OSError("No space left")))
    inferencer = YOLOv10Inferencer(seeded_n, imgsz=64, brief=True)
    assert inferencer.backend.description.startswith("PyTorch")
    assert np.size(predict_one(inferencer, create_probe_image(64, 64), score_thr=0)["scores"])


def test_opencv_without_libgl_gives_the_command_that_fixes_it(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: not found', name='cv2')")
    result = run_python(f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from yolov10_runtime.cli.command import main
sys.exit(main(["predict", "model.onnx", "image.jpg"]))
""")
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "libGL.so.1" in result.stderr and "opencv-python-headless" in result.stderr
