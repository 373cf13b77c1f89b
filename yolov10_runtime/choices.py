"""The allowed values of options. This module has no imports, so that --help responds at once."""

BACKENDS = ("auto", "torch", "onnxruntime", "openvino")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
PADDINGS = ("square", "rect", "margin", "bucket")
FORMATS = ("onnx", "openvino")
LAYOUTS = ("default", "official")
DATASET_FORMATS = ("coco", "yolo", "cvat", "label-studio")
