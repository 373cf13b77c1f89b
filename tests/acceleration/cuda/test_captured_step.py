"""The captured training step does what `train_step` does."""

import copy

import numpy as np
import pytest
import torch
from mmengine.optim import build_optim_wrapper

from mmdet_yolov10.acceleration.cuda import graphs
from mmdet_yolov10.acceleration.cuda.padded_labels import Capacity, PaddedLabels
from mmdet_yolov10.engine import captured_step
from mmdet_yolov10.engine.captured_step import CapturedTrainStep, find_step_obstacle
from tests.support.common import (
    build_batch,
    build_detector,
    build_instances,
    generate_boxes,
    load_shipped_config,
)
from tests.support.masks import add_triangle_masks

NARROW = {"model.backbone.widen_factor": 0.125, "model.bbox_head.num_classes": 3}


def generate_rows(generator, count, width=96, height=64):
    return np.c_[generate_boxes(generator, count, width, height), generator.integers(0, 3, count)]


def generate_batch(seed, counts=(3, 2), height=64, width=96):
    generator = np.random.default_rng(seed)
    return build_batch(
        [generate_rows(generator, n, width, height) for n in counts], height, width, seed
    )


def build_trainer(device, name="yolov10_n_coco", model_options=None, **wrapper_options):
    torch.manual_seed(0)
    model, cfg = (
        build_detector(name, **NARROW | (model_options or {})).to(device).train(),
        load_shipped_config(name).optim_wrapper,
    )
    cfg.update({"amp": False, **wrapper_options})
    return model, build_optim_wrapper(model, cfg)


def flatten_state(model):
    return graphs.flatten_tensors(list(model.state_dict().values())).cpu()


def assert_trains_as_eager(device, batches, name="yolov10_n_coco", intervene=None, **options):
    """Compares each step from the same state, as rounding differences would grow over steps."""
    model, wrapper = build_trainer(device, name, **options)
    reference, reference_wrapper = build_trainer(device, name, **options)
    step = CapturedTrainStep(model, wrapper)
    for index, data in enumerate(batches):
        reference.load_state_dict(model.state_dict())
        for each_model, each_wrapper in ((model, wrapper), (reference, reference_wrapper)):
            for group in each_wrapper.optimizer.param_groups:
                group["lr"] = 1e-3 * (1 + index % 3)
            if intervene:
                intervene(index, each_model)
        initial = graphs.flatten_tensors(list(model.parameters()))
        torch.manual_seed(index)
        expected = reference.train_step(copy.deepcopy(data), reference_wrapper)
        expected_random_state = torch.get_rng_state()
        torch.manual_seed(index)
        actual = step(copy.deepcopy(data))
        assert torch.equal(torch.get_rng_state(), expected_random_state)
        torch.testing.assert_close(actual, dict(expected), rtol=1e-4, atol=1e-5, equal_nan=True)
        assert bool(wrapper.finite) == bool(reference_wrapper.finite)
        buffers = [graphs.flatten_tensors(list(m.buffers())) for m in (model, reference)]
        torch.testing.assert_close(*buffers, rtol=1e-4, atol=1e-5)
        own, other = (graphs.flatten_tensors(list(m.parameters())) for m in (model, reference))
        assert (own - other).norm() <= 0.02 * (other - initial).norm()
    return step


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("min_size", [0, 16])
def test_padding_changes_neither_losses_nor_gradients(seed, min_size):
    generator = np.random.default_rng(seed)
    model = build_detector(**NARROW, **{"model.bbox_head.one2one_assigner.min_size": min_size})
    head, outputs = model.bbox_head, model(torch.rand(3, 3, 64, 96))
    counts = generator.integers(0, 40, 3) * (seed > 0)
    targets = [build_instances(generate_rows(generator, count)) for count in counts]
    tables = head.build_candidate_tables(targets, [(8, 12), (4, 6), (2, 3)])
    labels = PaddedLabels(tables, Capacity.fit(tables, None), torch.device("cpu"))
    maps = [level for output in outputs for levels in output for level in levels]
    actual, expected = (
        head.compute_losses(outputs, labels.tables),
        head.loss_by_feat(outputs, targets),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    gradients = [torch.autograd.grad(sum(losses.values()), maps) for losses in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)


def test_operators_and_shapes_are_the_same_for_all_labels_of_one_capacity(operator_recorder):
    model, wrapper = build_trainer(torch.device("cpu"))
    step, traces = CapturedTrainStep(model, wrapper), []
    for counts in ((9, 7), (0, 0), (1, 12)):
        data = model.data_preprocessor(generate_batch(sum(counts), counts), True)
        targets = [sample.gt_instances for sample in data["data_samples"]]
        tables = model.bbox_head.build_candidate_tables(targets, [(8, 12), (4, 6), (2, 3)])
        labels = PaddedLabels(tables, Capacity(128, (1024, 256, 256)), torch.device("cpu"))
        with operator_recorder() as recorder:  # it raises on a read-back
            step._run_padded(data["inputs"], labels)
        shapes = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.shape, recorder.calls)
        traces.append(repr(shapes))
    assert len(recorder.calls) > 1000 and traces[0] == traces[1] == traces[2]


def test_class_groups_and_unlisted_classes_train_as_eager(device):
    batches = [generate_batch(seed) for seed in range(3)]
    for batch, unlisted in zip(batches, [(), (3,), ()]):
        batch["data_samples"][0].set_metainfo(dict(unlisted_labels=unlisted))
    head = dict(num_classes=5, class_groups=[1, 2, 1, 1, 0], frozen_groups=[0])
    options = {"model.keep_classes": True, **{f"model.bbox_head.{k}": v for k, v in head.items()}}
    assert assert_trains_as_eager(device, batches, model_options=options).graphs


@pytest.mark.parametrize("frozen_groups", [[], [0]])
def test_masks_train_as_eager(device, frozen_groups):
    counts = [(3, 2), (0, 0), (1, 6)]
    batches = [add_triangle_masks(generate_batch(seed, n)) for seed, n in enumerate(counts)]
    head = dict(num_classes=4, class_groups=[1, 1, 1, 0], frozen_groups=frozen_groups)
    options = {f"model.bbox_head.{key}": value for key, value in head.items() if frozen_groups}
    step = assert_trains_as_eager(device, batches, "yolov10_n_seg_coco", model_options=options)
    assert step.graphs and not step.is_eager


def test_capacity_only_grows_and_seldom():
    head, generator = build_detector(**NARROW).bbox_head, np.random.default_rng(0)
    capacities = [None]
    for count in generator.integers(0, 3000, 60):
        targets = [build_instances(generate_rows(generator, count))]
        tables = head.build_candidate_tables(targets, [(8, 12), (4, 6), (2, 3)])
        capacity = Capacity.fit(tables, capacities[-1])
        assert capacity.object_count > count
        assert all(np.greater_equal(capacity.per_level, tables[0].per_level))
        capacities.append(capacity)
    assert capacities[1:] == sorted(capacities[1:]) and len(set(capacities[1:])) <= 4


@pytest.mark.parametrize(
    ("name", "accumulation"),
    [("yolov10_n_coco", 1), ("yolov10_n_coco", 2), ("yolov10_n_finetune", 1)],
)
def test_steps_equal_eager_steps(device, name, accumulation):
    counts = [(3, 2), (0, 0), (4, 1), (300, 2), (2,), (1, 5), (3,), (2, 2), (6, 1), (1, 1)]
    batches = [generate_batch(seed, count) for seed, count in enumerate(counts)]
    step = assert_trains_as_eager(device, batches, name, accumulative_counts=accumulation)
    assert len(step.graphs) == 2 and step.wrapper._captured_step.graph


@pytest.mark.parametrize("bad_index", [0, 5])
def test_a_batch_that_is_not_finite_changes_nothing(device, bad_index):
    model, wrapper = build_trainer(device)
    step = CapturedTrainStep(model, wrapper)
    for index in range(7):
        data, before = generate_batch(index), flatten_state(model)
        if index == bad_index:
            data["inputs"] = [image * torch.nan for image in data["inputs"]]
        step(data)
        change = (flatten_state(model) - before).abs()
        assert bool(wrapper.finite) == (index != bad_index)
        if index == bad_index:  # but for BatchNorm's counts of batches
            assert set(change.unique().tolist()) == {0, 1}
    assert step.graphs


def test_freezing_and_new_settings_take_effect(device):
    def intervene(index, model):
        if index == 2:
            model.backbone.stage2.eval().requires_grad_(False)
        if index == 3:
            model.bbox_head.criterion.loss_bbox.loss_weight = 1.0
        if index == 4:
            model.bbox_head.assigners["one2many"].topk = 2

    step = assert_trains_as_eager(device, list(map(generate_batch, range(6))), intervene=intervene)
    assert step.graphs


@pytest.fixture
def eager_reasons(monkeypatch):
    reasons = []
    monkeypatch.setattr(captured_step, "log_eager_reason", lambda r: reasons.append(str(r)))
    return reasons


def test_a_hook_that_comes_later_is_called(device, eager_reasons):
    def intervene(index, model):
        if index == 2:
            model.backbone.stem.register_forward_hook(lambda module, inputs, output: 2 * output)

    step = assert_trains_as_eager(device, list(map(generate_batch, range(4))), intervene=intervene)
    assert not step.graphs and eager_reasons == ["backbone.stem (ConvUnit) has a hook"]


def test_varying_sizes_run_eagerly(device, eager_reasons):
    batches = [generate_batch(index, width=64 + 32 * index) for index in range(5)]
    assert not assert_trains_as_eager(device, batches).graphs
    assert eager_reasons == ["its batches have more than 3 shapes"]


def test_a_graph_that_disagrees_is_never_used(device, eager_reasons, monkeypatch):
    original = PaddedLabels.__init__

    def shift_boxes(self, *args):
        original(self, *args)
        self.tables[0].boxes.add_(3)

    monkeypatch.setattr(PaddedLabels, "__init__", shift_boxes)
    assert not assert_trains_as_eager(device, list(map(generate_batch, range(4)))).graphs
    assert len(eager_reasons) == 1 and "differs from eager execution in loss" in eager_reasons[0]


def test_a_loss_that_reads_back_runs_eagerly(device, eager_reasons):
    batches = list(map(generate_batch, range(2)))
    assert not assert_trains_as_eager(device, batches, "yolov10_n_mmdet_losses").graphs
    assert len(eager_reasons) == 1


def test_each_obstacle_is_named():
    class CustomBlock(torch.nn.Identity):
        pass

    changes = {
        "backbone.stem.act (CustomBlock) is a custom class": lambda model: setattr(
            model.backbone.stem, "act", CustomBlock()
        ),
        "(SyncBatchNorm) communicates": torch.nn.SyncBatchNorm.convert_sync_batchnorm,
        "neck (YOLOv10PAFPN) has a hook": lambda model: model.neck.register_forward_pre_hook(print),
        "backbone.stem.conv.weight has a gradient hook": lambda model: (
            model.backbone.stem.conv.weight.register_hook(print)
        ),
        "replaced method": lambda model: setattr(model, "train_step", print),
        "is compiled": lambda model: model.backbone.compile(),
    }
    model, wrapper = build_trainer(torch.device("cpu"))
    assert find_step_obstacle(model, wrapper) is None
    for expected, change in changes.items():
        change(changed := copy.deepcopy(model))
        assert expected in find_step_obstacle(changed, wrapper)
    assert "not a YOLOv10Detector with" in find_step_obstacle(
        build_detector("yolov10_n_rtmdet_head"), wrapper
    )
    assert "optim_wrapper is SGD" in find_step_obstacle(model, wrapper.optimizer)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_mixed_precision_is_captured_and_learns(gpu, amp):
    model, wrapper = build_trainer(gpu, amp=amp)
    step, data = CapturedTrainStep(model, wrapper), generate_batch(0, (3, 2, 4, 1))
    losses = [float(step(copy.deepcopy(data))["loss"]) for _ in range(150)]
    assert step.graphs and wrapper._captured_step.graph
    assert np.mean(losses[-5:]) < 0.7 * max(losses[:20])
    torch.cuda.set_sync_debug_mode("error")
    try:
        step._queued.clear()
        step(data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
