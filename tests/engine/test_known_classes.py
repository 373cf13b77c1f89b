"""Training from weights that already know some or all of the data's classes."""

import pytest

from mmdet_yolov10 import evaluate, train
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import (
    assert_same_weights,
    fine_tune,
    read_log,
    write_relabelled_copy,
)


def test_best_holds_the_initial_weights_if_training_harms(learned, shapes, tmp_path):
    options = {"optim_wrapper.optimizer.lr": 0.1, "default_hooks.report.plots": True}
    run = fine_tune(learned.best, shapes, tmp_path / "run", options, batch_size=4)
    initial, best, last = (
        evaluate(weights, data=shapes, work_dir=tmp_path / "test")["coco/bbox_mAP"]
        for weights in (learned.best, run.best, run.last)
    )
    assert last < initial / 2 and best == pytest.approx(initial, abs=1e-3)
    assert "best.pth holds the initial weights" in read_log(run.work_dir)
    assert (run.work_dir / "history.csv").read_text().splitlines()[1].startswith("0,")


def read_first_update(learned, data, directory, multiplier):
    """Returns the weights after one optimiser step without warm-up."""
    options = {
        "optim_wrapper.paramwise_cfg.custom_keys.cls_towers.lr_mult": multiplier,
        "param_scheduler": [],
    }
    run = fine_tune(learned.best, data, directory, options, epochs=1, batch_size=8)
    return read_checkpoint(run.last).content["ema"]["trained"]


@pytest.mark.parametrize(
    ("names", "raised_rows", "are_towers_raised"),
    [
        (dict(disc="disc", square="square", triangle="triangle"), [], False),
        (dict(disc="disc"), [], False),  # epoch 0 scores well
        (dict(disc="square"), [], True),
        (dict(disc="disc", square="tile"), [1], True),
    ],
)
def test_trained_weights_keep_the_base_rate(
    names, raised_rows, are_towers_raised, learned, shapes, tmp_path
):
    data = write_relabelled_copy(shapes, tmp_path / "data", names)
    plain, raised = (read_first_update(learned, data, tmp_path / str(m), m) for m in (1, 25))
    prefix = "bbox_head.one2many.cls_towers.0"
    rows, hidden = (
        (raised[name] - plain[name]).abs() for name in (f"{prefix}.4.bias", f"{prefix}.3.norm.bias")
    )
    step = 5e-3 - 2e-4  # Adam's first step has the size of the learning rate
    expected = [step * (row in raised_rows) for row in range(len(names))]
    assert rows.tolist() == pytest.approx(expected, rel=0.01, abs=2e-6)
    assert hidden.max() == pytest.approx(step * are_towers_raised, rel=0.01, abs=2e-6)


def test_resuming_keeps_the_known_classes(learned, shapes, tmp_path):
    data = write_relabelled_copy(shapes, tmp_path / "data", dict(disc="disc"))
    run = fine_tune(learned.best, data, tmp_path / "run", batch_size=8)
    flags = dict(resume=run.work_dir / "epoch_1.pth", work_dir=tmp_path / "resumed")
    assert_same_weights(train("yolov10_n_finetune", **flags).last, run.last)


@pytest.mark.parametrize(
    ("lr", "line"),
    [(2e-4, "0.0002, cls_towers 0.005"), (1e-3, "0.001, cls_towers 0.005"), (1e-2, "0.01")],
)
def test_tower_rate_is_limited_and_logged(lr, line, learned, shapes, tmp_path):
    options = {"optim_wrapper.optimizer.lr": lr}
    run = fine_tune(learned.best, shapes, tmp_path, options, epochs=1, batch_size=8)
    assert f"Learning rate: {line}\n" in read_log(run.work_dir)
