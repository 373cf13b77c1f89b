"""Selects the backend for `backend='auto'`."""

import json
import logging
import os
import platform
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cv2

from ..cores import count_usable_cores
from ..extras import has_extra
from ..io.files import atomic_write
from ..lazy_import import import_deploy_module
from ..postprocess.selection import PostprocessConfig
from .base import Backend, BackendOptions
from .open_vino import has_bf16, is_forked
from .parity import create_probe_image

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # CUDA, WSL and ROCm
_MIN_SPEEDUP = 1.05  # of the last of three candidates over the first, which starts sooner
_MAX_PROBE_SIDE = 640


def _has_gpu() -> bool:
    # Importing torch takes seconds, so check for a driver first.
    has_driver = sys.platform == "win32" or any(map(os.path.exists, _GPU_DEVICES))
    return has_driver and import_deploy_module().resolve_device(None).type == "cuda"


def list_candidate_backends(options: BackendOptions) -> list[str]:
    """Returns the installed backends that may be fastest for `options`, by start-up time."""
    graph_backends = [name for name in ("onnxruntime", "openvino") if has_extra("onnx", name)]
    if is_forked() and "openvino" in graph_backends:
        graph_backends.remove("openvino")
    allows_fp32 = options.precision in ("auto", "fp32")
    if options.cuda_graphs or options.device not in (None, "cpu"):
        return ["torch"]
    if options.is_brief and allows_fp32 and graph_backends:
        return graph_backends[:1]
    if not options.device and _has_gpu():
        return ["torch"]
    if "openvino" in graph_backends and (
        not allows_fp32 or (options.precision == "auto" and has_bf16())
    ):
        return ["openvino"]
    return [*graph_backends * allows_fp32, "torch"]


def open_fastest_backend(
    names: list[str],
    open_candidate: Callable[[str], Backend],
    cache_directory: Path,
    options: BackendOptions,
) -> Backend:
    """Benchmarks backends, whose fp32 speed depends on the CPU and the model, and opens the best.

    Args:
        names: the candidates, by ascending start-up time.
        open_candidate: opens a backend by name.
        cache_directory: stores the latencies for each CPU type and thread count.
        options: supplies the thread count.
    """
    machine = ascii(
        [platform.machine(), cv2.getCPUFeaturesLine(), options.threads or count_usable_cores()]
    )
    file = cache_directory / f"times-{zlib.crc32(machine.encode()):x}"
    latencies: dict[str, float] = {}
    with suppress(OSError, ValueError):
        latencies = json.loads(file.read_bytes())
    opened: dict[str, Backend] = {}
    if any(name not in latencies for name in names):
        logging.getLogger(__name__).info("Timing %s, once for this model.", ", ".join(names))
        opened = {name: open_candidate(name) for name in names}
        # Interleaved, so that other load affects all backends equally. Round 0 is a warm-up.
        rounds = [
            {name: _measure_latency(backend) for name, backend in opened.items()} for _ in range(5)
        ]
        latencies = {name: min(timings[name] for timings in rounds[1:]) for name in names}
        with suppress(OSError), atomic_write(file) as stream:
            stream.write(json.dumps(latencies).encode())
    best = min(names, key=lambda name: latencies[name] * _MIN_SPEEDUP ** (names.index(name) / 2))
    return opened.get(best) or open_candidate(best)


def _measure_latency(backend: Backend) -> float:
    """Returns the seconds that one 4:3 image takes."""
    stride = backend.info.stride
    side = min(backend.info.imgsz, _MAX_PROBE_SIDE) // stride
    pixels = create_probe_image(max(side * 3 // 4, 1) * stride, side * stride)
    start = time.perf_counter()
    backend.detect(pixels, PostprocessConfig(0, 8))
    return time.perf_counter() - start
