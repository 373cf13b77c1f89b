"""Caches parsed labels and image metadata: in memory for one job, and on disk between runs."""

import contextlib
import functools
import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from yolov10_runtime.io.files import atomic_write, get_cache_directory
from yolov10_runtime.version import __version__

from ..utils.read_cache import read_once
from .annotations import AnnotationTable

_FORMAT = 6  # increment when a reader's result or a field name of AnnotationTable changes


def memoize_in_index[Function: Callable](function: Function) -> Function:
    """Make `function` run once for each argument tuple inside a `cache_reads` block.

    Its arguments must be positional and hashable, and callers must not modify its results.
    """

    @functools.wraps(function)
    def call_memoized(*args: Any) -> Any:
        return read_once((function, *args), lambda: function(*args))

    return cast(Function, call_memoized)


def get_file_stamp(path: str | Path) -> tuple[int, int, int]:
    """Return a file's (size, mtime_ns, ctime_ns), or (-1, -1, -1) if it is inaccessible.

    The ctime detects edits that preserve the size and the mtime.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return (-1, -1, -1)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _get_entry_path(key: object) -> Path:
    return get_cache_directory("data") / f"{_compute_digest((__version__, _FORMAT, key))}.npz"


def load_entry(key: object) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the (metadata, arrays) stored under `key`, or (None, {}) if absent or corrupt."""
    try:
        with np.load(_get_entry_path(key)) as stored:
            arrays = dict(stored)
        return json.loads(arrays.pop("metadata").tobytes()), arrays
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None, {}


def store_entry(key: object, metadata: Any, arrays: Mapping[str, Any]) -> None:
    """Store JSON-serializable `metadata` and named arrays on disk, under the repr of `key`."""
    path = _get_entry_path(key)
    # A read-only cache directory is not an error.
    with contextlib.suppress(OSError), atomic_write(path) as file:
        np.savez(file, metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)


def load_cached_table(
    key: object, dependencies: Iterable[object], read: Callable[[], AnnotationTable]
) -> AnnotationTable:
    """Return the table cached on disk under `key`, or call `read` and cache its result.

    Args:
        key: Identifies the split by its repr.
        dependencies: Values such as file stamps. A change in their repr invalidates the entry.
        read: Parses the label files.
    """
    fingerprint = _compute_digest(list(dependencies))
    metadata, arrays = load_entry(key)
    if metadata and metadata.pop("fingerprint") == fingerprint:
        for name in ("skipped_items", "notes"):  # JSON has no tuples
            metadata[name] = list(map(tuple, metadata[name]))
        return AnnotationTable(**(metadata | arrays))
    table = read()
    arrays = {name: value for name, value in vars(table).items() if isinstance(value, np.ndarray)}
    metadata = {name: value for name, value in vars(table).items() if name not in arrays}
    store_entry(key, dict(metadata, fingerprint=fingerprint), arrays)
    return table
