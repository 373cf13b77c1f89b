"""Derives config values from the data and the weights, for training and testing alike."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.registry import DATASETS
from mmengine.config import Config

from yolov10_runtime.classes import match_classes, merge_classes
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.media.pixel_scaling import PIXEL_SCALING

from ..datasets.dataset import DatasetSelection
from ..datasets.formats.coco import read_category_names
from ..datasets.index import validate_known_classes
from ..models.build import configure_linear_sppf, remove_training_config
from ..utils.config_tree import (
    DATASET_TYPE,
    HEAD_TYPES,
    STAGES,
    find_config_dicts,
    get_dataset_configs,
    get_plugin_datasets,
    is_type,
    iter_config_dicts,
)
from ..utils.logs import mute_logs
from ..weights import Checkpoint
from ..weights.class_groups import plan_class_groups
from .context import ResolveContext
from .files import ConfigSource, load_config


def get_detector_config(cfg: Config) -> Any:
    """Returns `cfg.model`, or the detector inside it under test-time augmentation."""
    return cfg.model.get("module") or cfg.model


def _build_dataset(dataset: dict, lazy_init: bool) -> Any:
    with mute_logs():  # the runner builds it again, and logs then
        return DATASETS.build(dict(dataset, pipeline=[], lazy_init=lazy_init))


def order_builtin_classes(context: ResolveContext) -> None:
    """Sorts a CocoDataset's `metainfo` classes into file order, by which it numbers the labels."""
    for node in (node for stage in STAGES for node in get_dataset_configs(context.cfg, stage)):
        classes = node.get("metainfo", {}).get("classes") if is_type(node, "CocoDataset") else None
        if not isinstance(classes, list | tuple):
            continue
        if os.path.isfile(file := _build_dataset(node, lazy_init=True).ann_file):
            in_file_order = [name for name in read_category_names(file) if name in classes]
            node.metainfo.classes = type(classes)(dict.fromkeys([*in_file_order, *classes]))


def get_class_names(cfg: Config, stage: str) -> tuple[str, ...]:
    """Returns the union of the class names of the datasets of `stage`, such as "train"."""
    names: list[str] = []
    for node in get_dataset_configs(cfg, stage):
        if is_type(node, DATASET_TYPE):
            classes = DatasetSelection.from_config(node).get_classes()
        else:  # some, such as LVIS's, have classes only after reading their file
            classes = _build_dataset(node, lazy_init=True).metainfo.get("classes")
            classes = classes or _build_dataset(node, lazy_init=False).metainfo["classes"]
        names = merge_classes(names, classes)
    return tuple(names)


def configure_model(context: ResolveContext) -> None:
    """Fits the model to `context.classes` and to the checkpoint's architecture."""
    cfg, checkpoint, classes = context.cfg, context.checkpoint, context.classes
    _fit_model(cfg, len(classes), checkpoint)
    if checkpoint and classes:
        trained = match_classes(context.data_classes or classes, classes)
        plan = plan_class_groups(checkpoint, classes, trained if context.keeps_classes else None)
        _set_class_groups(cfg, *plan)


def _set_class_groups(cfg: Config, groups: Sequence[int], frozen: Sequence[int] = ()) -> None:
    """Writes each class's group and the frozen groups to a DualAssignHead, if there are several."""
    head = get_detector_config(cfg).get("bbox_head")
    if is_type(head, *HEAD_TYPES):
        for key, values in dict(class_groups=groups, frozen_groups=frozen).items():
            head.pop(key, None)
            if values and any(groups):
                head[key] = list(values)


def _fit_model(cfg: Config, class_count: int | None, checkpoint: Checkpoint | None) -> None:
    """Sets `num_classes`, and takes the class tower's width and the SPPF from `checkpoint`."""
    model = get_detector_config(cfg)
    if class_count and cfg.get("num_classes", class_count) != class_count:
        raise ConfigError(
            f"The config has num_classes={cfg.num_classes}, but there are {class_count} classes. "
            "Remove num_classes: it is derived from the data."
        )
    for node in iter_config_dicts({key: node for key, node in model.items() if key != "rpn_head"}):
        if class_count and "num_classes" in node:
            node["num_classes"] = class_count
    head = model.get("bbox_head")
    if checkpoint and is_type(head, *HEAD_TYPES) and not head.get("cls_channels"):
        for name, tensor in checkpoint.state_dict.items():
            if ".cls_towers.0." in name and name.endswith(("2.weight", "4.weight")):
                head["cls_channels"] = tensor.shape[1]
    configure_linear_sppf(model, checkpoint)


def get_inference_model_config(
    config: ConfigSource, checkpoint: Checkpoint, assigners: bool = False
) -> dict:
    """Returns a config's model, fitted to a checkpoint, without its training-only components.

    Args:
        config: A file, the name of a shipped config, a `Config` or a dict.
        checkpoint: Gives the number of classes and the class tower's width.
        assigners: Keep the head's assigners.
    """
    cfg = load_config(config)
    _fit_model(cfg, checkpoint.num_classes, checkpoint)
    _set_class_groups(cfg, checkpoint.class_groups or ())
    return remove_training_config(get_detector_config(cfg), assigners)


def set_model_classes(context: ResolveContext) -> None:
    """Makes each YOLOv10Dataset number its labels by `context.classes`."""
    # A single training dataset defines the classes.
    is_single = len(get_dataset_configs(context.cfg, "train")) < 2 and not context.keeps_classes
    stages = ("val", "test") if is_single else STAGES
    for dataset in get_plugin_datasets(context.cfg, *stages) if context.classes else ():
        dataset.model_classes = tuple(context.classes)


def adjust_max_detections(context: ResolveContext) -> None:
    """Raises `max_per_img` for crowded images, on which even a perfect model would lose AP.

    Raises:
        DataError: In training, the validation split has a class that the training split lacks.
    """
    cfg, stage = context.cfg, "test" if context.task == "test" else "val"
    training_datasets = get_dataset_configs(cfg, "train")
    max_boxes = 0
    for node in get_plugin_datasets(cfg, stage):
        labels = DatasetSelection.from_config(node).load_labels()
        is_subset = any(n.get("metainfo", {}).get("classes") for n in (node, *training_datasets))
        if stage == "val" and not is_subset:
            validate_known_classes(labels, "The val split")
        max_boxes = max(max_boxes, int(np.bincount(labels.image_indices).max()))
    for node in iter_config_dicts(get_detector_config(cfg).get("test_cfg")):
        if max_boxes > 100 and node.get("max_per_img") in (100, 300):
            node["max_per_img"] = max(2 * max_boxes, node["max_per_img"])


def keep_pixel_scaling(cfg: Config, pixel_scaling: int) -> None:
    """Makes every loader convert 16-bit and transparent images by version `pixel_scaling`."""
    if pixel_scaling != PIXEL_SCALING:
        keys = [*(f"{stage}_dataloader" for stage in STAGES), "tta_pipeline"]
        for node in find_config_dicts(cfg, keys, DATASET_TYPE, "YOLOv10LoadImage"):
            node.setdefault("pixel_scaling", pixel_scaling)


def reapply_model_options(context: ResolveContext) -> None:
    """Merges the `model.*` keys of `cfg_options` again, so that they override derived values."""
    options = {key: value for key, value in context.cfg_options.items() if key.startswith("model.")}
    context.cfg.merge_from_dict(options)
