"""The checkpoint format: MMEngine's layout, plus a description of the model as plain data."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from torch import Tensor

from yolov10_runtime.errors import WeightsError
from yolov10_runtime.io.files import atomic_write
from yolov10_runtime.media.pixel_scaling import LEGACY_PIXEL_SCALING, PIXEL_SCALING

from ..utils.config_tree import get_dataset_configs, is_type, iter_config_dicts, parse_dumped_config

# 2 added `tile`; 3 added `whole_image_pass`, `pixel_scaling` and `split`; 4 added the mask head.
FORMAT_VERSION = 4
# Some Ultralytics 8.4 releases build SPPF without its first activation. No tensor shows that, so
# it is recorded under this key in the backbone's state dict metadata.
LINEAR_SPPF = "linear_sppf"
StateDict = Mapping[str, Tensor]


@dataclass
class Checkpoint:
    """A checkpoint's content, with accessors that handle every format version.

    Attributes:
        source: The path, hub name or URL that it was read from, for messages.
        content: The stored dict, with `state_dict` and usually `meta`.

    Raises:
        WeightsError: If the format version is newer than FORMAT_VERSION.
    """

    source: str
    content: dict[str, Any]

    def __post_init__(self) -> None:
        version = self._description.get("format_version", FORMAT_VERSION)
        if version not in range(1, FORMAT_VERSION + 1):
            raise WeightsError(
                f"{self.source} has checkpoint format {version}, and this mmdet_yolov10 reads "
                f"up to {FORMAT_VERSION}. Upgrade the package."
            )

    @property
    def meta(self) -> dict[str, Any]:
        return self.content.get("meta") or {}

    @property
    def _description(self) -> dict[str, Any]:
        return self.meta.get("yolov10", {})

    @property
    def state_dict(self) -> OrderedDict[str, Tensor]:
        """The weights, in a new dict, so that a caller may drop or replace entries."""
        stored = self.content["state_dict"]
        return rename_keys(stored, (name.removeprefix("module.") for name in stored))

    @property
    def model(self) -> dict[str, Any] | None:
        """The stored model config, or None. It is untrusted: see `get_trusted_model_config`."""
        model = self._description.get("model")
        # Earlier versions recorded a linear SPPF in the state dict's metadata only.
        if (
            isinstance(model, dict)
            and is_type(model.get("backbone"), "YOLOv10Backbone")
            and self.linear_sppf
        ):
            return dict(model, backbone=dict(model["backbone"], linear_sppf=True))
        return model

    @property
    def linear_sppf(self) -> bool | None:
        """Whether the backbone's SPPF was trained without its first activation; None if unknown."""
        metadata = getattr(self.content.get("state_dict"), "_metadata", {})
        return metadata.get("backbone", {}).get(LINEAR_SPPF)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The class names in label order, or None if they are not stored."""
        names = (self.meta.get("dataset_meta") or {}).get("classes")
        return tuple(names) if names else None

    @property
    def class_groups(self) -> list[int] | None:
        """Each class's group index in a DualAssignHead, or None if all share their towers."""
        nodes = iter_config_dicts(self.model)
        return next((node["class_groups"] for node in nodes if "class_groups" in node), None)

    @property
    def num_classes(self) -> int | None:
        """The number of class names, or else the stored config's `num_classes`, or None."""
        configured = (
            node["num_classes"] for node in iter_config_dicts(self.model) if "num_classes" in node
        )
        return len(self.classes) if self.classes else next(configured, None)

    @property
    def imgsz(self) -> int | None:
        """The side of the network input in pixels, or None if it is not stored."""
        return self._description.get("imgsz")

    @property
    def tile(self) -> int | None:
        """Tile side in source pixels, or None if untiled; images are scaled by imgsz / tile."""
        return self._description.get("tile")

    @property
    def whole_image_pass(self) -> bool:
        """Whether the model was trained on whole images as well as on tiles."""
        return self._description.get("whole_image_pass", False)

    @property
    def pixel_scaling(self) -> int:
        """The version of the conversion to 8-bit BGR; the current one for third-party weights."""
        default = LEGACY_PIXEL_SCALING if self._description else PIXEL_SCALING
        return self._description.get("pixel_scaling", default)

    @property
    def config(self) -> Config | None:
        """The untrusted config of the run that saved it, parsed without execution, or None."""
        return parse_dumped_config(self.meta.get("cfg"))

    @property
    def split(self) -> Any:
        """The fields of `SplitRecord` as a dict, or None."""
        if "split" in self._description:
            return self._description["split"]
        # Version 0.2 recorded the held-out images in its config. Version 0.1 had `flags` there.
        stored = self.config
        if not stored:
            return None
        key = next((node.get("held_out") for node in get_dataset_configs(stored, "train")), None)
        key = key if isinstance(key, str) else "by name" if "flags" in stored else None
        return dict(held_out=key) if key else None

    @property
    def best_score_thr(self) -> float | None:
        """The score threshold with the best F1, if these weights were validated."""
        return self.meta.get("best_score_thr")

    @property
    def selected_with_nms(self) -> bool:
        """Whether another trainer validated these weights on the one-to-many branch, with NMS."""
        return self.meta.get("selected_with_nms", False)

    def validate_resumable(self, classes: Sequence[str] | None) -> None:
        """Raises WeightsError if the optimiser state is missing or `classes` differ."""
        if "optimizer" not in self.content or "message_hub" not in self.content:
            raise WeightsError(
                f"{self.source} has no optimiser state. Resume from an epoch_N.pth, "
                "or start a new run from this file with --weights."
            )
        if classes and self.classes not in (None, tuple(classes)):
            raise WeightsError(
                f"{self.source} was trained on other classes than this dataset has. "
                "Start a new run from it with --weights."
            )


def rename_keys(state: StateDict, names: Iterable[str | None]) -> OrderedDict[str, Tensor]:
    """Returns `state` and its metadata under `names`, one per tensor; None drops a tensor."""
    result = OrderedDict((name, tensor) for name, tensor in zip(names, state.values()) if name)
    vars(result)["_metadata"] = getattr(state, "_metadata", {})
    return result


def convert_to_plain_data(value: Any) -> Any:
    """Returns `value` as dicts, lists, tuples and scalars, which `weights_only` loading accepts."""
    if isinstance(value, Mapping):
        return {key: convert_to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(convert_to_plain_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return os.fspath(value) if isinstance(value, Path) else getattr(value, "__name__", str(value))


def build_metadata(
    model: Mapping,
    classes: Sequence[str] | None,
    imgsz: int | None,
    tile: int | None = None,
    *,
    whole_image_pass: bool = False,
    pixel_scaling: int = PIXEL_SCALING,
    split: Any = None,
) -> dict[str, Any]:
    """Builds the entries of a checkpoint's `meta` that describe its model.

    Args:
        model: The model config.
        classes: The class names in label order, or None.
        imgsz: The side of the network input in pixels.
        tile: Tile side in source pixels, or None if the model is not tiled.
        whole_image_pass: Whether the model was trained on whole images as well as on tiles.
        pixel_scaling: The version of the conversion to 8-bit BGR.
        split: The fields of `SplitRecord`, or None.

    Returns:
        A dict with the keys `yolov10` and `dataset_meta`.
    """
    return dict(
        yolov10=dict(
            format_version=FORMAT_VERSION,
            model=convert_to_plain_data(model),
            imgsz=imgsz,
            tile=tile,
            whole_image_pass=whole_image_pass,
            pixel_scaling=pixel_scaling,
            split=convert_to_plain_data(split),
        ),
        dataset_meta=dict(classes=tuple(classes)) if classes else {},
    )


def save_checkpoint(content: Mapping[str, Any], path: str | Path) -> None:
    """Writes `content` to `path` atomically with `torch.save`; raises WeightsError on failure."""
    with report_write_errors(path), atomic_write(path) as file:
        torch.save(content, file)


@contextmanager
def report_write_errors(path: str | Path) -> Iterator[None]:
    """Converts an error inside the block to a WeightsError that names the checkpoint `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch's zip writer masks the OSError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise WeightsError(
            f"{path} could not be written ({cause}). Earlier checkpoints are intact."
        ) from None
