"""Builds the argument parser from `Options`. It runs before anything heavy is imported."""

from argparse import (
    REMAINDER,
    SUPPRESS,
    Action,
    ArgumentError,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
)
from functools import partial
from typing import Any, NoReturn

from ..media.urls import redact_urls
from ..options import DATASET_HELP, OPTION_SPECS, WEIGHTS_HELP, OptionSpec, list_option_names
from ..version import __version__

_MODEL_HELP = f"{WEIGHTS_HELP}; or an exported model"
_SUBJECT_HELP = f"{WEIGHTS_HELP}; preceded by a config if the weights describe no model"


class _RedactingParser(ArgumentParser):
    """Removes credentials from the URLs that an error message quotes."""

    def error(self, message: str) -> NoReturn:
        super().error(redact_urls(message))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Joins export's `--imgsz H W`. With `nargs="+"`, it would consume the weights too."""
        if self.prog.endswith("export") and "--imgsz" in args:
            start = (args := list(args)).index("--imgsz") + 1
            if all(value.isdigit() for value in args[start : start + 2]):
                args[start : start + 2] = [" ".join(args[start : start + 2])]
        return super().parse_known_args(args, namespace)


class _StoreDataset(Action):
    """Stores --data as a path, or as a list of paths if it is repeated."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option_string: Any = None
    ) -> None:
        previous = namespace.data
        if previous is not None and parser.prog.endswith(("export", "alignment")):
            raise ArgumentError(self, f"takes one dataset here, got {previous} and {values}.")
        paths = [previous] if isinstance(previous, str) else previous
        namespace.data = [*paths, values] if paths else values


def _validate_key_value(text: str) -> str:
    if "=" not in text:
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return text


def _parse_size(text: str) -> int | tuple[int, ...]:
    if not (sides := text.split()) or not all(map(str.isdecimal, sides)):
        raise ArgumentTypeError(f"invalid value {text!r}; see --help")
    return tuple(map(int, sides)) if len(sides) > 1 else int(text)


def _parse_value(spec: OptionSpec, text: str) -> Any:
    try:
        return text if text in spec.keywords else spec.type(text)
    except ValueError:
        raise ArgumentTypeError(f"invalid value {text!r}; see --help") from None


def _add_task(subparsers: Any, task: str, description: str, **overrides: dict | None) -> Any:
    """Adds a task's parser and flags. `overrides` are argparse keywords by option; None omits."""
    parser = subparsers.add_parser(task, help=description, description=description)
    for name in list_option_names(task):
        if (override := overrides.get(name, {})) is None:
            continue
        spec, flags = OPTION_SPECS[name], [f"--{name.replace('_', '-')}"]
        keywords = dict(spec.argparse_options, help=spec.help or SUPPRESS) | override
        if spec.type is bool:
            keywords["action"] = BooleanOptionalAction if spec.is_negatable else "store_true"
        elif name == "data":
            keywords["action"] = _StoreDataset
        else:
            keywords.setdefault("type", partial(_parse_value, spec))
        if name == "local_rank":
            flags.append("--local_rank")  # torch.distributed.launch has passed both spellings
        parser.add_argument(*flags, **keywords)
    if task in ("train", "test", "design"):
        parser.add_argument(
            "--cfg-options",
            nargs="+",
            action="extend",
            type=_validate_key_value,
            metavar="KEY=VALUE",
            help="override config keys, such as optim_wrapper.optimizer.lr=0.001",
        )
    return parser


def _add_analyses(analyses: Any) -> None:
    add_task = partial(_add_task, analyses, work_dir=dict(default="work_dirs/analysis"))
    parser = add_task("rank", "intrinsic rank of each stage")
    parser.add_argument("subject", nargs="+", help=_SUBJECT_HELP)
    overrides: dict[str, dict] = dict(data=dict(required=True), split=dict(default="val"))
    parser = add_task("alignment", "agreement of the two branches' assignments", **overrides)
    parser.add_argument("subject", nargs="+", help=_SUBJECT_HELP)
    overrides = dict(imgsz=dict(default=640), device=dict(default="cpu"))
    parser = add_task("complexity", "parameters, FLOPs and latency", **overrides)
    parser.add_argument("subject", nargs="+", help="configs or weights")
    parser = _add_task(analyses, "design", "rank-guided search for the stages that get CIBs")
    parser.add_argument("config", help="a config file, or the name of a shipped config")


def build_parser() -> ArgumentParser:
    """Returns the parser of `mmdet-yolov10`, which stores the subcommand's name in `command`."""
    parser = _RedactingParser("mmdet-yolov10", description="YOLOv10 for MMDetection.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    add_task = partial(_add_task, commands)

    add = add_task("train", "Train a detector.").add_argument
    add("config", help="a config file, or the name of a shipped config such as yolov10_n_coco")

    description = "Evaluate a detector: print COCO AP and write metrics.json."
    add = add_task("test", description, weights=None).add_argument
    add("config", nargs="?", help="needed only for custom components")
    add("checkpoint", nargs="?", help=_MODEL_HELP)
    add("--config", dest="named_config", metavar="CONFIG", help="same as the config argument")

    description = "Score two models on the same images, with confidence intervals."
    data, work_dir = dict(required=True), dict(default="work_dirs/compare")
    add = add_task("compare", description, data=data, work_dir=work_dir).add_argument
    add("a", help=f"the baseline: {_MODEL_HELP}")
    add("b", help="the candidate")

    description = "Detect objects in images, directories, videos and streams."
    batch_size = dict(type=int, help="default: 16 at 640 pixels on a GPU, and 1 on a CPU")
    add = add_task("predict", description, batch_size=batch_size).add_argument
    add("weights", help=_MODEL_HELP)
    add("source", nargs="+", help="images, videos, directories, globs, a camera index or URLs")

    description = "Export weights to ONNX or OpenVINO."
    batch_size = dict(type=int, help="batch size of a fixed-size graph (default: 1)")
    imgsz = dict(type=_parse_size, metavar="SIDE | H W", help="the input's side, or a rectangle")
    add = add_task("export", description, batch_size=batch_size, imgsz=imgsz).add_argument
    add("weights", help=WEIGHTS_HELP)
    add("--out", required=True, help="a .onnx file; for OpenVINO, a directory or a .xml file")

    description = "Convert weights to a checkpoint, or to a state dict with the official names."
    add = add_task("convert", description).add_argument
    add("source", help=WEIGHTS_HELP)
    add("out", help="a .pth file; with --to official, also a .safetensors file")
    add("--to", choices=["mmdet", "official"], default="mmdet", help="output format")
    add("--pad-classes", action="store_true", help="add unused classes if the widths need them")

    description = "Check a dataset, and draw its labels and augmented samples."
    work_dir = dict(default="work_dirs/check_data")
    add = add_task("check_data", description, work_dir=work_dir).add_argument
    add("path", nargs="?", help=f"{DATASET_HELP} (default: the config's)")
    add("--config", default="yolov10_n_finetune", help="the config whose augmentation is drawn")

    description = "Run an analysis from the paper: print a table, and save it with a plot."
    _add_analyses(add_task("analyze", description).add_subparsers(required=True, dest="analysis"))

    add = add_task("mmdet", "Run an MMDetection script with this plugin imported.").add_argument
    add("script", help="its name, such as confusion_matrix, or its path")
    add("arguments", nargs=REMAINDER, help="the script's arguments")
    return parser


def get_provided_arguments(args: Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the arguments `names` that are not None, by name."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
