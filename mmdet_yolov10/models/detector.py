"""The single-stage detector, which connects any backbone, neck and dense head."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from mmdet.models.data_preprocessors import BatchSyncRandomResize
from mmdet.models.detectors import SingleStageDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, SampleList
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import ConfigDict
from mmengine.model import Sequential
from torch import Tensor, nn

from yolov10_runtime.backends.base import get_gpu_batch_size
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.geometry.tiles import ONE_PASS_PIXELS, TILE_SIDE, compute_tile_shape
from yolov10_runtime.postprocess.selection import Detections

from ..utils.masks import convert_to_compact_masks
from ..weights import match_state_dict, remap_state_dict_keys
from ..weights.matching import StateDictMatch
from .contracts import validate_channels, validate_strides
from .head.dual_assign import DualAssignHead
from .head.dual_assign_mask import DualAssignMaskHead
from .head.instances import rescale_to_original_image, restore_instances
from .hsv_augmentation import YOLOv10BatchHSV
from .layers import get_registered_class
from .preprocessor import YOLOv10Preprocessor
from .tiled_inference import detect_at_tile_scale

_PROBE_SHAPE = (128, 128)


@MODELS.register_module()
class YOLOv10Detector(SingleStageDetector):
    """A single-stage detector that checks channels and strides at build time.

    It maps any head's boxes back through the letterbox. A neck or head config without `in_channels`
    gets the output channels of the preceding module.

    Args:
        backbone: Config of the backbone.
        neck: Config of the neck, a list of configs that run in sequence, or None.
        bbox_head: Config of the dense head. It is required.
        train_cfg: Training settings, passed to the head.
        test_cfg: Inference settings, passed to the head.
        data_preprocessor: Config of the preprocessor; YOLOv10Preprocessor by default.
        init_cfg: Initialisation config.
        keep_classes: Freezes the backbone and the neck, with their BatchNorm statistics. `resolve`
            then keeps the initial weights' classes, and adds towers for those of the data.
    """

    bbox_head: Any
    # Set while MMEngine has loaded only some of the weights and no training step has run.
    _partial_match: StateDictMatch | None = None

    def __init__(
        self,
        backbone: dict,
        neck: dict | list[dict] | None = None,
        bbox_head: dict | None = None,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
        keep_classes: bool = False,
    ) -> None:
        # SingleStageDetector would build the parts before their widths are known.
        preprocessor = data_preprocessor or dict(type=YOLOv10Preprocessor)
        super(SingleStageDetector, self).__init__(preprocessor, init_cfg)
        if bbox_head is None:
            raise ConfigError("YOLOv10Detector needs a bbox_head.")
        self.train_cfg, self.test_cfg = (cfg and ConfigDict(cfg) for cfg in (train_cfg, test_cfg))
        producer = f"the backbone {get_registered_class(backbone).__name__}"
        self.backbone = MODELS.build(backbone)
        features = _run_in_eval_mode(self.backbone, torch.zeros(1, 3, *_PROBE_SHAPE))
        necks = []
        for cfg in [neck] if isinstance(neck, dict) else neck or ():
            necks.append(_build_next_module(cfg, "neck", features, producer))
            features = _run_in_eval_mode(necks[-1], features)
            producer = f"the neck {type(necks[-1]).__name__}"
        if necks:
            self.neck = necks[0] if isinstance(neck, dict) else Sequential(*necks)
        head = dict(bbox_head, train_cfg=self.train_cfg, test_cfg=self.test_cfg)
        self.bbox_head = _build_next_module(head, "head", features, producer)
        if strides := _get_strides(self.bbox_head):
            consumer = f"The head {type(self.bbox_head).__name__}"
            validate_strides(features, _PROBE_SHAPE, strides, consumer, producer)
        self._set_up_preprocessor()
        self.to(memory_format=torch.channels_last)
        self.keep_classes = keep_classes
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Sets the training mode. With `keep_classes`, the backbone and the neck stay frozen."""
        super().train(mode)
        for name in ("backbone", "neck") if self.keep_classes else ():
            if part := getattr(self, name, None):
                part.requires_grad_(False).eval()
        return self

    def _set_up_preprocessor(self) -> None:
        preprocessor = self.data_preprocessor
        if isinstance(preprocessor, YOLOv10Preprocessor):
            preprocessor.labels_on_host = isinstance(self.bbox_head, DualAssignHead)
        for augment in getattr(preprocessor, "batch_augments", None) or ():
            if isinstance(augment, YOLOv10BatchHSV):
                augment.validate_input(preprocessor)
            elif isinstance(augment, BatchSyncRandomResize) and self._has_mask_head:
                raise ConfigError("BatchSyncRandomResize moves the boxes, but not their masks.")

    @property
    def _has_mask_head(self) -> bool:
        return isinstance(self.bbox_head, DualAssignMaskHead)

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict:
        if self._partial_match:
            self._partial_match = None
        return super().loss(batch_inputs, batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """Detects objects in a preprocessed batch.

        Args:
            batch_inputs: (batch, 3, height, width) normalised images.
            batch_data_samples: One sample per image, with its metainfo.
            rescale: Whether boxes are in the original image's pixels, not the input's.

        Returns:
            The samples, with `pred_instances` set: xyxy `bboxes`, `scores`, `labels` and, from a
            mask head, `masks`.

        Raises:
            WeightsError: If the loaded checkpoint covered only a part of the model.
        """
        if self._partial_match:
            self._partial_match.validate("The checkpoint", strict=True)
        features = self.extract_feat(batch_inputs)
        # MMDetection's heads undo scaling, but not the letterbox's padding offset.
        head_rescales = rescale and self._has_mask_head
        results = self.bbox_head.predict(features, batch_data_samples, rescale=head_rescales)
        if rescale and not head_rescales:
            for instances, sample in zip(results, batch_data_samples):
                rescale_to_original_image(instances, sample.metainfo)
        return self.add_pred_to_datasample(batch_data_samples, results)

    def test_step(self, data: Any) -> list:
        """Returns the samples of the data loader's batch `data`, with `pred_instances` set.

        An image that needs tiles or two scales is preprocessed pass by pass, since each float32
        copy of the whole image would take four times its memory.
        """
        pairs = list(zip(data["inputs"], data.get("data_samples") or ()))
        if not any(
            sample.get("tile") and (sample.get("whole_imgsz") or image[0].numel() > ONE_PASS_PIXELS)
            for image, sample in pairs
        ):
            return super().test_step(data)
        for image, sample in pairs:
            pixels, meta = image.permute(1, 2, 0).cpu().numpy(), sample.metainfo
            is_large = image[0].numel() > ONE_PASS_PIXELS
            shape = compute_tile_shape(pixels.shape, TILE_SIDE) if is_large else None
            test_cfg = self.test_cfg or {}
            is_on_gpu = self.data_preprocessor.device.type == "cuda"
            batch_size = get_gpu_batch_size(shape) if shape and is_on_gpu else 1
            detections = detect_at_tile_scale(
                self._detect_images, pixels, meta, test_cfg, shape, batch_size
            )
            sample.pred_instances = restore_instances(detections, meta)
        return [sample for _, sample in pairs]

    val_step = test_step

    def _detect_images(self, images: list[np.ndarray], meta: dict) -> list[Detections]:
        data = self.data_preprocessor(
            dict(
                inputs=[torch.from_numpy(image).permute(2, 0, 1) for image in images],
                data_samples=[
                    DetDataSample(metainfo=meta | dict(compact_masks=True)) for _ in images
                ],
            ),
            False,
        )
        detections = []
        for sample in self.predict(data["inputs"], data["data_samples"], rescale=False):
            instances = sample.pred_instances
            boxes, scores = get_box_tensor(instances.bboxes).float(), instances.scores.float()
            boxes, scores, labels = (x.numpy(force=True) for x in (boxes, scores, instances.labels))
            masks = convert_to_compact_masks(instances.get("masks"))
            detections.append(Detections(boxes, scores, labels, masks=masks))
        return detections

    def load_state_dict(self, state_dict: Any, strict: bool = True, **kwargs: Any) -> Any:
        """Loads weights as PyTorch does; with `strict=False`, other shapes count as missing."""
        if strict:
            self._match_weights(state_dict).validate("The checkpoint", strict=True)
        result = super().load_state_dict(state_dict, strict, **kwargs)
        self._partial_match = None  # the caller gets the missing keys in `result`
        return result

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        # MMEngine's loader, used by init_detector and DetInferencer, only warns of mismatches.
        names = [name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)]
        match = self._match_weights({name: state_dict.pop(prefix + name) for name in names})
        match.validate("The checkpoint", strict=False)
        state_dict.update((prefix + name, tensor) for name, tensor in match.matched.items())
        self._partial_match = (
            match._replace(matched=OrderedDict()) if match.describe_mismatches() else None
        )
        super()._load_from_state_dict(state_dict, prefix, *args)
        _, _, _, unexpected_keys, _ = args
        unexpected_keys.extend(prefix + name for name in match.unused)

    def _match_weights(self, state: dict) -> StateDictMatch:
        expected = self.state_dict()
        return match_state_dict(expected, remap_state_dict_keys(state, expected))


@torch.no_grad()
def _run_in_eval_mode(module: nn.Module, inputs: Any) -> Sequence[Tensor]:
    module.eval()
    outputs = module(inputs)
    module.train()
    return outputs


def _build_next_module(
    cfg: dict, role: str, features: Sequence[Tensor], producer: str
) -> nn.Module:
    """Builds the neck or head that consumes `features`; sets or checks its `in_channels`."""
    cfg = ConfigDict(copy.deepcopy(cfg))
    module_class = get_registered_class(cfg)
    widths = [feature.shape[1] for feature in features]
    if "in_channels" in inspect.signature(module_class).parameters:
        takes_list = role == "neck" or issubclass(module_class, DualAssignHead)
        expected = cfg.setdefault("in_channels", widths if takes_list else widths[0])
        if isinstance(expected, int):
            expected = [expected] * len(widths)
        validate_channels(features, expected, f"The {role} {module_class.__name__}", producer)
    return MODELS.build(cfg)


def _get_strides(head: nn.Module) -> list[int]:
    strides = getattr(getattr(head, "prior_generator", head), "strides", ())
    return [stride if isinstance(stride, int) else stride[0] for stride in strides]
