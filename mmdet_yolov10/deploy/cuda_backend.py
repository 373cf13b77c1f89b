"""The PyTorch backend on a GPU: network, decoding and selection as one CUDA graph."""

import copy
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolov10_runtime.backends.base import Backend, BackendOptions
from yolov10_runtime.errors import WeightsError
from yolov10_runtime.postprocess.selection import Detections, PostprocessConfig

from ..acceleration.cuda import graphs
from ..acceleration.cuda.capturability import find_capture_obstacle
from ..acceleration.cuda.graphs import CaptureError, Graph, Outputs
from ..models.head.decode import build_class_mask, compute_top_outputs, unpack_batch
from ..utils.devices import upload_to_device
from ..utils.precision import DTYPES
from .graphs import InferenceModel

MAX_GRAPHS = 32  # further shapes run eagerly
_MIN_ROW_COUNT = 1024
_TOLERANCES = dict(scores=1e-3, boxes=1e-2, prototypes=1e-2)
_log = logging.getLogger("yolov10_runtime")


class _Key(NamedTuple):
    """What a graph is captured for, beside its batch size."""

    image_shape: tuple[int, ...]
    row_count: int
    multi_label: bool


class CudaBackend(Backend):
    """Graphs share one memory pool, which is as large as the largest batch needs."""

    is_thread_affine = True  # cuDNN keeps its plans for each thread
    is_on_gpu = runs_batches = True

    def __init__(
        self, network: InferenceModel, device: torch.device, options: BackendOptions
    ) -> None:
        self.device, self.info, self._lock = device, network.info, threading.Lock()
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)  # so that callers' own streams cannot race
        self._original = network if options.precision == "auto" else None
        self._allowed = torch.ones(len(self.info.classes), dtype=torch.bool, device=device)
        self._classes: tuple[int, ...] | None = None
        self.uses_graphs = options.cuda_graphs is not False
        if self.uses_graphs and (reason := find_capture_obstacle(network)):
            self._fall_back(reason)
        self._load(network, DTYPES.get(options.precision, torch.float16))

    def _load(self, network: InferenceModel, dtype: torch.dtype) -> None:
        self._module.synchronize(self.device)
        self.graphs: dict[_Key, dict[int, tuple[Graph, Tensor]]] = {}
        self._pool: graphs.GraphPool | None = None
        self.network = copy.deepcopy(network).to(self.device, dtype)
        self._module.synchronize(self.device)
        self.description = f"PyTorch on {self.device}, {str(dtype).removeprefix('torch.')}"

    def _fall_back(self, reason: object) -> None:
        self.uses_graphs = False
        _log.warning("Prediction runs without CUDA graphs: %s.", reason)

    def detect_batch(
        self, images: Sequence[np.ndarray], selection: PostprocessConfig, throughput: bool
    ) -> list[Detections]:
        return self.start_detection(images, selection, throughput)()

    def start_detection(
        self, images: Sequence[np.ndarray], selection: PostprocessConfig, throughput: bool
    ) -> Callable[[], list[Detections]]:
        is_cuda = self.device.type == "cuda"
        staged = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=is_cuda)
        np.stack(images, out=staged.numpy())
        with self._lock, self._module.stream(self._stream), _reset_modes(self.device):
            network = self.network
            outputs = {
                name: tensor[: len(images)].to("cpu", non_blocking=True, copy=True)
                for name, tensor in self._run(staged, selection, throughput).items()
            }
            finished = self._module.Event()
            finished.record(self._stream)

        def finish() -> list[Detections]:
            finished.synchronize()
            if all(x.numpy().max() < np.inf for x in outputs.values()):  # also False for NaN
                return unpack_batch(outputs, selection, images[0].shape)
            self._widen_precision(network)
            return self.start_detection(images, selection, throughput)()

        return finish

    def _widen_precision(self, overflowed: InferenceModel) -> None:
        with self._lock:
            if overflowed is not self.network:  # an earlier batch has done so
                return
            if self._original is None:
                raise WeightsError(
                    f"The model's outputs are not finite with {self.description}. Use "
                    "precision='fp32'; if that is in use, the weights are broken."
                )
            _log.warning("The model overflows in fp16, so prediction continues in fp32.")
            self._load(self._original, torch.float32)
            self._original = None

    def _run(self, pixels: Tensor, selection: PostprocessConfig, throughput: bool) -> Outputs:
        """Returns `compute_top_outputs` of a batch that begins with `pixels`, on the device."""
        if selection.classes != self._classes:
            self._allowed.copy_(build_class_mask(selection.classes, len(self._allowed)))
            self._classes = selection.classes
        row_count = max(_round_up_to_power_of_two(selection.max_detections), _MIN_ROW_COUNT)
        key = _Key(tuple(pixels.shape[1:]), row_count, selection.multi_label)
        if len(pixels) > 1:  # beside the previous batch's computation
            pixels = upload_to_device(pixels, self.device)
        if captured := self.uses_graphs and self._get_graph(key, pixels, throughput):
            graph, inputs = captured
            inputs[: len(pixels)].copy_(pixels, non_blocking=True)
            graph.replay()
            return graph.outputs
        return self._compute_outputs(pixels.to(self.device, non_blocking=True), key)

    def _compute_outputs(self, pixels: Tensor, key: _Key) -> Outputs:
        network, limits = self.network, (key.row_count, key.multi_label, self._allowed)
        levels = (network.extract_features(pixels), self.info.strides)
        return compute_top_outputs(network.branch, network.mask_branch, *levels, *limits)

    def _get_graph(
        self, key: _Key, pixels: Tensor, throughput: bool
    ) -> tuple[Graph, Tensor] | None:
        size, captured = _round_up_to_power_of_two(len(pixels)), self.graphs.get(key, {})
        if throughput:  # a stream's partial batch is not worth a capture
            size = min((other for other in captured if other >= size), default=size)
        if size not in captured and sum(map(len, self.graphs.values())) < MAX_GRAPHS:
            try:
                captured = self.graphs[key] = {**captured, size: self._capture(key, pixels, size)}
            except CaptureError as error:
                self._fall_back(error)
        return captured.get(size)

    def _capture(self, key: _Key, pixels: Tensor, batch_size: int) -> tuple[Graph, Tensor]:
        inputs = pixels.to(self.device)[torch.arange(batch_size) % len(pixels)]
        expected = _split_rows(self._compute_outputs(inputs, key))
        self._pool = self._pool or graphs.GraphPool(self.device)
        graph = self._pool.capture(lambda: self._compute_outputs(inputs, key))
        graph.replay()
        tolerances = {name: _TOLERANCES[name] for name in expected}
        graphs.validate_outputs(_split_rows(graph.outputs), expected, tolerances)
        return graph, inputs


@contextmanager
def _reset_modes(device: torch.device) -> Iterator[None]:
    """Whatever the caller's modes. A capture in inference mode breaks later ones outside it."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _split_rows(outputs: Outputs) -> Outputs:
    # An overflow is no fault of the graph's.
    outputs = {name: tensor.float().nan_to_num(0) for name, tensor in outputs.items()}
    rows = outputs.pop("rows")
    return dict(outputs, boxes=rows[..., :4], scores=rows[..., 4].sigmoid())


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
