"""The dual-assignment head, which makes a detector NMS-free."""

import copy
import logging
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import SampleList
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.postprocess.nms import NMS_CANDIDATES, apply_nms

from ...weights.class_groups import ABSENT_LOGIT
from ..contracts import validate_channels, validate_strides
from ..fuse import Fusable
from ..layers import ACT_CFG, NORM_CFG
from ..pretrained import StrictlyPretrained
from .assigner import ConsistentTaskAlignedAssigner, Positives
from .candidates import Candidates, CandidateTable, build_candidate_table, expand_candidate_table
from .criterion import Criterion, find_positives
from .decode import detect_batch, get_postprocess_config
from .instances import convert_to_instances, restore_instances
from .towers import Branch, BranchOutput

BRANCHES = ("one2many", "one2one")
_NAME = "The head DualAssignHead"
CandidateTables = dict[float, CandidateTable]  # by the assigners' min_size


@MODELS.register_module()
class DualAssignHead(StrictlyPretrained, Fusable):
    """Trains a one-to-many and a one-to-one branch, and predicts with the latter, without NMS.

    Args:
        num_classes: Number of object classes.
        in_channels: Number of channels of each input level, or one number for all levels.
        strides: Each level's stride in pixels.
        cls_tower: 'light' (depthwise separable) or 'plain' (two 3x3 convolutions).
        box_channels: Width of the box towers; `max(64, in_channels[0] // 4)` by default.
        cls_channels: Width of the class towers; by default `default_cls_channels`, or else
            `max(in_channels[0], min(num_classes, 100))`. If unset, `resolve` takes it from the
            weights.
        branches: The branches to build and train: 'one2many', 'one2one' or both.
        detach_one2one: Whether to stop the one-to-one gradient at the neck when both branches
            train.
        one2many_assigner: Arguments of ConsistentTaskAlignedAssigner; `topk` is 10 by default.
        one2one_assigner: Arguments of ConsistentTaskAlignedAssigner; `topk` is 1 by default.
        loss_cls: Config of a sigmoid class loss; YOLOv10ClassLoss by default.
        loss_bbox: Config of the box loss; YOLOv10CIoULoss by default.
        loss_dfl: Config of the distribution loss; DistributionFocalLoss with weight 1.5 by default.
        norm_cfg: Config of the normalisation layers.
        act_cfg: Config of the activation layers.
        train_cfg: Accepted because detectors pass it. Its `assigner` is ignored with a warning.
        test_cfg: `score_thr`, `max_per_img`, `multi_label` and `branch`. The 'one2many' branch is
            followed by NMS at the IoU threshold `nms_iou`.
        init_cfg: Initialisation config. `Pretrained` also accepts a whole detector's weights.
        default_cls_channels: Width of the class towers if neither `cls_channels` nor the weights
            determine it.
        class_groups: Each class's group index, from 0. Each group has its own towers on every
            level. `resolve` sets it for `keep_classes`, and from weights that have groups.
        frozen_groups: The groups whose towers do not train. Their classes must have no targets.
    """

    checkpoint_prefix = "bbox_head"

    def __init__(
        self,
        num_classes: int,
        in_channels: int | Sequence[int],
        strides: Sequence[int] = (8, 16, 32),
        cls_tower: str = "light",
        box_channels: int | None = None,
        cls_channels: int | None = None,
        branches: Sequence[str] = BRANCHES,
        detach_one2one: bool = True,
        one2many_assigner: dict | None = None,
        one2one_assigner: dict | None = None,
        loss_cls: dict | None = None,
        loss_bbox: dict | None = None,
        loss_dfl: dict | None = None,
        norm_cfg: dict = NORM_CFG,
        act_cfg: dict = ACT_CFG,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
        default_cls_channels: int | None = None,
        class_groups: Sequence[int] | None = None,
        frozen_groups: Sequence[int] = (),
    ) -> None:
        super().__init__(init_cfg)
        widths = [in_channels] * len(strides) if isinstance(in_channels, int) else list(in_channels)
        if len(widths) != len(strides):
            raise ConfigError(
                f"{_NAME} has {len(strides)} strides {list(strides)}, "
                f"but {len(widths)} levels come from the neck (in_channels={widths})."
            )
        if not branches or not set(branches) <= set(BRANCHES):
            raise ConfigError(f"branches must be one or both of {BRANCHES}, got {branches!r}.")
        self.num_classes, self.in_channels, self.strides = num_classes, widths, list(strides)
        self.branches = [name for name in BRANCHES if name in branches]
        self.detach_one2one = detach_one2one and len(self.branches) == 2
        self.train_cfg, self.test_cfg = train_cfg, test_cfg if test_cfg is not None else {}
        self._warn_of_unused_settings()
        self.frozen_groups = list(frozen_groups)
        self.class_groups = list(class_groups) if class_groups else None
        self.tower_classes = _build_tower_classes(class_groups, num_classes, len(strides))
        self.group_count = len(self.tower_classes) // len(strides)
        self.tower_strides = self.strides * self.group_count
        towers = range(len(self.tower_strides))
        self._trained_towers = [i for i in towers if i // len(strides) not in frozen_groups]

        box_channels = box_channels or max(64, widths[0] // 4)
        cls_channels = cls_channels or default_cls_channels or max(widths[0], min(num_classes, 100))
        layout = (self.tower_classes, widths * self.group_count, self.tower_strides)
        branch = Branch(*layout, box_channels, cls_channels, cls_tower, norm_cfg, act_cfg)
        for index in set(towers) - set(self._trained_towers):
            branch.box_towers[index].requires_grad_(False)
            branch.cls_towers[index].requires_grad_(False)
        for name in self.branches:
            self.add_module(name, copy.deepcopy(branch))
        self.assigners = dict(
            one2many=_build_assigner(one2many_assigner, topk=10),
            one2one=_build_assigner(one2one_assigner, topk=1),
        )
        self.criterion = Criterion(
            loss_cls or dict(type="YOLOv10ClassLoss"),
            loss_bbox or dict(type="YOLOv10CIoULoss"),
            loss_dfl or dict(type="DistributionFocalLoss", loss_weight=1.5),
        )

    def _warn_of_unused_settings(self) -> None:
        if self.train_cfg and self.train_cfg.get("assigner"):
            message = "ignores train_cfg.assigner: set its one2many_assigner and one2one_assigner"
            print_log(f"{_NAME} {message}.", "current", logging.WARNING)
        if self.test_cfg.get("nms"):
            message = "ignores test_cfg.nms: for NMS, set test_cfg.branch='one2many'"
            print_log(f"{_NAME} {message}.", "current", logging.WARNING)

    @property
    def test_branch(self) -> str:
        """The name of the branch that `predict` runs."""
        name = self.test_cfg.get("branch") or self.branches[-1]
        if name not in self.branches:
            raise ConfigError(f"test_cfg.branch is {name!r}, but this head has {self.branches}.")
        return name

    @property
    def _active_towers(self) -> Sequence[int]:
        """The indices of the towers that `forward` runs: in training, all but the frozen ones."""
        return self._trained_towers if self.training else range(len(self.tower_strides))

    @property
    def _active_strides(self) -> list[int]:
        return [self.tower_strides[index] for index in self._active_towers]

    def fuse(self) -> None:
        """Drops the branch that prediction does not run."""
        test_branch = self.test_branch
        for name in set(self.branches) - {test_branch}:
            delattr(self, name)
        self.branches = [test_branch]

    def forward(self, features: Sequence[Tensor]) -> tuple[BranchOutput, ...]:
        """Returns the raw outputs of `self.branches`, given one (batch, c, h, w) map per level."""
        if not torch.jit.is_tracing():
            validate_channels(features, self.in_channels, _NAME, "the neck")
        outputs = []
        for name in self.branches:
            detach = name == "one2one" and self.detach_one2one
            inputs = [f.detach() if detach else f for f in features] * self.group_count
            outputs.append(getattr(self, name)(inputs, self._active_towers))
        return tuple(outputs)

    def loss(self, features: Sequence[Tensor], samples: SampleList) -> dict[str, Tensor]:
        """Runs the head, and returns `loss_by_feat` for the samples' `gt_instances`."""
        self._validate_features(features, samples)
        return self.loss_by_feat(self(features), *get_supervision(samples))

    def loss_by_feat(
        self,
        outputs: Sequence[BranchOutput],
        targets: Sequence[InstanceData],
        unlisted_labels: Sequence[Sequence[int]] = (),
    ) -> dict[str, Tensor]:
        """Computes the losses of a batch from the head's raw outputs.

        Args:
            outputs: The result of `forward`.
            targets: Each image's xyxy `bboxes` in input pixels, and `labels`.
            unlisted_labels: For each image, the classes that are neither target nor background.

        Returns:
            The scalars `loss_{branch}_{box,cls,dfl}`. Each is divided by the sum of its branch's
            target scores, and is not scaled by the batch size.
        """
        tables = self._build_device_tables(outputs, targets, unlisted_labels)
        return self.compute_losses(outputs, tables)

    def build_candidate_tables(
        self,
        targets: Sequence[InstanceData],
        level_shapes: Sequence[Sequence[int]],
        unlisted_labels: Sequence[Sequence[int]] = (),
    ) -> CandidateTables:
        """Returns one candidate table, on the host, for each `min_size` of the assigners.

        Args:
            targets: Each image's xyxy `bboxes` in input pixels, and `labels`.
            level_shapes: Each feature map's (height, width).
            unlisted_labels: For each image, the classes that are neither target nor background.
        """
        shapes = [level_shapes[index % len(self.strides)] for index in self._active_towers]
        levels = (shapes, self._active_strides, self.tower_classes[self._active_towers])
        return {
            size: build_candidate_table(targets, *levels, size, unlisted_labels)
            for size in sorted({self.assigners[name].min_size for name in self.branches})
        }

    def compute_losses(
        self, outputs: Sequence[BranchOutput], tables: CandidateTables
    ) -> dict[str, Tensor]:
        """Returns the losses of `loss_by_feat`, given candidate tables on the outputs' device.

        No tensor shape depends on a value, so a CUDA graph can capture it.
        """
        device = outputs[0].cls_logits[0].device.type
        table = next(iter(tables.values()))
        if table.has_unlisted:
            outputs = [_hide_classes(output, table.is_unlisted) for output in outputs]
        with nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
            return self._compute_matched_losses(outputs, self._match(outputs, tables), table)

    def _compute_matched_losses(
        self, outputs: Sequence, matches: Sequence[tuple], table: CandidateTable
    ) -> dict[str, Tensor]:
        return {
            f"loss_{name}_{term}": value
            for name, output, match in zip(self.branches, outputs, matches)
            for term, value in self.criterion(output, self._active_strides, *match).items()
        }

    def assign(
        self, outputs: Sequence[BranchOutput], targets: Sequence[InstanceData]
    ) -> list[tuple[Candidates, Positives]]:
        """Returns each branch's candidates and positives, for the arguments of `loss_by_feat`."""
        return self._match(outputs, self._build_device_tables(outputs, targets))

    def _build_device_tables(
        self,
        outputs: Sequence[BranchOutput],
        targets: Sequence[InstanceData],
        unlisted_labels: Sequence[Sequence[int]] = (),
    ) -> CandidateTables:
        levels = outputs[0].cls_logits
        shapes = [level.shape[2:] for level in levels]
        tables = self.build_candidate_tables(targets, shapes, unlisted_labels)
        return {size: table.to(levels[0].device) for size, table in tables.items()}

    def _match(
        self, outputs: Sequence[BranchOutput], tables: CandidateTables
    ) -> list[tuple[Candidates, Positives]]:
        by_min_size = {size: expand_candidate_table(table) for size, table in tables.items()}
        matches, strides = [], self._active_strides
        for name, output in zip(self.branches, outputs):
            assigner = self.assigners[name]
            candidates = by_min_size[assigner.min_size]
            matches.append((candidates, find_positives(output, strides, candidates, assigner)))
        return matches

    def predict(
        self, features: Sequence[Tensor], samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        """Detects objects with `test_branch`.

        Args:
            features: One (batch, channels, height, width) map per level.
            samples: One sample per image, with its metainfo.
            rescale: Whether boxes are in the original image's pixels, not the input's.

        Returns:
            Each image's (n, 4) xyxy `bboxes`, `scores` and `labels`, on the host. A mask head
            adds `masks`, as `convert_to_instances` describes.
        """
        self._validate_features(features, samples)
        name = self.test_branch
        selection, nms_iou = get_postprocess_config(self.test_cfg, samples[0].metainfo)
        pre_nms_selection = (
            selection._replace(max_detections=NMS_CANDIDATES) if name == "one2many" else selection
        )
        levels = ([*features] * self.group_count, self.tower_strides)
        mask_branch = getattr(self, "mask_branch", None)
        batch = detect_batch(getattr(self, name), *levels, pre_nms_selection, mask_branch)
        input_shape = [side * self.strides[0] for side in features[0].shape[2:]]
        results = []
        for detections, sample in zip(batch, samples):
            if name == "one2many":
                detections = apply_nms(detections, nms_iou, selection.max_detections)
            detections, meta = detections.decode_masks(), sample.metainfo
            if rescale:
                results.append(restore_instances(detections, meta))
            else:
                results.append(convert_to_instances(detections, input_shape, meta))
        return results

    def _validate_features(self, features: Sequence[Tensor], samples: SampleList) -> None:
        validate_channels(features, self.in_channels, _NAME, "the neck")
        if shape := samples[0].get("batch_input_shape"):
            validate_strides(features, shape, self.strides, _NAME, "the neck")


def get_supervision(samples: SampleList) -> tuple[list[InstanceData], list[Sequence[int]]]:
    """Returns each sample's `gt_instances`, and the classes that its dataset does not list."""
    return [s.gt_instances for s in samples], [s.get("unlisted_labels", ()) for s in samples]


def _hide_classes(output: BranchOutput, is_hidden: Tensor) -> BranchOutput:
    """Returns `output` with a score of 0 and no gradient where the (batch, classes) mask is set."""
    mask = is_hidden[:, :, None, None]
    return output._replace(cls_logits=[x.where(~mask, ABSENT_LOGIT) for x in output.cls_logits])


def _build_tower_classes(
    class_groups: Sequence[int] | None, num_classes: int, level_count: int
) -> np.ndarray:
    """Returns the (groups * levels, classes) mask of the classes that each tower detects."""
    groups = list(class_groups or [0] * num_classes)
    if len(groups) != num_classes or set(groups) != set(range(len(set(groups)))):
        raise ConfigError(
            f"class_groups needs one index for each of {num_classes} classes, counting from 0 "
            f"without gaps; got {len(groups)} with the values {sorted(set(groups))}."
        )
    return np.equal.outer(np.arange(len(set(groups))), groups).repeat(level_count, axis=0)


def _build_assigner(cfg: dict | None, topk: int) -> ConsistentTaskAlignedAssigner:
    defaults = dict(type=ConsistentTaskAlignedAssigner, topk=topk)
    assigner = TASK_UTILS.build({**defaults, **(cfg or {})})
    if not isinstance(assigner, ConsistentTaskAlignedAssigner):
        type_name = type(assigner).__name__
        raise ConfigError(f"{_NAME} needs a ConsistentTaskAlignedAssigner, got {type_name}.")
    return assigner
