"""Converts detections to MMDetection's InstanceData, and maps them to the original image."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.scale_translate import ScaleTranslate
from yolov10_runtime.masks import Masks
from yolov10_runtime.postprocess.masks import build_mask_array
from yolov10_runtime.postprocess.selection import Detections

from ...utils.masks import convert_to_compact_masks


def convert_to_instances(
    detections: Detections, shape: Sequence[int] = (), meta: dict | None = None
) -> InstanceData:
    """Returns `bboxes`, `scores` and `labels` as CPU tensors that share the arrays' memory.

    Any `masks` become an (n, height, width) boolean tensor for an image of this `shape`. They
    become a Masks instead if `meta`, the image's metainfo, has `compact_masks`.
    """
    boxes, scores, labels = map(
        torch.from_numpy, (detections.boxes, detections.scores, detections.labels)
    )
    instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
    if detections.masks is not None:
        instances.masks = _build_instance_masks(detections.masks, shape, meta or {})
    return instances


def _build_instance_masks(items: np.ndarray, shape: Sequence[int], meta: dict) -> Masks | Tensor:
    masks = Masks(items, (shape[0], shape[1]))
    return masks if meta.get("compact_masks") else torch.from_numpy(masks.to_array())


def restore_instances(detections: Detections, meta: dict) -> InstanceData:
    """Returns `convert_to_instances` of `detections`, mapped from input pixels to the original's.

    `meta` is as for `rescale_to_original_image`.
    """
    shape = tuple(meta["ori_shape"][:2])
    return convert_to_instances(detections.restore(_get_input_mapping(meta), shape), shape, meta)


def rescale_to_original_image(instances: InstanceData, meta: dict) -> None:
    """Maps `bboxes` and any `masks` from input pixels to the original image's, in place.

    Args:
        instances: Holds (n, 4) xyxy `bboxes`, as any of MMDetection's heads predicts them.
        meta: The image's `ori_shape`, and `letterbox` or `scale_factor`.

    Raises:
        ConfigError: If `meta` has neither `letterbox` nor `scale_factor`.
    """
    mapping, shape = _get_input_mapping(meta), tuple(meta["ori_shape"][:2])
    boxes = get_box_tensor(instances.bboxes)
    restored = mapping.restore_boxes(boxes.detach().float().cpu().numpy(), shape)
    instances.bboxes = torch.from_numpy(restored).to(boxes.device)
    if (masks := convert_to_compact_masks(instances.get("masks"))) is not None:
        masks = build_mask_array(mask.transform(mapping.invert()) for mask in masks)
        instances.masks = _build_instance_masks(masks, shape, meta)


def _get_input_mapping(meta: dict) -> ScaleTranslate:
    if "letterbox" in meta:
        return ScaleTranslate(*meta["letterbox"])
    if meta.get("scale_factor") is None:
        raise ConfigError(
            "Boxes cannot be mapped to the original image: the scale and padding offset are "
            "missing. Add 'letterbox' (or, after Resize, 'scale_factor') to the packed meta_keys."
        )
    return ScaleTranslate(*meta["scale_factor"][:2])
