"""resolve(): precedence, shorthand, and the values derived from the data and the weights."""

import pytest
from mmengine.config import Config

from mmdet_yolov10 import resolve
from mmdet_yolov10.config.resolve import apply_settings
from mmdet_yolov10.utils.config_tree import (
    get_dataset_configs,
    iter_config_dicts,
    parse_dumped_config,
)
from tests.datasets.test_reading import build_coco, write_files
from tests.support.common import load_shipped_config, write_child_config
from yolov10_runtime.errors import ConfigError, DataError
from yolov10_runtime.options import SHORTHAND

COCO, FINETUNE = "yolov10_n_coco", "yolov10_n_finetune"


def test_shorthand_is_written_to_all_dependent_keys(shapes, seeded_n, tmp_path):
    text = "imgsz = 320\nepochs = 7\nbatch_size = 5\namp = False\n"
    text += f"data = {str(shapes)!r}\nweights = {seeded_n!r}"
    resolve(write_child_config(tmp_path, COCO, text)).dump(tmp_path / "dumped.py")
    cfg = Config.fromfile(tmp_path / "dumped.py")
    datasets = [get_dataset_configs(cfg, stage)[0] for stage in ("train", "val", "test")]
    assert [dataset.data_root for dataset in datasets] == [str(shapes)] * 3
    assert [
        transform["imgsz"] for transform in iter_config_dicts(datasets) if "imgsz" in transform
    ] == [320] * 4
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.batch_size) == (7, 5)
    assert (cfg.optim_wrapper.amp, cfg.load_from) == (False, seeded_n)
    assert (cfg.model.bbox_head.num_classes, cfg.model.bbox_head.cls_channels) == (3, 80)
    assert not set(SHORTHAND) & set(cfg)
    assert parse_dumped_config((tmp_path / "dumped.py").read_text()).to_dict() == cfg.to_dict()


@pytest.mark.parametrize(
    ("flags", "options", "expected"),
    [
        ({}, {}, 5),
        (dict(epochs=4), {}, 4),
        (dict(epochs=4), dict(epochs=3), 3),
        ({}, {"train_cfg.max_epochs": 2}, 2),
        (dict(epochs=4), {"epochs": 3, "train_cfg.max_epochs": 2}, 2),
    ],
)
def test_cfg_options_override_flags_which_override_shorthand(
    flags, options, expected, shapes, tmp_path
):
    path = write_child_config(tmp_path, COCO, "epochs = 5\ntrain_cfg = dict(max_epochs=6)")
    assert resolve(path, "train", options, data=shapes, **flags).train_cfg.max_epochs == expected
    if not flags:  # mmdet's own scripts merge their options before the runner sees the config
        merged = Config.fromfile(path)
        merged.merge_from_dict(options)
        assert resolve(merged).train_cfg.max_epochs == expected


@pytest.mark.parametrize("name", [COCO, FINETUNE, "rtmdet_tiny_nms_free", "yolov10_n_stride4"])
@pytest.mark.parametrize("task", [None, "train"])
def test_resolve_is_idempotent_and_keeps_its_input(name, task, shapes, seeded_n, tmp_path):
    original = load_shipped_config(name)
    before = original.to_dict()
    resolved = resolve(
        original, task, data=shapes, weights=seeded_n, imgsz=320, epochs=30, work_dir=tmp_path
    )
    assert resolve(resolved, task).to_dict() == resolve(resolved).to_dict() == resolved.to_dict()
    assert original.to_dict() == before


def test_flags_rescale_an_inherited_mmdet_config():
    cfg = apply_settings("rtmdet_tiny_nms_free", epochs=30, imgsz=320)
    cosine, switch = cfg.param_scheduler[1], cfg.custom_hooks[1]
    assert (cosine.begin, cosine.end, cosine.T_max, switch.switch_epoch) == (15, 30, 15, 28)
    assert cfg.train_cfg.dynamic_intervals == [(28, 1)]
    assert get_dataset_configs(cfg, "test")[0].pipeline[1].scale == (320, 320)
    assert {
        transform.crop_size
        for transform in iter_config_dicts([cfg.train_dataloader, switch])
        if "crop_size" in transform
    } == {(320, 320)}


@pytest.mark.parametrize("base", [COCO, "rtmdet_tiny_nms_free"])
def test_flags_keep_custom_components_and_warn(base, shapes, tmp_path, capsys):
    text = """
    train_dataloader = dict(dataset=dict(pipeline=[
        dict(type="YOLOv10LoadImage"), dict(type="YOLOv10Mosaic"),
        dict(type="RandomCrop", crop_size=(320, 320)), dict(type="YOLOv10PackInputs")]))
    param_scheduler = [dict(type="CosineAnnealingLR", T_max=50, end=50)]
    """
    cfg = resolve(
        write_child_config(tmp_path, base, text), data=shapes, imgsz=320, epochs=50, verbose=True
    )
    assert cfg.train_dataloader.dataset.pipeline[2].crop_size == (320, 320)
    assert (cfg.param_scheduler[0].T_max, cfg.param_scheduler[0].end) == (50, 50)
    output = capsys.readouterr().out
    assert "imgsz leaves RandomCrop(crop_size=(320, 320))" in output
    assert "train_dataloader.dataset.pipeline.1.imgsz=320" in output


@pytest.mark.parametrize("no_weights", [dict(weights=None), dict(load_from=None)])
def test_randomly_initialized_stages_are_not_frozen(no_weights, shapes, seeded_n, tmp_path):
    config_file = write_child_config(tmp_path, FINETUNE, "{} = None".format(*no_weights))
    for cfg in (
        resolve(FINETUNE, "train", no_weights, data=shapes),
        resolve(config_file, data=shapes),
    ):
        assert (cfg.load_from, cfg.model.backbone.frozen_stages) == (None, -1)
    plugin = dict(cfg=dict(type="CIB"), stages=(True, False, False, False))
    for options, expected_stages in (({}, 1), ({"model.backbone.plugins": [plugin]}, 0)):
        cfg = resolve(FINETUNE, "train", options, data=shapes, weights=seeded_n)
        assert cfg.model.backbone.frozen_stages == expected_stages


def test_mmdets_amp_flag_keeps_the_plugin_optim_wrapper(shapes):
    options = {"optim_wrapper.type": "AmpOptimWrapper", "optim_wrapper.loss_scale": "dynamic"}
    wrapper = resolve(COCO, "train", options, data=shapes).optim_wrapper
    assert (wrapper.type, wrapper.amp, "loss_scale" in wrapper) == (
        "YOLOv10OptimWrapper",
        True,
        False,
    )


def test_variables_that_resemble_shorthand_cause_a_warning(tmp_path, capsys):
    cfg = apply_settings(write_child_config(tmp_path, COCO, "data_root = 'custom'\nmax_epochs = 7"))
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.dataset.data_root) == (500, "data/coco")
    output = capsys.readouterr().out
    assert "Did you mean data?" in output and "Did you mean epochs?" in output


def test_max_per_img_grows_with_crowded_images(tmp_path):
    crowded = build_coco(boxes=[[n % 25, n // 25 / 2, 5, 5] for n in range(500)])
    write_files(tmp_path, {"train.json": build_coco(), "val.json": crowded, "a.jpg": None})
    assert resolve(COCO, data=tmp_path).model.test_cfg.max_per_img == 1000
    options = {"model.test_cfg.max_per_img": 300}
    assert resolve(COCO, None, options, data=tmp_path).model.test_cfg.max_per_img == 300


def test_a_validation_class_that_training_lacks_is_rejected(tmp_path):
    val = build_coco(boxes=[[1, 1, 5, 5], [2, 2, 5, 5]])
    val["categories"][1]["name"], val["annotations"][1]["category_id"] = "dgo", 2
    write_files(tmp_path, {"train.json": build_coco(), "val.json": val, "a.jpg": None})
    with pytest.raises(DataError, match="'dgo', which the training split does not have"):
        resolve(COCO, "train", data=tmp_path)


def test_unknown_flags_and_invalid_values_are_rejected():
    with pytest.raises(TypeError, match="epoch"):
        resolve(COCO, epoch=3)
    with pytest.raises(ConfigError, match="whole number"):
        resolve(COCO, epochs=0)


@pytest.mark.parametrize(
    "text", ["import os", "model = open('x')\nwork_dir = ''", "model = dict(**a)", "\0", None]
)
def test_a_dumped_config_is_never_executed(text):
    assert parse_dumped_config(text) is None
