"""Builds the optimiser with few parameter groups, and with a fused kernel if it has one."""

import inspect
import math
from typing import Any

from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import nn

from yolov10_runtime.errors import ConfigError

from ...utils.logs import mute_logs
from ...utils.wrappers import unwrap_model
from ...weights import convert_to_plain_data


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class YOLOv10OptimizerConstructor(DefaultOptimWrapperConstructor):
    """A DefaultOptimWrapperConstructor that merges parameter groups with equal options.

    One rule differs: a `custom_keys` entry without `decay_mult` keeps the weight decay that
    `norm_decay_mult`, `bias_decay_mult` and the other general multipliers give. An entry may also
    have `max_lr`, the highest rate to which its `lr_mult` raises the optimiser's.

    Args:
        optim_wrapper_cfg: The config of the optimiser wrapper, with its `optimizer`.
        paramwise_cfg: Per-parameter multipliers, as in DefaultOptimWrapperConstructor.

    Raises:
        ConfigError: If the optimiser's type is not registered.
    """

    paramwise_cfg: dict

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        options = dict(optim_wrapper_cfg["optimizer"])
        name = options.pop("type")
        self.optimizer_class: Any = OPTIMIZERS.get(name) if isinstance(name, str) else name
        if self.optimizer_class is None:
            raise ConfigError(f"optim_wrapper.optimizer.type is {name!r}, which is not registered.")
        self.optimizer_parameters = inspect.signature(self.optimizer_class).parameters
        if "weight_decay" in self.optimizer_parameters:  # the multipliers need a base value
            options.setdefault("weight_decay", self.optimizer_parameters["weight_decay"].default)
        super().__init__(
            dict(optim_wrapper_cfg, optimizer=convert_to_plain_data(options)), paramwise_cfg
        )

    def _build_param_groups(self, model: nn.Module) -> list[dict]:
        """Return one parameter group for each distinct set of options."""
        paramwise_cfg = self.paramwise_cfg
        custom_groups, general_groups = list[dict](), list[dict]()
        with mute_logs():  # add_params logs every parameter
            self.add_params(custom_groups, model)
            self.paramwise_cfg = dict(paramwise_cfg, custom_keys={})
            self.add_params(general_groups, model)
        self.paramwise_cfg = paramwise_cfg
        groups: dict[str, dict] = {}
        for options, general in zip(custom_groups, general_groups):
            (param,) = options.pop("params")
            if "decay_mult" not in options and options.get("weight_decay") == self.base_wd:
                options.update((key, general[key]) for key in general.keys() & {"weight_decay"})
            max_lr = max(options.pop("max_lr", None) or math.inf, self.base_lr or 0)
            if options.get("lr", 0) > max_lr:
                options.update(lr=max_lr, lr_mult=max_lr / self.base_lr)
            key = repr([param.dim() > 1, sorted(options.items())])
            group = groups.setdefault(key, dict(convert_to_plain_data(options), params=[]))
            group["params"].append(param)
        return list(groups.values())

    def __call__(self, model: nn.Module) -> OptimWrapper:
        """Return the configured optimiser wrapper for the parameters of `model`."""
        groups, options = self._build_param_groups(unwrap_model(model)), dict(self.optimizer_cfg)
        if "fused" in self.optimizer_parameters and "foreach" not in options:
            options.setdefault("fused", groups[0]["params"][0].device.type in ("cpu", "cuda"))
        defaults = dict(type="OptimWrapper", optimizer=self.optimizer_class(groups, **options))
        return OPTIM_WRAPPERS.build(self.optim_wrapper_cfg, default_args=defaults)
