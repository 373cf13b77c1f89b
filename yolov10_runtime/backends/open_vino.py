"""The OpenVINO CPU backend, for cached split graphs and exported models."""

import math
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ConfigError, WeightsError
from ..extras import import_extra
from .base import MAX_STREAMS, BackendOptions, GraphBackend
from .info import METADATA_KEY, ModelInfo

# A compiled shape holds its own weights and buffers. These bound their number and estimated size.
_MIN_COMPILED_SHAPES, _BODY_BYTES, _TOWER_BYTES = 2, 700 * 2**20, 30 * 2**20
_BYTES_PER_INPUT, _OVERHEAD_BYTES = 30, 2 * 2**20
_PRECISION_HINTS = dict(fp32="f32", bf16="bf16", fp16="f16")
# OpenVINO's bindings initialise C++ statics on first use, and release the GIL meanwhile. A second
# thread that reaches the same static waits for it with the GIL held, which deadlocks the process.
# So every call that may be the first of its kind holds this lock: loading, compiling, and the
# first inference of each compiled model.
_FIRST_USE_LOCK = threading.RLock()


class CompiledModel:
    """A compiled model. Its outputs are valid until the same thread calls it again."""

    def __init__(self, core: Any, model: Any, config: dict) -> None:
        self.model = core.compile_model(model, "CPU", config)
        self._local = threading.local()
        self._has_run = False

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if not self._has_run:
            with _FIRST_USE_LOCK:
                if not self._has_run:
                    outputs = self._infer(inputs)
                    self._has_run = True
                    return outputs
        return self._infer(inputs)

    def _infer(self, inputs: tuple[np.ndarray, ...]) -> Sequence[np.ndarray]:
        if not hasattr(self._local, "request"):
            self._local.request = self.model.create_infer_request()
        return self._local.request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


class ShapeSpecializedModel:
    """Compiles a model for each input shape, which runs much faster than a dynamic-shape model.

    Once the compiled models take an estimated `budget` bytes, other shapes share a dynamic one.
    """

    def __init__(self, core: Any, model: Any, config: dict, budget: int) -> None:
        self._core, self._model, self._config, self._budget = core, model, config, budget
        self.compiled: dict[tuple, CompiledModel] = {}
        constants = (op for op in model.get_ops() if op.get_type_name() == "Constant")
        self._fixed_bytes = _OVERHEAD_BYTES + 2 * sum(op.get_byte_size() for op in constants)

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        shapes = tuple(array.shape for array in inputs)
        return (self.compiled.get(shapes) or self._compile(shapes))(*inputs)

    def _compile(self, shapes: tuple) -> CompiledModel:
        with _FIRST_USE_LOCK:
            buffer_bytes = _BYTES_PER_INPUT * math.prod(shapes[0]) * self._config["NUM_STREAMS"]
            is_within_budget = (
                self._fixed_bytes + buffer_bytes <= self._budget
                or len(self.compiled) < _MIN_COMPILED_SHAPES
            )
            key = shapes if is_within_budget or shapes in self.compiled else ()
            if key not in self.compiled:
                model = self._model.clone()
                if key:
                    self._budget -= self._fixed_bytes + buffer_bytes
                    model.reshape({index: list(shape) for index, shape in enumerate(key)})
                self.compiled[key] = CompiledModel(self._core, model, self._config)
            return self.compiled[key]


@cache
def _get_core_and_pid() -> tuple[Any, int]:
    """Returns the process's single Core, and the id of the process that created it.

    It is never freed: after its CPU plugin is unloaded, the next signal can crash the process.
    """
    return import_extra("openvino").Core(), os.getpid()


def is_forked() -> bool:
    """Returns whether this process was forked after OpenVINO ran, in which case it would hang."""
    return bool(_get_core_and_pid.cache_info().currsize) and _get_core_and_pid()[1] != os.getpid()


def _get_core() -> Any:
    if is_forked():
        raise ConfigError(
            "OpenVINO has run before this process was forked, and would hang. Start workers with "
            'multiprocessing.get_context("spawn"), or use the inferencer only inside them.'
        )
    with _FIRST_USE_LOCK:
        return _get_core_and_pid()[0]


@cache
def has_bf16() -> bool:
    """Returns whether the CPU has bfloat16 instructions that OpenVINO uses."""
    core = _get_core()
    with _FIRST_USE_LOCK:
        return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoBackend(GraphBackend):
    """Runs the IR or ONNX graph in `file`. `info` defaults to the file's metadata."""

    def __init__(self, file: Path, options: BackendOptions, info: ModelInfo | None = None) -> None:
        if options.device not in (None, "cpu"):
            raise ConfigError(f"The OpenVINO backend runs on the CPU, not on {options.device}.")
        core = _get_core()
        with _FIRST_USE_LOCK:
            self._load_graphs(core, file, options, info)

    def _load_graphs(
        self, core: Any, file: Path, options: BackendOptions, info: ModelInfo | None
    ) -> None:
        body = _read_model(core, file)
        self.info = info or ModelInfo.from_json(_get_metadata(body), file)
        precision = options.precision
        if precision == "auto":
            # A dense graph decodes boxes too, and bf16 cannot hold their coordinates.
            precision = "bf16" if has_bf16() and self.info.form == "split" else "fp32"
        config: dict[str, Any] = dict(
            INFERENCE_PRECISION_HINT=_PRECISION_HINTS[precision],
            INFERENCE_NUM_THREADS=options.threads or 0,
            ENABLE_CPU_PINNING=False,
        )
        core_count = options.threads or core.get_property("CPU", "RANGE_FOR_STREAMS")[1]
        self.stream_count = min(core_count, MAX_STREAMS)
        towers = [_read_model(core, tower) for tower in self.info.get_tower_files(file)]
        self._graphs = {}
        for throughput in (False, True):
            config["NUM_STREAMS"] = self.stream_count if throughput else 1
            fp32_config = dict(config, INFERENCE_PRECISION_HINT="f32")
            self._graphs[throughput] = [
                ShapeSpecializedModel(core, body, dict(config), _BODY_BYTES),
                *(
                    ShapeSpecializedModel(core, tower, fp32_config, _TOWER_BYTES)
                    for tower in towers
                ),
            ]
        is_quantized = any(op.get_type_name() == "FakeQuantize" for op in body.get_ops())
        self.description = f"OpenVINO on cpu, {'int8' if is_quantized else precision}"

    def get_graphs(self, throughput: bool) -> list[ShapeSpecializedModel]:
        return self._graphs[throughput]


def _read_model(core: Any, file: Path) -> Any:
    if not file.is_file():
        raise WeightsError(f"{file} is missing. Keep all of an export's files together.")
    try:
        return core.read_model(file)
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1]
        raise WeightsError(f"{file} cannot be loaded by OpenVINO: {reason}") from None


def _get_metadata(model: Any) -> str | None:
    for path in ([METADATA_KEY], ["framework", METADATA_KEY]):  # in IR, or in ONNX
        if model.has_rt_info(path):
            return model.get_rt_info(path).astype(str)
    return None
