"""The PyTorch backend. On a CPU, box towers run only at the selected anchors."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from mmdet.structures import DetDataSample

from yolov10_runtime import Prediction
from yolov10_runtime.backends.base import Backend, BackendOptions
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.postprocess.selection import Detections, PostprocessConfig

from ..acceleration import accelerate
from ..acceleration.cuda import graphs
from ..models.head.decode import detect_batch
from ..models.head.instances import convert_to_instances
from ..utils.devices import resolve_device
from ..utils.precision import DTYPES
from .cuda_backend import CudaBackend
from .graphs import InferenceModel

_IMPORT_PID = os.getpid()


class TorchBackend(Backend):
    """Runs `network` eagerly on `device`, to which it is moved in place."""

    runs_batches = True

    def __init__(
        self, network: InferenceModel, device: torch.device, options: BackendOptions
    ) -> None:
        if options.cuda_graphs:
            raise ConfigError(f"cuda_graphs needs a CUDA device, and this is {device}.")
        dtype = DTYPES.get(options.precision, torch.float32)
        self.network, self.device, self.info = network.to(device, dtype), device, network.info
        self._lock = threading.Lock()
        if device.type == "cpu":
            if network.branch.box_towers[0].is_local:
                network.branch.box_towers.float()
            accelerate(network)
        self.is_thread_affine = device.type != "cpu"
        self.description = f"PyTorch on {device}, {str(dtype).removeprefix('torch.')}"

    def detect_batch(
        self, images: Sequence[np.ndarray], selection: PostprocessConfig, throughput: bool
    ) -> list[Detections]:
        batch = torch.from_numpy(np.stack(images))
        with self._lock, torch.inference_mode():
            features = self.network.extract_features(batch.to(self.device))
            branch, mask_branch = self.network.branch, self.network.mask_branch
            return detect_batch(branch, features, self.info.strides, selection, mask_branch)


def limit_threads_after_fork() -> bool:
    """Returns whether this process is forked, and if so limits torch to one thread.

    OpenMP's threads do not survive a fork, and torch would wait for them forever.
    """
    if is_forked := os.getpid() != _IMPORT_PID:
        torch.set_num_threads(1)
    return is_forked


def open_torch_backend(weights: Path, options: BackendOptions) -> Backend:
    """Loads `weights` into a CudaBackend on a CUDA device, and a TorchBackend elsewhere."""
    if limit_threads_after_fork():
        options = replace(options, threads=1)
    if options.threads:
        torch.set_num_threads(options.threads)
    device = resolve_device(options.device)
    backend_class = CudaBackend if graphs.supports_graphs(device) else TorchBackend
    return backend_class(InferenceModel(weights, options.branch, options.config), device, options)


def convert_to_data_sample(prediction: Prediction) -> DetDataSample:
    """Returns a DetDataSample whose `pred_instances` share the prediction's arrays."""
    masks = None if prediction.masks is None else prediction.masks.items
    detections = Detections(prediction.bboxes, prediction.scores, prediction.labels, masks=masks)
    instances = convert_to_instances(detections, prediction.shape)
    meta = dict(
        img_path=prediction.path, ori_shape=prediction.shape, frame_id=prediction.frame.index
    )
    return DetDataSample(pred_instances=instances, metainfo=meta)
