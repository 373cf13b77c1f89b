"""The automatic split, and the findings about predefined splits."""

import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from mmdet_yolov10 import evaluate, load_dataset, train
from mmdet_yolov10.datasets import YOLOv10Dataset
from mmdet_yolov10.utils.config_tree import parse_dumped_config
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import build_quick_flags, read_log, run_command
from yolov10_runtime.media.drawing import save_image

ROW = "0 0.5 0.5 0.4 0.4\n"


def generate_image(seed, width=96):
    blobs = np.random.default_rng(seed).integers(30, 220, (6, width // 12, 3), np.uint8)
    return cv2.resize(blobs, (width, 64), interpolation=cv2.INTER_CUBIC)


def write_yolo_dataset(root, images, classes="thing", rows=None):
    for name, image in images.items():
        save_image(root / "images" / name, image)
        label = (root / "labels" / name).with_suffix(".txt")
        label.parent.mkdir(parents=True, exist_ok=True)
        label.write_text((rows or {}).get(name, ROW))
    (root / "classes.txt").write_text(classes)
    return root


def get_val_names(root):
    labels = load_dataset(root, "val").labels
    return {Path(labels.get_path(index)).name for index in range(len(labels))}


@pytest.mark.parametrize("seed", range(4))
def test_copies_of_an_image_stay_in_one_split(seed, tmp_path):
    generator, images, source_indices = np.random.default_rng(seed), {}, {}
    for source_index in range(20):
        image = generate_image(100 * seed + source_index)
        smaller, brighter = cv2.resize(image, (72, 48)), cv2.add(image, (20, 20, 20, 0))
        for copy in (image, image, smaller, brighter):
            source_indices[name := f"{generator.bytes(6).hex()}.jpg"] = source_index
            images[name] = copy
    held_out = [
        source_indices[name] for name in get_val_names(write_yolo_dataset(tmp_path, images))
    ]
    assert sorted(np.unique(held_out, return_counts=True)[1]) == [4] * 4


def test_roboflow_copies_stay_in_one_split(tmp_path):
    images = {
        f"p{n}_jpg.rf.{k}a.jpg": generate_image(3 * n + k) for n in range(10) for k in range(3)
    }
    held_out = get_val_names(write_yolo_dataset(tmp_path, images))
    assert (len(held_out), len({name[:2] for name in held_out})) == (6, 2)


@pytest.mark.parametrize("name", ["frame_{}.jpg", "{:04}.jpg"])
def test_the_end_of_a_single_video_is_held_out(name, tmp_path):
    panorama = generate_image(0, 384)
    images = {name.format(n): panorama[:, 2 * n : 2 * n + 96] for n in range(60)}
    assert get_val_names(write_yolo_dataset(tmp_path, images)) == {
        name.format(n) for n in range(48, 60)
    }


def test_clips_are_not_divided(tmp_path):
    images = {
        f"clip{c}_{n}.jpg": generate_image(c, 192)[:, 2 * n : 2 * n + 96]
        for c in range(5)
        for n in range(9)
    }
    held_out = get_val_names(write_yolo_dataset(tmp_path, images))
    assert (len(held_out), len({name[:5] for name in held_out})) == (9, 1)


def test_numbered_stills_are_sampled_from_the_whole_range(tmp_path):
    held_out = get_val_names(
        write_yolo_dataset(tmp_path, {f"{n:03}.jpg": generate_image(n) for n in range(100)})
    )
    assert len(held_out) == 20 and {int(name[:3]) // 25 for name in held_out} == {0, 1, 2, 3}


def test_a_run_and_its_checkpoints_keep_their_split(tmp_path):
    data = write_yolo_dataset(tmp_path / "data", {f"{n}.jpg": generate_image(n) for n in range(10)})
    initial_val_names = get_val_names(data)
    train("yolov10_n_coco", **build_quick_flags(data, tmp_path / "run", epochs=1))
    data = shutil.move(data, tmp_path / "moved")
    write_yolo_dataset(data, {f"{n}.jpg": generate_image(n) for n in range(10, 25)})
    run = train("yolov10_n_coco", resume=True, **build_quick_flags(data, tmp_path / "run"))
    stored = parse_dumped_config(read_checkpoint(run.last).meta["cfg"]).val_dataloader.dataset
    labels = YOLOv10Dataset(data, "val", held_out=stored.held_out).labels
    assert (
        {Path(labels.get_path(i)).name for i in range(len(labels))}
        == initial_val_names
        != get_val_names(data)
    )
    evaluate(run.last, data=data, work_dir=tmp_path / "test", show_dir=tmp_path / "shown")
    assert {path.name for path in (tmp_path / "shown").glob("*.jpg")} == initial_val_names


def test_check_data_and_training_report_each_finding(tmp_path, capsys):
    images = {f"train/{n}.jpg": generate_image(n) for n in range(4)}
    images |= {
        "val/same.jpg": generate_image(0),
        "val/small.jpg": generate_image(1)[::2, ::2],
        "val/new.jpg": generate_image(9),
    }
    images |= {
        "train/frame_1.jpg": generate_image(5),
        "val/frame_2.jpg": generate_image(6),
        "spare/x.jpg": generate_image(7),
    }
    rows = {"train/2.jpg": ROW + "1" + ROW[1:]}
    data = write_yolo_dataset(tmp_path / "data", images, "cat\ndog\nowl", rows)
    assert run_command("check_data", data, "--work-dir", tmp_path / "check", "--imgsz", 64) == 0
    output = capsys.readouterr().out
    assert "can be trained on" not in output
    train("yolov10_n_coco", **build_quick_flags(data, tmp_path / "run", epochs=1))
    # Only a path may extend a line beyond 120 columns.
    assert all(len(line) <= 120 for line in re.sub(r"/\S+", "", output).splitlines())
    for text in (output.replace("\n  ", " "), read_log(tmp_path / "run")):
        for message, name in (
            ("1 of 4 val images are a copy", "same.jpg"),
            ("1 of 4 val images are a near-duplicate", "small.jpg"),
            ("1 of 4 val images appear to be a video frame", "frame_2.jpg"),
            ("1 train box(es) are labelled with two classes", "2.jpg (cat and dog)"),
            ("1 class(es) have no training boxes", "owl"),
            ("1 image(s) are in no split", "spare/x.jpg"),
            ("val: ", "images/val"),
        ):
            assert any(message in line and name in line for line in text.splitlines()), message
