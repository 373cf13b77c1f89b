"""Tracks objects across frames with the `trackers` library, and counts them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .errors import ConfigError
from .extras import import_extra
from .geometry.line_crossing import LineCrossingDetector
from .media.frame import Frame
from .prediction import Prediction
from .ranges import validate_ranges

_MAX_FILE_TRACKERS = 64
_MIN_SCORE_RATIO = 0.4  # times the model's threshold: the lowest score that is matched
_ACTIVATION_FRACTION = 0.2  # from the model's threshold to 1: the score that starts a track
_MIN_STEADY_FRAMES = 5  # consecutive frames after which a lower score starts a track
# ByteTrack deletes a track after 1 s without a match, even if no frame was seen meanwhile.
# Clamping the interval makes that at least 4 frames.
_MIN_INTERVAL, _MAX_INTERVAL = 1e-4, 0.2  # seconds
_DIRECTIONS = {1: "left to right", -1: "right to left"}


class _SequenceTracker:
    """Assigns track ids within one video, stream or directory."""

    def __init__(self, library: Any, frame: Frame, high_score: float, display_score: float) -> None:
        self.is_stream = frame.source_id is not None
        self._display_score = display_score
        self._activation_score = high_score + _ACTIVATION_FRACTION * (1 - high_score)
        self._tracker = library.ByteTrackTracker(
            frame_rate=max(frame.fps or 30, 1 / _MAX_INTERVAL),
            high_conf_det_threshold=high_score,
            track_activation_threshold=self._activation_score,
        )
        # Separate, so that a short-lived false positive cannot take over another object's track.
        self._candidate_tracker = library.ByteTrackTracker(
            lost_track_buffer=0,
            minimum_consecutive_frames=_MIN_STEADY_FRAMES,
            high_conf_det_threshold=0,
            track_activation_threshold=0,
        )
        self._previous_time = self._clock = 0.0
        self._max_id = 0
        self._weak_ids: set[int] = set()  # of tracks that have never had the activation score

    def assign_ids(self, prediction: Prediction) -> np.ndarray:
        """Return each box's track id, from 1; -1 for a box without a confirmed track."""
        detections, scores = prediction.to_supervision(), prediction.scores.astype(float)
        detections.data["row"] = np.arange(len(scores))
        is_candidate = (scores > self._display_score) & (scores < self._activation_score)
        candidates = self._candidate_tracker.update(detections[is_candidate])
        is_steady = _get_ids_by_row(candidates, len(scores)) > 0
        detections.confidence = np.where(is_steady, self._activation_score, scores)
        tracked = self._tracker.update(detections, timestamp=self._advance_clock(prediction.frame))
        ids = _get_ids_by_row(tracked, len(scores))
        self._weak_ids.update(ids[is_steady & (ids > self._max_id)].tolist())
        self._weak_ids.difference_update(ids[scores >= self._activation_score].tolist())
        self._max_id = ids.max(initial=self._max_id)
        # Boxes below the threshold are kept only in tracks that have had a high score.
        is_weak = np.array([track_id in self._weak_ids for track_id in ids.tolist()], bool)
        return np.where(is_weak & (scores <= self._display_score), -1, ids)

    def _advance_clock(self, frame: Frame) -> float | None:
        if frame.time is None:
            return None
        self._clock += min(max(frame.time - self._previous_time, _MIN_INTERVAL), _MAX_INTERVAL)
        self._previous_time = frame.time
        return self._clock


def _get_ids_by_row(tracked: Any, row_count: int) -> np.ndarray:
    ids = np.full(row_count, -1)
    if len(tracked):  # MOT's ids start at 1
        ids[tracked.data["row"]] = tracked.tracker_id + (tracked.tracker_id >= 0)
    return ids


class Trackers:
    """One ByteTrack tracker for each video, stream or directory.

    Args:
        model_threshold: the model's best-F1 score threshold, or the default one.
        user_threshold: an explicit `score_thr`. If None, boxes below `model_threshold` are kept
            when they continue a track.

    Attributes:
        min_score: the threshold to run the detector with.
    """

    def __init__(self, model_threshold: float, user_threshold: float | None) -> None:
        self._library = import_extra("trackers")
        self._high_score = max(model_threshold, user_threshold or 0)
        self._display_score = model_threshold if user_threshold is None else user_threshold
        self.min_score = (
            _MIN_SCORE_RATIO * model_threshold if user_threshold is None else user_threshold
        )
        self._trackers: dict[object, _SequenceTracker] = {}

    def update(self, prediction: Prediction) -> Prediction:
        """Returns `prediction` with `track_ids`, less its untracked boxes below the threshold."""
        ids = self._get_tracker(prediction.frame).assign_ids(prediction)
        is_kept = (ids >= 0) | (prediction.scores > self._display_score)
        return replace(prediction, track_ids=ids).take(is_kept)

    def _get_tracker(self, frame: Frame) -> _SequenceTracker:
        tracker = self._trackers.pop(frame.sequence, None)
        if tracker is None:
            tracker = _SequenceTracker(self._library, frame, self._high_score, self._display_score)
            # Streams are interleaved, so theirs are never evicted.
            keys = [key for key, other in self._trackers.items() if not other.is_stream]
            if len(keys) >= _MAX_FILE_TRACKERS:
                del self._trackers[keys[0]]
        self._trackers[frame.sequence] = tracker
        return tracker


class TrackCounter:
    """Counts tracked objects and their line crossings, by each track's most frequent class.

    Args:
        classes: the class names, by label.
        line: x1, y1, x2, y2 in pixels, or None. Crossings of box centres are 'left to right' or
            'right to left' as seen from the first point towards the second.
    """

    def __init__(self, classes: Sequence[str], line: Sequence[float] | None = None) -> None:
        validate_ranges(dict(line=line))
        self.classes, self.line = classes, line
        self._label_counts: dict[tuple, Counter[int]] = defaultdict(Counter)
        self._detectors: dict[tuple, LineCrossingDetector] = {}
        self._crossing_counts: dict[str, Counter[tuple]] = {
            direction: Counter() for direction in _DIRECTIONS.values()
        }

    def update(self, prediction: Prediction) -> None:
        """Adds a `prediction` of `stream(..., track=True)`. Raises ConfigError without ids."""
        if prediction.track_ids is None:
            raise ConfigError("Counting needs tracks: call stream(..., track=True).")
        for row in np.flatnonzero(prediction.track_ids >= 0):
            track = (prediction.frame.sequence, int(prediction.track_ids[row]))
            self._label_counts[track][int(prediction.labels[row])] += 1
            if self.line is None:
                continue
            if track not in self._detectors:
                self._detectors[track] = LineCrossingDetector(self.line)
            direction = self._detectors[track].update(
                prediction.bboxes[row].tolist(), prediction.frame.time
            )
            if direction:
                self._crossing_counts[_DIRECTIONS[direction]][track] += 1

    @property
    def objects(self) -> dict[str, int]:
        """The number of distinct tracks by class name, most frequent first."""
        return self._sum_by_class(Counter(self._label_counts.keys()))

    @property
    def crossings(self) -> dict[str, dict[str, int]]:
        """The number of crossings by direction, and then by class name."""
        return {
            direction: self._sum_by_class(counts)
            for direction, counts in self._crossing_counts.items()
        }

    def _sum_by_class(self, counts: Counter[tuple]) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for track, count in counts.items():
            totals[self.classes[self._label_counts[track].most_common(1)[0][0]]] += count
        return dict(totals.most_common())
