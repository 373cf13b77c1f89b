"""Reads, converts and validates weights. Tensors and plain data only: no model is imported."""

from . import mmengine_loader
from .checkpoint import Checkpoint, build_metadata, convert_to_plain_data, save_checkpoint
from .matching import load_strictly, match_state_dict, remap_state_dict_keys, select_prefix
from .official import convert_to_official
from .reader import read_checkpoint

mmengine_loader.install()

__all__ = [
    "Checkpoint",
    "build_metadata",
    "convert_to_official",
    "convert_to_plain_data",
    "load_strictly",
    "match_state_dict",
    "read_checkpoint",
    "remap_state_dict_keys",
    "save_checkpoint",
    "select_prefix",
]
