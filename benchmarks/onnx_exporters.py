"""Compares PyTorch's two ONNX exporters on the prediction graphs, in CPU time on one thread."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from mmdet_yolov10.deploy import tracing
from mmdet_yolov10.deploy.graphs import InferenceModel
from yolov10_runtime.extras import import_extra

INPUT_SHAPE = (1, 480, 640, 3)
REPEAT_COUNT = 15


def trace_with_torch_export(module: Any, inputs: dict, outputs: list[str], axes: dict) -> bytes:
    """Replaces `tracing.trace_module`."""
    shapes = [dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in inputs]
    if "pixels" in inputs:
        shapes = [{axis: 32 * torch.export.Dim(f"grid{axis}", min=2, max=500) for axis in (1, 2)}]
    # While tracing, the neck skips a branch on the input's size.
    with torch.no_grad(), patch("mmdet_yolov10.models.neck.torch", wraps=torch) as neck_torch:
        neck_torch.jit.is_tracing.return_value = True
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            dynamic_shapes=shapes,
            verbose=False,
        )
    return program.model_proto.SerializeToString()


def compile_graph(graph: bytes) -> dict[str, Callable]:
    """Returns, for each runtime, a function that runs the feature graph once."""
    pixels = np.random.default_rng(0).integers(0, 256, INPUT_SHAPE, np.uint8)
    onnxruntime, core = import_extra("onnxruntime"), import_extra("openvino").Core()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)
    model = core.read_model(graph)
    model.reshape({0: list(INPUT_SHAPE)})
    config = dict(INFERENCE_NUM_THREADS=1, INFERENCE_PRECISION_HINT="f32", ENABLE_CPU_PINNING=False)
    return {
        "ONNX Runtime": partial(session.run, None, dict(pixels=pixels)),
        "OpenVINO": partial(core.compile_model(model, "CPU", config), pixels),
    }


def measure_cpu_seconds(function: Callable) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    torch.set_num_threads(1)
    model, runs = InferenceModel(parser.parse_args().weights), {}
    for name, trace in (
        ("TorchScript", tracing.trace_module),
        ("torch.export", trace_with_torch_export),
    ):
        start = time.process_time()
        with patch.object(tracing, "trace_module", trace):
            feature_graph, *_ = tracing.trace_split_graphs(model)
        print(f"{name}: tracing takes {time.process_time() - start:.1f} s")
        runs |= {f"{name}, {runtime}": run for runtime, run in compile_graph(feature_graph).items()}
    rounds = [list(map(measure_cpu_seconds, runs.values())) for _ in range(REPEAT_COUNT)]
    for name, seconds in zip(runs, np.min(rounds, axis=0)):
        print(f"{name}: {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
