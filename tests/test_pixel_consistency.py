"""The network receives the same pixels from training, validation and every prediction source."""

import csv
import logging
import os
import shutil

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from mmdet_yolov10 import YOLOv10Inferencer, load_dataset
from mmdet_yolov10.models.preprocessor import YOLOv10Preprocessor
from mmdet_yolov10.weights import build_metadata, save_checkpoint
from tests.support.common import NO_PLOTS, build_detector, load_shipped_config, run_command
from yolov10_runtime.backends import Backend
from yolov10_runtime.geometry.letterbox import apply_letterbox, resize
from yolov10_runtime.media.images import convert_to_bgr

IMGSZ = 64
GENERATOR = np.random.default_rng(0)
NOISE = GENERATOR.integers(0, 256, (301, 413, 3), np.uint8)
IMAGES = dict(
    photo=NOISE,
    radiometric=NOISE[..., 0].astype(np.uint16) + 51500,
    transparent=np.dstack([NOISE // 4, NOISE[::-1, :, 0]]),
)


def write_dataset(directory, image, name="a.png"):
    for split in ("train", "val"):
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True)
        path = directory / "images" / split / name
        path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())
        (directory / "labels" / split / name).with_suffix(".txt").write_text("0 .5 .5 .4 .4\n")
    (directory / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [a]\n")
    return path


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """An untrained model by `pixel_scaling`. Version 1 is stored as format 1, without the key."""
    options = {"model.bbox_head.num_classes": 1, "model.backbone.widen_factor": 0.125}
    state, directory = (
        build_detector(**options).state_dict(),
        tmp_path_factory.mktemp("checkpoints"),
    )
    meta = build_metadata(load_shipped_config(**options).model, ["a"], IMGSZ)
    save_checkpoint(dict(meta=meta, state_dict=state), directory / "2.pth")
    meta["yolov10"] = dict(format_version=1, model=meta["yolov10"]["model"], imgsz=IMGSZ)
    save_checkpoint(dict(meta=meta, state_dict=state), directory / "1.pth")
    return {version: directory / f"{version}.pth" for version in (1, 2)}


@pytest.fixture
def network_inputs(monkeypatch):
    """The (height, width, 3) images that a backend or the detector's preprocessor receives."""
    inputs, start_backend, preprocess = [], Backend.start, YOLOv10Preprocessor.forward

    def record_backend_inputs(self, images, *arguments):
        inputs.extend(images)
        return start_backend(self, images, *arguments)

    def record_preprocessor_inputs(self, data, *arguments):
        inputs.extend(torch.as_tensor(image).permute(1, 2, 0).numpy() for image in data["inputs"])
        return preprocess(self, data, *arguments)

    monkeypatch.setattr(Backend, "start", record_backend_inputs)
    monkeypatch.setattr(YOLOv10Preprocessor, "forward", record_preprocessor_inputs)
    return inputs


@pytest.mark.parametrize("pixel_scaling", [1, 2])
@pytest.mark.parametrize("name", IMAGES)
def test_every_source_and_scoring_agree(name, pixel_scaling, checkpoints, network_inputs, tmp_path):
    path, weights = write_dataset(tmp_path / "data", IMAGES[name]), checkpoints[pixel_scaling]
    with Image.open(path) as opened:
        sources = [path, path.read_bytes(), IMAGES[name], opened]
        YOLOv10Inferencer(weights, "torch", padding="square", score_thr=1)(sources)
    flags = ["--data", tmp_path / "data", "--work-dir", tmp_path / "run", "--cfg-options", NO_PLOTS]
    assert run_command("test", weights, *flags) == 0
    expected, _ = apply_letterbox(convert_to_bgr(IMAGES[name], pixel_scaling), IMGSZ)
    assert [np.array_equal(pixels, expected) for pixels in network_inputs] == [True] * 5


@pytest.mark.parametrize("name", IMAGES)
def test_training_loads_the_filtered_image(name, tmp_path):
    write_dataset(tmp_path, IMAGES[name])
    sample = load_dataset(tmp_path, "train", [dict(type="YOLOv10LoadImage", imgsz=IMGSZ)])[0]
    assert np.array_equal(sample["img"], resize(convert_to_bgr(IMAGES[name]), 47, IMGSZ))


def test_a_video_frame_is_filtered(checkpoints, network_inputs, tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=413, height=301, pix_fmt="bgr0")
        for frame in (av.VideoFrame.from_ndarray(NOISE, "bgr24"), None):
            container.mux(stream.encode(frame))
    YOLOv10Inferencer(checkpoints[2], "torch", padding="square", score_thr=1)(tmp_path / "a.mkv")
    assert np.array_equal(network_inputs, [apply_letterbox(NOISE, IMGSZ)[0]])


def test_tiles_are_filtered(checkpoints, network_inputs, monkeypatch):
    monkeypatch.setattr(
        "yolov10_runtime.backends.info.ModelInfo.get_tile_shape", lambda *_: (64, 64)
    )
    YOLOv10Inferencer(checkpoints[2], "torch", tile=5 * IMGSZ, score_thr=1)(NOISE)
    assert len(network_inputs) == 2
    assert np.array_equal(network_inputs[0][:60], resize(NOISE, 60, 83)[:, :64])


def test_a_truncated_jpeg_is_used_and_named(checkpoints, tmp_path, caplog):
    path = write_dataset(tmp_path / "data", NOISE, "truncated.jpg")
    path.write_bytes(path.read_bytes()[:-20])
    assert len(load_dataset(tmp_path / "data", "val")) == 1
    logger = logging.getLogger("yolov10_runtime")
    logger.addHandler(caplog.handler)
    try:
        assert len(YOLOv10Inferencer(checkpoints[2], "torch")(path)["predictions"]) == 1
    finally:
        logger.removeHandler(caplog.handler)
    assert f"{path}: the JPEG lacks its last bytes" in caplog.text


def test_scoring_reports_a_latin_1_file_name(checkpoints, tmp_path):
    write_dataset(tmp_path / "data", NOISE, os.fsdecode(b"caf\xe9.png"))
    flags = ["--data", tmp_path / "data", "--work-dir", tmp_path / "run"]
    flags += ["--show-dir", tmp_path / "drawn", "--out", tmp_path / "out.pkl"]
    assert run_command("test", checkpoints[2], *flags) == 0
    with (tmp_path / "run/test_plots/images.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["image"].endswith("caf\\udce9.png")
    assert len(list((tmp_path / "drawn").glob("*.jpg"))) == 1


@pytest.mark.parametrize("name", ["cut.tif", "zeroed.avif"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_an_undecodable_image_does_not_end_a_job(name, assets, checkpoints, tmp_path):
    directory = write_dataset(tmp_path, NOISE).parent
    shutil.copy(assets / "data/reported/undecodable_files" / name, directory)
    errors, inferencer = [], YOLOv10Inferencer(checkpoints[2], "torch")
    assert len(list(inferencer.stream(directory, on_error=errors.append))) == 1
    assert len(errors) == 1 and name in str(errors[0])
    assert len(load_dataset(tmp_path, "val")) == 1
