"""The recipe's geometric augmentation as one transform, so that each pixel is warped once."""

from itertools import chain

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.letterbox import validate_imgsz

from .affine import render_layout, sample_random_view, select_visible_objects, transform_masks
from .copy_paste import copy_paste
from .mosaic_layout import (
    MosaicLayout,
    MosaicSample,
    build_centered_layout,
    build_mosaic_layout,
    build_mosaic_sample,
)
from .targets import Targets, get_targets, set_image_and_targets

_STALE_KEYS = ("scale_factor", "homography_matrix", "letterbox")


@TRANSFORMS.register_module()
class YOLOv10Mosaic(BaseTransform):
    """Apply mosaic, copy-paste, random scale and translation, mixup and horizontal flip.

    After mosaic is closed for the final epochs, only the letterbox, scale, translation and flip
    remain.

    Args:
        imgsz: The output side in pixels, a multiple of 32.
        scale: The zoom is uniform in [1 - scale, 1 + scale].
        translate: The maximum shift of the center, as a fraction of `imgsz`.
        mosaic: The probability of a four-image mosaic.
        mixup: The probability of blending a mosaic with a second one.
        copy_paste: The fraction of the eligible objects with polygons that is pasted, mirrored.
        flip: The probability of a horizontal flip.
        buffer_size: The number of recent images from which the other mosaic tiles are sampled.
            Defaults to 8 batches, at most 1000.
        max_object_share: An image is excluded from mosaics, which would crop its objects, if its
            median box is longer than this fraction of its long side.
    """

    def __init__(
        self,
        imgsz: int = 640,
        scale: float = 0.5,
        translate: float = 0.1,
        mosaic: float = 1.0,
        mixup: float = 0.0,
        copy_paste: float = 0.0,
        flip: float = 0.5,
        buffer_size: int | None = None,
        max_object_share: float | None = None,
    ) -> None:
        if not 0 <= scale < 1:
            raise ConfigError(f"YOLOv10Mosaic: scale must be in [0, 1), got {scale}.")
        fractions = dict(
            translate=translate, mosaic=mosaic, mixup=mixup, copy_paste=copy_paste, flip=flip
        )
        for name, value in fractions.items():
            if not 0 <= value <= 1:
                raise ConfigError(f"YOLOv10Mosaic: {name} must be in [0, 1], got {value}.")
        self.imgsz, self.buffer_size = validate_imgsz(imgsz), buffer_size
        self.translate, self.mosaic, self.mixup, self.copy_paste, self.flip = fractions.values()
        self.scale, self.max_object_share = scale, max_object_share
        self.start_epoch(closed=False, batch_size=32)

    def start_epoch(self, closed: bool, batch_size: int) -> None:
        """Empty the image buffer, so that a resumed epoch equals an uninterrupted one.

        Args:
            closed: Disables mosaic, copy-paste and mixup for this epoch.
            batch_size: Determines the default `buffer_size`.
        """
        self._is_closed = closed
        self._capacity = self.buffer_size or min(8 * batch_size, 1000)
        self._buffer: list[MosaicSample] = []

    def transform(self, results: dict) -> dict:
        """Replace `img` by an augmented (imgsz, imgsz, 3) image, and the targets by its own."""
        targets = get_targets(results, self)
        sample = build_mosaic_sample(
            results["img"], targets, self.imgsz, results.get("img_path", "")
        )
        flip = np.random.random() < self.flip
        allows_mosaic = not self._is_closed and not self._has_large_objects(sample)
        is_mosaic = allows_mosaic and np.random.random() < self.mosaic
        if allows_mosaic and self.mosaic:
            self._buffer = [*self._buffer, sample][-self._capacity :]
        layouts = [
            self._build_mosaic([sample]) if is_mosaic else build_centered_layout(sample, self.imgsz)
        ]
        if is_mosaic and np.random.random() < self.mixup:
            layouts.append(self._build_mosaic([]))

        views = (self._render_random_view(layout, flip, targets.mask_type) for layout in layouts)
        images, boxes, labels, masks = zip(*views)
        image = images[0]
        if len(images) > 1:
            ratio = np.random.beta(32, 32)
            cv2.addWeighted(image, ratio, images[1], 1 - ratio, 0, image)
        all_labels = np.concatenate(labels)
        for key in _STALE_KEYS:
            results.pop(key, None)
        columns = (np.concatenate(boxes), all_labels, np.zeros(len(all_labels), bool))
        targets = Targets(*columns, list(chain(*masks)), mask_type=targets.mask_type)
        set_image_and_targets(results, image, targets)
        results.update(
            ori_instances=None,  # there is no single original image any more
            img_paths=tuple(tile.sample.path for layout in layouts for tile in layout.tiles),
        )
        return results

    def _has_large_objects(self, sample: MosaicSample) -> bool:
        """Return whether the sample's median box exceeds `max_object_share`."""
        if self.max_object_share is None or not len(sample.boxes):
            return False
        sides = (sample.boxes[:, 2:] - sample.boxes[:, :2]) * sample.scale
        return bool(np.median(sides.max(1)) > self.max_object_share * self.imgsz)

    def _build_mosaic(self, samples: list[MosaicSample]) -> MosaicLayout:
        """Fill `samples` up to four from the buffer, lay them out, and apply copy-paste."""
        buffer_indices = np.random.randint(len(self._buffer), size=4 - len(samples)).tolist()
        layout = build_mosaic_layout(
            samples + [self._buffer[index] for index in buffer_indices], self.imgsz
        )
        return copy_paste(layout, self.copy_paste) if self.copy_paste else layout

    def _render_random_view(
        self, layout: MosaicLayout, flip: bool, mask_type: type | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return the pixels, boxes, labels and any masks of a randomly scaled and shifted crop."""
        view = sample_random_view(layout.size, self.imgsz, self.scale, self.translate, flip)
        boxes, indices = select_visible_objects(layout, view, self.imgsz)
        masks = transform_masks(layout, view, self.imgsz, indices) if mask_type else []
        return render_layout(layout, view, self.imgsz), boxes, layout.labels[indices], masks
