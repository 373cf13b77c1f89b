"""File utilities: the cache directory, atomic writes, CSV, checksums and directory traversal."""

import csv
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL_SUFFIX = ".partial"


def get_cache_directory(kind: str) -> Path:
    """Returns the subdirectory `kind` of $YOLOV10_CACHE or the user's cache; it may not exist."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("YOLOV10_CACHE") or cache_home / "mmdet_yolov10") / kind


def get_file_state(path: Path) -> tuple[int, int, int] | None:
    """Returns (inode, size in bytes, modification time in ns), or None if `path` does not exist."""
    status = path.lstat() if os.path.lexists(path) else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None


def sync_file(path: Path) -> None:
    """Blocks until the file's content is on disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yields a temporary path whose file is synced and renamed to `path` on success."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        sync_file(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yields an open binary file that atomically replaces `path` on success."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Writes `rows` as UTF-8 CSV. A string that a spreadsheet would evaluate gets a leading '."""

    def escape_formula(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    path.parent.mkdir(parents=True, exist_ok=True)
    # Without the byte-order mark, Excel reads UTF-8 as its local code page.
    # A file name that is not UTF-8 holds surrogates, which are written as escapes.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(escape_formula, row) for row in rows)


def compute_checksum(path: str | Path) -> int:
    """Returns the CRC-32 of the file's content."""
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def compute_archive_checksum(path: str | Path) -> str:
    """Returns '<size in bytes>:<CRC-32 of the last MiB>' of a zip archive, such as a checkpoint.

    The time is constant. The archive ends with its central directory, which holds the CRC-32 of
    every member, so saving any other content changes the result.
    """
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 2**20, 0))
        return f"{size}:{zlib.crc32(file.read())}"


def is_visible(name: str) -> bool:
    """Returns False for a hidden file name and for the `__MACOSX` of macOS archives."""
    return not name.startswith(".") and name != "__MACOSX"


def iter_files(root: str | Path) -> Iterator[str]:
    """Yields visible files' paths recursively, sorted. Follows links; visits directories once."""
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(filter(is_visible, subdirectories))
        yield from (os.path.join(directory, name) for name in sorted(names) if is_visible(name))
