"""The hooks that the shipped configs name under `default_hooks`."""

from .accumulation import YOLOv10AccumulationHook
from .checkpoint import YOLOv10CheckpointHook
from .ema import YOLOv10EMAHook
from .epoch import YOLOv10EpochHook
from .known_classes import YOLOv10KnownClassHook
from .runtime_info import YOLOv10RuntimeInfoHook
from .setup import YOLOv10SetupHook
from .transfer import YOLOv10TransferHook
from .weights import YOLOv10WeightsHook
