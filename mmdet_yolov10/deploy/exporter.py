"""Exports a model, and verifies it against PyTorch before publishing its files."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from yolov10_runtime.backends import GRAPH_BACKENDS, Backend, BackendOptions, select_onnx_backend
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.backends.parity import create_probe_image, validate_parity
from yolov10_runtime.choices import FORMATS, LAYOUTS
from yolov10_runtime.errors import ConfigError, OutputError
from yolov10_runtime.extras import import_extra
from yolov10_runtime.geometry.tiles import compute_max_detections
from yolov10_runtime.io.output_directory import get_output_directory, get_source_identity
from yolov10_runtime.ranges import validate_ranges

from .graphs import InferenceModel
from .pytorch import TorchBackend
from .quantization import load_calibration_images, quantize_model, validate_recall
from .to_onnx import add_metadata, build_dense_onnx
from .to_openvino import write_openvino
from .two_scale import ScalingReference


@dataclass(frozen=True)
class ExportOptions:
    format: str = "onnx"
    imgsz: int | Sequence[int] | None = None
    batch_size: int = 1
    dynamic: bool = False
    fp16: bool = False
    int8: bool = False
    data: str | None = None
    raw: bool = False
    nms: bool = False
    max_det: int | None = None
    config: Any = None
    end_to_end: bool = False
    tile: int | str | None = None
    layout: str = "default"


def export_model(weights: str | Path, out: str | Path, options: ExportOptions) -> str:
    """Exports a model. Nothing is written unless it matches PyTorch.

    Args:
        weights: a checkpoint, a hub name or a URL.
        out: a .onnx file; for OpenVINO, a .xml file or a directory.
        options: the format and the graph's settings.

    Returns:
        The result of the verification, as a clause for a message.

    Raises:
        ConfigError: if the options conflict.
        OutputError: if `out` cannot be written, or would overwrite another file.
        WeightsError: if the weights cannot be loaded, or the verification fails.
    """
    target = _resolve_output_file(Path(out), options)
    outputs, source = get_output_directory(target.parent), get_source_identity(weights)
    outputs.validate_writable([target.name], source)
    import_extra("onnx")
    backend_name = _select_backend(options)
    import_extra(backend_name)
    network = InferenceModel(weights, "one2many" if options.nms else None, options.config)
    info = _build_export_info(network.info, options)
    calibration = load_calibration_images(options.data, info) if options.data else []
    existing_parent = next(
        directory for directory in target.absolute().parents if directory.is_dir()
    )
    with tempfile.TemporaryDirectory(dir=existing_parent, prefix=".") as temporary:
        staged_file = Path(temporary, target.name)
        try:
            _write_graphs(network, info, staged_file, options, calibration)
        except OSError as error:
            raise OutputError(f"Cannot write {target}: {error.strerror or error}.") from None
        backend = GRAPH_BACKENDS[backend_name](staged_file, BackendOptions(precision="fp32"))
        reference: Backend = TorchBackend(network, torch.device("cpu"), BackendOptions())
        if info.letterboxes and info.tile:
            reference = ScalingReference(reference, info, keeps_suppressed=not calibration)
        if calibration:
            check_summary = validate_recall(backend, reference, calibration)
        else:
            sizes = [info.input_shape, *[(info.stride, 2 * info.stride)] * info.dynamic]
            images = [create_probe_image(*size) for size in sizes]
            # OpenCV rounds the reference's scaled image to 8 bits.
            is_rounded = options.fp16 or isinstance(reference, ScalingReference)
            validate_parity(backend, reference, images, 2e-2 if is_rounded else 1e-3)
            check_summary = "it agrees with PyTorch"
        if info.form == "official" and info.tile:
            check_summary += f". Other consumers must scale images by {info.imgsz} / {info.tile}"
        del backend  # it may hold the files open
        outputs.publish(Path(temporary), source)
    return check_summary


def _select_backend(options: ExportOptions) -> str:
    """Returns the name of the backend that verifies the export."""
    if options.format == "openvino":
        return "openvino"
    # NNCF calibrates an ONNX graph with ONNX Runtime only.
    return "onnxruntime" if options.int8 else select_onnx_backend()


def _resolve_output_file(out: Path, options: ExportOptions) -> Path:
    """Validates `options`, and returns the path of the export's main file."""
    if options.format not in FORMATS:
        raise ConfigError(f"The format is {options.format!r}; use one of {FORMATS}.")
    if options.int8 != bool(options.data):
        raise ConfigError("--int8 and --data must be given together: INT8 needs calibration data.")
    if options.int8 and options.fp16:
        raise ConfigError("Choose one of --fp16 and --int8.")
    validate_ranges(vars(options))
    if options.end_to_end and (options.format != "onnx" or options.raw or options.nms):
        raise ConfigError("--end-to-end is for --format onnx, without --raw and --nms.")
    if options.layout not in LAYOUTS:
        raise ConfigError(f"The layout is {options.layout!r}; use one of {LAYOUTS}.")
    is_other_form = options.format != "onnx" or options.raw or options.nms or options.end_to_end
    if options.layout == "official" and is_other_form:
        raise ConfigError("--layout official is ONNX, without --raw, --nms and --end-to-end.")
    if options.format == "onnx":
        if out.suffix != ".onnx":
            raise ConfigError(f"--out is {out}; an ONNX file's name must end in .onnx.")
        return out
    if out.suffix != ".xml" and out.is_file():
        raise ConfigError(f"--out is the file {out}; OpenVINO needs a directory or a .xml name.")
    return out if out.suffix == ".xml" else out / "model.xml"


def _build_export_info(info: ModelInfo, options: ExportOptions) -> ModelInfo:
    """Returns the model's metadata with the export's input and output format."""
    sides: Any = options.imgsz if isinstance(options.imgsz, list | tuple) else [options.imgsz] * 2
    if len(sides) != 2:
        raise ConfigError(f"imgsz takes one side, or a height and a width; got {options.imgsz}.")
    sides = [info.resolve_imgsz(side) for side in sides]
    info = replace(info, imgsz=max(sides), tile=info.resolve_tile(options.tile, max(sides)))
    if sides[0] != sides[1]:
        is_split = options.format == "openvino" and not options.raw
        if is_split or options.dynamic or options.end_to_end or info.tile:
            raise ConfigError(
                "--imgsz H W fixes the input, so it excludes --dynamic, --end-to-end, tiles (use "
                "--tile off), and OpenVINO without --raw."
            )
        info = replace(info, rectangle=sides)
    if options.layout == "official" and info.branch != "one2one":
        raise ConfigError("--layout official needs a model with a one-to-one branch.")
    if info.has_masks and options.layout == "official":
        raise ConfigError("--layout official has no tensors for masks; use the default layout.")
    if info.has_masks and options.end_to_end and info.tile and info.whole_image_pass:
        raise ConfigError(
            "--end-to-end cannot hold the masks of both the tile scale and the whole-image pass. "
            "Export without it, or with --tile off."
        )
    if options.format == "openvino" and not options.raw:
        return info
    is_raw = options.raw or info.branch == "one2many"  # NMS runs on the host
    # An end-to-end graph takes any size anyway. Its network does so only at a fixed scale.
    dynamic = bool(info.tile) if options.end_to_end else options.dynamic
    default_max_det = info.default_max_det
    if dynamic and info.tile:
        default_max_det = compute_max_detections((2000, 2000), default_max_det)
    return replace(
        info,
        letterboxes=options.end_to_end,
        form="raw" if is_raw else "official" if options.layout == "official" else "end_to_end",
        dynamic=dynamic,
        batch_size=1 if options.dynamic else options.batch_size,
        max_det=None if is_raw else options.max_det or default_max_det,
    )


def _write_graphs(
    network: InferenceModel,
    info: ModelInfo,
    file: Path,
    options: ExportOptions,
    calibration: list[np.ndarray],
) -> None:
    if options.format == "openvino":
        write_openvino(network, info, file, options.fp16, calibration)
        return
    model = build_dense_onnx(network, info, options.fp16, options.dynamic)
    if calibration:
        model = quantize_model(model, calibration, info)
    # The graph scales images itself, so its metadata tells callers to use a scale of 1.
    add_metadata(model, replace(info, tile=info.imgsz) if info.letterboxes and info.tile else info)
    file.write_bytes(model.SerializeToString())
