"""Edge-case datasets and the output of real labelling tools, from the test assets."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets.annotations import AnnotationTableBuilder
from mmdet_yolov10.datasets.formats.coco import parse_coco
from mmdet_yolov10.datasets.formats.text import read_lines
from mmdet_yolov10.datasets.formats.yolo import add_rows
from mmdet_yolov10.datasets.formats.yolo_layout import _parse_class_names, read_yaml
from tests.support.common import compute_perfect_ap, list_boxes
from yolov10_runtime.errors import DataError
from yolov10_runtime.media.images import read_image

CASES = sorted(Path(os.environ.get("YOLOV10_TEST_ASSETS", "none")).glob("data/cases/*"))
BRIGHT_CHANNELS = ([2], [1, 2], [0])  # red, yellow, blue


@pytest.mark.parametrize("case", CASES or [None], ids=lambda case: case and case.name)
def test_edge_case_loads_or_fails_as_expected(assets, case):
    expected = json.loads((case / "expected.json").read_bytes())
    if expected["outcome"] == "refuse":
        with pytest.raises(DataError) as error_info:
            for split in ("train", "val"):
                load_dataset(case / expected["data"], split)
        messages = str(error_info.value)
    else:
        train, val = (load_dataset(case / expected["data"], split) for split in ("train", "val"))
        assert (
            list(train.metainfo["classes"]) == list(val.metainfo["classes"]) == expected["classes"]
        )
        assert len(val) == expected["val_images"]
        actual_boxes, expected_boxes = list_boxes(val), sorted(expected["val_boxes"])
        assert [row[0] for row in actual_boxes] == [row[0] for row in expected_boxes]
        np.testing.assert_allclose(
            [r[1:] for r in actual_boxes], [r[1:] for r in expected_boxes], atol=0.01
        )
        assert compute_perfect_ap(val) == pytest.approx(1)
        messages = " ".join(text for _, text in val.labels.skipped_items)
        assert bool(messages) == (expected["outcome"] == "skip")
        for info in map(val.get_data_info, range(len(val))):
            image = read_image(info["img_path"])[0]
            for instance in info["instances"]:
                x, y = np.reshape(instance["bbox"], (2, 2)).mean(0).astype(int)
                is_grey = np.ptp(image, axis=2).max() == 0
                bright_channels = np.flatnonzero(image[y, x] > 140).tolist()
                assert is_grey or bright_channels == BRIGHT_CHANNELS[instance["bbox_label"]]
    assert all(name in messages for name in expected["must_name"])


@pytest.mark.parametrize(
    ("file", "image_count", "box_count", "class_count"),
    [
        ("cvat_coco/instances_default.json", 100, 273, 20),
        ("labelstudio_coco/result.json", 11, 11, 8),
        ("roboflow_coco_2021/_annotations.coco.json", 58, 386, 13),
    ],
)
def test_coco_files_of_labelling_tools_parse(assets, file, image_count, box_count, class_count):
    labels = parse_coco(assets / "data/wild" / file)
    assert (len(labels), len(labels.boxes), len(labels.classes)) == (
        image_count,
        box_count,
        class_count,
    )
    assert not labels.skipped_items


def test_yolo_files_of_labelling_tools_parse(assets):
    files = sorted(assets.glob("data/wild/*/data.yaml"))
    assert [_parse_class_names(read_yaml(file), file)[0] for file in files] == [
        "minor crack",
        "PEN",
    ]
    builder = AnnotationTableBuilder()
    for image, file in enumerate(sorted(assets.glob("data/wild/*/*/labels/*.txt"))):
        assert add_rows(builder, image, read_lines(file), str(file), range(3))
    labels = builder.build([], ["a", "b"], [0, 1], [(0, 0)] * 2)
    assert not labels.skipped_items
    assert labels.boxes[-1] == pytest.approx([0.00078125, 0.5241890625, 0.9984375, 0.63661875])


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_both_forms_of_bccd_give_the_same_boxes(assets, split):
    yolo, coco = (
        load_dataset(assets / "data/bccd" / path, split).labels
        for path in ("data.yaml", "annotations/train.json")
    )
    assert yolo.classes == coco.classes == ["RBC", "WBC", "Platelets"]
    assert yolo.paths.tolist() == coco.paths.tolist()
    assert yolo.labels.tolist() == coco.labels.tolist()
    np.testing.assert_allclose(yolo.boxes, coco.boxes, atol=0.01)
