"""Formats an evaluation's results by class for the console."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..utils.console import format_table
from .operating_point import THRESHOLDS

MAX_CONSOLE_CLASSES = 80
_MAX_NAME_LENGTH = 36  # keeps a row within 120 columns even in double-width characters
_COLUMNS = dict(ap="AP", ap50="AP50", precision="precision", recall="recall")
_SIZE_RANGES = dict(bbox_mAP_s="small", bbox_mAP_m="medium", bbox_mAP_l="large")


def format_class_table(report: Mapping[str, Any], max_classes: int | None = None) -> str:
    """Formats objects, AP, AP50, precision and recall in points, by class and for all classes.

    Args:
        report: `YOLOv10Metric.report`.
        max_classes: If more classes than this have objects, only those with the most are listed.

    Returns:
        The table, and lines with the other APs and the score threshold. No line is wider than
        120 columns. Classes without objects are omitted.
    """
    metrics, per_class = report["metrics"], report["per_class"]
    labels = [label for label, row in enumerate(per_class) if row["objects"]]
    listed = sorted(sorted(labels, key=lambda label: -per_class[label]["objects"])[:max_classes])
    columns = _COLUMNS | (dict(mask_ap="mask AP") if "segm_mAP" in metrics else {})
    rows = [_format_row(report["classes"][label], per_class[label], columns) for label in listed]
    if len(labels) != 1:  # with one class, this row would repeat it
        index = np.searchsorted(THRESHOLDS, metrics["best_f1_thr"])
        total = {name: curve[index] for name, curve in report["f1_curve"].items()}
        total |= dict(ap=metrics["bbox_mAP"], ap50=metrics["bbox_mAP_50"])
        total["mask_ap"] = metrics.get("segm_mAP")
        total["objects"] = sum(row["objects"] for row in per_class)
        if all(row["precision"] is None for row in per_class):  # no detections
            total["precision"] = None
        rows.append(_format_row("(all)", total, columns))
    lines = [format_table(["class", "objects", *columns.values()], rows)]
    if len(listed) < len(labels):
        lines.append(
            f"These {len(listed)} of {len(labels):,} classes have the most objects. "
            "The log file lists all."
        )
    for name in report["datasets"]:
        ap, ap50 = (format_points(metrics[f"{name}/{key}"]) for key in ("bbox_mAP", "bbox_mAP_50"))
        mask_ap = f", mask AP {format_points(metrics.get(f'{name}/segm_mAP'))}"
        lines.append(f"Dataset {name}: AP {ap}, AP50 {ap50}{mask_ap * ('mask_ap' in columns)}.")
    sizes = ", ".join(f"{name} {format_points(metrics[key])}" for key, name in _SIZE_RANGES.items())
    lines.append(
        f"Images: {report['images']:,}. AP75: {format_points(metrics['bbox_mAP_75'])}. "
        f"AP by object size: {sizes}."
    )
    if "mask_ap" in columns:
        ap50, ap75 = (format_points(metrics[f"segm_mAP_{iou}"]) for iou in (50, 75))
        lines.append(f"Mask AP50: {ap50}. Mask AP75: {ap75}. The other figures are for boxes.")
    lines.append(
        f"Precision and recall are at IoU 0.5 and score {metrics['best_f1_thr']}, "
        f"the threshold with the best F1 ({format_points(metrics['best_f1'])})."
    )
    return "\n".join(lines)


def _format_row(name: str, values: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    points = (format_points(values[key]) for key in keys)
    return [format_class_name(name), f"{values['objects']:,}", *points]


def format_class_name(name: str) -> str:
    """Returns `name` for a table: truncated, and with its control characters escaped."""
    name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
    return f"{name[: _MAX_NAME_LENGTH - 3]}..." if len(name) > _MAX_NAME_LENGTH else name


def format_points(fraction: float | None) -> str:
    """Returns a fraction in points, or '-' if it is undefined (None or -1)."""
    return "-" if fraction is None or fraction < 0 else f"{100 * fraction:.2f}"
