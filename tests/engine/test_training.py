"""Training end to end: schedules, EMA, resuming, failures and multiple processes."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from mmengine.optim import build_optim_wrapper

from mmdet_yolov10.engine import run_directory
from mmdet_yolov10.weights import read_checkpoint, save_checkpoint
from tests.support.common import (
    NO_PLOTS,
    ROOT,
    assert_same_weights,
    build_batch,
    build_detector,
    build_runner,
    build_train_arguments,
    load_shipped_config,
    read_log,
    run_command,
)
from yolov10_runtime.errors import TrainingError, WeightsError


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_around_the_end_of_mosaic_reproduces_the_weights(workers, shapes, tmp_path):
    options = [NO_PLOTS, f"train_dataloader.num_workers={workers}"]
    options = ["--cfg-options", *options, "default_hooks.checkpoint.max_keep_ckpts=9"]
    arguments = build_train_arguments(shapes, tmp_path / "uninterrupted", 6)
    assert run_command(*arguments, "--seed", 3, *options) == 0
    for epoch in (3, 4, 5):
        checkpoint = tmp_path / f"uninterrupted/epoch_{epoch}.pth"
        flags = ["--work-dir", tmp_path / str(epoch), "--resume", checkpoint]
        assert run_command("train", "yolov10_n_coco", *flags) == 0
        assert_same_weights(
            tmp_path / "uninterrupted/epoch_6.pth", tmp_path / f"{epoch}/epoch_6.pth"
        )


def test_schedule_accumulation_mosaic_and_ema_follow_the_recipe(shapes, tmp_path):
    rows = []

    def record_step(runner, data_batch):
        wrapper = runner.optim_wrapper
        decayed, undecayed = wrapper.optimizer.param_groups
        rate = runner.message_hub.get_scalar("train/lr").current()  # the one that this step used
        mosaic_size = len(data_batch["data_samples"][0].img_paths)
        rows.append((rate, decayed["momentum"], wrapper.pending_batch_count, mosaic_size))
        assert (decayed["weight_decay"], undecayed["weight_decay"]) == (
            pytest.approx(5e-4 * 6 / 5.5),
            0,
        )
        assert all(p.dim() == 4 for p in decayed["params"]) and decayed["lr"] == undecayed["lr"]

    options = {f"param_scheduler.{i}": dict(warmup_epochs=1, min_warmup_iters=0) for i in (0, 1)}
    options |= {
        "default_hooks.accumulation.nominal_batch_size": 5.5,
        "train_dataloader.num_workers": 1,
    }
    build_runner(
        shapes, tmp_path, options=options, hook=record_step, epochs=3, batch_size=2
    ).train()
    rates, next_momenta, pending, mosaic_sizes = zip(*rows)
    assert rates == pytest.approx([0, 0.0025, 0.005, 0.0075, *[0.0067] * 4, *[0.0034] * 4])
    assert next_momenta[:5] == pytest.approx([0.83425, 0.8685, 0.90275, 0.937, 0.937])
    assert list(pending) == [0, 0, 1, 0, 1, 2, 0, 1, 1, 2, 0, 1]  # reset at each epoch
    assert mosaic_sizes == (4,) * 8 + (1,) * 4
    assert read_checkpoint(tmp_path / "epoch_3.pth").content["ema"]["updates"] == 5


def test_checkpoints_hold_the_ema_values(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("mmdet_yolov10.engine.hooks.ema.count_lag_iterations", lambda model: 2)
    average = []

    def record_step(runner, data_batch):
        value = runner.model.backbone.stem.norm.running_var.clone()
        decay = 0.9 * (1 - torch.tensor(-(len(average) + 1) / 2).exp())
        average.append(decay * (average[-1] if average else 1) + (1 - decay) * value)

    options = {"default_hooks.ema": dict(decay=0.9, ramp_steps=2)}
    runner = build_runner(shapes, tmp_path, options=options, hook=record_step)
    runner.train()
    for name in ("epoch_2.pth", "best.pth"):
        saved = read_checkpoint(tmp_path / name).state_dict["backbone.stem.norm.running_var"]
        torch.testing.assert_close(saved, average[-1])
    assert not torch.allclose(runner.model.backbone.stem.norm.running_var, average[-1])


@pytest.mark.parametrize("amp", [False, "bf16", "fp16"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_non_finite_loss_leaves_the_model_unchanged(amp, fused):
    model = build_detector()
    options = {"optim_wrapper.amp": amp, "optim_wrapper.optimizer.foreach": False}
    options = {"optim_wrapper.amp": amp} if fused else options
    wrapper = build_optim_wrapper(model, load_shipped_config(**options).optim_wrapper)
    data = build_batch([[[2, 2, 30, 30, 1]], []], 32, 32)
    nan_batch = dict(data, inputs=[image * torch.nan for image in data["inputs"]])
    before = {n: t.clone() for n, t in model.state_dict().items() if t.is_floating_point()}
    model.train_step(nan_batch, wrapper)
    assert not wrapper.finite
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in before.items())
    if amp == "fp16":
        wrapper._scaler.update(new_scale=1e-3)
    model.train_step(data, wrapper)
    assert wrapper.finite and all(t.isfinite().all() for t in model.state_dict().values())
    assert not torch.equal(model.backbone.stem.conv.weight, before["backbone.stem.conv.weight"])


def test_selecting_the_precision_keeps_a_resumed_loss_scale():
    model, cfg = build_detector(), load_shipped_config(**{"optim_wrapper.amp": "fp16"})
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    state = wrapper.state_dict()
    state["loss_scaler"]["scale"] = 8.0
    wrapper.load_state_dict(state)
    wrapper.initialize_count_status(model, 4, 8)  # a runner calls it after resuming
    assert wrapper.state_dict()["loss_scaler"]["scale"] == 8


def test_a_persistent_non_finite_loss_raises_with_the_image_paths(shapes, tmp_path):
    def set_infinite_loss_weight(runner, data_batch):
        if runner.iter == 1:
            runner.model.bbox_head.criterion.loss_cls.loss_weight = torch.inf

    with pytest.raises(TrainingError, match=r"not finite.*epoch 2.*train2017.00000\d\.jpg"):
        build_runner(shapes, tmp_path, hook=set_infinite_loss_weight).train()
    assert [path.name for path in tmp_path.glob("*.pth")] == ["epoch_1.pth"]


def test_a_run_writes_its_outputs_and_preserves_earlier_runs(shapes, tmp_path, capsys):
    assert run_command(*build_train_arguments(shapes, tmp_path)) == 0
    assert f"predict {tmp_path / 'best.pth'}" in capsys.readouterr().out
    expected_plots = {"curves.png", "precision_recall.png", "confusion.png", "per_class_ap.png"}
    assert {path.name for path in tmp_path.glob("*.png")} == expected_plots
    assert torch.load(tmp_path / "epoch_2.pth", weights_only=True)["meta"]["epoch"] == 2
    original_files = {path: path.read_bytes() for path in tmp_path.glob("[!.]*") if path.is_file()}

    options = ["--cfg-options", NO_PLOTS, "default_hooks.checkpoint.max_keep_ckpts=1"]
    assert run_command(*build_train_arguments(shapes, tmp_path), *options) == 0
    assert run_command(*build_train_arguments(shapes, tmp_path, 3), *options, "--resume") == 0
    assert {path.name for path in tmp_path.glob("run2/*.pth")} == {"best.pth", "epoch_3.pth"}
    flags = ["--data", shapes, "--work-dir", tmp_path, "--show-dir", tmp_path / "visualizations"]
    flags += ["--out", tmp_path / "a.pkl", "--amp"]
    assert run_command("test", "yolov10_n_coco", tmp_path / "best.pth", *flags) == 0
    assert len(list(tmp_path.glob("visualizations/*.jpg"))) == 4 and (tmp_path / "a.pkl").is_file()
    assert all(path.read_bytes() == content for path, content in original_files.items())


def test_training_stops_after_patience_epochs_without_improvement(shapes, tmp_path):
    options = ["--cfg-options", NO_PLOTS, "train_cfg.val_interval=1", "model.test_cfg.score_thr=1"]
    assert run_command(*build_train_arguments(shapes, tmp_path, 20), "--patience", 2, *options) == 0
    assert run_directory.find_last_checkpoint(tmp_path).name == "epoch_3.pth"


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_failed_write_preserves_the_previous_checkpoint(tmp_path):
    import resource

    save_checkpoint(dict(state_dict=dict(w=torch.ones(1))), tmp_path / "best.pth")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(WeightsError, match="too large"):
            save_checkpoint(dict(state_dict=dict(w=torch.zeros(10**5))), tmp_path / "best.pth")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert os.listdir(tmp_path) == ["best.pth"]
    assert read_checkpoint(tmp_path / "best.pth").state_dict["w"].tolist() == [1]


def test_resuming_does_not_execute_the_checkpoints_config(shapes, tmp_path):
    build_runner(shapes, tmp_path, epochs=1).train()
    content = read_checkpoint(tmp_path / "epoch_1.pth").content
    content["meta"]["config"] = content["meta"]["cfg"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    save_checkpoint(content, tmp_path / "epoch_1.pth")
    build_runner(shapes, tmp_path, resume=True).train()
    assert (tmp_path / "epoch_2.pth").is_file() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("names", [["dog", "person", "widget"], ["widget"] * 3])
def test_fine_tuning_keeps_the_tower_width_and_transfers_class_rows_by_name(
    names, n_weights, shapes, tmp_path
):
    (tmp_path / "data").mkdir()
    for split in ("train2017", "val2017"):
        content = json.loads((shapes / f"annotations/instances_{split}.json").read_text())
        for category, name in zip(content["categories"], names):
            category["name"] = name
        (tmp_path / f"data/{split}.json").write_text(json.dumps(content))
        (tmp_path / "data" / split).symlink_to(shapes / split)
    options = {"weights": n_weights, "optim_wrapper.optimizer.lr": 0, "epochs": 1}
    runner = build_runner(tmp_path / "data", tmp_path, "yolov10_n_finetune", options)
    runner.train()
    name = "bbox_head.one2one.cls_towers.1.4.weight"
    initial, trained = (
        read_checkpoint(path).state_dict[name] for path in (n_weights, tmp_path / "best.pth")
    )
    assert trained.shape == (len(set(names)), 80, 1, 1)
    assert len(trained) == 1 or torch.equal(trained[:2], initial[[16, 0]])
    assert read_log(tmp_path).count("no class rows for widget\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "yolov10_n_coco", "--data", "nowhere"], "no dataset at"),
        (["train", "yolov10_n_coco", "--imgsz", 100], "multiple of 32"),
        (["train", "yolov10_n_coco", "--data", "SHAPES", "--launcher", "pytorch"], "torchrun"),
        (["test", "yolov10_n_coco", "gone.pth"], "No weights at gone.pth"),
        (["test", "yolov10_n_coco"], "Give the weights"),
        (["test", "gone.py", "gone.pth"], "No config"),
    ],
)
def test_invalid_arguments_print_one_error_line(arguments, message, shapes, tmp_path, capsys):
    arguments = [shapes if argument == "SHAPES" else argument for argument in arguments]
    assert run_command(*arguments, "--work-dir", tmp_path) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize("launcher", ["pytorch", "slurm"])
def test_two_ranks_stay_synchronized_if_one_has_no_boxes(launcher, shapes, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    hook = "custom_imports.imports=[mmdet_yolov10,tests.support.rank_probe]"
    options = ["--cfg-options", NO_PLOTS, hook, "default_hooks.probe.type=RankProbe"]
    arguments = [*build_train_arguments(shapes, tmp_path), "--batch-size", 2, *options]
    command = ["-m", "mmdet_yolov10", *map(str, arguments)]
    env = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    if launcher == "pytorch":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        launches = [([*torchrun, *command], {})]
    else:
        variables = [dict(SLURM_PROCID=n, SLURM_LOCALID=n, SLURM_NTASKS="2") for n in "01"]
        launches = [([*command, "--launcher", "slurm"], extra) for extra in variables]
    processes = [subprocess.Popen([sys.executable, *c], env=env | e, cwd=ROOT) for c, e in launches]
    try:
        assert [process.wait(240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["moved"] and (tmp_path / "best.pth").is_file()


def test_non_finite_losses_under_accumulation_stop_the_run(shapes, tmp_path):
    def alternate_loss_weight(runner, data_batch):
        loss = runner.model.bbox_head.criterion.loss_cls
        loss.loss_weight = 0.5 if runner.iter % 2 else torch.inf

    options = {"optim_wrapper.accumulative_counts": 2}
    with pytest.raises(TrainingError, match="4 batches since the last finite step, in epoch 1"):
        build_runner(
            shapes, tmp_path, options=options, hook=alternate_loss_weight, batch_size=1
        ).train()


def test_non_finite_gradients_under_accumulation_stop_the_run(shapes, tmp_path):
    runner = build_runner(shapes, tmp_path, options={"optim_wrapper.accumulative_counts": 2})
    runner.model.backbone.stem.conv.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(TrainingError, match="not finite"):
        runner.train()
    assert not list(tmp_path.glob("*.pth"))
