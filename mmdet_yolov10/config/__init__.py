"""Turns a config, its shorthand, flags and `cfg_options` into an ordinary MMEngine config."""

from .files import config_path
from .resolve import resolve
from .runner import YOLOv10Runner

__all__ = ["YOLOv10Runner", "config_path", "resolve"]
