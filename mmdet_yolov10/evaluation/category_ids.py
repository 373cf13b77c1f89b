"""Maps a model's labels to COCO's category ids."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmdet.evaluation import CocoMetric

from yolov10_runtime.classes import match_classes
from yolov10_runtime.errors import ConfigError

from ..datasets import YOLOv10Dataset
from ..utils.wrappers import unwrap_datasets


def get_category_ids(categories: Iterable[dict], classes: Sequence[str]) -> list:
    """Matches COCO `categories` to the class names.

    Returns:
        Each class's category id, or None if no category has its name.
    """
    names, ids = zip(*((str(c["name"]).strip(), c["id"]) for c in categories))
    ids_by_label = dict(zip(match_classes(names, classes), ids))
    return [ids_by_label.get(label) for label in range(len(classes))]


def propagate_category_ids(dataset: Any, metrics: Sequence[Any]) -> None:
    """Sets each label's category id on the `metrics`, which have no access to the `dataset`.

    Raises:
        ConfigError: If a CocoMetric's `ann_file` cannot be matched to the dataset's classes.
    """
    dataset, *others = unwrap_datasets(dataset)
    ids = getattr(dataset, "cat_ids", None)
    if any(getattr(other, "cat_ids", None) != ids for other in others):
        ids = None  # no numbering serves them all
    for metric in metrics:
        if hasattr(metric, "category_ids") and not metric.category_ids:
            metric.category_ids = ids
        elif isinstance(metric, CocoMetric) and isinstance(dataset, YOLOv10Dataset):
            _set_coco_category_ids(metric, dataset.metainfo["classes"])


def _set_coco_category_ids(metric: CocoMetric, classes: Sequence[str]) -> None:
    """Overrides CocoMetric's assumption that labels follow the order of its `ann_file`."""
    if metric._coco_api is None or metric.cat_ids:
        return
    ids = get_category_ids(metric._coco_api.dataset["categories"], classes)
    if None in ids or (metric.classwise and ids != sorted(ids)):
        raise ConfigError(
            "CocoMetric needs every class of the model in its ann_file, and with classwise=True "
            "in the order of their ids. YOLOv10Metric matches them by name."
        )
    metric.cat_ids = ids
