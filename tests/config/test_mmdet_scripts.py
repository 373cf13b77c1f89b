"""Scripts that edit a Config and build a runner from it, as MMDetection's do."""

import copy
import json
import pickle

import pytest
from mmengine.config import Config

from mmdet_yolov10 import evaluate, resolve
from mmdet_yolov10.utils.config_tree import STAGES, get_imgsz, get_tile
from mmdet_yolov10.weights import read_checkpoint, save_checkpoint
from tests.support.common import load_shipped_config, run_python, write_child_config

MMDET_SCRIPT = """
from mmdet_yolov10.cli import main
assert main({train!r}) == 0 and main({test!r}) == 0
"""


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda cfg: pickle.loads(pickle.dumps(cfg))]
)
def test_an_edit_overrides_the_shorthand_without_the_file(duplicate, tmp_path):
    path = write_child_config(tmp_path, "yolov10_n_coco", "epochs = 5\nbatch_size = 3")
    cfg = Config.fromfile(path)
    path.unlink()
    cfg.train_cfg.max_epochs = 2
    resolved = resolve(duplicate(cfg))
    assert (resolved.train_cfg.max_epochs, resolved.train_dataloader.batch_size) == (2, 3)
    assert resolve(cfg, epochs=4).train_cfg.max_epochs == 4
    resolved.batch_size = 7
    assert resolve(resolved).train_dataloader.batch_size == 7


def test_resume_without_a_checkpoint_keeps_the_initial_weights(shapes, seeded_n, tmp_path):
    path = write_child_config(tmp_path, "yolov10_n_finetune", f"load_from = {seeded_n!r}")
    cfg = Config.fromfile(path)
    cfg.update(resume=True, load_from=None, work_dir=str(tmp_path / "run"), data=str(shapes))
    resolved = resolve(cfg)
    assert (resolved.resume, resolved.load_from) == (False, seeded_n)


@pytest.mark.parametrize("has_training_data", [True, False])
def test_without_a_task_trained_weights_keep_their_scale(
    has_training_data, learned, shapes, tmp_path
):
    content = read_checkpoint(learned.best).content
    content["meta"]["yolov10"]["tile"] = 48
    save_checkpoint(content, weights := tmp_path / "tiled.pth")
    cfg = load_shipped_config("yolov10_n_finetune", load_from=str(weights))
    cfg.test_dataloader.dataset.data_root = str(shapes)
    if has_training_data:
        cfg.data = str(shapes)
    resolved = resolve(cfg)
    assert {(get_imgsz(resolved, s), get_tile(resolved, s)) for s in STAGES} == {(96, 48)}
    assert resolved.model.bbox_head.num_classes == 3


def test_mmdets_train_and_test_scripts(learned, shapes, tmp_path):
    text = f"""
    data, weights, epochs, batch_size = {str(shapes)!r}, {str(learned.best)!r}, 9, 4
    model = dict(backbone=dict(widen_factor=0.125), bbox_head=dict(box_channels=32))
    default_hooks = dict(report=dict(plots=False))
    """
    config, run = str(write_child_config(tmp_path, "yolov10_n_coco", text)), tmp_path / "run"
    options = ["--cfg-options", "train_cfg.max_epochs=1", "optim_wrapper.optimizer.lr=0"]
    train = ["mmdet", "train", config, f"--work-dir={run}", *options]
    test = ["mmdet", "test", config, str(run / "best.pth"), f"--work-dir={tmp_path / 'test'}"]
    result = run_python(MMDET_SCRIPT.format(train=train, test=test))
    assert result.returncode == 0, result.stderr
    assert [path.name for path in run.glob("epoch_*.pth")] == ["epoch_1.pth"]
    expected = evaluate(run / "best.pth", work_dir=tmp_path / "expected")
    assert json.loads((tmp_path / "test/metrics.json").read_text()) == pytest.approx(expected)
    assert expected["coco/bbox_mAP"] > 0.3
