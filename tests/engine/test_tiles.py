"""Small objects in large images: the tile size is chosen, trained on and stored."""

import numpy as np
import pytest

from mmdet_yolov10 import YOLOv10Inferencer, evaluate, export, load_dataset, resolve, train
from mmdet_yolov10.utils.config_tree import get_imgsz, get_tile
from mmdet_yolov10.weights import read_checkpoint
from tests.datasets.test_splits import write_yolo_dataset
from tests.support.common import assert_same_weights, build_quick_flags, predict_one, read_log
from yolov10_runtime.media.images import read_image

FINETUNE = "yolov10_n_finetune"


def write_squares(root, side=40, shape=(960, 1920), count=5):
    """Write a dataset of grey images with red squares."""
    generator, images, rows = np.random.default_rng(0), {}, {}
    for name in (f"{split}/{n}.png" for split in ("train", "val") for n in range(2)):
        images[name], rows[name] = np.full((*shape, 3), 60, np.uint8), ""
        for column in range(count):
            x, y = column * shape[1] // count, int(generator.integers(shape[0] - side))
            images[name][y : y + side, x : x + side] = (0, 0, 255)
            box = np.divide([x + side / 2, y + side / 2, side, side], shape[::-1] * 2)
            rows[name] += f"0 {' '.join(map(str, box))}\n"
    return write_yolo_dataset(root, images, "square", rows)


@pytest.mark.parametrize(
    ("name", "side", "flags", "expected"),
    [
        (FINETUNE, 40, {}, (320, 640)),
        (FINETUNE, 10, {}, (320, 320)),
        (FINETUNE, 40, dict(imgsz=128), (128, 256)),
        (FINETUNE, 40, dict(tile=800), (640, 800)),
        (FINETUNE, 40, dict(tile="off"), (640, None)),
        (FINETUNE, 60, {}, (640, None)),
        ("yolov10_n_coco", 40, {}, (640, None)),
    ],
)
def test_the_scale_follows_the_labels(name, side, flags, expected, seeded_n, tmp_path):
    flags = dict(
        flags, data=write_squares(tmp_path / "data", side), weights=seeded_n, work_dir=tmp_path
    )
    cfg = resolve(name, "train", **flags)
    for stage in ("train", "val", "test"):
        assert (get_imgsz(cfg, stage) or 640, get_tile(cfg, stage)) == expected
    assert resolve(cfg, "train").to_dict() == cfg.to_dict()


@pytest.mark.parametrize("cache_mb", [0, 100])
def test_tiles_have_a_box_for_each_visible_object(cache_mb, tmp_path):
    np.random.seed(0)
    loader = dict(type="YOLOv10LoadImage", imgsz=128, tile=256, cache_mb=cache_mb)
    dataset, counts = load_dataset(write_squares(tmp_path), "train", [loader]), []
    assert len(dataset) == 2 * 18  # 0.65 of the 28 tiles that cover an image
    for sample in (dataset[index % 36] for index in range(100)):
        is_red = sample["img"][..., 2] > 160
        for instance in sample["instances"]:
            x1, y1, x2, y2 = np.round(instance["bbox"]).astype(int)
            assert is_red[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all() and max(x2 - x1, y2 - y1) <= 21
            is_red[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
        assert is_red.sum() < 2 * 0.35 * 20**2  # only small fragments are unlabelled
        counts.append(len(sample["instances"]))
    assert 0.6 < np.mean(np.array(counts) > 0) < 0.95


def test_checkpoints_and_exports_keep_the_scale(learned, tmp_path, monkeypatch):
    data = write_squares(tmp_path / "data", side=44, shape=(256, 768))
    options = {"model.backbone.widen_factor": 0.125, "model.bbox_head.box_channels": 32}
    flags = build_quick_flags(
        data, tmp_path / "run", options, weights=learned.best, epochs=12, imgsz=96
    )
    run = train(FINETUNE, **dict(flags, tile=192))
    best, expected = run.best, run.metrics["coco/bbox_mAP_50"]
    assert (read_checkpoint(best).tile, expected > 0.8) == (192, True), read_log(run.work_dir)

    def evaluate_ap50(weights, **extra_flags):
        cfg_options = {
            "default_hooks.report.plots": False,
            **(options if "config" in extra_flags else {}),
        }
        metrics = evaluate(
            weights, data=data, work_dir=tmp_path, cfg_options=cfg_options, **extra_flags
        )
        return metrics["coco/bbox_mAP_50"]

    assert (
        evaluate_ap50(best)
        == evaluate_ap50(best, config=FINETUNE)
        == expected
        > evaluate_ap50(best, tile="off") + 0.3
    )
    image = read_image(data / "images/val/0.png")[0]
    torch_inferencer = YOLOv10Inferencer(best, "torch")
    expected_boxes = np.array(
        predict_one(torch_inferencer, image, max_det=1, score_thr=0.01)["bboxes"]
    )
    for name, extra_flags in dict(
        fixed={}, dynamic=dict(dynamic=True), whole=dict(end_to_end=True)
    ).items():
        file = export(best, out=tmp_path / f"{name}.onnx", **extra_flags)
        assert evaluate_ap50(file) == pytest.approx(expected, abs=0.15 if name == "fixed" else 0.01)
        actual_boxes = np.array(
            predict_one(YOLOv10Inferencer(file), image, score_thr=0.01)["bboxes"]
        )
        assert np.abs(actual_boxes - expected_boxes).max(1).min() < (8 if name == "fixed" else 0.5)
    monkeypatch.setattr("mmdet_yolov10.models.detector.ONE_PASS_PIXELS", 0)
    monkeypatch.setattr("mmdet_yolov10.models.detector.TILE_SIDE", 160)
    assert evaluate_ap50(best) == pytest.approx(expected, abs=0.15)


def test_training_on_tiles_resumes_exactly(tmp_path):
    data = write_squares(tmp_path / "data", shape=(256, 512))
    options = {"default_hooks.checkpoint.max_keep_ckpts": -1}
    run = train("yolov10_n_coco", **build_quick_flags(data, tmp_path / "a", options, tile=128))
    resumed_run = train(
        "yolov10_n_coco", resume=tmp_path / "a/epoch_1.pth", work_dir=tmp_path / "b"
    )
    assert_same_weights(run.last, resumed_run.last)
