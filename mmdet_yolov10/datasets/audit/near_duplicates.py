"""Finds exact copies, near-duplicates and adjacent video frames in about linear time."""

import os
import re
from collections.abc import Sequence

import numpy as np
from scipy.fft import dctn

from yolov10_runtime.media.thumbnails import NEAR_DUPLICATE_DISTANCE, THUMBNAIL_SIZE

ADJACENT_FRAME_DISTANCE = 0.6  # between descriptors
_NEIGHBOUR_COUNT, _FREQUENCY_COUNT = 6, 5
_HASH_TABLE_COUNT, _HASH_BITS, _CHUNK_SIZE = 10, 64, 4096
_REFERENCE_LAGS, _WINDOW_RADIUS = (2, 3, 4, 5), 15
_FRAME_NAME = re.compile(r"frame|[._](mp4|mov|avi|mkv)", re.I)


def compute_distances(descriptors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the (n,) Euclidean distances between the descriptors at the (n, 2) index `pairs`."""
    chunks = np.array_split(pairs, len(pairs) // 4096 + 1)
    return np.concatenate(
        [
            np.linalg.norm(descriptors[chunk[:, 0]] - descriptors[chunk[:, 1]], axis=1)
            for chunk in chunks
        ]
    )


def get_original_name(path: str) -> str:
    """Return the file name up to ".rf.", which Roboflow's augmented copies of an image share."""
    return os.path.basename(path).partition(".rf.")[0]


def find_duplicates(paths: Sequence[str], digests: np.ndarray) -> np.ndarray:
    """Find files with equal digests, and Roboflow's augmented copies of one image.

    Args:
        paths: N image paths.
        digests: (N,) file digests.

    Returns:
        (n, 2) indices of each duplicate and of its first occurrence.
    """
    first_indices: dict[object, int] = {}
    pairs = [
        (index, first_indices.setdefault(key, index))
        for index, (path, digest) in enumerate(zip(paths, digests.tolist()))
        for key in (digest, *[get_original_name(path)] * (".rf." in os.path.basename(path)))
    ]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], np.int64).reshape(-1, 2)


def find_near_duplicates(
    descriptors: np.ndarray, query_indices: np.ndarray, reference_indices: np.ndarray
) -> np.ndarray:
    """Find each query image's nearest reference images within `NEAR_DUPLICATE_DISTANCE`.

    Candidates are neighbours in the order of locality-sensitive hashes. A search tree would take
    quadratic time on frames that differ only by noise.

    Args:
        descriptors: (N, 256), from `compute_descriptors`.
        query_indices: The rows to find matches for.
        reference_indices: The rows to search.

    Returns:
        (n, 2) query and reference indices, at most six pairs per query.
    """
    spectra = dctn(
        descriptors.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE), axes=(1, 2), norm="ortho"
    )
    low_frequencies = (
        spectra[:, :_FREQUENCY_COUNT, :_FREQUENCY_COUNT].reshape(len(descriptors), -1)[:, 1:].copy()
    )
    # Identical images would fill every candidate slot.
    reference_indices = reference_indices[
        np.unique(
            low_frequencies[reference_indices].view(f"V{low_frequencies[0].nbytes}"),
            return_index=True,
        )[1]
    ]
    generator, tables = np.random.RandomState(0), []  # its sequence is frozen across versions
    for _ in range(_HASH_TABLE_COUNT):
        hashes = _compute_hashes(low_frequencies, generator)
        ordered = reference_indices[np.argsort(hashes[reference_indices], kind="stable")]
        tables.append((ordered, np.searchsorted(hashes[ordered], hashes[query_indices])))

    offsets, chunks = np.arange(-(_NEIGHBOUR_COUNT // 2), _NEIGHBOUR_COUNT // 2 + 1), []
    for start in range(0, len(query_indices), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        windows = [
            ordered.take(positions[rows, None] + offsets, mode="clip")
            for ordered, positions in tables
        ]
        candidates, queries = np.sort(np.concatenate(windows, 1), 1), query_indices[rows, None]
        differences = low_frequencies[candidates] - low_frequencies[queries]
        squared_distances = np.einsum("ijk,ijk->ij", differences, differences)
        squared_distances[(np.diff(candidates, prepend=-1) == 0) | (candidates == queries)] = np.inf
        nearest = np.argsort(squared_distances, 1, kind="stable")[:, :_NEIGHBOUR_COUNT]
        pairs = np.stack(
            np.broadcast_arrays(queries, np.take_along_axis(candidates, nearest, 1)), 2
        )
        chunks.append(
            pairs[np.take_along_axis(squared_distances, nearest, 1) < NEAR_DUPLICATE_DISTANCE**2]
        )
    pairs = np.concatenate(chunks)
    return pairs[compute_distances(descriptors, pairs) < NEAR_DUPLICATE_DISTANCE]


def _compute_hashes(vectors: np.ndarray, generator: np.random.RandomState) -> np.ndarray:
    """Return a uint64 for each vector: random projections, quantised ever more finely."""
    bin_widths = np.geomspace(4, 0.05, _HASH_BITS)
    directions = (generator.randn(vectors.shape[1], _HASH_BITS) / bin_widths).astype(np.float32)
    offsets = generator.uniform(0, 2, _HASH_BITS).astype(np.float32)
    bits = [
        np.packbits(np.floor(chunk @ directions + offsets).astype(np.int32) & 1, axis=1)
        for chunk in np.array_split(vectors, len(vectors) // _CHUNK_SIZE + 1)
    ]
    return np.concatenate(bits).view(">u8").ravel().astype(np.uint64)


def argsort_names(names: Sequence[str]) -> np.ndarray:
    """Return the (N,) indices that sort `names` naturally, with frame_9 before frame_10."""
    keys = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in names]
    return np.array(sorted(range(len(names)), key=keys.__getitem__), np.int64)


def get_series_name(name: str) -> str:
    """Return a file name without its suffix and its last number."""
    return re.sub(r"\d+(\D*)$", r"\1", os.path.splitext(name)[0])


def find_adjacent_frames(
    names: Sequence[str],
    order: np.ndarray,
    shapes: np.ndarray,
    descriptors: np.ndarray,
    require_motion: bool = False,
) -> np.ndarray:
    """Find consecutively numbered images that may be frames of one video.

    Args:
        names: N file names.
        order: `argsort_names(names)`.
        shapes: (N, 2) image heights and widths.
        descriptors: (N, 256), from `compute_descriptors`.
        require_motion: Exclude series whose neighbours are no more similar than images further
            apart, such as independent stills with a common layout.

    Returns:
        (n, 2) indices of adjacent images.
    """
    pairs = np.stack([order[:-1], order[1:]], 1)
    series = np.array(list(map(get_series_name, names)))
    has_frame_name = np.array([bool(_FRAME_NAME.search(os.path.basename(name))) for name in names])
    first, second = pairs.T
    is_same_series = (series[first] == series[second]) & (shapes[first] == shapes[second]).all(1)
    is_similar = compute_distances(descriptors, pairs) < ADJACENT_FRAME_DISTANCE
    if require_motion:
        is_similar &= _detect_motion(descriptors, order, is_same_series)
    return pairs[is_same_series & (has_frame_name[first] | is_similar)]


def _detect_motion(
    descriptors: np.ndarray, order: np.ndarray, is_same_series: np.ndarray
) -> np.ndarray:
    """Return whether the distance grows with the lag around each adjacent pair in `order`."""
    run_indices = np.concatenate([[0], np.cumsum(~is_same_series)])
    adjacent = compute_distances(descriptors, np.stack([order[:-1], order[1:]], 1))
    wins, comparisons = np.zeros((2, len(adjacent)))
    for lag in _REFERENCE_LAGS:
        starts = np.flatnonzero(run_indices[:-lag] == run_indices[lag:])
        reference = compute_distances(
            descriptors, np.stack([order[starts], order[starts + lag]], 1)
        )
        for pair in (starts, starts + lag - 1):  # the first and the last pair of that span
            wins[pair] += adjacent[pair] < reference
            comparisons[pair] += 1
    positions = np.arange(len(adjacent))
    start = np.maximum(positions - _WINDOW_RADIUS, np.searchsorted(run_indices, run_indices[:-1]))
    stop = np.minimum(
        positions + _WINDOW_RADIUS + 1, np.searchsorted(run_indices, run_indices[:-1], "right") - 1
    )
    wins, comparisons = (np.concatenate([[0], values.cumsum()]) for values in (wins, comparisons))
    win_rate = (wins[stop] - wins[start]) / np.maximum(comparisons[stop] - comparisons[start], 1)
    # Independent images win half of the comparisons, with a deviation of 0.25 / sqrt(pairs).
    return win_rate >= np.maximum(0.5 + 1 / np.sqrt(np.maximum(stop - start, 1)), 0.75)
