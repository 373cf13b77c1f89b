"""The pipeline transforms that decode images."""

import logging
from typing import Any

import numpy as np
from mmcv import transforms
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import PolygonMasks
from mmengine.dataset import Compose
from mmengine.logging import print_log
from torch.utils.data import get_worker_info

from yolov10_runtime.errors import ImageError
from yolov10_runtime.geometry.letterbox import (
    compute_fitted_size,
    compute_scaled_size,
    resize,
    validate_imgsz,
    validate_tile,
)
from yolov10_runtime.media.images import read_image
from yolov10_runtime.media.pixel_scaling import PIXEL_SCALING

from ...utils.wrappers import iter_transforms
from ..annotations import AnnotationTable
from ..tile_planning import count_samples
from .targets import Targets, get_targets, set_image_and_targets
from .tile_sampling import sample_random_tile, sample_whole_image, should_sample_whole_image

_COMPOSE_TYPES = (Compose, transforms.Compose)
_POOL_SIZE, _MAX_TILES_PER_DECODE = 48, 8


@TRANSFORMS.register_module()
class YOLOv10LoadImage(BaseTransform):
    """Load `img` with its long side at `imgsz`, and its boxes as LoadAnnotations would.

    Args:
        imgsz: The long side of the loaded image in pixels, a multiple of 32.
        cache_mb: Memory for decoded images in MiB, divided among a loader's workers.
        tile: Tile side in source pixels. If set, each sample is a random tile scaled to `imgsz`.
            resolve() replaces 'auto' with a number or None.
        whole_image_pass: With `tile`, some samples are whole images, for objects that exceed a
            tile. If omitted, resolve() decides it from the labels.
        pixel_scaling: The version of the conversion from 16-bit and transparent images. resolve()
            sets it for weights that were trained with an earlier one.
        with_mask: Also load `gt_masks`, as PolygonMasks.
    """

    def __init__(
        self,
        imgsz: int = 640,
        cache_mb: float = 0,
        tile: int | str | None = None,
        whole_image_pass: bool = False,
        pixel_scaling: int = PIXEL_SCALING,
        with_mask: bool = False,
    ) -> None:
        self.mask_type = PolygonMasks if with_mask else None
        self.imgsz, self.cache_mb = validate_imgsz(imgsz), cache_mb
        self.tile = None if tile in (None, "auto", "off") else validate_tile(tile, imgsz)
        self.whole_image_pass, self.pixel_scaling = whole_image_pass, pixel_scaling
        self.precedes_mosaic = False  # YOLOv10Mosaic needs neither `gt_bboxes` nor a writable `img`
        self._cache: dict[str, tuple[np.ndarray, tuple[int, int]]] = {}
        self._cached_bytes, self._dataset_bytes, self._tiles_per_decode = 0, 0.0, 1
        self._pool: list[dict] = []

    def __getstate__(self) -> dict:
        """Omit the cache, so that spawned workers do not each receive a copy."""
        return dict(vars(self), _cache={}, _cached_bytes=0)

    def count_tile_samples(self, table: AnnotationTable) -> np.ndarray:
        """Return the (N,) samples per epoch of `table`'s images, and set the tiles per decode."""
        assert self.tile
        objects = (table.boxes[~table.is_crowd], table.image_indices[~table.is_crowd])
        counts = np.add(*count_samples(table.shapes, *objects, self.tile, self.whole_image_pass))
        self._dataset_bytes = 3 * table.shapes.prod(1).sum() * (self.imgsz / self.tile) ** 2
        self._tiles_per_decode = min(round(counts.mean()), _MAX_TILES_PER_DECODE)
        return counts

    def start_epoch(self, closed: bool, batch_size: int) -> None:
        """Discard the pending tile samples. The arguments are used only by YOLOv10Mosaic."""
        self._pool = []  # so that a resumed epoch equals an uninterrupted one

    def transform(self, results: dict) -> dict | None:
        """Return a sample with `img` (BGR uint8) and its boxes, or None for an unreadable image."""
        if len(self._pool) >= _POOL_SIZE:
            return self._pool.pop(np.random.randint(len(self._pool)))
        try:
            image, shape = self._cache.get(results["img_path"]) or self._load_image(
                results["img_path"]
            )
        except ImageError as error:
            print_log(f"Left out {error}", "current", logging.WARNING)
            return None
        targets = get_targets(results, self, self.mask_type)
        if self.tile:
            # If the images do not all fit the cache, each decode yields several tiles.
            sample_count = (
                self._tiles_per_decode if self._dataset_bytes > self._cache_limit_bytes else 1
            )
            targets = targets.drop_ignored()
            self._pool += [
                self._create_sample(results, image, shape, targets) for _ in range(sample_count)
            ]
            return self._pool.pop(np.random.randint(len(self._pool)))
        if not (image.flags.writeable or self.precedes_mosaic):
            image = image.copy()  # several of mmdet's transforms write into `img`
        targets = targets.rescale(shape, image.shape)
        set_image_and_targets(results, image, targets, lazy=self.precedes_mosaic)
        results.update(ori_shape=shape, scale_factor=targets.scale)
        return results

    def _create_sample(
        self, results: dict, image: np.ndarray, shape: tuple[int, int], targets: Targets
    ) -> dict:
        """Return a copy of `results` with a random tile of `image`, or with the whole image."""
        assert self.tile
        is_whole = self.whole_image_pass and should_sample_whole_image(
            shape, targets.boxes, self.tile
        )
        targets = targets.rescale(shape, image.shape)
        if is_whole:
            pixels, targets = sample_whole_image(image, targets, self.imgsz)
        else:
            pixels, targets = sample_random_tile(image, targets, self.imgsz, self.whole_image_pass)
        height, width = pixels.shape[:2]
        sample = dict(results, ori_shape=(height, width), height=height, width=width)
        sample.update(scale_factor=(1.0, 1.0), ori_instances=None)
        set_image_and_targets(sample, pixels, targets, lazy=self.precedes_mosaic)
        return sample

    @property
    def _cache_limit_bytes(self) -> float:
        """This process's part of `cache_mb`."""
        return self.cache_mb * 2**20 / (info.num_workers if (info := get_worker_info()) else 1)

    def _load_image(self, path: str) -> tuple[np.ndarray, tuple[int, int]]:
        """Decode and resize an image, and return it with its original (height, width)."""
        if self.tile:
            scale = self.imgsz / self.tile
            image, shape = read_image(path, scale=scale, pixel_scaling=self.pixel_scaling)
            image = resize(image, *compute_scaled_size(shape, scale), shape)
        else:
            image, shape = read_image(path, self.imgsz, pixel_scaling=self.pixel_scaling)
            image = resize(image, *compute_fitted_size(*shape, self.imgsz), shape)
        # Each image is used once per epoch, so eviction would not raise the hit rate.
        if self._cached_bytes + image.nbytes <= self._cache_limit_bytes:
            image.flags.writeable = False
            self._cache[path] = image, shape
            self._cached_bytes += image.nbytes
        return image, shape


class LoadImageFromFile(transforms.LoadImageFromFile):
    """mmcv's loader with this package's decoder. DetInferencer finds it by its class name."""

    def __init__(self, to_float32: bool, pixel_scaling: int) -> None:
        super().__init__(to_float32)
        self.pixel_scaling = pixel_scaling

    def transform(self, results: dict) -> dict:
        """Set `img` to the full-size BGR image at `img_path`, with its shape keys."""
        image, shape = read_image(results["img_path"], pixel_scaling=self.pixel_scaling)
        image = image.astype(np.float32) if self.to_float32 else image
        results.update(img=image, img_shape=shape, ori_shape=shape)
        return results


def replace_default_loaders(dataset: Any, pixel_scaling: int) -> None:
    """Replace each of mmcv's LoadImageFromFile that has default arguments, in place.

    OpenCV rotates and scales some files differently from the decoder that validated the images.

    Args:
        dataset: A built dataset. Wrappers such as RandomChoice are searched too.
        pixel_scaling: As for YOLOv10LoadImage.
    """
    for owner in [t for t in iter_transforms(dataset) if isinstance(t, _COMPOSE_TYPES)]:
        for index, transform in enumerate(owner.transforms):
            if type(transform) is transforms.LoadImageFromFile and vars(transform) == vars(
                transforms.LoadImageFromFile(transform.to_float32)
            ):
                owner.transforms[index] = LoadImageFromFile(transform.to_float32, pixel_scaling)
