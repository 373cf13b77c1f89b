"""The table that grows by one row for each validation."""

import logging
import re
from collections.abc import Mapping
from itertools import islice
from numbers import Real

from ...utils.console import format_metric

_MISSING = "-"
_MIN_COLUMN_WIDTH = 7
_MAX_DATASET_COLUMNS, _MAX_TITLE_LENGTH = 4, 9  # keeps a row within 120 columns
# The columns of AP, by the metric keys of YOLOv10Metric, CocoMetric and VOCMetric.
_AP_COLUMNS = {"mAP": r"(.*/)?(bbox_)?mAP", "AP50": r"(.*/)?(bbox_mAP_50|AP50)"}
# Each column sums the matching terms over all branches or stages of a detector.
_LOSS_COLUMNS = {
    "loss": r"loss",
    "box": r".*loss.*(box|iou).*",
    "cls": r".*loss.*cls.*",
    "dfl": r".*loss.*dfl.*",
    "mask": r".*loss.*mask.*",
}


def format_loss_columns(losses: Mapping[str, float]) -> dict[str, str]:
    """Sum a detector's loss terms by kind.

    Args:
        losses: The total under "loss", and each term under its name, such as "loss_rpn_cls".

    Returns:
        The formatted values under "loss", "box", "cls", "dfl" and "mask", if they have a term.
    """
    columns = {}
    for title, pattern in _LOSS_COLUMNS.items():
        if terms := [value for name, value in losses.items() if re.fullmatch(pattern, name)]:
            total = sum(terms)
            columns[title] = f"{total:.3f}" if abs(total) < 1000 else f"{total:.0f}"
    return columns


def format_metric_columns(metrics: Mapping[str, object]) -> dict[str, str]:
    """Return the formatted APs, overall and by dataset, or else the first numeric metric."""
    values = {key: float(value) for key, value in metrics.items() if isinstance(value, Real)}
    keys = {
        title: key
        for title, pattern in (_AP_COLUMNS | {"mask AP": r"(.*/)?segm_mAP"}).items()
        if (key := next((key for key in values if re.fullmatch(pattern, key)), None))
    }
    by_dataset = filter(None, (re.fullmatch(r"[^/]+/(.+)/bbox_mAP", key) for key in values))
    for match in islice(by_dataset, _MAX_DATASET_COLUMNS):
        title = match[1][-_MAX_TITLE_LENGTH:]
        keys[match[0] if title in keys else title] = match[0]
    keys = keys or {key: key for key in list(values)[:1]}
    return {title: format_metric(key, values[key]) for title, key in keys.items()}


class ProgressTable:
    """Logs rows as they arrive, and logs the header again only if the columns change.

    Args:
        logger: Receives each line at INFO level.
        position_width: The width of the first column, in characters.
        has_validation: Reserve the AP columns in rows that precede the first validation.
    """

    def __init__(self, logger: logging.Logger, position_width: int, has_validation: bool) -> None:
        self._logger, self._position_width = logger, position_width
        self._metric_titles = list(_AP_COLUMNS) if has_validation else []
        self._titles: list[str] = []

    def add_row(
        self, leading: dict[str, str], metrics: dict[str, str], trailing: dict[str, str]
    ) -> None:
        """Log one row. Each argument maps column titles to formatted values.

        Args:
            leading: The position in the run, followed by the losses.
            metrics: The validation results; empty in a row without validation.
            trailing: The columns after the metrics.
        """
        self._metric_titles = list(metrics) or self._metric_titles
        row = leading | dict.fromkeys(self._metric_titles, _MISSING) | metrics | trailing
        if not row.keys() <= set(self._titles):
            self._titles = list(row)
            self._log_line({title: title for title in row})
        self._log_line(row)

    def _log_line(self, row: dict[str, str]) -> None:
        """Log the values of `row`, right-aligned under the current titles."""
        widths = [self._position_width, *[_MIN_COLUMN_WIDTH] * (len(self._titles) - 1)]
        values = (
            (row.get(title) or _MISSING).rjust(max(width, len(title)))
            for title, width in zip(self._titles, widths)
        )
        self._logger.info(" ".join(values))
