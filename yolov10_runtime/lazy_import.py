"""The runtime's only imports of mmdet_yolov10, for work that needs torch or MMDetection."""

import importlib
import importlib.util
import sys
from typing import Any

from .errors import ConfigError


def import_training_module(module: str) -> Any:
    """Imports and returns `mmdet_yolov10.<module>`. Raises ConfigError if torch is missing."""
    if "torch" not in sys.modules and not importlib.util.find_spec("torch"):
        raise ConfigError(
            "Only an exported model runs without torch and MMDetection. For this, run "
            '`pip install ".[standalone]"` in the mmdet_yolov10 checkout.'
        )
    return importlib.import_module(f"mmdet_yolov10.{module}")


def import_deploy_module() -> Any:
    """Imports and returns `mmdet_yolov10.deploy`. Raises ConfigError if torch is missing."""
    return import_training_module("deploy")
