"""Fits the datasets and the metrics to a model that predicts instance masks."""

from ..datasets.dataset import DatasetSelection
from ..utils.config_tree import (
    MASK_HEAD_TYPE,
    find_config_dicts,
    get_plugin_datasets,
    is_type,
    iter_config_dicts,
)
from .context import ResolveContext
from .derived import get_detector_config


def predicts_masks(context: ResolveContext) -> bool:
    """Returns whether the model has a DualAssignMaskHead, or is an export of one."""
    if context.backend_info:
        return context.backend_info.has_masks
    return is_type(get_detector_config(context.cfg).get("bbox_head"), MASK_HEAD_TYPE)


def configure_training_masks(context: ResolveContext) -> None:
    """Makes each training dataset provide masks in the way that the model's head needs."""
    for dataset in get_plugin_datasets(context.cfg, "train"):
        if predicts_masks(context):
            dataset.setdefault("with_mask", True)
        elif any(node.get("with_mask") for node in iter_config_dicts(dataset)):
            dataset.setdefault("ignore_box_only", True)


def configure_mask_metrics(context: ResolveContext) -> None:
    """Adds mask AP to each YOLOv10Metric that names no `metric`, and gives the metrics masks."""
    cfg = context.cfg
    for stage in ("val", "test"):
        datasets = get_plugin_datasets(cfg, stage)
        metrics = find_config_dicts(cfg, [f"{stage}_evaluator"], "YOLOv10Metric", "CocoMetric")
        for metric in metrics:
            if predicts_masks(context) and is_type(metric, "YOLOv10Metric"):
                metric.setdefault("metric", ["bbox", "segm"])
        metrics = [metric for metric in metrics if "segm" in metric.get("metric", ())]
        tables = (DatasetSelection.from_config(dataset).load_labels() for dataset in datasets)
        is_box_only = metrics and context.task == "test" and not all(t.has_masks for t in tables)
        if is_box_only and all("bbox" in metric["metric"] for metric in metrics):
            context.changes.warn("The test data has no masks, so only the boxes are scored.")
            for metric in metrics:
                metric["metric"] = "bbox"
            for node in iter_config_dicts(datasets):
                node.pop("with_mask", None)
        elif metrics:
            for dataset in datasets:
                dataset.setdefault("with_mask", True)
