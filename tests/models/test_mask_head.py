import numpy as np
import pytest
import torch
from mmdet.structures.mask import PolygonMasks

from mmdet_yolov10 import ConfigError
from mmdet_yolov10.models import DualAssignMaskHead
from mmdet_yolov10.models.head.decode import compute_top_outputs, detect_batch, unpack_batch
from mmdet_yolov10.models.head.mask_loss import group_by_object
from tests.support.common import build_batch, build_detector
from tests.support.masks import add_triangle_masks
from yolov10_runtime.postprocess.selection import PostprocessConfig

ROWS = [[[8, 8, 60, 50, 1], [40, 20, 90, 60, 2]], [], [[3, 3, 30, 40, 0]]]
MASK_HEAD = {"model.bbox_head.type": "DualAssignMaskHead"}


def compute_losses(model, batch):
    return model(**model.data_preprocessor(batch, False), mode="loss")


@pytest.mark.parametrize("seed", range(10))
def test_each_object_gets_its_own_slots(seed):
    generator = torch.Generator().manual_seed(seed)
    objects = torch.randint(5, (15,), generator=generator)
    is_used = torch.rand(15, generator=generator) < 0.1 * (seed + 1)
    slots, is_positive = group_by_object(objects, is_used, 5)
    for index in range(5):
        expected = (is_used & (objects == index)).nonzero().flatten()[:3]
        assert slots[index][is_positive[index]].tolist() == expected.tolist()


@pytest.mark.parametrize("scale", "ns")
def test_a_mask_config_adds_only_a_small_mask_branch(scale):
    names = (f"yolov10_{scale}_coco", f"yolov10_{scale}_seg_coco")
    boxes, masks = (build_detector(name).state_dict() for name in names)
    added = {name: masks[name].numel() for name in masks.keys() - boxes.keys()}
    assert boxes.keys() <= masks.keys() and all(".mask_branch." in name for name in added)
    assert sum(added.values()) < 0.06 * sum(tensor.numel() for tensor in boxes.values())


def test_masks_leave_the_box_losses_unchanged_and_need_labels():
    model, plain = build_detector("yolov10_n_seg_coco"), build_detector()
    plain.load_state_dict(model.state_dict(), strict=False)
    losses, expected = (
        compute_losses(m, add_triangle_masks(build_batch(ROWS))) for m in (model, plain)
    )
    assert losses.keys() - expected.keys() == {"loss_one2many_mask", "loss_one2one_mask"}
    torch.testing.assert_close({name: losses[name] for name in expected}, expected)
    losses["loss_one2one_mask"].backward()
    reached = {n.split(".")[2] for n, p in model.named_parameters() if p.grad is not None}
    assert reached == {"groups"}  # as for its boxes, the one-to-one gradient stops at the neck
    with pytest.raises(ConfigError, match="with_mask=True"):
        compute_losses(model, build_batch(ROWS))


def test_an_object_with_only_a_box_trains_only_its_box():
    batch = build_batch([ROWS[0]])
    batch["data_samples"][0].gt_instances.masks = PolygonMasks([[np.zeros(6)]] * 2, 64, 96)
    losses = compute_losses(build_detector("yolov10_n_seg_coco"), batch)
    assert losses["loss_one2many_mask"] == losses["loss_one2one_mask"] == 0
    assert losses["loss_one2many_box"] > 0


@pytest.mark.parametrize("rows", [ROWS, [[], []]])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolov10_n_seg_coco", {"model.bbox_head.loss_mask": dict(type="DiceLoss")}),
        ("yolov10_n_stride4", MASK_HEAD),
        ("yolov10_resnet18", MASK_HEAD),
        ("resnet18_fpn_nms_free", MASK_HEAD),
    ],
)
def test_it_mixes_with_other_parts_and_every_parameter_gets_a_gradient(name, options, rows):
    model = build_detector(name, **options, **{"model.test_cfg.score_thr": 0})
    with torch.autocast("cpu", torch.bfloat16, enabled=name == "yolov10_n_stride4"):
        losses = compute_losses(model, add_triangle_masks(build_batch(rows)))
    model.parse_losses(losses)[0].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    instances = model.eval().test_step(build_batch(rows))[0].pred_instances
    assert instances.masks.shape == (len(instances), 64, 96)
    assert instances.masks.dtype == torch.bool and len(instances)


@torch.no_grad()
@pytest.mark.parametrize("class_groups", [None, [0, 1, 1]])
def test_sparse_and_static_decoding_give_the_same_masks(class_groups):
    torch.manual_seed(0)
    head = DualAssignMaskHead(3, 8, class_groups=class_groups).eval()
    for parameter in head.parameters():
        parameter.normal_(std=0.3)
    features = [torch.randn(2, 8, 2 * n, 3 * n) for n in (4, 2, 1)] * head.group_count
    selection, levels = PostprocessConfig(0, 40), (features, head.tower_strides)
    sparse = detect_batch(head.one2one, *levels, selection, head.mask_branch)
    outputs = compute_top_outputs(head.one2one, head.mask_branch, *levels, 40, True)
    for actual, expected in zip(sparse, unpack_batch(outputs, selection, (64, 96)), strict=True):
        for first, second in zip(actual.decode_masks().masks, expected.decode_masks().masks):
            np.testing.assert_allclose(first.boxes, second.boxes, atol=1e-3)
            np.testing.assert_allclose(first.patches, second.patches, atol=1e-3)


def test_a_batch_resize_that_leaves_masks_behind_is_refused():
    resize = dict(type="BatchSyncRandomResize", random_size_range=(64, 128))
    with pytest.raises(ConfigError, match="not their masks"):
        build_detector("yolov10_n_seg_coco", **{"model.data_preprocessor.batch_augments": [resize]})
