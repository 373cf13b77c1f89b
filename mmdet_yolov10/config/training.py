"""The steps that derive a training config's values from its data and its initial weights."""

from pathlib import Path

from mmdet.registry import MODELS
from mmengine.config import Config

from yolov10_runtime.classes import merge_classes
from yolov10_runtime.errors import ConfigError

from ..engine import run_directory
from ..utils.config_tree import (
    find_config_dicts,
    get_dataset_configs,
    get_imgsz,
    get_plugin_datasets,
    get_tile,
    is_type,
    iter_config_dicts,
)
from ..weights import Checkpoint, match_state_dict, read_checkpoint, select_prefix
from . import derived
from .context import ResolveContext
from .held_out import get_initial_record, pin_held_out, report_leaks
from .shorthand import set_imgsz
from .tiling import copy_training_tiles, decide_tiles, is_tile_automatic, set_tile


def read_classes(context: ResolveContext) -> None:
    """Sets `context.classes` to the training data's, or if that is missing to the checkpoint's.

    With `keep_classes`, they are the checkpoint's, followed by the data's new ones.
    """
    cfg = context.cfg
    context.classes = known = (context.checkpoint and context.checkpoint.classes) or ()
    if context.keeps_classes and not known:
        raise ConfigError("keep_classes needs initial weights that name their classes: --weights.")
    if context.keeps_classes and get_dataset_configs(cfg, "train") != get_plugin_datasets(
        cfg, "train"
    ):
        raise ConfigError("keep_classes needs YOLOv10Dataset, which matches classes by name.")
    context.data_classes = derived.get_class_names(cfg, "train")
    if context.keeps_classes:
        context.classes = tuple(merge_classes(known, context.data_classes))
    else:
        context.classes = context.data_classes or known


def fit_to_initial_weights(context: ResolveContext) -> None:
    """Validates a resumed checkpoint, or unfreezes the stages that the initial weights lack."""
    if context.checkpoint and context.is_resuming:
        context.checkpoint.validate_resumable(context.classes)
        derived.keep_pixel_scaling(context.cfg, context.checkpoint.pixel_scaling)
    else:
        _unfreeze_uninitialized_stages(context.cfg, context.checkpoint)


def _unfreeze_uninitialized_stages(cfg: Config, checkpoint: Checkpoint | None) -> None:
    """Lowers `frozen_stages` to the last stage that the weights initialize completely."""
    backbone = derived.get_detector_config(cfg).get("backbone")
    if not is_type(backbone, "YOLOv10Backbone") or backbone.get("frozen_stages", -1) < 0:
        return
    pretrained = find_config_dicts(backbone, ["init_cfg"], "Pretrained")
    if not checkpoint and pretrained:
        if not any(iter_config_dicts([backbone.get("blocks"), backbone.get("plugins")])):
            return
        checkpoint = read_checkpoint(pretrained[0].checkpoint)
    state = select_prefix(checkpoint.state_dict, "backbone") if checkpoint else {}
    match = match_state_dict(MODELS.build(backbone).state_dict(), state)
    stages = [name.partition(".")[0] for name in (*match.missing, *match.reshaped)]
    first_random = min((0 if stage == "stem" else int(stage[-1]) for stage in stages), default=5)
    backbone.frozen_stages = min(backbone.frozen_stages, first_random - 1)


def pin_validation_split(context: ResolveContext) -> None:
    """Fixes the held-out images, and warns of validation images that the weights have seen."""
    record = get_initial_record(context.checkpoint, context.classes)
    pin_held_out(context.cfg, record, "resume" if context.is_resuming else "train")
    if not context.is_resuming:
        report_leaks(context.cfg, "val", record, context.changes)


def adopt_checkpoint_scale(context: ResolveContext) -> None:
    """Takes unset scales from weights whose classes must see images as they did in training.

    That holds with `keep_classes`. It also holds without a task if the weights have the data's
    classes: the runner may be asked to test them, as MMDetection's test.py does. All stages
    change, so that they stay consistent.
    """
    cfg, checkpoint = context.cfg, context.checkpoint
    if context.is_resuming or not checkpoint:
        return
    if not context.keeps_classes and (context.task or checkpoint.classes != tuple(context.classes)):
        return
    derived.keep_pixel_scaling(cfg, checkpoint.pixel_scaling)
    if checkpoint.imgsz and not any(get_imgsz(cfg, stage) for stage in ("train", "val", "test")):
        set_imgsz(context, checkpoint.imgsz)
        context.changes.info(f"Using imgsz={checkpoint.imgsz}, as the weights were trained.")
    loaders = find_config_dicts(cfg, ["train_dataloader"], "YOLOv10LoadImage")
    is_unset = loaders and all(loader.get("tile", "auto") == "auto" for loader in loaders)
    if is_unset and (checkpoint.tile or is_tile_automatic(cfg)):
        set_tile(cfg, checkpoint.tile, test_only=False)
        for loader in loaders if checkpoint.whole_image_pass else ():
            loader["whole_image_pass"] = True
        context.changes.info(f"Using tile={checkpoint.tile or 'off'}, as the weights were trained.")


def report_kept_classes(context: ResolveContext) -> None:
    """Logs the plan of a new run with `keep_classes`, and keeps the weights' detection limit."""
    cfg, checkpoint = context.cfg, context.checkpoint
    if not (context.keeps_classes and checkpoint) or context.is_resuming:
        return
    new_count = len(context.classes) - len(checkpoint.classes or ())
    kept_count = len(context.classes) - len(context.data_classes)
    context.changes.info(
        f"Classes: {kept_count} kept unchanged, {len(context.data_classes) - new_count} refined, "
        f"{new_count} added. The backbone and the neck are frozen."
    )
    imgsz, tile = checkpoint.imgsz or 640, checkpoint.tile
    if kept_count and (get_imgsz(cfg, "train") or 640, get_tile(cfg, "train")) != (imgsz, tile):
        context.changes.warn(
            f"The kept classes give their former results only at their former scale: predict with "
            f"--imgsz {imgsz} --tile {tile or 'off'}."
        )
    limit = ((checkpoint.model or {}).get("test_cfg") or {}).get("max_per_img", 0)
    if limit > 300 == (cfg.model.get("test_cfg") or {}).get("max_per_img"):
        cfg.model.test_cfg.max_per_img = limit


def decide_training_tile(context: ResolveContext) -> None:
    """Decides `tile="auto"` and `whole_image_pass` from the training labels."""
    for reason in decide_tiles(context.cfg, context.checkpoint if context.is_resuming else None):
        context.changes.info(reason)


def set_evaluation_scale(context: ResolveContext) -> None:
    """Gives the validation and test pipelines the `tile` and `imgsz` of training."""
    cfg = context.cfg
    copy_training_tiles(cfg)
    if not get_imgsz(cfg, "test"):
        set_imgsz(context, get_imgsz(cfg, "val") or 640, test_only=True)


def select_run_directory(context: ResolveContext) -> None:
    """For the "train" task, replaces a `work_dir` that holds another run with a subdirectory."""
    if context.task == "train":
        cfg = context.cfg
        resumed = cfg.load_from if context.is_resuming else None
        cfg.work_dir = str(next(run_directory.iter_free_directories(Path(cfg.work_dir), resumed)))
