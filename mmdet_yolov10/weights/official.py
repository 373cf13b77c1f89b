"""Converts tensor names to and from the official YOLOv10's, and infers the architecture."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from mmdet.evaluation import get_classes
from torch import Tensor

from yolov10_runtime.errors import WeightsError, format_truncated_list

from . import normalization
from .checkpoint import LINEAR_SPPF, build_metadata

_DFL = "model.23.dfl.conv.weight"  # the constant 0..15
_PSA_TENSOR_NAME = "10.attn.qkv.conv.weight"  # no other YOLO has this name
_MAX_BLOCKS = 12
NamePairs = Iterator[tuple[str, str]]


def _iter_c2f_names() -> NamePairs:
    yield from ((".cv1", ".entry"), (".cv2", ".merge"))
    block_names = {
        "cv1": "first",
        "cv2": "second",
        "cv1.0": "spatial_in",
        "cv1.1": "expand",
        "cv1.2": "spatial_mid",
        "cv1.2.conv": "spatial_mid.large",
        "cv1.2.conv1": "spatial_mid.small",
        "cv1.3": "project",
        "cv1.4": "spatial_out",
    }
    for block in range(_MAX_BLOCKS):
        for official_name, plugin_name in block_names.items():
            yield f".m.{block}.{official_name}", f".blocks.{block}.{plugin_name}"


_CONV = [("", "")]
_C2F = list(_iter_c2f_names())
_DOWN = [*_CONV, (".cv1", ".pointwise"), (".cv2", ".depthwise")]
_SPPF = [(".cv1", ".reduce"), (".cv2", ".merge")]
_PSA = [
    (".cv1", ".entry"),
    (".cv2", ".merge"),
    (".attn.qkv", ".blocks.0.attention.qkv"),
    (".attn.pe", ".blocks.0.attention.position"),
    (".attn.proj", ".blocks.0.attention.project"),
    (".ffn.0", ".blocks.0.ffn.0"),
    (".ffn.1", ".blocks.0.ffn.1"),
]
_LAYERS = {
    0: ("backbone.stem", _CONV),
    **{2 * i - 1: (f"backbone.stage{i}.downsample", _DOWN) for i in range(1, 5)},
    **{2 * i: (f"backbone.stage{i}.csp", _C2F) for i in range(1, 5)},
    9: ("backbone.stage4.sppf", _SPPF),
    10: ("backbone.stage4.psa", _PSA),
    13: ("neck.top_down.0", _C2F),
    16: ("neck.top_down.1", _C2F),
    17: ("neck.downsample.0", _DOWN),
    19: ("neck.bottom_up.0", _C2F),
    20: ("neck.downsample.1", _DOWN),
    22: ("neck.bottom_up.1", _C2F),
}


def _iter_unit_names(official_name: str, plugin_name: str) -> NamePairs:
    yield f"{official_name}.conv", f"{plugin_name}.conv"
    yield f"{official_name}.bn", f"{plugin_name}.norm"


def _iter_module_names() -> NamePairs:
    for index, (layer, units) in _LAYERS.items():
        for official_name, plugin_name in units:
            yield from _iter_unit_names(f"model.{index}{official_name}", layer + plugin_name)
    for prefix, branch in (("", "one2many"), ("one2one_", "one2one")):
        for level in range(3):
            box, cls = (f"model.23.{prefix}cv{n}.{level}" for n in (2, 3))
            plugin_box, plugin_cls = (
                f"bbox_head.{branch}.{t}_towers.{level}" for t in ("box", "cls")
            )
            for i in range(2):
                yield from _iter_unit_names(f"{box}.{i}", f"{plugin_box}.{i}")
                for j in range(2):
                    yield from _iter_unit_names(f"{cls}.{i}.{j}", f"{plugin_cls}.{2 * i + j}")
            yield f"{box}.2", f"{plugin_box}.2"
            yield f"{cls}.2", f"{plugin_cls}.4"


_TO_PLUGIN = dict(_iter_module_names())
_TO_OFFICIAL = {plugin_name: official_name for official_name, plugin_name in _TO_PLUGIN.items()}


def _rename_modules(
    state: Mapping[str, Tensor], modules: Mapping[str, str], error_message: str
) -> OrderedDict[str, Tensor]:
    parts = [name.rpartition(".") for name in state]
    if unknown := [name for name, part in zip(state, parts) if part[0] not in modules]:
        raise WeightsError(f"{error_message}: {format_truncated_list(unknown, 3)}.")
    return OrderedDict(
        (f"{modules[module]}.{leaf}", tensor.float() if tensor.is_floating_point() else tensor)
        for (module, _, leaf), tensor in zip(parts, state.values())
    )


def is_official(state: Mapping[str, Any]) -> bool:
    """Whether the tensors have the official YOLOv10's names."""
    return any(f"{'model.' * depth}{_PSA_TENSOR_NAME}" in state for depth in (1, 2))


def convert_to_official(state: Mapping[str, Tensor]) -> OrderedDict[str, Tensor]:
    """Returns a YOLOv10Detector's state dict under the official names, in float32.

    Raises:
        WeightsError: If the model has a layer that the official one lacks, or a linear SPPF.
    """
    if getattr(state, "_metadata", {}).get("backbone", {}).get(LINEAR_SPPF):
        raise WeightsError(
            "These weights come from an Ultralytics release whose SPPF lacks an activation. "
            "The official model has it, so its outputs would differ."
        )
    official = _rename_modules(
        state, _TO_OFFICIAL, "The official YOLOv10 has no counterpart of these tensors"
    )
    official[_DFL] = torch.arange(16, dtype=torch.float32).view(1, -1, 1, 1)
    return OrderedDict((name, tensor.contiguous()) for name, tensor in official.items())


def convert_from_official(
    official: Mapping[str, Tensor],
    source: str,
    names: Mapping | Sequence | None = None,
    imgsz: int | None = None,
    linear_sppf: bool = False,
) -> dict[str, Any]:
    """Converts an official state dict to the content of a `Checkpoint`.

    Args:
        official: The tensors, under the official names.
        source: The file's name, for messages.
        names: The class names, as a list or by index. COCO's are the default for 80 classes.
        imgsz: The training input side in pixels; 640 by default.
        linear_sppf: Whether SPPF was trained without its first activation.

    Returns:
        A dict of `state_dict` and `meta`, with the model config inferred from the tensors.

    Raises:
        WeightsError: If the tensors are not those of a complete, unfused YOLOv10.
    """
    tensors = {re.sub(r"^model\.model\.", "model.", name): t for name, t in official.items()}
    tensors.pop(_DFL, None)
    state = _rename_modules(
        tensors, _TO_PLUGIN, f"{source} is not a YOLOv10; these tensors are unknown"
    )
    try:
        model = _infer_architecture(state)
    except KeyError as error:
        module, _, leaf = error.args[0].rpartition(".")
        raise WeightsError(
            f"{source} lacks {_TO_OFFICIAL[module]}.{leaf}: it is not a complete, unfused YOLOv10."
        ) from None
    metadata = {normalization.KEY: normalization.RGB_UNIT, LINEAR_SPPF: linear_sppf}
    vars(state)["_metadata"] = dict(backbone=metadata)
    classes = _resolve_class_names(names, model["bbox_head"]["num_classes"], source)
    return dict(meta=build_metadata(model, classes, imgsz or 640), state_dict=state)


def _resolve_class_names(
    names: Mapping | Sequence | None, count: int, source: str
) -> list[str] | None:
    if isinstance(names, Mapping):
        names = [names[key] for key in sorted(names, key=int)]
    class_names = [str(name) for name in names or ()]
    if class_names and len(class_names) != count:
        raise WeightsError(f"{source} names {len(class_names)} classes, but its head has {count}.")
    # The early official files call COCO's classes "0" to "79".
    if count == 80 and class_names in ([], [str(index) for index in range(count)]):
        return [name.replace("_", " ") for name in get_classes("coco")]
    return class_names or None


def _infer_architecture(state: Mapping[str, Tensor]) -> dict[str, Any]:
    def get_width(unit: str) -> int:
        return state[f"{unit}.norm.weight"].shape[0]

    def get_block_types(*stages: str) -> list[str]:
        is_cib = (f"{stage}.blocks.0.expand.conv.weight" in state for stage in stages)
        return ["cib" if cib else "bottleneck" for cib in is_cib]

    def get_downsample_types(*layers: str) -> list[str]:
        return ["conv" if f"{layer}.conv.weight" in state else "scdown" for layer in layers]

    def has_large_kernel(part: str) -> bool:
        return any(name.startswith(part) and ".large." in name for name in state)

    stages = [f"backbone.stage{i}" for i in range(1, 5)]
    widen = get_width("backbone.stem") / 64
    depth = {name.split(".")[4] for name in state if name.startswith(f"{stages[1]}.csp.blocks.")}
    deepen = round(len(depth) / 6, 2)
    predictor = state["bbox_head.one2one.cls_towers.0.4.weight"]
    branches = ["one2many"] * any(".one2many." in name for name in state) + ["one2one"]
    return dict(
        type="YOLOv10Detector",
        backbone=dict(
            type="YOLOv10Backbone",
            deepen_factor=deepen,
            widen_factor=widen,
            max_channels=round(get_width(f"{stages[3]}.csp.merge") / widen),
            blocks=get_block_types(*(f"{stage}.csp" for stage in stages)),
            downsample=get_downsample_types(*(f"{stage}.downsample" for stage in stages)),
            large_kernel=has_large_kernel("backbone."),
        ),
        neck=dict(
            type="YOLOv10PAFPN",
            deepen_factor=deepen,
            top_down_blocks=get_block_types("neck.top_down.0", "neck.top_down.1"),
            bottom_up_blocks=get_block_types("neck.bottom_up.0", "neck.bottom_up.1"),
            downsample=get_downsample_types("neck.downsample.0", "neck.downsample.1"),
            large_kernel=has_large_kernel("neck."),
        ),
        bbox_head=dict(
            type="DualAssignHead",
            num_classes=predictor.shape[0],
            cls_channels=predictor.shape[1],
            branches=branches,
        ),
    )
