"""Decoding of images and videos from cameras, sensors and other programs."""

import io
import json
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from mmdet_yolov10 import load_dataset
from tests.support.common import run_command
from yolov10_runtime.errors import ImageError
from yolov10_runtime.media.images import read_image
from yolov10_runtime.media.sources import iter_frames, list_files

UPRIGHT = np.full((64, 96, 3), 120, np.uint8)
UPRIGHT[8:40, 12:36] = (0, 0, 255)
PILLOW_IMAGE = Image.fromarray(UPRIGHT[..., ::-1])


def find_red_box(image):
    rows, columns = np.nonzero(image[..., 2].astype(int) - image[..., 0] > 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(suffix, orientation, tmp_path):
    stored = [UPRIGHT, UPRIGHT[:, ::-1], UPRIGHT[::-1, ::-1], UPRIGHT[::-1]][(orientation - 1) % 4]
    stored = stored.swapaxes(0, 1) if orientation > 4 else stored
    exif = Image.Exif()
    exif[274] = orientation
    options = dict(jpg=dict(quality=100, subsampling=0), webp=dict(lossless=True)).get(suffix, {})
    Image.fromarray(stored[..., ::-1]).save(path := tmp_path / f"a.{suffix}", exif=exif, **options)
    image, shape = read_image(path)
    assert (find_red_box(image), shape, read_image(path, 32)[1]) == (
        [12, 8, 36, 40],
        (64, 96),
        (64, 96),
    )


@pytest.mark.parametrize(
    ("name", "expected_box"), [("xmp_orientation", [12, 8, 36, 40]), ("heic", [0, 0, 96, 64])]
)
def test_both_loading_transforms_give_upright_images(name, expected_box, assets):
    for transform_type in ("LoadImageFromFile", "YOLOv10LoadImage"):
        pipeline = [dict(type=transform_type, **dict(imgsz=96) if "YOLO" in transform_type else {})]
        sample = load_dataset(assets / "data/reported" / name, "val", pipeline)[0]
        assert sample["instances"][0]["bbox"] == [12, 8, 36, 40]
        assert find_red_box(sample["img"]) == pytest.approx(expected_box, abs=1)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sensor_data_is_scaled_by_its_depth(bits, suffix, channels, tmp_path):
    pixels = np.random.default_rng(bits).integers(0, 256, (20, 30, 3), np.uint8)
    pixels = pixels[..., :1].repeat(3, 2) if channels == 1 else pixels
    deep = np.dstack([pixels.astype(np.uint16) << bits - 8, np.full((20, 30), 65535, np.uint16)])
    cv2.imwrite(str(path := tmp_path / f"a.{suffix}"), deep[..., :channels])
    assert np.array_equal(read_image(path)[0], pixels)
    assert np.array_equal(next(iter_frames(deep[..., :channels])).image, pixels)


@pytest.mark.parametrize(
    ("name", "cause"), [("float_grey", "float"), ("float_rgb", "float"), ("five_bands", "5 bands")]
)
def test_unsupported_sample_types_raise_with_the_cause(name, cause, assets):
    with pytest.raises(ImageError, match=f"tif: .*{cause}"):
        read_image(assets / f"data/reported/float_and_five_band_tiff/{name}.tif")


def test_in_memory_inputs_convert_to_bgr():
    PILLOW_IMAGE.save(file := io.BytesIO(), "png")
    planes = torch.from_numpy(np.array(PILLOW_IMAGE)).permute(2, 0, 1)
    data = file.getvalue()
    inputs = [
        PILLOW_IMAGE,
        PILLOW_IMAGE.convert("RGBA"),
        data,
        io.BytesIO(data),
        Image.open(io.BytesIO(data)),
    ]
    inputs += [planes, planes / 255, planes[None], torch.from_numpy(UPRIGHT)]
    assert [np.array_equal(frame.image, UPRIGHT) for frame in iter_frames(inputs)] == [True] * 9
    for invalid, cause in ((planes * 1.0, "0 to 1"), (b"text", "not an image"), (7.0, "float")):
        with pytest.raises(ImageError, match=cause):
            next(iter_frames(invalid))


def test_directories_may_have_links_and_brackets(tmp_path):
    for name in ("set [1]/a.jpg", "set [1]/b.MTS", "elsewhere/c.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "set [1]/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set [1]/loop").symlink_to(tmp_path / "set [1]")
    directory = str(tmp_path / "set [1]")
    assert list_files(directory) == [f"{directory}/{n}" for n in ("a.jpg", "b.MTS", "linked/c.jpg")]
    assert list_files(f"{directory}/*.jpg") == [f"{directory}/a.jpg"]


def write_video(path, milliseconds, **options):
    with av.open(str(path), "w", **options) as container:
        stream = container.add_stream("mpeg4", 25)
        codec = stream.codec_context
        codec.width, codec.height, codec.time_base = 96, 64, Fraction(1, 1000)
        for time in [*milliseconds, None]:
            frame = None if time is None else av.VideoFrame.from_ndarray(UPRIGHT, "bgr24")
            if frame:
                frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "MTS"])
def test_a_variable_rate_keeps_its_times(suffix, learned, tmp_path):
    times = [0, 40, 80, 400, 1200, 1240, 2000]
    options = dict(format="mpegts") if suffix == "MTS" else {}
    video = write_video(tmp_path / f"clip.{suffix}", times, **options)
    assert run_command("predict", learned.best, video, "--out-dir", tmp_path / "out") == 0
    lines = (tmp_path / "out/preds/clip.jsonl").read_text().splitlines()
    drawn_times = [frame.time for frame in iter_frames(tmp_path / "out/vis/clip.mp4")]
    for actual_times in (drawn_times, [json.loads(line)["time"] for line in lines]):
        assert [1000 * time for time in actual_times] == pytest.approx(times, abs=1)


def test_real_variable_rate_files_decode_completely(assets):
    frames = list(iter_frames(assets / "data/reported/variable_frame_rate"))
    assert [frame.error for frame in frames] == [None] * 3 * 35


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_truncated_video_gives_its_frames_and_then_an_error(suffix, tmp_path):
    options = dict(options=dict(movflags="faststart")) if suffix == "mp4" else {}
    video = write_video(tmp_path / f"clip.{suffix}", range(0, 8000, 40), **options)
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    *frames, last = iter_frames(video)
    assert 50 < len(frames) < 150 and "is truncated" in str(last.error)


def test_a_rotated_video_is_decoded_upright(tmp_path):
    data = write_video(tmp_path / "clip.mp4", [0, 40]).read_bytes()
    one, offset = (
        1 << 16,
        data.index(b"tkhd") + 44,
    )  # the display matrix, set to a clockwise rotation
    matrix = np.array([0, one, 0, -one, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    (tmp_path / "clip.mp4").write_bytes(data[:offset] + matrix + data[offset + 36 :])
    image = next(iter_frames(tmp_path / "clip.mp4")).image
    assert find_red_box(image) == pytest.approx(find_red_box(np.rot90(UPRIGHT, -1)), abs=1)
