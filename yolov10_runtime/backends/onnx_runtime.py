"""The ONNX Runtime backend, for cached split graphs and ONNX exports."""

import logging
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ..cores import count_usable_cores
from ..errors import ConfigError, WeightsError
from ..extras import import_extra
from .base import MAX_STREAMS, BackendOptions, GraphBackend
from .info import METADATA_KEY, ModelInfo

_CUDA_PROVIDER = "CUDAExecutionProvider"
_log = logging.getLogger(__name__)


def _parse_cuda_index(device: str) -> int:
    if not (match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", device)):
        raise ConfigError(f"device is {device!r}; ONNX Runtime takes 'cpu', 'cuda' or 'cuda:1'.")
    return int(match[1] or 0)


class Session:
    """An ONNX Runtime session that is called with positional input arrays."""

    def __init__(self, file: Path, threads: int | None, device: str | None = None) -> None:
        runtime = import_extra("onnxruntime")
        settings = runtime.SessionOptions()
        # By default it pins a thread to every core, ignoring the process's affinity.
        settings.intra_op_num_threads = threads or count_usable_cores()
        settings.log_severity_level = 3
        # Threads that spin on after a run would starve the session that runs next.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        providers: list[Any] = ["CPUExecutionProvider"]
        if device and device != "cpu":
            providers.insert(0, (_CUDA_PROVIDER, dict(device_id=_parse_cuda_index(device))))
            if _CUDA_PROVIDER not in runtime.get_available_providers():
                raise ConfigError(
                    f"This ONNX Runtime cannot use {device}; CUDA needs onnxruntime-gpu."
                )
        try:
            self.session = runtime.InferenceSession(str(file), settings, providers)
        except Exception as error:  # its errors share no narrower base class
            raise WeightsError(f"{file} cannot be loaded as ONNX: {error}") from None
        # It falls back to the CPU if a provider fails to load, and by default also during a run.
        self.session.disable_fallback()
        self.provider: str = self.session.get_providers()[0]
        self._input_names = [node.name for node in self.session.get_inputs()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, dict(zip(self._input_names, inputs)))


class OnnxRuntimeBackend(GraphBackend):
    """Runs the ONNX graph in `file`. `info` defaults to the file's metadata."""

    def __init__(self, file: Path, options: BackendOptions, info: ModelInfo | None = None) -> None:
        if options.precision not in ("auto", "fp32"):
            raise ConfigError("ONNX Runtime runs a model as it was exported; export with --fp16.")
        body = Session(file, options.threads, options.device)
        metadata, provider = body.session.get_modelmeta().custom_metadata_map, body.provider
        self.info = info or ModelInfo.from_json(metadata.get(METADATA_KEY), file)
        self._files = [file, *self.info.get_tower_files(file)]
        towers = [Session(tower, options.threads, options.device) for tower in self._files[1:]]
        self._sessions = {False: [body, *towers]}
        device = options.device if provider == _CUDA_PROVIDER else "cpu"
        self.description = f"ONNX Runtime on {device} ({provider})"
        if device != (options.device or "cpu"):
            _log.warning(
                "device is %s, but ONNX Runtime could not load %s and runs on the CPU. Check that "
                "the CUDA and cuDNN versions match onnxruntime-gpu.",
                options.device,
                _CUDA_PROVIDER,
            )
        core_count = options.threads or count_usable_cores()
        self.stream_count = core_count if device == "cpu" and core_count <= MAX_STREAMS else 1
        self._lock = threading.Lock()

    def get_graphs(self, throughput: bool) -> list[Session]:
        # One image per core has a higher throughput than all cores per image.
        is_single_threaded = throughput and self.stream_count > 1
        with self._lock:
            if is_single_threaded not in self._sessions:
                self._sessions[is_single_threaded] = [
                    Session(file, threads=1) for file in self._files
                ]
        return self._sessions[is_single_threaded]
