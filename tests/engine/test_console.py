"""The console output of training and evaluation."""

import io
import itertools
import json
import re
import sys
from types import SimpleNamespace

import pytest
from mmengine.hooks import Hook
from mmengine.logging import print_log

from mmdet_yolov10 import evaluate, train
from mmdet_yolov10.engine.console import progress
from mmdet_yolov10.engine.console.progress_bar import ProgressBar
from mmdet_yolov10.engine.console.table import format_loss_columns, format_metric_columns
from mmdet_yolov10.utils.console import format_metric, format_table
from tests.support.common import (
    NO_PLOTS,
    build_quick_flags,
    build_runner,
    build_train_arguments,
    read_log,
    run_command,
)

NO_VALIDATION = dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))
ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def attach_terminal(monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := FakeTerminal())
    return terminal


def split_terminal_lines(terminal):
    return ANSI_ESCAPE.sub("", terminal.getvalue()).splitlines()  # also at carriage returns


def parse_rows(output):
    """Return the progress table's rows as dicts from column title to text."""
    lines = [line.replace("time left", "time_left").split() for line in output.splitlines()]
    (titles,) = [line for line in lines if "time_left" in line]
    rows = [line for line in lines if line and re.fullmatch(r"[\d.]+/\d+", line[0])]
    return [dict(zip(titles, row, strict=True)) for row in rows]


def test_piped_fine_tuning_prints_a_summary_and_one_row_per_epoch(
    seeded_n, shapes, tmp_path, capsys
):
    arguments = build_train_arguments(shapes, tmp_path, 3, "yolov10_n_finetune")
    assert run_command(*arguments, "--weights", seeded_n, "--no-amp") == 0
    output, errors = capsys.readouterr()
    lines = (output + errors).splitlines()
    assert len(lines) <= 35 and "\x1b" not in output and "\r" not in output
    assert all(len(line) <= 120 for line in lines if str(tmp_path.parent) not in line)
    assert re.search(r"^Model: YOLOv10Detector \(yolov10_n_finetune\).*imgsz 64$", output, re.M)
    assert re.search(r"^Device: cpu .*, fp32, batch size 4,", output, re.M)
    assert re.search(r"^Data: 3 classes; train 8 images, \d+ boxes; val 4 images", output, re.M)
    assert [row["epoch"] for row in parse_rows(output)] == ["1/3", "2/3", "3/3"]
    assert output.count("mAP") == 1
    for text in ("Epoch(train) [3]", "Loads checkpoint by", "PyTorch:", "max_epochs=3 (was"):
        assert text in read_log(tmp_path) and text not in output
    assert "FileClient" not in output


@pytest.mark.parametrize("runtime_info", ["YOLOv10RuntimeInfoHook", "RuntimeInfoHook"])
def test_a_row_has_the_epochs_mean_loss_and_ap_in_points(runtime_info, shapes, tmp_path, capsys):
    losses = []

    class LossRecorder(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            losses.append(outputs["loss"].item())

    options = {"train_cfg.val_interval": 1, "default_hooks.runtime_info.type": runtime_info}
    runner = build_runner(shapes, tmp_path, options=options)
    runner.register_hook(LossRecorder())
    runner.val_evaluator.evaluate = lambda size: {"coco/bbox_mAP": 0.39581, "coco/bbox_mAP_50": 0.5}
    runner.train()
    rows = parse_rows(capsys.readouterr().out)
    expected = [sum(losses[:2]) / 2, sum(losses[2:]) / 2]
    assert [float(row["loss"]) for row in rows] == pytest.approx(expected, abs=1e-3)
    for row in rows:
        assert (row["mAP"], row["AP50"]) == ("39.58", "50.00")
        terms = sum(float(row[name]) for name in ("box", "cls", "dfl"))
        assert terms == pytest.approx(float(row["loss"]), abs=3e-3)


def test_verbose_prints_the_full_log_and_is_not_dumped(shapes, tmp_path, capsys):
    arguments = build_train_arguments(shapes, tmp_path, 1)
    assert run_command(*arguments, "--verbose", "--cfg-options", NO_PLOTS) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("Epoch(train) [1]", "PyTorch:", "max_epochs=1 (was"))
    assert "verbose" not in (tmp_path / "yolov10_n_coco.py").read_text().replace(str(tmp_path), "")


def test_custom_hooks_are_shown_and_logger_hook_settings_apply(shapes, tmp_path, capsys):
    def log_messages(runner, data_batch):
        runner.logger.info("via [bold]logger[/bold]")
        print_log("via print_log", "current")
        runner.logger.warning("long " * 40)

    options = {"default_hooks.logger.interval": 1}
    build_runner(shapes, tmp_path, options=options, hook=log_messages, epochs=1).train()
    lines = capsys.readouterr().out.splitlines()
    assert lines.count("via [bold]logger[/bold]") == lines.count("via print_log") == 2
    assert [len(line) <= 120 for line in lines if "long long" in line] == [True, True]
    (scalars,) = tmp_path.glob("*/vis_data/scalars.json")
    records = map(json.loads, scalars.read_text().splitlines())
    assert [record["step"] for record in records if "loss" in record] == [1, 2]


@pytest.mark.parametrize(
    ("seconds_per_step", "expected"),
    [(1, ["3/3"]), (20, ["2/3", "3/3"]), (700, ["0.5/3", "1/3", "1.5/3", "2/3", "2.5/3", "3/3"])],
)
def test_a_piped_run_without_validation_logs_heartbeat_rows(
    seconds_per_step, expected, shapes, tmp_path, capsys, monkeypatch
):
    runner = build_runner(shapes, tmp_path, options=NO_VALIDATION, epochs=3)
    clock = SimpleNamespace(monotonic=lambda: runner.iter * seconds_per_step)
    monkeypatch.setattr(progress, "time", clock)
    runner.train()
    rows = parse_rows(capsys.readouterr().out)
    assert [row["epoch"] for row in rows] == expected and "mAP" not in rows[0]


def test_an_iteration_based_loop_logs_one_row_per_validation(shapes, tmp_path, capsys):
    loop = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=5, val_interval=3)
    options = {
        "train_cfg": loop,
        "train_dataloader.sampler.type": "InfiniteSampler",
        "default_hooks.checkpoint": dict(by_epoch=False, interval=5),
        "log_processor.by_epoch": False,
    }
    train("yolov10_n_coco", **build_quick_flags(shapes, tmp_path, options, epochs=None))
    output = capsys.readouterr().out
    assert [row["iter"] for row in parse_rows(output)] == ["3/5", "5/5"]
    assert "Schedule: 5 iterations\n" in output


def test_a_resumed_run_repeats_the_saved_epochs_row(shapes, tmp_path, capsys):
    options = {"train_cfg.val_interval": 1}
    train("yolov10_n_coco", **build_quick_flags(shapes, tmp_path, options, epochs=1))
    (saved_row,) = parse_rows(capsys.readouterr().out)
    train("yolov10_n_coco", work_dir=tmp_path, resume=True, epochs=2)
    output = capsys.readouterr().out
    rows = parse_rows(output)
    assert "resumed after epoch 1" in output and [row["epoch"] for row in rows] == ["1/2", "2/2"]
    assert rows[0]["loss"] == saved_row["loss"]


def test_evaluation_opens_with_a_summary_and_shows_ap_once(learned, shapes, tmp_path, capsys):
    capsys.readouterr()
    metrics = evaluate(learned.best, data=shapes, work_dir=tmp_path)
    output = capsys.readouterr().out
    assert output.startswith("Model: YOLOv10Detector (best.pth)")
    assert re.search(r"^Device: cpu.*fp32.*\nData: 3 classes; val 4 images", output, re.M)
    assert re.search(rf"^\(all\) .* {100 * metrics['coco/bbox_mAP']:.2f}", output, re.M)
    assert "bbox_mAP" not in output and "Epoch(test)" not in output


def test_standalone_validation_prints_its_metrics(shapes, tmp_path, capsys):
    runner = build_runner(shapes, tmp_path)
    runner.val_evaluator.evaluate = lambda size: {"voc/mAP": 0.25, "custom/count": 7}
    runner.val()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [["voc/mAP", "25.00"], ["custom/count", "7"]]


def test_a_terminal_gets_a_bar_that_an_exception_erases(shapes, tmp_path, monkeypatch):
    def interrupt(runner, data_batch):
        print("[red]text[/red] :smile:")
        if runner.epoch:
            raise KeyboardInterrupt

    terminal = attach_terminal(monkeypatch, 120)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    runner = build_runner(shapes, tmp_path, options={"train_cfg.val_interval": 1}, hook=interrupt)
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    assert sys.stdout is terminal and terminal.getvalue().endswith("\x1b[2K")  # erases the line
    lines = split_terminal_lines(terminal)
    bar_pattern = r"epoch 2/2 .* 50%  box .* loss [\d.]+  [\d.]+ img/s  0:\d\d:\d\d left"
    assert any(re.fullmatch(bar_pattern, line) for line in lines)
    assert any(line.startswith("validating") for line in lines)
    assert lines.count("[red]text[/red] :smile:") == 3


@pytest.mark.parametrize(("width", "has_details"), [(40, False), (80, False), (120, True)])
def test_the_bar_fits_the_terminal_width(width, has_details, monkeypatch):
    terminal, bar = attach_terminal(monkeypatch, width), ProgressBar()
    status = "loss 10.358  1234 img/s  12:34:56 left  GPU 12.3 GiB"
    bar.draw("epoch 300/500", 0.5, status, "box 3.191  cls 4.656  dfl 2.511")
    bar.close()
    line = max(split_terminal_lines(terminal), key=len)
    assert len(line) < width and ("box" in line) == has_details
    assert line.endswith(status) == (width >= 80)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("coco/bbox_mAP", 0.39581, "39.58"),
        ("coco/bbox_mAP_s", -1, "-"),
        ("pascal_voc/AP50", 1, "100.00"),
        ("coco/bbox_AR@100", 0.5, "50.00"),
        ("coco/best_f1", 0.5, "0.5"),
        ("custom/MAPE", 0.5, "0.5"),
    ],
)
def test_only_ap_and_ar_are_formatted_in_points(key, value, expected):
    assert format_metric(key, value) == expected


def test_columns_for_builtin_detectors_and_custom_metrics():
    losses = dict(loss=10, loss_rpn_cls=1, loss_rpn_bbox=2, loss_cls=3, loss_bbox=4)
    assert format_loss_columns(losses) == dict(loss="10.000", box="6.000", cls="4.000")
    assert format_metric_columns({"names": ["a"], "count": 3, "other": 4}) == {"count": "3"}


def test_a_table_aligns_double_width_characters():
    table = format_table(("class", "AP"), [("红色", "1.00"), ("[b]", "10.00")])
    assert table.splitlines() == ["class     AP", "红色    1.00", "[b]    10.00"]
