"""Train a detector."""

import argparse

from mmengine.dist import is_main_process

from .. import api
from .common import format_command_line, get_runner_flags


def run(args: argparse.Namespace) -> None:
    """Train with the parsed `args`, and print the commands that use the best checkpoint."""
    result = api.train(args.config, **get_runner_flags(args))
    if not (result.best and is_main_process()):
        return
    predict_arguments = ("IMAGES", "--out-dir", result.work_dir / "predicted")
    export_arguments = ("--format", "onnx", "--out", result.work_dir / "model.onnx")
    print(f"Checkpoints and plots are in {result.work_dir}. Next:")
    print(" ", format_command_line("predict", result.best, *predict_arguments))
    print(" ", format_command_line("export", result.best, *export_arguments))
