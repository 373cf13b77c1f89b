"""Radiometric, transparent, multi-frame, truncated and corrupt image files."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from yolov10_runtime.errors import ImageError
from yolov10_runtime.media.images import (
    convert_to_bgr,
    count_image_frames,
    iter_image_frames,
    read_image,
)
from yolov10_runtime.media.pixel_scaling import LEGACY_PIXEL_SCALING

IS_OBJECT = np.zeros((64, 96), bool)
IS_OBJECT[8:40, 12:36] = True
NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


def encode(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def measure_contrast(image, is_object=IS_OBJECT):
    return abs(image[is_object].mean() - image[~is_object].mean())


def read_from_every_source(data, array, directory, **options):
    """Returns the pixels, having checked that all the kinds of source give the same."""
    (path := directory / "image").write_bytes(data)
    expected = read_image(path, **options)[0]
    with Image.open(path) as opened:
        for source in (data, opened, opened):
            assert np.array_equal(read_image(source, **options)[0], expected)
    if array is not None:
        original = array.copy()
        assert np.array_equal(convert_to_bgr(array, **options), expected)
        assert np.array_equal(array, original)
    return expected


@pytest.mark.parametrize(
    "name", ["radiometric_16_bit/thermal.png", "transparent_background/signature.png"]
)
def test_reported_images_have_contrast(name, assets):
    path = assets / "data/reported" / name
    assert measure_contrast(read_image(path)[0]) >= 64
    assert measure_contrast(read_image(path, pixel_scaling=LEGACY_PIXEL_SCALING)[0]) < 4


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(("background", "foreground"), [(51500, 52100), (7900, 7800), (300, 340)])
def test_a_narrow_range_is_stretched(suffix, channel_count, background, foreground, tmp_path):
    samples = (np.where(IS_OBJECT, foreground, background)[..., None] + NOISE // 32).astype("u2")
    samples = np.ascontiguousarray(samples[..., :channel_count])
    samples[50, 50:54, 0] = 0, 9, 64000, 65535  # dead and hot pixels
    data = cv2.imencode(suffix, samples)[1].tobytes()
    assert measure_contrast(read_from_every_source(data, samples, tmp_path)) > 200
    legacy = read_from_every_source(data, samples, tmp_path, pixel_scaling=LEGACY_PIXEL_SCALING)
    assert np.array_equal(legacy, np.broadcast_to(samples >> 8, legacy.shape))


def test_a_16_bit_tiff_in_which_zero_is_white():
    image = Image.fromarray(np.where(IS_OBJECT, 100, 400).astype(np.uint16))
    data = encode(image, "tiff", tiffinfo={262: 0})
    assert np.array_equal(read_image(data)[0][..., 0], 255 * IS_OBJECT)


def test_an_empty_file_is_named_as_such():
    with pytest.raises(ImageError, match="empty"):
        read_image(b"")


def test_a_no_data_border_does_not_reduce_contrast():
    samples = np.where(IS_OBJECT, 30300, 30000).astype(np.uint16)
    samples[:, 60:] = 0
    assert measure_contrast(convert_to_bgr(samples)[:, :60], IS_OBJECT[:, :60]) == 255


@pytest.mark.parametrize("noise_range", [1, 16])
def test_a_tiny_warm_object_keeps_its_contrast(noise_range):
    is_object = np.zeros((64, 96), bool)
    is_object[5:8, 5:8] = True
    samples = (np.where(is_object, 30300, 30000) + NOISE[..., 0] % noise_range).astype(np.uint16)
    assert measure_contrast(convert_to_bgr(samples), is_object) > 100


def test_widened_and_uniform_images_are_not_stretched():
    dim = NOISE // 8 + 100
    assert np.array_equal(convert_to_bgr(dim.astype(np.uint16) * 257), dim)
    assert np.array_equal(convert_to_bgr(dim.astype(np.uint16)), dim)
    assert (convert_to_bgr(np.full((4, 4), 51500, ">u2")) == 51500 >> 8).all()


def encode_grey_alpha_png(grey, alpha):
    """Neither Pillow nor OpenCV writes 16-bit grey with alpha."""
    rows = np.dstack([grey, alpha]).astype(">u2")
    header = struct.pack(">2I5B", grey.shape[1], grey.shape[0], 16, 4, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    )


def test_transparent_radiometric_pixels_do_not_reduce_contrast(tmp_path):
    grey, alpha = np.where(IS_OBJECT, 51540, 51500), np.full((64, 96), 65535)
    grey[:, 60:], alpha[:, 60:] = 1234, 0
    array = np.dstack([grey, grey, grey, alpha]).astype(np.uint16)
    for data in (encode_grey_alpha_png(grey, alpha), cv2.imencode(".png", array)[1].tobytes()):
        image = read_from_every_source(data, array, tmp_path)
        assert measure_contrast(image[:, :60], IS_OBJECT[:, :60]) == 255


@pytest.mark.parametrize("level", [0, 114, 200, 255])
@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGBA", "png"), ("LA", "png"), ("RGBA", "tiff"), ("RGBA", "webp"), ("RGBA", "gif")],
)
def test_an_object_contrasts_with_a_transparent_background(level, mode, image_format, tmp_path):
    array = np.dstack([np.full((64, 96, 3), level), 255 * IS_OBJECT]).astype(np.uint8)
    data = encode(Image.fromarray(array).convert(mode), image_format, lossless=True)
    image = read_from_every_source(data, array, tmp_path)
    assert measure_contrast(image) >= 64 and (image[IS_OBJECT] == level).all()
    assert (convert_to_bgr(array, LEGACY_PIXEL_SCALING) == level).all()


@pytest.mark.parametrize(("mode", "key"), [("L", 1), ("RGB", (1, 1, 1)), ("P", 1), ("I;16", 1)])
def test_a_colour_key_is_transparent(mode, key, tmp_path):
    image = Image.fromarray((~IS_OBJECT).astype(np.uint8)).convert(mode)
    pixels = read_from_every_source(encode(image, "png", transparency=key), None, tmp_path)
    assert measure_contrast(pixels) == 255


def test_partial_opacity_blends_as_in_pillow():
    array = np.dstack([NOISE // 2, NOISE[::-1, :, 0]])
    expected = Image.alpha_composite(Image.new("RGBA", (96, 64), "white"), Image.fromarray(array))
    assert np.abs(convert_to_bgr(array).astype(int) - np.asarray(expected)[..., :3]).max() <= 1


@pytest.mark.parametrize("alpha", [0, 255])
def test_uniform_alpha_is_ignored(alpha):
    assert np.array_equal(
        convert_to_bgr(np.dstack([NOISE, np.full((64, 96), alpha, np.uint8)])), NOISE
    )


def test_a_fourth_tiff_band_is_not_alpha(tmp_path):
    bands = np.dstack([NOISE, NOISE[::-1, :, 0]])
    undeclared = cv2.imencode(".tif", bands)[1].tobytes()
    rgb_bands = bands[..., [2, 1, 0, 3]].tobytes()
    unspecified = encode(Image.frombytes("RGBX", (96, 64), rgb_bands), "tiff")
    for data in (undeclared, unspecified):
        assert np.array_equal(read_from_every_source(data, None, tmp_path), NOISE)


@pytest.mark.parametrize("image_format", ["gif", "png", "webp", "avif", "tiff"])
def test_every_frame_is_decoded(image_format):
    first, *others = (Image.new("RGB", (96, 64), (level,) * 3) for level in (30, 120, 210))
    options = dict(save_all=True, append_images=others, duration=[40, 80, 200])
    data = encode(first, image_format, **options)
    frames, durations = zip(*iter_image_frames(data))
    assert count_image_frames(data) == 3
    assert [frame.mean() for frame in frames] == pytest.approx([30, 120, 210], abs=2)
    assert durations == ((None,) * 3 if image_format == "tiff" else (0.04, 0.08, 0.2))


def test_pages_of_16_bit_colour_keep_their_own_low_bytes(tmp_path):
    pages = [NOISE.astype(np.uint16) << 4, NOISE[::-1, :50].astype(np.uint16) << 2]
    cv2.imwritemulti(str(tmp_path / "a.tif"), pages)
    (first, _), (second, _) = iter_image_frames(tmp_path / "a.tif")
    assert np.array_equal(first, NOISE) and np.array_equal(second, NOISE[::-1, :50])


def test_previews_are_not_frames():
    image, preview = Image.fromarray(NOISE), Image.new("RGB", (24, 16))
    preview.encoderinfo = dict(tiffinfo={254: 1})
    for image_format in ("tiff", "mpo"):
        data = encode(image, image_format, save_all=True, append_images=[preview])
        assert count_image_frames(data) == len(list(iter_image_frames(data))) == 1
    assert count_image_frames(b"text") == 1


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("long_side", [None, 64])
def test_a_jpeg_without_its_last_bytes_is_used_and_named(mode, progressive, long_side, tmp_path):
    image = Image.fromarray(cv2.resize(NOISE, (333, 250))).convert(mode)
    data, messages = encode(image, "jpeg", progressive=progressive), []
    expected, shape = read_image(data, long_side, on_truncated=messages.append)
    assert not messages
    (path := tmp_path / "a.jpg").write_bytes(data[:-20])
    actual, actual_shape = read_image(path, long_side, on_truncated=messages.append)
    assert actual_shape == shape and (actual != expected).mean() < 0.02
    assert len(messages) == 1 and str(path) in messages[0]
    read_from_every_source(data[:-20], None, tmp_path)
    assert all(read_image(data[:-count], long_side)[1] == shape for count in range(1, 60))
    # A progressive file's first scan covers the whole image.
    path.write_bytes(data[: data.index(b"\xff\xda") + 200 if progressive else len(data) * 3 // 4])
    with pytest.raises(ImageError, match=r"a\.jpg: .*truncated"):
        read_image(path, long_side)


@pytest.mark.parametrize("name", ["cut.tif", "zeroed.avif"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_undecodable_files_are_named(name, assets):
    with pytest.raises(ImageError, match=name):
        read_image(assets / "data/reported/undecodable_files" / name)


@pytest.mark.parametrize(
    "image_format", ["jpeg", "png", "tiff", "webp", "avif", "gif", "bmp", "jpeg2000", "ppm"]
)
@pytest.mark.filterwarnings("ignore")
def test_corrupt_files_give_pixels_or_an_image_error(image_format):
    data = encode(Image.fromarray(NOISE[:16, :24]), image_format)
    generator, error_count = np.random.default_rng(0), 0
    for start in generator.integers(0, min(len(data), 400), 40).tolist():
        for corrupt in (data[:start], data[:start] + bytes(8) + data[start + 8 :]):
            assert count_image_frames(corrupt) >= 1
            try:
                image, shape = read_image(corrupt)
                assert image.shape == (*shape, 3)
                list(iter_image_frames(corrupt))
            except ImageError:
                error_count += 1
    assert error_count and read_image(data)[1] == (16, 24)
