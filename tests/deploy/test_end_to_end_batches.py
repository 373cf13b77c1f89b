"""The batch dimension of an end-to-end export."""

import numpy as np
import onnx
import pytest

from mmdet_yolov10 import YOLOv10Inferencer, export
from tests.support.common import load_onnx_graph


def export_end_to_end(weights, path, **options):
    export(weights, format="onnx", out=path, imgsz=128, end_to_end=True, max_det=5, **options)
    graph = onnx.load(path).graph
    dims = [value.type.tensor_type.shape.dim[0] for value in (*graph.input, *graph.output)]
    return {dim.dim_param or dim.dim_value for dim in dims}


@pytest.mark.parametrize("tile", [None, 320])
def test_dynamic_export_takes_any_batch(tile, n_weights, photo, tmp_path):
    path = tmp_path / "model.onnx"
    assert export_end_to_end(n_weights, path, dynamic=True, tile=tile) == {"batch"}
    run_graph = load_onnx_graph(path)
    images = np.stack([photo[100:401, left : left + 333] for left in (0, 150, 300)])
    boxes, scores, *_ = run_graph(images)
    assert boxes.shape == (3, 5, 4) and not np.allclose(boxes[0], boxes[1])
    for index, image in enumerate(images):
        expected_boxes, expected_scores, *_ = run_graph(image[None])
        assert scores[index] == pytest.approx(expected_scores[0], rel=1e-4)
        assert boxes[index] == pytest.approx(expected_boxes[0], abs=0.01)
    assert len(YOLOv10Inferencer(path)(list(images))["predictions"]) == 3


def test_fixed_batch_size_applies_with_tile(seeded_n, tmp_path):
    assert export_end_to_end(seeded_n, tmp_path / "model.onnx", batch_size=2, tile=96) == {2}
