"""Converts frames to predictions: preprocessing, batched or tiled inference, and postprocessing."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .backends import Backend
from .errors import ImageError
from .geometry.boxes import compute_box_areas
from .geometry.letterbox import (
    apply_letterbox,
    compute_scaled_size,
    get_reduction_factor,
    resize,
    scale_and_pad,
)
from .geometry.scale_translate import ScaleTranslate
from .geometry.scales import merge_scales
from .geometry.tiles import compute_max_detections, detect_in_tiles
from .masks import Masks
from .media.frame import Frame
from .media.images import read_image
from .postprocess.nms import DUPLICATE_IOU, apply_nms
from .postprocess.selection import Detections, PostprocessConfig
from .prediction import Prediction

Result = Prediction | ImageError
_PassInput = tuple[np.ndarray, ScaleTranslate, tuple[int, ...]]  # pixels, transform, source shape
_PassOutput = tuple[Detections, bool]  # and whether the detection limit truncated them
_BUCKET_STEP = 128  # pixels between the padded sizes of images at a fixed scale
_log = logging.getLogger(__name__)


class PreparedInput(NamedTuple):
    """A decoded and preprocessed frame."""

    frame: Frame
    shape: tuple[int, int]  # the original's (height, width)
    pixels: np.ndarray  # the network's input, or the image to crop tiles from
    transform: ScaleTranslate  # from the original's pixels to the network's
    tile_shape: tuple[int, int] | None = None
    whole_image: tuple[np.ndarray, ScaleTranslate] | None = None  # the whole-image pass's input


@dataclass
class Pipeline:
    """The prediction steps, with the settings of one inferencer call.

    Attributes:
        scale: a fixed scale factor, or None to fit each image into `imgsz`.
        scales_max_detections: whether the detection limit grows with the scaled image's area.
        warned_limits: the detection limits that were logged as reached; shared between calls.
        batch_size: None selects the backend's default.
        throughput: see `Backend.start`.
    """

    backend: Backend
    selection: PostprocessConfig
    imgsz: int
    scale: float | None
    padding: str
    removes_duplicates: bool
    nms_iou: float
    scales_max_detections: bool
    warned_limits: set[int]
    batch_size: int | None = None
    throughput: bool = False

    def get_batch_size(self, image_shape: tuple[int, ...]) -> int:
        """Returns the batch size for network inputs of this (height, width)."""
        return self.backend.get_batch_size(image_shape, self.batch_size)

    def prepare_input(self, frame: Frame) -> PreparedInput | ImageError:
        """Decodes, scales and pads `frame`. Returns the error if it is unreadable."""
        if frame.error:
            return frame.error
        info = self.backend.info
        # An end-to-end graph runs the whole-image pass itself.
        needs_whole_image = not self.scale or (info.whole_image_pass and not info.letterboxes)
        if frame.image is None:
            try:
                image, shape = read_image(
                    frame.path or "",
                    self.imgsz if needs_whole_image else None,
                    self.scale,
                    pixel_scaling=info.pixel_scaling,
                    on_truncated=_log.warning,
                )
            except ImageError as error:
                return error
            if image.shape[:2] == shape:
                frame = replace(frame, image=image)
        else:
            image, shape = frame.image, (frame.image.shape[0], frame.image.shape[1])
        target = info.rectangle or self.imgsz
        fit_image = partial(apply_letterbox, image, target, self.padding, info.stride, shape)
        if not self.scale:
            return PreparedInput(frame, shape, *fit_image())
        whole_image = fit_image() if needs_whole_image else None
        size = compute_scaled_size(shape, self.scale)
        if tile_shape := info.get_tile_shape(size):
            if get_reduction_factor(shape, size) > 1:  # crop_tile does not anti-alias
                image = resize(image, *size, shape)
            transform = ScaleTranslate(size[1] / shape[1], size[0] / shape[0])
        else:
            step = max(info.stride, _BUCKET_STEP) if self.padding == "bucket" else info.stride
            image, transform = scale_and_pad(image, self.scale, step, shape)
        return PreparedInput(frame, shape, image, transform, tile_shape, whole_image)

    def predict_frame(self, frame: Frame) -> Result:
        """Returns the prediction for one frame, or its error if it is unreadable."""
        item = self.prepare_input(frame)
        return item if isinstance(item, ImageError) else self.start_batch([item])()[0]

    def start_batch(self, batch: list[PreparedInput]) -> Callable[[], list[Prediction]]:
        """Starts inference on inputs of one shape, or on a single tiled input.

        Returns:
            A function that waits for and returns each input's prediction.
        """
        first = batch[0]
        if first.tile_shape:
            size = compute_scaled_size(first.shape, self.scale or 1)
            limit = self._get_max_detections(size)
            return lambda: [self._build_prediction(first, self._detect_tiled(first, size), limit)]
        limit = self._get_max_detections(first.pixels.shape)
        if self.scales_max_detections:  # padding may push it just beyond an export's `max_det`
            limit = self.backend.info.clamp_max_detections(limit)
        finish = self._start_pass([(i.pixels, i.transform, i.shape) for i in batch], limit)
        return lambda: [self._build_prediction(i, o, limit) for i, o in zip(batch, finish())]

    def _get_max_detections(self, size: tuple[int, ...]) -> int:
        limit = self.selection.max_detections
        return compute_max_detections(size, limit) if self.scales_max_detections else limit

    def _build_prediction(self, item: PreparedInput, output: _PassOutput, limit: int) -> Prediction:
        """Adds the whole-image pass, applies `limit`, and warns the first time it is reached."""
        detections, is_truncated = output
        detections = self._add_whole_image_pass(item, detections)
        if (is_truncated or len(detections) > limit) and not self.warned_limits:
            self.warned_limits.add(limit)
            message = "%s reaches max_det, the limit of %d detections; increase it to keep more."
            _log.warning(message, item.frame.path or "An image", limit)
        kept = detections.take(slice(limit))
        masks = None if kept.masks is None else Masks(kept.masks, item.shape)
        return Prediction(kept.boxes, kept.scores, kept.labels, item.shape, item.frame, masks=masks)

    def _detect_tiled(self, item: PreparedInput, size: tuple[int, int]) -> _PassOutput:
        assert item.tile_shape
        limit = self.backend.info.clamp_max_detections(self._get_max_detections(item.tile_shape))
        truncation_flags: list[bool] = []

        def detect_tiles(tiles: list[np.ndarray]) -> list[Detections]:
            outputs = self._start_pass([(t, ScaleTranslate(1, 1), t.shape) for t in tiles], limit)()
            truncation_flags.extend(is_truncated for _, is_truncated in outputs)
            return [detections for detections, _ in outputs]

        batch_size = self.get_batch_size(item.tile_shape)
        detections = detect_in_tiles(detect_tiles, item.pixels, size, item.tile_shape, batch_size)
        return detections.restore(item.transform, item.shape), any(truncation_flags)

    def _add_whole_image_pass(self, item: PreparedInput, tiled: Detections) -> Detections:
        if not (item.whole_image and self.scale):
            return tiled
        # Not the caller's limit: small objects, which the merge discards, would exhaust a low one.
        limit = self.backend.info.clamp_max_detections(self.backend.info.default_max_det)
        ((whole, _),) = self._start_pass([(*item.whole_image, item.shape)], limit)()
        return merge_scales(tiled, whole, self.imgsz / self.scale)

    def _start_pass(
        self, batch: list[_PassInput], limit: int, oversampling: int = 2
    ) -> Callable[[], list[_PassOutput]]:
        """Starts one forward pass, and returns a function that waits for its outputs.

        Each output is in source pixels, and has at least `limit` rows if the image has as many.
        """
        # Some rows will be filtered out, and any beyond `limit` show that it was reached.
        maximum = self.backend.info.max_det or math.inf
        row_count = int(max(min(oversampling * limit, maximum), limit))
        selection = self.selection._replace(max_detections=row_count)
        images = [pixels for pixels, _, _ in batch]
        finish = self.backend.start(images, selection, self.nms_iou, self.throughput)

        def postprocess(item: _PassInput, detections: Detections) -> _PassOutput:
            _, transform, shape = item
            is_truncated = len(detections) == row_count
            detections = detections.restore(transform, shape)
            # Clipping leaves no area of a box that lies entirely in the padding.
            detections = detections.take(compute_box_areas(detections.boxes) > 0)
            if self.removes_duplicates:
                detections = apply_nms(detections, DUPLICATE_IOU, len(detections))
            if is_truncated and len(detections) < limit and row_count < maximum:
                return self._start_pass([item], limit, 4 * oversampling)()[0]
            return detections, is_truncated

        return lambda: list(map(postprocess, batch, finish()))
