"""Compares two models' detections on the same images."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from yolov10_runtime.classes import match_classes, merge_classes
from yolov10_runtime.errors import DataError
from yolov10_runtime.io.files import write_csv
from yolov10_runtime.media.drawing import build_contact_sheet, draw_thumbnail, save_image
from yolov10_runtime.media.images import read_image

from ..utils.console import format_table
from .bootstrap import compute_resampled_ap, draw_image_counts
from .class_table import format_class_name, format_points
from .coco_ap import compute_valid_mean, evaluate_coco
from .matching import UNMATCHED, MatchedImage, build_match_table, match_image
from .operating_point import count_detections, find_best_threshold
from .records import build_ground_truth

COMPARISON_FILES = ("comparison.json", "changed_images.csv", "changed_images.jpg")
_SAMPLE_COUNT, _PERCENTILES = 500, (2.5, 97.5)
_NO_SHARED_CLASS = "The data has no objects of a class that both models have."
_DRAWN_IMAGE_COUNT, _THUMBNAIL_SIZE = 8, 480


@dataclass
class ModelResults:
    """One model's class names, and its matched detections on each image."""

    classes: Sequence[str]
    images: Sequence[MatchedImage]

    @cached_property
    def score_thr(self) -> float:
        """The score threshold with the best F1."""
        counts = count_detections(build_match_table(self.images), len(self.classes))
        return find_best_threshold(counts.compute_curves()["f1"])


@dataclass(frozen=True)
class APDifference:
    """The APs of models A and B, as fractions. A value is None if a model lacks the class.

    Attributes:
        a: A's AP.
        b: B's AP.
        difference: `b - a`.
        interval: Its 95% confidence interval, from a paired bootstrap over images.
    """

    a: float | None
    b: float | None
    difference: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        overall: The means over the classes that both models have.
        per_class: By class name, for each class with objects that either model has.
        image_count: The number of images that both were scored on.
        changed_images: (path, A's errors, B's errors) where they differ, by descending difference.
            An error is a false or a missed box of a shared class, at IoU 0.5 and at each model's
            best-F1 threshold.
    """

    overall: APDifference
    per_class: dict[str, APDifference]
    image_count: int
    changed_images: list[tuple[str, int, int]]


def join_results(
    a: Sequence[ModelResults | None], b: Sequence[ModelResults | None]
) -> tuple[ModelResults, ModelResults]:
    """Joins two models' results on several datasets, keeping the images that both were scored on.

    Args:
        a: A's result on each dataset; None if it has none of that dataset's classes.
        b: Likewise for B.

    Raises:
        DataError: If no dataset has classes of both models, or a dataset has no common image.
    """
    if not any(first and second for first, second in zip(a, b)):
        raise DataError(_NO_SHARED_CLASS)
    pairs = []
    for first, second in zip(a, b):
        if first and second:
            by_path = {image.path: image for image in second.images}
            if not (common := [(i, by_path[i.path]) for i in first.images if i.path in by_path]):
                raise DataError(
                    "The two models held out no common image of this data, and each was trained "
                    "on the other's. Give data with a validation or test split."
                )
            pairs += common
        elif first:
            pairs += [(image, _remove_boxes(image)) for image in first.images]
        elif second:
            pairs += [(_remove_boxes(image), image) for image in second.images]
    classes_a, classes_b = (next(part.classes for part in parts if part) for parts in (a, b))
    images_a, images_b = zip(*pairs)
    return ModelResults(classes_a, images_a), ModelResults(classes_b, images_b)


def _remove_boxes(image: MatchedImage) -> MatchedImage:
    """Returns `image` as a model sees it that has none of its dataset's classes."""
    return match_image(image.detections.take(slice(0)), build_ground_truth([]), path=image.path)


def compare_results(a: ModelResults, b: ModelResults) -> Comparison:
    """Compares two results that have the same images in the same order, by class name.

    Raises:
        DataError: If the images have no object of a class that both models have.
    """
    counts = draw_image_counts(len(a.images), _SAMPLE_COUNT)
    names = merge_classes(a.classes, b.classes)
    (ap_a, samples_a), (ap_b, samples_b) = (_compute_class_aps(m, names, counts) for m in (a, b))
    if not (is_shared := ~np.isnan(ap_a + ap_b)).any():
        raise DataError(_NO_SHARED_CLASS)
    deltas = samples_b - samples_a
    with warnings.catch_warnings(action="ignore"):  # a sample may have no object at all
        mean_deltas = np.nanmean(deltas[is_shared], 0)
    overall = _build_difference(ap_a[is_shared].mean(), ap_b[is_shared].mean(), mean_deltas)
    per_class = {
        name: _build_difference(*row)
        for name, *row in zip(names, ap_a, ap_b, deltas)
        if not np.isnan(row[:2]).all()
    }
    errors = zip((i.path for i in a.images), _count_errors(a, b), _count_errors(b, a))
    changed = sorted((row for row in errors if row[1] != row[2]), key=lambda r: -abs(r[2] - r[1]))
    return Comparison(overall, per_class, len(a.images), changed)


def _compute_class_aps(
    model: ModelResults, names: Sequence[str], counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (names,) APs and their (names, samples) bootstrap values; NaN if undefined."""
    class_count = len(model.classes)
    precision = evaluate_coco(model.images, class_count).precision[..., 0]
    ap = np.array([*(compute_valid_mean(precision[..., c]) for c in range(class_count)), -1])
    samples = compute_resampled_ap(model.images, class_count + 1, counts)
    rows = [-1 if label is None else label for label in match_classes(names, model.classes)]
    return np.where(ap < 0, np.nan, ap)[rows], samples[rows]


def _build_difference(a: float, b: float, deltas: np.ndarray) -> APDifference:
    if np.isnan(a + b):
        return APDifference(None if np.isnan(a) else float(a), None if np.isnan(b) else float(b))
    low, high = np.nanpercentile(deltas, _PERCENTILES).tolist()
    return APDifference(float(a), float(b), float(b - a), (low, high))


def _count_errors(model: ModelResults, other: ModelResults) -> list[int]:
    """Returns each image's false and missed boxes, of the classes that `other` has too."""
    is_shared = np.array([m is not None for m in match_classes(model.classes, other.classes)])
    counts = []
    for image in model.images:
        detections, objects = image.detections, image.ground_truth
        is_kept = (detections.scores > model.score_thr) & is_shared[detections.labels]
        matches, targets = image.matches[is_kept], is_shared[objects.labels] & ~objects.is_ignored
        counts.append(int((matches == UNMATCHED).sum() + targets.sum() - (matches >= 0).sum()))
    return counts


def format_comparison(comparison: Comparison) -> str:
    """Formats the APs in points as a table by class, followed by the conclusion."""

    def format_row(name: str, row: APDifference) -> list[str]:
        cells = [format_class_name(name), format_points(row.a), format_points(row.b), "-", "-"]
        if row.difference is not None and row.interval:
            interval = " to ".join(f"{100 * bound:+.2f}" for bound in row.interval)
            cells[3:] = f"{100 * row.difference:+.2f}", interval
        return cells

    is_all_shared = all(row.interval for row in comparison.per_class.values())
    rows = [format_row(*item) for item in comparison.per_class.items()]
    rows.append(format_row("(all)" if is_all_shared else "(shared)", comparison.overall))
    low, high = comparison.overall.interval or (0, 0)
    conclusion = "B is better" if low > 0 else "A is better" if high < 0 else "Neither is better"
    table = format_table(["class", "A", "B", "B - A", "95% interval"], rows)
    return f"{table}\n{conclusion} beyond the sampling noise of {comparison.image_count:,} images."


def write_comparison(
    comparison: Comparison, a: ModelResults, b: ModelResults, directory: Path
) -> None:
    """Writes COMPARISON_FILES to `directory`. The drawing needs an image that changed."""
    content = asdict(comparison)
    rows = [[*row, row[2] - row[1]] for row in content.pop("changed_images")]
    (directory / "comparison.json").write_text(json.dumps(content, indent=2))
    write_csv(
        directory / "changed_images.csv", [["image", "errors_a", "errors_b", "change"], *rows]
    )
    indices = {image.path: index for index, image in enumerate(a.images)}
    thumbnails, captions = [], []
    for path, *error_counts in comparison.changed_images[:_DRAWN_IMAGE_COUNT]:
        pixels, shape = read_image(path, _THUMBNAIL_SIZE)
        for side, model, error_count in zip("AB", (a, b), error_counts):
            shown = model.images[indices[path]].detections
            shown = shown.take(shown.scores > model.score_thr)
            boxes = (shown.boxes, shown.labels, model.classes, shown.scores)
            thumbnails.append(draw_thumbnail(pixels, shape, _THUMBNAIL_SIZE, *boxes))
            captions.append(f"{side}: {error_count} errors in {Path(path).name}")
    if thumbnails:
        save_image(directory / "changed_images.jpg", build_contact_sheet(thumbnails, 4, captions))
