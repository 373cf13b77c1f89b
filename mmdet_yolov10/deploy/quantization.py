"""INT8 quantisation with NNCF, and a recall check of its result."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from yolov10_runtime.backends import Backend
from yolov10_runtime.backends.base import build_dense_input
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.errors import WeightsError
from yolov10_runtime.extras import import_extra
from yolov10_runtime.geometry.boxes import compute_pairwise_iou
from yolov10_runtime.geometry.letterbox import apply_letterbox
from yolov10_runtime.media.images import read_image
from yolov10_runtime.postprocess.nms import NMS_IOU
from yolov10_runtime.postprocess.selection import PostprocessConfig

from ..datasets import load_dataset

CALIBRATION_IMAGES = 128
# Attention weights, scores and coordinates need more than 8 bits. Node names derive from module
# attribute names. A graph may lack any of these modules, so NNCF does not validate the patterns.
IGNORED_NODE_PATTERNS = dict(
    attention=".*/attention/(MatMul|Softmax|Mul).*",
    decode=".*/decode/.*",
    letterbox=".*letterbox/.*",
)
_VALIDATION_IMAGES, _MIN_RECALL = 32, 0.75


def load_calibration_images(data: str, info: ModelInfo) -> list[np.ndarray]:
    """Returns up to CALIBRATION_IMAGES letterboxed (height, width, 3) uint8 BGR images or tiles.

    They come from the training split of the dataset `data`, so that validation stays unbiased.
    """
    if info.tile:
        transform = dict(type="YOLOv10LoadImage", imgsz=info.imgsz, tile=info.tile)
        transform.update(whole_image_pass=info.whole_image_pass, pixel_scaling=info.pixel_scaling)
        tiles = load_dataset(data, "train", [transform])
        indices = np.random.default_rng(0).permutation(len(tiles))[:CALIBRATION_IMAGES]
        # A whole image among the tiles is not square yet.
        return [apply_letterbox(tiles[index]["img"], info.imgsz)[0] for index in indices.tolist()]
    labels = load_dataset(data, "train").labels
    indices = np.random.default_rng(0).permutation(len(labels))[:CALIBRATION_IMAGES]
    paths = (labels.get_path(index) for index in indices)
    images = (read_image(path, info.imgsz, pixel_scaling=info.pixel_scaling) for path in paths)
    return [
        apply_letterbox(image, info.input_shape, full_shape=shape)[0] for image, shape in images
    ]


def quantize_model(model: Any, images: Sequence[np.ndarray], info: ModelInfo) -> Any:
    """Returns an INT8 copy of an ONNX or OpenVINO `model`.

    Args:
        model: the fp32 graph.
        images: from `load_calibration_images`.
        info: gives the graph's input format.
    """

    def build_inputs(pixels: np.ndarray) -> dict[str, np.ndarray]:
        if info.form == "split":
            return dict(pixels=pixels[None])
        return dict(images=build_dense_input([pixels], info))

    nncf = import_extra("nncf")
    # nncf.set_log_level would also change the handlers that an application shares with it.
    logging.getLogger("nncf").setLevel(logging.ERROR)
    return nncf.quantize(
        model,
        nncf.Dataset(images, build_inputs),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(images),
        ignored_scope=nncf.Scope(patterns=list(IGNORED_NODE_PATTERNS.values()), validate=False),
    )


def validate_recall(backend: Backend, reference: Backend, images: Sequence[np.ndarray]) -> str:
    """Checks that a quantised model keeps 75% of the reference's detections at score 0.25.

    AP would not show a uniform drop of all scores.

    Args:
        backend: the quantised model.
        reference: the same model in PyTorch.
        images: letterboxed images, of which the first 32 are used.

    Returns:
        The two counts, as a clause for a message.

    Raises:
        WeightsError: if the recall is lower, or `reference` detects nothing.
    """
    selection = PostprocessConfig(0.25, backend.info.clamp_max_detections(300), multi_label=False)
    expected_count = matched_count = 0
    for pixels in images[:_VALIDATION_IMAGES]:
        expected, actual = (
            b.start([pixels], selection, NMS_IOU, False)()[0] for b in (reference, backend)
        )
        is_match = compute_pairwise_iou(expected.boxes, actual.boxes) > 0.5
        is_match &= expected.labels[:, None] == actual.labels
        expected_count += len(is_match)
        matched_count += int(is_match.any(1).sum())
    summary = f"INT8 finds {matched_count} of PyTorch's {expected_count} detections at score 0.25"
    if not expected_count:
        raise WeightsError("The model detects nothing in --data, so INT8 cannot be verified.")
    if matched_count < _MIN_RECALL * expected_count:
        raise WeightsError(f"{summary}, so nothing was written. Try --fp16, or other --data.")
    return summary
