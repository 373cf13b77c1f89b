"""Pascal VOC, CVAT and LabelMe, and the errors for unsupported formats."""

import base64
import shutil

import numpy as np
import pytest

from mmdet_yolov10 import load_dataset
from tests.datasets.test_reading import BOX, build_coco, write_files
from tests.support.common import build_scored_sample, compute_metrics, generate_boxes, list_boxes
from yolov10_runtime.errors import DataError

CORNERS = (10, 7.5, 30, 12.5)


def build_voc(*objects, name="a.jpg", extra=""):
    def build_object(label, box):
        sides = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box))
        return f"<object><name>{label}</name>{extra}<bndbox>{sides}</bndbox></object>"

    entries = "".join(build_object(*item) for item in objects or [("dog", CORNERS)])
    size = "<size><width>40</width><height>20</height></size>"
    return f"<annotation><filename>{name}</filename>{size}{entries}</annotation>"


def build_cvat_box(label="dog", box=CORNERS, extra=""):
    sides = " ".join(f'{k}="{v}"' for k, v in zip(("xtl", "ytl", "xbr", "ybr"), box))
    return f'<box label="{label}" {sides} {extra}/>'


def build_cvat(shapes=None, attributes='name="a.jpg"'):
    image = f'<image {attributes} width="40" height="20">{shapes or build_cvat_box()}</image>'
    return f"<annotations>{image}</annotations>"


def build_shape(points=(CORNERS[:2], CORNERS[2:]), kind="rectangle", **overrides):
    return dict(dict(label="dog", points=points, shape_type=kind), **overrides)


def build_labelme(*shapes, **overrides):
    return dict(
        dict(shapes=shapes or [build_shape()], imagePath="a.jpg", imageWidth=40), **overrides
    )


UNROTATED_CORNERS = (17.5, 0, 22.5, 20)  # which, rotated by 90 degrees, is CORNERS
PART = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
ROTATION_ATTRIBUTE = (
    "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
)
LAYOUTS = {
    "labelimg, side by side": {"a.xml": build_voc(), "a.jpg": None, "classes.txt": "dog"},
    "renamed image": {"ann/b.xml": build_voc(name="c.jpg"), "img/b.jpg": None, "img/c.jpg": None},
    "named by its content": {"xml/1.xml": build_voc(), "photos/a.jpg": None},
    "utf-16": {"a.xml": build_voc().encode("utf-16"), "a.jpg": None},
    "parts": {"a.xml": build_voc(extra=PART), "a.jpg": None},
    "voc from cvat, rotated": {
        "a.xml": build_voc(("dog", UNROTATED_CORNERS), extra=ROTATION_ATTRIBUTE),
        "a.jpg": None,
    },
    "masks of one name": {
        "Annotations/a.xml": build_voc(),
        "JPEGImages/a.jpg": None,
        "SegmentationClass/a.png": None,
    },
    "cvat": {
        "annotations.xml": build_cvat('<tag label="day"/>' + build_cvat_box()),
        "images/a.jpg": None,
    },
    "cvat, rotated": {
        "a.xml": build_cvat(build_cvat_box(box=UNROTATED_CORNERS, extra='rotation="90"')),
        "a.jpg": None,
    },
    "cvat polygon": {
        "a.xml": build_cvat('<polygon label="dog" points="10,7.5;30,9;20,12.5"/>'),
        "a.jpg": None,
    },
    "cvat ellipse": {
        "a.xml": build_cvat(
            '<ellipse label="dog" cx="20" cy="10" rx="2.5" ry="10" rotation="90"/>'
        ),
        "a.jpg": None,
    },
    "cvat video": {
        "annotations.xml": '<annotations><track label="dog">'
        + build_cvat_box(extra='frame="3" outside="0"')
        + build_cvat_box(extra='frame="4" outside="1"')
        + "</track></annotations>",
        "images/frame_000003.PNG": None,
    },
    "labelme, reversed corners": {
        "a.json": build_labelme(build_shape([[30, 7.5], [10, 12.5]]), imagePath="..\\old\\a.jpg"),
        "a.jpg": None,
    },
    "labelme, grouped polygons": {
        "labels/a.json": build_labelme(
            build_shape([[10, 7.5], [14, 8], [12, 11]], "polygon", group_id=1),
            build_shape([[30, 12.5], [24, 8], [22, 11]], "polygon", group_id=1),
        ),
        "images/a.jpg": None,
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_discovered(name, tmp_path):
    dataset = load_dataset(write_files(tmp_path, LAYOUTS[name]), "all")
    assert (list_boxes(dataset), dataset.labels.skipped_items) == ([BOX], [])


SPLITS = {
    "devkit": {
        "VOC2007/Annotations/a.xml": build_voc(("cat", CORNERS)),
        "VOC2007/Annotations/b.xml": build_voc(),
        "VOC2007/JPEGImages/a.jpg": None,
        "VOC2007/JPEGImages/b.jpg": None,
        "VOC2007/ImageSets/Main/trainval.txt": "a\nb\n",
        "VOC2007/ImageSets/Main/val.txt": "\ufeffb\r\n",
        "VOC2007/ImageSets/Main/dog_val.txt": "a -1\nb 1\n",
    },
    "directories": {
        "annotations/train/a.xml": build_voc(("cat", CORNERS)),
        "annotations/valid/a.xml": build_voc(),
        "images/train/a.jpg": None,
        "images/val/a.jpg": None,
    },
    "cvat subsets": {
        "annotations.xml": build_cvat(build_cvat_box("cat"), 'name="a.jpg" subset="Train"')[:-14]
        + build_cvat(None, 'name="a.jpg" subset="Validation"')[13:],
        "images/Train/a.jpg": None,
        "images/Validation/a.jpg": None,
    },
}


@pytest.mark.parametrize("name", SPLITS)
def test_splits_are_discovered(name, tmp_path):
    train, val = (
        load_dataset(write_files(tmp_path, SPLITS[name]), split) for split in ("train", "val")
    )
    assert (list_boxes(train), list_boxes(val)) == ([["cat", *CORNERS]], [BOX])
    assert train.metainfo["classes"] == val.metainfo["classes"] == ("cat", "dog")
    assert train.labels.get_path(0) != val.labels.get_path(0)


@pytest.mark.parametrize("seed", range(5))
def test_random_labels_round_trip(seed, tmp_path):
    boxes = generate_boxes(np.random.default_rng(seed), 6, 40, 20).round(2).tolist()
    objects = list(zip(["dog", "café", "007"] * 2, boxes))
    for name, content in {
        "voc/a.xml": build_voc(*objects),
        "cvat/a.xml": build_cvat("".join(build_cvat_box(*item) for item in objects)),
        "labelme/a.json": build_labelme(
            *(build_shape([b[:2], b[2:]], label=n) for n, b in objects)
        ),
    }.items():
        root = write_files(tmp_path, {name: content, f"{name.split('/')[0]}/a.jpg": None})
        actual = list_boxes(load_dataset(root / name.split("/")[0], "all"))
        assert actual == sorted([label, *box] for label, box in objects)


def test_four_formats_give_the_same_boxes(assets, tmp_path):
    boxes_by_format = {}
    for label_format in ("voc", "cvat", "labelme", "coco"):
        for part in ("images", label_format):
            shutil.copytree(assets / "data/formats" / part, tmp_path / label_format / part)
        labels = load_dataset(tmp_path / label_format, "all").labels
        rows = zip(labels.image_indices, labels.labels, labels.boxes.tolist())
        boxes_by_format[label_format] = sorted(
            (labels.get_path(i)[-15:], labels.classes[n], b) for i, n, b in rows
        )
        assert (len(labels), labels.is_crowd.sum()) == (100, 38 * (label_format == "voc"))
    assert len(boxes_by_format["voc"]) == 273 and all(
        rows == boxes_by_format["voc"] for rows in boxes_by_format.values()
    )


def test_raccoon_dataset_keeps_its_published_split(assets):
    train, val = (load_dataset(assets / "data/raccoon", split).labels for split in ("train", "val"))
    assert (len(train), len(val), len(train.boxes) + len(val.boxes)) == (160, 40, 217)


def test_a_difficult_object_is_ignored_but_does_not_act_as_a_crowd(tmp_path):
    difficult_object = build_voc(("dog", (0, 0, 40, 20)), extra="<difficult>1</difficult>")
    text = difficult_object.replace("</annotation>", build_voc()[build_voc().index("<object>") :])
    dataset = load_dataset(write_files(tmp_path, {"a.xml": text, "a.jpg": None}), "all")
    ground_truth = dataset.get_data_info(0)["instances"]
    for boxes, expected in (([], 1), ([[0, 0, 40, 20]], 1), ([[0, 0, 5, 5]], 0.5)):
        sample = build_scored_sample(
            [*boxes, CORNERS], [0.9] * len(boxes) + [0.8], [0] * (len(boxes) + 1), ground_truth
        )
        metrics = compute_metrics([sample], ["dog"])
        assert metrics["coco/bbox_mAP"] == pytest.approx(expected)
        assert (metrics["coco/best_f1"] == 1) == (expected == 1)


def test_invalid_items_are_skipped_and_reported(tmp_path):
    files = {
        f"{n}.{kind}": build_voc() if kind == "xml" else None
        for n in "abcdefgh"
        for kind in ("xml", "jpg")
    }
    files |= {
        "b.xml": build_voc()[:-9],
        "c.xml": build_voc(("dog", CORNERS), ("dog", (1, "x", 3, 4))),
    }
    files["gone.xml"] = build_voc(name="gone.jpg")
    labels = load_dataset(write_files(tmp_path, files), "all").labels
    messages = [text for _, text in labels.skipped_items]
    assert len(labels.boxes) == 7 and len(messages) == 3
    assert all(
        file_name in message and cause in message
        for message, (file_name, cause) in zip(
            messages, [("b.xml", "line 1"), ("c.xml", "object 2"), ("gone.xml", "no such image")]
        )
    )


def test_embedded_labelme_image_is_used(tmp_path):
    data = base64.b64encode(
        (write_files(tmp_path, {"a.jpg": None}) / "a.jpg").read_bytes()
    ).decode()
    write_files(tmp_path, {"set/labels/a.json": build_labelme(imageData=data)})
    assert list_boxes(load_dataset(tmp_path / "set", "all")) == [BOX]


ENTITY = '<!DOCTYPE a [<!ENTITY x "dog">]>'
INVALID_DATASETS = {
    "voc entities": ({"a.xml": ENTITY + build_voc(("&x;", CORNERS))}, "entities"),
    "cvat entities": ({"a.xml": ENTITY + build_cvat()}, "entities"),
    "truncated cvat": ({"a.xml": build_cvat()[:-9]}, "not valid XML"),
    "null": ({"c.json": build_coco(categories=[dict(id=5, name=None)])}, "id 5 has no name"),
    "no names": ({"a.txt": "0 0.5 0.5 0.2 0.2"}, "class names are missing"),
    "lists": ({"obj.names": "dog", "train2.txt": "a.jpg", "train3.txt": "a.jpg"}, "Several"),
    "csv": ({"l.csv": "filename,class,xmin,ymin,xmax,ymax\n"}, "CSV"),
    "tfrecord": ({"train.tfrecord": "x"}, "TFRecord"),
    "kitti": ({"a.txt": "Car" + " 0.0" * 14}, "KITTI"),
    "label studio": ({"p.json": '[{"annotations": [{"rectanglelabels": []}]}]'}, "Label Studio"),
    "createml": (
        {"_annotations.json": '[{"annotations": [{"coordinates": {"x": 1}}]}]'},
        "CreateML",
    ),
}


@pytest.mark.parametrize("name", INVALID_DATASETS)
def test_invalid_dataset_error_names_the_cause(name, tmp_path):
    files, cause = INVALID_DATASETS[name]
    with pytest.raises(DataError, match=cause):
        load_dataset(write_files(tmp_path, {**files, "a.jpg": None}), "all")


@pytest.mark.parametrize(
    ("name", "split", "images"),
    [
        ("cvat_rotated_box", "all", ["0.jpg", "1.jpg"]),
        ("label_studio_local_files", "all", ["0.jpg", "1.jpg"]),
        ("several_split_lists", "all", ["a.jpg", "b.jpg", "c.jpg"]),
        ("validate_folder", "val", ["validate0.jpg", "validate1.jpg"]),
    ],
)
def test_user_reported_layout_loads(name, split, images, assets):
    labels = load_dataset(assets / "data/reported" / name, split).labels
    assert [labels.get_path(index).rpartition("/")[2] for index in range(len(labels))] == images
    assert labels.boxes.tolist() == [[12, 8, 36, 40]] * len(images)
