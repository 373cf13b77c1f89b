"""GPU behaviour that is testable without a GPU. Fake tensors have a device but no values."""

from types import SimpleNamespace

import onnx
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch._subclasses.fake_tensor import FakeTensorMode

from mmdet_yolov10 import YOLOv10Inferencer, cli, export, resolve, train
from mmdet_yolov10.engine import YOLOv10EMAHook
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.models.head.decode import decode_dense_predictions, select_top_rows
from mmdet_yolov10.utils import devices, precision
from tests.support.common import (
    build_batch,
    build_detector,
    build_quick_flags,
    load_shipped_config,
    predict_one,
)
from yolov10_runtime.backends.parity import create_probe_image
from yolov10_runtime.errors import ConfigError

needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(devices, "get_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))


def move_to_fake_gpu(model, mode):
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                tensors[name] = None if tensor is None else mode.from_tensor(tensor).detach().cuda()
    model.data_preprocessor._device = torch.device("cuda:0")
    return model


@needs_cuda_build
def test_training_and_prediction_keep_tensors_on_one_device():
    model, data = build_detector().train(), build_batch([[[8, 8, 56, 50, 1]], []], 64, 96)
    fused, hook = create_fused_copy(model, rearrange=True), YOLOv10EMAHook()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
        model, fused = move_to_fake_gpu(model, mode), move_to_fake_gpu(fused, mode)
        with pytest.raises(RuntimeError, match="device"):
            model.backbone.stem.norm.weight + torch.ones(16)
        inputs = model.data_preprocessor(data, training=True)["inputs"]
        outputs = model.bbox_head(model.extract_feat(inputs))
    # The labels stay real on the host, and the fake outputs carry the mode with them.
    with torch.no_grad(), FakeCudaTransfers(mode):
        losses = model.bbox_head.loss_by_feat(
            outputs, [s.gt_instances for s in data["data_samples"]]
        )
    with mode, torch.no_grad():
        (output,) = fused.bbox_head(fused.extract_feat(inputs))
        actual = select_top_rows(
            *decode_dense_predictions(output, [8, 16, 32]), 100, True, torch.ones(80).bool().cuda()
        )
        runner = SimpleNamespace(
            model=model, hooks=[], iter=0, optim_wrapper=SimpleNamespace(pending_batch_count=0)
        )
        hook.before_train(runner)
        hook.after_train_iter(runner, 0, data)
    tensors = [inputs, *losses.values(), actual, *hook.average.values()]
    assert {tensor.device.type for tensor in tensors} == {"cuda"}
    assert (len(losses), actual.shape, hook.updates) == (6, (2, 100, 7), 1)


class FakeCudaTransfers(torch.overrides.TorchFunctionMode):
    """Runs calls that name a CUDA device with fake tensors; host tensors stay real."""

    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def __torch_function__(self, function, types, args=(), kwargs=None):
        arguments = (*args, *(kwargs or {}).values())
        if any(isinstance(value, torch.device) and value.type == "cuda" for value in arguments):
            with self.mode:
                return function(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def test_resolved_cuda_device_has_an_index(two_gpus, monkeypatch):
    names = (None, "cuda", "0", "cuda:0", "cpu")
    expected = ["cuda:1", "cuda:1", "cuda:0", "cuda:0", "cpu"]
    assert [str(devices.resolve_device(name)) for name in names] == expected
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert devices.resolve_device("cuda").index == 0
    for name, cause in (("cuda:2", "sees 2 GPUs"), ("0,1", "take a list")):
        with pytest.raises(ConfigError, match=cause):
            devices.resolve_device(name)


def test_validation_batch_size_follows_batch_size_and_imgsz(two_gpus, shapes, tmp_path):
    for flags, expected in (({}, 32), (dict(batch_size=2), 2), (dict(imgsz=1280), 8)):
        cfg = resolve("yolov10_m_coco", "train", data=shapes, work_dir=tmp_path, **flags)
        assert cfg.val_dataloader.batch_size == expected


def test_mps_host_trains_and_resumes_on_cpu(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "mps")
    train("yolov10_n_coco", **build_quick_flags(shapes, tmp_path, epochs=1))
    assert (
        train("yolov10_n_coco", resume=True, **build_quick_flags(shapes, tmp_path)).last.stem
        == "epoch_2"
    )
    with pytest.raises(ConfigError, match="--device cpu"):
        train("yolov10_n_coco", device="mps", **build_quick_flags(shapes, tmp_path))


def test_compiled_ops_never_get_bf16(two_gpus, monkeypatch):
    monkeypatch.setattr(precision, "mmcv_full_available", lambda: True)
    models, gpu = (
        (build_detector(), build_detector("yolov10_n_rtmdet_head")),
        torch.device("cuda:0"),
    )
    actual = [precision.get_autocast_dtype(amp, gpu, m) for m in models for amp in ("auto", True)]
    assert actual == [torch.bfloat16, torch.bfloat16, None, torch.float16]


def test_gradients_reach_the_optimiser_with_their_parameters_strides():
    model, mismatched_names = build_detector().train(), []
    wrapper = build_optim_wrapper(model, load_shipped_config().optim_wrapper)
    wrapper.optimizer.register_step_pre_hook(
        lambda *_: mismatched_names.append(
            [n for n, p in model.named_parameters() if p.grad.stride() != p.stride()]
        )
    )
    model.train_step(build_batch([[[8, 8, 56, 50, 1]], []]), wrapper)
    assert mismatched_names == [[]]


def test_failing_rank_does_not_wait_for_other_ranks(monkeypatch):
    monkeypatch.setattr(cli.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(cli.dist, "destroy_process_group", lambda: pytest.fail("it may hang"))
    assert cli.main(["train", "no_such_config"]) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_top_k_has_a_constant_count(dynamic, learned, tmp_path):
    file = export(learned.best, out=tmp_path / "model.onnx", dynamic=dynamic, max_det=100)
    graph = onnx.load(file).graph
    (top_k,) = (node for node in graph.node if node.op_type == "TopK")
    constants = [output for n in graph.node if n.op_type == "Constant" for output in n.output]
    assert top_k.input[1] in [*constants, *(tensor.name for tensor in graph.initializer)]
    if dynamic:  # 21 anchors, so most of the 100 rows are padding
        actual = predict_one(
            YOLOv10Inferencer(file, imgsz=32, raw=True), create_probe_image(32, 32), score_thr=0
        )
        assert len(actual["scores"]) == 21
