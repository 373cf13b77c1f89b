"""Reads any supported weights file as a `Checkpoint`."""

import copy
import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError, safe_open
from torch import Tensor

from yolov10_runtime.errors import WeightsError, format_truncated_list
from yolov10_runtime.media.urls import redact_urls

from ..utils.read_cache import read_once
from .checkpoint import Checkpoint
from .hub import resolve_weights_file
from .official import convert_from_official, is_official
from .unpickle import InertObject, load_pickle


def read_checkpoint(source: str | Path) -> Checkpoint:
    """Reads weights onto the CPU, without executing any code in the file.

    Args:
        source: A path, URL or hub name. The file may be a checkpoint of this package or of
            MMDetection, an official or Ultralytics YOLOv10 file, or a bare state dict.

    Returns:
        The checkpoint. Official tensor names are converted to this package's.

    Raises:
        WeightsError: If the file is missing, corrupt or unsafe, or contains no tensors.
    """
    if re.match(r"(?!https?:)[\w-]+://", str(source)):  # MMEngine's, such as torchvision://
        content = CheckpointLoader.load_checkpoint(str(source), "cpu")
    else:
        content = read_file(resolve_weights_file(source))
    source = redact_urls(str(source))
    if isinstance(content, Mapping) and "state_dict" not in content:
        content = dict(state_dict=content)
    state = content["state_dict"] if isinstance(content, Mapping) else None
    if not isinstance(state, Mapping) or not any(isinstance(t, Tensor) for t in state.values()):
        raise WeightsError(f"{source} contains no tensors.")
    if unsupported := [name for name, value in state.items() if isinstance(value, InertObject)]:
        raise WeightsError(
            f"{source} contains {format_truncated_list(unsupported)} as non-tensor objects."
        )
    return Checkpoint(source, dict(content))


def read_file(path: Path, map_location: Any = "cpu") -> Any:
    """Returns a file's content, which is converted only if it is an official YOLOv10.

    Inside a `cache_reads` block, each file is parsed once and its tensors are shared.

    Args:
        path: A safetensors file or a pickle.
        map_location: As for `torch.load`.
    """
    status = path.stat()
    key = ("weights", path.resolve(), status.st_size, status.st_mtime_ns, str(map_location))
    return _copy_containers(read_once(key, lambda: _parse_file(path, map_location)))


def _copy_containers(value: Any) -> Any:
    """Copies nested dicts and lists, which hooks and MMEngine modify. Tensors are shared."""
    if type(value) is list:
        return [_copy_containers(item) for item in value]
    if type(value) in (dict, OrderedDict):
        value = copy.copy(value)  # keeps a state dict's _metadata
        value.update({key: _copy_containers(item) for key, item in value.items()})
    return value


def _parse_file(path: Path, map_location: Any) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors:
        return _read_safetensors(path)
    content = load_pickle(path, map_location)
    if isinstance(content, InertObject):
        return _read_module(content, {}, path)
    if isinstance(content, Mapping):
        for key in ("ema", "model"):
            if isinstance(content.get(key), InertObject):
                return _read_module(content[key], content.get("train_args") or {}, path)
        if is_official(content):
            return convert_from_official(content, str(path))
    return content


def _read_safetensors(path: Path) -> Any:
    try:
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        if not is_official(state):
            return state
        names, config = json.loads(metadata.get("names", "null")), path.with_name("config.json")
        if names is None and config.is_file():
            names = json.loads(config.read_bytes()).get("names")
    except (SafetensorError, ValueError) as error:
        raise WeightsError(f"{path} or its config.json cannot be read: {error}.") from None
    return convert_from_official(state, str(path), names)


def _read_module(module: InertObject, train_args: Any, path: Path) -> dict[str, Any]:
    layers = dict(_iter_modules(module))
    state = {
        prefix + name: tensor
        for prefix, layer in layers.items()
        for group in ("_parameters", "_buffers")
        for name, tensor in layer.state.get(group, {}).items()
        if isinstance(tensor, Tensor)
    }
    if not is_official(state):
        raise WeightsError(
            f"{path} contains a pickled {module.pickled_as}, which is not a YOLOv10."
        )
    imgsz = train_args.get("imgsz") if isinstance(train_args, Mapping) else None
    imgsz = -(-imgsz // 32) * 32 if isinstance(imgsz, int) else None
    activations = {
        prefix: layer.pickled_as.rpartition(".")[2]
        for prefix, layer in layers.items()
        if prefix.endswith(".act.")
    }
    if unsupported := set(activations.values()) - {"SiLU", "Identity"}:
        raise WeightsError(
            f"{path} was trained with {format_truncated_list(unsupported)}; YOLOv10 has SiLU."
        )
    linear_sppf = activations.get("model.9.cv1.act.") == "Identity"
    content = convert_from_official(state, str(path), module.state.get("names"), imgsz, linear_sppf)
    # Ultralytics stores False on the head when it validates the one-to-many branch with NMS.
    head = layers.get("model.23.")
    content["meta"]["selected_with_nms"] = bool(head and head.state.get("_end2end") is False)
    return content


def _iter_modules(module: InertObject, prefix: str = "") -> Iterator[tuple[str, InertObject]]:
    if prefix.count(".") > 12:
        raise WeightsError("The weights file nests its layers deeper than any YOLOv10.")
    if isinstance(module.state, dict):
        yield prefix, module
        for name, child in module.state.get("_modules", {}).items():
            if isinstance(child, InertObject):
                yield from _iter_modules(child, f"{prefix}{name}.")
