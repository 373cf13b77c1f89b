"""YOLOv10Inferencer and the predict command, with the official weights."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

from mmdet_yolov10 import YOLOv10Inferencer
from tests.datasets.test_reading import build_huge_png
from tests.support.common import assert_same_detections, predict_one, run_command
from yolov10_runtime.backends import graph_cache, open_vino
from yolov10_runtime.errors import ConfigError, ImageError
from yolov10_runtime.media.drawing import save_image

BACKENDS = ["torch", "onnxruntime", "openvino"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_backends_match_the_official_detections_also_from_threads(
    backend, assets, n_weights, photo
):
    inferencer = YOLOv10Inferencer(n_weights, backend, "cpu", padding="square", precision="fp32")
    rows = json.loads((assets / "reference/n_detections.json").read_text())
    rows = [row for row in rows if row["image_id"] == 139 and row["score"] > 0.4]
    actual = predict_one(inferencer, photo, score_thr=0.4)
    assert actual["scores"] == pytest.approx([row["score"] for row in rows], abs=0.002)
    sizes = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in actual["bboxes"]]
    np.testing.assert_allclose(sizes, [row["bbox"] for row in rows], atol=0.5)

    inferencer.imgsz, inferencer.padding, inferencer.score_thr = 192, "rect", 0.1
    images = [photo[: 426 - 40 * i, 30 * i :] for i in range(4)] * 6
    expected = [predict_one(inferencer, image) for image in images[:4]] * 6
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda image: predict_one(inferencer, image), images))
    for results in (threaded, inferencer(images)["predictions"]):
        for result, expected_result in zip(results, expected, strict=True):
            assert_same_detections(result, expected_result)


@pytest.mark.parametrize("backend", BACKENDS)
def test_detection_count_is_bounded_by_anchors_and_max_det(backend, n_weights, photo):
    inferencer = YOLOv10Inferencer(n_weights, backend, imgsz=64, score_thr=0, raw=True)
    assert len(predict_one(inferencer, photo[:400, :400])["scores"]) == 84  # one per anchor
    inferencer = YOLOv10Inferencer(n_weights, backend, score_thr=0)
    assert len(predict_one(inferencer, photo[:400, :400], max_det=3000)["scores"]) == 3000


def test_nms_uses_the_other_branch_and_finds_the_same_object(inferencer, n_weights, photo):
    with_nms = predict_one(YOLOv10Inferencer(n_weights, "torch", imgsz=320, nms=True), photo)
    without_nms = predict_one(inferencer, photo)
    assert with_nms["scores"][0] != pytest.approx(without_nms["scores"][0], abs=1e-3)
    televisions = [
        [box for box, label in zip(r["bboxes"], r["labels"]) if label == 62 and box[0] < 50]
        for r in (with_nms, without_nms)
    ]
    np.testing.assert_allclose(*televisions, atol=3)


def test_call_options_take_effect_and_invalid_ones_raise(inferencer, photo, photo_path, tmp_path):
    assert predict_one(inferencer, photo, classes=["chair"], max_det=1)["labels"] == [56]
    result = inferencer(photo_path, return_datasamples=True, return_vis=True, out_dir=tmp_path)
    sample = result["predictions"][0]
    assert sample.pred_instances.bboxes.tolist() == predict_one(inferencer, photo_path)["bboxes"]
    assert (sample.ori_shape, result["visualization"][0].shape) == ((426, 640), (426, 640, 3))
    assert (tmp_path / "vis" / photo_path.name).is_file()
    assert len(inferencer(str(photo_path.parent / "*0139.jpg"))["predictions"]) == 1
    for options in (dict(classes=["unicorn"]), dict(score_thr=25), dict(max_det=0)):
        with pytest.raises(ConfigError):
            inferencer(photo, **options)
    for inputs in (photo / 255, photo[:0], photo.transpose(2, 0, 1), 5, tmp_path / "gone.jpg"):
        with pytest.raises(ImageError):
            inferencer(inputs)


@pytest.mark.parametrize("mode", ["L", "RGBA", "P", "I;16", "CMYK", "EXIF"])
def test_image_modes_give_the_detections_of_their_rgb_pixels(mode, inferencer, photo, tmp_path):
    image, path = Image.fromarray(photo[..., ::-1]), tmp_path / "image.png"
    if mode == "EXIF":
        exif, path = Image.Exif(), tmp_path / "image.jpg"
        exif[0x0112] = 6
        image.transpose(Image.ROTATE_90).save(path, exif=exif, quality=95)
        upright = Image.open(path).transpose(Image.ROTATE_270)
    elif mode == "I;16":
        upright = image.convert("L")
        Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save(path)
    else:
        path = path.with_suffix(".jpg" if mode == "CMYK" else ".png")
        image.convert(mode).save(path, quality=95)
        upright = Image.open(path)
    pixels = np.asarray(upright.convert("RGB"))[..., ::-1]
    actual, expected = (predict_one(inferencer, source, max_det=1) for source in (path, pixels))
    assert actual["labels"] == expected["labels"] != []
    np.testing.assert_allclose(actual["bboxes"], expected["bboxes"], atol=1)


@pytest.mark.parametrize("shape", [(1, 1), (10, 20000, 3), (20000, 10, 4)])
def test_boxes_stay_inside_images_of_extreme_sizes(shape, inferencer):
    boxes = np.array(predict_one(inferencer, np.full(shape, 90, np.uint8), score_thr=0)["bboxes"])
    assert (boxes >= 0).all() and (boxes.reshape(-1, 2) <= shape[1::-1]).all()


def test_a_large_jpeg_is_decoded_reduced_with_full_size_boxes(inferencer, photo, tmp_path):
    save_image(tmp_path / "large.jpg", cv2.resize(photo, (3203, 2131)))
    (actual,) = inferencer.stream(tmp_path / "large.jpg", max_det=1)
    assert (actual.shape, actual.frame.image) == ((2131, 3203), None)
    np.testing.assert_allclose(
        actual.bboxes / 5, predict_one(inferencer, photo, max_det=1)["bboxes"], atol=2
    )
    (tmp_path / "huge.png").write_bytes(build_huge_png())
    with pytest.raises(ImageError, match="past the limit"):
        inferencer(tmp_path / "huge.png")


def test_stream_bounds_prefetching_and_copies_a_reused_array(inferencer, photo):
    reads, buffer = [], np.empty_like(photo)

    def generate_frames():
        while True:
            buffer[:] = photo * (len(reads) % 2)
            reads.append(1)
            yield buffer

    results = inferencer.stream(generate_frames())
    assert [len(next(results).labels) > 0 for _ in range(6)] == [False, True] * 3
    assert len(reads) < 30
    results.close()


def test_graphs_are_cached_and_compiled_shapes_are_bounded(inferencer, n_weights, monkeypatch):
    monkeypatch.setattr(graph_cache, "import_deploy_module", lambda: pytest.fail("traced again"))
    monkeypatch.setattr(open_vino, "_BODY_BYTES", 0)
    second = YOLOv10Inferencer(n_weights, "openvino", imgsz=160)
    for height in [32, 64, 96, 128, 160] * 3:
        second(np.zeros((height, 160, 3), np.uint8))
    assert len(second.backend._graphs[False][0].compiled) == 3


def test_predict_writes_all_formats_and_skips_unreadable_files(n_weights, photo, tmp_path, capsys):
    source, out_dir = tmp_path / "in", tmp_path / "in/out"
    for name in ("a/same.jpg", "b/same.jpg", "b/same.png"):
        save_image(source / name, photo)
    (source / "cut.jpg").write_bytes((source / "a/same.jpg").read_bytes()[:9000])
    (source / "broken.mp4").write_bytes(b"no video")
    video = cv2.VideoWriter(
        str(source / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 10, (640, 426)
    )
    for _ in range(5):
        video.write(photo)
    video.release()
    for _ in range(2):  # the second run must not take the first one's results as inputs
        assert (
            run_command(
                "predict", n_weights, source, "--out-dir", out_dir, "--imgsz", 320, "--save-txt"
            )
            == 1
        )
    error = capsys.readouterr().err
    assert "cut.jpg" in error and "broken.mp4" in error and "2 of 6" in error
    written = {path.relative_to(out_dir / "preds").as_posix() for path in out_dir.rglob("*.json*")}
    assert written == {"a/same.json", "b/same.json", "b/same.png.json", "clip.jsonl"}
    assert cv2.VideoCapture(str(out_dir / "vis/clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 5
    assert len((out_dir / "preds/clip.jsonl").read_text().splitlines()) == 5
    actual = json.loads((out_dir / "preds/a/same.json").read_text())
    x1, y1, x2, y2 = actual["bboxes"][0]
    expected = [
        actual["labels"][0],
        (x1 + x2) / 1280,
        (y1 + y2) / 852,
        (x2 - x1) / 640,
        (y2 - y1) / 426,
    ]
    assert np.loadtxt(out_dir / "yolo/a/same.txt")[0] == pytest.approx(expected, abs=1e-5)


def test_telemetry_is_never_loaded():
    code = """
import os, sys
from yolov10_runtime.extras import has_extra, import_extra
for name in ('openvino', 'nncf', *filter(has_extra, ['onnxruntime'])):
    import_extra(name)
assert not [name for name, m in sys.modules.items() if m and name.startswith('openvino_telemetry')]
assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
