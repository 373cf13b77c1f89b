"""The `mmdet-yolov10` command. Each of tools/*.py runs one of its subcommands."""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ..errors import ConfigError, UserError
from ..extras import describe_opencv_error
from ..lazy_import import import_training_module
from ..ranges import validate_ranges
from .arguments import build_parser


def _import_command(command: str) -> Any:
    """Returns the module whose `run` executes `command`."""
    # Imports make millions of long-lived objects, which the collector would scan repeatedly.
    is_first_import = "numpy" not in sys.modules and gc.isenabled()
    if is_first_import:
        gc.disable()
    try:
        if command == "predict":
            return import_module(".predict", __package__)
        return import_training_module("cli")
    except ImportError as error:
        if error.name != "cv2":
            raise
        raise ConfigError(describe_opencv_error(error)) from None
    finally:
        if is_first_import:
            gc.freeze()
            gc.enable()
            # Frozen objects are never freed, and nanobind reports those of Triton as leaks.
            atexit.register(gc.unfreeze)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand. A UserError or OSError is printed as one line, without a traceback.

    Args:
        argv: The arguments after the program name; by default, those of the process.

    Returns:
        The exit status: 0 on success, 1 after an error, and 130 after Ctrl-C.
    """
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # class and file names may not be encodable
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        validate_ranges(vars(args), automatic=["batch_size"])
        return _import_command(args.command).run(args)
    except (UserError, OSError) as error:
        # A loader worker's error arrives with its traceback in the message.
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
