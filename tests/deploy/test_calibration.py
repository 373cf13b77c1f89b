"""The images that INT8 is calibrated on."""

from mmdet_yolov10.datasets.transforms import load
from mmdet_yolov10.deploy.quantization import load_calibration_images
from yolov10_runtime.backends.info import ModelInfo


def test_whole_images_of_a_two_scale_model_fit_a_fixed_graph(shapes, monkeypatch):
    monkeypatch.setattr(load, "should_sample_whole_image", lambda *args: True)
    info = ModelInfo(["a"], [8, 16, 32], 64, "one2one", tile=32, whole_image_pass=True)
    assert {image.shape for image in load_calibration_images(str(shapes), info)} == {(64, 64, 3)}
