"""The runner, loops, hooks and optimiser components of training and evaluation."""

from .hooks import (
    YOLOv10AccumulationHook,
    YOLOv10CheckpointHook,
    YOLOv10EMAHook,
    YOLOv10EpochHook,
    YOLOv10KnownClassHook,
    YOLOv10RuntimeInfoHook,
    YOLOv10SetupHook,
    YOLOv10TransferHook,
    YOLOv10WeightsHook,
)
from .loops import YOLOv10TestLoop, YOLOv10TrainLoop, YOLOv10ValLoop
from .optim import YOLOv10LR, YOLOv10Momentum, YOLOv10OptimizerConstructor, YOLOv10OptimWrapper
from .runner import ResolvedRunner
