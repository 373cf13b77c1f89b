"""What MMDetection's docs tell a user to write has its usual effect, or is rejected by name."""

import json

import pytest
import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner

from mmdet_yolov10 import YOLOv10Runner, evaluate, resolve, train
from mmdet_yolov10.weights import read_checkpoint
from tests.support.common import (
    assert_same_weights,
    build_detector,
    build_quick_flags,
    build_runner,
    load_shipped_config,
    read_log,
    write_child_config,
)
from yolov10_runtime.errors import ConfigError

COCO, FINETUNE = "yolov10_n_coco", "yolov10_n_finetune"
AP = "coco/bbox_mAP"


def build_config_without_shorthand(name, data, work_dir):
    cfg = load_shipped_config(name, work_dir=str(work_dir))
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(batch_size=4, num_workers=0, dataset=dict(data_root=str(data)))
        for transform in loader.dataset.pipeline:
            if transform.type in ("YOLOv10LoadImage", "YOLOv10Mosaic", "YOLOv10Letterbox"):
                transform.imgsz = 64
    cfg.model.bbox_head.num_classes, cfg.train_cfg.max_epochs = 3, 3
    cfg.default_hooks.report.plots, cfg.experiment_name = False, work_dir.name + name
    return cfg


@pytest.mark.parametrize("name", [COCO, FINETUNE])
def test_the_builtin_runner_trains_to_the_same_weights(
    name, shapes, seeded_n, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "mmdet_yolov10.weights.hub._download_from_hub", lambda _: tmp_path / seeded_n
    )
    Runner.from_cfg(build_config_without_shorthand(name, shapes, tmp_path / "builtin")).train()
    options = {"train_dataloader.num_workers": 0}
    plugin_run = train(
        name, **build_quick_flags(shapes, tmp_path / "plugin", options, epochs=3, amp=None)
    )
    assert_same_weights(tmp_path / "builtin/epoch_3.pth", plugin_run.last)
    builtin_checkpoint = read_checkpoint(tmp_path / "builtin/best.pth")
    assert (builtin_checkpoint.classes, builtin_checkpoint.imgsz) == (
        ("disc", "square", "triangle"),
        64,
    )
    stem = "backbone.stem.conv.weight"
    is_pretrained = torch.equal(
        builtin_checkpoint.state_dict[stem], read_checkpoint(seeded_n).state_dict[stem]
    )
    assert is_pretrained == (name == FINETUNE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": "elsewhere"}, r"sets data.*resolve\(cfg\)"),
        ({"model.bbox_head.num_classes": 80}, "num_classes=3"),
    ],
)
def test_the_builtin_runner_rejects_an_unresolved_config(changes, message, shapes, tmp_path):
    cfg = build_config_without_shorthand(COCO, shapes, tmp_path)
    cfg.merge_from_dict(changes)
    with pytest.raises(ConfigError, match=message):
        Runner.from_cfg(cfg).train()


TUTORIAL = """
data_root = {root!r}
metainfo = dict(classes={classes!r}, palette=[(220, 20, 60)] * 3)
def build_split(name):
    return dict(
        {dataset_type}data_root=data_root, metainfo=metainfo, data_prefix=dict(img=name + "/"),
        ann_file="annotations/instances_" + name + ".json")
train_dataloader = dict(batch_size=4, dataset=build_split("train2017"))
val_dataloader = dict(dataset=build_split("val2017"))
test_dataloader = dict(dataset=build_split("train2017"))
val_evaluator = dict(
    {metric}ann_file=data_root + "annotations/instances_val2017.json", metric="bbox")
test_evaluator = dict({metric}ann_file=data_root + "annotations/instances_train2017.json")
model = dict(backbone=dict(widen_factor=0.125), bbox_head=dict(box_channels=32))
"""


@pytest.mark.parametrize("dataset_type", ["", "type='CocoDataset', "])
@pytest.mark.parametrize("metric", ["", "type='CocoMetric', "])
def test_the_custom_dataset_tutorial_trains_and_evaluates(
    dataset_type, metric, learned, shapes, tmp_path
):
    classes = ("triangle", "disc")  # a subset, and not in the file's order
    text = TUTORIAL.format(
        root=f"{shapes}/", classes=classes, dataset_type=dataset_type, metric=metric
    )
    path = write_child_config(tmp_path, COCO, text)
    flags = build_quick_flags(
        None, tmp_path / "run", {"optim_wrapper.optimizer.lr": 0}, epochs=1, imgsz=96
    )
    runner = YOLOv10Runner.from_resolved(resolve(path, "train", weights=learned.best, **flags))
    runner.train()
    datasets = [
        getattr(runner, f"{stage}_dataloader").dataset for stage in ("train", "val", "test")
    ]
    assert [len(dataset) for dataset in datasets] == [8, 4, 8]
    assert type(datasets[0]).__name__ == ("CocoDataset" if dataset_type else "YOLOv10Dataset")
    assert type(runner.val_evaluator.metrics[0]).__name__ == (
        "CocoMetric" if metric else "YOLOv10Metric"
    )
    # If names and labels were mismatched, the transferred class weights would score zero.
    assert read_checkpoint(tmp_path / "run/best.pth").meta["best"]["score"] > 0.3
    results = {"test_evaluator.outfile_prefix": str(tmp_path / "results")}
    metrics = evaluate(
        tmp_path / "run/best.pth", config=path, cfg_options=results, work_dir=tmp_path
    )
    detections = json.loads((tmp_path / "results.bbox.json").read_text())
    assert metrics[AP] > 0.3 and {row["category_id"] for row in detections} == {1, 3}
    assert {row["image_id"] for row in detections} == set(range(1, 9))


def test_results_use_a_builtin_datasets_ids_without_an_ann_file(learned, shapes, tmp_path):
    text = TUTORIAL.format(
        root=f"{shapes}/",
        classes=("disc", "square", "triangle"),
        dataset_type="type='CocoDataset', ",
        metric="",
    )
    options = {"test_evaluator": dict(ann_file=None, outfile_prefix=str(tmp_path / "results"))}
    evaluate(
        learned.best,
        config=write_child_config(tmp_path, COCO, text),
        cfg_options=options,
        work_dir=tmp_path,
    )
    detections = json.loads((tmp_path / "results.bbox.json").read_text())
    assert {row["category_id"] for row in detections} == {1, 2, 3}


def test_changes_to_the_built_model_persist(shapes, seeded_n, tmp_path):
    cfg = load_shipped_config(
        FINETUNE, data=str(shapes), imgsz=64, epochs=1, weights=seeded_n, work_dir=str(tmp_path)
    )
    runner = RUNNERS.build(cfg)
    model, before, calls = runner.model, runner.cfg.pretty_text, []
    frozen = model.neck.bottom_up[0].entry.conv.weight.requires_grad_(False)
    for layer in (model.neck.top_down[0], model.neck.top_down[1].entry.conv):
        layer.register_forward_hook(lambda module, inputs, output: calls.append(module.training))
    runner.train()
    assert runner.model is model and runner.cfg.pretty_text == before
    assert torch.equal(
        frozen, read_checkpoint(seeded_n).state_dict["neck.bottom_up.0.entry.conv.weight"]
    )
    # One batch each to initialize class weights, to renormalize and to train; five for BatchNorm's
    # 64 images; one to validate.
    assert calls == [False] * 4 + [True] * 12 + [False] * 2


def test_testing_after_training_uses_the_ema_weights(learned, shapes, tmp_path):
    options = {
        "model": read_checkpoint(learned.best).model,
        "default_hooks.ema": dict(ramp_steps=0.1),
        "optim_wrapper.optimizer.lr": 0.5,
    }
    runner = build_runner(shapes, tmp_path, options=options, weights=learned.best, imgsz=96)
    runner.train()
    ema_metrics = evaluate(tmp_path / "epoch_2.pth", work_dir=tmp_path / "scores")
    assert runner.test() == ema_metrics and ema_metrics[AP] > 0.3
    assert "Testing the averaged (EMA) weights of the last epoch" in read_log(tmp_path)
    runner.load_checkpoint(str(learned.best))
    assert runner.test() == evaluate(learned.best, data=shapes, work_dir=tmp_path / "scores")


def test_builtin_hooks_and_checkpoint_arguments_take_effect(shapes, tmp_path):
    options = {
        "custom_hooks": [
            dict(type="CheckInvalidLossHook", interval=1),
            dict(type="NumClassCheckHook"),
            dict(type="EMAHook", momentum=0.5),
            dict(type="EarlyStoppingHook", monitor=AP, patience=2, min_delta=1),
        ],
        "default_hooks.checkpoint": dict(
            save_best=[AP, "coco/best_f1_thr"],
            rule=["greater", "less"],
            filename_tmpl="e{:03d}.pth",
            max_keep_ckpts=2,
        ),
        "val_evaluator.classwise": True,
        "train_cfg.val_interval": 1,
    }
    run = train(COCO, **build_quick_flags(shapes, tmp_path, options, epochs=9))
    names = {"best.pth", "best_coco_best_f1_thr.pth", "e002.pth", "e003.pth"}
    assert {path.name for path in tmp_path.glob("*.pth")} == names
    assert "coco/disc_precision" in run.metrics
    assert set(read_checkpoint(run.last).content) & {"ema", "ema_state_dict"} == {"ema_state_dict"}
    assert train(COCO, work_dir=tmp_path, resume=True, epochs=4).last.name == "e004.pth"


def test_the_builtin_checkpoint_hook_saves_the_best(shapes, tmp_path):
    hook = dict(type="CheckpointHook", save_best="auto", rule="greater")
    run = train(COCO, **build_quick_flags(shapes, tmp_path, {"default_hooks.checkpoint": hook}))
    assert run.best.name == "best_coco_bbox_mAP_epoch_2.pth"
    assert evaluate(run.best, work_dir=tmp_path) == pytest.approx(run.metrics)


@pytest.mark.parametrize(
    ("paramwise", "expected"),
    [
        ({}, [(0.01, 5e-4), (0.01, 0), (0.01, 0)]),
        (
            dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
            [(0.001, 5e-4), (0.001, 0), (0.01, 0)],
        ),
        (
            dict(custom_keys=dict(backbone=dict(decay_mult=2))),
            [(0.01, 1e-3), (0.01, 1e-3), (0.01, 0)],
        ),
        (dict(bias_lr_mult=2, norm_decay_mult=1), [(0.01, 5e-4), (0.01, 5e-4), (0.02, 0)]),
    ],
)
def test_paramwise_cfg_sets_learning_rate_and_decay(paramwise, expected):
    model = build_detector()
    cfg = load_shipped_config(**{"optim_wrapper.paramwise_cfg": paramwise}).optim_wrapper
    groups = build_optim_wrapper(model, cfg).optimizer.param_groups
    settings = {
        param: (group["lr"], group["weight_decay"]) for group in groups for param in group["params"]
    }
    stem, bias = model.backbone.stem, model.bbox_head.one2one.box_towers[0][2].bias
    assert [settings[param] for param in (stem.conv.weight, stem.norm.weight, bias)] == expected
    assert len(groups) <= 4 and len(settings) == len(list(model.parameters()))


@pytest.mark.parametrize(("counts", "expected"), [(1, [0] * 8), (3, [1, 2, 0, 1, 2, 0, 1, 0])])
def test_accumulative_counts_sets_the_update_interval(counts, expected, shapes, tmp_path):
    pending, options = [], {"optim_wrapper.accumulative_counts": counts, "param_scheduler": None}

    def record_iteration(runner, batch):
        pending.append(runner.optim_wrapper.pending_batch_count)

    build_runner(shapes, tmp_path, options=options, hook=record_iteration, batch_size=2).train()
    assert pending == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"auto_scale_lr": dict(enable=True, base_batch_size=64)},
            "auto_scale_lr would scale twice",
        ),
        (
            {
                "param_scheduler": [
                    dict(type="YOLOv10LR", convert_to_iter_based=True),
                    dict(type="ConstantLR"),
                ]
            },
            "YOLOv10LR sets lr",
        ),
        ({"param_scheduler": [dict(type="YOLOv10LR")]}, "convert_to_iter_based"),
        ({"val_evaluator.metric": "segm"}, "segm"),
        ({"default_hooks.checkpoint.max_keep": 1}, "max_keep"),
        ({"train_dataloader.dataset.filter_cfg": dict(bbox_min_size=3)}, "bbox_min_size"),
    ],
)
def test_an_unsupported_setting_is_named_in_the_error(options, message, shapes, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(COCO, **build_quick_flags(shapes, tmp_path, options))


def test_auto_scale_lr_scales_a_builtin_optim_wrapper_once(shapes, tmp_path):
    learning_rates = []
    options = {
        "optim_wrapper.type": "OptimWrapper",
        "auto_scale_lr": dict(enable=True, base_batch_size=16),
        "param_scheduler": [dict(type="MultiStepLR", milestones=[1], gamma=0.1)],
    }

    def record_iteration(runner, batch):
        learning_rates.append(runner.optim_wrapper.get_lr()["lr"][0])

    build_runner(shapes, tmp_path, options=options, hook=record_iteration, amp=None).train()
    assert learning_rates == pytest.approx([0.0025, 0.0025, 0.00025, 0.00025])


@pytest.mark.parametrize("workers", [0, 1])
def test_iteration_based_training_schedules_and_resumes(workers, shapes, tmp_path):
    path = write_child_config(
        tmp_path,
        COCO,
        f"""
        train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=15, val_interval=5)
        train_dataloader = dict(num_workers={workers}, sampler=dict(type="InfiniteSampler"))
        default_hooks = dict(checkpoint=dict(by_epoch=False, interval=5))
        log_processor = dict(by_epoch=False)
        """,
    )
    rows = []

    def record_iteration(runner, data_batch):
        lr = runner.message_hub.get_scalar("train/lr").current()
        rows.append((lr, len(data_batch["data_samples"][0].img_paths)))

    options = {
        "param_scheduler.0": dict(warmup_epochs=0, min_warmup_iters=0),
        "default_hooks.report.plots": True,
    }
    build_runner(shapes, tmp_path, path, options, record_iteration, epochs=None).train()
    learning_rates, mosaic_sizes = zip(*rows)
    assert learning_rates == pytest.approx([0.01 * (1 - 0.99 * index / 15) for index in range(15)])
    assert mosaic_sizes[:10] == (4,) * 10 and mosaic_sizes[13:] == (
        1,
        1,
    )  # a worker loads two batches ahead
    table = (tmp_path / "history.csv").read_text("utf-8-sig").splitlines()
    assert [line.split(",")[0] for line in table] == ["iteration", "5", "10", "15"]
    extended = {"train_cfg.max_iters": 17}
    assert (
        train(path, work_dir=tmp_path, resume=True, cfg_options=extended).last.name == "iter_17.pth"
    )


@pytest.mark.parametrize(
    "wrapper",
    [
        "RandomChoice",
        "RepeatDataset",
        "ConcatDataset",
        "ClassBalancedDataset",
        "MultiImageMixDataset",
    ],
)
def test_mosaic_closes_inside_wrappers(wrapper, shapes, tmp_path):
    cfg = build_config_without_shorthand(COCO, shapes, tmp_path)
    cfg.model.bbox_head.num_classes = 80
    inner = cfg.train_dataloader.dataset
    load, mosaic, pack = inner.pipeline
    cfg.train_dataloader.dataset = dict(
        RandomChoice=dict(inner, pipeline=[load, dict(type=wrapper, transforms=[[mosaic]]), pack]),
        RepeatDataset=dict(type=wrapper, dataset=inner, times=2),
        ConcatDataset=dict(
            type=wrapper,
            datasets=[dict(inner, metainfo=dict(classes=(name,))) for name in ("disc", "square")],
        ),
        ClassBalancedDataset=dict(type=wrapper, dataset=inner, oversample_thr=1e-3),
        MultiImageMixDataset=dict(
            type=wrapper, dataset=dict(inner, pipeline=[load]), pipeline=[mosaic, pack]
        ),
    )[wrapper]
    mosaic_sizes = {}

    def record_iteration(runner, batch):
        mosaic_sizes[runner.epoch] = len(batch["data_samples"][0].img_paths)

    runner = build_runner(None, tmp_path, Config(cfg.to_dict()), hook=record_iteration, epochs=3)
    runner.train()
    assert mosaic_sizes == {0: 4, 1: 4, 2: 1}
    assert runner.model.bbox_head.num_classes == (2 if wrapper == "ConcatDataset" else 3)


def test_the_log_file_has_the_config_and_the_environment(shapes, tmp_path, capsys):
    train(COCO, **build_quick_flags(shapes, tmp_path, epochs=1))
    log, console = read_log(tmp_path), capsys.readouterr().out
    for text in ("type='YOLOv10PAFPN'", f"PyTorch: {torch.__version__}"):
        assert text in log and text not in console
    assert "train_cfg.max_epochs=1 (was 500)" in log and "train_cfg.max_epochs" not in console


def test_verbose_prints_the_config_changes(shapes, tmp_path, capsys):
    train(COCO, **build_quick_flags(shapes, tmp_path, epochs=1, verbose=True))
    assert "train_cfg.max_epochs=1 (was 500)" in capsys.readouterr().out
