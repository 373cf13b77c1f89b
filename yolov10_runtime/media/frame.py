"""The input unit of prediction."""

import os
from dataclasses import dataclass

import numpy as np

from ..errors import ImageError


@dataclass(frozen=True)
class Frame:
    """One image or video frame, and its origin.

    Attributes:
        path: the file's path, or a stream's URL without credentials. None for an image in memory.
        image: (height, width, 3) uint8 BGR. None for a file that was not decoded at full size.
        index: the frame number from 0, counting skipped frames. None for a still image.
        fps: the video's nominal frame rate, or 0.
        time: seconds since the video's first frame.
        take: a token that all frames of one reading of a video share.
        timestamp: the Unix time at which a live frame arrived.
        error: why the source is unreadable, if it is.
        source_id: a digest of a URL or camera index, which distinguishes sources of equal `path`.
    """

    path: str | None = None
    image: np.ndarray | None = None
    index: int | None = None
    fps: float = 0
    time: float | None = None
    take: object = None
    timestamp: float | None = None
    error: ImageError | None = None
    source_id: str | None = None

    @property
    def sequence(self) -> object:
        """A key shared by the frames of one video, of one directory, or of images in memory."""
        return self.take or os.path.dirname(self.path or "")
