"""Whether a model can be captured, and whether it has changed since. A graph runs no Python."""

import operator
from collections.abc import Iterator
from itertools import chain
from typing import Any

from mmengine.model import BaseModule
from torch import nn
from torch.nn.modules import module as module_globals

from ...models.fuse import HOOK_ATTRIBUTES

# The packages whose modules are known to keep no Python state between calls.
_STATELESS_PACKAGES = (
    "mmdet_yolov10.",
    "torch.nn.",
    "mmcv.cnn.bricks.",
    BaseModule.__module__,
    *(f"mmdet.models.{part}." for part in ("backbones", "necks", "layers", "losses")),
)
_CHILD_ATTRIBUTES = ("_modules", "_parameters", "_buffers")
_REPLACEABLE_METHODS = ("forward", "loss", "extract_feat", "train_step", "parse_losses")


def list_computing_parts(model: nn.Module) -> list[tuple[str, Any]]:
    """Returns (name, part) for each module and assigner that runs after preprocessing."""
    modules = [pair for pair in model.named_modules() if "data_preprocessor" not in pair[0]]
    assigners = [item for _, m in modules for item in getattr(m, "assigners", {}).items()]
    return [*modules, *assigners]


def find_capture_obstacle(model: nn.Module) -> str | None:
    """Returns the reason why a graph would not do what calling `model` does, if there is one."""
    if any(getattr(module_globals, f"_global{name}") for name in HOOK_ATTRIBUTES):
        return "a global module hook is registered"
    for name, part in list_computing_parts(model):
        subject = f"{name or 'the model'} ({type(part).__name__})"
        if isinstance(part, nn.SyncBatchNorm):
            return f"{subject} communicates between devices"
        if not type(part).__module__.startswith(_STATELESS_PACKAGES):
            return f"{subject} is a custom class"
        if any(getattr(part, hooks, None) for hooks in HOOK_ATTRIBUTES):
            return f"{subject} has a hook"
        if vars(part).keys() & _REPLACEABLE_METHODS or vars(part).get("_compiled_call_impl"):
            return f"{subject} is compiled, or has a replaced method"
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return f"{name} has a gradient hook"
    return None


class ModelSnapshot:
    """Records what a capture treats as constant: attributes, hooks, addresses and freezing."""

    def __init__(self, model: nn.Module) -> None:
        parts = [vars(part) for _, part in list_computing_parts(model)]
        nested = (*HOOK_ATTRIBUTES, *_CHILD_ATTRIBUTES)
        self._dicts = [*parts, *(part[key] for part in parts for key in nested if key in part)]
        self._dicts += [getattr(module_globals, f"_global{name}") for name in HOOK_ATTRIBUTES]
        self._parameters = list(model.parameters())
        self._tensors = [*self._parameters, *model.buffers()]
        self._values, self._properties = list(self._iter_values()), self._get_properties()

    def is_current(self) -> bool:
        """Returns whether the model is unchanged since the snapshot, apart from tensors' values."""
        return self._get_properties() == self._properties and all(
            map(operator.is_, self._iter_values(), self._values)
        )

    def _iter_values(self) -> Iterator[object]:
        return chain.from_iterable(mapping.values() for mapping in self._dicts if mapping)

    def _get_properties(self) -> tuple:
        return (
            sum(map(len, self._dicts)),
            [tensor.data_ptr() for tensor in self._tensors],
            [
                (
                    p.requires_grad,
                    id(p.grad),
                    bool(p._backward_hooks or p._post_accumulate_grad_hooks),
                )
                for p in self._parameters
            ],
        )
