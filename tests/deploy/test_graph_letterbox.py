"""The end-to-end graph's letterbox gives the runtime's pixels."""

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from mmdet_yolov10.deploy.end_to_end import EndToEndModel
from mmdet_yolov10.deploy.tracing import trace_module
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.extras import import_extra
from yolov10_runtime.geometry.letterbox import apply_letterbox, scale_and_pad

IMGSZ = 64


class ReturnInput(nn.Module):
    """Replaces the network, and makes its input an output of the graph."""

    def forward(self, pixels):
        return pixels[:, 0, :1, :4], pixels


def compile_graph(runtime, graph):
    module = import_extra(runtime)
    if runtime == "onnxruntime":
        session = module.InferenceSession(graph)
        return lambda images: session.run(None, dict(images=images))
    core = module.Core()
    model = core.compile_model(core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda images: model(images).to_tuple()


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("tile", [None, 96, 320])
def test_graph_letterbox_matches_the_runtime(runtime, tile):
    info = ModelInfo(["a"], [8, 16, 32], IMGSZ, "one2one", tile=tile)
    example = dict(images=torch.zeros(1, 48, 80, 3, dtype=torch.uint8))
    axes = dict(images={0: "batch", 1: "height", 2: "width"})
    graph = trace_module(EndToEndModel(ReturnInput(), info), example, ["boxes", "pixels"], axes)
    run_graph, generator = compile_graph(runtime, graph), np.random.default_rng(0)
    shapes = [(1, 1), (64, 64), (128, 96), (129, 97), (256, 256), (3, 900), (1100, 1030)]
    for shape in shapes + generator.integers(20, 700, (8, 2)).tolist():
        images = generator.integers(0, 256, (2, *shape, 3), np.uint8)
        images[1] = cv2.resize(images[0, :5, :5], shape[::-1])  # contrast that filtering keeps
        # OpenCV rounds by up to 0.5 in each halving, and by up to 1 in the interpolation.
        max_rounding = 1 + 0.5 * max(int(np.log2((tile or max(shape)) / IMGSZ)), 0)
        for image, actual in zip(images, run_graph(images)[1], strict=True):
            expected, _ = (
                scale_and_pad(image, IMGSZ / tile) if tile else apply_letterbox(image, IMGSZ)
            )
            assert np.abs(255 * actual.transpose(1, 2, 0) - expected).max() < max_rounding, shape
