"""The `data` shorthand, and the settings that several datasets in one dataloader need."""

import copy
import os
from typing import Any

from yolov10_runtime.errors import ConfigError, format_truncated_list

from ..datasets.dataset import DatasetSelection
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
from .context import ResolveContext

_SCALE_KEYS = ("tile", "whole_image_pass")


def set_data(context: ResolveContext, data: Any) -> None:
    """Points the task's dataloaders and metrics at one path or a list; pipelines are kept."""
    paths = data if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ConfigError(f"data takes the path of a dataset, or a list of paths; got {data!r}.")
    roots = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    if len(set(map(os.path.realpath, roots))) < len(roots):
        raise ConfigError(f"data names one dataset twice: {format_truncated_list(paths)}.")
    cfg = context.cfg
    for stage in ("test",) if context.task == "test" else STAGES:
        datasets = get_dataset_configs(cfg, stage)
        if len(datasets) > 1 and [dataset.get("data_root") for dataset in datasets] == roots:
            continue  # as when a resumed run repeats its flags
        if len(datasets) > 1:
            if context.task != "test":
                raise ConfigError(
                    f"data cannot replace the {len(datasets)} datasets in {stage}_dataloader."
                )
            cfg.test_dataloader.dataset = datasets[0]
            for letterbox in find_config_dicts(cfg, ["test_dataloader"], "YOLOv10Letterbox"):
                _keep_keys(letterbox, *set(letterbox) - set(_SCALE_KEYS))  # the weights' apply
        for dataset in get_dataset_configs(cfg, stage):
            _replace_dataset(dataset, roots, test_mode=stage != "train")
        for metric in find_config_dicts(cfg, [f"{stage}_evaluator"], "CocoMetric", "YOLOv10Metric"):
            if metric.get("ann_file"):  # it belongs to the replaced dataset
                has_masks = "segm" in metric.get("metric", ())
                _keep_keys(metric, "classwise", "outfile_prefix", "prefix")
                metric.update(dict(metric=["bbox", "segm"]) if has_masks else {})
                metric["type"] = "YOLOv10Metric"


def _replace_dataset(dataset: dict, roots: list[str], test_mode: bool) -> None:
    """Makes the config `dataset` read the one root, or a ConcatDataset of a copy for each."""
    plugin_keys = ("split", "metainfo", "with_mask") if is_type(dataset, DATASET_TYPE) else ()
    _keep_keys(dataset, "pipeline", "filter_cfg", "indices", *plugin_keys)
    dataset.update(type=DATASET_TYPE, data_root=roots[0])
    if test_mode:
        dataset["test_mode"] = True
    if len(roots) > 1:
        parts = [dict(copy.deepcopy(dataset), data_root=root) for root in roots]
        dataset.clear()
        dataset.update(type="ConcatDataset", datasets=parts)


def _keep_keys(node: dict, *keys: str) -> None:
    for key in set(node) - set(keys):
        del node[key]


def name_datasets(context: ResolveContext) -> None:
    """Names each of several evaluation datasets after its path, so that each gets its own AP."""
    for stage in ("val", "test"):
        if len(datasets := get_plugin_datasets(context.cfg, stage)) < 2:
            continue
        names = [d.get("name") or DatasetSelection.from_config(d).default_name for d in datasets]
        for index, (dataset, name) in enumerate(zip(datasets, names)):
            dataset["name"] = name if names.count(name) == 1 else f"{name}_{index + 1}"


def report_unlisted_classes(context: ResolveContext) -> None:
    """Logs what becomes of the classes that only some of the training datasets list."""
    cfg = context.cfg
    datasets = get_plugin_datasets(cfg, "train")
    selections = map(DatasetSelection.from_config, datasets if len(datasets) > 1 else ())
    if len({item.load_labels().unlisted_labels for item in selections}) < 2:
        return
    wrappers = iter_config_dicts(cfg.train_dataloader)
    if is_type(cfg.model.get("bbox_head"), *HEAD_TYPES) and not any(
        is_type(node, "MultiImageMixDataset") for node in wrappers
    ):
        context.changes.info("A class that a dataset does not list is ignored on its images.")
    else:
        context.changes.warn(
            "The datasets list different classes. Only a DualAssignHead, without a "
            "MultiImageMixDataset, can ignore the others: here they train as background."
        )
