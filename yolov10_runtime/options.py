"""Declares each setting once. Flags, API keywords, shorthand and range checks derive from it.

This module imports only the standard library, so that --help responds at once.
"""

# _declare returns a dataclasses.field.
# ruff: noqa: RUF009

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from .choices import BACKENDS, DATASET_FORMATS, FORMATS, LAYOUTS, PADDINGS, PRECISIONS

type PathLike = str | os.PathLike[str]

WEIGHTS_HELP = "a checkpoint, an official or Ultralytics file, or a hub name such as yolov10s"
DATASET_HELP = "a dataset directory, or its data.yaml, COCO JSON or CVAT XML file"
_POSITIVE = (1, math.inf)


@dataclass(frozen=True)
class OptionSpec:
    """The declaration of one setting.

    Attributes:
        tasks: The commands and analyses that take the setting.
        help: Its --help text. Without one, --help omits the flag.
        type: Parses the flag's text. `bool` declares a flag without a value.
        bounds: The inclusive (minimum, maximum) of a number.
        keywords: The strings that are accepted in place of a number, such as "auto".
        is_shorthand: Whether a config may set it as a top-level key.
        is_negatable: Whether a `bool` flag has a --no- form.
        argparse_options: Further keywords for `ArgumentParser.add_argument`.
    """

    tasks: Sequence[str]
    help: str | None
    type: Callable[[str], Any] = str
    bounds: tuple[float, float] | None = None
    keywords: Sequence[str] = ()
    is_shorthand: bool = False
    is_negatable: bool = False
    argparse_options: dict[str, Any] = field(default_factory=dict)


def _declare(tasks: str, help: str | None, *args: Any, **kwargs: Any) -> Any:
    """Returns a field of `Options`. Keywords that `OptionSpec` lacks go to argparse."""
    known = {item.name: kwargs.pop(item.name) for item in fields(OptionSpec) if item.name in kwargs}
    known["argparse_options"] = kwargs
    spec = OptionSpec(tasks.split(), help, *args, **known)
    return field(default=None, metadata=dict(spec=spec))


def _parse_line(text: str) -> list[float]:
    x1, y1, x2, y2 = map(float, text.split(","))
    return [x1, y1, x2, y2]


@dataclass(frozen=True)
class Options:
    """The settings of one job. None means that the caller did not set the field."""

    # fmt: off
    data: PathLike | Sequence[PathLike] | None = _declare(
        "train test compare design export alignment",
        f"{DATASET_HELP}; repeat it to train or test on several; export calibrates INT8 on it",
        is_shorthand=True)
    imgsz: int | None = _declare(
        "train test compare design predict export check_data alignment complexity",
        "long side of the network input, in pixels (default: 640, or that of trained weights)",
        int, _POSITIVE, is_shorthand=True)
    epochs: int | None = _declare(
        "train design", "number of epochs", int, _POSITIVE, is_shorthand=True)
    batch_size: int | Literal["auto"] | None = _declare(
        "train test compare design predict export",
        "images per device and step; train, test and design also take auto",
        int, _POSITIVE, keywords=["auto"], is_shorthand=True)
    amp: bool | str | None = _declare(
        "train test compare", "use mixed precision", bool, is_shorthand=True, is_negatable=True)
    weights: PathLike | None = _declare(
        "train test", f"initial weights: {WEIGHTS_HELP}", is_shorthand=True)
    keep_classes: bool | None = _declare(
        "train", "keep detecting the initial weights' classes, and add those of the data",
        bool, is_shorthand=True, is_negatable=True)
    flip: bool | float | None = _declare(
        "train", "flip training images horizontally", bool, is_shorthand=True, is_negatable=True)
    tile: int | Literal["auto", "off"] | None = _declare(
        "train test compare predict export",
        "tile side in source pixels: images are scaled by imgsz / tile; off disables tiling",
        int, keywords=["auto", "off"], is_shorthand=True)

    seed: int | None = _declare("train test design", "random seed", int, (0, 2**32 - 1))
    work_dir: PathLike | None = _declare(
        "train test compare design check_data rank alignment complexity",
        "output directory (default: below work_dirs/)")
    device: str | int | Sequence[str | int] | None = _declare(
        "train test compare predict complexity",
        "cpu, cuda or cuda:1; train and test also take several GPUs, as in 0,1,2,3")
    launcher: str | None = _declare(
        "train test", "launcher of a distributed job", choices=["none", "pytorch", "slurm", "mpi"],
        default="none")
    local_rank: int | None = _declare("train test", None, int, (0, math.inf))
    verbose: bool | None = _declare("train test", "print MMEngine's full log", bool)
    cuda_graphs: bool | None = _declare(
        "train predict", "replay CUDA graphs (default: on a GPU)", bool, is_negatable=True)
    patience: int | None = _declare(
        "train", "stop after this many epochs without improvement; 0 never stops",
        int, (0, math.inf))
    resume: bool | PathLike | None = _declare(
        "train", "resume from this checkpoint (default: the latest in --work-dir)",
        nargs="?", const="auto")
    tolerance: float | None = _declare(
        "design", "acceptable AP loss, in points", float, (-100, 100), default=0.0)

    split: str | None = _declare(
        "test compare alignment", "val (the default), test, train or all")
    tta: bool | None = _declare("test", "use test-time augmentation", bool)
    nms: bool | None = _declare(
        "test predict export", "use the one-to-many branch, which needs NMS", bool)
    backend: str | None = _declare(
        "test compare predict", "inference backend", choices=BACKENDS)
    show_dir: PathLike | None = _declare(
        "test", "draw ground truth and detections into this directory")
    out: PathLike | None = _declare("test", "also save the detections as MMDetection's .pkl")

    config: Any = _declare("predict export", "the model's config, if it has custom components")
    max_det: int | None = _declare(
        "predict export", "maximum detections per image (default: the checkpoint's, or 300)",
        int, (1, 2**31 - 1))
    raw: bool | None = _declare(
        "predict export",
        "predict: add no margin and keep duplicate boxes; export: output every anchor, no TopK",
        bool)

    out_dir: PathLike | None = _declare(
        "predict", "output directory", default="work_dirs/predictions")
    save_txt: bool | None = _declare("predict", "also write YOLO text files", bool)
    save_dataset: str | None = _declare(
        "predict", "also write the images with model labels to OUT_DIR/dataset, for correction",
        choices=DATASET_FORMATS)
    no_save_vis: bool | None = _declare("predict", "write no annotated images or videos", bool)
    no_tags: bool | None = _declare("predict", "draw boxes without class names", bool)
    show: bool | None = _declare("predict", "show the results in a window; q quits", bool)
    track: bool | None = _declare("predict", "track and count objects, and write MOT text", bool)
    line: Sequence[float] | None = _declare(
        "predict", "track objects, and count those that cross this line", _parse_line,
        metavar="X1,Y1,X2,Y2")
    vid_stride: int | None = _declare(
        "predict", "process every Nth video frame", int, _POSITIVE, default=1)
    score_thr: float | Literal["best"] | None = _declare(
        "predict", "score threshold (default: 0.25); best is the one with the best validation F1",
        float, keywords=["best"])
    classes: Sequence[str | int] | None = _declare(
        "predict", "keep only these classes, by name or index", nargs="+")
    padding: str | None = _declare("predict", "letterbox padding mode", choices=PADDINGS)
    nms_iou: float | None = _declare(
        "predict", "IoU threshold of NMS (default: 0.7)", float, (0, 1))
    precision: str | None = _declare("predict", "inference precision", choices=PRECISIONS)
    threads: int | None = _declare("predict", "number of CPU threads", int, (1, 1024))

    format: str | None = _declare("export", "model format", choices=FORMATS, default="onnx")
    layout: str | None = _declare(
        "export", "official: the authors' ONNX interface, one output of (batch, 300, 6)",
        choices=LAYOUTS)
    dynamic: bool | None = _declare("export", "accept any batch size, height and width", bool)
    end_to_end: bool | None = _declare(
        "export", "include the letterbox: ONNX from a uint8 image to boxes in its pixels", bool)
    fp16: bool | None = _declare("export", "use float16 weights", bool)
    int8: bool | None = _declare("export", "quantize to INT8; needs --data", bool)
    # fmt: on


OPTION_SPECS: dict[str, OptionSpec] = {item.name: item.metadata["spec"] for item in fields(Options)}
SHORTHAND = tuple(name for name, spec in OPTION_SPECS.items() if spec.is_shorthand)


def list_option_names(task: str) -> list[str]:
    """Returns the fields of `Options` that `task`, such as "train", takes."""
    return [name for name, spec in OPTION_SPECS.items() if task in spec.tasks]
