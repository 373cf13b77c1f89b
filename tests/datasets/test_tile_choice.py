"""Tiles and the whole-image pass are decided for each class."""

import numpy as np
import pytest

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets.annotations import AnnotationTableBuilder
from mmdet_yolov10.datasets.tile_planning import choose_tile, count_samples, find_large_classes


def build_labels(groups, shape=(1500, 2000), image_count=20):
    """Build a table from (label, side, box count) groups of squares, spread over the images."""
    builder = AnnotationTableBuilder()
    for label, side, box_count in groups:
        for index in range(box_count):
            builder.add_box(index % image_count, label, (0, 0, side, side), 0)
    paths = [str(index) for index in range(image_count)]
    return builder.build(["a", "b"], paths, range(image_count), [shape] * image_count)


@pytest.mark.parametrize(
    ("groups", "expected_tile", "expected_large_classes"),
    [
        pytest.param([(0, 20, 1200)], 320, [], id="only small"),
        pytest.param([(0, 200, 100), (1, 900, 20)], None, [], id="only large"),
        pytest.param([(0, 20, 1200), (1, 1200, 20)], 320, ["b"], id="parts and trays"),
        pytest.param([(0, 20, 1200), (1, 1200, 1)], 320, ["b"], id="rare large class"),
        pytest.param([(0, 400, 1200), (1, 20, 20)], 320, ["a"], id="rare small class"),
        pytest.param([(0, 400, 1200), (1, 3, 2)], None, [], id="two annotation errors"),
        pytest.param([(0, 20, 100), (0, 600, 200)], 320, ["a"], id="both sizes in one class"),
        pytest.param([(0, 20, 1200), (1, 320, 40)], 320, ["b"], id="as large as a tile"),
        pytest.param([(0, 20, 1200), (1, 200, 40)], 320, [], id="fits a tile"),
        pytest.param([(0, 40, 1200), (1, 30, 40)], 480, [], id="the smallest class sets the scale"),
    ],
)
def test_tile_and_large_classes_follow_the_box_sizes(groups, expected_tile, expected_large_classes):
    labels = build_labels(groups)
    tile, reason = choose_tile(labels, 640, 320)
    assert tile == expected_tile and len(reason) <= 100  # leaves 20 columns for a class name
    assert (find_large_classes(labels, tile) if tile else []) == expected_large_classes


def test_objects_too_small_for_the_whole_image_fit_a_tile():
    labels = build_labels([(0, 20, 1200), (1, 480, 40)], shape=(10_000, 12_000))
    assert choose_tile(labels, 640, 320).tile == 640
    assert find_large_classes(labels, 640) == []


def test_images_with_large_objects_get_more_whole_samples():
    labels = build_labels([(0, 20, 120), (1, 1200, 1)], image_count=2)
    arguments = (labels.shapes, labels.boxes, labels.image_indices, 320)
    assert np.array(count_samples(*arguments, True)).tolist() == [[19, 19], [5, 1]]
    assert np.array(count_samples(*arguments, False)).tolist() == [[19, 19], [0, 0]]


@pytest.mark.parametrize(
    ("name", "expected_tile"),
    [("aerial", 384), ("bccd", None), ("coco", None), ("pockets", None), ("raccoon", None)],
)
def test_public_datasets_get_the_expected_tile(name, expected_tile, assets):
    labels = load_dataset(assets / "data" / name).labels
    assert choose_tile(labels, 640, 320).tile == expected_tile
    assert expected_tile or choose_tile(labels, 320, 320).tile is None
    assert not expected_tile or find_large_classes(labels, expected_tile) == []
