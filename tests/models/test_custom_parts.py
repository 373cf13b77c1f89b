"""Custom blocks, plugins, necks and levels, and the pretrained weights that still match them."""

import pytest
import torch
from mmdet.apis import inference_detector, init_detector

import tests.support.custom_parts  # noqa: F401
from mmdet_yolov10 import YOLOv10Inferencer, config_path, evaluate, export, train
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import (
    assert_same_detections,
    build_batch,
    build_detector,
    build_quick_flags,
    predict_one,
    read_log,
    run_command,
    write_child_config,
)
from yolov10_runtime.backends import select_onnx_backend
from yolov10_runtime.errors import ConfigError, WeightsError

COCO = "yolov10_n_coco"
NARROW = "model = dict(backbone=dict(widen_factor=0.125), bbox_head=dict(box_channels=32))\n"
GATE = dict(type="CustomGate")


def test_custom_block_and_plugins_train_predict_and_export(learned, shapes, tmp_path, capsys):
    custom_config = """
gate = dict(cfg=dict(type="CustomGate"), stages=(False, False, True, True))
model["backbone"]["plugins"] = [gate]
model["neck"] = dict(bottom_up_blocks=["bottleneck", dict(type="CustomBlock")])
"""
    path = write_child_config(tmp_path, COCO, NARROW + custom_config)
    with pytest.raises(WeightsError, match=r"does not fit the model.*custom_gate"):
        evaluate(learned.best, config=path, data=shapes, work_dir=tmp_path)
    run = train(path, **build_quick_flags(shapes, tmp_path / "run", weights=learned.best, imgsz=96))
    assert run.metrics["coco/bbox_mAP"] > 0.3  # two epochs from scratch would score 0
    lines = read_log(run.work_dir).partition("Transferred from")[2].splitlines()[1:3]
    assert "6 tensors are missing from the weights: backbone.stage3.plugins.custom_gate" in lines[0]
    assert "are not in the model: neck.bottom_up.1.blocks" in lines[1]

    image = shapes / "val2017/000001.jpg"
    assert run_command("predict", run.best, image, "--out-dir", tmp_path) == 1
    assert "CustomGate" in (error := capsys.readouterr().err) and "--config" in error
    assert run_command("predict", run.best, image, "--out-dir", tmp_path, "--config", path) == 0
    assert (
        run_command(
            "export", run.best, "--format=onnx", "--out", tmp_path / "a.onnx", "--config", path
        )
        == 0
    )
    options = dict(config=path, padding="square", precision="fp32")
    expected = predict_one(YOLOv10Inferencer(run.best, "torch", **options), image)
    for inferencer in (
        YOLOv10Inferencer(tmp_path / "a.onnx"),
        YOLOv10Inferencer(run.best, **options),
    ):
        assert_same_detections(predict_one(inferencer, image), expected)
    scores = evaluate(
        run.best, config=path, data=shapes, backend=select_onnx_backend(), work_dir=tmp_path
    )
    assert scores == pytest.approx(run.metrics, abs=1e-3)


def test_custom_loss_is_not_needed_for_inference(learned, shapes, tmp_path):
    path = write_child_config(
        tmp_path, COCO, NARROW + 'model["bbox_head"]["loss_bbox"] = dict(type="CustomLoss")'
    )
    run = train(
        path,
        **build_quick_flags(shapes, tmp_path / "run", weights=learned.best, imgsz=96, epochs=1),
    )
    assert predict_one(YOLOv10Inferencer(run.best, "torch"), shapes / "val2017/000001.jpg")[
        "labels"
    ]
    assert export(run.best, out=tmp_path / "a.onnx").is_file()
    assert evaluate(run.best, work_dir=tmp_path) == run.metrics


@pytest.mark.parametrize(
    "options",
    [
        {"model.backbone.plugins": [dict(cfg=GATE), dict(cfg=GATE, stages=(1, 0, 0, 0))]},
        {"model.neck.plugins": [dict(cfg=GATE, stages=(True, False, False, True))]},
        {"model.neck.plugins": [dict(cfg=GATE, stages=(True, False, True))]},
    ],
)
def test_plugins_are_initialised_and_keep_every_other_weight(options, seeded_n):
    state, image = read_checkpoint(seeded_n).state_dict, torch.rand(1, 3, 64, 64)
    baseline, extended = build_detector().eval(), build_detector(**options).eval()
    extended.init_weights()
    baseline.load_state_dict(state)
    with pytest.raises(WeightsError, match="custom_gate"):
        extended.load_state_dict(state)
    missing, unexpected = extended.load_state_dict(state, strict=False)
    assert missing and all("custom_gate" in name for name in missing) and not unexpected
    torch.testing.assert_close(extended(image), baseline(image))
    sum(level.sum() for level in extended(image)[0].cls_logits).backward()
    assert all(extended.get_parameter(name).grad.any() for name in missing)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plugins": [dict(cfg=GATE, position="after_conv3")]}, "position"),
        ({"plugins": [dict(cfg=GATE, stages=(True,))]}, "4 entries"),
        ({"blocks": dict(type="Unregistered")}, "'Unregistered'.*custom_imports"),
    ],
)
def test_invalid_block_or_plugin_config_is_reported(options, message):
    with pytest.raises(ConfigError, match=message):
        build_detector(**{"model.backbone": options})


def test_stride_4_model_loads_the_shared_levels(shapes, seeded_n, tmp_path):
    options = {"optim_wrapper.optimizer.lr": 0}
    run = train(
        "yolov10_n_stride4",
        **build_quick_flags(shapes, tmp_path, options, weights=seeded_n, epochs=1),
    )
    official, trained = (read_checkpoint(path).state_dict for path in (seeded_n, run.last))
    expected_names = {
        "backbone.stage3.csp.merge": "backbone.stage3.csp.merge",
        "neck.top_down.1.entry": "neck.top_down.1.entry",
        "neck.bottom_up.0.entry": "neck.bottom_up.1.entry",
        "neck.bottom_up.1.merge": "neck.bottom_up.2.merge",
        "neck.downsample.1.pointwise": "neck.downsample.2.pointwise",
        **{
            f"bbox_head.one2one.{t}_towers.{i}.1": f"bbox_head.one2one.{t}_towers.{i + 1}.1"
            for t in ("box", "cls")
            for i in range(3)
        },
    }
    for source, target in expected_names.items():
        assert torch.equal(official[f"{source}.conv.weight"], trained[f"{target}.conv.weight"])


def test_list_of_necks_loads_and_trains(seeded_n):
    pafpn = dict(type="YOLOv10PAFPN", bottom_up_blocks=["bottleneck", "cib"], large_kernel=True)
    model = build_detector(**{"model.neck": [pafpn, dict(type="ChannelMapper", out_channels=64)]})
    assert model.bbox_head.in_channels == [64] * 3
    missing, _ = model.load_state_dict(read_checkpoint(seeded_n).state_dict, strict=False)
    assert not [name for name in missing if name.startswith(("backbone.", "neck.0."))]
    losses = model(
        **model.data_preprocessor(build_batch([[[8, 8, 56, 50, 1]], []]), True), mode="loss"
    )
    sum(losses.values()).backward()
    assert model.neck[0].top_down[0].entry.conv.weight.grad.any()


def test_mismatched_weights_raise_in_training_and_prediction(shapes, seeded_n, tmp_path):
    with pytest.raises(WeightsError, match="does not fit"):
        train("yolov10_s_coco", **build_quick_flags(shapes, tmp_path, weights=seeded_n))
    options = {"model.bbox_head.num_classes": 79}
    model = init_detector(config_path(COCO), seeded_n, device="cpu", cfg_options=options)
    with pytest.raises(WeightsError, match="another shape"):
        inference_detector(model, str(shapes / "val2017/000001.jpg"))
