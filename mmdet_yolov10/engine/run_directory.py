"""Locates, locks and writes to run directories.

A file belongs to a run if the output manifest records it, never because of its name alone.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path, PureWindowsPath
from typing import Any

from mmengine.dist import master_only

from yolov10_runtime.errors import TrainingError, WeightsError
from yolov10_runtime.io.files import PARTIAL_SUFFIX
from yolov10_runtime.io.output_directory import get_output_directory

from ..evaluation.report_hook import RUN_FILES, RUN_SOURCE
from ..utils.config_tree import parse_dumped_config
from ..weights import read_checkpoint
from ..weights.checkpoint import report_write_errors
from .file_lock import try_lock

BEST_CHECKPOINT_NAME, POINTER_FILE_NAME, _LOCK_FILE_NAME = "best.pth", "last_checkpoint", ".run"
_CONFIG_SOURCE = "config"  # the manifest's source for a dumped config
_CHECKPOINT_PATTERN = r"(?:epoch|iter)_(\d+)\.pth"


def _list_numbered_paths(directory: Path, pattern: str) -> list[Path]:
    """Return the entries that match `pattern`, sorted by the integer in its first group."""
    entries = directory.iterdir() if directory.is_dir() else ()
    matches = [(int(m[1]), path) for path in entries if (m := re.fullmatch(pattern, path.name))]
    return [path for _, path in sorted(matches)]


def list_checkpoints(directory: Path, template: str) -> list[Path]:
    """Return the files in `directory` that match a `template` like "epoch_{}.pth", oldest first."""
    pattern = r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", template)))
    return _list_numbered_paths(directory, pattern)


def list_runs(work_dir: Path) -> list[Path]:
    """Return `work_dir` and its subdirectories run2, run3, ..., oldest first."""
    return [work_dir, *_list_numbered_paths(work_dir, r"run(\d+)")]


def is_run_file(path: Path) -> bool:
    """Return whether a training run wrote the file at `path`, and it is unchanged since."""
    return get_output_directory(path.parent).get_owner(path.name, RUN_SOURCE) == "this input"


def read_pointer(directory: Path) -> Path | None:
    """Return the checkpoint that `directory`/last_checkpoint names, or None if there is none.

    A file of that name in `directory` takes precedence, because the run may have been moved.
    """
    if not (pointer := directory / POINTER_FILE_NAME).is_file():
        return None
    text = pointer.read_text("utf-8-sig", "surrogateescape").strip()
    candidates = (directory / PureWindowsPath(text).name, Path(text))  # it splits at / and \
    return next(filter(os.path.isfile, candidates), None)


def find_last_checkpoint(directory: Path) -> Path | None:
    """Return the latest checkpoint of the run in `directory`, or None if it has none."""
    pointer_target = read_pointer(directory)
    numbered = _list_numbered_paths(directory, _CHECKPOINT_PATTERN)[::-1]
    recorded = (path for path in numbered if path == pointer_target or is_run_file(path))
    # Version 0.1 left no record of its checkpoints. A pointer may name any file, in any out_dir.
    return next(chain(recorded, filter(_has_matching_step, numbered)), pointer_target)


def _has_matching_step(path: Path) -> bool:
    """Return whether the epoch or iteration in a checkpoint's name equals the one it stores."""
    unit, step = path.stem.split("_")
    with suppress(WeightsError, OSError):
        return read_checkpoint(path).meta.get(unit) == int(step)
    return False


def find_latest_run(work_dir: Path) -> Path:
    """Return the latest run directory in `work_dir` that has a checkpoint, or else the latest."""
    runs = list_runs(work_dir)
    return next(filter(find_last_checkpoint, reversed(runs)), runs[-1])


def _iter_config_paths(directory: Path, source: str | None) -> Iterator[Path]:
    """Yield the candidate paths of a dumped config: <stem>.py, <stem>_run.py, <stem>_run2.py."""
    suffixes = chain(["", "_run"], (f"_run{number}" for number in count(2)))
    return (directory / f"{Path(source or 'config').stem}{suffix}.py" for suffix in suffixes)


def find_config_file(directory: Path, source: str | None) -> Path:
    """Locate the config that a run dumped, even if the user has edited it since.

    Args:
        directory: The run directory.
        source: The path of the config file that started the run, or None if it had no file.

    Returns:
        The path of the latest dump, or a path that does not exist if there is none.
    """
    pattern = re.escape(Path(source or "config").stem) + r"(_run\d*)*\.py"
    names = get_output_directory(directory).list_names(_CONFIG_SOURCE)
    recorded = [directory / name for name in reversed(names) if re.fullmatch(pattern, name)]
    existing = filter(
        Path.is_file, recorded if names else _find_unrecorded_config(directory, source)
    )
    missing = (path for path in _iter_config_paths(directory, source) if not path.exists())
    return next(chain(existing, missing))


def _find_unrecorded_config(directory: Path, source: str | None) -> list[Path]:
    """Return the configs that version 0.1 or 0.2 may have dumped, most likely first."""
    paths = _iter_config_paths(directory, source)
    files = filter(Path.is_file, [next(paths), next(paths)][::-1])
    configs = {path: cfg for path in files if (cfg := parse_dumped_config(path.read_bytes()))}
    if not (checkpoint := configs and find_last_checkpoint(directory)):
        resolved = directory.resolve()
        return [path for path, cfg in configs.items() if Path(cfg.work_dir).resolve() == resolved]
    if len(configs) == 1:
        return list(configs)
    stored = read_checkpoint(checkpoint).config or {}
    return sorted(configs, key=lambda path: sum(configs[path].get(k) != stored[k] for k in stored))


def write_config(directory: Path, source: str | None, text: str, is_resumed: bool) -> None:
    """Dump a config to the first candidate path that is free or holds an unchanged dump.

    Args:
        directory: The run directory.
        source: The path of the config file that started the run, or None. It names the dump.
        text: The config, as Python source.
        is_resumed: Whether the run is resumed; only then may the dump replace `source` itself.
    """
    output_directory = get_output_directory(directory)
    path = next(
        path
        for path in _iter_config_paths(directory, source)
        if output_directory.get_owner(path.name, _CONFIG_SOURCE) in ("nobody", "this input")
        and (is_resumed or not source or path.resolve() != Path(source).resolve())
    )
    with output_directory.write_atomically(path.name, _CONFIG_SOURCE, sync=True) as partial:
        partial.write_bytes(text.encode())


def iter_free_directories(work_dir: Path, resume_path: str | None) -> Iterator[Path]:
    """Yield the directories in which a run may write, in order of preference.

    Args:
        work_dir: The configured work directory.
        resume_path: The checkpoint to resume from, or None.

    Yields:
        The run directory whose latest checkpoint is `resume_path`, if there is one. Otherwise,
        each of `work_dir`, `work_dir`/run2, ... that holds no earlier run or conflicting file.

    Raises:
        TrainingError: If an alternative to the resumed run's directory is requested.
    """
    for directory in list_runs(work_dir) if resume_path and Path(resume_path).is_file() else ():
        if (last := find_last_checkpoint(directory)) and last.samefile(resume_path or ""):
            yield directory
            raise TrainingError(f"Another process is still training in {directory}.")
    directory = list_runs(work_dir)[-1]
    if re.fullmatch(r"run\d+", work_dir.name) and (work_dir.parent / _LOCK_FILE_NAME).exists():
        work_dir = work_dir.parent
    while True:
        is_file = directory != work_dir and directory.is_file()
        if not (
            is_file
            or any(directory.glob("[!.]*.pth"))
            or read_pointer(directory)
            or _has_user_files(directory)
        ):
            yield directory
        last_number = max(int(run.name[3:]) for run in [Path("run1"), *list_runs(work_dir)[1:]])
        directory = work_dir / f"run{last_number + 1}"


def _has_user_files(directory: Path) -> bool:
    """Return whether a file that the user wrote has the name of a run's output."""
    return any(
        get_output_directory(directory).get_owner(name, None) == "the user"
        for name in (*RUN_FILES, POINTER_FILE_NAME)
    )


@contextmanager
def lock_run_directory(work_dir: Path, resume_path: str | None) -> Iterator[Path]:
    """Create and lock the first of `iter_free_directories` that no other process has locked.

    Args:
        work_dir: The configured work directory.
        resume_path: The checkpoint to resume from, or None.

    Yields:
        The run directory, without the partial files of a killed run.

    Raises:
        TrainingError: If another process is training in the resumed run's directory.
    """
    for directory in iter_free_directories(work_dir, resume_path):
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / _LOCK_FILE_NAME).open("a") as file:
            if try_lock(file):
                for source in (RUN_SOURCE, _CONFIG_SOURCE):
                    get_output_directory(directory).remove_partial_files(source)
                yield directory
                return


@contextmanager
def write_run_file(path: Path, is_archive: bool = False) -> Iterator[Path]:
    """Write a run's file atomically, and record it in the manifest.

    Args:
        path: The destination. A run must not fail midway, so a file there that the run did not
            write is moved to earlier/.
        is_archive: Whether the file is a ZIP archive, whose checksum takes constant time.

    Yields:
        The partial file to write, which replaces `path` on exit.
    """
    output_directory = get_output_directory(path.parent)
    output_directory.archive_conflicts([path.name], RUN_SOURCE, include_user_files=True)
    with output_directory.write_atomically(
        path.name, RUN_SOURCE, sync=True, is_archive=is_archive
    ) as partial:
        yield partial


def is_partial_name(name: str) -> bool:
    """Return whether `name` has the form of the partial files of `save_atomically`."""
    return name.startswith(".") and PARTIAL_SUFFIX in name


@master_only
def save_atomically(save: Callable, path: Path, *args: Any, **kwargs: Any) -> None:
    """Write a checkpoint to `path` on rank 0, with `save(directory, name, *args, **kwargs)`."""
    with report_write_errors(path), write_run_file(path, is_archive=True) as partial:
        save(str(partial.parent), partial.name, *args, **kwargs)
