"""Builds the detector that a checkpoint describes."""

import copy
import os
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from torch import nn

from yolov10_runtime.errors import WeightsError

from ..utils.config_tree import HEAD_TYPES, is_type, iter_config_dicts
from ..weights import Checkpoint, load_strictly, read_checkpoint

# The modules whose classes a checkpoint may name. MMEngine would import and call any dotted name,
# and some registered classes load other files or pass an argument to eval.
_TRUSTED_MODULES = (
    "mmdet_yolov10.",
    "torch.nn.",
    "mmcv.cnn.bricks.",
    "mmcv.ops.",
    "mmengine.utils.dl_utils.parrots_wrapper",  # SyncBN
    *(f"mmdet.models.{node}." for node in ("backbones", "necks", "dense_heads", "roi_heads")),
    *(f"mmdet.models.{node}." for node in ("detectors", "losses", "layers")),
    *(f"mmdet.models.task_modules.{node}." for node in ("assigners", "samplers", "coders")),
    "mmdet.models.task_modules.prior_generators.",
    "mmdet.models.data_preprocessors.",
)
# Values of `type` in MMDetection's configs that name no registered class.
_NON_REGISTRY_TYPES = ("nms", "soft_nms", "RoIAlign", "RoIPool")
_DROPPED_KEYS = ("init_cfg", "pretrained", "_scope_")
_LOSS_KEYS = ("loss_cls", "loss_bbox", "loss_dfl", "loss_mask")
_ASSIGNER_KEYS = ("one2many_assigner", "one2one_assigner")


def _sanitize_config(node: Any, source: str) -> Any:
    """Returns `node` without _DROPPED_KEYS; raises WeightsError if it names an untrusted class."""
    # A list of pairs or another container could hide a `type` from the check below.
    if isinstance(node, list | tuple) and "type" not in node:
        return type(node)(_sanitize_config(item, source) for item in node)
    if node is None or isinstance(node, str | int | float):
        return node
    if not isinstance(node, dict) or not all(isinstance(key, str | int) for key in node):
        raise WeightsError(f"{source} describes its model with something other than plain data.")
    if "type" in node and node["type"] not in _NON_REGISTRY_TYPES and not _is_trusted(node["type"]):
        raise WeightsError(
            f"{source} describes a model with a module of type {node['type']!r}, which is not in "
            "MMDetection or this package. If you trust it, give the model's config: --config FILE, "
            "or config= in Python."
        )
    return {
        key: _sanitize_config(value, source)
        for key, value in node.items()
        if key not in _DROPPED_KEYS
    }


def _is_trusted(name: object) -> bool:
    if not isinstance(name, str) or not name.removeprefix("mmdet.").isidentifier():
        return False
    registries = (MODELS, TASK_UTILS, MODELS.parent)
    classes = [registry.module_dict.get(name.removeprefix("mmdet.")) for registry in registries]
    return any(cls and cls.__module__.startswith(_TRUSTED_MODULES) for cls in classes)


def build_model(cfg: dict) -> nn.Module:
    """Builds the model config `cfg` in mmdet's scope, with SyncBatchNorm replaced by BatchNorm."""
    with DefaultScope.overwrite_default_scope("mmdet"):
        return revert_sync_batchnorm(MODELS.build(ConfigDict(copy.deepcopy(cfg))))


def configure_linear_sppf(model: dict, checkpoint: Checkpoint | None) -> None:
    """Sets a YOLOv10Backbone's `linear_sppf` to the value that its weights were trained with.

    Args:
        model: A detector's config, which is changed in place.
        checkpoint: The weights to be loaded. If None, the file in the backbone's Pretrained
            `init_cfg` is read, provided that it is a local one.
    """
    backbone: Any = model.get("backbone")
    if not is_type(backbone, "YOLOv10Backbone"):
        return
    for init_cfg in iter_config_dicts(backbone.get("init_cfg")) if checkpoint is None else ():
        if is_type(init_cfg, "Pretrained") and os.path.isfile(init_cfg["checkpoint"]):
            checkpoint = read_checkpoint(init_cfg["checkpoint"])
    is_linear = checkpoint and checkpoint.linear_sppf
    if is_linear not in (None, backbone.get("linear_sppf", False)):
        backbone["linear_sppf"] = is_linear


def remove_training_config(model: dict, assigners: bool = False) -> dict:
    """Returns a copy of a model config without batch augmentations and DualAssignHead's losses.

    Args:
        model: A detector's config.
        assigners: Whether to keep DualAssignHead's assigner configs.
    """

    def omit_keys(node: dict, *keys: str) -> dict:
        return {key: value for key, value in node.items() if key not in keys}

    model = dict(model)
    if isinstance(model.get("data_preprocessor"), dict):
        model["data_preprocessor"] = omit_keys(model["data_preprocessor"], "batch_augments")
    if is_type(model.get("bbox_head"), *HEAD_TYPES):
        model = omit_keys(model, "train_cfg")
        model["bbox_head"] = omit_keys(
            model["bbox_head"], *_LOSS_KEYS, *_ASSIGNER_KEYS * (not assigners)
        )
    return model


def get_trusted_model_config(checkpoint: Checkpoint, assigners: bool = False) -> dict:
    """Returns the model config stored in a checkpoint, without its training-only settings.

    Args:
        checkpoint: The checkpoint, which need not be trusted.
        assigners: Whether to keep DualAssignHead's assigner configs.

    Raises:
        WeightsError: If there is no stored config, or it names a class outside this package and
            MMDetection's model components.
    """
    if not isinstance(checkpoint.model, dict):
        raise WeightsError(
            f"{checkpoint.source} does not describe its model. Give its config too, or use a "
            "checkpoint that tools/train.py wrote, or official YOLOv10 weights."
        )
    return _sanitize_config(remove_training_config(checkpoint.model, assigners), checkpoint.source)


def load_detector(checkpoint: Checkpoint, cfg: dict | None = None) -> nn.Module:
    """Builds a detector and loads a checkpoint into it.

    Args:
        checkpoint: The weights.
        cfg: The model config; by default the one stored in `checkpoint`.

    Returns:
        The detector, on the CPU and in eval mode.

    Raises:
        WeightsError: If any tensor is missing, unexpected or of another shape.
    """
    model = build_model(cfg or get_trusted_model_config(checkpoint))
    load_strictly(model, checkpoint.state_dict, checkpoint.source)
    return model.eval()
