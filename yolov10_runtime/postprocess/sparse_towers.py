"""Runs a box tower at selected anchors only."""

from collections.abc import Callable

import numpy as np

# (patches (n, h + 4, w + 4, channels), inside (n, h + 2, w + 2, 1)) -> (n, h, w, outputs)
PatchTower = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MARGIN = 2  # the receptive radius of the tower's two 3x3 convolutions
_PATCH_OFFSETS = np.arange(-_MARGIN, _MARGIN + 1)


def run_tower_by_patch(
    tower: PatchTower, feature: np.ndarray, y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Computes the box distances at some anchors of one level, with one call of its tower.

    Args:
        tower: the level's box tower, without padding.
        feature: the level's (height, width, channels) feature map.
        y, x: (n,) the anchors' rows and columns, with n >= 1.

    Returns:
        (n, 4) distances to the left, top, right and bottom edges, in strides. A mask model's
        coefficients follow in further columns.
    """

    def run_on_patches(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        patches, inside = _gather_patches(feature, rows, columns)
        return tower(patches, inside[:, 1:-1, 1:-1, None].astype(np.float32))

    (height, width), count = feature.shape[:2], len(y)
    # A patch costs 9 positions of the first convolution and a copy, so many cost more than the map.
    if 10 * count < height * width:
        # Runtimes prepare kernels for each batch size, so the count is padded to a few sizes.
        step = 2 ** max(count.bit_length() - 2, 1)
        indices = np.arange(count + -count % step) % count
        rows, columns = y[indices, None] + _PATCH_OFFSETS, x[indices, None] + _PATCH_OFFSETS
        return run_on_patches(rows, columns)[:count, 0, 0]
    rows, columns = (np.arange(-_MARGIN, size + _MARGIN)[None] for size in (height, width))
    return run_on_patches(rows, columns)[0, y, x]


def _gather_patches(
    feature: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns zero-padded patches, and the mask of their positions inside the map."""
    clamped_rows = np.minimum(np.maximum(rows, 0), feature.shape[0] - 1)
    clamped_columns = np.minimum(np.maximum(columns, 0), feature.shape[1] - 1)
    inside = (rows == clamped_rows)[:, :, None] & (columns == clamped_columns)[:, None]
    patches = feature[clamped_rows[:, :, None], clamped_columns[:, None]]
    patches[~inside] = 0
    return patches, inside
