"""Conventions of labelling tools that change what a label file means."""

import json
from pathlib import Path

import numpy as np
import pytest

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets.audit.findings import (
    collect_findings,
    describe_source_files,
    format_finding,
)
from tests.datasets.test_formats import (
    CORNERS,
    UNROTATED_CORNERS,
    build_cvat,
    build_cvat_box,
    build_labelme,
    build_shape,
    build_voc,
)
from tests.datasets.test_reading import BOX, NAMES, ROW, build_coco, build_yolo, write_files
from tests.datasets.test_splits import generate_image, write_yolo_dataset
from yolov10_runtime.errors import DataError
from yolov10_runtime.media.drawing import save_image

MASK = dict(segmentation=dict(counts=[800], size=[20, 40]), iscrowd=1)
SECOND_BOX = ["dog", 1, 1, 6, 6]


def get_targets(root, split="all"):
    labels = load_dataset(root, split).labels
    rows = zip(labels.labels[~labels.is_crowd], labels.boxes[~labels.is_crowd].round(2).tolist())
    return sorted([labels.classes[label], *box] for label, box in rows)


def get_paths(root, *splits):
    tables = [load_dataset(root, split).labels for split in splits]
    return sorted(
        Path(table.get_path(i)).relative_to(root).as_posix()
        for table in tables
        for i in range(len(table))
    )


def get_findings(root, *splits):
    findings = collect_findings({split: load_dataset(root, split).labels for split in splits})
    return "\n".join(map(format_finding, findings))


def build_two_box_files(first, second):
    content = build_coco(boxes=[[10, 7.5, 20, 5], [1, 1, 5, 5]])
    content["annotations"][0].update(first)
    content["annotations"][1].update(second)
    return {"a.json": content}


def build_polygon(points, group, label="dog"):
    return f'<polygon label="{label}" points="{points}" group_id="{group}"/>'


LEFT, RIGHT = "10,7.5;14,8;12,11", "30,12.5;24,8;22,11"
DIFFICULT = (
    build_cvat_box(box=SECOND_BOX[1:])[:-2] + '><attribute name="difficult">true</attribute></box>'
)
TARGETS = {
    "cvat mask": (build_two_box_files({}, dict(MASK, attributes={})), [SECOND_BOX, BOX]),
    "only masks": (build_two_box_files(MASK, MASK), [SECOND_BOX, BOX]),
    "coco crowd": (build_two_box_files({}, MASK), [BOX]),
    "cvat crowd": (build_two_box_files({}, dict(MASK, attributes=dict(is_crowd=True))), [BOX]),
    "coco ignore": (build_two_box_files(dict(ignore=0), dict(ignore=True)), [BOX]),
    "cvat difficult": ({"a.xml": build_cvat(build_cvat_box() + DIFFICULT)}, [BOX]),
    "cvat group": ({"a.xml": build_cvat(build_polygon(LEFT, 2) + build_polygon(RIGHT, 2))}, [BOX]),
    "cvat box with its polygon": (
        {"a.xml": build_cvat(build_cvat_box(extra='group_id="1"') + build_polygon(LEFT, 1))},
        [BOX],
    ),
    "cvat group 0": (
        {
            "a.xml": build_cvat(
                build_cvat_box(extra='group_id="0"') + build_polygon("1,1;6,1;6,6", 0)
            )
        },
        [SECOND_BOX, BOX],
    ),
    "cvat group of two classes": (
        {
            "a.xml": build_cvat(
                build_cvat_box(extra='group_id="1"') + build_polygon("1,1;6,1;6,6", 1, "cat")
            )
        },
        [["cat", 1, 1, 6, 6], BOX],
    ),
    "labelme reserved names": (
        {
            "a.json": build_labelme(
                *(build_shape(label=n) for n in ("__ignore__", "dog", "_background_"))
            )
        },
        [BOX],
    ),
    "labelme flag": (
        {
            "a.json": build_labelme(
                build_shape(), build_shape([[1, 1], [6, 6]], flags=dict(ignore=True))
            )
        },
        [BOX],
    ),
    "labelme sorted keys": (
        {"a.json": json.dumps(build_labelme(imageData="A" * 50_000), sort_keys=True)},
        [BOX],
    ),
    "voc after a long comment": ({"a.xml": f"<!--{'x' * 9000}-->{build_voc()}"}, [BOX]),
}


@pytest.mark.parametrize("name", TARGETS)
def test_tool_convention_gives_the_expected_targets(name, tmp_path):
    files, expected = TARGETS[name]
    assert get_targets(write_files(tmp_path, {**files, "a.jpg": None})) == expected


def build_yolo_directory(directory, names, row):
    files = {f"images/{directory}/a.jpg": None, f"labels/{directory}/a.txt": row}
    return files | ({f"labels/{directory}/classes.txt": names} if names else {})


@pytest.mark.parametrize("directories", [("train", "val"), ("train/a", "train/b"), ("a", "b")])
@pytest.mark.parametrize("names", ["dog\ncat", "dog", "dog\nowl"])
def test_each_directory_has_its_own_class_order(directories, names, tmp_path):
    files = build_yolo_directory(directories[0], "cat\ndog", ROW)
    files |= build_yolo_directory(directories[1], names, "0" + ROW[1:])
    assert get_targets(write_files(tmp_path, files)) == [BOX, BOX]
    write_files(tmp_path, {f"labels/{directories[0]}/classes.txt": "dog\ncat"})  # despite the cache
    assert get_targets(tmp_path) == [["cat", *CORNERS], BOX]


def test_a_class_list_may_be_named_in_capitals(tmp_path):
    files = build_yolo_directory("a", None, ROW) | build_yolo_directory("b", None, "0" + ROW[1:])
    files |= {"labels/a/classes.TXT": "cat\ndog", "labels/b/Classes.txt": "dog"}
    assert get_targets(write_files(tmp_path, files)) == [BOX, BOX]


def test_class_names_match_in_any_unicode_form(tmp_path):
    names = dict(train="caf\u00e9 cup", val="cafe\u0301\u00a0cup")
    files = {
        f"{split}.json": build_coco(categories=[dict(id=5, name=names[split])]) for split in names
    }
    assert get_targets(write_files(tmp_path, files | {"a.jpg": None}), "val") == [
        [names["train"], *CORNERS]
    ]


def test_ambiguous_class_order_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"classes\.txt gives 'dog' the index 0, but .*data\.yaml"):
        get_targets(
            write_files(tmp_path / "a", {**build_yolo(), "labels/val/classes.txt": "dog\ncat"})
        )
    assert get_targets(
        write_files(tmp_path / "b", {**build_yolo(), "labels/val/classes.txt": "0\n1"})
    ) == [BOX]
    files = build_yolo_directory("train", "cat\ndog", ROW) | build_yolo_directory("test", None, ROW)
    with pytest.raises(DataError, match=r"val/classes\.txt gives 'dog' the index 0"):
        get_targets(
            write_files(tmp_path / "c", files | build_yolo_directory("val", "dog\ncat", ROW))
        )


@pytest.mark.parametrize("label_format", ["voc", "yolo"])
@pytest.mark.parametrize("names", [("bus", "train"), ("beaker", "test_tube"), ("a", "b", "train")])
def test_class_directories_are_not_splits(label_format, names, tmp_path):
    files = {"classes.txt": "\n".join(names)} if label_format == "yolo" else {}
    for label, name in enumerate(names):
        for index in range(3):
            save_image(
                tmp_path / f"{name}/{index}.png", generate_image(10 * label + index)[:20, :40]
            )
            text = f"{label}{ROW[1:]}" if label_format == "yolo" else build_voc((name, CORNERS))
            files[f"{name}/{index}.{'txt' if label_format == 'yolo' else 'xml'}"] = text
    assert len(get_paths(write_files(tmp_path, files), "train", "val")) == 3 * len(names)


def test_a_split_may_have_the_name_of_a_class(tmp_path):
    files = {f"{name}/a.xml": build_voc(("train", CORNERS)) for name in ("train", "val", "spare")}
    write_files(tmp_path, files | {name.replace("xml", "jpg"): None for name in files})
    assert get_paths(tmp_path, "train") == ["train/a.jpg"]
    assert "spare/a.jpg" in format_finding(describe_source_files(str(tmp_path))[1][0])


SUBSETS = ("Train", "Validation", "default")
DEFAULT_SUBSETS = {
    "xml": {
        "annotations.xml": "<annotations>"
        + "".join(build_cvat(None, f'name="a.jpg" subset="{name}"')[13:-14] for name in SUBSETS)
        + "</annotations>"
    },
    "coco": {f"annotations/instances_{name}.json": build_coco() for name in SUBSETS},
    "yolo": {"obj.names": "cat\ndog"} | {f"labels/{name}/a.txt": ROW for name in SUBSETS},
    "yaml": {"data.yaml": NAMES + "".join(f"{name}: images/{name}\n" for name in SUBSETS)}
    | {f"labels/{name}/a.txt": ROW for name in SUBSETS},
}


@pytest.mark.parametrize("label_format", DEFAULT_SUBSETS)
def test_the_default_subset_is_trained_on(label_format, tmp_path):
    write_files(
        tmp_path, DEFAULT_SUBSETS[label_format] | {f"images/{name}/a.jpg": None for name in SUBSETS}
    )
    assert get_paths(tmp_path, "train") == ["images/Train/a.jpg", "images/default/a.jpg"]
    assert describe_source_files(str(tmp_path))[1] == []


def test_video_project_keeps_both_resolutions_and_empty_frames(tmp_path):
    tasks, tracks = "", ""
    # Frames 0, 1 and 2; then, with a step of 2, frames 3, 5 and 7.
    for task, (width, step, frames) in enumerate([(40, 1, (0, 1, 2)), (80, 2, (3, 5, 7))]):
        tasks += (
            f"<task><id>{task}</id><size>3</size><subset>default</subset><start_frame>0"
            f"</start_frame><frame_filter>step={step}</frame_filter><original_size><width>{width}"
            "</width><height>20</height></original_size></task>"
        )
        box = build_cvat_box(extra=f'frame="{frames[1]}" outside="0"')
        tracks += f'<track label="dog" task_id="{task}" subset="default">{box}</track>'
        for frame in frames:
            path = tmp_path / f"images/default/frame_{frame:06}.PNG"
            save_image(path, np.zeros((20, width, 3), np.uint8))
    (tmp_path / "images/default/frame_000002.PNG").unlink()  # an empty frame may be missing
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    write_files(tmp_path, {"annotations.xml": f"<annotations>{meta}{tracks}</annotations>"})
    labels = load_dataset(tmp_path, "all").labels
    assert (labels.shapes[:, 1].tolist(), labels.skipped_items) == ([40, 40, 80, 80, 80], [])
    assert labels.image_indices.tolist() == [1, 3]


ROTATIONS = {
    "corners": (build_yolo("1 .5 .1 .9 .5 .5 .9 .1 .5"), True),
    "upright corners": (build_yolo("1 .1 .1 .9 .1 .9 .9 .1 .9"), False),
    "polygons": (build_yolo("1 .5 .1 .9 .5 .5 .9 .1 .5\n0 .1 .1 .9 .1 .5 .9"), False),
    "radians": (build_yolo(f"{ROW} -0.7"), True),
    "degrees": (build_yolo(f"{ROW} 30"), True),
    "cvat": (
        {
            "val.xml": build_cvat(build_cvat_box(box=UNROTATED_CORNERS, extra='rotation="80"')),
            "a.jpg": None,
        },
        True,
    ),
    "coco": (
        {
            "val.json": build_two_box_files(dict(attributes=dict(rotation=9)), {})["a.json"],
            "a.jpg": None,
        },
        True,
    ),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotated_boxes_are_reported(name, tmp_path):
    files, expected = ROTATIONS[name]
    write_files(tmp_path, files)
    for _ in ("parsed", "cached"):
        assert ("rotated boxes" in get_findings(tmp_path, "val")) == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("image_count", [12, 120])
def test_numbered_stills_are_not_frames_but_a_video_is(seed, image_count, tmp_path):
    layout, panorama = generate_image(seed), generate_image(seed, 96 + 2 * image_count)
    for kind, expected in (("stills", False), ("video", True)):
        images = {
            f"{'train' if n % 3 else 'val'}/{n}.png": panorama[:, 2 * n : 2 * n + 96]
            if kind == "video"
            else (0.75 * layout + 0.25 * generate_image(1000 * seed + n + 9)).astype(np.uint8)
            for n in range(image_count)
        }
        findings = get_findings(write_yolo_dataset(tmp_path / kind, images), "train", "val")
        assert ("video frame" in findings) == expected


def test_images_beside_a_coco_file_precede_those_of_a_neighbouring_dataset(tmp_path):
    write_files(
        tmp_path, {"own/val.json": build_coco(), "own/a.jpg": None, "val_other/a.jpg": None}
    )
    assert get_paths(tmp_path / "own", "val") == ["a.jpg"]


def test_videos_with_the_same_frame_names_are_not_adjacent(tmp_path):
    splits = dict(train=0, val=10)
    images = {f"{s}/frame_{n}.png": generate_image(splits[s] + n) for s in splits for n in range(3)}
    assert get_findings(write_yolo_dataset(tmp_path, images), *splits) == ""


LEAF_BOXES = [["leaf", 12, 8, 36, 40], ["leaf", 56, 20, 84, 56]]
COLOR_BOXES = [["blue", 56, 20, 84, 56], ["red", 12, 8, 36, 40]]


@pytest.mark.parametrize(
    ("name", "image_count", "expected"),
    [
        ("cvat_masks_as_crowd", 2, LEAF_BOXES * 2),
        ("per_directory_class_order", 4, COLOR_BOXES * 4),
        ("cvat_grouped_shapes", 2, [["pipe", 12, 8, 80, 40]] * 2),
        ("coco_ignore_flag", 4, [["person", 12, 8, 36, 40]] * 4),
        ("labelme_ignore_label", 2, [["bolt", 12, 8, 36, 40]] * 2),
        ("cvat_default_subset", 6, [["crate", 12, 8, 36, 40]] * 6),
        ("cvat_video_empty_frames", 6, [["cart", 12, 8, 36, 40]] * 3),
        (
            "class_directory_named_train",
            6,
            [[n, 12, 8, 36, 40] for n in ("bus", "car", "train")] * 2,
        ),
    ],
)
def test_user_reported_convention_gives_the_expected_targets(name, image_count, expected, assets):
    root = assets / "data/reported" / name
    assert get_targets(root) == sorted(expected)
    assert len(get_paths(root, "train", "val")) == image_count
    assert set(load_dataset(root, "all").labels.classes) == {row[0] for row in expected}


def test_user_reported_stills_are_not_video_frames(assets):
    root = assets / "data/reported/numbered_stills_as_video"
    assert "video frame" not in get_findings(root, "train", "val")
