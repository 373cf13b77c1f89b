"""Imports the optional runtimes, with their usage telemetry off."""

import importlib
import importlib.util
import os
import sys
from typing import Any

from .errors import ConfigError

_EXTRAS = dict(onnx="onnx", onnxruntime="onnx", openvino="openvino", nncf="int8")
_EXTRAS.update(trackers="track", supervision="track")


def describe_opencv_error(error: ImportError) -> str:
    """Returns the message for a failed `import cv2`, with the command that fixes it."""
    if isinstance(error, ModuleNotFoundError):
        return 'OpenCV is missing: run `pip install ".[runtime]"` in the mmdet_yolov10 checkout.'
    return (
        f"OpenCV cannot start on this machine ({error}): run `pip uninstall -y opencv-python && "
        "pip install --force-reinstall --no-deps opencv-python-headless`, or install libGL."
    )


def has_extra(*modules: str) -> bool:
    """Returns whether all `modules` are installed, without importing them."""
    return all(importlib.util.find_spec(module) for module in modules)


def import_extra(module: str) -> Any:
    """Imports and returns an optional module. Raises ConfigError if it is not installed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # OpenVINO reports its own import. It and NNCF use a silent stub if this cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if not has_extra(module):
        raise ConfigError(_describe_missing_module(module))
    imported = importlib.import_module(module)
    if module == "onnxruntime":
        imported.disable_telemetry_events()
    return imported


def _describe_missing_module(module: str) -> str:
    if module == "onnxruntime" and sys.version_info >= (3, 15):
        return (
            "This needs onnxruntime, which has no build for Python 3.15, so the extras do not "
            "install it. Use OpenVINO, or Python 3.14."
        )
    return (
        f'This needs {module}: run `pip install ".[{_EXTRAS[module]}]"` in the mmdet_yolov10 '
        f"checkout, or `pip install {module}`."
    )
