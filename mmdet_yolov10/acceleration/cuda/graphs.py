"""Captures a function as a CUDA graph, which replays its kernels without running Python."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

Outputs = dict[str, Tensor]
_CAPTURE_LOCK = threading.Lock()  # the synchronisation check and the collector are process-wide


class CaptureError(Exception):
    """The reason why a function must run eagerly."""


class MismatchError(CaptureError):
    """A graph's results differ from those of eager execution."""


class Graph(NamedTuple):
    """A captured function. `replay` recomputes `outputs` from its input tensors' current values."""

    replay: Callable[[], object]
    outputs: Outputs  # overwritten by the next replay of any graph of its pool


def supports_graphs(device: torch.device) -> bool:
    """Returns whether `GraphPool` works on `device`."""
    return device.type == "cuda"


class GraphPool:
    """Graphs that share their memory, and so must run one at a time and be freed together."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._handle = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], Outputs]) -> Graph:
        """Calls `function` once to warm up, and returns its graph.

        Raises:
            CaptureError: if it waits for the device, or fails during the capture.
        """
        try:
            with _CAPTURE_LOCK, torch.cuda.device(self._stream.device):
                return self._capture(function)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(str(error).strip().partition("\n")[0]) from None

    def _capture(self, function: Callable[[], Outputs]) -> Graph:
        current, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        self._stream.wait_stream(current)
        with ExitStack() as stack:
            stack.callback(current.wait_stream, self._stream)
            stack.enter_context(torch.cuda.stream(self._stream))
            _warm_up(function)
            self._stream.synchronize()
            torch.cuda.empty_cache()
            if gc.isenabled():  # destroying another graph would invalidate this capture
                gc.disable()
                stack.callback(gc.enable)
            # A loader's pin-memory thread makes CUDA calls of its own.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            return Graph(graph.replay, function())


def _warm_up(function: Callable[[], Outputs]) -> None:
    """Finds a wait for the device before the capture does, which could leave CUDA unusable."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")  # "error" would also raise in other threads
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    for warning in caught:
        if str(warning.message).startswith("called a synchronizing CUDA operation"):
            raise CaptureError(f"{warning.filename}:{warning.lineno} waits for the device")


@contextmanager
def preserve_state(tensors: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Restores the values of `tensors`, and PyTorch's random state, on leaving."""
    saved = [torch.empty_like(tensor) for tensor in tensors]
    _copy_all(saved, tensors)
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        _copy_all(tensors, saved)


@torch.no_grad()
def _copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for dtype in {tensor.dtype for tensor in sources}:  # a list of one dtype is one kernel
        pairs = [pair for pair in zip(destinations, sources) if pair[1].dtype == dtype]
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a new 1-dimensional tensor with all their elements."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def validate_outputs(actual: Outputs, expected: Outputs, tolerances: Mapping[str, float]) -> None:
    """Raises MismatchError if an output's error, relative to its norm, is past its tolerance."""
    for name, tolerance in tolerances.items():
        reference = expected[name].double()
        error = float((actual[name] - reference).norm() / reference.norm().clamp(min=1e-30))
        if not error <= tolerance:
            raise MismatchError(
                f"it differs from eager execution in {name} by {error:.2g} (tolerance {tolerance})"
            )
