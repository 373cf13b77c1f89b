"""Result names and refusals for videos, URLs and Windows paths."""

import json
import ntpath
from types import SimpleNamespace

import numpy as np
import pytest

from yolov10_runtime.errors import OutputError
from yolov10_runtime.io import writer
from yolov10_runtime.io.writer import ResultWriter, get_relative_paths
from yolov10_runtime.media.frame import Frame
from yolov10_runtime.prediction import Prediction


def write_frames(directory, path, count, reserved=(), **fields):
    image, take = np.zeros((16, 16, 3), np.uint8), object()
    with ResultWriter(directory, ["a"], ["json", "yolo", "vis"]) as result_writer:
        result_writer.reserve_names(reserved)
        for index in range(count):
            frame = Frame(path, image, index, 10, index / 10, take, **fields)
            boxes = np.array([[1.0, 2, 8, 9]])
            result_writer.write(Prediction(boxes, np.ones(1), np.zeros(1, int), (16, 16), frame))


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_urls_with_one_redacted_name_keep_their_results(tmp_path):
    for source_id, count in (("first", 1), ("second", 2), ("third", 3), ("second", 4)):
        write_frames(tmp_path, "http://host/download", count, source_id=source_id)
    paths = sorted(tmp_path.glob("preds/*"))
    assert [len(path.read_text().splitlines()) for path in paths] == [1, 4, 3]
    assert len(list(tmp_path.glob("vis/*"))) == len(list(tmp_path.glob("yolo/*"))) == 3


@pytest.mark.parametrize("is_reserved", [True, False])
@pytest.mark.parametrize("label", ["000002.txt", "000005.txt"])
def test_a_users_frame_label_is_refused_before_anything_is_written(label, is_reserved, tmp_path):
    (video := tmp_path / "clip.mp4").touch()
    write_frames(tmp_path / "out", str(video), 4)
    (tmp_path / "out/yolo/clip" / label).write_text("0 0.5 0.5 0.1 0.1\n")
    expected = read_tree(tmp_path)
    with pytest.raises(OutputError, match=label):
        write_frames(tmp_path / "out", str(video), 6, [str(video)] * is_reserved)
    assert read_tree(tmp_path) == expected


def test_another_videos_remaining_labels_keep_their_directory(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "clip.mp4").touch()
    write_frames(tmp_path / "out", str(tmp_path / "a/clip.mp4"), 3)
    for name in ("preds/clip.jsonl", "vis/clip.mp4", "yolo/clip/000000.txt"):
        (tmp_path / "out" / name).unlink()
    write_frames(tmp_path / "out", str(tmp_path / "b/clip.mp4"), 3)
    lines = (tmp_path / "out/preds/clip.mp4.jsonl").read_text().splitlines()
    assert [json.loads(line)["frame"] for line in lines] == [0, 1, 2]


def test_inputs_on_several_windows_drives(monkeypatch):
    monkeypatch.setattr(writer, "os", SimpleNamespace(path=ntpath))
    expected = {
        r"C:\photos\2024\a.jpg": "2024/a.jpg",
        r"c:\Photos\2025\a.jpg": "2025/a.jpg",
        r"D:\card\a.jpg": "a.jpg",
        r"\\server\share\day\1\b.jpg": "1/b.jpg",
        "//server/share/day/c.jpg": "c.jpg",
    }
    assert get_relative_paths(list(expected)) == expected
