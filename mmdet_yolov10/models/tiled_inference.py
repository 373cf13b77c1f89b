"""Evaluates a sample of `YOLOv10Letterbox(tile=...)`, for the detector and for any backend."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.geometry.scale_translate import ScaleTranslate
from yolov10_runtime.geometry.scales import merge_scales
from yolov10_runtime.geometry.tiles import detect_in_tiles
from yolov10_runtime.postprocess.selection import Detections

from .head.decode import get_postprocess_config


def detect_at_tile_scale(
    detect: Callable[[list[np.ndarray], dict], list[Detections]],
    pixels: np.ndarray,
    meta: dict,
    test_cfg: dict,
    tile_shape: tuple[int, int] | None,
    batch_size: int = 1,
) -> Detections:
    """Runs the tile scale and, if `meta` has `whole_imgsz`, the whole-image pass.

    Args:
        detect: Takes (height, width, 3) images of one shape, and their metainfo. Returns each
            image's detections in its own pixels.
        pixels: The sample's (height, width, 3) image, scaled and padded.
        meta: The sample's metainfo.
        test_cfg: The detector's `test_cfg`, which limits the number of detections.
        tile_shape: (height, width), or None for a single pass over `pixels`.
        batch_size: The maximum number of tiles per call of `detect`.

    Returns:
        Detections in the coordinates of `pixels`, by descending score.
    """

    def detect_images(images: list[np.ndarray]) -> list[Detections]:
        return detect(images, dict(meta, img_shape=images[0].shape[:2]))

    size = (pixels.shape[0], pixels.shape[1])
    if tile_shape:
        detections = detect_in_tiles(detect_images, pixels, size, tile_shape, batch_size)
    else:
        (detections,) = detect_images([pixels])
    if imgsz := meta.get("whole_imgsz"):
        padding = ScaleTranslate(1, 1, *meta["letterbox"][2:])
        left, top = int(padding.shift_x), int(padding.shift_y)
        content = pixels[top : size[0] - top, left : size[1] - left]
        whole_pixels, mapping = apply_letterbox(content, imgsz)
        (whole,) = detect_images([whole_pixels])
        whole = whole.restore(mapping, content.shape).transform(padding)
        whole = replace(whole, boxes=whole.boxes.astype(np.float32))
        detections = merge_scales(detections, whole, imgsz)
    return detections.take(slice(get_postprocess_config(test_cfg, meta)[0].max_detections))
