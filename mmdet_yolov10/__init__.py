"""YOLOv10 for MMDetection. Importing this package registers all its components."""

from . import patches  # isort: skip  (must run before anything imports mmdet)
from yolov10_runtime import YOLOv10Inferencer, __version__
from yolov10_runtime.errors import (
    ConfigError,
    DataError,
    ImageError,
    OutputError,
    TrainingError,
    UserError,
    WeightsError,
)

from . import datasets, deploy, engine, evaluation, models, weights
from .api import Run, compare, evaluate, export, train
from .config import YOLOv10Runner, config_path, resolve
from .datasets import load_dataset
from .evaluation.comparison import Comparison

# Scripts written for version 0.2 import it from `engine`, which must not depend on `config`.
vars(engine)["YOLOv10Runner"] = YOLOv10Runner

__all__ = [
    "Comparison",
    "ConfigError",
    "DataError",
    "ImageError",
    "OutputError",
    "Run",
    "TrainingError",
    "UserError",
    "WeightsError",
    "YOLOv10Inferencer",
    "YOLOv10Runner",
    "__version__",
    "compare",
    "config_path",
    "datasets",
    "deploy",
    "engine",
    "evaluate",
    "evaluation",
    "export",
    "load_dataset",
    "models",
    "patches",
    "resolve",
    "train",
    "weights",
]
