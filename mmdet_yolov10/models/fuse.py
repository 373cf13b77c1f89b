"""Converts a model to its inference form by folding BatchNorm and merging branches."""

import copy

from torch import nn

HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Fusable(nn.Module):
    """A layer that has a faster, equivalent form for inference."""

    def fuse(self) -> None:
        """Converts the layer to its inference form, in place."""

    def rearrange(self) -> None:
        """Reorders operations to save arithmetic. Some child modules are then not called."""


def create_fused_copy[Model: nn.Module](model: Model, rearrange: bool = False) -> Model:
    """Returns a frozen copy of `model` in eval mode, with every Fusable layer fused.

    Args:
        model: The model, which is not changed. The copy shares its hooks.
        rearrange: Whether to apply `Fusable.rearrange` too, which module-level FLOP counters miss.
    """
    hooks = (
        hook
        for module in model.modules()
        for name in HOOK_ATTRIBUTES
        for hook in getattr(module, name).values()
    )
    fused = copy.deepcopy(model, {id(hook): hook for hook in hooks}).eval().requires_grad_(False)
    _fuse(fused, rearrange)
    return fused


def _fuse(module: nn.Module, rearrange: bool) -> None:
    if isinstance(module, Fusable):  # parents first: they may drop or merge children
        module.fuse()
        if rearrange:
            module.rearrange()
    for child in module.children():
        _fuse(child, rearrange)


def has_hooks(*modules: nn.Module) -> bool:
    """Returns whether any of `modules` has a hook, as pruning adds, and so cannot be bypassed."""
    return any(getattr(module, name) for module in modules for name in HOOK_ATTRIBUTES)
