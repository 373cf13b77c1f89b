"""Converts arrays, files, directories, globs, videos and streams to an iterator of frames."""

import glob
import logging
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import ImageError, format_truncated_list
from ..io.files import is_visible, iter_files
from .frame import Frame
from .images import (
    IMAGE_SUFFIXES,
    convert_to_bgr,
    count_image_frames,
    iter_image_frames,
    read_image,
)
from .live import is_stream, read_streams
from .pixel_scaling import PIXEL_SCALING
from .urls import redact_url
from .video import has_video_content, is_video, read_frame_count, read_video

_DEFAULT_FRAME_DURATION = 0.1  # seconds; what browsers use for an animation that states none
_log = logging.getLogger(__name__)


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _is_media(path: str) -> bool:
    return _get_suffix(path) in IMAGE_SUFFIXES or is_video(path)


def _is_video_file(path: str) -> bool:
    if _is_media(path):
        return is_video(path)
    return os.path.isfile(path) and has_video_content(path)  # probing would consume a pipe


def _is_multi_frame_image(path: str) -> bool:
    return not is_video(path) and os.path.isfile(path) and count_image_frames(path) > 1


def is_sequence_file(path: str) -> bool:
    """Return whether the file's frames have an `index` and a `time`."""
    return _is_multi_frame_image(path) or _is_video_file(path)


def estimate_frame_count(path: str) -> int:
    """Return a file's frame count for a progress bar, or 0 if its header does not state one."""
    if _is_video_file(path):
        return read_frame_count(path)
    return count_image_frames(path) if os.path.isfile(path) else 1


def sort_numbered_files(paths: list[str]) -> list[str]:
    """Return `paths` with those that differ only in their names' digits in natural order."""
    patterns = [(os.path.dirname(p), re.sub(r"\d+", "0", os.path.basename(p))) for p in paths]
    groups: dict[tuple, deque[str]] = defaultdict(deque)
    for path, pattern in sorted(zip(paths, patterns), key=lambda p: _compute_natural_key(p[0])):
        groups[pattern].append(path)
    return [groups[pattern].popleft() for pattern in patterns]


def _compute_natural_key(path: str) -> tuple:
    """Return a sort key that puts 2.png before 10.png, and files before subdirectories."""

    def split_numbers(name: str) -> tuple[list, str]:
        parts = re.split(r"(\d+)", name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    directory, name = os.path.split(path)
    stem, suffix = os.path.splitext(name)
    return [split_numbers(part) for part in directory.split(os.sep)], split_numbers(stem), suffix


def list_files(source: str | os.PathLike[str]) -> list[str]:
    """Return the images and videos of a directory (at any depth) or a glob, in natural order.

    Other files in it are counted in a warning. Any other `source` is returned as the only item.
    """
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        candidates = list(iter_files(path))
    elif os.path.exists(path):
        return [path]
    elif url := re.search(r"(?is)(https?|rt[sm]ps?|srt|udp|tcp):[/\\]+(.*)", path):
        # pathlib collapses the two slashes, and a missing file's message would show the password.
        name = redact_url(f"{url[1]}://{url[2]}")
        raise ImageError(f"{name}: a URL must be a str that starts with {url[1]}://")
    elif glob.has_magic(path):
        # An existing directory, such as "set [1]", is not part of the pattern.
        directory = next(parent for parent in Path(path).parents if parent.is_dir())
        pattern = Path(glob.escape(str(directory)), Path(path).relative_to(directory))
        matches = glob.glob(str(pattern), recursive=True)
        candidates = [
            m for m in matches if not os.path.isdir(m) and is_visible(os.path.basename(m))
        ]
    else:
        return [path]
    files = sorted(filter(_is_media, candidates), key=_compute_natural_key)
    suffix_counts = Counter(_get_suffix(file) for file in candidates if not _is_media(file))
    counts = (f"{n} {suffix or 'without a suffix'}" for suffix, n in suffix_counts.most_common())
    skipped = f"skipped {suffix_counts.total()} of {len(candidates)} files by suffix: "
    skipped += format_truncated_list(counts)
    if not files:
        raise ImageError(
            f"{source} contains no images or videos" + (f"; {skipped}" if candidates else "")
        )
    if suffix_counts:
        _log.warning("%s: %s.", source, skipped)
    return files


def has_live_source(inputs: Any) -> bool:
    """Return whether `inputs` is, or is a list or tuple with, a camera index or a URL."""
    return any(map(is_stream, inputs if isinstance(inputs, list | tuple) else [inputs]))


def iter_frames(
    inputs: Any, stride: int = 1, pixel_scaling: int = PIXEL_SCALING
) -> Generator[Frame, None, None]:
    """Yield the inputs' frames. In a list, cameras and URLs come last, as they may never end.

    Args:
        stride: take every `stride`-th frame of a video or multi-frame image.
        pixel_scaling: the version of the conversion from 16-bit and transparent images.
    """
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    for item in (item for item in items if not is_stream(item)):
        yield from _iter_stored_frames(item, stride, pixel_scaling)
    yield from read_streams(filter(is_stream, items), stride, pixel_scaling)


def _iter_stored_frames(inputs: Any, stride: int, pixel_scaling: int) -> Iterator[Frame]:
    if is_stream(inputs) and isinstance(inputs, str):
        raise ImageError("Pass a camera index or a URL alone or in a list, not inside an iterator")
    if isinstance(inputs, str | os.PathLike):
        for path in list_files(inputs):
            yield from _read_file(path, stride, pixel_scaling)
    elif isinstance(inputs, np.ndarray) and inputs.ndim != 4:
        yield Frame(image=convert_to_bgr(inputs, pixel_scaling))
    elif hasattr(inputs, "detach") and getattr(inputs, "ndim", 4) != 4:
        yield Frame(image=_convert_tensor(inputs, pixel_scaling))
    elif isinstance(inputs, Image.Image):
        yield _decode_image(inputs, pixel_scaling)
    elif isinstance(inputs, bytes | bytearray | memoryview) or hasattr(inputs, "readinto"):
        data = inputs.read() if hasattr(inputs, "read") else bytes(inputs)
        if count_image_frames(data) > 1:
            yield from _read_multi_frame_image(data, stride, pixel_scaling)
        else:
            yield _decode_image(data, pixel_scaling)
    elif isinstance(inputs, Iterable) and not isinstance(inputs, dict):
        for item in inputs:
            yield from _iter_stored_frames(item, stride, pixel_scaling)
    else:
        raise ImageError(
            f"A {type(inputs).__name__} is not a valid input: expected images or paths"
        )


def _read_file(path: str, stride: int, pixel_scaling: int) -> Iterator[Frame]:
    try:
        if _is_multi_frame_image(path):
            yield from _read_multi_frame_image(path, stride, pixel_scaling)
        elif _is_video_file(path):
            yield from read_video(path, stride, pixel_scaling)
        else:
            yield Frame(path)
    except ImageError as error:
        yield Frame(error=error)


def _decode_image(source: bytes | Image.Image, pixel_scaling: int) -> Frame:
    image, _ = read_image(source, pixel_scaling=pixel_scaling, on_truncated=_log.warning)
    return Frame(image=image)


def _read_multi_frame_image(
    source: str | bytes, stride: int, pixel_scaling: int
) -> Iterator[Frame]:
    path = source if isinstance(source, str) else None
    sequence_token, time, fps = object(), 0.0, 0.0
    for index, (image, duration) in enumerate(iter_image_frames(source, pixel_scaling)):
        duration = duration or _DEFAULT_FRAME_DURATION
        fps = fps or 1 / duration
        if index % stride == 0:
            yield Frame(path, image, index, fps, time, sequence_token)
        time += duration


def _convert_tensor(tensor: Any, pixel_scaling: int) -> np.ndarray:
    """Return uint8 BGR from channels-first RGB(A), as in torchvision, or channels-last BGR."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        if not (tensor.numel() and 0 <= tensor.min() <= tensor.max() <= 1.001):
            raise ImageError("A float tensor must have values from 0 to 1, without normalisation")
        tensor = (tensor.float() * 255).round().byte()
    array = tensor.numpy()
    if array.ndim == 3 and len(array) in (1, 3, 4) and array.shape[2] > 4:
        array = np.dstack([*array[:3][::-1], *array[3:]])
    return convert_to_bgr(array, pixel_scaling)
