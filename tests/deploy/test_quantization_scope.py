"""INT8's ignore patterns match module attribute names, so a rename must not outdate them."""

import re
from dataclasses import replace

import onnx
import pytest

from mmdet_yolov10.deploy.graphs import InferenceModel
from mmdet_yolov10.deploy.quantization import IGNORED_NODE_PATTERNS
from mmdet_yolov10.deploy.to_onnx import build_dense_onnx
from mmdet_yolov10.deploy.tracing import trace_split_graphs

# Operators that the network has only in its attention, its decoding and its letterbox.
FLOAT_OPERATORS = {"MatMul", "Softmax", "TopK", "GatherElements", "Floor", "Ceil"}


@pytest.mark.parametrize(
    ("fields", "expected_scopes"),
    [
        pytest.param(None, {"attention"}, id="split"),
        pytest.param({}, {"attention", "decode"}, id="dense"),
        pytest.param(dict(letterboxes=True), set(IGNORED_NODE_PATTERNS), id="end to end"),
        pytest.param(
            dict(letterboxes=True, tile=128, whole_image_pass=True, dynamic=True),
            set(IGNORED_NODE_PATTERNS),
            id="two scales",
        ),
    ],
)
def test_ignore_patterns_match_the_float_nodes_only(fields, expected_scopes, seeded_n):
    network = InferenceModel(seeded_n)
    if fields is None:
        model = onnx.load_from_string(trace_split_graphs(network)[0])
    else:
        info = replace(network.info, imgsz=64, form="end_to_end", dynamic=False, max_det=5)
        model = build_dense_onnx(network, replace(info, **fields), False, False)
    matched_scopes = set()
    for node in model.graph.node:
        scopes = {s for s, pattern in IGNORED_NODE_PATTERNS.items() if re.match(pattern, node.name)}
        matched_scopes |= scopes
        if node.op_type == "Conv":
            assert not scopes, node.name
        elif node.op_type in FLOAT_OPERATORS:
            assert scopes, node.name
    assert matched_scopes == expected_scopes
