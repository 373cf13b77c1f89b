"""Packs a sample without copying its pixels or its metadata."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.datasets.transforms import PackDetInputs
from mmdet.registry import TRANSFORMS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import BaseBoxes
from mmengine.structures import InstanceData

from .targets import validate_no_seg_map

_META_KEYS = ("img_id", "img_path", "img_paths", "ori_shape", "img_shape", "instances")
_GEOMETRY_KEYS = ("letterbox", "tile", "whole_imgsz", "scale_factor", "flip", "flip_direction")


@TRANSFORMS.register_module()
class YOLOv10PackInputs(PackDetInputs):
    """Pack an image, its boxes and its masks as PackDetInputs does, without copying the pixels.

    Args:
        meta_keys: The keys to copy into the sample's metainfo. Those that map predictions back to
            the original image, such as `letterbox` and `tile`, are always added.
    """

    def __init__(self, meta_keys: Sequence[str] = _META_KEYS) -> None:
        super().__init__((*meta_keys, *_GEOMETRY_KEYS))

    def transform(self, results: dict) -> dict:
        """Return `inputs`, a (3, H, W) view of `img`, and `data_samples`, a DetDataSample."""
        validate_no_seg_map(results, self)
        # Metrics read `instances`, in the original image's pixels.
        results["instances"] = results.get("ori_instances", results.get("instances"))
        if results["instances"] is None:
            del results["instances"]
        sample = DetDataSample()
        for key in self.meta_keys:
            if key in results:
                sample.set_field(results[key], key, field_type="metainfo")
        sample.gt_instances = instances = InstanceData()
        if "gt_bboxes" in results:
            boxes, labels = results["gt_bboxes"], results["gt_bboxes_labels"]
            boxes = boxes.tensor.numpy() if isinstance(boxes, BaseBoxes) else boxes
            is_target = results.get("gt_ignore_flags", np.zeros(len(labels))) == 0
            # set_field skips InstanceData's slow length checks.
            instances.set_field(torch.from_numpy(boxes[is_target]), "bboxes")
            instances.set_field(torch.from_numpy(labels[is_target]), "labels")
            if "gt_masks" in results:
                instances.set_field(results["gt_masks"][is_target], "masks")
            if np.count_nonzero(is_target) < len(is_target):
                sample.ignored_instances = InstanceData(
                    bboxes=torch.from_numpy(boxes[~is_target]),
                    labels=torch.from_numpy(labels[~is_target]),
                )
                if "gt_masks" in results:
                    sample.ignored_instances.masks = results["gt_masks"][~is_target]
        pixels = torch.from_numpy(np.require(results["img"], requirements=["C", "W"]))
        return dict(inputs=pixels.permute(2, 0, 1), data_samples=sample)
