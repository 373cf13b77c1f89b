import colorsys
import copy

import onnx
import pytest
import torch
from mmdet.models import DetDataPreprocessor
from mmdet.registry import MODELS

from mmdet_yolov10.deploy.tracing import trace_module
from mmdet_yolov10.models import YOLOv10Backbone, YOLOv10Preprocessor
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.models.hsv_augmentation import scale_hsv
from mmdet_yolov10.models.layers.psa import Attention
from mmdet_yolov10.weights.normalization import RGB_UNIT
from tests.support.common import build_batch


@pytest.mark.parametrize(
    "cfg",
    [
        dict(type="PSA", num_blocks=2),
        dict(type="CIB", large_kernel=True),
        dict(type="CIB", large_kernel=True, norm_cfg=dict(type="GN", num_groups=2)),
        dict(type="C2f", block="cib"),
        dict(type="SCDown", out_channels=16),
        dict(type="SPPF"),
    ],
)
def test_fusing_preserves_layer_outputs(cfg):
    layer, x = MODELS.build(dict(cfg, in_channels=20)), torch.randn(2, 20, 7, 9)
    layer(3 * x + 1)  # updates the running statistics
    before = copy.deepcopy(layer.state_dict())
    fused = create_fused_copy(layer)
    assert layer.training
    torch.testing.assert_close(layer.state_dict(), before)
    torch.testing.assert_close(fused(x), layer.eval()(x))


@pytest.mark.parametrize(
    ("channels", "head_count"), [(32, 1), (128, 2), (288, 4), (200, 2), (320, 5)]
)
def test_attention_head_count_divides_channels(channels, head_count):
    assert Attention(channels).num_heads == head_count


def test_attention_in_fp16_does_not_overflow():
    attention = Attention(64).eval()
    torch.nn.init.constant_(attention.qkv.conv.weight, 1)
    x = torch.full((1, 64, 3, 3), 4.0)  # q.k = 32 * 256**2
    expected = attention(x)
    torch.testing.assert_close(attention.half()(x.half()).float(), expected, rtol=1e-2, atol=0.5)


def test_fp16_onnx_attention_does_not_overflow():
    attention, x = Attention(64).eval(), torch.full((1, 64, 3, 3), 4.0)
    torch.nn.init.constant_(attention.qkv.conv.weight, 1)
    model = onnx.load_from_string(trace_module(attention.half(), dict(x=x.half()), ["y"], {}))
    graph = onnx.shape_inference.infer_shapes(model).graph
    (softmax,) = (node for node in graph.node if node.op_type == "Softmax")
    (logits,) = (value for value in graph.value_info if value.name == softmax.input[0])
    assert logits.type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def test_frozen_stages_and_norm_eval_stop_updates():
    backbone = YOLOv10Backbone(frozen_stages=1, norm_eval=True, out_indices=(0, 2)).train()
    trained = {name.split(".")[0] for name, p in backbone.named_parameters() if p.requires_grad}
    assert trained == {"stage2"}
    assert not backbone.stage2.downsample.norm.training
    assert [tuple(f.shape[1:]) for f in backbone(torch.zeros(1, 3, 64, 32))] == [
        (16, 32, 16),
        (64, 8, 4),
    ]


def test_hsv_equals_colorsys():
    torch.manual_seed(0)
    images = torch.cat([torch.rand(4, 3, 1, 200), torch.randint(3, (4, 3, 1, 200)) / 2], 3)
    gains = torch.tensor([[1, 1, 1], [1.015, 1.7, 1.4], [0.985, 0.3, 0.6], [1.01, 1.2, 0.9]])
    for image, result, (hue, saturation, value) in zip(
        images, scale_hsv(images, gains), gains.tolist()
    ):
        expected = [
            colorsys.hsv_to_rgb(h * hue % 1, min(s * saturation, 1), min(v * value, 1))
            for h, s, v in (colorsys.rgb_to_hsv(*pixel) for pixel in image[:, 0].T.tolist())
        ]
        torch.testing.assert_close(result[:, 0].T, torch.tensor(expected), atol=1e-4, rtol=0)


def test_preprocessor_matches_mmdet_and_pads_with_114():
    data = build_batch([[], []])
    inputs = YOLOv10Preprocessor()(data)["inputs"]
    assert inputs.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(inputs, DetDataPreprocessor(**RGB_UNIT)(data)["inputs"])
    padded = YOLOv10Preprocessor()(build_batch([[]], 40, 64))["inputs"]
    torch.testing.assert_close(padded[:, :, 40:], torch.full((1, 3, 24, 64), 114 / 255))
