"""Writes OpenVINO IR: a body up to class logits and features, and each level's box tower."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolov10_runtime.backends.info import METADATA_KEY, ModelInfo
from yolov10_runtime.extras import import_extra

from .graphs import InferenceModel
from .quantization import quantize_model
from .to_onnx import build_dense_onnx
from .tracing import trace_split_graphs


def write_openvino(
    network: InferenceModel,
    info: ModelInfo,
    file: Path,
    fp16: bool,
    calibration: Sequence[np.ndarray],
) -> None:
    """Converts `network` to OpenVINO IR. Raises OSError if a file cannot be written.

    Args:
        network: the model.
        info: stored as metadata. Unless its `form` is 'split', one dense graph is written.
        file: the body's .xml path. The other files are written beside it.
        fp16: stores the weights in fp16.
        calibration: letterboxed images for INT8 quantisation of the body; empty for none.
    """
    openvino = import_extra("openvino")
    if info.form == "split":
        graphs = trace_split_graphs(network)
    else:
        graphs = [build_dense_onnx(network, info, False, info.dynamic).SerializeToString()]
    # Unlike reading, converting makes SiLU one operation. NNCF would otherwise quantise inside it,
    # which keeps it from fusing with its convolution.
    body, *towers = (openvino.convert_model(io.BytesIO(graph)) for graph in graphs)
    if calibration:
        body = quantize_model(body, calibration, info)
    body.set_rt_info(info.to_json(), METADATA_KEY)
    for model, path in zip([*towers, body], [*info.get_tower_files(file), file]):
        _save_model(model, path, fp16)


def _save_model(model: Any, file: Path, fp16: bool) -> None:
    try:
        import_extra("openvino").save_model(model, file, compress_to_fp16=fp16)
    except RuntimeError as error:  # it reports a failed write without the errno
        reason = str(error).strip().splitlines()[-1]
        raise OSError(f"OpenVINO reports {reason!r}; the disk may be full") from None
