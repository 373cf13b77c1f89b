"""Writes predictions as drawn images or video, JSON, YOLO text and MOT text."""

import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ..geometry.boxes import convert_to_xywh
from ..geometry.polygons import connect_polygons
from ..media.drawing import save_image
from ..media.sources import is_sequence_file
from ..media.video import VideoWriter
from ..prediction import Prediction
from .output_directory import get_output_directory, get_source_identity, iter_candidate_stems

_DRAWING_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")
_SEQUENCE_PATTERNS = dict(
    vis="vis/{}.mp4", json="preds/{}.jsonl", yolo="yolo/{}/000000.txt", mot="mot/{}.txt"
)


class _SequenceFiles:
    """The open result files of one video, or of one directory's tracks."""

    def __init__(self, names: dict[str, str], source: object, is_stream: bool) -> None:
        self.names, self.source, self.is_stream = names, source, is_stream
        self.files: dict[str, Any] = {}
        self.stack, self.frame_count = ExitStack(), 0


class ResultWriter:
    """A context manager that writes predictions under names derived from their sources' paths.

    Args:
        out_dir: the output directory.
        classes: the class names, by label.
        formats: any of 'vis', 'json', 'yolo' and 'mot'.
        array_counter: yields the numbers that name images without a path.
        draw: returns a prediction's BGR drawing. Defaults to `Prediction.draw`.
    """

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        classes: list[str],
        formats: Sequence[str],
        array_counter: Iterator[int] | None = None,
        draw: Callable[[Prediction], np.ndarray] | None = None,
    ) -> None:
        self.outputs, self.classes = get_output_directory(out_dir), classes
        self.formats, self._array_counter = formats, array_counter or count()
        self._draw = draw or (lambda prediction: prediction.draw(classes))
        self._used_stems: set[str] = set()
        self._relative_paths: dict[str, str] = {}
        self._reserved_names: dict[str, dict[str, str]] = {}
        self._open_sequences: dict[object, _SequenceFiles] = {}

    def __enter__(self) -> "ResultWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as stack:
            for sequence in self._open_sequences.values():
                stack.push(sequence.stack)

    def reserve_names(self, paths: Sequence[str]) -> None:
        """Allocates result names for the input files `paths`, to fail before any work is done.

        Names mirror the paths below the files' common directory. Other files use their base name.

        Raises:
            OutputError: if a result would overwrite a user's file.
        """
        self._relative_paths = get_relative_paths(paths)
        self._reserved_names = {
            p: self._allocate_names(p, get_source_identity(p), is_sequence_file(p)) for p in paths
        }

    def write(self, prediction: Prediction) -> None:
        """Writes one image's result, or appends one frame's to its video's files."""
        frame = prediction.frame
        if frame.index is None:
            self._write_image(prediction)
            if "mot" not in self.formats:
                return
        sequence = self._open_sequences.get(frame.sequence) or self._open_sequence(prediction)
        files = sequence.files
        index = sequence.frame_count if frame.index is None else frame.index
        sequence.frame_count += 1
        if "vis" in files:
            files["vis"].write(self._draw(prediction), frame.time)
        if "json" in files:
            files["json"](f"{self._format_json(prediction)}\n")
        if "mot" in files:
            files["mot"](_format_mot(prediction, index))
        if "yolo" in sequence.names:
            name = f"{sequence.names['yolo'].rpartition('/')[0]}/{index:06}.txt"
            with self.outputs.write_atomically(name, sequence.source) as path:
                path.write_text(format_yolo_rows(prediction))

    def _allocate_names(
        self, path: str | None, source: object, is_sequence: bool
    ) -> dict[str, str]:
        """Returns the result name of each format, for a stem that no other input uses."""
        if reserved := self._reserved_names.pop(path or "", None):
            return reserved
        suffix = Path(path or "").suffix
        drawing_suffix = suffix if suffix.lower() in _DRAWING_SUFFIXES else ".jpg"
        image_patterns = dict(
            vis="vis/{}" + drawing_suffix, json="preds/{}.json", yolo="yolo/{}.txt"
        )
        patterns = _SEQUENCE_PATTERNS if is_sequence else image_patterns
        stems: Iterator[str] = (f"{number:08}" for number in self._array_counter)
        if path and os.path.exists(path):
            stems = iter_candidate_stems(self._relative_paths.get(path) or os.path.basename(path))
        elif path:  # a stream
            stems = iter_candidate_stems(get_stream_name(path))
        while True:
            stem = self.outputs.find_free_stem(stems, patterns.values(), source, self._used_stems)
            names = {
                output_format: patterns[output_format].format(stem)
                for output_format in self.formats
                if output_format in patterns
            }
            labels = self._list_frame_labels(stem) if is_sequence and "yolo" in names else []
            if all(self.outputs.get_owner(label, source) != "another input" for label in labels):
                self.outputs.validate_writable([*names.values(), *labels], source)
                return names

    def _list_frame_labels(self, stem: str) -> list[str]:
        """Returns the existing per-frame label files, any of which a video could overwrite."""
        paths = (self.outputs.path / "yolo" / stem).glob("*.txt")
        return sorted(f"yolo/{stem}/{p.name}" for p in paths if re.fullmatch(r"\d{6,}", p.stem))

    def _write_image(self, prediction: Prediction) -> None:
        file, pixels = prediction.path, prediction.frame.image
        source = (
            get_source_identity(file) if file else zlib.crc32(np.ascontiguousarray(pixels).data)
        )
        for output_format, name in self._allocate_names(file, source, False).items():
            with self.outputs.write_atomically(name, source) as path:
                if output_format == "vis":
                    save_image(path, self._draw(prediction))
                elif output_format == "json":
                    path.write_text(self._format_json(prediction))
                else:
                    path.write_text(format_yolo_rows(prediction))

    def _open_sequence(self, prediction: Prediction) -> _SequenceFiles:
        frame = prediction.frame
        # Files are read sequentially, so earlier ones have ended. Streams are interleaved.
        ended = [key for key, sequence in self._open_sequences.items() if not sequence.is_stream]
        for key in ended:
            self._open_sequences.pop(key).stack.close()
        if frame.index is None:
            source: object = (
                get_source_identity(str(frame.sequence) or ".") if frame.path else time.time()
            )
            stems = iter_candidate_stems(os.path.basename(str(source)) if frame.path else "images")
            stem = self.outputs.find_free_stem(stems, [_SEQUENCE_PATTERNS["mot"]], source, set())
            names = dict(mot=_SEQUENCE_PATTERNS["mot"].format(stem))
        else:  # each recording of a live source is another input
            source = frame.source_id or get_source_identity(frame.path or "")
            source = (source, frame.timestamp) if frame.timestamp else source
            names = self._allocate_names(frame.path, source, True)
        is_stream = bool(frame.timestamp or frame.source_id)
        self._open_sequences[frame.sequence] = sequence = _SequenceFiles(names, source, is_stream)
        enter_context = sequence.stack.enter_context
        for output_format, name in names.items():
            if output_format == "vis":
                path = enter_context(self.outputs.write_atomically(name, source))
                file = VideoWriter(path, prediction.shape, frame.fps)
                sequence.files[output_format] = enter_context(closing(file))
            elif output_format != "yolo":
                sequence.files[output_format] = enter_context(
                    self.outputs.open_stream(name, source)
                )
        return sequence

    def _format_json(self, prediction: Prediction) -> str:
        frame, (height, width) = prediction.frame, prediction.shape
        content: dict[str, Any] = dict(path=prediction.path, height=height, width=width)
        if frame.index is not None:
            content.update(frame=frame.index, time=round(frame.time or 0, 6))
        if frame.timestamp:
            content.update(timestamp=round(frame.timestamp, 6))
        names = [self.classes[label] for label in prediction.labels]
        return json.dumps(dict(content, **prediction.to_dict(), names=names))


def get_stream_name(url: str) -> str:
    """Returns a file name without a suffix for a stream's redacted URL or a camera index."""
    return re.sub(r"[^\w-]+", "_", url.rpartition("://")[2]).strip("_")[:100] or "stream"


def get_relative_paths(paths: Sequence[str]) -> dict[str, str]:
    """Maps each path to its POSIX path below the common directory of the paths on its drive."""
    by_drive: dict[str, dict[str, str]] = {}
    for path in paths:
        absolute = os.path.abspath(path)
        by_drive.setdefault(os.path.splitdrive(absolute)[0].casefold(), {})[path] = absolute
    relative_paths = {}
    for group in by_drive.values():
        root = os.path.commonpath([os.path.dirname(absolute) for absolute in group.values()])
        for path, absolute in group.items():
            relative_paths[path] = os.path.relpath(absolute, root).replace(os.path.sep, "/")
    return relative_paths


def _format_mot(prediction: Prediction, index: int) -> str:
    ids: Any = [] if prediction.track_ids is None else prediction.track_ids
    return "".join(
        f"{index + 1},{number},{x:.2f},{y:.2f},{w:.2f},{h:.2f},{score:.4f},-1,-1,-1\n"
        for number, (x, y, w, h), score in zip(
            ids, convert_to_xywh(prediction.bboxes), prediction.scores
        )
        if number >= 0
    )


def format_yolo_rows(prediction: Prediction) -> str:
    """Returns one line per detection: its label, then coordinates as fractions of the image.

    These are the box's center and size, or for a mask the points of one polygon, with its parts
    joined by bridges. An empty mask gives no line, as a file cannot mix the two forms.
    """
    corners = prediction.bboxes / (prediction.shape[::-1] * 2)
    rows: Any = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    if prediction.masks is not None:
        rows = [
            connect_polygons(parts) / prediction.shape[::-1] if parts else None
            for parts in prediction.masks.to_polygons()
        ]
    return "".join(
        f"{label} {' '.join(f'{value:.6f}' for value in row.flat)}\n"
        for label, row in zip(prediction.labels, rows)
        if row is not None
    )
