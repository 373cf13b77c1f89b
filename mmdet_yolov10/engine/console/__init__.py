"""The console output of a run. The runner registers these hooks itself; no config names them."""

from .progress import ProgressHook
from .summary import SummaryHook

__all__ = ["ProgressHook", "SummaryHook"]
