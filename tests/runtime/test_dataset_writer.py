import csv
import json
import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from defusedxml import ElementTree
from PIL import Image

from mmdet_yolov10 import load_dataset
from tests.support.common import run_command
from yolov10_runtime import Prediction
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.errors import OutputError
from yolov10_runtime.io.dataset_writer import DatasetWriter
from yolov10_runtime.io.review_order import compute_uncertainty, rank_for_review
from yolov10_runtime.media.frame import Frame
from yolov10_runtime.media.images import read_image
from yolov10_runtime.postprocess.selection import PostprocessConfig

CLASSES = ["a <&> b", "猫", "no", "1"]
BOXES = np.float32([[1.25, 2.5, 20, 30], [5, 6, 17.75, 28], [0, 0, 9, 9], [3, 0, 3.2, 9]])
SCORES, LABELS = np.float32([0.9, 0.5, 0.1, 0.9]), np.array([1, 2, 3, 4])


@pytest.fixture
def files(tmp_path):
    """Images of 40 rows and 30 columns, under awkward names and in awkward formats."""
    names = ["a.jpg", "a.png", "x/images/é #1.jpg", "deep.png", "rotated.jpg", "b.webp"]
    for index, path in enumerate(paths := [tmp_path / "input" / name for name in names]):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(40, 30, 3), dtype=np.uint8)
        exif, image = Image.Exif(), Image.fromarray(pixels)
        if path.stem == "rotated":
            exif[0x112], image = 6, image.transpose(Image.Transpose.ROTATE_90)
        elif path.stem == "deep":
            image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 16)
        image.save(path, exif=exif)
    return list(map(str, paths))


def write_dataset(out_dir, label_format, files):
    info = ModelInfo(["unselected", *CLASSES], [32], 64, "one2one")
    selection = PostprocessConfig(0.25, classes=(4, 3, 2, 1))
    with DatasetWriter(out_dir, label_format, info, selection, files, 1) as writer:
        for index, file in enumerate(files):
            prediction = Prediction(BOXES, SCORES, LABELS, (40, 30), Frame(file))
            writer.add(prediction.take(np.full(4, index > 0)))
    return writer.path


@pytest.mark.parametrize("label_format", ["coco", "yolo", "cvat"])
def test_dataset_reads_back_with_equal_boxes(label_format, files, tmp_path):
    table = load_dataset(write_dataset(tmp_path / "out", label_format, files), "all").labels
    assert table.classes == CLASSES and not table.skipped_items
    assert table.shapes.tolist() == [[40, 30]] * len(files)
    assert table.labels.tolist() == [0, 1] * (len(files) - 1)
    np.testing.assert_allclose(table.boxes, np.tile(BOXES[:2], (len(files) - 1, 1)), atol=1e-3)
    for path in map(table.get_path, range(len(table))):  # as any other program would open it
        assert Image.open(path).size == (30, 40) and Image.open(path).mode == "RGB"


def test_label_studio_tasks_match_their_interface(files, tmp_path):
    directory = write_dataset(tmp_path / "out", "label-studio", files)
    interface = ElementTree.parse(directory / "label_config.xml")
    assert [label.get("value") for label in interface.iter("Label")] == CLASSES
    tasks = json.loads((directory / "tasks.json").read_text())
    for task in tasks:
        assert (directory.parent / unquote(task["data"]["image"].partition("?d=")[2])).is_file()
    region = tasks[1]["predictions"][0]["result"][0]
    assert region["value"].pop("rectanglelabels") == CLASSES[:1]
    expected = dict(x=125 / 30, y=6.25, width=62.5, height=68.75, rotation=0)
    assert region["value"] == pytest.approx(expected)


def test_corrections_and_other_datasets_are_never_replaced(files, tmp_path):
    directory = write_dataset(tmp_path / "out", "yolo", files)
    write_dataset(tmp_path / "out", "yolo", files)
    for label_format, inputs in (("coco", files), ("yolo", files[:2])):
        with pytest.raises(OutputError, match="another input"):
            write_dataset(tmp_path / "out", label_format, inputs)
    (label := directory / "labels/train/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(OutputError, match="has been changed"):
        write_dataset(tmp_path / "out", "yolo", files)
    assert label.read_text() == "0 0.5 0.5 0.1 0.1\n"


def test_review_order_puts_uncertain_images_first_and_omits_duplicates():
    assert compute_uncertainty(np.array([0.9, 0.5, 0.1]), 0.25) == pytest.approx(0.7)
    thumbnails = np.random.default_rng(0).integers(200, size=(4, 256), dtype=np.uint8)
    thumbnails[3] = thumbnails[0] + 20
    assert list(rank_for_review([1, 3, 0, 2], thumbnails).items()) == [(1, 0), (3, 1), (2, 0)]


def test_command_writes_frames_and_leaves_other_results_unchanged(learned, shapes, tmp_path):
    inputs = shutil.copytree(shapes / "val2017", tmp_path / "inputs")
    frames = [Image.open(path) for path in sorted(shapes.glob("train2017/*"))[:4]]
    frames[0].save(inputs / "clip.png", save_all=True, append_images=frames[1:])
    arguments = ("predict", learned.best, inputs, "--vid-stride", 2, "--backend", "torch")
    assert run_command(*arguments, "--out-dir", tmp_path / "plain") == 0
    for _ in range(2):  # the second run finds the first one's images among its inputs
        assert run_command(*arguments, "--out-dir", inputs / "out", "--save-dataset", "coco") == 0
    results = [d / "preds/000001.json" for d in (tmp_path / "plain", inputs / "out")]
    expected, actual = (json.loads(path.read_text()) for path in results)
    assert actual["labels"] == expected["labels"] != []
    directory = inputs / "out/dataset"
    table = load_dataset(directory, "all").labels
    np.testing.assert_allclose(table.boxes[table.get_box_indices(0)], expected["bboxes"], atol=0.02)
    rows = list(csv.DictReader((directory / "review_order.csv").open(encoding="utf-8-sig")))
    names = sorted(row["image"].removeprefix("images/train/") for row in rows)
    assert names[4:] == ["clip_frame_000000.jpg", "clip_frame_000002.jpg"]
    pixels = read_image(directory / "images/train" / names[5])[0]
    assert np.abs(pixels[..., ::-1] - np.float32(frames[2])).mean() < 3
    assert (values := [float(row["uncertainty"]) for row in rows]) == sorted(values, reverse=True)
