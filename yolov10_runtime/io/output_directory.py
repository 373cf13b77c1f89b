"""Guards output files: a result may replace only this package's result for the same input.

The manifest of each output directory records what was written there, and from which input. No file
is rewritten in place: its replacement is a new inode, so hard links to it keep their content.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Literal

import psutil

from ..errors import OutputError, format_truncated_list
from .files import (
    PARTIAL_SUFFIX,
    compute_archive_checksum,
    compute_checksum,
    get_file_state,
    sync_file,
)
from .manifest import Entry, Manifest

ARCHIVE_DIRECTORY_NAME = "earlier"
Owner = Literal["nobody", "this input", "another input", "the user"]


class OutputDirectory:
    """Writes results to one directory, and records them in its manifest.

    In all methods, `name` is a POSIX path relative to the directory, and `source` is any value
    whose `ascii()` identifies the input, such as `get_source_identity`'s.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory
        self._manifest = Manifest(directory)

    def get_owner(self, name: str, source: object) -> Owner:
        """Returns who wrote `name`: 'nobody' if absent, 'the user' if unrecorded or edited."""
        path = self.path / name
        if not os.path.lexists(path):
            return "nobody"
        owner = self._get_recorded_owner(name, source)
        if owner == "the user":  # or another process has written it since
            self._manifest.reload()
            owner = self._get_recorded_owner(name, source)
        return owner

    def list_names(self, source: object) -> list[str]:
        """Returns the names recorded for `source`, oldest first, even if changed or deleted."""
        self._manifest.reload()
        key = compute_source_key(source)
        return [name for name, entry in self._manifest.entries.items() if entry.source_key == key]

    def validate_writable(
        self, names: Iterable[str], source: object, allow_archiving: bool = False
    ) -> None:
        """Raises OutputError if any of `names` is a user's file or another input's result.

        With `allow_archiving`, other inputs' results pass, since `archive_conflicts` can move them.
        """
        owners = {self.path / name: self.get_owner(name, source) for name in names}
        reasons = {"the user": "It was not written by this package, or has been changed since"}
        if not allow_archiving:
            reasons["another input"] = "It is the result of another input"
        for owner, reason in reasons.items():
            if paths := [path for path in owners if owners[path] == owner]:
                raise OutputError(
                    f"The result would overwrite {format_truncated_list(paths, 3)}. {reason}: "
                    "choose another output path, or move or delete the existing file."
                )

    def find_free_stem(
        self, stems: Iterable[str], patterns: Iterable[str], source: object, used_stems: set[str]
    ) -> str:
        """Returns the first of `stems` that collides with no other input's result.

        Args:
            stems: the candidates, such as `iter_candidate_stems`'.
            patterns: the result names, with `{}` for the stem.
            source: identifies the input.
            used_stems: casefolded stems to skip. The returned stem is added to it.
        """
        stem = next(
            stem
            for stem in stems
            if stem.casefold() not in used_stems
            and all(self.get_owner(p.format(stem), source) != "another input" for p in patterns)
        )
        used_stems.add(stem.casefold())
        return stem

    def archive_conflicts(
        self, names: Iterable[str], source: object, include_user_files: bool = False
    ) -> None:
        """Moves those of `names` that are other inputs' results to a new `earlier/<number>`.

        A user's file raises OutputError; with `include_user_files` it is moved too, with a warning.
        """
        names = list(names)
        if not include_user_files:
            self.validate_writable(names, source, allow_archiving=True)
        archives = (self.path / ARCHIVE_DIRECTORY_NAME / str(number) for number in count(1))
        archive = next(archive for archive in archives if not archive.exists())
        for name in names:
            if (owner := self.get_owner(name, source)) in ("another input", "the user"):
                (archive / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(archive / name)
                if owner == "the user":
                    logging.getLogger(__name__).warning(
                        "%s does not match the output manifest, so it was moved to %s.",
                        *(directory / name for directory in (self.path, archive)),
                    )

    @contextmanager
    def write_atomically(
        self, name: str, source: object, sync: bool = False, is_archive: bool = False
    ) -> Iterator[Path]:
        """Yields a partial file's path, with the suffix of `name`, which it replaces on success.

        Args:
            sync: flush the file and its entry to disk before the rename.
            is_archive: the file is a zip archive, whose checksum takes constant time.
        """
        path = self.path / name
        entry, partial = self._begin_write(name, source)
        initial_state = get_file_state(path)
        try:
            yield partial
            if sync:
                sync_file(partial)
            if get_file_state(path) != initial_state:
                self.archive_conflicts([name], source, include_user_files=True)
            checksum = (
                compute_archive_checksum(partial) if is_archive else compute_checksum(partial)
            )
            self._manifest.append(
                name, entry._replace(checksums=(*entry.checksums, checksum)), sync
            )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def open_stream(self, name: str, source: object) -> Iterator[Callable[[str], None]]:
        """Yields a function that appends text to `name`, which other programs can read meanwhile.

        The partial file holds the checksums before and after the latest append. After a kill they
        tell an unfinished result, which may be replaced, from an edited one.
        """
        path, checksum = self.path / name, 0
        entry, partial = self._begin_write(name, source)
        path.unlink(missing_ok=True)

        def write_journal(next_checksum: int) -> None:
            journal.seek(0)
            journal.write(checksum.to_bytes(4) + next_checksum.to_bytes(4))

        def append_text(text: str) -> None:
            nonlocal checksum
            data = text.encode()
            while data:  # a full disk accepts part of a write
                write_journal(zlib.crc32(data, checksum))
                byte_count = file.write(data)
                checksum, data = zlib.crc32(data[:byte_count], checksum), data[byte_count:]

        try:
            with partial.open("wb", buffering=0) as journal:
                write_journal(0)
                with path.open("xb", buffering=0) as file:
                    yield append_text
        finally:
            self._manifest.append(name, entry._replace(checksums=(checksum,)))
            partial.unlink(missing_ok=True)

    def record(self, name: str, source: object) -> None:
        """Adds the existing file `name`, which other code has just written, to the manifest."""
        self._manifest.append(
            name, Entry(compute_source_key(source), (compute_checksum(self.path / name),))
        )

    def break_hard_link(self, name: str, source: object) -> None:
        """Replaces a hard-linked result by a copy, before other code rewrites it in place."""
        path = self.path / name
        if path.is_file() and path.stat().st_nlink > 1:
            with self.write_atomically(name, source) as partial:
                shutil.copyfile(path, partial)

    def remove(self, name: str, source: object) -> None:
        """Deletes `name` if it is the unchanged result of `source`."""
        if self.get_owner(name, source) == "this input":
            (self.path / name).unlink()
            self._manifest.append(name, None)

    def remove_partial_files(self, source: object) -> None:
        """Deletes the partial files of killed writes. No live process may be writing `source`."""
        for name in self.list_names(source):
            if write_id := self._manifest.entries[name].write_id:
                self._get_partial_path(name, write_id).unlink(missing_ok=True)

    def publish(self, staging_directory: Path, source: object) -> None:
        """Moves all files of `staging_directory` here. On any conflict, raises and moves none."""
        self.validate_writable(names := _list_relative_files(staging_directory), source)
        for name in names:
            with self.write_atomically(name, source) as path:
                shutil.move(staging_directory / name, path)

    @contextmanager
    def stage_report(self, source: object, include_user_files: bool = False) -> Iterator[Path]:
        """Yields a temporary directory whose files are published here after `archive_conflicts`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path, prefix=".") as staging_directory:
            yield Path(staging_directory)
            self.archive_conflicts(
                _list_relative_files(Path(staging_directory)), source, include_user_files
            )
            self.publish(Path(staging_directory), source)

    def _get_recorded_owner(self, name: str, source: object) -> Owner:
        path, entry = self.path / name, self._manifest.entries.get(name)
        if not entry or path.is_symlink() or not path.is_file():
            return "the user"
        is_archive = any(isinstance(checksum, str) for checksum in entry.checksums)
        checksum = compute_archive_checksum(path) if is_archive else compute_checksum(path)
        if checksum not in entry.checksums and checksum not in self._read_journal(name, entry):
            return "the user"
        self._manifest.entries[name] = entry._replace(checksums=(checksum,))  # for _begin_write
        return "this input" if entry.source_key == compute_source_key(source) else "another input"

    def _read_journal(self, name: str, entry: Entry) -> list[int]:
        """Returns the checksums that an unfinished `open_stream` left."""
        path = self._get_partial_path(name, entry.write_id or "")
        data = path.read_bytes() if path.is_file() and path.stat().st_size == 8 else None
        return [int.from_bytes(data[:4]), int.from_bytes(data[4:])] if data else []

    def _get_partial_path(self, name: str, write_id: str) -> Path:
        path = self.path / name
        return path.with_name(f".{write_id}{PARTIAL_SUFFIX}{path.suffix}")

    def _begin_write(self, name: str, source: object) -> tuple[Entry, Path]:
        """Records a write, and returns its entry and the path of its partial file."""
        path = self.path / name
        if not self._manifest.entries:
            self._manifest.reload()
        self.validate_writable([name], source)
        path.parent.mkdir(parents=True, exist_ok=True)
        previous = self._manifest.entries.get(name)
        write_id = f"{os.getpid()}-{uuid.uuid4().hex[:12]}"
        entry = Entry(
            compute_source_key(source),
            previous.checksums if previous and path.exists() else (),
            write_id,
        )
        self._manifest.append(name, entry)
        if previous and previous.write_id:
            partial = self._get_partial_path(name, previous.write_id)
            if partial.exists() and not psutil.pid_exists(int(previous.write_id.split("-")[0])):
                partial.unlink(missing_ok=True)
        return entry, self._get_partial_path(name, write_id)


def get_output_directory(directory: str | os.PathLike[str]) -> OutputDirectory:
    """Returns the process's shared OutputDirectory for `directory`, which need not exist."""
    return _get_cached_directory(Path(os.path.abspath(directory)))


def iter_candidate_stems(name: str) -> Iterator[str]:
    """Yields result stems for the file `name` without end: a, a.png, a.png_2, a.png_3, ..."""
    return chain([os.path.splitext(name)[0], name], (f"{name}_{number}" for number in count(2)))


def get_source_identity(path: str | os.PathLike[str]) -> str:
    """Returns the real path of an existing input; a hub name or a URL is returned unchanged."""
    return os.path.realpath(path) if os.path.exists(path) else os.fspath(path)


_get_cached_directory = lru_cache(maxsize=8)(OutputDirectory)


def compute_source_key(source: object) -> str:
    """Returns the 16-digit digest under which the manifest records `source`."""
    return hashlib.sha256(ascii(source).encode()).hexdigest()[:16]


def _list_relative_files(directory: Path) -> list[str]:
    return sorted(p.relative_to(directory).as_posix() for p in directory.rglob("*") if p.is_file())
