"""Prepares a built pipeline, so that boxes follow the pixels in any order of transforms."""

from itertools import pairwise
from typing import Any

from mmcv.transforms import LoadImageFromFile
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.structures.mask import BitmapMasks, PolygonMasks

from ...utils.wrappers import iter_transforms, unwrap_datasets
from .letterbox import YOLOv10Letterbox
from .load import YOLOv10LoadImage
from .mosaic import YOLOv10Mosaic
from .pack import YOLOv10PackInputs

_PLUGIN_TRANSFORMS = (YOLOv10LoadImage, YOLOv10Mosaic, YOLOv10Letterbox, YOLOv10PackInputs)
_LIBRARY_PACKAGES = ("mmcv", "mmdet", "mmdet_yolov10")


def prepare_pipeline(dataset: Any) -> None:
    """Reorder and link, in place, the pipelines that contain this package's transforms.

    Outside `test_mode`, boxes are loaded before the first transform that could move pixels. The
    call is idempotent.

    Args:
        dataset: A built dataset or dataset wrapper.
    """
    if not any(isinstance(transform, _PLUGIN_TRANSFORMS) for transform in iter_transforms(dataset)):
        return
    for inner_dataset in unwrap_datasets(dataset):
        pipeline = inner_dataset.pipeline.transforms
        _delegate_mask_loading(pipeline)
        if not inner_dataset.test_mode:
            _load_boxes_first(pipeline)
        for transform, successor in pairwise(pipeline):
            if isinstance(transform, YOLOv10LoadImage):
                transform.precedes_mosaic = isinstance(successor, YOLOv10Mosaic)


def loads_masks(dataset: Any) -> bool:
    """Return whether a transform of the built `dataset` loads instance masks."""
    return any(
        getattr(transform, "with_mask", False) or getattr(transform, "mask_type", None)
        for transform in iter_transforms(dataset)
    )


def _delegate_mask_loading(pipeline: list) -> None:
    """Let YOLOv10LoadImage load the masks, as LoadAnnotations would give them the original size."""
    loader = next((item for item in pipeline if isinstance(item, YOLOv10LoadImage)), None)
    for transform in pipeline:
        if loader and isinstance(transform, LoadAnnotations) and transform.with_mask:
            loader.mask_type = BitmapMasks if transform.poly2mask else PolygonMasks
            transform.with_mask = False


def _load_boxes_first(pipeline: list) -> None:
    """Move LoadAnnotations, which resets the boxes, before the first geometric transform."""
    first = next((i for i, transform in enumerate(pipeline) if _may_move_pixels(transform)), None)
    if first is None:
        return
    # The sort is stable, so the other transforms keep their order.
    pipeline[first:] = sorted(pipeline[first:], key=lambda t: not isinstance(t, LoadAnnotations))
    lacks_boxes = all(isinstance(transform, LoadImageFromFile) for transform in pipeline[:first])
    # YOLOv10Mosaic reads `instances` itself.
    if lacks_boxes and not isinstance(pipeline[first], LoadAnnotations | YOLOv10Mosaic):
        pipeline.insert(first, LoadAnnotations())


def _may_move_pixels(transform: Any) -> bool:
    """Return whether a library transform may move pixels. Custom transforms are not reordered."""
    transform_class = type(transform)
    return (
        transform_class.__module__.partition(".")[0] in _LIBRARY_PACKAGES
        and hasattr(transform, "transform")
        and "Load" not in transform_class.__name__
    )
