"""The mmdet command."""

import argparse
import importlib.util
import multiprocessing
import runpy
import sys
from pathlib import Path

import mmdet

from yolov10_runtime.errors import ConfigError


def run(args: argparse.Namespace) -> None:
    """Runs the MMDetection script `args.script` as `__main__`, with the plugin imported."""
    tools = Path(mmdet.__file__).parent / ".mim" / "tools"
    shipped = (
        path for path in sorted(tools.rglob("*.py")) if args.script in (path.stem, path.name)
    )
    script = next(shipped, Path(args.script))
    if not script.is_file():
        raise ConfigError(f"{args.script} is neither a file nor a script in {tools}.")
    sys.argv = [str(script), *args.arguments]
    if sys.platform == "linux":
        # Python 3.14's default, the fork server, would import the script without the plugin.
        multiprocessing.set_start_method("fork", force=True)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if not module or importlib.util.find_spec(module):
            raise
        raise ConfigError(
            f"{script.name} needs the package {module}, which is not installed."
        ) from None
