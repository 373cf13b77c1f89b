"""Mosaic, copy-paste, mixup, the letterbox and image loading."""

import threading
from unittest.mock import Mock

import numpy as np
import pytest
from mmdet.structures.bbox import HorizontalBoxes

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets.annotations import EMPTY_POLYGON, join_polygons
from mmdet_yolov10.datasets.transforms import YOLOv10Letterbox, YOLOv10Mosaic
from mmdet_yolov10.datasets.transforms.affine import (
    compute_clipped_bounds,
    render_layout,
    select_visible_objects,
)
from mmdet_yolov10.datasets.transforms.copy_paste import copy_paste
from mmdet_yolov10.datasets.transforms.mosaic_layout import (
    MosaicSample,
    build_centered_layout,
)
from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.geometry.scale_translate import ScaleTranslate
from yolov10_runtime.media.images import read_image

IDENTITY = ScaleTranslate(1, 1, 0, 0)


def build_polygon(*polygons):
    return np.array(join_polygons(polygons)).reshape(-1, 2)


def generate_sample(generator, polygons):
    """A black image with a white rectangle, and a crowd region that must never become a target."""
    height, width = generator.integers(60, 200, 2)
    x1, y1 = generator.integers(2, (width // 2, height // 2))
    x2, y2 = generator.integers((x1 + 20, y1 + 20), (width, height))
    image = np.zeros((height, width, 3), np.uint8)
    image[y1:y2, x1:x2] = 255
    instance = dict(bbox=[x1, y1, x2, y2], bbox_label=1)
    if polygons:
        instance["polygon"] = build_polygon([x1, y1, x2, y1, x2, y2, x1, y2])
    crowd = dict(bbox=[0, 0, 3, 2], bbox_label=2, ignore_flag=1)
    return dict(img=image, instances=[instance, crowd])


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("polygons", [False, True])
def test_boxes_cover_exactly_the_objects(polygons, closed):
    np.random.seed(0)
    # Zoomed far in, an object can span the crop, and its polygon then bounds only a part of it.
    scale = 0.3 if polygons else 0.9
    generator, augment = np.random.default_rng(0), YOLOv10Mosaic(128, scale, copy_paste=0.5)
    augment.start_epoch(closed, 4)
    covered_count = total_count = 0
    for _ in range(150):
        result = augment(generate_sample(generator, polygons))
        is_white, boxes = result["img"][..., 0] > 200, result["gt_bboxes"].tensor.numpy()
        assert set(result["gt_bboxes_labels"]) <= {1} and is_white.shape == (128, 128)
        assert (
            (boxes >= 0).all() and (boxes <= 128).all() and (boxes[:, 2:] - boxes[:, :2] > 2).all()
        )
        is_covered = np.zeros_like(is_white)
        for x1, y1, x2, y2 in boxes.round().astype(int):
            interior = is_white[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2]
            assert (~interior).sum() <= polygons * sum(
                interior.shape
            )  # the edge of a pasted object
            is_covered[y1:y2, x1:x2] = True
        covered_count, total_count = (
            covered_count + (is_white & is_covered).sum(),
            total_count + is_white.sum(),
        )
    assert (
        covered_count / total_count > 0.97
    )  # the rest are small fragments, which the recipe drops


def test_pixels_and_boxes_agree_to_a_fraction_of_a_pixel():
    image = np.zeros((64, 64, 3), np.uint8)
    image[20:40, 10:30] = 255
    layout = build_centered_layout(
        MosaicSample(
            image, (1, 1), np.array([[10.0, 20, 30, 40]]), np.zeros(1), [EMPTY_POLYGON], ""
        ),
        64,
    )
    view = ScaleTranslate(-2, 2, 70.3, -20.6)
    mass = render_layout(layout, view, 64)[..., 0].astype(float)
    center = [(mass.sum(axis) @ (np.arange(64) + 0.5)) / mass.sum() for axis in (0, 1)]
    assert center == pytest.approx(
        select_visible_objects(layout, view, 64)[0].reshape(2, 2).mean(0), abs=0.05
    )


@pytest.mark.parametrize("seed", range(20))
def test_polygon_clipping_equals_shapely(seed):
    from shapely import MultiLineString, box

    generator = np.random.default_rng(seed)
    objects = [
        [generator.uniform(-60, 90, 8).tolist() for _ in range(parts)] for parts in (1, 2, 1)
    ]
    actual = compute_clipped_bounds(
        [build_polygon(*polygons) for polygons in objects], (0, 5, 30, 40)
    )
    for bounds, polygons in zip(actual, objects):
        rings = MultiLineString([np.reshape(p + p[:2], (-1, 2)) for p in polygons])
        np.testing.assert_allclose(bounds, rings.intersection(box(0, 5, 30, 40)).bounds, atol=1e-6)


def test_copy_paste_skips_objects_that_would_occlude_others():
    boxes = np.array([[0.0, 0, 20, 20], [40, 30, 60, 50], [0, 60, 20, 80], [82, 60, 99, 80]])
    polygons = [build_polygon([x1, y1, x2, y1, x1, y2]) for x1, y1, x2, y2 in boxes]
    image = np.zeros((100, 100, 3), np.uint8)
    image[:20, :20] = 255
    layout = copy_paste(
        build_centered_layout(MosaicSample(image, (1, 1), boxes, np.arange(4), polygons, ""), 100),
        1.0,
    )
    assert (layout.labels[4:].tolist(), layout.boxes[4:].tolist()) == ([0], [[80, 0, 100, 20]])
    pixels = render_layout(layout, IDENTITY, 100)[..., 0]
    assert (pixels[3, 96], pixels[17, 83]) == (255, 0)  # by the triangle, not by its box


def test_mixup_blends_evenly_and_keeps_all_boxes():
    np.random.seed(0)
    generator, counts = np.random.default_rng(0), {}
    for mixup in (0, 1):
        augment = YOLOv10Mosaic(64, mixup=mixup)
        results = [augment(generate_sample(generator, False)) for _ in range(200)]
        counts[mixup] = np.mean([len(result["gt_bboxes"]) for result in results])
    assert counts[1] / counts[0] == pytest.approx(2, rel=0.1)
    assert len(results[0]["img_paths"]) == 8


def test_images_with_large_objects_stay_out_of_mosaics():
    def build_sample(name, *sides):
        instances = [dict(bbox=[0, 0, 10, side], bbox_label=0) for side in sides]
        return dict(img=np.zeros((200, 400, 3), np.uint8), instances=instances, img_path=name)

    np.random.seed(0)
    augment = YOLOv10Mosaic(64, max_object_share=0.25)
    for _ in range(10):
        assert augment(build_sample("large", 10, 105, 110))["img_paths"] == ("large",)
        for other in (build_sample("small", 10, 95, 200), build_sample("empty")):
            assert len(paths := augment(other)["img_paths"]) == 4 and "large" not in paths


@pytest.mark.parametrize("padding", ["square", "rect"])
@pytest.mark.parametrize("seed", range(20))
def test_letterbox_moves_boxes_with_pixels_and_is_invertible(seed, padding):
    sample = generate_sample(np.random.default_rng(seed), False)
    shape, box = sample["img"].shape[:2], np.array([sample["instances"][0]["bbox"]], np.float32)
    result = YOLOv10Letterbox(160, padding)(dict(sample, gt_bboxes=HorizontalBoxes(box)))
    letterboxed_boxes = result["gt_bboxes"].tensor.numpy()
    ys, xs = np.nonzero(result["img"][..., 0] > 127)
    assert letterboxed_boxes[0] == pytest.approx(
        [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=0.6
    )
    assert ScaleTranslate(*result["letterbox"]).restore_boxes(
        letterboxed_boxes, shape
    ) == pytest.approx(box, abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "padding", "expected", "offset"),
    [
        ((427, 640), "square", (640, 640), (0, 106)),
        ((427, 640), "rect", (448, 640), (0, 10)),
        ((20000, 10), "rect", (640, 32), (15, 0)),
    ],
)
def test_letterbox_has_the_expected_shape_and_offset(shape, padding, expected, offset):
    pixels, mapping = apply_letterbox(np.zeros((*shape, 3), np.uint8), 640, padding)
    assert (pixels.shape[:2], mapping[2:], pixels[0, 0, 0]) == (expected, offset, 114)


def test_image_cache_respects_its_size_limit(shapes, monkeypatch):
    dataset = load_dataset(
        shapes, "train", [dict(type="YOLOv10LoadImage", imgsz=96, cache_mb=0.04)]
    )
    decoder = Mock(wraps=read_image)
    monkeypatch.setattr("mmdet_yolov10.datasets.transforms.load.read_image", decoder)
    for index in [*range(8)] * 2:
        image = dataset[index]["img"]
        assert image.any()
        image[:] = 0  # as an in-place transform might
    assert decoder.call_count == 8 + 6


@pytest.mark.parametrize(
    ("transform_type", "is_threaded"), [("YOLOv10Letterbox", True), ("YOLOv10Mosaic", False)]
)
def test_batched_loading_equals_serial_loading(shapes, transform_type, is_threaded, monkeypatch):
    thread_ids = set()

    def record_thread(*args, **kwargs):
        thread_ids.add(threading.get_ident())
        return read_image(*args, **kwargs)

    monkeypatch.setattr("torch.get_num_threads", lambda: 3)  # whatever OMP_NUM_THREADS is
    monkeypatch.setattr("mmdet_yolov10.datasets.transforms.load.read_image", record_thread)
    pipeline = [dict(type="LoadImageFromFile"), dict(type=transform_type, imgsz=64)]
    order = [3, 0, 7, 2, 2, 5]
    batched_dataset, serial_dataset = (load_dataset(shapes, "train", pipeline) for _ in range(2))
    np.random.seed(0)
    batch = batched_dataset.__getitems__(order)
    assert thread_ids and (threading.get_ident() not in thread_ids) == is_threaded
    np.random.seed(0)
    for actual, expected in zip(batch, [serial_dataset[index] for index in order], strict=True):
        assert actual["img_id"] == expected["img_id"]
        assert np.array_equal(actual["img"], expected["img"])
