import csv
import json
import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from mmdet_yolov10 import evaluate
from mmdet_yolov10.cli import main
from mmdet_yolov10.evaluation import YOLOv10Metric
from mmdet_yolov10.evaluation.error_analysis import diagnosis
from mmdet_yolov10.evaluation.error_analysis.classification import (
    ErrorType,
    classify_errors,
    count_confusions,
)
from mmdet_yolov10.evaluation.error_analysis.costs import compute_error_costs
from mmdet_yolov10.evaluation.error_analysis.diagnosis import DIAGNOSIS_FILES, write_diagnosis
from mmdet_yolov10.evaluation.error_analysis.label_issues import rank_label_issues
from mmdet_yolov10.evaluation.matching import build_match_table, match_image
from mmdet_yolov10.evaluation.operating_point import count_detections
from mmdet_yolov10.evaluation.plots.reports import plot_report
from mmdet_yolov10.evaluation.records import build_ground_truth, extract_detections
from mmdet_yolov10.evaluation.trend import describe_trend
from tests.support.common import build_scored_sample, compute_metrics, generate_boxes


def create_box(index, shift=0):
    return [50 * index + shift, 0, 50 * index + shift + 20, 20]


def create_instances(*labels):
    return [dict(bbox=create_box(index), bbox_label=label) for index, label in enumerate(labels)]


def match_samples(*samples):
    return build_match_table(
        [match_image(extract_detections(s), build_ground_truth(s["instances"])) for s in samples]
    )


def compute_costs(table, threshold):
    return compute_error_costs(table, classify_errors(table, threshold), threshold)


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def evaluate_samples(samples, classes):
    metric = YOLOv10Metric()
    metric.keep_images = True
    compute_metrics(samples, classes, metric)
    return metric


def diagnose_samples(samples, classes, directory):
    metric = evaluate_samples(samples, classes)
    return write_diagnosis(build_match_table(metric.images), metric.report, directory)


@pytest.fixture
def drawn_error_types(monkeypatch):
    """The error types of each image that is passed to `draw_worst_images`."""
    types = []

    def record_types(table, errors, images, *_):
        types.extend(list(map(ErrorType, errors.types[errors.images == i])) for i in images)

    monkeypatch.setattr(diagnosis, "draw_worst_images", record_types)
    return types


# Beside true positives on two objects of class 0 and one of class 1: the other objects' labels,
# the false positives, and the expected cost in AP50.
ERROR_CASES = {
    ErrorType.MISSED: ([0, 0], [], 0.25),
    ErrorType.BACKGROUND: ([], [(create_box(7), 0.9, 0)], 1 / 6),
    ErrorType.WRONG_CLASS: ([1], [(create_box(3), 0.7, 0)], 100 / 303),  # at 101 recall levels
    ErrorType.POOR_BOX: ([1], [(create_box(3, 10), 0.7, 1)], 0.25),
    ErrorType.REPEATED: ([], [(create_box(0, 1), 0.7, 0)], 1 / 12),
}


@pytest.mark.parametrize("error_type", ERROR_CASES, ids=lambda error_type: error_type.name)
def test_each_error_type_is_classified_and_has_its_cost(error_type, tmp_path):
    labels, false_positives, cost = ERROR_CASES[error_type]
    true_positives = [(create_box(0), 0.8, 0), (create_box(1), 0.6, 0), (create_box(2), 0.8, 1)]
    sample = build_scored_sample(
        *zip(*true_positives, *false_positives), create_instances(0, 0, 1, *labels)
    )
    expected = {**dict.fromkeys(ErrorType, 0), error_type: cost}
    assert compute_costs(match_samples(sample), 0.05) == pytest.approx(expected, abs=0.003)
    assert set(classify_errors(match_samples(sample), 0.05).types) == {error_type}
    summary = diagnose_samples([sample], "ab", tmp_path)
    assert f"largest cost is '{error_type.display_name}'" in summary
    assert max(map(len, summary.splitlines())) <= 120


def test_low_scoring_boxes_of_another_class_leave_an_object_missed(tmp_path):
    """An undertrained model puts a box of some class, at some score, on every object."""
    boxes, scores = [create_box(index) for index in range(4)], [0.8, 0.8, 0.004, 0.003]
    sample = build_scored_sample(boxes, scores, [0, 1, 1, 0], create_instances(0, 1, 0, 1))
    summary = diagnose_samples([sample], "ab", tmp_path)
    assert "largest cost is 'missed': 49.5 points" in summary and "wrong class 0.0" in summary
    assert ": 2 missed." in summary


@pytest.mark.parametrize(
    ("other_score", "error_type", "expected_confusion"),
    [
        (0.9, ErrorType.WRONG_CLASS, [[0, 1, 1], [2, 0, 1]]),
        (0.7, ErrorType.REPEATED, [[0, 0, 1], [2, 1, 1]]),
    ],
)
def test_only_the_best_box_on_an_object_has_the_wrong_class(
    other_score, error_type, expected_confusion
):
    table = match_samples(
        build_scored_sample([create_box(0)] * 2, [0.8, other_score], [0, 1], create_instances(0))
    )
    assert classify_errors(table, 0.5).types.tolist() == [error_type]
    assert count_confusions(table, 2, 0.5) == expected_confusion


def create_noisy_sample(generator):
    boxes, labels = generate_boxes(generator, 12, 200, 200, 60), generator.integers(3, size=12)
    instances = [
        dict(bbox=box, bbox_label=label, ignore_flag=int(generator.random() < 0.1))
        for box, label in zip(boxes.tolist(), labels.tolist())
    ]
    indices = generator.integers(12, size=30)
    is_relabelled = generator.random(30) < 0.3
    predicted = np.where(is_relabelled, generator.integers(3, size=30), labels[indices])
    shifted = boxes[indices] + generator.normal(0, 4, (30, 1))
    return build_scored_sample(shifted, generator.random(30) ** 3, predicted, instances)


@pytest.mark.parametrize("seed", range(4))
def test_summary_confusion_matrix_and_worst_images_agree(seed, tmp_path, drawn_error_types):
    generator = np.random.default_rng(seed)
    metric = evaluate_samples([create_noisy_sample(generator) for _ in range(12)], "abc")
    summary = write_diagnosis(build_match_table(metric.images), metric.report, tmp_path)
    listed = re.findall(r"(\d+) ([a-z ]+)[,.]", summary.partition("Errors at score")[2])
    counts = Counter(error_type.display_name for types in drawn_error_types for error_type in types)
    assert {name: int(count) for count, name in listed} == counts
    matrix = np.zeros((4, 4), int)
    for actual, predicted, count in metric.report["confusion"]:
        matrix[actual, predicted] = count
    assert matrix[:3, :3].sum() - matrix.trace() == counts["wrong class"] > 0
    assert matrix[:3].sum(1).tolist() == [row["objects"] for row in metric.report["per_class"]]
    assert any(f"'{error_type.display_name}'" in summary for error_type in drawn_error_types[0])

    # Where every object is missed, correcting that gains all that AP50 lacks.
    expected = 1 - metric.report["metrics"]["bbox_mAP_50"]
    assert compute_costs(build_match_table(metric.images), 1)[ErrorType.MISSED] == pytest.approx(
        expected, abs=1e-6
    )


def test_worst_images_show_the_costly_error_of_a_rare_class(tmp_path, drawn_error_types):
    boxes = [create_box(index) for index in range(8)]
    common = build_scored_sample(boxes, [0.8] * 8, [0] * 8, create_instances(*[0] * 10))
    rare = build_scored_sample([create_box(0)], [0.9], [0], create_instances(1))
    summary = diagnose_samples([common] * 12 + [rare], "ab", tmp_path)
    assert "largest cost is 'wrong class'" in summary
    assert drawn_error_types[0] == [ErrorType.WRONG_CLASS]


def test_a_latin_1_file_name_is_escaped(tmp_path):
    Image.new("RGB", (400, 40)).save(path := tmp_path / os.fsdecode(b"caf\xe9.png"))
    boxes = [create_box(0), create_box(3)]
    sample = build_scored_sample(boxes, [0.8, 0.9], [0, 0], create_instances(0))
    metric = evaluate_samples([dict(sample, img_path=str(path))], "a")
    plot_report(metric.report, tmp_path)
    write_diagnosis(build_match_table(metric.images), metric.report, tmp_path)
    for name in ("images.csv", "suspect_labels.csv"):
        assert read_csv(tmp_path / name)[0]["image"].endswith("caf\\udce9.png")


def test_csv_files_list_images_suspects_and_classes(tmp_path):
    Image.new("RGB", (400, 40)).save(path := tmp_path / "=bad.png")
    crowd = dict(bbox=[295, 0, 400, 40], bbox_label=0, ignore_flag=1)
    boxes = list(map(create_box, [0, 1, 2, 4, 4, 6], [0, 0, 12, 0, 1, 0]))
    scores, instances = [0.9, 0.95, 0.8, 0.85, 0.7, 0.9], [*create_instances(0, 1, 0, 0), crowd]
    bad = build_scored_sample(boxes, scores, [0] * 6, instances)
    good = build_scored_sample(boxes[:2], [0.405, 0.605], [0, 1], create_instances(0, 1))
    samples = [dict(good, img_path="good.png"), dict(bad, img_path=str(path))]
    metric = evaluate_samples(samples, ["=a", "b"])
    plot_report(metric.report, tmp_path)
    write_diagnosis(build_match_table(metric.images), metric.report, tmp_path)
    assert all((tmp_path / name).is_file() for name in DIAGNOSIS_FILES)
    images = [list(row.values()) for row in read_csv(tmp_path / "images.csv")]
    assert images == [[str(path), "1", "4", "3"], ["good.png", "2", "0", "0"]]
    columns = ("problem", "found", "x1", "label", "label_x1")
    assert [[row[c] for c in columns] for row in read_csv(tmp_path / "suspect_labels.csv")] == [
        ["other class", "'=a", "50.0", "b", "50.0"],
        ["no label", "'=a", "200.0", "", ""],
        ["box far off", "'=a", "112.0", "'=a", "100.0"],
    ]
    columns = ("precision", "recall", "best_threshold")
    per_class = [[float(row[c]) for c in columns] for row in read_csv(tmp_path / "per_class.csv")]
    assert np.allclose(per_class, [[1 / 3, 0.5, 0.21], [1, 0.5, 0.31]])


@pytest.mark.parametrize("count", [0, 1])
def test_there_are_no_suspects_without_false_positives(count, tmp_path):
    sample = build_scored_sample(
        [create_box(0)] * count, [0.9] * count, [0] * count, create_instances(0)
    )
    metric = evaluate_samples([sample], "a")
    plot_report(metric.report, tmp_path)
    summary = write_diagnosis(build_match_table(metric.images), metric.report, tmp_path)
    assert read_csv(tmp_path / "suspect_labels.csv") == []
    assert all((tmp_path / name).is_file() for name in DIAGNOSIS_FILES)
    assert summary.startswith("No single error" if count else "The largest cost is 'missed': 100")


def test_equal_boxes_are_one_suspect_in_each_image():
    sample = build_scored_sample([create_box(0), create_box(0, 1)], [0.9, 0.8], [0, 1], [])
    issues, _ = rank_label_issues(match_samples(sample, sample), 0.5)
    assert (issues.images.tolist(), issues.detections.tolist()) == ([0, 1], [0, 2])


@pytest.mark.parametrize("seed", range(3))
def test_a_crowded_image_has_the_same_errors_in_chunks(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    boxes, labels = generate_boxes(generator, 700, 4000, 4000, 60), generator.integers(2, size=700)
    instances = [
        dict(bbox=b, bbox_label=label) for b, label in zip(boxes.tolist(), labels.tolist())
    ]
    shifted = boxes.repeat(2, 0) + generator.normal(0, 6, (1400, 1))
    predicted = labels.repeat(2) ^ (generator.random(1400) < 0.1)
    sample = build_scored_sample(shifted, generator.random(1400), predicted, instances)
    errors = classify_errors(table := match_samples(sample), 0.3)
    true_positives, detections, _ = (counts.sum(0) for counts in count_detections(table, 2))
    assert (table.matched_scores > 0.3).sum() == true_positives[29]
    assert (errors.types != ErrorType.MISSED).sum() == detections[29] - true_positives[29]
    assert set(errors.types) == set(ErrorType)
    monkeypatch.setattr("mmdet_yolov10.evaluation.matching._CHUNK_SIZE", 10**6)
    np.testing.assert_array_equal(errors, classify_errors(match_samples(sample), 0.3))


def create_history(scores, losses=None):
    losses = np.linspace(5, 1, len(scores)) if losses is None else losses
    rows = zip(losses, scores)
    return {epoch: {"loss": loss, "coco/bbox_mAP": ap} for epoch, (loss, ap) in enumerate(rows, 1)}


def test_trend_reports_undertraining_and_overfitting():
    epochs, noise = np.arange(1, 101), np.random.default_rng(0).normal(0, 0.01, 100)
    plateau = 0.6 * np.minimum(epochs / 30, 1) + noise
    assert describe_trend(create_history(plateau), "epoch") is None
    assert "still improving" in describe_trend(create_history(0.004 * epochs + noise), "epoch")
    assert "from 20.0 to 30.0" in describe_trend(create_history([0.05, 0.2, 0.3]), "epoch")
    falling = plateau - 0.002 * np.maximum(epochs - 30, 0)
    assert "overfitted" in describe_trend(create_history(falling), "epoch")
    assert describe_trend(create_history(falling, epochs), "epoch") is None  # it diverged
    assert (
        describe_trend(create_history([0.1, 0.5]), "epoch") is describe_trend({}, "epoch") is None
    )


def test_injected_label_errors_rank_first_among_suspects(learned, tmp_path):
    data = shutil.copytree(learned.work_dir.parent / "data", tmp_path / "data")
    content = json.loads((file := next(data.rglob("*train*.json"))).read_text())
    names = {image["id"]: image["file_name"] for image in content["images"]}
    corrupted = list({entry["image_id"]: entry for entry in content["annotations"]}.values())[:20]
    ids = [category["id"] for category in content["categories"]]
    for removed, changed in zip(corrupted[:10], corrupted[10:]):
        content["annotations"].remove(removed)
        changed["category_id"] = ids[ids.index(changed["category_id"]) - 1]
    file.write_text(json.dumps(content))
    evaluate(learned.best, data=data, split="train", work_dir=tmp_path / "scores")
    rows = read_csv(tmp_path / "scores/test_plots/suspect_labels.csv")[:30]
    problems = ["no label"] * 10 + ["other class"] * 10
    is_listed = [
        any(r["image"].endswith(names[entry["image_id"]]) and r["problem"] == problem for r in rows)
        for entry, problem in zip(corrupted, problems)
    ]
    assert sum(is_listed) >= 14


def test_mmdetection_analysis_scripts_run(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["mmdet-yolov10"])
    flags = ["--data", str(shapes), "--imgsz", "64", "--work-dir", "run"]
    options = ["--cfg-options", "load_from=None", "default_hooks.report.plots=False"]
    assert not main(["train", "yolov10_n_finetune", "--epochs", "1", *flags, *options])
    assert not main(["test", "run/best.pth", *flags, "--out", "out.pkl", *options[::2]])
    config = "run/yolov10_n_finetune.py"
    assert not main(["mmdet", "confusion_matrix", config, "out.pkl", "matrix"])
    assert not main(["mmdet", "analyze_results.py", config, "out.pkl", "results", "--topk", "1"])
    assert not main(["mmdet", "browse_dataset", config, "--output-dir", "samples", "--not-show"])
    patterns = ("matrix/*.png", "results/bad/*", "results/good/*", "samples/*")
    assert [len(list(tmp_path.glob(pattern))) for pattern in patterns] == [1, 1, 1, 8]
    assert main(["mmdet", "no_such_script"]) == 1
