"""The MMDetection dataset for all supported label formats."""

import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS
from mmdet.structures.mask import PolygonMasks
from mmengine.logging import print_log
from mmengine.registry import DefaultScope

from yolov10_runtime.errors import ConfigError, DataError, format_truncated_list
from yolov10_runtime.media.pixel_scaling import PIXEL_SCALING

from ..utils.masks import POINT_POLYGON
from ..utils.read_cache import cache_reads
from ..utils.wrappers import iter_transforms
from .annotations import AnnotationTable, split_polygons
from .encoded_masks import decode_masks
from .formats.coco import CocoSplit
from .index import SplitSource, find_source, load_labels, log_labels
from .transforms.load import YOLOv10LoadImage, replace_default_loaders
from .transforms.order import loads_masks, prepare_pipeline

_KNOWN_KEYS = dict(data_prefix={"img"}, filter_cfg={"filter_empty_gt", "min_size"})
_STATELESS_TRANSFORMS = {
    "LoadImageFromFile",
    "YOLOv10Letterbox",
    "LoadAnnotations",
    "YOLOv10PackInputs",
}


class DatasetSelection(NamedTuple):
    """The arguments of a YOLOv10Dataset that select its labels. Its methods log nothing.

    The resolver reads labels through it without building a dataset. Paths include `data_root`.
    """

    data_root: str
    split: str
    ann_file: str | None
    image_directory: str | None
    held_out: str | None
    model_classes: Sequence[str] | None
    configured_classes: Sequence[str] | None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "DatasetSelection":
        """Extract the selection from a YOLOv10Dataset's config, without reading the dataset.

        Raises:
            ConfigError: `data_root`, `data_prefix`, `filter_cfg` or `metainfo` is invalid.
        """
        for key, supported_keys in _KNOWN_KEYS.items():
            configured = {name for name, value in (config.get(key) or {}).items() if value}
            if unknown := configured - supported_keys:
                raise ConfigError(
                    f"YOLOv10Dataset's {key} takes {supported_keys}, but not {unknown}."
                )
        data_root, ann_file = config.get("data_root"), config.get("ann_file")
        if not isinstance(data_root, str | os.PathLike | None):
            raise ConfigError(f"data_root takes the path of one dataset, got {data_root!r}.")
        if not (data_root or ann_file):
            raise ConfigError("YOLOv10Dataset needs a data_root or an ann_file.")
        # This also reads a file of class names, as MMEngine does.
        classes = BaseDetDataset._load_metainfo(config.get("metainfo")).get("classes")
        if isinstance(classes, str):
            raise ConfigError(f"metainfo's classes is {classes!r}; write ({classes!r},).")
        root, prefix = os.fspath(data_root or ""), (config.get("data_prefix") or {}).get("img")
        return cls(
            root,
            config.get("split") or ("val" if config.get("test_mode") else "train"),
            ann_file and os.path.abspath(os.path.join(root, ann_file)),
            prefix and os.path.abspath(os.path.join(root, prefix)),
            config.get("held_out"),
            config.get("model_classes"),
            classes,
        )

    @property
    def default_name(self) -> str:
        """The name of the dataset's directory, or of its label file if that is specific."""
        path = Path(self.data_root or self.ann_file or "").absolute()
        is_generic = path.stem.lower() in ("data", "dataset", "annotations", "_annotations.coco")
        return (path.parent.name if is_generic else path.stem) if path.is_file() else path.name

    def find_source(self) -> SplitSource:
        """Return the label files of the split. Raises DataError if there are none."""
        if not self.ann_file:
            source = find_source(self.data_root, self.split)._replace(held_out=self.held_out)
        elif self.ann_file.lower().endswith(".json"):
            file = CocoSplit(Path(self.ann_file))
            source = SplitSource(self.split, file, file)
        else:
            raise ConfigError(
                f"ann_file must be COCO JSON, got {self.ann_file}. For YOLO labels, pass the "
                "data.yaml or the directory as data_root."
            )
        if not self.image_directory:
            return source
        if not isinstance(source.files, CocoSplit):
            raise ConfigError(
                "data_prefix is only for COCO JSON; other formats locate their images."
            )
        return source._replace(
            files=replace(source.files, image_directory=Path(self.image_directory))
        )

    def get_classes(self) -> Sequence[str]:
        """Return the class names in `metainfo`, or else those of the label files."""
        return self.configured_classes or self.find_source().classes

    def load_labels(self) -> AnnotationTable:
        """Return the dataset's `labels`. Raises DataError if they fail validation."""
        return load_labels(self.find_source(), self.model_classes, self.configured_classes)


@DATASETS.register_module()
class YOLOv10Dataset(BaseDetDataset):
    """A COCO, YOLO, VOC, CVAT or LabelMe dataset. Its files are validated and never modified.

    A LoadImageFromFile with default arguments uses the decoder that validated the images.

    Args:
        data_root: A directory, a data.yaml, a COCO JSON file or a CVAT XML file, from which the
            splits are discovered.
        split: 'train', 'val', 'test', or 'all' for every split. Defaults to 'val' in `test_mode`,
            and otherwise to 'train'.
        model_classes: The model's class names. Labels become indices into this list, matched by
            name.
        held_out: For data without a validation split, the encoded checksums of the validation
            images. Set by resolve().
        pixel_scaling: For LoadImageFromFile, as for YOLOv10LoadImage. Set by resolve().
        name: Under which YOLOv10Metric reports this dataset's own AP. resolve() names each of
            several datasets after its path.
        with_mask: Whether each of the `instances` has its polygons as `mask`, which mask AP needs.
            In training, YOLOv10LoadImage then loads `gt_masks`. A pipeline that loads masks implies
            it. An object with only a box gets a polygon without area, for which
            DualAssignMaskHead trains only the box.
        ignore_box_only: Whether such an object gets `ignore_flag` instead, as other mask heads
            need. resolve() sets it for them.
        **kwargs: The arguments of BaseDetDataset. `ann_file` is a COCO JSON file relative to
            `data_root`, which replaces split discovery. `data_prefix=dict(img=...)` is the image
            directory of a COCO file, which is otherwise searched for. `metainfo=dict(classes=...)`
            selects and orders the classes. `filter_cfg` takes `filter_empty_gt` and `min_size`, as
            for CocoDataset.

    Attributes:
        labels: The split's validated annotations.

    Raises:
        ConfigError: An argument is invalid.
        DataError: The labels cannot be found, fail validation, or lack the requested masks.
    """

    METAINFO: ClassVar[dict] = dict(palette="random")
    labels: AnnotationTable

    def __init__(
        self,
        data_root: str | os.PathLike[str] | None = "",
        split: str | None = None,
        model_classes: Sequence[str] | None = None,
        held_out: str | None = None,
        pixel_scaling: int = PIXEL_SCALING,
        name: str | None = None,
        with_mask: bool = False,
        ignore_box_only: bool = False,
        **kwargs: Any,
    ) -> None:
        self.selection = DatasetSelection.from_config(
            dict(
                kwargs,
                data_root=data_root,
                split=split,
                model_classes=model_classes,
                held_out=held_out,
            )
        )
        self.split = self.selection.split
        self.held_out, self.name = held_out, name
        kwargs["data_prefix"] = {k: v for k, v in (kwargs.get("data_prefix") or {}).items() if v}
        kwargs["serialize_data"] = False
        is_lazy = kwargs.pop("lazy_init", False)
        super().__init__(data_root=os.fspath(data_root or ""), lazy_init=True, **kwargs)
        replace_default_loaders(self, pixel_scaling)
        prepare_pipeline(self)
        self.with_mask, self.ignore_box_only = with_mask or loads_masks(self), ignore_box_only
        for transform in iter_transforms(self) if with_mask and not self.test_mode else ():
            if isinstance(transform, YOLOv10LoadImage):
                transform.mask_type = transform.mask_type or PolygonMasks
        if not is_lazy:
            self.full_init()

    @cache_reads()
    def load_data_list(self) -> list:
        """Load `labels`, and return its image indices as the data list."""
        self.labels = self.selection.load_labels()
        log_labels(self.labels, self.selection.find_source(), self.selection.configured_classes)
        if self.with_mask:
            self._load_masks()
        self._metainfo["classes"] = tuple(self.labels.classes)
        self.cat_ids = self.labels.category_ids  # under CocoDataset's name
        metainfo = dict(unlisted_labels=self.labels.unlisted_labels, dataset_name=self.name)
        self._sample_metainfo = {key: value for key, value in metainfo.items() if value}
        return list(range(len(self.labels)))

    def _load_masks(self) -> None:
        """Convert the bitmaps of `labels` to polygons, and log the objects without a mask."""
        files, is_target = self.selection.find_source().files, ~self.labels.is_crowd
        has_masks = self.labels.has_masks
        self.labels, errors = decode_masks(self.labels, is_target | self.test_mode)
        is_box_only = (np.diff(self.labels.polygon_spans)[:, 0] == 0)[is_target]
        details = f" {len(errors)} are invalid: {format_truncated_list(errors, 3)}." * bool(errors)
        if is_box_only.all() or not has_masks:
            raise DataError(
                f"{files} has no masks: its objects have only boxes.{details} Label them with "
                "polygons, or use a config for boxes, such as yolov10_n_finetune."
            )
        if is_box_only.any():
            effect = "Their boxes are still used"
            effect = "They are ignored" if self.ignore_box_only else effect
            counts = f"{is_box_only.sum()} of {len(is_box_only)} objects in the {self.split} split"
            print_log(f"{counts} have no mask. {effect}.{details}", "current", logging.WARNING)

    def filter_data(self) -> list:
        """Return the image indices that pass `filter_cfg`, repeated once per tile sample."""
        if self.test_mode:
            return self.data_list
        table, filter_cfg = self.labels, self.filter_cfg or {}
        sample_counts = (table.shapes.min(1) >= (filter_cfg.get("min_size") or 0)) * 1
        if filter_cfg.get("filter_empty_gt"):
            sample_counts *= np.isin(self.data_list, table.image_indices[~table.is_crowd])
        for transform in iter_transforms(self):
            if isinstance(transform, YOLOv10LoadImage) and transform.tile:
                sample_counts *= transform.count_tile_samples(table)
        return np.repeat(self.data_list, sample_counts).tolist()

    def get_data_info(self, idx: int) -> dict:
        """Return sample `idx` in mmdet's format, with boxes as x1, y1, x2, y2 in source pixels."""
        self.full_init()
        table, image_index = self.labels, self.data_list[idx]
        rows = table.get_box_indices(image_index)
        columns = (table.boxes, table.labels, table.is_crowd, table.areas, table.polygon_spans)
        instances = []
        for box, label, is_crowd, area, (start, stop) in zip(
            *(column[rows].tolist() for column in columns)
        ):
            instances.append(dict(bbox=box, bbox_label=label, ignore_flag=int(is_crowd), area=area))
            if self.with_mask:
                instances[-1]["mask"] = self._get_mask(table.polygon_points[start:stop])
                instances[-1]["ignore_flag"] |= self.ignore_box_only and stop == start
            elif stop > start and not self.test_mode:
                instances[-1]["polygon"] = table.polygon_points[start:stop]
        height, width = table.shapes[image_index].tolist()
        return dict(
            img_path=table.get_path(image_index),
            img_id=table.image_ids[image_index].item(),
            height=height,
            width=width,
            instances=instances,
            sample_idx=idx % len(self),
        )

    def _get_mask(self, points: np.ndarray) -> list[list[float]]:
        """Return joined polygons as flat x, y lists."""
        if self.test_mode:  # the file's decimals: float32 would round some pixels differently
            points = points.astype(str).astype(np.float64)
        return [part.ravel().tolist() for part in split_polygons(points)] or [[*POINT_POLYGON]]

    def prepare_data(self, idx: int) -> Any:
        """Run the pipeline, and add `unlisted_labels` and `dataset_name` to the packed sample."""
        result = super().prepare_data(idx)
        samples = (result or {}).get("data_samples", [])  # several with test-time augmentation
        for sample in samples if isinstance(samples, list) else [samples]:
            for key, value in self._sample_metainfo.items():
                sample.set_field(value, key, field_type="metainfo")
        return result

    def __getitems__(self, indices: list[int]) -> list:
        """Load a DataLoader's batch, in parallel on torch's threads if no transform has state."""
        thread_count = min(torch.get_num_threads(), len(indices))
        transform_names = {type(transform).__name__ for transform in self.pipeline.transforms}
        if thread_count < 2 or not transform_names <= _STATELESS_TRANSFORMS:
            return [self[index] for index in indices]
        with ThreadPoolExecutor(thread_count) as pool:
            return list(pool.map(self.__getitem__, indices))

    def get_cat_ids(self, idx: int) -> list[int]:
        """Return the label of each box of sample `idx`."""
        return [instance["bbox_label"] for instance in self.get_data_info(idx)["instances"]]


def load_dataset(
    path: str | os.PathLike[str],
    split: str = "train",
    pipeline: Sequence = (),
    classes: Sequence[str] | None = None,
) -> YOLOv10Dataset:
    """Load and validate one split of a dataset.

    Args:
        path: A directory, a data.yaml, a COCO JSON file or a CVAT XML file.
        split: 'train', 'val', 'test', or 'all' for every split.
        pipeline: Transforms or their configs, applied when the dataset is indexed.
        classes: Selects and orders the classes. Defaults to those of the data.

    Returns:
        The dataset, in `test_mode` unless `split` is 'train'.

    Raises:
        DataError: The labels cannot be found or fail validation.
    """
    with DefaultScope.overwrite_default_scope("mmdet"):
        return YOLOv10Dataset(
            path,
            split,
            pipeline=list(pipeline),
            metainfo=dict(classes=classes) if classes else None,
            test_mode=split != "train",
        )
