import pytest
import torch
from mmengine.logging import MMLogger

from mmdet_yolov10.models import DualAssignHead, YOLOv10PAFPN
from mmdet_yolov10.models.build import build_model
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import build_batch, build_detector, load_shipped_config
from yolov10_runtime.errors import ConfigError, WeightsError

BOX = [10, 10, 60, 50, 1]


@pytest.mark.parametrize("rows", [[[], []], [[BOX], []]])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_parameter_gets_a_finite_gradient(rows, autocast):
    model = build_detector()
    with torch.autocast("cpu", enabled=autocast):
        losses = model(**model.data_preprocessor(build_batch(rows), True), mode="loss")
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("branches", "has_gradient"), [(["one2many", "one2one"], False), (["one2one"], True)]
)
def test_one_to_one_gradient_reaches_backbone_only_without_one_to_many(branches, has_gradient):
    model = build_detector(**{"model.bbox_head.branches": branches})
    losses = model(**model.data_preprocessor(build_batch([[BOX], []]), True), mode="loss")
    losses["loss_one2one_cls"].backward()
    assert (model.backbone.stem.conv.weight.grad is not None) == has_gradient


def test_init_weights_keeps_initial_values():
    model = build_detector()
    model.init_weights()
    head = model.bbox_head
    torch.testing.assert_close(head.one2many.state_dict(), head.one2one.state_dict())
    assert head.one2one.cls_towers[0][-1].bias[0].item() == pytest.approx(-11.53664)
    assert head.one2one.box_towers[2][-1].bias.eq(1).all()
    weight = head.one2one.box_towers[0][0].conv.weight
    assert weight.std().item() == pytest.approx((3 * weight[0].numel()) ** -0.5, rel=0.03)


def test_prediction_does_not_run_the_unused_branch():
    model = build_detector(**{"model.test_cfg.score_thr": 0}).eval()
    for layer in model.bbox_head.one2many.modules():
        layer.register_forward_hook(lambda *args: pytest.fail("one-to-many ran"))
    assert len(model.test_step(build_batch([[]]))[0].pred_instances) == 300


def test_missing_scale_metadata_raises():
    data = build_batch([[]])
    data["data_samples"][0].pop("scale_factor")
    with pytest.raises(ConfigError, match="padding offset"):
        build_detector().eval().test_step(data)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"neck.in_channels": [64, 128, 999]}, r"neck YOLOv10PAFPN.*999.*YOLOv10Backbone.*256"),
        (
            {"neck.in_channels": [64, 128]},
            r"neck YOLOv10PAFPN.*2 levels.*YOLOv10Backbone outputs 3",
        ),
        ({"bbox_head.in_channels": 77}, r"head DualAssignHead.*77.*neck YOLOv10PAFPN.*64, 128"),
        ({"bbox_head.strides": (4, 8, 16)}, r"DualAssignHead.*\[4, 8, 16\].*PAFPN.*\[8, 16, 32\]"),
        ({"bbox_head.strides": (8, 16)}, r"DualAssignHead has 2 strides.*3 levels.*neck"),
        ({"backbone.out_indices": (1, 3, 4)}, "twice the stride"),
        ({"backbone.blocks": ["cib"]}, "1 entries, but there are 4"),
        ({"bbox_head.one2one_assigner": dict(_delete_=True, type="ATSSAssigner")}, "ATSSAssigner"),
        ({"bbox_head.loss_cls": dict(type="CrossEntropyLoss")}, "use_sigmoid"),
    ],
)
def test_incompatible_components_raise(option, message):
    with pytest.raises(ConfigError, match=message):
        build_detector(**{f"model.{key}": value for key, value in option.items()})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"model.bbox_head.in_channels": 64}, r"DualAssignHead.*64.*neck.*96"),
        ({"model.bbox_head.strides": (4, 8, 16)}, r"\[4, 8, 16\].*neck.*\[8, 16, 32\]"),
    ],
)
def test_incompatible_head_raises_under_builtin_detector(option, message):
    with pytest.raises(ConfigError, match=message):
        build_detector("rtmdet_tiny_nms_free", **option).eval().test_step(build_batch([[]]))


def test_neck_accepts_odd_feature_sizes():
    features = [torch.zeros(2, c, h, w) for c, h, w in ((5, 13, 9), (7, 7, 5), (11, 4, 3))]
    outputs = YOLOv10PAFPN([5, 7, 11], out_channels=6, num_outs=4)(features)
    assert [tuple(o.shape[1:]) for o in outputs] == [(6, 13, 9), (6, 7, 5), (6, 4, 3), (6, 2, 2)]


def test_inherited_assigner_and_nms_are_ignored_with_warning(monkeypatch):
    messages = []
    monkeypatch.setattr(
        MMLogger.get_current_instance(), "log", lambda _, text: messages.append(text)
    )
    base = load_shipped_config("rtmdet_tiny_consistent_assigner").model
    inherited = dict(train_cfg=base.train_cfg, test_cfg=dict(base.test_cfg, score_thr=0))
    features = [torch.randn(1, 8, 64 // stride, 96 // stride) for stride in (8, 16, 32)]
    samples, results = build_batch([[BOX]])["data_samples"], []
    for options in (dict(test_cfg=dict(score_thr=0)), inherited):
        torch.manual_seed(0)
        head = DualAssignHead(3, 8, **options).eval()
        results.append([head.loss(features, samples), head.predict(features, samples)[0].bboxes])
    torch.testing.assert_close(*results)
    assert "ignores train_cfg.assigner" in str(messages) and "ignores test_cfg.nms" in str(messages)


def test_pretrained_backbone_is_validated_under_builtin_detector(n_weights):
    cfg = load_shipped_config(
        "retinanet_yolov10n_fpn", **{"model.backbone.init_cfg.checkpoint": n_weights}
    )
    model = build_model(cfg.model)
    model.init_weights()
    expected = read_checkpoint(n_weights).state_dict
    for name, tensor in model.backbone.state_dict().items():
        assert torch.equal(tensor, expected[f"backbone.{name}"])

    for change, message in (
        ({"data_preprocessor.mean": [123.675, 116.28, 103.53]}, "RGB/255"),
        ({"data_preprocessor.bgr_to_rgb": False}, "RGB/255"),
        ({"backbone.widen_factor": 0.5}, "another shape"),
        ({"backbone.init_cfg.prefix": "body."}, "missing"),
    ):
        invalid_cfg = cfg.copy()
        invalid_cfg.merge_from_dict({f"model.{key}": value for key, value in change.items()})
        with pytest.raises(WeightsError, match=message):
            build_model(invalid_cfg.model).init_weights()
