"""No command replaces a user's file, a checkpoint, or the result of another input."""

import json
import shutil

import numpy as np
import pytest

from mmdet_yolov10 import YOLOv10Inferencer, evaluate, export, train
from tests.support.common import build_quick_flags, run_command
from yolov10_runtime.errors import OutputError
from yolov10_runtime.io.manifest import MANIFEST_NAME
from yolov10_runtime.io.output_directory import OutputDirectory
from yolov10_runtime.media.drawing import save_image


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def write_image(path, width):
    save_image(path, np.full((48, width, 3), 90, np.uint8))


def test_only_the_same_inputs_unchanged_result_is_replaced(tmp_path):
    def write(source, text):
        with OutputDirectory(tmp_path).write_atomically("a.txt", source) as path:
            path.write_text(text)

    write("first", "1")
    write("first", "2")
    with pytest.raises(OutputError, match="another input"):
        write("second", "3")
    (tmp_path / "a.txt").write_text("9")
    with pytest.raises(OutputError, match="has been changed"):
        write("first", "4")
    assert read_tree(tmp_path) == {"a.txt": b"9"}
    (tmp_path / "a.txt").unlink()
    (tmp_path / "a.txt").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OutputError):
        write("first", "5")


def test_a_command_can_be_repeated_in_a_copy_of_its_unfinished_output(tmp_path):
    unfinished = OutputDirectory(tmp_path / "out").write_atomically("a.txt", "input")
    unfinished.__enter__().write_text("half")
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    with OutputDirectory(tmp_path / "copy").write_atomically("a.txt", "input") as path:
        path.write_text("whole")
    assert read_tree(tmp_path / "copy")["a.txt"] == b"whole"


@pytest.mark.parametrize("user_file", ["yolo/b.txt", "vis/b.jpg", "preds/b.json"])
def test_prediction_stops_before_it_writes_anything(user_file, learned, tmp_path, capsys):
    for name in ("images/a.jpg", "images/b.jpg"):
        write_image(tmp_path / name, 64)
    (tmp_path / user_file).parent.mkdir()
    (tmp_path / user_file).write_text("user data")
    expected = read_tree(tmp_path)
    assert run_command(
        "predict", learned.best, tmp_path / "images", "--out-dir", tmp_path, "--save-txt"
    )
    assert user_file in capsys.readouterr().err and read_tree(tmp_path) == expected


def test_inputs_with_equal_names_keep_their_results(learned, tmp_path):
    for directory, width in (("first", 64), ("second", 80), ("third", 96), ("second", 80)):
        write_image(tmp_path / directory / "IMG.jpg", width)
        assert (
            run_command(
                "predict", learned.best, tmp_path / directory, "--out-dir", tmp_path / "out"
            )
            == 0
        )
    widths_by_result = {
        p.name: json.loads(p.read_text())["width"] for p in tmp_path.glob("out/preds/*")
    }
    assert widths_by_result == {"IMG.json": 64, "IMG.jpg.json": 80, "IMG.jpg_2.json": 96}
    assert len(read_tree(tmp_path / "out/vis")) == 3


def test_arrays_keep_their_results_across_calls_and_programs(learned, tmp_path):
    for widths in ((64, 64, 80), (64, 64, 80), (96,)):
        inferencer = YOLOv10Inferencer(learned.best)
        for width in widths:
            inferencer(np.zeros((48, width, 3), np.uint8), out_dir=tmp_path, no_save_pred=False)
    widths_by_result = [
        json.loads(path.read_text())["width"] for path in sorted(tmp_path.glob("preds/*"))
    ]
    assert widths_by_result == [64, 64, 80, 96]


def test_export_and_convert_do_not_overwrite_other_files(learned, seeded_n, tmp_path):
    shutil.copy(learned.best, tmp_path / "best.pth")
    (tmp_path / "user.onnx").write_text("user data")
    (tmp_path / "ir").mkdir()
    (tmp_path / "ir/model.bin").write_text("user data")
    for _ in range(2):
        export(learned.best, out=tmp_path / "model.onnx")
        assert run_command("convert", learned.best, tmp_path / "copy.pth") == 0
    expected = read_tree(tmp_path)
    for name in ("best.pth", "copy.pth"):
        assert run_command("convert", seeded_n, tmp_path / name) == 1
    for weights, export_format, name in (
        (seeded_n, "onnx", "model.onnx"),
        (learned.best, "onnx", "user.onnx"),
        (learned.best, "openvino", "ir"),
    ):
        with pytest.raises(OutputError):
            export(weights, format=export_format, out=tmp_path / name)
    assert read_tree(tmp_path) == expected


def test_evaluation_archives_other_results_and_keeps_user_files(learned, shapes, tmp_path):
    data, out_dir = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "out"
    options = {
        "default_hooks.report.plots": False,
        "test_evaluator.outfile_prefix": str(out_dir / "r"),
    }
    flags = dict(data=data, work_dir=out_dir, out=out_dir / "r.pkl", cfg_options=options)
    expected = read_tree(data)
    with pytest.raises(OutputError, match="dataset's images"):
        evaluate(learned.best, show_dir=data / "val2017", **flags)
    with pytest.raises(OutputError, match="train2017, which holds"):
        evaluate(learned.best, show_dir=data / "train2017", **flags)
    assert read_tree(data) == expected

    splits = ("val", "val", "train")
    first, _, last = (
        evaluate(learned.best, split=s, show_dir=out_dir / "show", **flags) for s in splits
    )
    assert json.loads((out_dir / "metrics.json").read_text()) == last != first
    earlier = {path.name: path for path in out_dir.glob("earlier/*/*")}
    assert set(earlier) == {"metrics.json", "r.pkl", "r.bbox.json"}
    assert json.loads(earlier["metrics.json"].read_text()) == first
    assert len(read_tree(out_dir / "show")) == 4 + 8

    for name in ("r.pkl", "metrics.json"):
        (out_dir / name).write_text("user data")
        with pytest.raises(OutputError, match=name):
            evaluate(learned.best, split="train", **flags)
        assert (out_dir / name).read_text() == "user data"


def test_training_and_check_data_keep_user_files(shapes, tmp_path):
    for name in ("history.csv", "left_out.txt"):
        (tmp_path / name).write_text("user data")
    assert run_command("check_data", shapes, "--work-dir", tmp_path, "--imgsz", 64) == 1
    out_dir_option = {"default_hooks.checkpoint.out_dir": str(tmp_path / "saved")}
    assert (
        train("yolov10_n_coco", **build_quick_flags(shapes, tmp_path, epochs=1)).work_dir.name
        == "run2"
    )
    assert (
        (tmp_path / "history.csv").read_text()
        == (tmp_path / "left_out.txt").read_text()
        == "user data"
    )
    train(
        "yolov10_n_coco", **build_quick_flags(shapes, tmp_path / "a/run", out_dir_option, epochs=1)
    )
    with pytest.raises(OutputError, match="saved/run/epoch_1"):
        train(
            "yolov10_n_coco",
            **build_quick_flags(shapes, tmp_path / "b/run", out_dir_option, epochs=1),
        )
