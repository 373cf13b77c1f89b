"""Traces the inference modules to ONNX."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from yolov10_runtime.backends import GRAPH_BACKENDS, BackendOptions
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.backends.parity import create_probe_image, validate_parity
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.extras import import_extra

from .graphs import BoxTowerGraph, FeatureGraph, InferenceModel
from .pytorch import TorchBackend, limit_threads_after_fork

OPSET = 17
Axes = dict[str, dict[int, str]]


def trace_module(
    module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], axes: Axes
) -> bytes:
    """Returns `module` as a serialised ONNX graph.

    Args:
        module: it is switched to evaluation mode.
        inputs: example tensors by input name, in argument order.
        outputs: the output names.
        axes: the names of dynamic dimensions, by tensor name and dimension index.
    """
    import_extra("onnx")
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=OPSET,
            # The newer exporter's graphs are no faster, and it would add 15 s to the first
            # prediction: see benchmarks/onnx_exporters.py.
            dynamo=False,
        )
    return buffer.getvalue()


def trace_split_graphs(network: InferenceModel) -> list[bytes]:
    """Returns the serialised dynamic-shape graphs of the body and then of each box tower.

    Raises:
        ConfigError: if the towers cannot run on patches, as with GroupNorm.
    """
    if not network.branch.box_towers[0].is_local:
        raise ConfigError(
            "This head's normalisation uses the whole feature map, so it cannot run on patches. "
            "Use the torch backend, or export to ONNX."
        )

    def trace_dynamic(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> bytes:
        names = (*inputs, *outputs)
        axes = {name: dict(enumerate(f"{name}_{axis}" for axis in "nhw")) for name in names}
        return trace_module(module, inputs, outputs, axes)

    stride, levels = network.info.stride, range(len(network.info.strides))
    pixels = torch.zeros(1, 2 * stride, 3 * stride, 3, dtype=torch.uint8)
    outputs = [f"{kind}{level}" for kind in ("logits", "features") for level in levels]
    outputs += ["prototypes"] * network.info.has_masks
    graphs = [trace_dynamic(FeatureGraph(network), dict(pixels=pixels), outputs)]
    for level in levels:
        channels = network.branch.box_towers[level][0].conv.in_channels
        inputs = dict(patches=torch.zeros(2, 5, 5, channels), inside=torch.ones(2, 3, 3, 1))
        graphs.append(trace_dynamic(BoxTowerGraph(network, level), inputs, ["distances"]))
    return graphs


def write_graphs(weights: Path, runtime: str, options: BackendOptions, file: Path) -> ModelInfo:
    """Writes a model's split graphs, and verifies them against PyTorch.

    Args:
        weights: a local weights file.
        runtime: the backend that runs the verification.
        options: supplies the branch and the config.
        file: the body graph's path. The towers are written beside it.

    Returns:
        The model's metadata.

    Raises:
        WeightsError: if the graphs do not reproduce PyTorch.
    """
    limit_threads_after_fork()
    network = InferenceModel(weights, options.branch, options.config)
    info = network.info
    for path, graph in zip([file, *info.get_tower_files(file)], trace_split_graphs(network)):
        path.write_bytes(graph)
    backend = GRAPH_BACKENDS[runtime](file, replace(options, precision="fp32", device="cpu"), info)
    reference = TorchBackend(network, torch.device("cpu"), BackendOptions())
    images = [create_probe_image(4 * info.stride, 5 * info.stride)]  # not the size that was traced
    validate_parity(backend, reference, images, 1e-3)
    return info
