"""Audits a run's built datasets before training, and logs the findings."""

from functools import reduce
from typing import Any

from mmengine.dist import master_only

from yolov10_runtime.errors import DataError, format_truncated_list

from ..datasets import YOLOv10Dataset
from ..datasets.annotations import concatenate_tables
from ..datasets.audit import findings
from ..datasets.audit.targets import audit_targets
from ..datasets.transforms.order import prepare_pipeline
from ..utils.console import log_detail
from ..utils.wrappers import get_metainfo, unwrap_datasets
from .optim.schedulers import iter_box_counts


def validate_has_boxes(dataset: Any) -> None:
    """Raise DataError if no image of the training `dataset` has a box."""
    # mmdet's CocoDataset silently drops every class that its metainfo does not list.
    if not any(iter_box_counts(dataset)):
        classes = format_truncated_list(get_metainfo(dataset).get("classes") or ())
        raise DataError(
            f"The training set has no boxes of the classes in its metainfo ({classes}). Set "
            "metainfo to the dataset's class names, or use --data."
        )


def audit_pipeline(runner: Any) -> None:
    """Warn about classes whose boxes the training pipeline of `runner` always removes.

    Raises:
        DataError: If the pipeline removes the boxes of every class.
    """
    dataset = runner.train_dataloader.dataset
    prepare_pipeline(dataset)  # mmdet's datasets do not call it
    audit = audit_targets(dataset)
    audit.validate_targets()
    log_detail(audit.format_summary())
    if finding := audit.format_finding():
        runner.logger.warning(f"{finding}.")


@master_only
def audit_annotations(runner: Any) -> None:
    """Log the unread files, leaks and label conflicts of the train and val splits of `runner`.

    The YOLOv10Datasets of each split are joined, so that a leak between two datasets is found too.
    """
    loaders = dict(train=runner.train_dataloader, val=runner.val_loop and runner.val_dataloader)
    splits = {name: unwrap_datasets(loader.dataset) for name, loader in loaders.items() if loader}
    if not all(isinstance(part, YOLOv10Dataset) for parts in splits.values() for part in parts):
        return
    for root in dict.fromkeys(part.data_root for part in splits["train"] if not part.ann_file):
        source_lines, unread_files = findings.describe_source_files(root)
        for line in source_lines:
            log_detail(line)
        for finding in unread_files:
            runner.logger.info(findings.format_finding(finding))
    annotations = {
        name: reduce(concatenate_tables, (part.labels for part in parts))
        for name, parts in splits.items()
    }
    for finding in findings.collect_findings(annotations):
        runner.logger.warning(findings.format_finding(finding))
