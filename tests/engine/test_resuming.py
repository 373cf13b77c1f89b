"""A resumed run keeps its own config, and a run that does not start changes nothing."""

import shutil

import pytest

from mmdet_yolov10 import evaluate, train
from mmdet_yolov10.datasets.synthetic import write_shapes
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import (
    assert_same_weights,
    build_quick_flags,
    build_runner,
    read_log,
    run_command,
    write_child_config,
)
from yolov10_runtime.errors import WeightsError

FINETUNE = "yolov10_n_finetune"


class SimulatedCrashError(Exception):
    pass


def train_until_crash(iteration, *args, **kwargs):
    def crash(runner, data_batch):
        if runner.iter == iteration:
            raise SimulatedCrashError

    with pytest.raises(SimulatedCrashError):
        build_runner(*args, hook=crash, **kwargs).train()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_resume_without_flags_keeps_the_runs_options(shapes, seeded_n, tmp_path):
    options = {
        "optim_wrapper.optimizer.lr": 1e-5,
        "default_hooks.checkpoint.max_keep_ckpts": -1,
        "model.backbone.frozen_stages": -1,
    }
    flags = dict(weights=seeded_n, epochs=5)
    uninterrupted = train(
        FINETUNE, **build_quick_flags(shapes, tmp_path / "uninterrupted", options, **flags)
    )
    train_until_crash(4, shapes, tmp_path / "run", FINETUNE, options, **flags)
    dumped = (tmp_path / f"run/{FINETUNE}.py").read_text()
    assert run_command("train", FINETUNE, "--work-dir", tmp_path / "run", "--resume") == 0
    assert_same_weights(uninterrupted.last, tmp_path / "run/epoch_5.pth")
    assert len(list(tmp_path.glob("run/epoch_*.pth"))) == 5
    assert (tmp_path / f"run/{FINETUNE}.py").read_text() == dumped


def test_a_run_without_a_checkpoint_restarts_with_its_config(shapes, seeded_n, tmp_path):
    uninterrupted = train(
        FINETUNE, **build_quick_flags(shapes, tmp_path / "uninterrupted", weights=seeded_n)
    )
    train_until_crash(0, shapes, tmp_path / "run", FINETUNE, weights=seeded_n)
    assert_same_weights(
        uninterrupted.last, train(FINETUNE, work_dir=tmp_path / "run", resume=True).last
    )


def test_flags_are_restored_from_a_checkpoint_without_its_directory(shapes, tmp_path):
    uninterrupted = train(
        "yolov10_n_coco", **build_quick_flags(shapes, tmp_path / "uninterrupted", seed=5)
    )
    (tmp_path / "moved").mkdir()
    moved_checkpoint = shutil.copy(tmp_path / "uninterrupted/epoch_1.pth", tmp_path / "moved")
    resumed = train("yolov10_n_coco", resume=moved_checkpoint, work_dir=tmp_path / "run")
    assert_same_weights(uninterrupted.last, resumed.last)
    assert "Repeat the run's --cfg-options" in read_log(resumed.work_dir)


def test_resuming_on_other_data_reevaluates_the_best_checkpoint(learned, tmp_path):
    directory = shutil.copytree(learned.work_dir, tmp_path / "run")
    other_data = write_shapes(tmp_path / "other", train=16, val=8, width=640, height=48)
    resumed = train("yolov10_n_demo", work_dir=directory, resume=True, data=other_data)
    score = evaluate(resumed.best, data=other_data, work_dir=tmp_path)["coco/bbox_mAP"]
    assert read_checkpoint(resumed.best).meta["best"]["score"] == pytest.approx(score, abs=1e-6)
    assert resumed.metrics["coco/bbox_mAP"] == pytest.approx(score, abs=1e-6)
    assert score < learned.metrics["coco/bbox_mAP"] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_dataloader.dataset.metainfo.classes": ("disc",)}, "other classes"),
        ({"model.backbone.frozen_stages": 2}, "other parameter groups"),
        ({"model.neck.deepen_factor": 1.0}, "does not fit"),
    ],
)
def test_a_rejected_resume_changes_no_file(options, message, shapes, tmp_path):
    train("yolov10_n_coco", **build_quick_flags(shapes, tmp_path, epochs=1))
    before = read_files(tmp_path)
    with pytest.raises(WeightsError, match=message):
        train("yolov10_n_coco", work_dir=tmp_path, resume=True, epochs=2, cfg_options=options)
    with pytest.raises(WeightsError, match="no optimiser state"):
        train("yolov10_n_coco", work_dir=tmp_path, resume=tmp_path / "best.pth")
    assert read_files(tmp_path) == before


def test_a_second_launch_without_a_checkpoint_does_not_hide_the_first(shapes, tmp_path):
    train_until_crash(2, shapes, tmp_path)
    before = read_files(tmp_path)
    train_until_crash(0, shapes, tmp_path, imgsz=96)
    assert read_files(tmp_path) == before and "imgsz=96" in read_log(tmp_path / "run2")
    resumed = train("yolov10_n_coco", work_dir=tmp_path, resume=True)
    assert resumed.last == tmp_path / "epoch_2.pth" and "resumed epoch: 1" in read_log(tmp_path)


def test_resume_in_the_config_never_resumes_the_initial_weights(shapes, seeded_n, tmp_path):
    text = f"weights = {seeded_n!r}\nresume = True"
    path = write_child_config(tmp_path, FINETUNE, text)
    for epochs in (1, 2):
        run = train(path, **build_quick_flags(shapes, tmp_path, epochs=epochs))
    assert run.last == tmp_path / "epoch_2.pth"
    assert "Transferred from" in read_log(tmp_path) and "resumed epoch: 1" in read_log(tmp_path)
    assert path.read_text().endswith(text)  # the dump has taken another name
