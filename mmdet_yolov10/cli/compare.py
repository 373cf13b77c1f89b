"""The compare command."""

import argparse

from yolov10_runtime.cli.arguments import get_provided_arguments
from yolov10_runtime.options import list_option_names

from .. import api
from ..evaluation.comparison import format_comparison


def run(args: argparse.Namespace) -> None:
    """Compares the two models that the parsed arguments `args` name, and prints the table."""
    flags = get_provided_arguments(args, *list_option_names("compare"))
    comparison = api.compare(args.a, args.b, **flags)
    print(f"A: {args.a}\nB: {args.b}\n{format_comparison(comparison)}")
    print(f"{len(comparison.changed_images):,} images changed; they are listed in {args.work_dir}.")
