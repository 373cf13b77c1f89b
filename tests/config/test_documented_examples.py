"""The example configs in docs/mmdetection.md train, and have the documented effect."""

import copy
import json
import re
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmdet_yolov10 import train
from tests.support.common import ROOT, build_quick_flags, build_runner


@pytest.fixture
def write_example(tmp_path):
    def write_config(heading):
        page = (ROOT / "docs/mmdetection.md").read_text("utf-8")
        path = tmp_path / "example.py"
        path.write_text(re.search(rf"### {heading}\n.*?```python\n(.*?)```", page, re.S)[1])
        return path

    return write_config


def test_tensorboard_receives_losses_and_metrics(write_example, shapes, seeded_n, tmp_path):
    flags = build_quick_flags(shapes, tmp_path / "run", epochs=1, weights=seeded_n)
    run = train(write_example("TensorBoard"), **flags)
    (events,) = run.work_dir.rglob("events.out.tfevents.*")
    scalars = EventAccumulator(str(events)).Reload().Tags()["scalars"]
    assert {"loss", "lr", "coco/bbox_mAP"} <= set(scalars)
    assert any(run.work_dir.rglob("scalars.json"))


def test_albumentations_moves_boxes_with_pixels(write_example, shapes, seeded_n, tmp_path):
    albumentations = pytest.importorskip("albumentations")
    data = shutil.copytree(shapes, tmp_path / "data")
    file = data / "annotations/instances_train2017.json"
    coco = json.loads(file.read_text())
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] <= 4]
    file.write_text(json.dumps(coco))  # Albu changes the dtype of a background image's labels
    options = {"default_hooks.epoch.close_mosaic": 1}
    config = write_example("Albumentations")
    runner = build_runner(data, tmp_path / "run", config, options, weights=seeded_n, epochs=3)
    runner.train()
    assert (tmp_path / "run/epoch_3.pth").is_file()

    dataset = runner.train_dataloader.dataset
    load, mosaic, albu, pack = dataset.pipeline.transforms[-4:]  # the epoch hook prepends one
    albu.aug.transforms = [albumentations.VerticalFlip(p=1)]
    results = mosaic(load(dataset.get_data_info(0)))
    samples = [pack(copy.deepcopy(results)), pack(albu(results))]
    assert torch.equal(samples[0]["inputs"].flip(1), samples[1]["inputs"])
    original, flipped = (sample["data_samples"].gt_instances for sample in samples)
    assert original.labels.tolist() == flipped.labels.tolist() != []
    torch.testing.assert_close(flipped.bboxes[:, [3, 1]], 64 - original.bboxes[:, [1, 3]])


def test_multi_scale_training_resizes_images_and_boxes(write_example, shapes, seeded_n, tmp_path):
    options = {"model.data_preprocessor.batch_augments.1.random_size_range": (96, 160)}
    config = write_example("Multi-scale training")
    runner = build_runner(shapes, tmp_path / "run", config, options, weights=seeded_n, epochs=3)
    sizes = set()

    def check_batch(module, args, output):
        for sample, original in zip(output[1], boxes_before):
            expected = original * output[0].shape[-1] / 64
            torch.testing.assert_close(sample.gt_instances.bboxes, expected)
        sizes.add(output[0].shape[-1])

    def record_boxes(module, args):
        boxes_before[:] = [sample.gt_instances.bboxes.clone() for sample in args[1]]

    boxes_before = []
    resize = runner.model.data_preprocessor.batch_augments[1]
    resize.register_forward_pre_hook(record_boxes)
    resize.register_forward_hook(check_batch)
    runner.train()
    assert 64 in sizes and len(sizes) > 2 and sizes <= {64, 96, 128, 160}  # it starts at imgsz
