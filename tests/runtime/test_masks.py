import json
import pickle
import tracemalloc

import cv2
import numpy as np
import pytest
import torch

from mmdet_yolov10.models.head.mask_loss import compute_mask_logits, sample_prototypes
from tests.support.masks import (
    build_compact_masks,
    compute_mask_iou,
    decode_reference,
    encode_reference,
    generate_blobs,
    get_bounds,
)
from yolov10_runtime import Masks, Prediction
from yolov10_runtime.geometry.bitmaps import crop_bitmap, decode_rle, subtract_bitmap
from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.geometry.polygons import clip_polygon, connect_polygons, trace_polygons
from yolov10_runtime.geometry.tiles import detect_in_tiles
from yolov10_runtime.media.frame import Frame
from yolov10_runtime.postprocess.masks import InstanceMask, build_mask_array, decode_mask
from yolov10_runtime.postprocess.selection import Detections


def detect_colours(image):
    """A perfect detector of one object in each channel."""
    labels = np.flatnonzero((image > 200).any((0, 1)))
    masks = [image[..., label] > 200 for label in labels]
    boxes = np.array([get_bounds(mask) for mask in masks], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    scores = np.ones(len(labels), np.float32)
    return Detections(boxes, scores, labels, masks=build_compact_masks(masks))


@pytest.mark.parametrize("seed", range(40))
def test_rle_and_traced_polygons_are_exact(seed):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.integers(1, 60, 2).tolist())
    mask = generate_blobs(generator, *shape) if seed % 2 else generator.random(shape) < seed / 38
    bitmap = crop_bitmap(mask)
    assert bitmap.encode(shape) == encode_reference(mask)
    assert decode_rle(encode_reference(mask)).encode(shape) == encode_reference(mask)
    polygons = trace_polygons(bitmap)
    assert len(polygons) == cv2.connectedComponents(mask.astype(np.uint8))[0] - 1
    for segmentation in (polygons, [connect_polygons(polygons)]) if polygons else ():
        np.testing.assert_array_equal(decode_reference(segmentation, shape), mask)
    other = generate_blobs(generator, *shape)
    difference = subtract_bitmap(bitmap, crop_bitmap(other))
    assert difference.encode(shape) == encode_reference(mask & ~other)


@pytest.mark.parametrize("seed", range(8))
def test_simplified_polygons_are_short_and_close(seed):
    mask = generate_blobs(np.random.default_rng(seed), 300, 400)
    masks = Masks(build_compact_masks([mask]), mask.shape)
    (simplified,), (exact,) = masks.to_polygons(), masks.to_polygons(0)
    assert sum(map(len, simplified)) < sum(map(len, exact)) / 4
    assert compute_mask_iou(decode_reference(simplified, mask.shape), mask) > 0.99


@pytest.mark.parametrize("seed", range(10))
def test_clipping_a_polygon_crops_its_mask(seed):
    generator = np.random.default_rng(seed)
    mask = generate_blobs(generator, 60, 80)
    left, top, right, bottom = box = generator.integers((0, 0, 45, 35), (35, 25, 80, 60)).tolist()
    polygon = clip_polygon(connect_polygons(trace_polygons(crop_bitmap(mask))), box)
    expected = np.zeros_like(mask)
    expected[top:bottom, left:right] = mask[top:bottom, left:right]
    assert compute_mask_iou(decode_reference([polygon], mask.shape), expected) > 0.99


@pytest.mark.parametrize("seed", range(10))
def test_decoding_computes_the_logits_that_training_compares(seed):
    generator = np.random.default_rng(seed)
    prototypes = generator.normal(size=(20, 30, 5)).astype(np.float32)
    coefficients = generator.normal(size=5 + 16).astype(np.float32)
    corner = generator.uniform(0, 30, 2) * (seed > 0)
    box = np.float32([*corner, *(corner + generator.uniform(2, 50, 2))])
    (patch,) = decode_mask(prototypes, (0, 0, 120, 80), coefficients, box).patches
    maps = torch.from_numpy(prototypes).permute(2, 0, 1).expand(2, -1, -1, -1)
    samples = sample_prototypes(maps, torch.from_numpy(box[None] / 4), torch.tensor([1]), 24)
    expected = compute_mask_logits(samples, torch.from_numpy(coefficients)[None, None])
    np.testing.assert_allclose(patch.ravel(), expected.flatten(), atol=1e-3)


@pytest.mark.parametrize("box", [(5, 5, 5, 5), (-9, -9, -1, -1), (90, 70, 99, 99), [np.nan] * 4])
def test_a_box_without_pixels_has_an_empty_mask(box):
    mask = decode_mask(np.ones((8, 8, 1), "f"), (0, 0, 32, 32), np.ones(2, "f"), np.float32(box))
    masks = Masks(build_mask_array([mask]), (32, 32))
    assert masks.to_rle() == [encode_reference(np.zeros((32, 32)))]
    assert masks.to_polygons() == [[]]


@pytest.mark.parametrize("seed", range(8))
def test_masks_return_through_the_letterbox(seed):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.integers(120, 700, 2).tolist())
    masks = np.stack([generate_blobs(generator, *shape) for _ in range(3)])
    image = np.ascontiguousarray(masks.transpose(1, 2, 0)).astype(np.uint8) * 255
    pixels, transform = apply_letterbox(image, 320, ("square", "rect")[seed % 2])
    box = np.float32([[0, 0, *pixels.shape[1::-1]]])
    items = build_mask_array(InstanceMask((np.float32(c) - 127.5,), box) for c in cv2.split(pixels))
    detections = Detections(box.repeat(3, 0), np.ones(3), np.arange(3), masks=items)
    detections = detections.restore(transform, shape)
    for actual, expected in zip(Masks(detections.masks, shape), masks, strict=True):
        assert compute_mask_iou(actual, expected) > 0.985


@pytest.mark.parametrize("seed", range(12))
def test_masks_are_whole_across_tile_seams(seed):
    generator, image = np.random.default_rng(seed), np.zeros((300, 420, 3), np.uint8)
    for channel, radius in enumerate((10, 40, 110)):  # the last exceeds a tile
        center = generator.integers(radius, (420 - radius, 300 - radius)).tolist()
        layer = cv2.circle(np.zeros((300, 420), np.uint8), center, radius, 255, -1)
        image[..., channel] = cv2.circle(layer, center, radius // 4, 0, -1)
    detections = detect_in_tiles(
        lambda tiles: list(map(detect_colours, tiles)), image, (300, 420), (160, 160)
    )
    assert sorted(detections.labels) == [0, 1, 2]
    for label, mask in zip(detections.labels, Masks(detections.masks, (300, 420))):
        np.testing.assert_array_equal(mask, image[..., label] > 0)


def test_a_prediction_gives_its_masks_in_every_form():
    masks = np.stack([generate_blobs(np.random.default_rng(seed), 40, 50) for seed in range(3)])
    boxes, image = np.float32([[0, 0, 50, 40]] * 3), np.zeros((40, 50, 3), np.uint8)
    compact = Masks(build_compact_masks(masks), (40, 50))
    columns = (boxes, np.float32([0.9, 0.8, 0.7]), np.arange(3))
    prediction = Prediction(*columns, (40, 50), Frame(image=image), masks=compact)
    prediction = pickle.loads(pickle.dumps(prediction)).take(np.array([True, False, True]))
    expected = masks[[0, 2]]
    np.testing.assert_array_equal(prediction.masks.to_array(), expected)
    np.testing.assert_array_equal(prediction.masks[-1], expected[-1])
    np.testing.assert_array_equal(prediction.to_data_sample().pred_instances.masks, expected)
    np.testing.assert_array_equal(prediction.to_supervision().mask.to_dense(), expected)
    assert json.loads(json.dumps(prediction.to_dict()))["masks"] == [
        *map(encode_reference, expected)
    ]
    is_tinted = prediction.draw(list("abc"), tags=False).any(2)
    np.testing.assert_array_equal(is_tinted[2:-2, 2:-2], expected.any(0)[2:-2, 2:-2])
    empty = prediction.take(np.zeros(2, bool))
    assert empty.masks.to_array().shape == (0, 40, 50)
    assert len(empty.to_supervision()) == len(empty.to_data_sample().pred_instances.masks) == 0


def test_encoding_holds_one_mask_at_a_time():
    patch = np.float32(generate_blobs(np.random.default_rng(0), 160, 160)) - 0.5
    mask = InstanceMask((patch,), np.array([[0, 0, 1500, 1000.0]]))
    tracemalloc.start()
    rles = Masks(build_mask_array([mask] * 30), (1000, 1500)).to_rle()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rles) == 30
    assert peak < 10 * 1500 * 1000
