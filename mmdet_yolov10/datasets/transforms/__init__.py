"""The registered pipeline transforms."""

from .letterbox import YOLOv10Letterbox
from .load import YOLOv10LoadImage
from .mosaic import YOLOv10Mosaic
from .pack import YOLOv10PackInputs

__all__ = ["YOLOv10Letterbox", "YOLOv10LoadImage", "YOLOv10Mosaic", "YOLOv10PackInputs"]
