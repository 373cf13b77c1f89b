"""The default config for testing, and the steps that fit a test config to its weights."""

from typing import Any

from mmengine.config import Config

from yolov10_runtime.backends import BackendOptions, is_exported, open_backend
from yolov10_runtime.errors import ConfigError, WeightsError

from ..datasets.splitting.split_record import SplitRecord
from ..models.build import get_trusted_model_config
from ..utils.config_tree import (
    DATASET_TYPE,
    find_config_dicts,
    get_dataset_configs,
    get_imgsz,
    is_type,
    iter_config_dicts,
)
from ..utils.devices import resolve_device
from ..utils.logs import mute_logs
from ..weights import read_checkpoint
from . import derived
from .context import ResolveContext
from .files import load_config
from .held_out import pin_held_out, report_leaks
from .shorthand import set_imgsz
from .tiling import set_test_tile

# The test transforms that a checkpoint may name. Others could read files or run code.
_TRUSTED_TRANSFORMS = (
    *("LoadImageFromFile", "LoadAnnotations", "Resize", "Pad", "PackDetInputs"),
    *("YOLOv10Letterbox", "YOLOv10PackInputs"),
)
_DATA_KEYS = ("data_root", "ann_file", "data_prefix", "split", "name")
_TRAINING_KEYS = (
    *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler"),
    *("val_dataloader", "val_cfg", "val_evaluator"),
)


def build_test_config(weights: str) -> Config:
    """Builds the config for testing weights without one.

    Args:
        weights: A checkpoint, an official file, a hub name or an exported model.

    Returns:
        An unresolved config with the model, test pipeline and dataset that `weights` describes.

    Raises:
        WeightsError: The checkpoint names custom components, which only a config may do.
    """
    cfg = load_config("yolov10_n_coco")
    cfg.work_dir = "work_dirs/test"
    if is_exported(weights):
        return cfg
    checkpoint = read_checkpoint(weights)
    cfg.model = {"test_cfg": cfg.model.test_cfg, **get_trusted_model_config(checkpoint)}
    datasets = []
    for stored in get_dataset_configs(checkpoint.config or Config(), "test"):
        transforms = list(iter_config_dicts(stored.get("pipeline")))
        is_remote = any(t.get("backend_args") or t.get("file_client_args") for t in transforms)
        if is_remote or any(t.get("type") not in (None, *_TRUSTED_TRANSFORMS) for t in transforms):
            raise WeightsError(f"{weights} has custom test transforms: give its config too.")
        datasets.append(dict(cfg.test_dataloader.dataset, pipeline=stored.get("pipeline", [])))
        if not any(is_type(transform, "YOLOv10Letterbox") for transform in transforms):
            cfg.pop("tta_pipeline", None)
        if is_type(stored, DATASET_TYPE, "CocoDataset"):
            datasets[-1].update({key: stored[key] for key in _DATA_KEYS if key in stored})
    if datasets:
        joined = dict(type="ConcatDataset", datasets=datasets)
        cfg.test_dataloader.dataset = joined if len(datasets) > 1 else datasets[0]
    return cfg


def remove_training_keys(context: ResolveContext) -> None:
    """Disables training and validation. Raises ConfigError if there are no weights to test."""
    if not context.cfg.get("load_from"):
        raise ConfigError("Testing needs weights, but neither weights nor load_from is set.")
    context.cfg.update(dict.fromkeys(_TRAINING_KEYS), resume=False)


def _has_builtin_dataset(cfg: Config) -> bool:
    return not all(is_type(dataset, DATASET_TYPE) for dataset in get_dataset_configs(cfg, "test"))


def read_classes(context: ResolveContext) -> None:
    """Sets `context.classes` to the checkpoint's, unless the test dataset has to define them."""
    checkpoint = context.checkpoint
    context.classes = (checkpoint and checkpoint.classes) or ()
    if _has_builtin_dataset(context.cfg) or (checkpoint and not context.classes):
        context.classes = derived.get_class_names(context.cfg, "test")


def inspect_backend(context: ResolveContext) -> None:
    """For an export or the `backend` flag, sets `backend_model`, `backend_info` and `classes`."""
    cfg, options = context.cfg, context.options
    if context.checkpoint and not options.backend:
        return
    if options.tta:
        raise ConfigError("--tta runs in PyTorch: it needs a checkpoint, and no --backend.")
    if not find_config_dicts(cfg, ["test_dataloader"], "YOLOv10Letterbox"):
        raise ConfigError(
            "A backend needs YOLOv10Letterbox in the test pipeline, as in yolov10_n_coco."
        )
    name, precision = options.backend or "auto", "auto" if options.amp else "fp32"
    branch, custom_config = (cfg.model.get("test_cfg") or {}).get("branch"), None
    device = str(resolve_device(cfg.device)) if "device" in cfg else None
    try:
        if context.checkpoint:
            get_trusted_model_config(context.checkpoint)
    except WeightsError:  # it has custom components, which only a config may name
        custom_config = dict(model=cfg.model)
    with mute_logs():
        backend_options = BackendOptions(device, precision, branch, config=custom_config)
        info = open_backend(cfg.load_from, name, backend_options).info
    if _has_builtin_dataset(cfg) and list(context.classes) != info.classes:
        raise ConfigError(f"The test dataset and {cfg.load_from} differ in classes. Use --data.")
    context.classes, context.backend_info = info.classes, info
    context.backend_model = dict(
        type="YOLOv10BackendDetector",
        weights=cfg.load_from,
        backend=name,
        precision=precision,
        config=custom_config,
        device=device,
    )


def set_test_scale(context: ResolveContext) -> None:
    """Takes `imgsz`, `tile` and `pixel_scaling` from the weights, where the config has none."""
    cfg, info, configured = context.cfg, context.backend_info, get_imgsz(context.cfg, "test")
    model: Any = info or context.checkpoint
    imgsz = info.resolve_imgsz(configured) if info else configured or model.imgsz or 640
    if imgsz != configured:
        set_imgsz(context, imgsz)
    for letterbox in find_config_dicts(cfg, ["test_dataloader"], "YOLOv10Letterbox"):
        if info and info.rectangle:
            info.resolve_tile(letterbox.get("tile"), imgsz)  # raises for a tile
            letterbox["rectangle"] = info.rectangle
    set_test_tile(cfg, model.tile, model.whole_image_pass)
    derived.keep_pixel_scaling(cfg, model.pixel_scaling)


def pin_test_split(context: ResolveContext) -> None:
    """Holds out the images that training did, and warns of test images that it has seen."""
    cfg = context.cfg
    model: Any = context.backend_info or context.checkpoint
    record = SplitRecord(**model.split or {})
    pin_held_out(cfg, record, "test")
    report_leaks(cfg, "test", record, context.changes)
    is_held_out = any(dataset.get("held_out") for dataset in get_dataset_configs(cfg, "test"))
    if is_held_out and not (context.checkpoint or model.split):
        context.changes.warn(
            f"{cfg.load_from} does not record its training images. If it was trained on this "
            "dataset, export its checkpoint again, so that the same images are held out."
        )


def use_backend(context: ResolveContext) -> None:
    """Replaces the model with `context.backend_model`, if there is one."""
    if context.backend_model:
        cfg = context.cfg
        cfg.model = dict(context.backend_model, test_cfg=cfg.model.get("test_cfg") or {})
        cfg.load_from, cfg.test_cfg = None, dict(type="TestLoop")


def add_result_dump(context: ResolveContext) -> None:
    """Adds the metric that saves the detections to the `out` flag's file."""
    if out := str(context.options.out or ""):
        if not out.endswith((".pkl", ".pickle")):
            raise ConfigError(f"--out must end in .pkl, got {out}.")
        evaluator = context.cfg.test_evaluator
        metrics = [evaluator] if isinstance(evaluator, dict) else evaluator
        context.cfg.test_evaluator = [*metrics, dict(type="DumpDetResults", out_file_path=out)]
