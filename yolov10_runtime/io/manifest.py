"""The output manifest: a hidden, append-only file that records what was written in a directory.

Each line is a JSON array of a name and an entry's fields. The last line for a name applies, and
a line with the name alone removes its entry.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .files import atomic_write, get_file_state

MANIFEST_NAME = ".mmdet_yolov10"
Checksum = int | str  # from compute_checksum or compute_archive_checksum


class Entry(NamedTuple):
    """One output file. An entry is appended before the file changes, so a kill cannot outdate it.

    Attributes:
        source_key: a digest of the input.
        checksums: every content that the file may have: the current one, and its replacement.
        write_id: '<process id>-<random hex>' of the latest write, which names its partial file.
    """

    source_key: str
    checksums: tuple[Checksum, ...]
    write_id: str | None = None


class Manifest:
    """The entries of one directory by relative POSIX path, least recently written first."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / MANIFEST_NAME
        self.entries: dict[str, Entry] = {}
        self._needs_compaction = False
        self._loaded_state: tuple[int, ...] | None = None

    def reload(self) -> None:
        """Replaces `entries` with the file's, which other processes may have appended to."""
        state = get_file_state(self.path)
        if state and state == self._loaded_state:
            return
        lines = self.path.read_bytes().splitlines() if self.path.is_file() else []
        entries: dict[str, Entry] = {}
        for line in lines:
            with suppress(ValueError, TypeError):  # an invalid line claims no file
                _update_entry(entries, *_parse_line(line))
        self.entries, self._loaded_state = entries, state
        self._needs_compaction = len(lines) > 1000 + 8 * len(entries)

    def append(self, name: str, entry: Entry | None, sync: bool = False) -> None:
        """Sets the entry of `name`, or removes it if `entry` is None. `sync` calls fsync."""
        # Appending to a hard link would also change a `cp -al` backup.
        if self._needs_compaction or (self.path.exists() and self.path.stat().st_nlink > 1):
            self._compact()
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            separator = b"" if file.read(1) in b"\n" else b"\n"  # a full disk truncates a line
            file.write(separator + _format_line(name, entry))
            if sync:
                file.flush()
                os.fsync(file.fileno())
        _update_entry(self.entries, name, entry)

    def _compact(self) -> None:
        self.reload()
        with atomic_write(self.path) as file:
            file.writelines(_format_line(*item) for item in self.entries.items())
        self._needs_compaction = False


def _update_entry(entries: dict[str, Entry], name: str, entry: Entry | None) -> None:
    entries.pop(name, None)
    if entry:
        entries[name] = entry


def _format_line(name: str, entry: Entry | None) -> bytes:
    return f"{json.dumps([name, *(entry or ())])}\n".encode()


def _parse_line(line: bytes) -> tuple[str, Entry | None]:
    match json.loads(line):
        case [str(name)]:
            return name, None
        case [str(name), str(key), int() | None as value]:  # version 0.2; None while unfinished
            return name, Entry(key, () if value is None else (value,))
        case [str(name), str(key), list(checksums), str() | None as write_id] if (
            write_id is None or re.fullmatch(r"\d{1,9}-[0-9a-f]+", write_id)
        ):
            return name, Entry(key, tuple(checksums), write_id)
    raise ValueError(line)
