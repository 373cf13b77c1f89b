"""Prediction through CUDA graphs gives what the CPU backend gives."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mmdet_yolov10 import YOLOv10Inferencer
from mmdet_yolov10.acceleration.cuda import graphs
from mmdet_yolov10.deploy import cuda_backend
from mmdet_yolov10.weights import read_checkpoint, save_checkpoint
from tests.support.common import assert_same_detections, predict_one
from tests.support.masks import assert_same_masks
from yolov10_runtime.errors import WeightsError
from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.media.images import read_image


@pytest.fixture(scope="module")
def images(learned):
    """Images of two padded shapes, interleaved."""
    files = sorted((learned.work_dir.parent / "data/val2017").iterdir())[:21]
    images = [read_image(file)[0] for file in files]
    return [image if index % 3 else image[:44].copy() for index, image in enumerate(images)]


@pytest.fixture(scope="module")
def reference(learned):
    """Opened before `device` makes the CPU stand in for a GPU."""
    options = dict(device="cpu", padding="bucket", score_thr=0.005, max_det=4)
    return {nms: YOLOv10Inferencer(learned.best, "torch", nms=nms, **options) for nms in (0, 1)}


@pytest.fixture(scope="module")
def mask_reference(learned_masks):
    return YOLOv10Inferencer(learned_masks.best, "torch", "cpu", padding="bucket", max_det=4)


def open_inferencer(weights, device, **options):
    options = dict(precision="fp32", score_thr=0.005, max_det=4) | options
    inferencer = YOLOv10Inferencer(weights, "torch", str(device), **options)
    assert isinstance(inferencer.backend, cuda_backend.CudaBackend)
    return inferencer


def count_graphs(inferencer):
    return sum(map(len, inferencer.backend.graphs.values()))


@pytest.mark.parametrize("nms", [False, True])
def test_graphs_give_the_cpus_detections(reference, device, learned, images, nms):
    inferencer = open_inferencer(learned.best, device, nms=nms)
    settings = [{}, dict(classes=[1], score_thr=0.001, max_det=3), dict(multi_label=True), {}]
    for options in settings:
        for image in images[:3]:
            actual, expected = (
                predict_one(i, image, **options) for i in (inferencer, reference[nms])
            )
            assert_same_detections(actual, expected)
    assert count_graphs(inferencer) == 4  # two shapes, with one label and with several


def test_graphs_give_the_cpus_masks(mask_reference, device, learned_masks, images):
    inferencer = open_inferencer(learned_masks.best, device, score_thr=0.25)
    assert_same_masks(list(inferencer.stream(images)), list(mask_reference.stream(images)))
    assert count_graphs(inferencer)


def test_a_list_runs_in_batches_and_keeps_its_order(
    reference, device, learned, images, monkeypatch
):
    inferencer, sizes = open_inferencer(learned.best, device), []
    start = inferencer.backend.start_detection
    monkeypatch.setattr(
        inferencer.backend, "start_detection", lambda *a: (sizes.append(len(a[0])), start(*a))[1]
    )
    for batch_size, expected_sizes in ((None, [7, 14]), (4, [2, 3, 4, 4, 4, 4])):
        sizes.clear()
        results = inferencer(images, batch_size)["predictions"]
        for actual, image in zip(results, images, strict=True):
            assert_same_detections(actual, predict_one(reference[0], image))
        assert sorted(size for size in sizes if size > 1) == expected_sizes  # 1: a second pass
    sizes.clear()
    assert len(list(inferencer.stream(iter(images[:6])))) == 6  # it may be a camera
    assert set(sizes) == {1}


def test_threads_share_one_backend(reference, device, learned, images):
    inferencer = open_inferencer(learned.best, device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: predict_one(inferencer, image), images))
    for actual, image in zip(results, images):
        assert_same_detections(actual, predict_one(reference[0], image))


def test_shapes_past_the_limit_run_eagerly(reference, device, learned, images, monkeypatch):
    monkeypatch.setattr(cuda_backend, "MAX_GRAPHS", 1)
    inferencer = open_inferencer(learned.best, device)
    for image in images[:3]:
        assert_same_detections(predict_one(inferencer, image), predict_one(reference[0], image))
    assert count_graphs(inferencer) == 1


def test_graphs_can_be_switched_off(reference, device, learned, images):
    inferencer = open_inferencer(learned.best, device, cuda_graphs=False)
    assert_same_detections(predict_one(inferencer, images[1]), predict_one(reference[0], images[1]))
    assert count_graphs(inferencer) == 0


def test_a_graph_that_disagrees_is_never_used(
    reference, device, learned, images, monkeypatch, caplog
):
    capture = graphs.GraphPool.capture

    def capture_wrongly(self, function):
        return capture(self, lambda: dict(rows=function()["rows"] + 1))

    monkeypatch.setattr(graphs.GraphPool, "capture", capture_wrongly)
    inferencer = open_inferencer(learned.best, device)
    with caplog.at_level(logging.WARNING, "yolov10_runtime"):
        for image in images[:2]:
            assert_same_detections(predict_one(inferencer, image), predict_one(reference[0], image))
    assert caplog.text.count("without CUDA graphs: it differs") == 1


def test_a_model_that_overflows_fp16_runs_in_fp32(reference, device, learned, images, tmp_path):
    content = read_checkpoint(learned.best).content
    state, prefix = content["state_dict"], "backbone.stage3.downsample.depthwise.norm."
    for name in ("weight", "bias"):  # this layer has no activation, so the next one can undo it
        state[prefix + name] *= 2.0**18
    state["backbone.stage3.csp.entry.conv.weight"] /= 2.0**18
    save_checkpoint(content, tmp_path / "large.pth")
    inferencer = open_inferencer(tmp_path / "large.pth", device, precision="auto")
    assert "float16" in inferencer.backend.description
    for actual, image in zip(inferencer(images[:6], 2)["predictions"], images):
        assert_same_detections(actual, predict_one(reference[0], image))
    assert "float32" in inferencer.backend.description
    with pytest.raises(WeightsError, match="not finite"):
        open_inferencer(tmp_path / "large.pth", device, precision="fp16")(images[0])


@pytest.mark.parametrize(("imgsz", "stride"), [(640, 32), (320, 32), (1280, 64), (96, 32)])
def test_there_are_at_most_five_buckets(imgsz, stride):
    shapes = set()
    for height, width in np.random.default_rng(0).integers(8, 200, (300, 2)):
        image = np.zeros((height, width, 3), np.uint8)
        shape, least = (
            apply_letterbox(image, imgsz, p, stride)[0].shape for p in ("bucket", "margin")
        )
        assert np.greater_equal(shape, least).all() and not shape[0] % stride + shape[1] % stride
        shapes.add(shape[:2])
    assert len(shapes) <= 5
    assert imgsz != 640 or shapes == {(384, 640), (512, 640), (640, 640), (640, 512), (640, 384)}


def test_the_default_is_fp16_with_the_same_objects(gpu, n_weights, photo):
    default, exact = YOLOv10Inferencer(n_weights), YOLOv10Inferencer(n_weights, precision="fp32")
    assert default.backend.description == f"PyTorch on {gpu}, float16"
    actual, expected = (predict_one(i, photo, score_thr=0.5) for i in (default, exact))
    assert_same_detections(actual, expected, tolerance=1e-2)
    assert count_graphs(default) == 1 and torch.cuda.memory_reserved() > 0
