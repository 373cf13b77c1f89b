"""Keeps the class towers' raised learning rate away from weights that are already trained."""

from collections.abc import Iterator
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from torch import Tensor

from ...models import DualAssignHead, DualAssignMaskHead
from ...utils.wrappers import unwrap_detector
from .weights import find_weights_hook

_INFO_KEY = "known_classes"
_MIN_TRAINED_AP50 = 0.5


@HOOKS.register_module()
class YOLOv10KnownClassHook(Hook):
    """Trains the classes that the initial weights know at the base learning rate.

    In a DualAssignHead's class towers, it undoes an `lr_mult` above 1 for those classes' output
    rows. It also does so for the layers before them, if these are trained for this task: the data
    has all the weights' classes, `keep_classes` is set, or epoch 0 scores an AP50 of 0.5. A name
    alone does not show that: COCO's towers need the raised rate for cars seen from above.
    A loaded mask branch follows those layers.

    A parameter group cannot hold a part of a tensor, so the hook scales each update, which is
    equivalent for SGD and Adam. Without YOLOv10WeightsHook, it does nothing.
    """

    priority = 20  # after the transfer hook; before the weights hook and any EMA

    def __init__(self) -> None:
        self._state: dict[str, Any] = dict(labels=[], has_trained_towers=False)

    def before_train(self, runner: Any) -> None:
        if runner._resume:
            self._state = runner.message_hub.get_info(_INFO_KEY) or self._state
        elif (hook := find_weights_hook(runner)) and (transfer := hook.transfer):
            has_all = len(transfer.known_labels) == len(transfer.source_classes or ())
            is_kept = getattr(unwrap_detector(runner.model), "keep_classes", False)
            self._state = dict(labels=transfer.known_labels, has_trained_towers=has_all or is_kept)
            self._state["has_loaded_masks"] = transfer.is_complete
        runner.message_hub.update_info(_INFO_KEY, self._state)  # checkpoints store it
        self._select_parameters(runner)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        ap50 = next((value for key, value in metrics.items() if key.endswith("mAP_50")), 0)
        is_undecided = self._state["labels"] and not self._state["has_trained_towers"]
        if is_undecided and not runner.iter and ap50 >= _MIN_TRAINED_AP50:
            self._state["has_trained_towers"] = True
            self._select_parameters(runner)

    def _select_parameters(self, runner: Any) -> None:
        """Collects the raised parameters that are trained already, and each element's factor."""
        self._parameters, self._factors = list[Tensor](), list[Tensor]()
        head = getattr(unwrap_detector(runner.model), "bbox_head", None)
        labels, has_trained_towers = self._state["labels"], self._state["has_trained_towers"]
        if not (labels and isinstance(head, DualAssignHead)):
            return
        groups = runner.optim_wrapper.param_groups
        multipliers = {p: group.get("lr_mult", 1) for group in groups for p in group["params"]}
        for parameter, selected in self._iter_trained_elements(head):
            if parameter.requires_grad and multipliers.get(parameter, 1) > 1:
                factor = torch.ones_like(parameter)
                factor[selected] = 1 / multipliers[parameter]
                self._parameters.append(parameter)
                self._factors.append(factor)
        self._previous = [parameter.detach().clone() for parameter in self._parameters]
        if self._parameters:
            part = "towers" if has_trained_towers else "output rows"
            runner.logger.info(f"The {part} of known classes train at the base learning rate.")

    def _iter_trained_elements(self, head: Any) -> Iterator[tuple[Tensor, list[int] | slice]]:
        """Yields each parameter that known classes have trained, with its trained rows."""
        labels, has_trained_towers = self._state["labels"], self._state["has_trained_towers"]
        modules = []
        for branch in head.branches:
            for tower, is_detected in zip(getattr(head, branch).cls_towers, head.tower_classes):
                if rows := [label for label in labels if is_detected[label]]:
                    yield from ((parameter, rows) for parameter in tower[-1].parameters())
                    modules.append(tower[:-1])
        if isinstance(head, DualAssignMaskHead) and self._state.get("has_loaded_masks"):
            groups = {head.class_groups[label] if head.class_groups else 0 for label in labels}
            modules += [head.mask_branch.prototypes, *(head.mask_branch.groups[g] for g in groups)]
        for module in modules if has_trained_towers else ():
            yield from ((parameter, slice(None)) for parameter in module.parameters())

    @torch.no_grad()
    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._parameters:
            torch._foreach_lerp_(self._previous, self._parameters, self._factors)
            torch._foreach_copy_(self._parameters, self._previous)
