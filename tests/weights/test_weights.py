import collections
import json
import os
import pickle
import shutil
import sys
import tarfile
import types
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner.checkpoint import _load_checkpoint

from mmdet_yolov10.models import SPPF
from mmdet_yolov10.models.build import configure_linear_sppf, load_detector
from mmdet_yolov10.utils.read_cache import cache_reads
from mmdet_yolov10.weights import (
    Checkpoint,
    build_metadata,
    convert_to_official,
    load_strictly,
    read_checkpoint,
    reader,
)
from tests.support.common import (
    build_detector,
    generate_official_state,
    load_shipped_config,
    run_command,
)
from yolov10_runtime.errors import WeightsError


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def build_ultralytics_module(state, monkeypatch):
    """Returns a module tree for `state`, whose class is not importable after the patch ends."""
    layer = type("Layer", (torch.nn.Module,), dict(__module__="ultralytics"))
    monkeypatch.setitem(sys.modules, "ultralytics", types.SimpleNamespace(Layer=layer))
    root = layer()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        node = root
        for part in path:
            node = node._modules.setdefault(part, layer())
        node.register_buffer(leaf, tensor)
    return root


def test_official_file_is_recognized_by_content(n_weights, tmp_path):
    checkpoint = read_checkpoint(shutil.copy(n_weights, tmp_path / "best.pt"))
    assert "ultralytics" not in sys.modules
    assert (
        checkpoint.classes[:2] == ("person", "bicycle") and checkpoint.classes[9] == "traffic light"
    )
    assert sum(p.numel() for p in load_detector(checkpoint).parameters()) == 2_775_504


def test_ultralytics_checkpoint_loads_ema_weights(tmp_path, monkeypatch):
    state = generate_official_state("n")
    with monkeypatch.context() as patch:
        ema = build_ultralytics_module(state, patch).half()
        ema.names = {index: f"c{index}" for index in range(80)}
        extra = dict(train_args=dict(imgsz=416, project=tmp_path), fitness=np.float64(0.5))
        torch.save(dict(model=None, ema=ema, **extra), tmp_path / "last.pt")
    checkpoint = read_checkpoint(tmp_path / "last.pt")
    assert (checkpoint.classes[10], checkpoint.imgsz) == ("c10", 416)
    stem = checkpoint.state_dict["backbone.stem.conv.weight"]
    assert torch.equal(stem, state["model.0.conv.weight"].half().float())


def test_linear_sppf_is_built_from_checkpoint_and_validated(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        module = build_ultralytics_module(generate_official_state("n"), patch)
        module.get_submodule("model.9.cv1").act = torch.nn.Identity()
        torch.save(dict(model=module), tmp_path / "linear.pt")
        module.get_submodule("model.0").act = torch.nn.ReLU()
        torch.save(dict(model=module), tmp_path / "relu.pt")
    assert run_command("convert", tmp_path / "linear.pt", tmp_path / "converted.pth") == 0
    checkpoint = read_checkpoint(tmp_path / "converted.pth")
    del checkpoint.meta["yolov10"]["model"]["backbone"]["linear_sppf"]  # as version 0.2 wrote it
    model = load_detector(checkpoint)
    sppf, x = model.backbone.stage4.sppf.eval(), torch.randn(1, 256, 3, 3)
    expected_sppf = SPPF(256).eval()
    expected_sppf.load_state_dict(sppf.state_dict())
    expected_sppf.reduce.act = torch.nn.Identity()
    torch.testing.assert_close(sppf(x), expected_sppf(x))
    with pytest.raises(WeightsError, match=r"Set model\.backbone\.linear_sppf=True"):
        load_strictly(build_detector(), checkpoint.state_dict, "converted")
    init_cfg = dict(type="Pretrained", checkpoint=str(tmp_path / "linear.pt"))
    for weights in (checkpoint, None):
        config = load_shipped_config(**{"model.backbone.init_cfg": init_cfg}).model
        configure_linear_sppf(config, weights)
        assert config.backbone.linear_sppf
    assert (
        run_command(
            "convert", tmp_path / "converted.pth", tmp_path / "exported.pt", "--to", "official"
        )
        == 1
    )
    assert run_command("convert", tmp_path / "relu.pt", tmp_path / "converted.pth") == 1
    assert "trained with ReLU" in capsys.readouterr().err


def test_cached_reads_parse_once_and_return_independent_containers(seeded_n, monkeypatch):
    monkeypatch.setattr(reader, "load_pickle", spy := Mock(wraps=reader.load_pickle))
    with cache_reads():
        first = read_checkpoint(seeded_n)
        first.meta["yolov10"].clear()
        first.content["state_dict"].clear()
        second = _load_checkpoint(str(seeded_n), map_location="cpu")
    assert spy.call_count == 1
    assert second["meta"]["yolov10"] and second["state_dict"]
    assert second["state_dict"]._metadata["backbone"]["normalisation"]


def test_hub_name_loads_from_cache(n_weights, tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--jameslahm--yolov10n", "a" * 40
    snapshot = repository / "snapshots" / revision
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    expected = read_checkpoint(n_weights).state_dict
    state = {f"model.{name}": tensor for name, tensor in convert_to_official(expected).items()}
    safetensors.torch.save_file(state, snapshot / "model.safetensors")
    (snapshot / "config.json").write_text(json.dumps(dict(names={i: f"c{i}" for i in range(80)})))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    checkpoint = read_checkpoint("yolov10n")
    assert checkpoint.classes[11] == "c11"
    torch.testing.assert_close(dict(checkpoint.state_dict), dict(expected), rtol=0, atol=0)
    with pytest.raises(WeightsError, match="jameslahm/yolov10s could not be downloaded"):
        read_checkpoint("yolov10s")


@pytest.mark.parametrize("output_name", ["exported.pt", "exported.safetensors"])
def test_conversion_round_trip_is_exact(output_name, tmp_path):
    state = generate_official_state("n")
    state["model.23.dfl.conv.weight"] = torch.arange(16.0).view(1, 16, 1, 1)
    torch.save(state, tmp_path / "official.pt")
    assert run_command("convert", tmp_path / "official.pt", tmp_path / "converted.pth") == 0
    assert (
        torch.load(tmp_path / "converted.pth", weights_only=True)["meta"]["yolov10"][
            "format_version"
        ]
        == 4
    )
    assert (
        run_command(
            "convert", tmp_path / "converted.pth", tmp_path / output_name, "--to", "official"
        )
        == 0
    )
    load = torch.load if output_name.endswith(".pt") else safetensors.torch.load_file
    torch.testing.assert_close(dict(load(tmp_path / output_name)), state, rtol=0, atol=0)


@pytest.mark.parametrize("load", [read_checkpoint, _load_checkpoint])
@pytest.mark.parametrize(
    "file_format", ["zip", "legacy", "pickle", "nested", "getattr", "tar", "script"]
)
def test_loading_never_executes_code(file_format, load, tmp_path):
    path, marker = tmp_path / "weights.pth", tmp_path / "ran"
    payload = Payload(os.mkdir, str(marker))
    if file_format == "nested":
        payload = Payload(torch.storage._load_from_bytes, pickle.dumps(payload))
    if file_format == "getattr":
        payload = Payload(getattr, HistoryBuffer.mean, "__globals__")
    if file_format in ("pickle", "tar"):
        path.write_bytes(pickle.dumps(payload))
    elif file_format == "script":
        torch.save({}, path)
        with zipfile.ZipFile(path, "a") as archive:  # this record marks TorchScript
            archive.writestr("weights/constants.pkl", pickle.dumps(payload))
    else:
        content = dict(state_dict=dict(w=torch.zeros(1)), meta=payload)
        torch.save(content, path, _use_new_zipfile_serialization=file_format != "legacy")
    if file_format == "tar":
        with tarfile.open(tmp_path / "weights.tar", "w") as archive:
            archive.add(path, "pickle")
        path = tmp_path / "weights.tar"
    with pytest.raises(WeightsError, match=r"could run code|tar archive"):
        load(str(path))
    assert not marker.exists()


@pytest.mark.parametrize(
    "type_name", ["os.mkdir", "BertModel", "CameraMotionCompensation", "mmdet.os.mkdir"]
)
def test_stored_model_config_rejects_untrusted_types(type_name, tmp_path):
    model = dict(type="YOLOv10Detector", backbone=dict(type=type_name, path=str(tmp_path / "ran")))
    with pytest.raises(WeightsError, match=type_name):
        load_detector(
            Checkpoint("file", dict(meta=build_metadata(model, None, 640), state_dict={}))
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("wrap", [lambda part: list(part.items()), collections.deque])
def test_stored_model_config_must_be_plain_data(wrap):
    model = dict(type="YOLOv10Detector", neck=wrap(dict(type="os.getcwd")))
    with pytest.raises(WeightsError, match="plain data"):
        load_detector(Checkpoint("file", dict(meta=dict(yolov10=dict(model=model)))))


def test_mmengine_checkpoint_loads(tmp_path):
    content = dict(
        state_dict=dict(w=torch.ones(2, dtype=torch.bfloat16)),
        message_hub=dict(loss=HistoryBuffer([1.0, 3.0], [1, 1]), best=np.float32(0.5)),
        param_schedulers=[dict(milestones=collections.Counter([8, 11]))],
    )
    torch.save(content, tmp_path / "epoch_1.pth")
    loaded = _load_checkpoint(str(tmp_path / "epoch_1.pth"))
    assert (loaded["message_hub"]["loss"].mean(), loaded["message_hub"]["best"]) == (2, 0.5)
    assert loaded["param_schedulers"] == content["param_schedulers"]


@pytest.mark.parametrize(
    "data", [b"", b"version https://git-lfs.github.com/spec/v1", b"PK\3\4cut", b"\0" * 8 + b"{"]
)
def test_corrupt_file_raises(data, tmp_path):
    (tmp_path / "weights.pt").write_bytes(data)
    with pytest.raises(WeightsError, match=r"weights\.pt"):
        read_checkpoint(tmp_path / "weights.pt")


def test_incompatible_weights_raise(tmp_path):
    state = generate_official_state("n")
    torch.save(state, tmp_path / "n.pt")
    with pytest.raises(WeightsError, match=r"stem.conv.weight is \(16, 3, 3, 3\).*\(32, 3, 3, 3\)"):
        load_strictly(
            build_detector("yolov10_s_coco"), read_checkpoint(tmp_path / "n.pt").state_dict, "n"
        )
    torch.save({name: t for name, t in state.items() if ".bn." not in name}, tmp_path / "fused.pt")
    with pytest.raises(WeightsError, match="unfused"):
        read_checkpoint(tmp_path / "fused.pt")
    with pytest.raises(WeightsError, match="format 5"):
        Checkpoint("new.pth", dict(meta=dict(yolov10=dict(format_version=5))))
