"""Routes MMEngine's checkpoint loading through the allow-list reader.

MMEngine cannot read its own checkpoints, since `torch.load` defaults to `weights_only=True`. This
also lets `load_from` and `init_detector` accept the official weights.
"""

from typing import Any

from mmengine.runner import checkpoint

from .hub import download_weights, resolve_weights_file
from .reader import read_file


def _load_file(filename: str, map_location: Any = None) -> Any:
    return read_file(resolve_weights_file(filename), map_location)


def _load_url(url: str, model_dir: Any = None, map_location: Any = None, **kwargs: Any) -> Any:
    return read_file(download_weights(url), map_location)


def install() -> None:
    """Replaces MMEngine's loaders for local paths and for URLs."""
    checkpoint.CheckpointLoader.register_scheme("", _load_file, force=True)
    # http(s)://, torchvision:// and open-mmlab:// all end in load_url.
    vars(checkpoint)["load_url"] = _load_url
