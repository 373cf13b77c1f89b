"""Writes a model's weights so that the official YOLOv10 of its scale and class count loads them."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from yolov10_runtime.errors import WeightsError

from ..config.files import load_config
from ..models.build import build_model
from ..weights import convert_to_official, match_state_dict
from ..weights.class_groups import ABSENT_LOGIT

_SCALES = "nsmblx"
_ALTERNATIVE = "export.py --layout official serves ONNX consumers."


def build_official_state(model: Any, pad_classes: bool) -> OrderedDict[str, Tensor]:
    """Returns the weights of `model` under the official names, in the official shapes.

    The official class towers are `max(first level's channels, min(classes, 100))` wide. Narrower
    ones are padded with channels that change no output.

    Args:
        model: A detector.
        pad_classes: For wider towers, adds classes that are never detected until the widths agree.

    Raises:
        WeightsError: If no official model can hold these weights. The message says why.
    """
    if getattr(getattr(model, "bbox_head", None), "class_groups", None):
        raise WeightsError(
            "These weights have separate towers for classes that were added with --keep-classes, "
            f"which the official model lacks. {_ALTERNATIVE}"
        )
    if hasattr(getattr(model, "bbox_head", None), "mask_branch"):
        raise WeightsError("These weights predict masks, which the official model cannot.")
    state = model.state_dict()
    convert_to_official(state)  # it raises for a layer without an official name
    head = model.bbox_head
    class_count, width = (
        head.num_classes,
        getattr(head, head.branches[0]).cls_towers[0][-1].in_channels,
    )
    if width > (official_width := max(head.in_channels[0], min(class_count, 100))) and width <= 100:
        if not pad_classes:
            raise WeightsError(
                f"The class towers are {width} channels wide, as in the weights that training "
                f"started from, but the official model's are {official_width} for {class_count} "
                f"classes. Add --pad-classes for a model of {width} classes, of which only the "
                f"first {class_count} are detected; or train with --cfg-options "
                f"model.bbox_head.cls_channels={official_width}. {_ALTERNATIVE}"
            )
        class_count = width
    mismatches = []
    for scale in _SCALES:
        reference = _build_reference_state(scale, class_count)
        padded = {name: _pad_class_tower(name, t, reference) for name, t in state.items()}
        match = match_state_dict(reference, padded)
        if not match.describe_mismatches():
            return convert_to_official(padded)
        mismatches.append((match.matched_fraction, match.describe_mismatches()))
    raise WeightsError(
        "These weights match no official scale. Compared with the nearest, "
        f"{'; '.join(max(mismatches)[1])}. {_ALTERNATIVE}"
    )


def _build_reference_state(scale: str, class_count: int) -> Mapping[str, Tensor]:
    cfg = load_config(f"yolov10_{scale}_coco").model
    cfg.bbox_head.num_classes = class_count
    return build_model(cfg).state_dict()


def _pad_class_tower(name: str, tensor: Tensor, reference: Mapping[str, Tensor]) -> Tensor:
    """Returns a class tower's `tensor` in the reference's larger shape; any other is unchanged."""
    shape = reference[name].shape if ".cls_towers." in name and name in reference else tensor.shape
    if shape == tensor.shape or any(new < old for new, old in zip(shape, tensor.shape)):
        return tensor
    is_class_bias = name.endswith(".4.bias")
    padded = torch.full(shape, ABSENT_LOGIT if is_class_bias else float("running_var" in name))
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
