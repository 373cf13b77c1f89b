"""The instance masks of one prediction."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .geometry.bitmaps import Bitmap
from .geometry.polygons import trace_polygons


@dataclass(frozen=True, eq=False)
class Masks:
    """One mask for each detection, in the pixels of the upright original.

    They are stored at the network's resolution within their boxes, and expanded on request.
    `masks[i]` is one (height, width) boolean array. A slice, an index array or a boolean array
    selects several, without expanding them.

    Attributes:
        items: (n,) InstanceMask objects.
        shape: the original's (height, width).
    """

    items: np.ndarray
    shape: tuple[int, int]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int | slice | np.ndarray) -> "np.ndarray | Masks":
        if isinstance(index, int | np.integer):
            return self.take([index]).to_array()[0]
        return self.take(index)

    def take(self, index: list | slice | np.ndarray) -> "Masks":
        """Returns the masks that `index` selects: a slice, indices or a boolean array."""
        return Masks(self.items[index], self.shape)

    def iter_crops(self) -> Iterator[Bitmap]:
        """Yields each mask as (pixels, left, top): a boolean array of its box, and its position."""
        return (item.rasterize(self.shape) for item in self.items)

    def to_array(self) -> np.ndarray:
        """Returns all masks as one (n, height, width) boolean array, of one byte per element."""
        array = np.zeros((len(self), *self.shape), bool)
        for mask, bitmap in zip(array, self.iter_crops()):
            mask[bitmap.region] = bitmap.pixels
        return array

    def to_rle(self) -> list[dict]:
        """Returns each mask as a compressed COCO RLE: `size` as [height, width], and `counts`."""
        return [bitmap.encode(self.shape) for bitmap in self.iter_crops()]

    def to_polygons(self, tolerance: float = 0.7) -> list[list[np.ndarray]]:
        """Returns each mask's parts as (points, 2) float32 arrays of x and y.

        A hole is joined to its part's outline by a bridge of zero width, as COCO's polygons need.

        Args:
            tolerance: how far, in pixels, an edge may deviate from the outline. 0 is exact.
        """
        return [trace_polygons(bitmap, tolerance) for bitmap in self.iter_crops()]
