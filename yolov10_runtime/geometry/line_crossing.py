"""Detects when a tracked box's centre crosses a line segment, with hysteresis against jitter."""

import math
from collections.abc import Sequence

_MARGIN_RATIO = 0.25  # of the box's extent perpendicular to the line
_MIN_MARGIN = 4.0  # pixels
_MAX_DEBOUNCE_INTERVAL = 0.2  # seconds; in sparser frames one observation suffices


class LineCrossingDetector:
    """The crossings of one track.

    A change of side counts only if the centre has been beyond a margin, on either side, since the
    previous crossing. Jitter on the line therefore never counts, and a stop on it counts once.

    Args:
        line: x1, y1, x2, y2 in pixels, two different points.
    """

    def __init__(self, line: Sequence[float]) -> None:
        self._origin, vector = complex(*line[:2]), complex(line[2] - line[0], line[3] - line[1])
        self._length, self._unit_vector = abs(vector), vector / abs(vector)
        self._side, self._has_left_margin = 0, False
        # Positions are (distance along the line) + (distance to its right) * 1j.
        self._last_position_on_side = 0j
        self._crossing_offset = 0.0
        self._previous: tuple[int, bool, float | None] | None = None

    def update(self, box: Sequence[float], time: float | None) -> int:
        """Return 1 for a crossing from left to right, -1 for the opposite, and otherwise 0.

        Args:
            box: x1, y1, x2, y2 in pixels.
            time: of the frame in seconds, or None for a still image.
        """
        x1, y1, x2, y2 = box
        position = (complex(x1 + x2, y1 + y2) / 2 - self._origin) / self._unit_vector
        extent = (x2 - x1) * abs(self._unit_vector.imag) + (y2 - y1) * abs(self._unit_vector.real)
        side = int(math.copysign(1, position.imag)) if position.imag else self._side
        is_beyond_margin = abs(position.imag) > max(_MARGIN_RATIO * extent, _MIN_MARGIN)
        self._side = self._side or side
        previous_side, was_beyond_margin, previous_time = self._previous or (side, False, time)
        self._previous = side, is_beyond_margin, time

        if side == self._side:
            self._last_position_on_side = position
        elif previous_side != side:
            start = self._last_position_on_side
            fraction = start.imag / (start.imag - position.imag)
            self._crossing_offset = start.real + fraction * (position.real - start.real)
        if (time or 0) - (previous_time or 0) <= _MAX_DEBOUNCE_INTERVAL:
            # One outlier box must change nothing.
            if side != previous_side:
                return 0
            is_beyond_margin &= was_beyond_margin
        self._has_left_margin |= is_beyond_margin
        if side == self._side or not self._has_left_margin:
            return 0
        self._side, self._has_left_margin = side, is_beyond_margin
        self._last_position_on_side = position
        return side if 0 <= self._crossing_offset <= self._length else 0
