import json

import pytest
import torch

from mmdet_yolov10 import evaluate, resolve, train
from mmdet_yolov10.datasets.synthetic import write_shapes
from mmdet_yolov10.utils.config_tree import get_dataset_configs, get_tile
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import (
    assert_same_weights,
    build_batch,
    build_detector,
    build_quick_flags,
    build_runner,
    fine_tune,
    read_log,
    write_relabelled_copy,
)
from yolov10_runtime.errors import ConfigError


@pytest.fixture(scope="module")
def parts(shapes, tmp_path_factory):
    """Two datasets of the same images, each of which leaves some shapes unlabelled."""
    directory = tmp_path_factory.mktemp("parts")
    names = dict(round=dict(disc="disc"), angular=dict(square="square", disc="Disc"))
    return [write_relabelled_copy(shapes, directory / name, names[name]) for name in names]


@pytest.fixture(scope="module")
def joined(learned, parts, tmp_path_factory):
    return fine_tune(learned.best, parts, tmp_path_factory.mktemp("joined"), batch_size=8)


def test_classes_are_united_and_each_dataset_is_reported(joined, parts, tmp_path):
    assert read_checkpoint(joined.best).classes == ("disc", "square")
    for part in parts:
        alone = evaluate(joined.best, data=part, work_dir=tmp_path)["coco/bbox_mAP"]
        assert joined.metrics[f"coco/{part.name}/bbox_mAP"] == pytest.approx(alone) and alone > 0.5
    # The squares that `round` does not label are no false positives.
    assert joined.metrics["coco/bbox_mAP"] > 0.95 * joined.metrics["coco/angular/bbox_mAP"]
    assert evaluate(joined.best, work_dir=tmp_path) == pytest.approx(joined.metrics)
    assert "AP50   round angular" in read_log(joined.work_dir)


def test_resuming_with_the_same_flags_is_exact(joined, parts, tmp_path):
    flags = dict(resume=joined.work_dir / "epoch_1.pth", data=parts, work_dir=tmp_path)
    assert_same_weights(train("yolov10_n_finetune", **flags).last, joined.last)


def test_samples_carry_their_unlisted_classes(parts, tmp_path):
    dataset = build_runner(parts, tmp_path).train_dataloader.dataset
    labels = [dataset[index]["data_samples"].get("unlisted_labels") for index in (0, -1)]
    assert labels == [(1,), None]


@pytest.mark.parametrize("loss", [None, dict(type="QualityFocalLoss", use_sigmoid=True)])
def test_unlisted_class_has_no_gradient_on_that_image_only(loss):
    torch.manual_seed(0)
    model = build_detector(**{"model.bbox_head.num_classes": 3, "model.bbox_head.loss_cls": loss})
    data = model.data_preprocessor(build_batch([[[8, 8, 56, 50, 0]], [[4, 4, 40, 40, 0]]]), True)
    outputs, targets = model(data["inputs"]), [s.gt_instances for s in data["data_samples"]]
    logits = [level for output in outputs for level in output.cls_logits]
    expected, actual = (
        torch.autograd.grad(
            sum(model.bbox_head.loss_by_feat(outputs, targets, unlisted).values()), logits
        )
        for unlisted in ([(), ()], [(0, 2), ()])  # a class with a box is never ignored
    )
    for expected_level, actual_level in zip(expected, actual):
        assert expected_level[0, 2].all()
        expected_level[0, 2] = 0
        torch.testing.assert_close(actual_level, expected_level, rtol=1e-6, atol=0)


def test_leak_between_two_datasets_is_reported(shapes, tmp_path):
    other = write_shapes(tmp_path / "other", train=4, val=0, width=96, height=64)
    (other / "train2017/000001.jpg").write_bytes((shapes / "val2017/000001.jpg").read_bytes())
    run = train("yolov10_n_coco", **build_quick_flags([shapes, other], tmp_path / "run", epochs=1))
    assert f"{shapes}/val2017/000001.jpg ({other}/train2017/000001.jpg)" in read_log(run.work_dir)


def test_tiling_is_decided_for_each_dataset(shapes, seeded_n, tmp_path):
    tiny = write_shapes(tmp_path / "tiny", train=16, val=2, width=512, height=512)
    for file in tiny.glob("annotations/*.json"):
        coco = json.loads(file.read_text())
        for box in coco["annotations"]:
            box.update(bbox=[*box["bbox"][:2], 12, 12], area=144, segmentation=[])
        file.write_text(json.dumps(coco))
    flags = build_quick_flags(
        [shapes, tiny], tmp_path / "run", weights=seeded_n, imgsz=96, epochs=1
    )
    cfg = resolve("yolov10_n_finetune", "train", **flags)
    tiles = [
        [get_tile({f"{stage}_dataloader": d}, stage) for d in get_dataset_configs(cfg, stage)]
        for stage in ("train", "val", "test")
    ]
    assert tiles[0][0] is None and tiles[0][1] < 256 and tiles[0] == tiles[1] == tiles[2]
    run = train(cfg)
    checkpoint = read_checkpoint(run.best)
    assert (checkpoint.tile, checkpoint.whole_image_pass) == (tiles[0][1], True)
    assert evaluate(run.best, work_dir=tmp_path / "test") == pytest.approx(run.metrics)


def test_other_heads_warn_that_unlisted_classes_are_background(parts, capsys):
    resolve("yolov10_n_rtmdet_head", "train", data=parts)
    assert "they train as background" in capsys.readouterr().out


def test_a_repeated_dataset_is_rejected(shapes):
    with pytest.raises(ConfigError, match="one dataset twice"):
        resolve("yolov10_n_coco", "train", data=[shapes, shapes / "."])
