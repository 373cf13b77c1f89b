"""The export command."""

import argparse

from yolov10_runtime.cli.arguments import get_provided_arguments
from yolov10_runtime.options import list_option_names

from .. import api


def run(args: argparse.Namespace) -> None:
    """Exports the weights that the parsed arguments `args` name."""
    flags = get_provided_arguments(args, *list_option_names("export"))
    api.export(args.weights, out=args.out, **flags)
