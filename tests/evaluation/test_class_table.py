import pytest
from rich.cells import cell_len

from mmdet_yolov10 import evaluate
from mmdet_yolov10.evaluation import YOLOv10Metric
from mmdet_yolov10.evaluation.class_table import MAX_CONSOLE_CLASSES, format_class_table
from tests.support.common import build_scored_sample, compute_metrics


def create_report(classes, object_labels, detection_count):
    """Evaluates exact detections of the first `detection_count` objects."""
    boxes = [[10 * index, 0, 10 * index + 8, 8] for index in range(len(object_labels))]
    instances = [dict(bbox=box, bbox_label=label) for box, label in zip(boxes, object_labels)]
    detections = (column[:detection_count] for column in (boxes, [0.9] * len(boxes), object_labels))
    metric = YOLOv10Metric()
    compute_metrics([build_scored_sample(*detections, instances)], classes, metric)
    return metric.report


def split_rows(text):
    return [line.split() for line in text.splitlines()]


def test_classes_with_objects_and_their_total_have_a_row():
    assert split_rows(format_class_table(create_report("abc", [0, 2, 2, 2], 1)))[:4] == [
        ["class", "objects", "AP", "AP50", "precision", "recall"],
        ["a", "1", "100.00", "100.00", "100.00", "100.00"],
        ["c", "3", "0.00", "0.00", "-", "0.00"],
        ["(all)", "4", "50.00", "50.00", "100.00", "25.00"],
    ]


def test_precision_is_undefined_without_detections():
    rows = split_rows(format_class_table(create_report("ab", [0, 1], 0)))
    assert rows[3] == ["(all)", "2", "0.00", "0.00", "-", "0.00"]


def test_one_class_has_one_row():
    text = format_class_table(create_report("a", [0], 1))
    assert [row[0] for row in split_rows(text)[:3]] == ["class", "a", "Images:"]
    assert "small 100.00, medium -, large -" in text


def test_of_1200_classes_those_with_most_objects_are_listed():
    report = create_report([f"c{label}" for label in range(1200)], [*range(1200), 1199], 5)
    text = format_class_table(report, MAX_CONSOLE_CLASSES)
    assert [row[:2] for row in split_rows(text)[80:82]] == [["c1199", "2"], ["(all)", "1,201"]]
    assert "80 of 1,200 classes" in text
    assert split_rows(format_class_table(report))[1201][0] == "(all)"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("[bold]a", "[bold]a"), ("\x1b[2Ja\nb", "\\x1b[2Ja\\nb"), ("蓝" * 99, "蓝" * 33 + "...")],
)
def test_class_names_are_literal_and_fit_120_columns(name, expected):
    lines = format_class_table(create_report([name, "b"], [0, 1], 2)).splitlines()
    assert lines[1].split()[0] == expected
    assert cell_len(lines[0]) == cell_len(lines[1]) == cell_len(lines[2])
    assert max(map(cell_len, lines)) <= 120


def test_evaluate_prints_its_ap_once_in_points(learned, tmp_path, capsys):
    metrics = evaluate(learned.best, data=learned.work_dir.parent / "data", work_dir=tmp_path)
    output = capsys.readouterr().out
    [total] = [row for row in split_rows(output) if row[:1] == ["(all)"]]
    assert total[2] == f"{100 * metrics['coco/bbox_mAP']:.2f}"
    assert "mAP" not in output and "Errors at score" in output
