"""The record of trained and held-out images that checkpoints and exports carry.

An image is identified by the CRC-32 of its file, which survives renaming. A collision only keeps
an image out of validation.
"""

import base64
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..annotations import AnnotationTable

BY_NAME = "by name"  # the `held_out` of version 0.1, which selected by file name
_CHECKSUM = np.dtype(">u4")


def get_checksums(table: AnnotationTable) -> np.ndarray:
    """Return the (N,) uint32 CRC-32 of each image file of a validated table."""
    return table.digests.astype(np.uint32)


def encode_held_out(checksums: np.ndarray) -> str:
    """Encode (n,) image checksums as the hex string that YOLOv10Dataset's `held_out` takes."""
    return np.unique(checksums).astype(_CHECKSUM).tobytes().hex()


def decode_held_out(held_out: str | None) -> np.ndarray:
    """Return the (n,) uint32 checksums in a `held_out` string; empty for None and `BY_NAME`."""
    data = bytes.fromhex(held_out) if held_out and held_out != BY_NAME else b""
    return np.frombuffer(data, _CHECKSUM).astype(np.uint32)


@dataclass(frozen=True)
class SplitRecord:
    """The `split` field of a checkpoint or export. It covers all earlier training rounds.

    Attributes:
        held_out: the images of automatic validation splits, as `encode_held_out` returns them.
        trained: the training images' checksums in base64. None for versions 0.1 and 0.2, which
            recorded only `held_out`. It never enters a config, whose size it would dominate.
    """

    held_out: str | None = None
    trained: str | None = None

    def decode_trained(self) -> np.ndarray:
        """Return the checksums of the training images, as uint32."""
        return np.frombuffer(base64.b64decode(self.trained or ""), _CHECKSUM).astype(np.uint32)

    def add_round(
        self, train: Iterable[AnnotationTable], held_out: Iterable[str | None]
    ) -> "SplitRecord":
        """Return the record extended by another training run.

        Args:
            train: The annotations of the run's training datasets.
            held_out: The `held_out` argument of each of those datasets.
        """
        trained = np.unique(np.concatenate([self.decode_trained(), *map(get_checksums, train)]))
        previous_held_out = np.setdiff1d(decode_held_out(self.held_out), trained)
        return SplitRecord(
            encode_held_out(np.concatenate([previous_held_out, *map(decode_held_out, held_out)]))
            or None,
            base64.b64encode(trained.astype(_CHECKSUM).tobytes()).decode(),
        )
