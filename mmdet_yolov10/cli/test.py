"""The test command."""

import argparse

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.options import WEIGHTS_HELP

from .. import api
from ..config.files import is_config
from .common import get_runner_flags


def run(args: argparse.Namespace) -> None:
    """Evaluates the model that the parsed arguments `args` name."""
    config, weights = args.config, args.checkpoint
    if config and not weights and not is_config(config):
        config, weights = None, config
    cfg_options = args.cfg_options or {}
    if not (weights := weights or cfg_options.get("weights") or cfg_options.get("load_from")):
        raise ConfigError(f"Give the weights to evaluate: {WEIGHTS_HELP}.")
    api.evaluate(weights, config=config or args.named_config, **get_runner_flags(args))
