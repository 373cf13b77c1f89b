import csv
import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_yolov10.evaluation import YOLOv10Metric
from mmdet_yolov10.evaluation.plots.charts import create_chart, draw_named_bars
from mmdet_yolov10.evaluation.plots.reports import plot_report
from tests.support.common import build_scored_sample, compute_metrics, generate_boxes


@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_pycocotools(seed, tmp_path):
    generator, samples, annotations = np.random.default_rng(seed), [], []
    for image in range(12):
        boxes = generate_boxes(generator, generator.integers(0, 9), 400, 300)
        instances = [
            dict(
                bbox=box.tolist(),
                bbox_label=int(generator.integers(3)),
                ignore_flag=int(generator.random() < 0.1),
                area=generator.uniform(10, 15000),
            )
            for box in boxes
        ]
        jittered = np.repeat(boxes, 2, 0) + generator.normal(0, 4, (2 * len(boxes), 4))
        jittered[:, 2:] = np.maximum(jittered[:, 2:], jittered[:, :2] + 1)
        predicted = np.concatenate(
            [jittered, generate_boxes(generator, 350 * (image % 2), 400, 300)]
        )
        labels = generator.integers(0, 3, len(predicted))
        labels[: len(jittered)] = np.repeat([entry["bbox_label"] for entry in instances], 2)
        samples.append(
            build_scored_sample(
                predicted, generator.random(len(predicted)), labels, instances, image
            )
        )
        for entry, (x1, y1, x2, y2) in zip(instances, boxes):
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=image,
                    category_id=entry["bbox_label"],
                    bbox=[x1, y1, x2 - x1, y2 - y1],
                    area=entry["area"],
                    iscrowd=entry["ignore_flag"],
                )
            )
    actual = compute_metrics(
        samples, "abcd", YOLOv10Metric(outfile_prefix=str(tmp_path / "results"))
    )

    coco = COCO()
    ids = [dict(id=index) for index in range(12)]
    coco.dataset = dict(info={}, images=ids, categories=ids[:4], annotations=annotations)
    coco.createIndex()
    expected = COCOeval(
        coco, coco.loadRes(json.loads((tmp_path / "results.bbox.json").read_text())), "bbox"
    )
    expected.evaluate()
    expected.accumulate()
    expected.summarize()
    assert list(actual.values())[:7] == pytest.approx(
        expected.stats[[0, 1, 2, 3, 4, 5, 8]], abs=1e-9
    )


def create_box_grid(count):
    return [
        [10 * (i % 30), 10 * (i // 30), 10 * (i % 30) + 8, 10 * (i // 30) + 8] for i in range(count)
    ]


def test_500_objects_can_score_1():
    instances = [dict(bbox=box, bbox_label=0) for box in create_box_grid(500)]
    metrics = compute_metrics(
        [build_scored_sample(create_box_grid(500), [0.9] * 500, [0] * 500, instances)], "a"
    )
    assert metrics["coco/bbox_mAP"] == pytest.approx(1)


def test_no_detections_score_0():
    sample = build_scored_sample([], [], [], [dict(bbox=[0, 0, 9, 9], bbox_label=0)])
    assert compute_metrics([sample], "a")["coco/bbox_mAP"] == 0


def test_best_f1_threshold_follows_low_scores():
    """Distant objects score below the default threshold of 0.25."""
    instances = [dict(bbox=box, bbox_label=0) for box in create_box_grid(4)]
    sample = build_scored_sample(
        create_box_grid(6), [0.9, 0.145, 0.125, 0.6, 0.095, 0.03], [0, 0, 0, 1, 0, 0], instances
    )
    metric = YOLOv10Metric()
    metrics = compute_metrics([sample], "ab", metric)
    assert (metrics["coco/best_f1"], metrics["coco/best_f1_thr"]) == (0.75, 0.11)
    assert metric.report["confusion"] == [[0, 0, 3], [0, 1, 1]]


def test_class_names_stay_text_in_plots_and_tables(tmp_path, recwarn):
    names = ["$5 to $\\10", "=1+1", "蓝色", "_hidden"]
    instances = [dict(bbox=box, bbox_label=label) for label, box in enumerate(create_box_grid(4))]
    metric = YOLOv10Metric()
    compute_metrics(
        [build_scored_sample(create_box_grid(4), [0.9] * 4, torch.arange(4), instances)],
        names,
        metric,
    )
    plot_report(metric.report, tmp_path)
    with (tmp_path / "per_class.csv").open(encoding="utf-8-sig") as file:
        assert [row[0] for row in csv.reader(file)][1:] == [names[0], "'=1+1", *names[2:]]
    with create_chart(tmp_path / "bars.png", 4, 3) as axes:
        draw_named_bars(axes, names, range(4), "")
    assert axes.get_yticklabels()[0].get_text() == names[0]
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_names_in_an_ann_file_may_differ_in_case(tmp_path):
    boxes = [[0, 0, 10, 10], [20, 20, 30, 30]]
    content = dict(
        images=[dict(id=0)],
        categories=[dict(id=7, name="Dog"), dict(id=3, name="CAT")],
        annotations=[
            dict(image_id=0, category_id=3, bbox=[0, 0, 10, 10]),
            dict(image_id=0, category_id=7, bbox=[20, 20, 10, 10]),
        ],
    )
    (tmp_path / "labels.json").write_text(json.dumps(content))
    metric = YOLOv10Metric(str(tmp_path / "labels.json"))
    metrics = compute_metrics(
        [build_scored_sample(boxes, [0.9, 0.9], [0, 1], [])], ["cat", "dog"], metric
    )
    assert (metrics["coco/bbox_mAP"], metrics["coco/best_f1"]) == (pytest.approx(1), 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_crowded_image_scores_the_same_in_partitions(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    boxes, labels = generate_boxes(generator, 700, 600, 600, 60), generator.integers(2, size=700)
    rows = zip(boxes.tolist(), labels.tolist(), generator.random(700) < 0.02)
    instances = [dict(bbox=box, bbox_label=label, ignore_flag=crowd) for box, label, crowd in rows]
    predicted = boxes.repeat(2, 0) + generator.normal(0, 2, (1400, 1))
    sample = build_scored_sample(predicted, generator.random(1400), labels.repeat(2), instances)
    in_partitions = compute_metrics([sample], "ab")
    monkeypatch.setattr("mmdet_yolov10.evaluation.coco_ap._MAX_PARTITION_SIZE", 10**6)
    assert (
        in_partitions == pytest.approx(compute_metrics([sample], "ab"))
        and in_partitions["coco/bbox_mAP"] > 0.1
    )
