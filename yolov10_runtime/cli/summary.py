"""The lines that the predict command prints when it ends."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ..prediction import Prediction
from ..tracking import TrackCounter

MAX_LINE_WIDTH = 120
_INDENT = "  "


def wrap_words(words: Iterable[str]) -> str:
    """Joins `words` with spaces into lines of at most MAX_LINE_WIDTH terminal columns.

    Continuation lines are indented. A longer word, such as a path, is never split.
    """
    lines: list[str] = []
    for word in words:
        if lines and _count_columns(f"{lines[-1]} {word}") <= MAX_LINE_WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(_INDENT + word if lines else word)
    return "\n".join(lines)


def _count_columns(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


class PredictionSummary:
    """Counts detections by class, and images without any.

    Args:
        classes: the class names, by label.
        track_counter: also counts tracks and line crossings, if given.
    """

    def __init__(self, classes: Sequence[str], track_counter: TrackCounter | None = None) -> None:
        self._classes, self._track_counter = classes, track_counter
        self._detection_counts = Counter[str]()
        self._image_count = self._empty_image_count = 0

    def update(self, prediction: Prediction) -> None:
        """Adds one image's or video frame's result."""
        self._detection_counts.update(self._classes[label] for label in prediction.labels.tolist())
        self._image_count += 1
        self._empty_image_count += not len(prediction.labels)
        if self._track_counter:
            self._track_counter.update(prediction)

    def format_lines(self, elapsed_seconds: float, out_dir: str) -> list[str]:
        """Returns the counts, the speed over `elapsed_seconds`, and the location of the results."""
        counts = {"Detections": dict(self._detection_counts.most_common())}
        if counter := self._track_counter:
            counts["Distinct objects"] = counter.objects
            if counter.line:
                counts |= {f"Crossings {key}": value for key, value in counter.crossings.items()}
        lines = [_format_class_counts(*item) for item in counts.items()]
        image_count = self._image_count
        if image_count:
            seconds_per_image = max(elapsed_seconds, 1e-6) / image_count
            lines += [
                f"Images without detections: {self._empty_image_count} of {image_count}",
                f"Speed: {1 / seconds_per_image:.1f} images/s, {1000 * seconds_per_image:.1f} ms "
                "per image, including reading and writing",
            ]
        noun = "image" if image_count == 1 else "images"
        return [*lines, f"Results for {image_count} {noun} are in {out_dir}."]


def _format_class_counts(title: str, counts: Mapping[str, int]) -> str:
    *leading, last = [f"{count} {name}" for name, count in counts.items()] or ["none"]
    return wrap_words([f"{title}:", *(f"{item}," for item in leading), last])
