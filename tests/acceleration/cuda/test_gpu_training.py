"""Whole runs through the captured step, and the flags around it."""

import pytest
import torch

from mmdet_yolov10 import evaluate, resolve, train
from mmdet_yolov10.acceleration.cuda import graphs
from mmdet_yolov10.engine import loader_monitor
from mmdet_yolov10.engine.captured_step import CapturedTrainStep
from mmdet_yolov10.engine.multi_device import parse_device_list
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import (
    build_quick_flags,
    build_runner,
    build_train_arguments,
    read_log,
    run_command,
)
from yolov10_runtime.errors import ConfigError, TrainingError

NARROW = {"model.backbone.widen_factor": 0.125}


def flatten_floats(state):
    return graphs.flatten_tensors([t for t in state.values() if t.is_floating_point()])


def test_the_ema_of_a_captured_run_is_the_average_of_its_steps(device, shapes, tmp_path):
    states, steps = [], []

    def record(runner, data_batch):
        states.append(flatten_floats(runner.model.state_dict()).cpu())
        steps.append(runner.train_loop.train_step)

    options = {**NARROW, "default_hooks.accumulation.nominal_batch_size": 2}
    options |= {"default_hooks.ema.ramp_steps": 8, "default_hooks.ema.decay": 0.9}
    runner = build_runner(shapes, tmp_path, options=options, hook=record, batch_size=2, epochs=3)
    runner.train()
    (hook,) = (hook for hook in runner.hooks if hasattr(hook, "average"))
    assert isinstance(steps[-1], CapturedTrainStep) and steps[-1].graphs
    assert hook._captured_update.graph and "CUDA graph" not in read_log(tmp_path)
    expected = states[0]  # the first step has a rate of 0 and a decay near 0
    for count, state in enumerate(states[1:], 2):
        expected = expected.lerp(state, 1 - 0.9 * (1 - torch.e ** (-count / 8)))
    torch.testing.assert_close(flatten_floats(hook.average).cpu(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["yolov10_n_coco", "yolov10_n_finetune"])
def test_a_captured_run_resumes(device, shapes, tmp_path, name):
    options = {**NARROW, "load_from": None, "default_hooks.accumulation.nominal_batch_size": 2}
    whole = train(
        name, **build_quick_flags(shapes, tmp_path / "whole", options, batch_size=2, epochs=3)
    )
    flags = dict(resume=whole.work_dir / "epoch_2.pth", work_dir=tmp_path / "resumed")
    resumed = train(name, **flags)
    checkpoints = [whole.work_dir / "epoch_2.pth", whole.last, resumed.last]
    start, expected, actual = (
        flatten_floats(read_checkpoint(path).content["ema"]["trained"]) for path in checkpoints
    )
    assert (actual - expected).norm() < 0.05 * (expected - start).norm()
    groups = read_checkpoint(whole.last).content["optimizer"]["param_groups"]
    assert all(type(group["lr"]) is float and not group.get("capturable") for group in groups)


def test_the_flag_forces_eager_steps(device, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "GraphPool", lambda device: pytest.fail("it captures"))
    flags = ["--no-cuda-graphs", "--cfg-options", "default_hooks.report.plots=False"]
    assert run_command(*build_train_arguments(shapes, tmp_path, epochs=1), *flags) == 0


def test_one_line_says_why_a_run_is_eager(device, shapes, tmp_path):
    train("yolov10_n_rtmdet_head", **build_quick_flags(shapes, tmp_path, NARROW))
    assert read_log(tmp_path).count("Training runs without CUDA graphs: the model is not") == 1


def test_device_lists(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert parse_device_list("cuda:1") is parse_device_list(None) is None
    for value in ("3, 1", "cuda:3,cuda:1", [3, 1]):
        assert [device.index for device in parse_device_list(value)] == [3, 1]
    for value, cause in (("0,0", "once"), ("0,cpu", "once"), (",", "once"), ("0,4", "sees 4")):
        with pytest.raises(ConfigError, match=cause):
            parse_device_list(value)


def test_a_device_list_starts_one_process_for_each(shapes, tmp_path):
    done = train(
        "yolov10_n_coco", **build_quick_flags(shapes, tmp_path, NARROW, epochs=1, device="cpu,cpu")
    )
    assert read_checkpoint(done.last).meta["iter"] == 1  # 8 images, 4 on each of two ranks
    with pytest.raises(TrainingError, match="no_such_file"):
        evaluate(tmp_path / "no_such_file.pth", data=shapes, device=["cpu", "cpu"])


def test_auto_keeps_eight_batches_in_an_epoch(learned, tmp_path):
    data = learned.work_dir.parent / "data"  # 128 images
    for repeats, expected in ((1, 16), (0.25, 4)):
        options = {"train_dataloader.dataset.indices": int(128 * repeats)}
        cfg = resolve(
            "yolov10_n_coco",
            "train",
            **build_quick_flags(data, tmp_path, options, batch_size="auto"),
        )
        assert cfg.train_dataloader.batch_size == expected


def test_running_out_of_memory_names_a_size_that_fits(gpu, learned, tmp_path):
    flags = dict(imgsz=1024, epochs=1, amp=True)
    options, data = {"train_dataloader.num_workers": 2}, learned.work_dir.parent / "data"
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(4e9 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(TrainingError, match="out of memory at batch size 32") as error:
            train(
                "yolov10_n_coco",
                **build_quick_flags(data, tmp_path / "a", options, batch_size=32, **flags),
            )
        size = int(str(error.value).split("--batch-size ")[1].split(",")[0])
        del error
        assert size >= 4
        assert train(
            "yolov10_n_coco",
            **build_quick_flags(data, tmp_path / "b", options, batch_size=size, **flags),
        )
        train(
            "yolov10_n_coco",
            **build_quick_flags(data, tmp_path / "c", options, batch_size="auto", **flags),
        )
        assert "limited by GPU memory" in read_log(tmp_path / "c")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("is_gpu_idle", "line_count"), [(True, 1), (False, 0)])
def test_a_slow_loader_is_reported_once(monkeypatch, is_gpu_idle, line_count):
    clock, lines = [0.0], []
    stream = type("Stream", (), dict(query=lambda self: is_gpu_idle))()
    monkeypatch.setattr(
        loader_monitor, "time", type("Clock", (), dict(perf_counter=lambda: clock[0]))
    )
    monkeypatch.setattr(loader_monitor, "print_log", lambda line, logger: lines.append(line))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monitor = loader_monitor.LoaderMonitor(
        type("Loader", (), dict(num_workers=3)), torch.device("cuda")
    )
    for index in range(200):
        clock[0] += 0.3
        monitor.start_step(index)
        clock[0] += 0.2
        monitor.end_step()
    assert len(lines) == line_count and all("3 workers 60%" in line for line in lines)
