"""Displays images in a window."""

import os
import sys
import time

import cv2
import numpy as np

from ..errors import ConfigError

_QUIT_KEYS = (ord("q"), 27)


class Window:
    """An OpenCV window. Create it before opening a video: PyAV's libraries can deadlock it.

    Attributes:
        wait_seconds: the total time that `show` has waited for key presses.
    """

    def __init__(self, title: str) -> None:
        # Without a display, OpenCV's Qt would abort the whole process.
        if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
            raise ConfigError(
                "--show needs a display, and neither DISPLAY nor WAYLAND_DISPLAY is set."
            )
        try:
            cv2.namedWindow(title, cv2.WINDOW_NORMAL)
        except cv2.error:
            raise ConfigError(
                "--show needs windows: install opencv-python, not its headless build."
            ) from None
        self.title, self.wait_seconds = title, 0.0

    def show(self, image: np.ndarray, wait: bool) -> bool:
        """Displays a BGR `image`, until a key press if `wait`. Returns False after q or Esc."""
        cv2.imshow(self.title, image)
        start_time = time.perf_counter()
        key = cv2.waitKey(0 if wait else 1) & 0xFF
        self.wait_seconds += time.perf_counter() - start_time
        return key not in _QUIT_KEYS

    def close(self) -> None:
        cv2.destroyAllWindows()
