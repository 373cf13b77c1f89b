"""Every shipped config builds; each config in mix/ trains a step and rescales its boxes."""

import copy

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.logging import MessageHub
from mmengine.optim import build_optim_wrapper

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.analysis.complexity import count_parameters
from mmdet_yolov10.config.files import config_path, list_shipped_configs
from mmdet_yolov10.config.resolve import apply_settings
from mmdet_yolov10.models.build import build_model
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.utils.config_tree import get_dataset_configs, iter_config_dicts
from tests.support.common import build_detector, load_shipped_config
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.options import SHORTHAND

MIXED_CONFIGS = [name for name, path in list_shipped_configs().items() if path.parent.name == "mix"]


@pytest.mark.parametrize(
    "name", [name for name in list_shipped_configs() if name not in MIXED_CONFIGS]
)
def test_shipped_config_builds_without_shorthand(name):
    cfg = load_shipped_config(name)
    assert not set(SHORTHAND) & set(cfg)
    assert build_model(cfg.model).bbox_head.strides == [8, 16, 32]
    assert len(Compose(cfg.train_dataloader.dataset.pipeline).transforms) == 3
    assigner = cfg.model.bbox_head.one2one_assigner
    assert assigner.get("min_size", 0) == (16 if "finetune" in name else 0)


@pytest.mark.parametrize(
    ("scale", "expected"),
    dict(
        n=(0.5, 0, 0),
        s=(0.5, 0, 0),
        m=(0.9, 0.1, 0.1),
        b=(0.9, 0.1, 0.1),
        l=(0.9, 0.15, 0.3),
        x=(0.9, 0.15, 0.3),
    ).items(),
)
def test_each_scale_has_the_papers_augmentation(scale, expected):
    mosaic = load_shipped_config(f"yolov10_{scale}_coco").train_dataloader.dataset.pipeline[1]
    assert (mosaic.scale, mosaic.mixup, mosaic.copy_paste) == expected


def test_ladder_has_the_papers_parameter_counts():
    names = sorted(name for name in list_shipped_configs() if name.startswith("ladder"))
    counts = [count_parameters(create_fused_copy(build_detector(name))) for name in names]
    assert counts.pop(5) > counts[4]  # the paper gives no count for the large kernel
    assert [round(count / 1e6, 1) for count in counts] == [11.2, 11.2, 9.9, 8.0, 6.2, 7.2]
    assert counts[-1] == 7_248_944


@pytest.mark.parametrize("name", MIXED_CONFIGS)
def test_mixed_config_trains_and_predicts(name, shapes):
    torch.manual_seed(0)
    np.random.seed(0)
    cfg = apply_settings(name, imgsz=192)
    for node in iter_config_dicts(cfg.model.test_cfg):
        node.update({key: v for key, v in dict(score_thr=0, max_per_img=20).items() if key in node})
    if "roi_head" in cfg.model:
        cfg.model.train_cfg.rcnn.sampler.num = 16
    model = build_model(cfg.model).train()
    # Past TOOD's first epochs, in which it uses another assigner.
    MessageHub.get_instance(name).update_info("epoch", 99)
    train_dataset = load_dataset(shapes, "train", get_dataset_configs(cfg, "train")[0].pipeline)
    before = copy.deepcopy(model.neck.state_dict())
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    wrapper.optimizer.param_groups[0]["lr"] = 1e-5
    losses = model.train_step(pseudo_collate([train_dataset[0], train_dataset[1]]), wrapper)
    assert all(loss.isfinite() for loss in losses.values())
    assert any(not torch.equal(p, before[name]) for name, p in model.neck.named_parameters())

    # The image is 96x64. Its offset in the input is computed here, not read from the sample.
    test_dataset = load_dataset(shapes, "val", get_dataset_configs(cfg, "test")[0].pipeline)
    is_plugin_detector = cfg.model.type == "YOLOv10Detector"
    scale = min(test_dataset[0]["inputs"].shape[2] / 96, 2)
    data = model.eval().data_preprocessor(pseudo_collate([test_dataset[0]]))
    with torch.no_grad():
        in_input, in_image = (
            model.predict(data["inputs"], data["data_samples"], rescale)[0].pred_instances
            for rescale in (False, True)
        )
    expected = (in_input.bboxes - torch.tensor([0, 32, 0, 32]) * is_plugin_detector) / scale
    limits = torch.tensor([96, 64, 96, 64])
    assert len(in_image)
    torch.testing.assert_close(
        in_image.bboxes.clamp(min=0).minimum(limits),
        expected.clamp(min=0).minimum(limits),
        atol=0.05,
        rtol=0,
    )


def test_an_unknown_config_name_lists_the_shipped_ones():
    with pytest.raises(ConfigError, match="yolov10_n_coco"):
        config_path("yolov10_q_coco")
