"""Tracing, export and the PyTorch backend. yolov10_runtime imports these names lazily."""

from ..utils.devices import resolve_device
from ..weights.hub import resolve_weights_file
from .pytorch import convert_to_data_sample, open_torch_backend
from .scoring import YOLOv10BackendDetector
from .tracing import write_graphs

__all__ = [
    "YOLOv10BackendDetector",
    "convert_to_data_sample",
    "open_torch_backend",
    "resolve_device",
    "resolve_weights_file",
    "write_graphs",
]
