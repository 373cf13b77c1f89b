"""The letterbox as a pipeline transform."""

from collections.abc import Sequence

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from yolov10_runtime.choices import PADDINGS
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.letterbox import (
    apply_letterbox,
    scale_and_pad,
    validate_imgsz,
    validate_tile,
)
from yolov10_runtime.geometry.scale_translate import ScaleTranslate

from ...utils.masks import build_masks, extract_polygons
from .targets import get_targets, set_image_and_targets, validate_no_seg_map


@TRANSFORMS.register_module()
class YOLOv10Letterbox(BaseTransform):
    """Scale the image's long side to `imgsz`, center it on grey padding, and move the targets.

    It records `letterbox` (scale_x, scale_y, shift_x, shift_y) and removes `scale_factor`, so that
    a head that would undo only the scale fails instead of misplacing every box.

    Args:
        imgsz: The network's input size in pixels, a multiple of 32.
        padding: 'square' pads to `imgsz` on both axes, and 'rect' to the next multiple of 32.
            'margin' is 'rect' with a minimum border, and 'bucket' pads further to one of five
            shapes.
        tile: Tile side in source pixels. If set, images of any size are scaled by imgsz / tile.
        whole_image_pass: With `tile`, the detector also runs on the whole image at `imgsz`, for
            large objects.
        rectangle: A (height, width) to fit the image into, in place of `imgsz` and `padding`.
            resolve() sets it for an export with such an input.
    """

    def __init__(
        self,
        imgsz: int = 640,
        padding: str = "square",
        tile: int | None = None,
        whole_image_pass: bool = False,
        rectangle: Sequence[int] | None = None,
    ) -> None:
        if padding not in PADDINGS:
            raise ConfigError(f"padding must be one of {PADDINGS}, got {padding!r}.")
        self.imgsz, self.padding = validate_imgsz(imgsz), padding
        self.tile = tile and validate_tile(tile, imgsz)
        self.whole_image_pass, self.rectangle = whole_image_pass, rectangle

    def transform(self, results: dict) -> dict:
        """Letterbox `img`, move `gt_bboxes` and `gt_masks` with it, and record `letterbox`."""
        validate_no_seg_map(results, self)
        if self.tile:
            image, mapping = scale_and_pad(results["img"], self.imgsz / self.tile)
            results["tile"] = self.tile
            if self.whole_image_pass:
                results["whole_imgsz"] = self.imgsz
        else:
            target = self.rectangle or self.imgsz
            image, mapping = apply_letterbox(results["img"], target, self.padding)
        boxes = results.get("gt_bboxes")
        if isinstance(boxes, np.ndarray):
            results["gt_bboxes"] = mapping.transform_boxes(boxes).astype(
                np.result_type(boxes, np.float32)
            )
        elif boxes is not None:
            boxes.rescale_(mapping[:2])
            boxes.translate_(mapping[2:])
        if (masks := results.get("gt_masks")) is not None:
            objects = [list(map(mapping.transform_points, p)) for p in extract_polygons(masks)]
            results["gt_masks"] = build_masks(objects, image.shape, type(masks))
        letterbox = tuple(ScaleTranslate(*results.pop("scale_factor", (1, 1))).compose(mapping))
        results.update(img=image, img_shape=image.shape[:2], letterbox=letterbox)
        if "ori_instances" in results:  # a plugin transform has put `instances` in `img`'s pixels
            set_image_and_targets(results, image, get_targets(results, self))
        return results
