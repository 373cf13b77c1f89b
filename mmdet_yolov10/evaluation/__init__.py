"""The metric, error analysis, plots and the hook that writes them."""

from .metric import YOLOv10Metric
from .report_hook import YOLOv10ReportHook

__all__ = ["YOLOv10Metric", "YOLOv10ReportHook"]
