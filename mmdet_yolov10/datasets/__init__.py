"""Dataset readers, validation, the automatic split and training transforms."""

from . import transforms
from .collate import yolov10_collate
from .dataset import YOLOv10Dataset, load_dataset

__all__ = ["YOLOv10Dataset", "load_dataset", "transforms", "yolov10_collate"]
