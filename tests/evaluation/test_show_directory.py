"""--show-dir's drawings are never read as a dataset's images."""

from pathlib import Path

import numpy as np
import pytest

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets.source_files import list_source_files
from mmdet_yolov10.evaluation.show_directory import plan_drawings
from yolov10_runtime.errors import OutputError
from yolov10_runtime.io.output_directory import get_output_directory, get_source_identity
from yolov10_runtime.media.drawing import save_image


def write_image(path, seed=0):
    save_image(path, np.random.RandomState(seed).randint(0, 256, (32, 32, 3)).astype(np.uint8))


def write_drawing(directory, name, source="input"):
    with get_output_directory(directory).write_atomically(name, source) as path:
        write_image(path)


@pytest.fixture
def dataset_root(tmp_path, monkeypatch):
    """A YOLO dataset whose training images lie only in a subdirectory."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train/day/a", "val/b", "test/c"]):
        write_image(Path(f"ds/images/{name}.jpg"), seed)
        (label := Path(f"ds/labels/{name}.txt")).parent.mkdir(parents=True)
        label.write_text("0 0.5 0.5 0.5 0.5\n")
    splits = "".join(f"{split}: images/{split}\n" for split in ("train", "val", "test"))
    Path("ds/data.yaml").write_text(f"names: [a]\n{splits}")
    Path("elsewhere").mkdir()
    Path("elsewhere/data.yaml").write_text(f"names: [a]\npath: {tmp_path / 'ds'}\n{splits}")
    Path("link").symlink_to("ds/images/test")
    write_image(Path("ds/logo.png"))
    return Path("ds")


@pytest.mark.parametrize("data", ["ds", "elsewhere/data.yaml"])
@pytest.mark.parametrize(
    "show_dir", ["ds/images/train", "ds/images/train/new", "ds/images/val/a/b", "link/shown"]
)
def test_a_directory_of_any_split_is_rejected(show_dir, data, dataset_root):
    with pytest.raises(OutputError, match="dataset's images"):
        plan_drawings(load_dataset(data, "val"), show_dir)


def test_a_directory_below_another_coco_split_is_rejected(shapes):
    with pytest.raises(OutputError, match="dataset's images"):
        plan_drawings(load_dataset(shapes, "val"), str(shapes / "train2017/shown"))


@pytest.mark.parametrize("show_dir", ["shown", "ds/work_dirs/shown"])
def test_other_directories_are_accepted_repeatedly(show_dir, dataset_root):
    for _ in range(2):
        [(path, name)] = plan_drawings(load_dataset(dataset_root, "val"), show_dir).items()
        assert name == "b.jpg"
        write_drawing(show_dir, name, get_source_identity(path))


def test_recorded_drawings_are_not_source_files(dataset_root):
    images = dataset_root / "images/train"
    for directory, name in ((images, "vis/a.jpg"), (images / "day", "b.png"), (images, "c.jpg")):
        write_drawing(directory, name)
    write_image(images / "c.jpg", seed=5)  # the user has replaced this one
    assert list(map(Path, list_source_files(images))) == [images / "c.jpg", images / "day/a.jpg"]
    assert list_source_files(f"{images}/vis/") == [f"{images}/vis/a.jpg"]


def test_predictions_written_into_a_dataset_are_not_trained_on(dataset_root):
    write_drawing(dataset_root / "images/train", "vis/day/a.jpg")
    assert len(load_dataset(dataset_root, "train")) == 1
