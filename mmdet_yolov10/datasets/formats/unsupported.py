"""Recognizes unsupported label formats, so that the error message can name them."""

import re
from collections.abc import Iterable
from pathlib import Path

_FORMATS_BY_SUFFIX = {".tfrecord": "TFRecord", ".record": "TFRecord", ".parquet": "Parquet"}
_PATTERNS_BY_FORMAT = {
    "Label Studio JSON": r'"rectanglelabels"|"polygonlabels"',
    "CreateML JSON": r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"',
    "VGG Image Annotator (VIA)": r"shape_attributes",
    "Supervisely JSON": r'"classTitle"',
    "Datumaro JSON": r'"dm_format_version"|"label_id"',
    "Labelbox JSON": r'"data_row"',
    "BDD100K JSON": r'"box2d"',
    "CSV (TensorFlow or Open Images)": r"(?i)\A[^\n{\[<]*\bxmin\b",
    "KITTI text": r"\A[A-Za-z]\S*( -?[\d.]+){14}",
    "DOTA text": r"\Aimagesource:|\A(-?[\d.]+ ){8}[A-Za-z]",
    "MOT text": r"\A\d+,\s?-?\d+(,\s?-?[\d.]+){5}",
}
_HEAD_BYTES = 20_000


def detect_file_format(text: str) -> str | None:
    """Return the name of the unsupported format that a file's `text` matches, or None."""
    head = text[:_HEAD_BYTES]
    if '"category_id"' in text:
        return None
    return next(
        (name for name, pattern in _PATTERNS_BY_FORMAT.items() if re.search(pattern, head)), None
    )


def detect_unsupported_format(files: Iterable[str]) -> str | None:
    """Return "FORMAT, as in FILE" if `files` are in an unsupported format, or else None.

    Only the first file with each suffix in each directory is examined.
    """
    for path in {(p.parent, p.suffix): p for p in map(Path, reversed(list(files)))}.values():
        name = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
        if path.suffix.lower() in (".json", ".ndjson", ".csv", ".txt") and path.is_file():
            with path.open("rb") as file:
                name = detect_file_format(file.read(_HEAD_BYTES).decode(errors="replace"))
        if name:
            return f"{name}, as in {path}"
    return None
