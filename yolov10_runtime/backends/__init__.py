"""Selects and opens a backend for a weights file or an exported model."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..choices import BACKENDS, PRECISIONS
from ..errors import ConfigError, UserError, WeightsError
from ..extras import has_extra, import_extra
from ..io.files import atomic_write, get_cache_directory
from ..lazy_import import import_deploy_module
from ..media.urls import redact_urls
from ..ranges import validate_ranges
from .auto_selection import list_candidate_backends, open_fastest_backend
from .base import Backend, BackendOptions
from .graph_cache import load_cached_graphs
from .onnx_runtime import OnnxRuntimeBackend
from .open_vino import OpenVinoBackend

__all__ = [
    "GRAPH_BACKENDS",
    "Backend",
    "BackendOptions",
    "is_exported",
    "open_backend",
    "select_onnx_backend",
]

# The 'torch' backend is not here: it takes weights, and is imported on first use.
GRAPH_BACKENDS: dict[str, Callable[..., Backend]] = dict(
    onnxruntime=OnnxRuntimeBackend, openvino=OpenVinoBackend
)
_log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


def is_exported(source: PathLike) -> bool:
    """Returns whether `source` is an ONNX or OpenVINO file, or a directory with a model.xml."""
    return Path(source).suffix.lower() in (".onnx", ".xml") or Path(source, "model.xml").is_file()


def select_onnx_backend() -> str:
    """Returns 'onnxruntime' if it is installed, otherwise 'openvino', which also reads ONNX."""
    return "onnxruntime" if has_extra("onnxruntime") else "openvino"


def open_backend(source: PathLike, name: str, options: BackendOptions) -> Backend:
    """Loads a model into a runtime, and logs which.

    Args:
        source: a weights file, a hub name, a URL or an exported model.
        name: one of BACKENDS. 'auto' selects the fastest, and falls back to PyTorch.
        options: the device, precision and other runtime settings.

    Raises:
        ConfigError: if an option is invalid, or the backend cannot run this model.
        WeightsError: if the model cannot be loaded.
    """
    if name not in BACKENDS:
        raise ConfigError(f"backend is {name!r}; use one of {BACKENDS}.")
    if options.precision not in PRECISIONS:
        raise ConfigError(f"precision is {options.precision!r}; use one of {PRECISIONS}.")
    validate_ranges(dict(threads=options.threads))
    if is_exported(source):
        backend = _open_export(Path(source), name, options)
    else:
        backend = _open_weights(_resolve_local_file(source), name, options)
    _log.info("%s runs with %s.", redact_urls(str(source)), backend.description)
    return backend


def _resolve_local_file(source: PathLike) -> Path:
    """Returns the weights file. A hub name's path is cached, since resolving it imports torch."""
    if (file := Path(source).expanduser()).is_file():
        return file
    cache_roots = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")]
    path_record = (
        get_cache_directory("names")
        / hashlib.sha256(ascii([source, cache_roots]).encode()).hexdigest()[:32]
    )
    if path_record.is_file() and (file := Path(os.fsdecode(path_record.read_bytes()))).is_file():
        return file
    file = import_deploy_module().resolve_weights_file(source).absolute()
    with suppress(OSError), atomic_write(path_record) as stream:
        stream.write(bytes(file))
    return file


def _open_export(path: Path, name: str, options: BackendOptions) -> Backend:
    file = path / "model.xml" if path.is_dir() else path
    if not file.is_file():
        raise WeightsError(f"No exported model at {path}.")
    is_onnx = file.suffix.lower() == ".onnx"
    if name == "auto":
        name = select_onnx_backend() if is_onnx else "openvino"
    if name == "torch" or (name == "onnxruntime" and not is_onnx):
        raise ConfigError(f"The {name} backend cannot run {file}.")
    backend = GRAPH_BACKENDS[name](file, options)
    if options.branch not in (None, backend.info.branch):
        raise ConfigError(f"{path} holds only the {backend.info.branch} branch. Export it again.")
    return backend


def _open_weights(file: Path, name: str, options: BackendOptions) -> Backend:
    names = list_candidate_backends(options) if name == "auto" else [name]

    def open_candidate(name: str) -> Backend:
        if name == "torch":
            return import_deploy_module().open_torch_backend(file, options)
        return GRAPH_BACKENDS[name](graph_file, options, info)

    if names == ["torch"]:
        return open_candidate("torch")
    if name != "auto":
        import_extra(name)  # reports a missing runtime before the model is traced
    try:
        graph_file, info = load_cached_graphs(file, names[0], options)
        if len(names) == 1:
            return open_candidate(names[0])
        return open_fastest_backend(names, open_candidate, graph_file.parent, options)
    except (UserError, RuntimeError, OSError) as error:  # OSError: the cache's disk is full
        if name != "auto":
            raise
        reason = str(error).strip().partition("\n")[0]
    backend = open_candidate("torch")  # raises if the weights are invalid
    _log.warning("%s cannot run this model: %s", names[0], reason)
    return backend
