"""Tracks and line crossings, from synthetic detections."""

import numpy as np
import pytest

from yolov10_runtime import Prediction, TrackCounter
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.line_crossing import LineCrossingDetector
from yolov10_runtime.media.frame import Frame
from yolov10_runtime.tracking import Trackers

pytest.importorskip("trackers")
LINE = (100, 200, 100, 0)  # upwards, so that increasing x is left to right


def make_prediction(centre_x, score, frame, size=40):
    """Return one box at (centre_x, 100), or none if `centre_x` is None."""
    centres = np.array([] if centre_x is None else [(centre_x, 100)], np.float32).reshape(-1, 2)
    boxes, count = np.hstack([centres - size / 2, centres + size / 2]), len(centres)
    scores = np.full(count, score, np.float32)
    return Prediction(boxes, scores, np.zeros(count, int), (200, 300), frame)


def count_tracks(centres, interval=1 / 30, fps=30, score=0.9, thresholds=(0.25, None), size=40):
    """Return the object count and the crossing counts (left to right, right to left)."""
    trackers, counter = Trackers(*thresholds), TrackCounter(["car"], LINE)
    times = np.cumsum(np.broadcast_to(interval, len(centres)))
    for index, (centre_x, time) in enumerate(zip(centres, times)):
        frame = Frame(index=index, fps=fps, time=time, take="video")
        counter.update(trackers.update(make_prediction(centre_x, score, frame, size)))
    return [counts.get("car", 0) for counts in (counter.objects, *counter.crossings.values())]


@pytest.mark.parametrize(
    ("interval", "fps"), [(1.001, 30), (5, 30), (3600, 1 / 3600), ([0.5, 2, 1, 60] * 4, 30)]
)
def test_sparse_frames_are_tracked(interval, fps):
    centres = list(range(20, 180, 10))
    centres[4:7] = [None] * 3
    assert count_tracks(centres, interval, fps) == [1, 1, 0]


def test_bursts_of_frames_continue_a_track():
    assert count_tracks(range(88, 120, 2), [0.03, 0.03, 0, 9] * 4)[0] == 1


@pytest.mark.parametrize(("interval", "absent_count"), [(1 / 30, 35), (5, 6)])
def test_a_track_still_expires(interval, absent_count):
    assert count_tracks([50] * 3 + [None] * absent_count + [50] * 3, interval)[0] == 2


@pytest.mark.parametrize(
    ("score", "thresholds"),
    [(0.3, (0.25, None)), (0.26, (0.25, 0.25)), (0.12, (0.6, 0.1)), (0.91, (0.25, 0.9))],
)
def test_a_steady_score_above_the_threshold_is_counted(score, thresholds):
    assert count_tracks(range(50, 150, 5), score=score, thresholds=thresholds) == [1, 1, 0]


def test_a_track_keeps_subthreshold_boxes_only_after_a_high_score():
    trackers, scores = Trackers(0.25, None), [0.3] * 6 + [0.2, 0.3, 0.5, 0.2]
    ids = [trackers.update(make_prediction(50, s, Frame())).track_ids.tolist() for s in scores]
    assert ids == [[-1]] * 5 + [[1], [], [1], [1], [1]]


def test_brief_or_subthreshold_detections_are_not_counted():
    assert count_tracks([50, 50, 50, None] * 10, score=0.3)[0] == 0
    assert count_tracks([50] * 40, score=0.2)[0] == 0


@pytest.mark.parametrize(("size", "deviation"), [(12, 1), (40, 2.5), (160, 10)])
@pytest.mark.parametrize("interval", [1 / 30, 2])
def test_jitter_on_the_line_is_no_crossing(size, deviation, interval):
    jitter = 100 + deviation * np.random.default_rng(0).normal(size=300).clip(-3.5, 3.5)
    assert count_tracks(jitter, interval, size=size)[1:] == [0, 0]


def test_a_stop_on_the_line_counts_once():
    jitter = list(np.random.default_rng(1).normal(100, 2, 100))
    arrival, departure = list(range(40, 100, 4)), list(range(104, 160, 4))
    assert count_tracks(arrival + jitter) == [1, 1, 0]
    assert count_tracks(arrival + jitter + departure) == [1, 1, 0]
    assert count_tracks(arrival + jitter + arrival[::-1]) == [1, 1, 1]
    assert count_tracks([*jitter, 120, *jitter, 80, *jitter]) == [1, 0, 0]


def test_straight_paths_cross_only_within_the_segment():
    rng = np.random.default_rng(0)
    for _ in range(300):
        start, vector = rng.uniform(0, 500, 2), rng.uniform(-300, 300, 2)
        right = np.array([-vector[1], vector[0]]) / np.linalg.norm(vector)  # y points down
        offset, direction = rng.uniform(-0.5, 1.5), rng.choice([-1, 1])
        velocity = direction * right * rng.uniform(3, 30) + vector * rng.uniform(-0.05, 0.05)
        centres = start + offset * vector + (np.arange(-15, 15)[:, None] + rng.random()) * velocity
        detector = LineCrossingDetector([*start, *start + vector])
        actual = [detector.update([*centre - 20, *centre + 20], None) for centre in centres]
        assert list(filter(None, actual)) == ([direction] if 0 < offset < 1 else [])


def test_many_interleaved_streams_keep_their_trackers():
    trackers = Trackers(0.25, None)
    frames = [Frame(take=f"take{n}", source_id=str(n)) for n in range(70)]
    ids = [trackers.update(make_prediction(50, 0.9, frame)).track_ids[0] for frame in frames * 2]
    assert ids == [-1] * 70 + [1] * 70


@pytest.mark.parametrize("line", [(np.nan, 0, 5, 5), (0, 0, np.inf, 5), (1, 2, 1, 2), (1, 2, 3)])
def test_an_invalid_line_is_rejected(line):
    with pytest.raises(ConfigError, match="two different points"):
        TrackCounter(["car"], line)
