"""The inference forms of a detector, as traceable tensor-to-tensor modules."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.errors import WeightsError

from ..config.derived import get_inference_model_config
from ..models import DualAssignHead, YOLOv10Backbone
from ..models.build import load_detector
from ..models.fuse import create_fused_copy
from ..models.head.decode import decode_dense_predictions, select_topk_anchors
from ..weights import normalization, read_checkpoint


class InferenceModel(nn.Module):
    """A fused detector with one head branch and built-in input normalisation.

    Args:
        weights: a checkpoint, a hub name or a URL.
        branch: 'one2one', 'one2many', or None for the head's default.
        config: the config of a model with custom modules.

    Attributes:
        branch: the head branch, which `forward` does not run.
        mask_branch: the head's MaskBranch, or None.
        info: the model's metadata.

    Raises:
        WeightsError: if the weights cannot be loaded, or have no DualAssignHead.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, weights: str | Path, branch: str | None = None, config: Any = None) -> None:
        super().__init__()
        checkpoint = read_checkpoint(weights)
        detector: Any = load_detector(
            checkpoint, config and get_inference_model_config(config, checkpoint)
        )
        head = getattr(detector, "bbox_head", None)
        if not isinstance(head, DualAssignHead):
            raise WeightsError(
                f"{checkpoint.source} has no DualAssignHead. Run it with mmdet's DetInferencer."
            )
        validated_branch = head.test_branch
        max_det = max(head.test_cfg.get("max_per_img", 0), 300)
        if config and checkpoint.model:  # training raises the limit for crowded images
            max_det = max(max_det, (checkpoint.model.get("test_cfg") or {}).get("max_per_img", 0))
        head.test_cfg = dict(branch=branch)
        detector = create_fused_copy(detector.to(memory_format=torch.channels_last), rearrange=True)
        name = detector.bbox_head.test_branch
        self.backbone, self.branch = detector.backbone, getattr(detector.bbox_head, name)
        self.mask_branch = getattr(detector.bbox_head, "mask_branch", None)
        self.group_count = head.group_count
        self.neck = detector.neck if detector.with_neck else nn.Identity()
        classes = list(checkpoint.classes or map(str, range(head.num_classes)))
        stride = max(head.strides)
        imgsz = -(-(checkpoint.imgsz or 640) // max(stride, 32)) * max(stride, 32)
        best_score_thr = checkpoint.best_score_thr if name == validated_branch else None
        self.info = ModelInfo(
            classes,
            head.tower_strides,
            imgsz,
            name,
            default_max_det=max_det,
            best_score_thr=best_score_thr,
            tile=checkpoint.tile,
            whole_image_pass=checkpoint.whole_image_pass,
            pixel_scaling=checkpoint.pixel_scaling,
            split=checkpoint.split,
            selected_with_nms=checkpoint.selected_with_nms,
            has_masks=bool(self.mask_branch),
        )
        self._absorb_normalization(normalization.get_normalization(detector.data_preprocessor))
        self.eval()

    def _absorb_normalization(self, settings: dict) -> None:
        """Stores the preprocessor's settings, and folds them into the stem where that is exact."""
        self.swaps_channels = settings["bgr_to_rgb"]
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(settings[name]).view(1, 3, 1, 1))
        # With a mean, the convolution's zero padding would change its meaning.
        self.is_normalization_folded = type(self.backbone) is YOLOv10Backbone and not any(
            settings["mean"]
        )
        if self.is_normalization_folded:
            weight = self.backbone.stem.conv.weight
            weight.copy_((weight / self.std).flip(1) if self.swaps_channels else weight / self.std)

    def forward(self, bgr: Tensor) -> tuple[Tensor, ...]:
        """Returns each tower's (n, channels, h, w) features of float BGR in [0, 255], as NCHW."""
        if not self.is_normalization_folded:
            bgr = ((bgr[:, [2, 1, 0]] if self.swaps_channels else bgr) - self.mean) / self.std
        return tuple(self.neck(self.backbone(bgr))) * self.group_count

    def extract_features(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Returns each tower's (n, channels, h, w) features of uint8 BGR, as NHWC."""
        return self(pixels.permute(0, 3, 1, 2).to(self.std.dtype))


class FeatureGraph(nn.Module):
    """Maps (n, h, w, 3) uint8 BGR to each level's class logits, then its features, as NHWC.

    A mask model's prototypes follow.
    """

    def __init__(self, network: InferenceModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.network.extract_features(pixels)
        maps = [*self.network.branch.classify(features), *features]
        if mask_branch := self.network.mask_branch:
            maps.append(mask_branch.compute_prototypes(features))
        return tuple(level.permute(0, 2, 3, 1) for level in maps)


class BoxTowerGraph(nn.Module):
    """One level's box tower, with the inputs and outputs of `BoxTower.decode_patches`.

    A mask model's coefficients follow the distances.
    """

    def __init__(self, network: InferenceModel, level: int) -> None:
        super().__init__()
        self.tower, self.level = network.branch.box_towers[level], level
        self.mask_branch = network.mask_branch

    def forward(self, patches: Tensor, inside: Tensor) -> Tensor:
        distances = self.tower.decode_patches(patches, inside)
        if not self.mask_branch:
            return distances
        coefficients = self.mask_branch.compute_coefficients(patches[:, 2:-2, 2:-2], self.level)
        return torch.cat([distances, coefficients], -1)


class _Decode(nn.Module):
    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.strides, self.max_det = info.strides, info.max_det
        self.is_official = info.form == "official"
        self.is_padded = info.dynamic or self.is_official

    def forward(self, output: Any) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """Returns the outputs, and the indices of the anchors if it selects some."""
        boxes, logits = decode_dense_predictions(output, self.strides)
        if self.max_det is None:
            return (boxes, logits.sigmoid()), None
        boxes, logits, indices = select_topk_anchors(boxes, logits, self.max_det, self.is_padded)
        if self.is_official:
            values, pairs = logits.flatten(1).topk(self.max_det)
            anchors = pairs // (class_count := int(logits.shape[2]))
            labels = pairs - anchors * class_count  # some runtimes lack Mod
            boxes = boxes.gather(1, anchors[..., None].expand(-1, -1, 4))
            columns = [boxes, values.sigmoid()[..., None], labels.float()[..., None]]
            return (torch.cat(columns, -1),), None
        class_scores = logits.sigmoid()
        return (boxes, class_scores.amax(-1), logits.argmax(-1), class_scores), indices


class DenseExportModel(nn.Module):
    """Maps (n, 3, h, w) RGB in [0, 1] to xyxy boxes in its pixels, and their scores.

    With `info.max_det`, it returns boxes, scores, labels and class scores of that many top anchors.
    Otherwise it returns boxes and class scores of all anchors. The official form returns one
    tensor of the top (anchor, class) pairs: each row is a box, a score and a label.

    A mask model adds each row's coefficients, the prototypes, and the xyxy box that they cover.
    """

    def __init__(self, network: InferenceModel, info: ModelInfo) -> None:
        """Modifies the stem of `network` in place, for this input format."""
        super().__init__()
        # IGNORED_NODE_PATTERNS matches the name `decode`.
        self.network, self.decode = network, _Decode(info)
        if network.is_normalization_folded:
            weight = network.backbone.stem.conv.weight
            weight.copy_(weight.flip(1) * 255)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        images = images if network.is_normalization_folded else images[:, [2, 1, 0]] * 255
        features, mask_branch = network(images.to(network.std.dtype)), network.mask_branch
        outputs, anchor_indices = self.decode(network.branch(features))
        if not mask_branch:
            return outputs
        if anchor_indices is None:
            coefficients = mask_branch.compute_dense_coefficients(features).float()
        else:
            coefficients = mask_branch.select_coefficients(features, anchor_indices)
        extent = torch._shape_as_tensor(images)[[3, 2, 3, 2]].float() * torch.tensor([0, 0, 1, 1.0])
        prototypes = mask_branch.compute_prototypes(features).float()
        return *outputs, coefficients, prototypes, extent.expand(images.shape[0], 4)
