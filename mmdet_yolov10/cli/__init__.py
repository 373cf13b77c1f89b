"""The commands that need the training stack. yolov10_runtime.cli.arguments declares their flags."""

import argparse

import torch.distributed as dist
from mmengine.config import DictAction

from yolov10_runtime.cli.command import main

from . import analyze, check_data, compare, convert, export, mmdet, test, train

__all__ = ["main", "run"]
_COMMANDS = {
    m.__name__.rpartition(".")[2]: m
    for m in (train, test, compare, export, convert, check_data, analyze, mmdet)
}


def run(args: argparse.Namespace) -> int:
    """Runs the subcommand `args.command`, and returns the exit status 0."""
    if assignments := getattr(args, "cfg_options", None):
        args.cfg_options = None
        DictAction([], "cfg_options")(argparse.ArgumentParser(), args, assignments)
    _COMMANDS[args.command].run(args)
    # Only after success: NCCL would wait here for ranks that are waiting for this one.
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
    return 0
