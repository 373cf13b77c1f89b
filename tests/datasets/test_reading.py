"""Layouts, spellings, limits and the cache, on generated files."""

import json
import os
import struct
import zlib

import numpy as np
import pytest

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets import YOLOv10Dataset
from tests.support.common import generate_boxes, list_boxes
from yolov10_runtime.errors import DataError
from yolov10_runtime.media.drawing import save_image

ROW, BOX = "1 0.5 0.5 0.5 0.25", ["dog", 10, 7.5, 30, 12.5]
NAMES = "names: [cat, dog]\n"


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            save_image(path, np.zeros((20, 40, 3), np.uint8))
        else:
            text = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def build_coco(name="a.jpg", boxes=([10, 7.5, 20, 5],), **changes):
    annotations = [dict(id=1, image_id=1, category_id=5, bbox=list(box)) for box in boxes]
    return {
        "images": [dict(id=1, file_name=name, width=40, height=20)],
        "annotations": annotations,
        "categories": [dict(id=5, name="dog"), dict(id=2, name="cat")],
        **changes,
    }


def build_yolo(rows=ROW, yaml=NAMES):
    return {
        "data.yaml": f"val: images/val\n{yaml}",
        "images/val/a.jpg": None,
        "labels/val/a.txt": rows,
    }


LAYOUTS = {
    "coco": {
        "annotations/instances_val2017.json": build_coco(),
        "val2017/a.jpg": None,
        "annotations/captions_val2017.json": "{}",
    },
    "coco under images": {"annotations/val.json": build_coco(), "images/val/a.jpg": None},
    "coco beside images": {"valid.json": build_coco(), "images/a.jpg": None},
    "cvat coco": {
        "annotations/instances_Validation.json": build_coco(),
        "images/Validation/a.jpg": None,
    },
    "label studio coco": {
        "val/result.json": build_coco("C:\\media\\upload\\1\\a%20b.jpg"),
        "val/images/a b.jpg": None,
    },
    "nested directory": {
        "export/valid/_annotations.coco.json": build_coco(),
        "export/valid/a.jpg": None,
        "__MACOSX/x": "",
    },
    "coco with a class list": {
        "classes.txt": "cat\ndog",
        "val/x.json": build_coco(),
        "val/a.jpg": None,
    },
    "utf-16 json": {"val.json": json.dumps(build_coco()).encode("utf-16"), "a.jpg": None},
    "utf-16 yolo": {
        "classes.txt": "cat\ndog".encode("utf-16"),
        "val/a.jpg": None,
        "val/a.txt": ROW.encode("utf-16"),
    },
    "polygon only": {
        "val.json": build_coco(
            annotations=[
                dict(image_id="1", category_id="5", segmentation=[[10, 7.5, 30, 7.5, 20, 12.5]])
            ]
        ),
        "a.jpg": None,
    },
    "cvat yolo 1.1": {
        "obj.names": "cat\ndog\n",
        "obj_Validation_data/a.jpg": None,
        "obj_Validation_data/a.txt": ROW,
    },
    "cvat ultralytics": {
        **build_yolo(),
        "data.yaml": f"path: .\nValidation: Validation.txt\n{NAMES}",
        "Validation.txt": "data/images/val/a.jpg\n",
    },
    "no yaml": {
        "classes.txt": "cat\r\ndog",
        "val/images/a.png": None,
        "val/labels/a.TXT": ROW,
        "val/images/._a.png": "",
    },
    "foreign absolute paths": {
        **build_yolo(),
        "data.yaml": f"val: /content/drive/set/images/val\n{NAMES}",
    },
    "windows paths": {
        **build_yolo(),
        "data.yaml": f"val: [images\\val]\ndownload: rm -rf /\n{NAMES}",
    },
    "class as a float, track id": build_yolo("1.0 5e-1 .5 0.5 0.25 17 # checked"),
    "keypoints": build_yolo(f"{ROW} 0.1 0.1 0.9 0.9", f"{NAMES}kpt_shape: [2, 2]"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_discovered_without_writing_files(layout, tmp_path):
    paths_before = sorted(write_files(tmp_path, LAYOUTS[layout]).rglob("*"))
    dataset = load_dataset(tmp_path, "val")
    assert (dataset.metainfo["classes"], list_boxes(dataset)) == (("cat", "dog"), [BOX])
    assert not dataset.labels.skipped_items
    assert sorted(tmp_path.rglob("*")) == paths_before


def test_class_names_stay_text(tmp_path):
    write_files(tmp_path, build_yolo(yaml="names: {1: no, 0: 007, 2: 1.10, 3: null}"))
    assert load_dataset(tmp_path, "val").metainfo["classes"] == ("007", "no", "1.10", "null")


def build_huge_png():
    def build_chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = build_chunk(b"IHDR", struct.pack(">IIBBBBB", 13000, 13000, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + build_chunk(b"IDAT", b"") + build_chunk(b"IEND", b"")


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))
INVALID_DATASETS = {
    "limit of 20 levels": build_yolo(yaml=f"{NAMES}x: {'[' * 5000}"),
    "20 aliases": build_yolo(yaml=NAMES + ALIASES),
    "limit for one image is 20,000": build_yolo(f"{ROW}\n" * 20001),
    "limit of 150,000,000 pixels": {**build_yolo(), "images/val/a.jpg": build_huge_png()},
    r"line 3: not valid YAML \(the key 0 is given twice": build_yolo(yaml="names: {0: a,\n 0: b}"),
    "`nc` is 3, but there are 2": build_yolo(yaml=f"{NAMES}nc: 3"),
    "must count from 0": build_yolo(yaml="names: {1: cat, 2: dog}"),
    r"a\.txt, line 1.*not numbers": build_yolo("1,0.5,0.5,0.5,0.25"),
    r"a\.txt, line 2: class -1": build_yolo(f"{ROW}\n-1 .5 .5 .1 .1"),
    r"a\.txt is not UTF-8": build_yolo(f"{ROW} # café".encode("latin-1")),
    r"val\.json is not UTF-8": {"val.json": '{"images": "é"}'.encode("latin-1")},
    r"data\.yaml is not UTF-8": {"data.yaml": "names: [café]".encode("latin-1")},
    "character 9: not valid YAML": {"data.yaml": "names: [a\0]"},
    "`val: images/gone` does not exist": {
        **build_yolo(),
        "data.yaml": f"val: images/gone\n{NAMES}",
    },
    "normalised": {"val.json": build_coco(boxes=[[0.1, 0.1, 0.5, 0.5]]), "a.jpg": None},
    "x1, y1, x2, y2": {
        "val.json": build_coco(boxes=[[20, 5, 38, 19], [25, 8, 39, 18]]),
        "a.jpg": None,
    },
    "category_id 5": {"val.json": build_coco(categories=[dict(id=1, name="cat")]), "a.jpg": None},
    "share the id 1": {"val.json": build_coco(images=build_coco()["images"] * 2), "a.jpg": None},
    "EXIF": {
        "val.json": build_coco(images=[dict(id=1, file_name="a.jpg", width=20, height=40)]),
        "a.jpg": None,
    },
    "a.jpg, which are in none of": {"val.json": build_coco()},
    "Several files": {
        "instances_val2014.json": build_coco(),
        "instances_val2017.json": build_coco(),
    },
    "no labels that can be found": {"a.jpg": None},
}


@pytest.mark.parametrize("message", INVALID_DATASETS)
def test_invalid_dataset_error_names_the_cause(message, tmp_path):
    with pytest.raises(DataError, match=message):
        load_dataset(write_files(tmp_path, INVALID_DATASETS[message]), "val")


@pytest.mark.parametrize("seed", range(6))
def test_random_labels_round_trip_in_yolo_and_coco(seed, tmp_path):
    generator = np.random.default_rng(seed)
    files, images, annotations, expected = {}, [], [], []
    for index in range(6):
        rows = []
        images.append(dict(id=100 - index, file_name=f"{index}.jpg"))
        for box in generate_boxes(generator, generator.integers(index == 0, 5), 40, 20).round(2):
            label, (x1, y1, x2, y2) = int(generator.integers(2)), box / [40, 20, 40, 20]
            values = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            values = values if generator.random() < 0.5 else [x1, y1, x2, y1, x2, y2]
            separator = generator.choice([" ", "\t", "  "])
            rows.append(
                separator.join(
                    [str(label), *(f"{v:.8{generator.choice(['f', 'e'])}}" for v in values)]
                )
            )
            bbox = [*box[:2], *(box[2:] - box[:2])]
            annotations.append(dict(image_id=100 - index, category_id=[2, 5][label], bbox=bbox))
            expected.append([["cat", "dog"][label], *box])
        ending = generator.choice(["\n", "\r\n", "\r", "\n\n"])
        files |= {f"images/val/{index}.jpg": None, f"labels/val/{index}.txt": ending.join(rows)}
    generator.shuffle(annotations)
    write_files(
        tmp_path,
        {
            **files,
            "data.yaml": build_yolo()["data.yaml"],
            "val.json": build_coco(images=images, annotations=annotations),
        },
    )
    for path in ("data.yaml", "val.json"):
        assert list_boxes(load_dataset(tmp_path / path, "val")) == sorted(expected)


@pytest.mark.parametrize("seed", range(4))
def test_corrupt_files_load_or_raise_data_error(seed, tmp_path):
    generator = np.random.default_rng(seed)
    invalid_values = [None, "", "x", -1, 1e400, [], {}, [[]], [None] * 4, True, 2**70, [["a"] * 6]]
    write_files(tmp_path, {"a.jpg": None})
    loaded_count = 0
    for _ in range(60):
        content = build_coco(boxes=[[1, 1, 5, 5], [2, 2, 9, 9], [3, 3, 7, 7]])
        entries = content[section := generator.choice(list(content))]
        value = invalid_values[generator.integers(len(invalid_values))]
        key = generator.choice(
            [*entries[0], "area", "segmentation", "iscrowd", "supercategory", ""]
        )
        entries[0] = {**entries[0], key: value} if key else value
        try:
            boxes = load_dataset(write_files(tmp_path, {"val.json": content}), "val").labels.boxes
        except DataError:
            # One invalid annotation of three is skipped, unless it names an unknown class.
            assert section != "annotations" or key == "category_id", (key, value)
            continue
        loaded_count += 1
        assert boxes[-2:].tolist() == [[2, 2, 11, 11], [3, 3, 10, 10]]
        assert (boxes[:, 2:] > boxes[:, :2]).all() and (boxes <= [40, 20, 40, 20]).all()
    assert 20 <= loaded_count < 60


def test_polygons_stay_with_their_images_when_one_is_skipped(tmp_path):
    files = {"data.yaml": f"train: images\nval: images\n{NAMES}"}
    for name, x in (("a", 0.5), ("b", 0.6), ("c", 0.75)):
        files |= {f"images/{name}.jpg": None, f"labels/{name}.txt": f"{ROW}\n0 0 0 {x} 0 {x} 1"}
    dataset = load_dataset(write_files(tmp_path, {**files, "images/b.jpg": b"broken"}), "train")
    polygons = [dataset.get_data_info(i)["instances"][1]["polygon"][2].tolist() for i in (0, 1)]
    assert polygons == [[20, 20], [30, 20]]


def test_validation_split_is_held_out_where_there_is_none(tmp_path):
    files = {"classes.txt": "cat\ndog", "notes.json": "{}"}
    for index in range(10):
        files |= {f"images/{index}.jpg": None, f"labels/{index}.txt": ROW}
    write_files(tmp_path, files)
    train, val, alias_val, all_paths = (
        set(load_dataset(tmp_path, split).labels.paths)
        for split in ("train", "val", "valid", "all")
    )
    assert (len(train), len(val), train | val, alias_val) == (8, 2, all_paths, val)


def test_cache_is_used_and_invalidated_by_changes(tmp_path, monkeypatch):
    load_dataset(write_files(tmp_path, build_yolo()), "val")
    with monkeypatch.context() as patch:
        for reader in ("formats.yolo.read_lines", "audit.image_metadata.read_image"):
            patch.setattr(f"mmdet_yolov10.datasets.{reader}", lambda path: pytest.fail(str(path)))
        assert list_boxes(load_dataset(tmp_path, "val")) == [BOX]
    label = tmp_path / "labels/val/a.txt"
    status = label.stat()
    label.write_text("0" + ROW[1:])
    os.utime(label, ns=(status.st_atime_ns, status.st_mtime_ns))
    save_image(tmp_path / "images/val/a.jpg", np.zeros((40, 80, 3), np.uint8))
    assert list_boxes(load_dataset(tmp_path, "val")) == [["cat", 20, 15, 60, 25]]


def test_builtin_dataset_arguments_have_their_usual_effect(tmp_path):
    content = build_coco()
    content["images"] += [dict(id=2, file_name="small.jpg"), dict(id=3, file_name="cat.jpg")]
    content["annotations"] += [
        dict(image_id=i, category_id=c, bbox=[1, 1, 5, 5]) for i, c in ((2, 5), (3, 2))
    ]
    write_files(
        tmp_path,
        {"x/any.json": content, "custom/images/a.jpg": None, "custom/images/cat.jpg": None},
    )
    save_image(tmp_path / "custom/images/small.jpg", np.zeros((10, 40, 3), np.uint8))

    def load_ids(**options):
        dataset = YOLOv10Dataset(
            tmp_path, ann_file="x/any.json", data_prefix=dict(img="custom/images"), **options
        )
        return dataset.cat_ids, [dataset.get_data_info(i)["img_id"] for i in range(len(dataset))]

    dog_metainfo = dict(classes=("dog",))
    assert load_ids() == ([2, 5], [1, 2, 3])
    assert load_ids(metainfo=dog_metainfo) == ([5], [1, 2, 3])
    assert load_ids(metainfo=dog_metainfo, filter_cfg=dict(filter_empty_gt=True)) == ([5], [1, 2])
    assert load_ids(filter_cfg=dict(min_size=20)) == ([2, 5], [1, 3])
    assert load_ids(filter_cfg=dict(min_size=20), test_mode=True) == ([2, 5], [1, 2, 3])
    assert load_ids(model_classes=("bird", "Dog")) == ([None, 5], [1, 2, 3])


def test_roboflow_dataset_without_valid_directory_holds_images_out(tmp_path):
    files = {"data.yaml": f"train: ../train/images\nval: ../valid/images\n{NAMES}"}
    for index in range(5):
        files |= {f"train/images/{index}.jpg": None, f"train/labels/{index}.txt": ROW}
    assert len(load_dataset(write_files(tmp_path, files), "val")) == 1


def test_an_image_that_is_listed_twice_is_merged(tmp_path):
    content = build_coco(images=[dict(id=image_id, file_name="a.jpg") for image_id in (1, 2)])
    content["annotations"].append(dict(image_id=2, category_id=2, bbox=[1, 1, 5, 5]))
    dataset = load_dataset(write_files(tmp_path, {"val.json": content, "a.jpg": None}), "val")
    assert (len(dataset), list_boxes(dataset)) == (1, [["cat", 1, 1, 6, 6], BOX])
