"""Video files: frame times, display geometry, colours, and what a directory yields."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.video import encode_video, get_image_number, make_grey_images
from yolov10_runtime.errors import ImageError
from yolov10_runtime.media.pixel_scaling import LEGACY_PIXEL_SCALING
from yolov10_runtime.media.sources import (
    is_sequence_file,
    iter_frames,
    list_files,
    sort_numbered_files,
)
from yolov10_runtime.media.timeline import Timeline
from yolov10_runtime.media.video import VideoWriter

IMAGE = np.full((64, 96, 3), 120, np.uint8)
IMAGE[8:40, 12:36] = (0, 0, 255)


def write_and_read(path, data, **options):
    path.write_bytes(data)
    return list(iter_frames(path, **options))


def assert_constant_rate(frames, count, fps=25):
    assert [frame.error for frame in frames] == [None] * count
    assert [frame.time for frame in frames] == pytest.approx(np.arange(count) / fps, abs=1e-4)


def test_missing_timestamps_are_extrapolated(assets):
    assert_constant_rate(list(iter_frames(assets / "data/reported/missing_timestamps")), 50)


@pytest.mark.parametrize("first_pts", [(0, 0, 0), (5000, 0, 10), (0, 50_000, 10), (0, 30, 60)])
def test_concatenated_transport_streams_have_one_timeline(first_pts, tmp_path):
    def disable_reordering(stream):  # which would delay the part that starts at 0
        stream.codec_context.max_b_frames = 0

    options = dict(images=make_grey_images(30), configure=disable_reordering)
    data = b"".join(encode_video("mpegts", first_pts=pts, **options) for pts in first_pts)
    assert_constant_rate(write_and_read(tmp_path / "joined.ts", data), 90)


@pytest.mark.parametrize(
    ("container_format", "suffix", "fps"),
    [
        ("avi", "avi", 25),
        ("h264", "264", 10),
        ("mpegts", "ts", 25),
        ("mp4", "mp4", Fraction(1, 60)),
    ],
)
def test_times_follow_the_rate_with_b_frames(container_format, suffix, fps, tmp_path):
    data = encode_video(container_format, make_grey_images(30), fps=fps)
    frames = write_and_read(tmp_path / f"a.{suffix}", data)
    assert_constant_rate(frames, 30, float(fps))
    assert frames[0].fps == pytest.approx(float(fps))


@pytest.mark.parametrize("allows_discontinuities", [True, False])
def test_times_increase_for_random_timestamps(allows_discontinuities):
    rng, timeline = np.random.default_rng(0), Timeline(allows_discontinuities)
    timestamps = np.cumsum(rng.choice([0.04, 0.001, 0, -0.08, -500, 3, 900], 2000))
    times = [timeline.compute_time(None if rng.random() < 0.3 else t, 0.04) for t in timestamps]
    assert times[0] == 0 and min(np.diff(times)) > 0


def test_a_time_lapse_keeps_its_gaps():
    timeline = Timeline(allows_discontinuities=True)
    assert [timeline.compute_time(t, 0.04) for t in (5, 65, 125, 200)] == [0, 60, 120, 195]


def test_packet_loss_in_a_transport_stream_is_reported(tmp_path):
    images = list(np.random.default_rng(0).integers(0, 256, (20, 64, 96, 3), np.uint8))
    data = encode_video("mpegts", images)
    offset = len(data) // 376 * 188
    *frames, last = write_and_read(tmp_path / "a.ts", data[:offset] + data[offset + 3 * 188 :])
    assert len(frames) >= 18 and "damaged" in str(last.error)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_the_display_matrix_is_applied(degrees, hflip, vflip, tmp_path):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip, vflip)

    data = encode_video("mp4", [IMAGE] * 2, configure=configure)
    expected = np.rot90(IMAGE, degrees // 90)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    for frame in write_and_read(tmp_path / "a.mp4", data):
        assert np.abs(frame.image.astype(int) - expected).mean() < 4


def test_real_mirrored_and_anamorphic_videos_are_corrected(assets):
    path = assets / "data/reported/mirrored_video/hflip.mp4"
    with av.open(path) as container:
        stored = next(container.decode(video=0)).to_ndarray(format="bgr24")
    assert np.array_equal(next(iter_frames(path)).image, stored[:, ::-1])
    frame = next(iter_frames(assets / "data/reported/non_square_pixels/dvr.mp4"))
    assert frame.image.shape == (108, 192, 3)


@pytest.mark.parametrize(
    ("container_format", "ratio", "degrees", "shape"),
    [("mp4", "2/3", 0, (64, 64)), ("mpegts", "4/3", 0, (64, 128)), ("mp4", "2", 90, (192, 64))],
)
def test_pixels_become_square(container_format, ratio, degrees, shape, tmp_path):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(ratio)
        stream.set_display_rotation(degrees)

    data = encode_video(container_format, [IMAGE] * 20, configure=configure)
    assert write_and_read(tmp_path / "a.video", data)[0].image.shape[:2] == shape


@pytest.mark.parametrize(
    ("shape", "matrix", "red_luma"), [((64, 96), 6, 0.299), ((720, 1280), 1, 0.2126)]
)
def test_written_video_has_the_colours_that_its_tags_state(shape, matrix, red_luma, tmp_path):
    writer = VideoWriter(tmp_path / "a.mp4", shape, 25)
    writer.write(np.full((*shape, 3), (0, 0, 255), np.uint8), 0)
    writer.close()
    with av.open(tmp_path / "a.mp4") as container:
        frame = next(container.decode(video=0))
    tags = (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc)
    assert tags == (matrix, 1, 1, 1)
    assert frame.to_ndarray()[0, 0] == pytest.approx(16 + 219 * red_luma, abs=1)
    assert next(iter_frames(tmp_path / "a.mp4")).image[0, 0] == pytest.approx((0, 0, 255), abs=4)


def test_hdr_video_is_tone_mapped(tmp_path):
    def configure(stream):
        codec = stream.codec_context
        codec.pix_fmt, codec.colorspace = "yuv444p10le", 6
        codec.color_primaries, codec.color_trc = 9, 16

    # BT.709's red at 100 cd/m2, in BT.2020's primaries and PQ; unconverted, it looks brown.
    image = np.full((64, 96, 3), (45, 69, 118), np.uint8)
    data = encode_video("matroska", [image] * 2, configure=configure)
    for frame in write_and_read(tmp_path / "a.mkv", data):
        blue, green, red = frame.image[0, 0]
        assert red > 150 and max(blue, green) < 50


def test_thermal_video_has_contrast_unless_the_model_predates_it(tmp_path):
    def configure(stream):
        stream.codec_context.pix_fmt = "gray16le"

    samples = np.tile(np.arange(29_000, 29_096, dtype=np.uint16), (64, 1))
    data = encode_video("matroska", [samples], "ffv1", configure=configure)
    assert np.ptp(write_and_read(tmp_path / "a.mkv", data)[0].image) == 255
    assert np.ptp(next(iter_frames(tmp_path / "a.mkv", 1, LEGACY_PIXEL_SCALING)).image) <= 2


def test_undecodable_videos_are_named_and_skipped(tmp_path):
    data = encode_video("avi", make_grey_images(3), "mpeg4")
    (tmp_path / "1.avi").write_bytes(data.replace(b"FMP4", b"ZZZZ"))
    (tmp_path / "2.mp4").write_bytes(b"")
    (tmp_path / "3.avi").write_bytes(data.replace(b"Lavf", b"\xe9\xe8\xe0\xff"))  # Latin-1 metadata
    unknown_codec, empty, *frames = iter_frames(tmp_path)
    assert "1.avi: FFmpeg has no decoder" in str(unknown_codec.error)
    assert "2.mp4" in str(empty.error)
    assert_constant_rate(frames, 3)


def test_randomly_corrupted_videos_raise_nothing(tmp_path):
    rng = np.random.default_rng(0)
    for container_format in ("mp4", "avi", "matroska", "mpegts", "h264", "flv"):
        data = np.frombuffer(encode_video(container_format, [IMAGE] * 5), np.uint8)
        for _ in range(25):
            corrupted = data.copy()
            corrupted[rng.integers(0, len(data), 6)] = rng.integers(0, 256, 6)
            assert write_and_read(tmp_path / "a.mp4", corrupted.tobytes())


def test_real_directories_yield_all_frames_in_order(assets):
    reported = assets / "data/reported"
    frames = list(iter_frames(reported / "raw_video_suffix/clips"))
    assert [Path(frame.path).name for frame in frames] == ["first.mp4"] * 5 + ["second.hevc"] * 5
    assert_constant_rate(frames[5:], 5, fps=5)
    frames = iter_frames(reported / "unpadded_frame_numbers/frames")
    assert [Path(frame.path).name for frame in frames] == [f"{n}.png" for n in range(1, 13)]
    frames = iter_frames(reported / "multi_frame_image/clip.gif")
    assert [frame.index for frame in frames] == list(range(5))
    (frame,) = iter_frames(reported / "undecodable_files/unknown_codec.avi")
    assert "unknown_codec.avi" in str(frame.error)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tiff"])
def test_a_multi_frame_image_yields_every_frame(suffix, tmp_path):
    first, *others = map(Image.fromarray, make_grey_images(4))
    options = dict(save_all=True, append_images=others, duration=[50, 200, 50, 50], lossless=True)
    first.save(path := tmp_path / f"a.{suffix}", **options)
    times = [0, 0.1, 0.2, 0.3] if suffix == "tiff" else [0, 0.05, 0.25, 0.3]
    for source in (path, io.BytesIO(path.read_bytes())):
        frames = list(iter_frames(source))
        assert [get_image_number(frame.image) for frame in frames] == [0, 1, 2, 3]
        assert [frame.time for frame in frames] == pytest.approx(times)
    assert [frame.index for frame in iter_frames(path, 3)] == [0, 3]
    assert is_sequence_file(str(path))


def test_a_named_file_is_recognised_by_its_content(tmp_path):
    (tmp_path / "video.bin").write_bytes(encode_video("mpegts", make_grey_images(5)))
    (tmp_path / "notes.txt").write_text("text\n" * 500)
    Image.fromarray(IMAGE).save(tmp_path / "image", "png")
    actual = [is_sequence_file(str(tmp_path / n)) for n in ("video.bin", "notes.txt", "image")]
    assert actual == [True, False, False]


def test_a_directory_counts_what_it_skips(tmp_path, caplog):
    for name in ("a.txt", "b.TXT", "c.xyz", "README", ".hidden"):
        (tmp_path / name).touch()
    with pytest.raises(ImageError, match="no images or videos; skipped 4 of 4 files"):
        list_files(tmp_path)
    (tmp_path / "d.jpg").touch()
    for source in (tmp_path, tmp_path / "*"):
        caplog.clear()
        assert list_files(source) == [str(tmp_path / "d.jpg")]
        assert "skipped 4 of 5 files by suffix: 2 .txt" in caplog.text


def test_files_are_listed_in_natural_order(tmp_path):
    names = [
        "f.png",
        "f2.png",
        "f2_1.png",
        "f10.png",
        "z.png",
        "c9/9.png",
        "c9/10.png",
        "c10/1.png",
    ]
    for path in (paths := [tmp_path / name for name in names]):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert list_files(tmp_path) == list_files(tmp_path / "**/*.png") == list(map(str, paths))
    expanded = ["b/1.png", "b/10.png", "b/2.png", "second.png", "a/1.png", "first.png"]
    assert sort_numbered_files(expanded) == ["b/1.png", "b/2.png", "b/10.png", *expanded[3:]]
