"""The plugin in child processes, across CPU ranks, and at interpreter exit."""

import importlib.util
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from mmengine.config import Config
from torch import nn

from mmdet_yolov10.utils.distributed import wrap_cpu_model
from tests.support.common import (
    NO_PLOTS,
    build_train_arguments,
    run_command,
    run_python,
    write_child_config,
)

RANK_BATCH_SIZES = (2, 3)
needs_fork_server = pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")


def test_a_builtin_dataset_trains_with_spawned_workers(shapes, tmp_path):
    config = write_child_config(
        tmp_path,
        "yolov10_n_coco",
        f"""
        env_cfg = dict(mp_cfg=dict(mp_start_method="spawn"))
        val_cfg = val_dataloader = val_evaluator = None
        test_cfg = test_dataloader = test_evaluator = None
        model = dict(backbone=dict(widen_factor=0.125), bbox_head=dict(num_classes=3))
        train_dataloader = dict(
            batch_size=4,
            num_workers=1,
            dataset=dict(
                _delete_=True,
                type="CocoDataset",
                ann_file={str(shapes / "annotations/instances_train2017.json")!r},
                data_prefix=dict(img={str(shapes / "train2017")!r}),
                metainfo=dict(classes=("disc", "square", "triangle")),
                pipeline=[
                    dict(type="LoadImageFromFile"),
                    dict(type="LoadAnnotations"),
                    dict(type="PackDetInputs"),
                ],
            ),
        )
        """,
    )
    arguments = ["train", str(config), "--epochs=1", f"--work-dir={tmp_path / 'run'}"]
    result = run_python(f"from yolov10_runtime.cli.command import main; exit(main({arguments!r}))")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "run/epoch_1.pth").is_file()
    assert "nanobind" not in result.stderr and "forkserver" not in result.stderr


def test_a_spawned_process_imports_the_plugin_only_with_mmdet():
    is_imported = "'mmdet_yolov10' in __import__('sys').modules"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert not pool.submit(eval, is_imported).result(timeout=120)
        pool.submit(exec, "from mmdet.evaluation import eval_map").result(timeout=300)
        assert pool.submit(eval, is_imported).result(timeout=120)


def test_an_error_is_the_last_line_of_a_command():
    result = run_python(
        "from yolov10_runtime.cli.command import main; main(['train', 'missing.py'])"
    )
    assert result.stderr.splitlines()[-1].startswith("error: ") and "nanobind" not in result.stderr


@pytest.mark.skipif(importlib.util.find_spec("seaborn"), reason="seaborn is installed")
def test_a_missing_package_of_an_mmdet_script_is_named(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    assert run_command("mmdet", "analyze_logs", "plot_curve", "log.json") == 1
    assert "analyze_logs.py needs the package seaborn" in capsys.readouterr().err


def run_rank(rank, store, function, arguments):
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    function(*arguments)


def run_in_two_ranks(tmp_path, function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that torch is imported once
    processes = [
        context.Process(target=run_rank, args=(rank, tmp_path / "store", function, arguments))
        for rank in (0, 1)
    ]
    with ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.kill)
        for process in processes:
            process.join(timeout=240)
        assert [process.exitcode for process in processes] == [0, 0]


def build_conv_with_norm(norm_class, momentum):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), norm_class(4, momentum=momentum))
    nn.init.normal_(model[1].weight)
    nn.init.normal_(model[1].bias)
    return model


def assert_rank_matches_one_large_batch(norm_class, momentum, settings, wrapper_cfg):
    reference = build_conv_with_norm(nn.BatchNorm2d, momentum)
    images, output_weights = torch.randn(5, 3, 4, 6), torch.randn(5, 4, 4, 6)
    images[:2] += 3  # the ranks' own statistics differ
    expected = reference(images)
    (expected * output_weights).sum().backward()
    model = build_conv_with_norm(norm_class, momentum)
    wrapped = wrap_cpu_model(model, wrapper_cfg, Config(settings))
    rows = torch.arange(5).split(RANK_BATCH_SIZES)[dist.get_rank()]
    actual = wrapped(images[rows])
    (2 * actual * output_weights[rows]).sum().backward()  # DDP averages the gradients
    torch.testing.assert_close(actual, expected[rows])
    torch.testing.assert_close(wrapped.module.state_dict(), reference.state_dict())
    gradients = ([p.grad for p in module.parameters()] for module in (wrapped, reference))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(wrapped.eval()(images), reference.eval()(images))


@needs_fork_server
@pytest.mark.parametrize(
    "arguments",
    [
        (nn.SyncBatchNorm, 0.03, {}, None),
        (nn.BatchNorm2d, None, dict(sync_bn="torch"), dict(broadcast_buffers=False)),
    ],
)
def test_sync_batch_norm_on_cpus_equals_one_large_batch(arguments, tmp_path):
    run_in_two_ranks(tmp_path, assert_rank_matches_one_large_batch, *arguments)


@needs_fork_server
def test_a_model_with_sync_batch_norm_trains_on_two_cpu_ranks(shapes, tmp_path):
    options = [f"model.{part}.norm_cfg.type=SyncBN" for part in ("backbone", "neck", "bbox_head")]
    options += [NO_PLOTS, "model.backbone.widen_factor=0.125"]
    arguments = [*build_train_arguments(shapes, tmp_path / "run", epochs=1), "--launcher=pytorch"]
    run_in_two_ranks(tmp_path, run_command, *arguments, "--device=cpu", "--cfg-options", *options)
    assert (tmp_path / "run/best.pth").is_file()
