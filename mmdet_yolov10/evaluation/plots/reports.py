"""The plots and CSV files of a training history and of an evaluation."""

from collections.abc import Mapping
from operator import not_
from pathlib import Path
from typing import Any

import numpy as np

from yolov10_runtime.io.files import write_csv
from yolov10_runtime.media.drawing import build_contact_sheet, draw_thumbnail, save_image
from yolov10_runtime.media.images import read_image

from ..operating_point import THRESHOLDS
from .charts import create_chart, draw_named_bars, get_literal_text, set_tick_names

HISTORY_FILES = ("history.csv", "curves.png")
REPORT_FILES = (
    *("per_class.csv", "per_class_ap.png", "precision_recall.png", "confusion.png"),
    "labels_and_predictions.jpg",
)
_MAX_ANNOTATED_ENTRIES, _MIN_ANNOTATED_FRACTION = 400, 0.02  # of the confusion matrix
_MAX_CLASSES, _MAX_CURVES, _THUMBNAIL_SIZE = 80, 10, 480
_COLUMNS = dict(
    ap="AP", ap50="AP50", precision="precision", recall="recall", threshold="best_threshold"
)


def plot_history(history: Mapping[int, Mapping[str, float]], unit: str, directory: Path) -> None:
    """Writes HISTORY_FILES.

    Args:
        history: The losses and validation metrics at each epoch or iteration.
        unit: 'epoch' or 'iteration'.
        directory: The output directory.
    """
    # Epoch 0 has no losses, and must not change the order of the columns.
    names = list(dict.fromkeys(n for step in sorted(history, key=not_) for n in history[step]))
    rows = [[step, *(row.get(name, "") for name in names)] for step, row in history.items()]
    write_csv(directory / "history.csv", [[unit, *names], *rows])
    with create_chart(directory / "curves.png", 11, 4, columns=2) as (loss_axes, ap_axes):
        for name in names:
            axes = loss_axes if name.startswith("loss_") else ap_axes
            if axes is loss_axes or name.endswith(("mAP", "mAP_50", "mAP_75")):
                points = [(step, row[name]) for step, row in history.items() if name in row]
                style = "--" if "one2many" in name else "-"
                label = name.removeprefix("loss_").removeprefix("coco/").removeprefix("bbox_")
                axes.plot(*zip(*points), style, marker=".", label=label)
        for axes, title in ((loss_axes, "Training loss"), (ap_axes, "Validation AP")):
            axes.set(title=title, xlabel=unit)
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend(fontsize=8)


def plot_report(report: Mapping[str, Any], directory: Path) -> None:
    """Writes REPORT_FILES to `directory`, from a `YOLOv10Metric.report`."""
    classes, per_class = report["classes"], report["per_class"]
    columns = _COLUMNS | (dict(mask_ap="mask_AP") if "segm_mAP" in report["metrics"] else {})
    rows = [
        [name, row["objects"], *(row.get(key) if row["objects"] else None for key in columns)]
        for name, row in zip(classes, per_class)
    ]
    write_csv(directory / "per_class.csv", [["class", "objects", *columns.values()], *rows])
    labels = [label for label, row in enumerate(per_class) if row["objects"]]
    labels.sort(key=lambda label: -per_class[label]["objects"])
    key, title = ("mask_ap", "Mask AP") if "mask_ap" in columns else ("ap", "AP")
    plotted = sorted(labels[:_MAX_CLASSES], key=lambda label: -per_class[label][key])
    with create_chart(directory / "per_class_ap.png", 7, 1.2 + 0.2 * len(plotted)) as axes:
        aps = [round(100 * per_class[label][key], 1) for label in plotted]
        draw_named_bars(axes, [classes[label] for label in plotted], aps, title)
    _plot_precision_recall(report, labels, directory / "precision_recall.png")
    _plot_confusion_matrix(report, labels, directory / "confusion.png")
    _draw_examples(report, directory / "labels_and_predictions.jpg")


def _plot_precision_recall(report: Mapping[str, Any], labels: list[int], path: Path) -> None:
    """Plots the curves of the first `labels` and their overall mean, and F1 by threshold."""
    curves = np.array([report["per_class"][label]["precision50"] for label in labels])
    recall, threshold = np.linspace(0, 1, 101), report["metrics"]["best_f1_thr"]
    with create_chart(path, 11, 4.5, columns=2) as (class_axes, score_axes):
        names = [report["classes"][label] for label in labels[:_MAX_CURVES]]
        lines = [class_axes.plot(recall, curve, linewidth=1)[0] for curve in curves[:_MAX_CURVES]]
        lines += class_axes.plot(recall, curves.mean(0), "k", linewidth=2.5)
        legend = class_axes.legend(lines, ["-"] * len(lines), loc="lower left")
        for text, name in zip(legend.get_texts(), [*names, "mean of all classes"]):
            text.update(get_literal_text(name, 8))
        class_axes.set(title="At IoU 0.5", xlabel="recall", ylabel="precision")
        for name, values in report["f1_curve"].items():
            score_axes.plot(THRESHOLDS, values, label=name)
        score_axes.axvline(threshold, color="grey", linestyle=":")
        score_axes.set(title=f"Best F1 at score {threshold}", xlabel="score threshold")
        score_axes.legend()
        for axes in (class_axes, score_axes):
            axes.set(xlim=(0, 1), ylim=(0, 1.02))
            axes.grid(alpha=0.3)


def _plot_confusion_matrix(report: Mapping[str, Any], labels: list[int], path: Path) -> None:
    """Plots the matrix for the first `labels`, then for classes that are only predicted."""
    classes = report["classes"]
    predicted_labels = {label for _, label, _ in report["confusion"] if label < len(classes)}
    labels = sorted([*labels, *sorted(predicted_labels.difference(labels))][:_MAX_CLASSES])
    indices = {label: index for index, label in enumerate([*labels, len(classes)])}
    counts = np.zeros((len(indices), len(indices)), int)
    for actual, predicted, count in report["confusion"]:
        if actual in indices and predicted in indices:
            counts[indices[actual], indices[predicted]] = count
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    names, inches = [*(classes[label] for label in labels), "(background)"], 4 + 0.15 * len(indices)
    with create_chart(path, inches + 0.5, inches) as axes:
        # Unlike imshow, this does not resample the matrix to millions of pixels.
        edges = np.arange(len(names) + 1) - 0.5
        axes.pcolormesh(edges, edges, fractions, cmap="Blues", vmin=0, vmax=1)
        set_tick_names(axes.xaxis, names, rotation=90)
        set_tick_names(axes.yaxis, names)
        axes.set_title(f"At score {report['metrics']['best_f1_thr']} and IoU 0.5", y=1)
        axes.set(xlabel="predicted", ylabel="labelled", ylim=edges[[-1, 0]])
        # Thousands of small counts would be illegible, and take seconds to draw.
        min_fraction = _MIN_ANNOTATED_FRACTION * (np.count_nonzero(counts) > _MAX_ANNOTATED_ENTRIES)
        style = dict(ha="center", va="center", size=9 - len(indices) // 20, in_layout=False)
        for row, column in np.argwhere(fractions > min_fraction):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], color=color, **style)


def _draw_examples(report: Mapping[str, Any], path: Path) -> None:
    """Saves a sheet of image pairs: labels on the left, predictions on the right."""
    thumbnails, captions, classes = [], [], report["classes"]
    for example in report["examples"]:
        if (file := Path(example["path"])).is_file():
            image, shape = read_image(example["path"], _THUMBNAIL_SIZE)
            for key, content in (("truth", "labels"), ("found", "predictions")):
                boxes, labels, *scores = example[key]
                objects = (boxes, labels, classes, scores[0] if scores else None)
                polygons = example.get("polygons", {}).get(key, ())
                thumbnails.append(draw_thumbnail(image, shape, _THUMBNAIL_SIZE, *objects, polygons))
                captions.append(f"{file.name}: {content}")
    if thumbnails:
        save_image(path, build_contact_sheet(thumbnails, 4, captions))
