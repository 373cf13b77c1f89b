"""Adapts a prediction backend, and so an exported model, to MMEngine's test loop."""

from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModel

from yolov10_runtime.backends import BackendOptions, open_backend
from yolov10_runtime.postprocess.selection import Detections

from ..models.head.decode import get_postprocess_config
from ..models.head.instances import restore_instances
from ..models.tiled_inference import detect_at_tile_scale


@MODELS.register_module()
class YOLOv10BackendDetector(BaseModel):
    """An inference-only detector that runs letterboxed samples through a prediction backend.

    Args:
        weights: a checkpoint, a hub name, a URL or an exported model.
        backend: 'auto', 'torch', 'onnxruntime' or 'openvino'.
        precision: 'auto', 'fp32', 'bf16' or 'fp16'.
        config: the config of a model with custom modules, or None.
        test_cfg: `score_thr`, `max_per_img`, `multi_label`, `branch` and `nms_iou`, as for
            DualAssignHead.
        device: 'cpu', 'cuda' or 'cuda:1'; None selects one automatically.
    """

    def __init__(
        self,
        weights: str,
        backend: str,
        precision: str,
        config: Any,
        test_cfg: dict,
        device: str | None = None,
    ) -> None:
        super().__init__()
        options = BackendOptions(device, precision, test_cfg.get("branch"), config=config)
        self.backend, self.test_cfg = open_backend(weights, backend, options), test_cfg
        self.anchor = torch.nn.Parameter(torch.zeros(()))  # DDP refuses a model without any

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = "predict") -> Any:
        """Returns `data_samples` with `pred_instances` in the originals' pixels.

        `inputs` are (3, height, width) uint8 BGR tensors. `mode` is ignored.
        """
        images = [np.ascontiguousarray(image.permute(1, 2, 0).cpu().numpy()) for image in inputs]
        meta = data_samples[0].metainfo
        if meta.get("tile"):
            results = [self._detect_in_tiles(i, s.metainfo) for i, s in zip(images, data_samples)]
        else:
            results = []
            for shape, group in groupby(images, key=np.shape):
                for batch in batched(group, self.backend.get_batch_size(shape)):
                    results += self._detect_images(list(batch), meta)
        for sample, detections in zip(data_samples, results):
            sample.pred_instances = restore_instances(detections, sample.metainfo)
        return data_samples

    def _detect_in_tiles(self, pixels: np.ndarray, meta: dict) -> Detections:
        info = self.backend.info
        if info.letterboxes:  # an end-to-end graph runs the whole-image pass itself
            meta = dict(meta, whole_imgsz=None)
        tile_shape = info.get_tile_shape(pixels.shape[:2])
        batch_size = self.backend.get_batch_size(tile_shape or pixels.shape)
        return detect_at_tile_scale(
            self._detect_images, pixels, meta, self.test_cfg, tile_shape, batch_size
        )

    def _detect_images(self, images: list[np.ndarray], meta: dict) -> list[Detections]:
        selection, nms_iou = get_postprocess_config(self.test_cfg, meta)
        limit = self.backend.info.clamp_max_detections(selection.max_detections)
        selection = selection._replace(max_detections=limit)
        return self.backend.start(images, selection, nms_iou, throughput=False)()
