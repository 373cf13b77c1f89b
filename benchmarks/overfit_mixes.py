"""Checks that each config in configs/mix overfits four generated images to AP50 >= 0.9.

    python benchmarks/overfit_mixes.py [CONFIG ...]

To take minutes on a CPU, a mix trains with AdamW and without augmentation. Those that put
DualAssignHead on another detector keep that detector's pipeline and optimiser.
"""

import argparse
import copy
import sys
import tempfile
import time
from pathlib import Path

from mmengine.config import Config

from mmdet_yolov10 import YOLOv10Runner
from mmdet_yolov10.config.files import list_shipped_configs
from mmdet_yolov10.config.resolve import apply_settings
from mmdet_yolov10.datasets.synthetic import write_shapes
from mmdet_yolov10.utils.config_tree import is_type, iter_config_dicts

TARGET_AP50, IMAGE_COUNT, ITERATIONS_PER_EPOCH, MAX_EPOCHS = 0.9, 4, 25, 40
METRIC_KEY = "coco/bbox_mAP_50"


def build_overfit_config(name: str, directory: Path) -> Config:
    flags = dict(data=directory / "data", imgsz=160, epochs=MAX_EPOCHS, batch_size=IMAGE_COUNT)
    cfg = apply_settings(name, dict(weights=None), **flags)
    cfg.update(work_dir=str(directory / "run"), log_level="ERROR", randomness=dict(seed=0))
    for node in iter_config_dicts(cfg.model):  # nothing is downloaded, so nothing can stay frozen
        overrides = dict(init_cfg=None, frozen_stages=-1, norm_eval=False, initial_epoch=1)
        node.update({key: value for key, value in overrides.items() if key in node})
    if "roi_head" in cfg.model:
        cfg.model.train_cfg.rcnn.sampler.num = cfg.model.test_cfg.rpn.max_per_img = 64
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False, batch_sampler=None)
    dataset = cfg.train_dataloader.dataset
    cfg.param_scheduler = [dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=25)]
    if "nms_free" not in name:
        dataset.pipeline = _build_unaugmented_pipeline(cfg)
        cfg.model.data_preprocessor.batch_augments = None
        learning_rate = 2e-3 if "yolov10_n_" in name or "tiny" in name else 4e-4
        cfg.optim_wrapper = dict(
            optimizer=dict(type="AdamW", lr=learning_rate), clip_grad=dict(max_norm=10)
        )
    cfg.train_dataloader.dataset = dict(
        type="RepeatDataset", times=ITERATIONS_PER_EPOCH, dataset=dataset
    )
    cfg.train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=MAX_EPOCHS)
    cfg.default_hooks = dict(checkpoint=None)
    cfg.custom_hooks = [hook for hook in cfg.get("custom_hooks", []) if "EMA" not in hook.type]
    stop = dict(
        monitor=METRIC_KEY, stopping_threshold=TARGET_AP50, patience=MAX_EPOCHS, rule="greater"
    )
    cfg.custom_hooks.append(dict(type="EarlyStoppingHook", **stop))
    if "nms_free" not in name:
        cfg.custom_hooks = [hook for hook in cfg.custom_hooks if "switch_epoch" not in hook]
    return cfg


def _build_unaugmented_pipeline(cfg: Config) -> list:
    transforms = copy.deepcopy(cfg.val_dataloader.dataset.pipeline)
    load, *geometry, pack = [
        transform for transform in transforms if not is_type(transform, "LoadAnnotations")
    ]
    return [load, dict(type="LoadAnnotations"), *geometry, pack]


def overfit_model(name: str) -> tuple[float, int]:
    """Trains the config `name` from scratch, and returns its AP50 and iteration count."""
    with tempfile.TemporaryDirectory() as temporary:
        write_shapes(Path(temporary, "data"), train=IMAGE_COUNT, val=0)
        runner = YOLOv10Runner.from_cfg(build_overfit_config(name, Path(temporary)))
        runner.train()
        return runner.message_hub.get_scalar(f"val/{METRIC_KEY}").current(), runner.iter


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    mixes = [name for name, path in list_shipped_configs().items() if path.parent.name == "mix"]
    parser.add_argument("configs", nargs="*", default=mixes)
    names, failure_count = parser.parse_args().configs, 0
    print("| Mix | AP50 | Iterations | Seconds |\n|---|---|---|---|")
    for name in names:
        start = time.perf_counter()
        ap50, iterations = overfit_model(name)
        failure_count += ap50 < TARGET_AP50
        seconds = time.perf_counter() - start
        print(f"| `{name}` | {ap50:.3f} | {iterations} | {seconds:.0f} |", flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
