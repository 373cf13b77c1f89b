import numpy as np
import pytest
from PIL import Image

from mmdet_yolov10.evaluation import YOLOv10Metric
from mmdet_yolov10.evaluation.error_analysis.diagnosis import write_diagnosis
from mmdet_yolov10.evaluation.matching import build_match_table
from mmdet_yolov10.evaluation.plots.reports import plot_report
from mmdet_yolov10.evaluation.show_directory import draw_comparison
from tests.support.common import build_scored_sample, compute_metrics
from yolov10_runtime.media import drawing


@pytest.fixture
def drawn_texts(monkeypatch):
    texts, draw_tag = [], drawing.draw_tag
    monkeypatch.setattr(drawing, "draw_tag", lambda *args: texts.append(args[0]) or draw_tag(*args))
    return texts


@pytest.mark.parametrize("width", [1, 240, 4000])
def test_a_long_caption_is_shortened_to_the_image_width(width, drawn_texts):
    image = np.zeros((10, width, 3), np.uint8)
    captioned = drawing.add_caption(image, f"start{'x' * 300}.jpg: labels")
    np.testing.assert_array_equal(captioned[-10:], image)
    assert "..." in drawn_texts[-1]
    assert width == 1 or (
        drawn_texts[-1].startswith("start") and drawn_texts[-1].endswith("labels")
    )


def test_every_sheet_names_the_file_and_the_content(tmp_path, drawn_texts):
    Image.new("RGB", (400, 40)).save(path := tmp_path / "a.png")
    boxes, instances = [[0, 0, 9, 9], [50, 0, 59, 9]], [dict(bbox=[0, 0, 9, 9], bbox_label=0)]
    sample = dict(build_scored_sample(boxes, [0.8, 0.9], [0, 0], instances), img_path=str(path))
    metric = YOLOv10Metric()
    metric.keep_images = True
    compute_metrics([sample], ["cat"], metric)
    plot_report(metric.report, tmp_path)
    draw_comparison(sample, ["cat"], 0.25, tmp_path / "comparison.jpg")
    assert drawn_texts[-3:] == ["labels", "predictions", "a.png"]
    assert {"a.png: labels", "a.png: predictions"} <= set(drawn_texts)
    write_diagnosis(build_match_table(metric.images), metric.report, tmp_path)
    expected = {
        "a.png: 1 true, 1 wrong or missed",
        "1. a.png",
        "label: none",
        "predicted: cat 0.90",
    }
    assert expected <= set(drawn_texts)
