"""What the predict command prints."""

import json
import logging
import re
import sys
from collections import Counter

import numpy as np
import pytest

from tests.support.common import run_command
from yolov10_runtime import Prediction
from yolov10_runtime.cli.summary import PredictionSummary
from yolov10_runtime.media.drawing import save_image
from yolov10_runtime.media.frame import Frame


def build_prediction(labels):
    count = len(labels)
    return Prediction(np.zeros((count, 4)), np.ones(count), np.array(labels, int), (9, 9), Frame())


def test_summary_has_class_counts_empty_images_speed_and_location():
    summary = PredictionSummary(["cat", "traffic light", "dog"])
    for labels in ([0, 1], [], [1, 1], []):
        summary.update(build_prediction(labels))
    assert summary.format_lines(0.5, "out") == [
        "Detections: 3 traffic light, 1 cat",
        "Images without detections: 2 of 4",
        "Speed: 8.0 images/s, 125.0 ms per image, including reading and writing",
        "Results for 4 images are in out.",
    ]


def test_summary_of_no_images_has_no_speed():
    expected = ["Detections: none", "Results for 0 images are in out."]
    assert PredictionSummary(["cat"]).format_lines(0, "out") == expected


@pytest.mark.parametrize(("name", "encoding"), [("traffic light", "ascii"), ("红绿灯", "gbk")])
def test_many_classes_are_wrapped_between_names(name, encoding):
    classes = [f"{name} {label}" for label in range(80)]
    summary = PredictionSummary(classes)
    summary.update(build_prediction(range(80)))
    text = summary.format_lines(1, "out")[0]
    # In these encodings a character has as many bytes as terminal columns.
    assert 100 < max(len(line.encode(encoding)) for line in text.splitlines()) <= 120
    assert all(f"1 {class_name}" in text for class_name in classes)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_command_ends_with_the_summary_and_shows_a_bar_only_on_a_terminal(
    is_terminal, learned, tmp_path, monkeypatch, capsys
):
    files = sorted((learned.work_dir.parent / "data/val2017").iterdir())[:3]
    save_image(blank := tmp_path / "blank.png", np.full((64, 96, 3), 114, np.uint8))
    monkeypatch.setattr(logging.getLogger("yolov10_runtime"), "handlers", [])
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    flags = ["--out-dir", tmp_path / "out", "--max-det", 1]
    assert run_command("predict", learned.best, *files, blank, *flags) == 0
    stdout, stderr = capsys.readouterr()
    assert ("0/4" in stderr) == bool(stderr) == is_terminal

    results = [json.loads(path.read_text()) for path in tmp_path.glob("out/preds/**/*.json")]
    expected_counts = Counter(name for result in results for name in result["names"])
    detections, empty_images, speed, location = stdout.splitlines()[-4:]
    assert {name: int(n) for n, name in re.findall(r"(\d+) (\w+)", detections)} == expected_counts
    assert expected_counts and empty_images == "Images without detections: 1 of 4"
    assert re.match(r"Speed: [\d.]+ images/s", speed)
    assert location == f"Results for 4 images are in {tmp_path / 'out'}."
    assert all(len(line) <= 120 or "/" in line for line in stdout.splitlines())
