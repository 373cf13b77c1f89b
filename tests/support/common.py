"""Helpers that several test files share."""

import functools
import json
import shutil
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.structures import InstanceData

from mmdet_yolov10 import config_path, resolve, train
from mmdet_yolov10.cli import main
from mmdet_yolov10.engine import YOLOv10Runner
from mmdet_yolov10.evaluation import YOLOv10Metric
from mmdet_yolov10.models.build import build_model
from mmdet_yolov10.weights import read_checkpoint
from yolov10_runtime.backends import open_vino
from yolov10_runtime.extras import has_extra, import_extra

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests" / "reference"
SCALES = "nsmblx"
needs_onnxruntime = pytest.mark.skipif(
    not has_extra("onnxruntime"), reason="onnxruntime has no build for Python 3.15"
)


def create_generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def load_shipped_config(name="yolov10_n_coco", **options):
    cfg = Config.fromfile(config_path(name))
    cfg.merge_from_dict(options)
    return cfg


def build_detector(name="yolov10_n_coco", **options):
    return build_model(load_shipped_config(name, **options).model)


@functools.cache
def load_official_shapes():
    return json.loads((REFERENCE / "official_tensors.json").read_text())


def generate_official_state(scale):
    state = {}
    for name, shape in load_official_shapes()[scale].items():
        if "num_batches_tracked" in name or "dfl" in name:
            values = np.zeros(shape)
        elif len(shape) == 4:
            values = create_generator(name).standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        elif name.endswith(("bn.weight", "running_var")):
            values = create_generator(name).uniform(0.8, 1.2, shape)
        else:
            values = create_generator(name).uniform(-0.2, 0.2, shape)
        state[name] = torch.tensor(values, dtype=torch.long if not shape else torch.float32)
    return state


def build_instances(rows):
    """Returns InstanceData from [x1, y1, x2, y2, class] rows."""
    table = torch.tensor(np.array(rows), dtype=torch.float32).reshape(-1, 5)
    return InstanceData(bboxes=table[:, :4], labels=table[:, 4].long())


def build_batch(rows_per_image, height=64, width=96, seed=0):
    generator = torch.Generator().manual_seed(seed)
    images, samples = [], []
    for rows in rows_per_image:
        images.append(
            torch.randint(256, (3, height, width), dtype=torch.uint8, generator=generator)
        )
        meta = dict(ori_shape=(height, width), img_shape=(height, width), scale_factor=(1.0, 1.0))
        samples.append(DetDataSample(gt_instances=build_instances(rows), metainfo=meta))
    return dict(inputs=images, data_samples=samples)


def generate_boxes(generator, count, width, height, max_size=None):
    corner = generator.uniform(0, (width - 2, height - 2), (count, 2))
    size = generator.uniform(1, max_size or max(width, height) / 2, (count, 2))
    return np.concatenate([corner, np.minimum(corner + size, (width, height))], 1)


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def build_train_arguments(data, work_dir, epochs=2, name="yolov10_n_coco"):
    flags = ["--imgsz", 64, "--batch-size", 4, "--epochs", epochs]
    return ["train", name, "--data", data, "--work-dir", work_dir, *flags]


NO_PLOTS = "default_hooks.report.plots=False"


def list_boxes(dataset):
    """Returns sorted [class name, x1, y1, x2, y2] rows, to 0.01 px."""
    labels = dataset.labels
    rows = zip(labels.labels, labels.boxes.round(2).tolist())
    return sorted([labels.classes[label], *box] for label, box in rows)


def build_scored_sample(boxes, scores, labels, ground_truth, image_id=0):
    predictions = dict(
        bboxes=torch.tensor(np.reshape(boxes, (-1, 4)), dtype=torch.float32),
        scores=torch.tensor(scores, dtype=torch.float32),
        labels=torch.as_tensor(labels).long(),
    )
    return dict(pred_instances=predictions, instances=ground_truth, img_id=image_id)


def compute_metrics(samples, classes, metric=None):
    metric = metric or YOLOv10Metric()
    metric.dataset_meta = dict(classes=tuple(classes))
    metric.process(None, samples)
    return metric.evaluate(len(samples))


def compute_perfect_ap(dataset):
    samples = []
    for ground_truth in (
        dataset.get_data_info(index)["instances"] for index in range(len(dataset))
    ):
        boxes, labels = (
            [instance[key] for instance in ground_truth] for key in ("bbox", "bbox_label")
        )
        samples.append(build_scored_sample(boxes, [1.0] * len(ground_truth), labels, ground_truth))
    return compute_metrics(samples, dataset.metainfo["classes"])["coco/bbox_mAP"]


def predict_one(inferencer, image, **options):
    return inferencer(image, **options)["predictions"][0]


def assert_same_detections(actual, expected, tolerance=1e-3):
    """Scores to `tolerance`, and boxes to 100 times that, in pixels."""
    assert actual["labels"] == expected["labels"] != []
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=tolerance)
    np.testing.assert_allclose(actual["bboxes"], expected["bboxes"], atol=100 * tolerance)


def load_onnx_graph(path):
    """A function from `images` to the graph's outputs, in whichever runtime is installed."""
    if has_extra("onnxruntime"):
        session = import_extra("onnxruntime").InferenceSession(path)
        return lambda images: session.run(None, dict(images=images))
    model = open_vino._get_core().compile_model(path, "CPU", dict(INFERENCE_PRECISION_HINT="f32"))
    return lambda images: model(images).to_tuple()


def run_python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})


def write_child_config(directory, base, text, name="child"):
    """Writes a config file that inherits a shipped one."""
    path = directory / f"{name}.py"
    inherit = f"_base_ = __import__('mmdet_yolov10').config_path({base!r})\n"
    path.write_text(inherit + textwrap.dedent(text))
    return path


def build_quick_flags(data, work_dir, options=None, **flags):
    """Returns `train` keywords for a two-epoch run at 64 px."""
    options = {"default_hooks.report.plots": False, **(options or {})}
    defaults = dict(imgsz=64, batch_size=4, epochs=2, amp=False)
    return dict(defaults, data=data, work_dir=work_dir, cfg_options=options) | flags


def build_runner(data, work_dir, name="yolov10_n_coco", options=None, hook=None, **flags):
    """A runner whose `hook` is called with it, and with the batch, after every iteration."""
    runner = YOLOv10Runner.from_resolved(
        resolve(name, "train", **build_quick_flags(data, work_dir, options, **flags))
    )
    if hook:

        def call(self, runner, batch_idx, data_batch=None, outputs=None):
            hook(runner, data_batch)

        runner.register_hook(type("Probe", (Hook,), {"after_train_iter": call})(), "LOWEST")
    return runner


def read_log(work_dir):
    return "".join(path.read_text() for path in sorted(Path(work_dir).glob("*/*.log")))


def assert_same_weights(first, second):
    a, b = (read_checkpoint(path).content for path in (first, second))
    torch.testing.assert_close(a["state_dict"], b["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(a["ema"], b["ema"], rtol=0, atol=0)


def write_relabelled_copy(source, directory, names):
    """Copies generated shapes, with only the classes in `names`, which maps them to new names."""
    shutil.copytree(source, directory)
    for file in directory.glob("annotations/*.json"):
        coco = json.loads(file.read_text())
        categories = [c for c in coco["categories"] if c["name"] in names]
        coco["categories"] = [dict(c, name=names[c["name"]]) for c in categories]
        ids = {category["id"] for category in categories}
        coco["annotations"] = [box for box in coco["annotations"] if box["category_id"] in ids]
        file.write_text(json.dumps(coco))
    return directory


# The architecture of the `learned` fixture.
NARROW_MODEL = {"model.backbone.widen_factor": 0.125, "model.bbox_head.box_channels": 32}


def fine_tune(weights, data, work_dir, options=None, **flags):
    """Returns the Run of a short fine-tune of the `learned` fixture's architecture."""
    flags = dict(weights=weights, imgsz=96, batch_size=16) | flags
    options = NARROW_MODEL | (options or {})
    return train("yolov10_n_finetune", **build_quick_flags(data, work_dir, options, **flags))
