import copy
import json

import pytest
import torch
from mmengine.hooks import Hook

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.engine.transfer.batch_norm import renormalize_batch_norm
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import build_batch, build_detector, build_runner
from yolov10_runtime.errors import ConfigError

CLASS_LAYER_KEY = "bbox_head.{}.cls_towers.{}.4.{}"


class TrainingStarted(Exception):
    pass


def run_until_first_epoch(runner):
    """Runs the hooks that precede training, and stops before the first epoch."""

    class StopHook(Hook):
        def before_train_epoch(self, runner):
            raise TrainingStarted

    runner.register_hook(StopHook())
    with pytest.raises(TrainingStarted):
        runner.train()


def get_initial_state(data, directory, name="yolov10_n_finetune", options=None, **flags):
    """Returns the model's state dict and its EMA at the start of training."""
    run_until_first_epoch(runner := build_runner(data, directory, name, options, **flags))
    average = next(hook.average for hook in runner.hooks if hasattr(hook, "average"))
    return runner.model.state_dict(), average


@pytest.fixture(scope="module")
def renamed_coco(assets, tmp_path_factory):
    """COCO's people and zebras under other names, and its dogs under the name 'cat'."""
    directory, source = tmp_path_factory.mktemp("renamed"), assets / "data/coco"
    content = json.loads((source / "annotations/instances_val2017.json").read_text())
    names = {1: "walker", 24: "stripes", 18: "cat"}
    entries = [entry for entry in content["annotations"] if entry["category_id"] in names]
    ids = {entry["image_id"] for entry in entries if entry["category_id"] != 1}
    content.update(
        categories=[dict(id=key, name=name) for key, name in sorted(names.items())],
        images=[image for image in content["images"] if image["id"] in ids],
        annotations=[entry for entry in entries if entry["image_id"] in ids],
    )
    (directory / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        (directory / split).symlink_to(source / "val2017")
        (directory / f"annotations/instances_{split}.json").write_text(json.dumps(content))
    return directory


@pytest.mark.parametrize(("name", "shift"), [("yolov10_n_finetune", 0), ("yolov10_n_stride4", 1)])
def test_new_classes_are_initialized_from_responding_classes(
    name, shift, renamed_coco, n_weights, tmp_path
):
    options = {"default_hooks.transfer": dict(type="YOLOv10TransferHook")}
    state, average = get_initial_state(
        renamed_coco, tmp_path, name, options, weights=n_weights, imgsz=256
    )
    official = read_checkpoint(n_weights).state_dict
    for branch, level in (("one2many", 0), ("one2one", 2)):
        key = CLASS_LAYER_KEY.format(branch, level + shift, "weight")
        rows, official_rows = (
            state[key].flatten(1),
            official[CLASS_LAYER_KEY.format(branch, level, "weight")].flatten(1),
        )
        assert torch.cdist(rows, official_rows).argmin(1).tolist() == [
            0,
            15,
            22,
        ]  # person, cat and zebra
        assert torch.equal(rows[1], official_rows[15]) and torch.equal(average[key], state[key])
        bias, official_bias = (
            source[CLASS_LAYER_KEY.format(branch, level_index, "bias")]
            for source, level_index in ((state, level + shift), (official, level))
        )
        assert abs(bias[2] - official_bias[22]) < 0.2  # almost only zebra responds


def test_classes_that_look_alike_start_apart(assets, n_weights, tmp_path):
    """Without that, the rows of these chess pieces would have cosine similarities near 1."""
    state, _ = get_initial_state(assets / "data/chess", tmp_path, weights=n_weights, imgsz=160)
    rows = torch.nn.functional.normalize(state[CLASS_LAYER_KEY.format("one2one", 1, "weight")])
    assert (rows.flatten(1) @ rows.flatten(1).T).fill_diagonal_(0).max() < 0.7


def test_class_without_response_keeps_initial_weights(shapes, seeded_n, tmp_path):
    unresponsive = torch.load(seeded_n)
    for name in (name for name in unresponsive if "cv3" in name and name.endswith(".2.bias")):
        unresponsive[name].fill_(-1000)
    torch.save(unresponsive, weights := tmp_path / "silent.pt")
    options = {"default_hooks.transfer.renormalise": False}
    state_with_hook, _ = get_initial_state(shapes, tmp_path / "a", options=options, weights=weights)
    options = {"default_hooks.transfer": None}
    state_without_hook, _ = get_initial_state(
        shapes, tmp_path / "b", options=options, weights=weights
    )
    assert all(
        torch.equal(state_with_hook[name], state_without_hook[name]) for name in state_without_hook
    )


def test_transfer_hook_requires_weights_hook(shapes, seeded_n, tmp_path):
    with pytest.raises(ConfigError, match="needs YOLOv10WeightsHook"):
        get_initial_state(
            shapes, tmp_path, options={"default_hooks.weights": None}, weights=seeded_n
        )


def test_renormalized_training_outputs_match_eval_outputs(seeded_n):
    model = build_detector("yolov10_n_finetune", **{"model.data_preprocessor.batch_augments": None})
    model.load_state_dict(read_checkpoint(seeded_n).state_dict)
    data = build_batch([[]] * 4, 256, 256)
    inputs = model.data_preprocessor(data)["inputs"]
    with torch.no_grad():
        before, unadapted = model.eval()(inputs), copy.deepcopy(model).train()(inputs)
        renormalize_batch_norm(model, [data], None)
        assert model.training
        torch.testing.assert_close(model.eval()(inputs), before, rtol=0, atol=1e-4)
        torch.testing.assert_close(model.train()(inputs), before, rtol=0, atol=0.01)
    assert (unadapted[0].cls_logits[0] - before[0].cls_logits[0]).abs().max() > 0.5


@pytest.mark.parametrize("is_complete", [True, False])
def test_renormalization_needs_complete_weights_and_skips_frozen_layers(
    is_complete, shapes, seeded_n, tmp_path
):
    options = {} if is_complete else {"model.backbone.num_psa_blocks": 2}
    state, average = get_initial_state(shapes, tmp_path, options=options, weights=seeded_n)
    loaded = read_checkpoint(seeded_n).state_dict
    frozen, trained = (f"backbone.stage{stage}.downsample.norm.weight" for stage in (1, 2))
    assert torch.equal(state[frozen], loaded[frozen])
    assert torch.equal(state[trained], loaded[trained]) != is_complete
    assert torch.equal(average[trained], state[trained])


@pytest.mark.parametrize(
    ("factor", "steps", "lr_ratio"),
    [(1, 200, 1), (1.25, 200, 0.8), (10, 200, 0.5), (10, 100, 0.75), (10, 50, 1)],
)
def test_few_boxes_lower_the_learning_rate(factor, steps, lr_ratio, shapes, tmp_path):
    boxes = len(load_dataset(shapes).labels.boxes)
    schedule = dict(type="YOLOv10LR", max_warmup_share=0, convert_to_iter_based=True)
    options = {"param_scheduler": [dict(schedule, full_rate_boxes=factor * boxes)]}
    runner = build_runner(shapes, tmp_path, options=options, epochs=steps // 2)
    run_until_first_epoch(runner)
    assert runner.optim_wrapper.get_lr()["lr"][0] == pytest.approx(0.01 * lr_ratio)
