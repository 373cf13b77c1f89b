import json

import numpy as np
import pytest

from mmdet_yolov10 import compare, evaluate, export
from mmdet_yolov10.evaluation.bootstrap import compute_resampled_ap, draw_image_counts
from mmdet_yolov10.evaluation.coco_ap import evaluate_coco
from mmdet_yolov10.evaluation.comparison import (
    ModelResults,
    compare_results,
    format_comparison,
    join_results,
)
from mmdet_yolov10.evaluation.matching import match_image
from mmdet_yolov10.evaluation.records import GroundTruth
from tests.support.common import generate_boxes, run_command
from yolov10_runtime.errors import DataError
from yolov10_runtime.postprocess.selection import Detections


def generate_images(seed, jitter, count=30, data_seed=0):
    """Returns matched images of three classes, whose objects depend on `data_seed` only."""
    data, model, images = np.random.default_rng(data_seed), np.random.default_rng(seed), []
    for index in range(count):
        boxes, labels = generate_boxes(data, 5, 200, 200), data.integers(3, size=5)
        objects = GroundTruth(boxes, labels, data.random(5) < 0.1, np.full(5, 100.0))
        jittered = boxes + model.normal(0, jitter, (5, 4)) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        boxes = np.vstack([jittered, generate_boxes(model, 5, 200, 200)])
        scores = model.random(10) * np.repeat([1, 0.6], 5)
        detections = Detections(boxes, scores, np.tile(labels, 2)).sort_by_score()
        images.append(match_image(detections, objects, index, str(index)))
    return images


@pytest.mark.parametrize("seed", range(4))
def test_resampled_ap_equals_coco_ap_of_repeated_images(seed):
    images, counts = generate_images(seed, 0.06, data_seed=seed), draw_image_counts(30, 3)
    for actual, column in zip(compute_resampled_ap(images, 3, counts).T, counts.T):
        repeated = [image for image, count in zip(images, column) for _ in range(count)]
        expected = evaluate_coco(repeated, 3).precision[..., 0].mean((0, 1))
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_interval_covers_no_difference_between_equally_good_models():
    covered_count = 0
    for seed in range(20):
        a, b = (generate_images(2 * seed + side, 0.06, data_seed=seed + 99) for side in (0, 1))
        low, high = compare_results(*(ModelResults("xyz", m) for m in (a, b))).overall.interval
        covered_count += low < 0 < high
    assert covered_count >= 17


def test_classes_are_matched_by_name():
    a = ModelResults(["x", "y", "old"], generate_images(0, 0.1))
    b = ModelResults(["X", "y", "new"], generate_images(1, 0.02))
    comparison = compare_results(a, b)
    rows = comparison.per_class
    assert list(rows) == ["x", "y", "old", "new"] and rows["old"].b is rows["new"].a is None
    assert comparison.overall.a == pytest.approx((rows["x"].a + rows["y"].a) / 2)
    assert 0 < rows["x"].interval[0] < rows["x"].difference < rows["x"].interval[1]
    assert "(shared)" in (text := format_comparison(comparison)) and "B is better" in text


def test_only_images_that_both_models_held_out_are_used():
    images = generate_images(0, 0.1)
    a, b, c = (ModelResults("xyz", part) for part in (images[:20], images[10:], images[20:]))
    for model in join_results([a], [b]):
        assert [image.image_id for image in model.images] == list(range(10, 20))
    with pytest.raises(DataError, match="no common image"):
        join_results([a], [c])


def test_checkpoint_and_export_are_compared(learned, learned_data, tmp_path, capsys):
    small = export(learned.best, out=tmp_path / "small.onnx", imgsz=32)
    flags = dict(data=learned_data, work_dir=tmp_path / "out")
    comparison = compare(learned.best, small, **flags)
    expected = evaluate(small, data=learned_data, work_dir=tmp_path)["coco/bbox_mAP"]
    assert comparison.overall.b == pytest.approx(expected) and comparison.overall.interval[1] < 0
    _, errors_a, errors_b = comparison.changed_images[0]
    assert errors_b > errors_a and (tmp_path / "out/changed_images.jpg").is_file()
    capsys.readouterr()
    arguments = ("--data", learned_data, "--work-dir", tmp_path / "out")
    assert run_command("compare", learned.best, learned.best, *arguments) == 0
    assert "Neither is better" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/comparison.json").read_text())["overall"]["difference"] == 0
    assert not (tmp_path / "out/changed_images.jpg").exists()
    assert (tmp_path / "out/earlier/1/changed_images.jpg").is_file()
