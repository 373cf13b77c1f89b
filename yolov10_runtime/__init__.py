"""Runs YOLOv10 models with NumPy, OpenCV and a graph runtime. Imports neither torch nor mmdet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    ConfigError,
    DataError,
    ImageError,
    OutputError,
    TrainingError,
    UserError,
    WeightsError,
)
from .version import __version__

if TYPE_CHECKING:
    from .inferencer import YOLOv10Inferencer
    from .masks import Masks
    from .prediction import Prediction
    from .tracking import TrackCounter

__all__ = [
    "ConfigError",
    "DataError",
    "ImageError",
    "Masks",
    "OutputError",
    "Prediction",
    "TrackCounter",
    "TrainingError",
    "UserError",
    "WeightsError",
    "YOLOv10Inferencer",
    "__version__",
]
_MODULES = dict(
    Masks=".masks",
    Prediction=".prediction",
    TrackCounter=".tracking",
    YOLOv10Inferencer=".inferencer",
)


def __getattr__(name: str) -> Any:
    # Lazy imports let the command line parse its arguments before NumPy and OpenCV load.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
