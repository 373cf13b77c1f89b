"""Helpers for the tests of instance masks."""

import json

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from mmdet_yolov10.utils.masks import PolygonMasks
from yolov10_runtime.geometry.bitmaps import crop_bitmap
from yolov10_runtime.media.drawing import save_image
from yolov10_runtime.postprocess.masks import InstanceMask, build_mask_array

COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def generate_blobs(generator, height, width):
    """Returns a boolean image that usually has several parts and holes."""
    noise = generator.random((5, 5))
    return cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC) > np.median(noise)


def encode_reference(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return dict(size=list(rle["size"]), counts=rle["counts"].decode())


def decode_reference(segmentation, shape):
    """Decodes COCO polygons or a compressed RLE with pycocotools."""
    if isinstance(segmentation, list):
        polygons = [np.ravel(polygon).tolist() for polygon in segmentation]
        segmentation = coco_mask.merge(coco_mask.frPyObjects(polygons, *shape))
    return coco_mask.decode(segmentation).astype(bool)


def compute_mask_iou(first, second):
    return np.count_nonzero(first & second) / max(np.count_nonzero(first | second), 1)


def assert_same_masks(actual, expected, min_iou=0.98):
    assert sum(len(prediction.labels) for prediction in expected) >= len(expected)
    for first, second in zip(actual, expected, strict=True):
        assert first.labels.tolist() == second.labels.tolist()
        assert min(map(compute_mask_iou, first.masks, second.masks), default=1) >= min_iou


def build_compact_masks(masks):
    return build_mask_array(InstanceMask.from_bitmap(crop_bitmap(mask)) for mask in masks)


def add_triangle_masks(batch):
    """Gives each object of a `build_batch` result the top right half of its box as its mask."""
    for sample in batch["data_samples"]:
        polygons = [[box[[0, 1, 2, 1, 2, 3]]] for box in sample.gt_instances.bboxes.numpy()]
        sample.gt_instances.masks = PolygonMasks(polygons, *sample.img_shape)
    return batch


def get_bounds(mask):
    return list(cv2.boundingRect(mask.astype(np.uint8)))


def write_coloured_objects(directory, seed, image_count=4, height=150, width=300):
    """Writes a COCO dataset in which each class's mask is exactly the pixels of its colour.

    Class 0 is a triangle (a polygon), 1 a ring (an RLE), and 2 two separate squares (polygons).
    """
    generator, images, annotations = np.random.default_rng(seed), [], []
    for image_id in range(image_count):
        image, side = np.zeros((height, width, 3), np.uint8), min(width // 3, height) * 0.8
        for label, column in enumerate(generator.permutation(3)):
            origin = generator.uniform(0, (width // 3 - side, height - side))
            origin += (column * width // 3, 0)
            triangle = np.array([[0, 0], [1, 0.3], [0.2, 1]])
            square = np.array([[0, 0], [0.45, 0], [0.45, 0.45], [0, 0.45]])
            parts = [triangle] if label == 0 else [square, square + 0.55]
            segmentation = [(part * side + origin).round(2).ravel().tolist() for part in parts]
            if label == 1:
                distances = np.hypot(*(np.indices((height, width)).T - origin[::-1] - side / 2).T)
                segmentation = encode_reference((distances < side / 2) & (distances > side / 5))
            mask = decode_reference(segmentation, (height, width))
            image[mask] = COLORS[label]
            fields = dict(segmentation=segmentation, bbox=get_bounds(mask), area=int(mask.sum()))
            ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=label + 1)
            annotations.append(ids | fields | dict(iscrowd=0))
        save_image(directory / f"{image_id}.png", image)
        images.append(dict(id=image_id, file_name=f"{image_id}.png", height=height, width=width))
    categories = [dict(id=i, name=name) for i, name in enumerate(("triangle", "ring", "pair"), 1)]
    file = directory / "labels.json"
    file.write_text(json.dumps(dict(images=images, annotations=annotations, categories=categories)))
    return file
