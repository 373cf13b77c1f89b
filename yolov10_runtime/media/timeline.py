"""Turns a container's timestamps into strictly increasing frame times."""

_MIN_INTERVAL = 0.001  # seconds
_MAX_REORDERING = 1.0  # seconds; a larger backward step is a discontinuity in any container
_MAX_GAP = 10.0  # seconds; FFmpeg's own threshold for a forward discontinuity
_MAX_GAP_RATIO = 10  # to the previous gap, which exempts time-lapse video


class Timeline:
    """Extrapolates missing timestamps and removes discontinuities, as between concatenated files.

    Args:
        allows_discontinuities: whether the container's clock may restart, as in MPEG-TS.
    """

    def __init__(self, allows_discontinuities: bool) -> None:
        self._allows_discontinuities = allows_discontinuities
        self._previous_timestamp: float | None = None
        self._previous_gap = float("inf")
        self._previous_time, self._expected_time, self._offset = -_MIN_INTERVAL, 0.0, 0.0

    def compute_time(self, timestamp: float | None, duration: float) -> float:
        """Return the next frame's time since the first frame. All values are in seconds."""
        time = self._expected_time
        if timestamp is not None and timestamp != self._previous_timestamp:
            if self._is_discontinuity(timestamp):
                self._offset = timestamp - time
            if self._previous_timestamp is not None:
                self._previous_gap = timestamp - self._previous_timestamp
            self._previous_timestamp, time = timestamp, timestamp - self._offset
        if time <= self._previous_time:
            time = self._previous_time + _MIN_INTERVAL
        self._previous_time, self._expected_time = time, time + duration
        return time

    def _is_discontinuity(self, timestamp: float) -> bool:
        if self._previous_timestamp is None:
            return True
        gap = timestamp - self._previous_timestamp
        if not self._allows_discontinuities:
            return gap < -_MAX_REORDERING
        return not 0 < gap <= max(_MAX_GAP, _MAX_GAP_RATIO * self._previous_gap)
