"""MMDetection's detectors do not tell their backbone how its input is normalised."""

from typing import Any

BIND_METHOD = "bind_yolov10_preprocessor"


def install() -> None:
    """Makes a BaseModel pass its data preprocessor to each new submodule that has BIND_METHOD."""
    from mmengine.model import BaseModel
    from torch import nn

    def set_attribute(model: BaseModel, name: str, value: Any) -> None:
        super(BaseModel, model).__setattr__(name, value)
        if isinstance(value, nn.Module) and getattr(model, "data_preprocessor", None) is not None:
            for module in value.modules():
                if hasattr(type(module), BIND_METHOD):
                    getattr(module, BIND_METHOD)(model.data_preprocessor)

    BaseModel.__setattr__ = set_attribute
