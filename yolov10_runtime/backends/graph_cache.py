"""Caches the split ONNX graphs of a weights file, so that later runs skip tracing."""

import atexit
import hashlib
import logging
import shutil
import tempfile
from pathlib import Path

from ..io.files import compute_checksum, get_cache_directory
from ..lazy_import import import_deploy_module
from ..version import __version__
from .base import BackendOptions
from .info import ModelInfo

_CACHE_FORMAT = 4  # increment it when the graphs change
_MAX_CACHED_MODELS = 16


def _compute_cache_key(weights: Path, branch: str | None) -> str:
    digest = hashlib.sha256(f"{__version__} {_CACHE_FORMAT} {branch}".encode())
    for file in (weights, weights.with_name("config.json")):  # the hub's class names
        if file.is_file():
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()[:32]


def load_cached_graphs(
    weights: Path, runtime: str, options: BackendOptions
) -> tuple[Path, ModelInfo]:
    """Finds a weights file's graphs in the cache, tracing them if they are absent or corrupt.

    Args:
        weights: a local weights file.
        runtime: the backend with which new graphs are checked against PyTorch.
        options: supplies the branch and the config.

    Returns:
        The body graph's path and the model's metadata, whose `get_tower_files` gives the rest.
    """
    # The code of custom modules can change while the weights do not, so such graphs are not reused.
    if options.config:
        root = _create_temporary_directory()
    else:
        root = _ensure_writable(get_cache_directory("models"))
    directory = root / _compute_cache_key(weights, options.branch)
    if not _is_entry_valid(directory):
        suffix = "" if options.config else " The result is cached for later runs."
        logging.getLogger(__name__).info("Preparing %s for %s.%s", weights.name, runtime, suffix)
        shutil.rmtree(directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".") as temporary:
            staging = Path(temporary, "draft")
            staging.mkdir()
            info = import_deploy_module().write_graphs(
                weights, runtime, options, staging / "model.onnx"
            )
            (staging / "info.json").write_text(info.to_json())
            (staging / "checksums").write_text(_format_checksums(staging))
            try:
                staging.rename(directory)
            except OSError:
                if not _is_entry_valid(directory):  # a concurrent process may have created it
                    raise
        entries = sorted(root.glob("[!.]*"), key=lambda entry: entry.stat().st_mtime)
        for entry in entries[:-_MAX_CACHED_MODELS]:
            shutil.rmtree(entry, ignore_errors=True)
    info = ModelInfo.from_json((directory / "info.json").read_text(), directory)
    return directory / "model.onnx", info


def _format_checksums(directory: Path) -> str:
    return str([compute_checksum(file) for file in sorted(directory.glob("*.*"))])


def _is_entry_valid(directory: Path) -> bool:
    file = directory / "checksums"
    return file.is_file() and file.read_bytes() == _format_checksums(directory).encode()


def _ensure_writable(directory: Path) -> Path:
    """Creates and returns `directory`, or a temporary one if it is not writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:  # such as a read-only home directory
        return _create_temporary_directory()
    return directory


def _create_temporary_directory() -> Path:
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
