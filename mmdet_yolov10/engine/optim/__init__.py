"""The recipe's optimiser constructor, optimiser wrapper and schedulers."""

from .constructor import YOLOv10OptimizerConstructor
from .schedulers import YOLOv10LR, YOLOv10Momentum
from .wrapper import YOLOv10OptimWrapper
