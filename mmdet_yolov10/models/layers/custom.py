"""Builds custom layers from the registry: blocks inside a stage, and plugins after it."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence

from mmcv.cnn import build_plugin_layer
from mmdet.registry import MODELS
from torch import nn

from yolov10_runtime.errors import ConfigError


def get_registered_class(cfg: dict) -> type:
    """Returns the class that `cfg["type"]` names in the MODELS registry.

    Raises:
        ConfigError: If no such class is registered.
    """
    module_class = MODELS.get(cfg["type"]) if isinstance(cfg.get("type"), str) else cfg.get("type")
    if module_class is None:
        raise ConfigError(
            f"No module is registered as {cfg.get('type')!r}. Decorate a custom class with "
            "@MODELS.register_module(), and list its Python module in custom_imports."
        )
    return module_class


def build_block(cfg: dict, channels: int) -> nn.Module:
    """Builds `cfg` with `channels` as `in_channels` and, if it is accepted, `out_channels`."""
    parameters = inspect.signature(get_registered_class(cfg)).parameters
    accepts_kwargs = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    names = ["in_channels", *["out_channels"] * (accepts_kwargs or "out_channels" in parameters)]
    return MODELS.build({**dict.fromkeys(names, channels), **cfg})


def build_plugins(
    plugins: Sequence[dict] | None, stage: int, num_stages: int, channels: int
) -> nn.Sequential:
    """Builds the plugins that follow one stage.

    Args:
        plugins: Dicts of `cfg` and, optionally, `stages` (one boolean per stage), as in ResNet.
        stage: Zero-based index of the stage.
        num_stages: The required length of each `stages`.
        channels: Number of channels that the stage outputs.

    Returns:
        The plugins in order; empty if the stage has none.

    Raises:
        ConfigError: If a plugin lacks `cfg`, has another key, or has `stages` of the wrong length.
    """
    layers = OrderedDict()
    for index, plugin in enumerate(plugins or ()):
        stages = plugin.get("stages") or [True] * num_stages
        if "cfg" not in plugin or set(plugin) - {"cfg", "stages"} or len(stages) != num_stages:
            raise ConfigError(
                f"The plugin {dict(plugin)} needs `cfg`, and may have `stages`, with {num_stages} "
                "entries. It takes no `position`: it runs after the stage."
            )
        if stages[stage]:
            cfg = dict(plugin["cfg"], type=get_registered_class(plugin["cfg"]))
            postfix = cfg.pop("postfix", index or "")
            name, layer = build_plugin_layer({"in_channels": channels, **cfg}, postfix)
            layers[name] = layer
    return nn.Sequential(layers)
