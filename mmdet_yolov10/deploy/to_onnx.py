"""Builds the dense, self-contained ONNX graph and its metadata."""

import copy
import json
import math
from typing import Any

import torch

from yolov10_runtime.backends.info import METADATA_KEY, ModelInfo
from yolov10_runtime.extras import import_extra
from yolov10_runtime.geometry.letterbox import PAD_VALUE

from .graphs import DenseExportModel, InferenceModel
from .tracing import trace_module
from .two_scale import build_end_to_end_graph

_PROTOTYPE_AXES = {2: "prototype_height", 3: "prototype_width"}


def build_dense_onnx(
    network: InferenceModel, info: ModelInfo, fp16: bool, dynamic_batch: bool
) -> Any:
    """Traces a copy of `network` as one graph, with the tensors that docs/export.md lists.

    Args:
        network: the model.
        info: the input size, the output form, and whether the graph letterboxes.
        fp16: runs the network in fp16. The input and the decoding stay fp32.
        dynamic_batch: makes the batch dimension dynamic.

    Returns:
        An `onnx.ModelProto` without metadata.
    """
    graph = DenseExportModel(copy.deepcopy(network), info)
    if fp16:
        graph.network.half()
    outputs = ["boxes", "scores", "labels", "class_scores"] if info.max_det else ["boxes", "scores"]
    outputs = ["output0"] if info.form == "official" else outputs
    outputs += ["mask_coefficients", "prototypes", "prototype_box"] * info.has_masks
    if info.letterboxes:
        images = torch.zeros(info.batch_size, 48, 80, 3, dtype=torch.uint8)
        batch_axis = {0: "batch"} if dynamic_batch else {}
        axes = dict.fromkeys(outputs, batch_axis)
        if info.has_masks and info.dynamic:
            axes["prototypes"] = {**batch_axis, **_PROTOTYPE_AXES}
        axes["images"] = {**batch_axis, 1: "height", 2: "width"}
        data = trace_module(build_end_to_end_graph(graph, info), dict(images=images), outputs, axes)
    else:
        images = torch.zeros(info.batch_size, 3, *info.input_shape)
        axes = {name: {0: "batch", 1: "detections"} for name in outputs}
        if info.has_masks:
            axes.update(prototypes={0: "batch", **_PROTOTYPE_AXES}, prototype_box={0: "batch"})
        axes["images"] = {0: "batch", 2: "height", 3: "width"}
        data = trace_module(graph, dict(images=images), outputs, axes if info.dynamic else {})
    model = import_extra("onnx").load_from_string(data)
    _set_output_shapes(model, network, info, dynamic_batch)
    return model


def _set_output_shapes(
    model: Any, network: InferenceModel, info: ModelInfo, dynamic_batch: bool
) -> None:
    """Writes the outputs' fixed sizes, which the exporter leaves symbolic after TopK."""
    anchor_count = sum(math.prod(info.input_shape) // stride**2 for stride in info.strides)
    row_count = None if info.dynamic else min(info.max_det or anchor_count, anchor_count)
    shapes: dict[str, tuple] = dict(boxes=(row_count, 4), output0=(info.max_det, 6))
    if branch := network.mask_branch:
        sides = [None if info.dynamic else 2 * side // info.strides[0] for side in info.input_shape]
        shapes.update(prototypes=(branch.num_prototypes, *sides), prototype_box=(4,))
        shapes.update(mask_coefficients=(row_count, branch.coefficient_count))
    for output in model.graph.output:
        shape = shapes.get(output.name, (row_count, len(info.classes)))
        sizes = (None if dynamic_batch else info.batch_size, *shape)
        for dim, size in zip(output.type.tensor_type.shape.dim, sizes):
            if size:
                dim.dim_value = size


def add_metadata(model: Any, info: ModelInfo) -> None:
    """Stores `info`, the class names and the preprocessing as JSON in an `onnx.ModelProto`."""
    resize_filter = "bilinear; beyond a ratio of 2, after a power-of-two box filter"
    preprocessing = dict(
        resize=f"long side to imgsz, {resize_filter}",
        imgsz=info.imgsz,
        padding=f"centred, to {f'a multiple of {info.stride}' if info.dynamic else 'a square'}",
        pad_value=PAD_VALUE,
        channel_order="RGB",
        layout="NCHW",
        divide_by=255,
    )
    if info.rectangle:
        fit = f"to fit {info.rectangle[0]} rows and {info.rectangle[1]} columns"
        preprocessing.update(resize=f"{fit}, {resize_filter}", padding="centred, to that size")
    if info.tile:
        preprocessing["resize"] = f"by {info.imgsz} / {info.tile}, {resize_filter}"
    if info.tile and info.whole_image_pass:
        preprocessing["second_pass"] = "long side to imgsz, for objects too large for a tile"
    if info.letterboxes:
        preprocessing = dict(resize="none", channel_order="RGB", layout="NHWC", dtype="uint8")
    entries = dict(names=json.dumps(info.classes), preprocessing=json.dumps(preprocessing))
    if info.form == "official":
        entries |= _build_official_metadata(info)
    import_extra("onnx").helper.set_model_props(model, {**entries, METADATA_KEY: info.to_json()})


def _build_official_metadata(info: ModelInfo) -> dict[str, str]:
    """Returns the entries that YOLOv10's consumers read, which are Python literals."""
    entries = dict(
        description="YOLOv10, exported by mmdet_yolov10",
        task="detect",
        stride=info.stride,
        batch=info.batch_size,
        channels=3,
        imgsz=list(info.input_shape),
        names=dict(enumerate(info.classes)),
        end2end=True,
        args=dict(batch=info.batch_size, dynamic=info.dynamic, nms=False),
    )
    return {key: str(value) for key, value in entries.items()}
