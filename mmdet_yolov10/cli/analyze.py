"""Repeat the paper's analyses: each prints a table and saves it, with a plot."""

import argparse
from pathlib import Path

from torch import nn

from yolov10_runtime.cli.arguments import WEIGHTS_HELP, get_provided_arguments
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.io.output_directory import get_output_directory, get_source_identity

from ..analysis import alignment, complexity, design, rank
from ..config.derived import get_inference_model_config
from ..config.files import is_config, load_config
from ..config.resolve import apply_settings
from ..models.build import build_model, get_trusted_model_config, load_detector
from ..weights import read_checkpoint
from .common import CONFIG_FLAGS


def run(args: argparse.Namespace) -> None:
    """Runs the analysis that `args.analysis` names."""
    if args.analysis == "design":
        args.work_dir = args.work_dir or "work_dirs/design"
        cfg = apply_settings(
            args.config, args.cfg_options, **get_provided_arguments(args, *CONFIG_FLAGS, "epochs")
        )
        cfg.work_dir = args.work_dir
        print(design.search_design(cfg, args.tolerance))
    else:
        source = [get_source_identity(name) for name in (*args.subject, getattr(args, "data", ""))]
        with get_output_directory(args.work_dir).stage_report(source) as directory:
            print(_write_report(args, directory))
    print(f"The table and the plot are in {args.work_dir}.")


def _write_report(args: argparse.Namespace, directory: Path) -> str:
    """Writes an analysis to `directory`, and returns its table as text."""
    if args.analysis == "complexity":
        models = {Path(name).stem: _load_model([name]) for name in args.subject}
        return complexity.write_report(models, args.imgsz, args.device, directory)
    if is_config(args.subject[-1]):
        raise ConfigError(f"{args.analysis} needs trained weights: {WEIGHTS_HELP}.")
    if args.analysis == "rank":
        return rank.write_report(_load_model(args.subject), directory)
    checkpoint = read_checkpoint(args.subject[-1])
    data = alignment.load_letterboxed_dataset(args.data, args.split, checkpoint, args.imgsz)
    return alignment.write_report(_load_model(args.subject), data, directory)


def _load_model(subject: list[str]) -> nn.Module:
    """Builds the model for [config], [weights] or [config, weights]."""
    if len(subject) == 1 and is_config(subject[0]):
        return build_model(load_config(subject[0]).model).eval()
    if is_config(subject[0]):
        checkpoint = read_checkpoint(subject[1])
        return load_detector(
            checkpoint, get_inference_model_config(subject[0], checkpoint, assigners=True)
        )
    checkpoint = read_checkpoint(subject[0])
    return load_detector(checkpoint, get_trusted_model_config(checkpoint, assigners=True))
