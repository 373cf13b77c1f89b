"""Decodes each image of a split once for its size, digest and thumbnail, and caches these."""

import os
from itertools import batched, chain

import numpy as np
from tqdm import tqdm

from yolov10_runtime.concurrency import map_in_threads
from yolov10_runtime.cores import count_logical_cores
from yolov10_runtime.errors import ImageError
from yolov10_runtime.io.files import compute_checksum
from yolov10_runtime.media.images import read_image
from yolov10_runtime.media.thumbnails import THUMBNAIL_SIZE, compute_thumbnail

from .. import cache

_METADATA_DTYPE = np.dtype(
    [
        ("stamp", "3i8"),
        ("shape", "2i8"),
        ("digest", "i8"),
        ("thumbnail", f"{THUMBNAIL_SIZE**2}u1"),
        ("is_truncated", "?"),
    ]
)
_CACHE_KEY = "images", 2  # increment when _METADATA_DTYPE or the decoded pixels change


def _measure_image(path: str) -> tuple | str:
    """Return an image's `_METADATA_DTYPE` record, or the error message if it is unreadable."""
    stamp, truncations = cache.get_file_stamp(path), list[str]()
    try:
        image, shape = read_image(path, 4 * THUMBNAIL_SIZE, on_truncated=truncations.append)
    except ImageError as error:
        return str(error)
    digest = stamp[0] % 2**31 << 32 | compute_checksum(path)
    return stamp, shape, digest, compute_thumbnail(image), bool(truncations)


def measure_images(key: object, paths: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """Read the metadata of images, decoding only those that changed since the last call.

    Args:
        key: Identifies the split in the disk cache.
        paths: (N,) image paths, as bytes.

    Returns:
        (N,) records, and the error message of each unreadable image by index. A record has `shape`
        (height, width after EXIF rotation), the file's `digest`, a flat grey `thumbnail`, and
        `is_truncated` for a usable JPEG that lacks its last bytes.
    """
    decoded_paths = [os.fsdecode(path) for path in paths.tolist()]
    records = np.zeros(len(decoded_paths), _METADATA_DTYPE)
    _, stored = cache.load_entry((*_CACHE_KEY, key))
    if stored:
        stored_rows = {path: row for row, path in enumerate(stored["paths"].tolist())}
        rows = np.array([stored_rows.get(path, -1) for path in paths.tolist()], np.int64)
        stamps = np.array([cache.get_file_stamp(path) for path in decoded_paths]).reshape(-1, 3)
        is_unchanged = (rows >= 0) & (stored["rows"]["stamp"][rows] == stamps).all(1)
        records[is_unchanged] = stored["rows"][rows[is_unchanged]]

    uncached_indices = np.flatnonzero(records["shape"][:, 0] == 0).tolist()
    chunks = map_in_threads(
        lambda chunk: [_measure_image(decoded_paths[i]) for i in chunk],
        batched(uncached_indices, 16),
        min(count_logical_cores(), 8),
    )
    errors = {}
    progress = tqdm(uncached_indices, "Checking images", delay=2, disable=None, leave=False)
    for index, result in zip(progress, chain.from_iterable(chunks), strict=True):
        if isinstance(result, str):
            errors[index] = result
        else:
            records[index] = result
    if len(uncached_indices) > len(errors):
        cache.store_entry((*_CACHE_KEY, key), None, dict(paths=paths, rows=records))
    return records, errors
