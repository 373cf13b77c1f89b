"""Helpers of the commands that run a config."""

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from yolov10_runtime.cli.arguments import get_provided_arguments
from yolov10_runtime.options import list_option_names

CONFIG_FLAGS = ("data", "imgsz", "batch_size", "seed", "work_dir")


def get_runner_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords for `train` or `evaluate`, and exports --local-rank as LOCAL_RANK."""
    flags = get_provided_arguments(args, *list_option_names(args.command), "cfg_options")
    if "local_rank" in flags:
        os.environ.setdefault("LOCAL_RANK", str(flags.pop("local_rank")))
    return flags


def format_command_line(command: str, *arguments: object) -> str:
    """Returns a shell command that runs `command` by the same entry point as this process."""
    script = Path(sys.argv[0]).with_name(f"{command}.py")
    is_tool = script.parent.name == "tools" and script.is_file()
    program = ["python", str(script)] if is_tool else ["mmdet-yolov10", command]
    return shlex.join([*program, *map(str, arguments)])
