"""The backend interface: letterboxed images in, detections in their pixels out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from ..errors import ConfigError
from ..postprocess.decode import decode_detections
from ..postprocess.masks import MaskOutputs
from ..postprocess.nms import NMS_CANDIDATES, apply_nms
from ..postprocess.selection import Detections, PostprocessConfig, select_anchors
from ..postprocess.sparse_towers import run_tower_by_patch
from .info import ModelInfo

MAX_STREAMS = 8
_GPU_BATCH_PIXELS, _MAX_GPU_BATCH_SIZE = 16 * 640 * 640, 32
Graph = Callable[..., Sequence[np.ndarray]]


@dataclass(frozen=True)
class BackendOptions:
    """Runtime settings. YOLOv10Inferencer documents their values."""

    device: str | None = None
    precision: str = "auto"
    branch: str | None = None
    threads: int | None = None
    cuda_graphs: bool | None = None  # None uses them if they can be captured
    config: Any = None  # an MMDetection config, for a model with custom modules
    is_brief: bool = False  # minimise start-up time instead of time per image


def get_gpu_batch_size(image_shape: Sequence[int]) -> int:
    """Returns the default batch size for (height, width) images: a power of two, 16 at 640 px."""
    max_batch_size = max(_GPU_BATCH_PIXELS // max(image_shape[:2]) ** 2, 1)
    return min(2 ** (max_batch_size.bit_length() - 1), _MAX_GPU_BATCH_SIZE)


class Backend(ABC):
    """A model loaded in one runtime. Thread-safe.

    Attributes:
        info: the model's metadata.
        description: the runtime, device and precision, for messages.
        stream_count: the number of concurrent calls that it serves in throughput mode.
        is_on_gpu: whether it runs on a CUDA device.
        runs_batches: whether it takes batches even if `info.form` is 'split'.
        is_thread_affine: whether all calls should come from one thread.
    """

    info: ModelInfo
    description: str
    stream_count = 1
    is_on_gpu = False
    runs_batches = False
    is_thread_affine = False

    def get_batch_size(self, image_shape: Sequence[int], requested: int | None = None) -> int:
        """Returns the batch size for (height, width) images: `requested`, if the model allows."""
        if self.info.form == "split" and not self.runs_batches:
            return 1
        if not self.info.dynamic:
            return self.info.batch_size
        return requested or (get_gpu_batch_size(image_shape) if self.is_on_gpu else 1)

    def start(
        self,
        images: Sequence[np.ndarray],
        selection: PostprocessConfig,
        nms_iou: float,
        throughput: bool,
    ) -> Callable[[], list[Detections]]:
        """Starts inference on a batch. A GPU computes asynchronously.

        Args:
            images: letterboxed (height, width, 3) uint8 BGR images of one shape.
            selection: which detections to keep.
            nms_iou: the NMS threshold, used for the one-to-many branch only.
            throughput: optimise for concurrent calls instead of the latency of one.

        Returns:
            A function that waits for and returns each image's detections, in its pixels.
        """
        uses_nms = self.info.branch == "one2many"
        candidates = selection._replace(max_detections=NMS_CANDIDATES) if uses_nms else selection
        finish = self.start_detection(images, candidates, throughput)

        def complete(detections: Detections) -> Detections:
            if uses_nms:
                detections = apply_nms(detections, nms_iou, selection.max_detections)
            return detections.decode_masks()

        return lambda: list(map(complete, finish()))

    def start_detection(
        self, images: Sequence[np.ndarray], selection: PostprocessConfig, throughput: bool
    ) -> Callable[[], list[Detections]]:
        """As `start`, but before NMS and mask decoding. Asynchronous backends override it."""
        return partial(self.detect_batch, images, selection, throughput)

    def detect(self, pixels: np.ndarray, selection: PostprocessConfig) -> Detections:
        """Returns `detect_batch`'s result for one image, with its masks decoded."""
        return self.detect_batch([pixels], selection, throughput=False)[0].decode_masks()

    @abstractmethod
    def detect_batch(
        self, images: Sequence[np.ndarray], selection: PostprocessConfig, throughput: bool
    ) -> list[Detections]:
        """Returns the detections, before NMS, of (height, width, 3) images of one shape."""


class GraphBackend(Backend):
    """A backend that runs traced graphs: a body with box towers, or one dense graph."""

    @abstractmethod
    def get_graphs(self, throughput: bool) -> Sequence[Graph]:
        """Returns the body and then each level's box tower, or the dense graph alone."""

    def detect_batch(
        self, images: Sequence[np.ndarray], selection: PostprocessConfig, throughput: bool
    ) -> list[Detections]:
        body, *towers = self.get_graphs(throughput)
        if not towers:
            return detect_with_dense_graph(body, self.info, images, selection)
        decoders = [
            partial(run_tower_by_patch, partial(_get_first_output, tower)) for tower in towers
        ]
        detections = []
        for pixels in images:
            # OpenVINO shares only writable inputs.
            maps = [level[0] for level in body(np.require(pixels, requirements="W")[None])]
            # A copy, since OpenVINO reuses its output buffers for the next image.
            prototypes = maps.pop().copy() if self.info.has_masks else None
            levels = (maps[: len(towers)], maps[len(towers) :], self.info.strides, decoders)
            detections.append(decode_detections(*levels, selection, prototypes))
        return detections


def _get_first_output(graph: Graph, *inputs: np.ndarray) -> np.ndarray:
    return graph(*inputs)[0]


def build_dense_input(images: Sequence[np.ndarray], info: ModelInfo) -> np.ndarray:
    """Converts letterboxed (height, width, 3) uint8 BGR images to a dense graph's input.

    Returns:
        (batch, 3, height, width) float32 RGB in [0, 1], or (batch, height, width, 3) uint8 RGB if
        `info.letterboxes`. The last image is repeated to fill a fixed batch size.
    """
    images = [*images, *[images[-1]] * (info.batch_size - len(images))]
    if info.letterboxes:  # the graph's letterbox is the identity at this size
        return np.stack([pixels[..., ::-1] for pixels in images])
    planes = np.empty((len(images), 3, *images[0].shape[:2]), np.uint8)
    np.stack([pixels.transpose(2, 0, 1)[::-1] for pixels in images], out=planes)
    return np.multiply(planes, np.float32(1 / 255), dtype=np.float32)


def _group_by_box(rows: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Converts (n, 6) rows of box, score and label to distinct boxes and their class scores."""
    boxes, box_indices = np.unique(rows[:, :4], axis=0, return_inverse=True)
    scores = np.zeros((len(boxes), class_count), np.float32)
    np.maximum.at(scores, (box_indices, rows[:, 5].astype(np.int64)), rows[:, 4])
    return boxes, scores


def detect_with_dense_graph(
    graph: Graph, info: ModelInfo, images: Sequence[np.ndarray], selection: PostprocessConfig
) -> list[Detections]:
    """Runs a graph that outputs boxes and class scores on letterboxed images of one shape.

    Returns:
        Each image's detections in its pixels, before NMS.

    Raises:
        ConfigError: if the detection limit or the image shape exceeds what was exported.
    """
    if info.max_det and selection.max_detections > info.max_det:
        raise ConfigError(
            f"max_det is {selection.max_detections}, but this model was exported for at most "
            f"{info.max_det} detections. Export it again with --max-det."
        )
    if not info.dynamic and images[0].shape[:2] != info.input_shape:
        raise ConfigError(
            f"This model was exported for square padding to {info.rectangle or info.imgsz} only."
        )
    detections = []
    for batch in batched(images, len(images) if info.dynamic else info.batch_size):
        outputs = list(graph(build_dense_input(batch, info)))
        if info.has_masks:
            *outputs, coefficients, prototypes, extents = outputs
        pairs: Iterable = zip(outputs[0][: len(batch)], outputs[-1])
        if info.form == "official":
            pairs = (_group_by_box(rows, len(info.classes)) for rows in outputs[0][: len(batch)])
        for index, (boxes, scores) in enumerate(pairs):
            # Only anchors above the threshold are converted back to logits.
            anchor_indices = np.flatnonzero(scores.max(1) > selection.score_thr)
            scores = scores[anchor_indices].astype(np.float64).clip(1e-30, 1 - 1e-9)
            logits = np.log(scores / (1 - scores))
            rows, scores, labels = select_anchors([logits], selection)
            anchor_indices, mask_outputs = anchor_indices[rows], None
            if info.has_masks:
                maps = prototypes[index].transpose(1, 2, 0).copy()
                extent = extents[index].tolist()
                mask_outputs = MaskOutputs(maps, extent, coefficients[index, anchor_indices])
            columns = (boxes[anchor_indices], scores, labels, anchor_indices)
            detections.append(Detections(*columns, mask_outputs=mask_outputs))
    return detections
