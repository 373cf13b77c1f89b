"""Binary masks that are stored within their bounds, and their COCO run-length encoding."""

from collections.abc import Sequence
from typing import NamedTuple

import hotcoco
import numpy as np


class Bitmap(NamedTuple):
    """A rectangle of a binary mask, which is 0 outside it."""

    pixels: np.ndarray  # (height, width) bool
    left: int
    top: int

    @property
    def region(self) -> tuple[slice, slice]:
        """The rows and columns of the image that `pixels` covers."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def encode(self, shape: Sequence[int]) -> dict:
        """Returns COCO's compressed RLE for an image of this (height, width), with str `counts`."""
        height, width = int(shape[0]), int(shape[1])
        columns = np.zeros((self.pixels.shape[1], len(self.pixels) + 2), bool)
        columns[:, 1:-1] = self.pixels.T
        x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), len(self.pixels) + 1)
        edges = (x + self.left) * height + (y + self.top)
        if len(self.pixels) == height:  # a run may continue in the next column
            edges, counts = np.unique(edges, return_counts=True)
            edges = edges[counts == 1]
        runs = np.diff(edges[edges < height * width], prepend=0, append=height * width)
        return compress_rle(dict(size=[height, width], counts=runs.tolist()))


EMPTY_BITMAP = Bitmap(np.zeros((0, 0), bool), 0, 0)


def compress_rle(rle: dict) -> dict:
    """Converts a COCO RLE whose `counts` is a list, bytes or a str to one with a str."""
    size, counts = [int(side) for side in rle["size"]], rle["counts"]
    counts = list(map(int, counts)) if isinstance(counts, list) else counts
    compressed = hotcoco.mask.frPyObjects(dict(size=size, counts=counts), *size)
    return dict(size=size, counts=compressed["counts"].decode())


def crop_bitmap(mask: np.ndarray, left: int = 0, top: int = 0) -> Bitmap:
    """Returns a copy of the non-zero part of a (height, width) `mask` that lies at (left, top)."""
    if not len(columns := np.flatnonzero(mask.any(0))):
        return EMPTY_BITMAP
    mask = mask[:, columns[0] : columns[-1] + 1]
    rows = np.flatnonzero(mask.any(1))
    pixels = mask[rows[0] : rows[-1] + 1].astype(bool, order="C")
    return Bitmap(pixels, left + int(columns[0]), top + int(rows[0]))


def decode_rle(rle: dict, left: int = 0, top: int = 0) -> Bitmap:
    """Decodes a compressed COCO RLE whose first pixel lies at (left, top)."""
    return crop_bitmap(hotcoco.mask.decode(rle).view(bool), left, top)


def unite_bitmaps(bitmaps: Sequence[Bitmap]) -> Bitmap:
    """Returns the union of any number of bitmaps."""
    bitmaps = [bitmap for bitmap in bitmaps if bitmap.pixels.size]
    if len(bitmaps) < 2:
        return bitmaps[0] if bitmaps else EMPTY_BITMAP
    starts = np.array([(bitmap.top, bitmap.left) for bitmap in bitmaps])
    stops = starts + [bitmap.pixels.shape for bitmap in bitmaps]
    top, left = starts.min(0).tolist()
    pixels = np.zeros(stops.max(0) - (top, left), bool)
    for part in bitmaps:
        pixels[Bitmap(part.pixels, part.left - left, part.top - top).region] |= part.pixels
    return Bitmap(pixels, left, top)


def subtract_bitmap(bitmap: Bitmap, other: Bitmap) -> Bitmap:
    """Returns the pixels of `bitmap` that are not in `other`."""
    union = unite_bitmaps([bitmap, other])
    pixels = union.pixels.copy()
    if other.pixels.size:
        inner = Bitmap(other.pixels, other.left - union.left, other.top - union.top)
        pixels[inner.region] &= ~other.pixels
    return crop_bitmap(pixels, union.left, union.top)
