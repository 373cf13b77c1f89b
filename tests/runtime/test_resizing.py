"""One anti-aliasing filter, whatever the source of an image."""

import cv2
import numpy as np
import pytest
from PIL import Image

from yolov10_runtime.geometry.letterbox import apply_letterbox, compute_fitted_size, resize
from yolov10_runtime.media.images import read_image


def create_noise(seed, height, width):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("seed", range(12))
def test_pixels_are_bilinear_up_to_a_ratio_of_two(seed):
    shape = np.random.default_rng(seed).integers(1, 193, 2).tolist() if seed else (127, 192)
    image, size = create_noise(seed, *shape), compute_fitted_size(*shape, 96)
    assert np.array_equal(resize(image, *size), cv2.resize(image, size[::-1]))


@pytest.mark.parametrize("ratio", [2.1, 3, 3.9, 4, 5, 6.4, 7.9, 9, 17])
def test_noise_is_averaged_as_by_an_area_filter(ratio):
    image = create_noise(0, round(48 * ratio), round(64 * ratio))
    assert resize(image, 48, 64).std() < 1.35 * image.std() / ratio


@pytest.mark.parametrize("width", [193, 288, 380, 615, 1001])
def test_no_thin_line_is_lost(width):
    for column in range(width // 2, width // 2 + 16):
        image = np.zeros((40, width), np.uint8)
        image[:, column] = 255
        total = resize(image, *compute_fitted_size(40, width, 96))[0].sum()
        assert total == pytest.approx(255 * 96 / width, rel=0.5)


@pytest.mark.parametrize("seed", range(12))
def test_filtered_pixels_keep_their_coordinates(seed):
    shape = np.random.default_rng(seed).integers(200, 1500, 2).tolist()
    size = compute_fitted_size(*shape, 96)
    centres = np.dstack(np.indices(shape)).astype(np.float32) + 0.5
    actual = resize(centres, *size) * np.divide(size, shape)
    assert np.abs(actual - np.dstack(np.indices(size)) - 0.5)[:-1, :-1].max() < 0.01


@pytest.mark.parametrize("shape", [(1, 9000), (9000, 3), (1, 1), (193, 2)])
def test_thin_images_keep_their_pixel_values(shape, tmp_path):
    Image.new("L", shape[::-1], 200).save(tmp_path / "a.jpg")
    image, full_shape = read_image(tmp_path / "a.jpg", 96)
    size = compute_fitted_size(*shape, 96)
    assert np.array_equal(resize(image, *size, full_shape), np.full((*size, 3), 200))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("shape", [(192, 150), (200, 288), (401, 615), (1024, 768), (1213, 1999)])
def test_reduced_jpeg_decoding_matches_the_filter(shape, orientation, tmp_path):
    grey = cv2.GaussianBlur(create_noise(0, *shape)[..., 0], (0, 0), 0.8)
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(grey).save(path := tmp_path / "a.jpg", quality=95, exif=exif)
    (reduced, full_shape), (full, _) = read_image(path, 96), read_image(path)
    actual, actual_transform = apply_letterbox(reduced, 96, full_shape=full_shape)
    expected, expected_transform = apply_letterbox(full, 96)
    assert actual_transform == expected_transform
    assert np.abs(actual.astype(int) - expected).max() <= (3 if max(shape) > 192 else 0)
    if orientation == 1 or shape == (1024, 768):
        assert (reduced.size < full.size) == (max(shape) > 192)


@pytest.mark.parametrize(("long_side", "scale"), [(200, 0.1), (96, 0.3)])
def test_a_jpeg_is_decoded_for_the_larger_of_two_sizes(long_side, scale, tmp_path):
    Image.new("RGB", (640, 480)).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", long_side, scale)[0].shape == (240, 320, 3)
    assert read_image(tmp_path / "a.jpg", long_side, 1)[0].shape == (480, 640, 3)
