"""Writes a test's error analysis: the cost of each error type, worst images and suspect labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolov10_runtime.io.files import write_csv

from ..matching import MatchTable
from ..plots.charts import create_chart, draw_named_bars
from .classification import DetectionErrors, ErrorType, classify_errors
from .costs import compute_error_costs
from .label_issues import rank_label_issues
from .sheets import WORST_IMAGE_COUNT, draw_label_issues, draw_worst_images

DIAGNOSIS_FILES = (
    *("error_costs.png", "images.csv", "worst_images.jpg"),
    *("suspect_labels.csv", "suspect_labels.jpg"),
)
_LABEL_PROBLEMS = {
    ErrorType.BACKGROUND: "no label",
    ErrorType.WRONG_CLASS: "other class",
    ErrorType.POOR_BOX: "box far off",
}
_COORDINATES = ("x1", "y1", "x2", "y2")


def write_diagnosis(table: MatchTable, report: Mapping[str, Any], directory: Path) -> str:
    """Writes DIAGNOSIS_FILES for the errors at the threshold with the best F1.

    Args:
        table: The matches of all images.
        report: `YOLOv10Metric.report` for the same images.
        directory: The output directory.

    Returns:
        Three lines for the console: the cost of each error type, its count, and AP50 less AP.
    """
    classes, metrics = report["classes"], report["metrics"]
    threshold = metrics["best_f1_thr"]
    # Wrong labels push the best threshold up, past some of the detections that reveal them.
    _write_label_issues(table, threshold / 2, classes, directory)
    errors = classify_errors(table, threshold)
    costs = compute_error_costs(table, errors, threshold)
    counts = np.bincount(errors.types, minlength=len(ErrorType)).tolist()
    types = sorted(ErrorType, key=lambda error_type: (-costs[error_type], -counts[error_type]))
    rows = [(t.display_name, counts[t], round(100 * costs[t], 1)) for t in types]
    with create_chart(directory / "error_costs.png", 6, 2.4) as axes:
        names = [f"{name} ({count})" for name, count, _ in rows]
        label = f"AP50 points gained by correcting the errors at score {threshold}"
        draw_named_bars(axes, names, [cost for *_, cost in rows], label)
    order = _write_image_table(table, errors, threshold, directory / "images.csv")
    images = _select_worst_images(order, errors, types[0])
    draw_worst_images(table, errors, images, classes, threshold, directory / "worst_images.jpg")
    return _format_summary(rows, metrics)


def _write_image_table(
    table: MatchTable, errors: DetectionErrors, threshold: float, path: Path
) -> np.ndarray:
    """Writes each image's counts, most errors first, and returns the image indices so sorted."""
    is_detected = table.matched_scores > threshold
    true_positives, false_positives, false_negatives = counts = [
        np.bincount(images, minlength=len(table.paths))
        for images in (
            table.object_images[is_detected],
            errors.images[errors.types != ErrorType.MISSED],
            table.object_images[~is_detected & ~table.ground_truth.is_ignored],
        )
    ]
    order = np.lexsort((true_positives, -false_positives - false_negatives))
    rows = zip((table.paths[image] for image in order), *np.array(counts)[:, order].tolist())
    write_csv(path, [["image", "true", "false", "missed"], *rows])
    return order


def _select_worst_images(
    images: np.ndarray, errors: DetectionErrors, costliest_type: ErrorType
) -> list[int]:
    """Returns the `images` that have errors, led by a few with the most of `costliest_type`."""
    # AP weighs classes equally, so the largest cost may come from a few errors in a rare class.
    counts = np.bincount(errors.images[errors.types == costliest_type], minlength=len(images))
    leading = images[np.argsort(-counts[images], kind="stable")[: WORST_IMAGE_COUNT // 2]]
    ordered = np.append(leading[counts[leading] > 0], images[np.isin(images, errors.images)])
    return list(dict.fromkeys(ordered.tolist()))


def _write_label_issues(
    table: MatchTable, threshold: float, classes: Sequence[str], directory: Path
) -> None:
    """Writes suspect_labels.csv and suspect_labels.jpg."""

    def format_boxes(source: Any, indices: np.ndarray) -> list[list]:
        labels, boxes = source.labels[indices].tolist(), source.boxes[indices].tolist()
        return [[classes[c], *(round(v, 1) for v in box)] for c, box in zip(labels, boxes)]

    issues, suspicions = rank_label_issues(table, threshold)
    annotations = iter(format_boxes(table.ground_truth, issues.objects[issues.objects >= 0]))
    rows = [["image", "problem", "suspicion", "score", "found", *_COORDINATES, "label"]]
    rows[0] += [f"label_{name}" for name in _COORDINATES]
    columns = (issues.types, issues.images, suspicions, table.detections.scores[issues.detections])
    for error_type, image, suspicion, score, detection in zip(
        *(column.tolist() for column in columns), format_boxes(table.detections, issues.detections)
    ):
        annotation = [""] * 5 if error_type == ErrorType.BACKGROUND else next(annotations)
        values = (_LABEL_PROBLEMS[error_type], f"{suspicion:.4f}", f"{score:.3f}")
        rows.append([table.paths[image], *values, *detection, *annotation])
    write_csv(directory / "suspect_labels.csv", rows)
    draw_label_issues(table, issues, classes, directory / "suspect_labels.jpg")


def _format_summary(rows: Sequence[tuple[str, int, float]], metrics: Mapping[str, float]) -> str:
    """Formats (error type, count, cost in AP50 points) rows, which are by descending cost."""
    (largest_name, _, largest_cost), *others = rows
    other_costs = ", ".join(f"{name} {cost}" for name, _, cost in others)
    costs = f"The largest cost is '{largest_name}': {largest_cost} points of AP50 ({other_costs})."
    counts = ", ".join(f"{count} {name}" for name, count, _ in rows if count)
    localization_cost = 100 * (metrics["bbox_mAP_50"] - metrics["bbox_mAP"])
    return (
        f"{costs if largest_cost > 0 else 'No single error type costs AP50.'}\n"
        f"Errors at score {metrics['best_f1_thr']}: {counts or 'none'}.\n"
        f"Loose boxes put AP {localization_cost:.1f} points below AP50."
    )
