import os
from pathlib import Path

import pytest
import torch

from mmdet_yolov10 import YOLOv10Inferencer, train
from mmdet_yolov10.datasets.synthetic import write_shapes
from tests.support.common import NARROW_MODEL, generate_official_state, needs_onnxruntime
from yolov10_runtime.media.images import read_image


def pytest_collection_modifyitems(items):
    """Where onnxruntime is missing, skips each test that has it as a parameter."""
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value == "onnxruntime" for value in values):
            item.add_marker(needs_onnxruntime)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLOV10_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def reveal_gpu():
    """Hides a GPU, since most tests expect a CPU's exact results. Yields what shows it again."""
    has_gpu, visible = torch.cuda.is_available(), os.environ.get("CUDA_VISIBLE_DEVICES")

    def reveal(monkeypatch):
        if has_gpu:
            monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
            monkeypatch.setattr("mmengine.device.utils.DEVICE", "cuda")
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "0")
        return has_gpu

    with pytest.MonkeyPatch.context() as patch:
        if has_gpu:
            torch.cuda.init()
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr("mmengine.device.utils.DEVICE", "cpu")
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield reveal


@pytest.fixture(autouse=True)
def _mmdet_scope():
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")


@pytest.fixture(scope="session")
def assets():
    if "YOLOV10_TEST_ASSETS" not in os.environ:
        pytest.skip("YOLOV10_TEST_ASSETS is not set")
    return Path(os.environ["YOLOV10_TEST_ASSETS"]).resolve()


@pytest.fixture(scope="session")
def n_weights(assets):
    return str(assets / "weights" / "yolov10n.pt")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), train=8, val=4, width=96, height=64)


@pytest.fixture(scope="session")
def photo_path(assets):
    return assets / "data/coco/val2017/000000000139.jpg"


@pytest.fixture(scope="session")
def photo(photo_path):
    return read_image(photo_path)[0]


@pytest.fixture(scope="session")
def inferencer(n_weights):
    return YOLOv10Inferencer(n_weights, imgsz=320, precision="fp32")


@pytest.fixture(scope="session")
def seeded_n(tmp_path_factory):
    """Weights under the official names, which need no outside file."""
    path = tmp_path_factory.mktemp("weights") / "seeded.pt"
    torch.save(generate_official_state("n"), path)
    return str(path)


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A seeded run of a narrow N, from scratch, on generated shapes."""
    directory = tmp_path_factory.mktemp("learned")
    data = write_shapes(directory / "data", train=128, val=32, width=96, height=64)
    options = {**NARROW_MODEL, "default_hooks.report.plots": False}
    flags = dict(imgsz=96, epochs=30, amp=False, work_dir=directory / "run")
    return train("yolov10_n_demo", data=data, cfg_options=options, **flags)


@pytest.fixture(scope="session")
def learned_data(learned):
    return learned.work_dir.parent / "data"


@pytest.fixture(scope="session")
def learned_masks(tmp_path_factory):
    """As `learned`, with masks. Only the head's type differs, so resolve() adds the rest."""
    directory = tmp_path_factory.mktemp("learned_masks")
    data = write_shapes(directory / "data", train=128, val=32, width=96, height=64)
    options = {**NARROW_MODEL, "model.bbox_head.type": "DualAssignMaskHead"}
    flags = dict(imgsz=96, epochs=30, amp=False, work_dir=directory / "run")
    return train("yolov10_n_demo", data=data, cfg_options=options, **flags)
