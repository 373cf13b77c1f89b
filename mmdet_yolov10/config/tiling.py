"""The `tile` setting: training on tiles, and evaluating whole images at the tiles' scale."""

import copy

from mmengine.config import Config

from yolov10_runtime.errors import ConfigError, format_truncated_list

from ..datasets.annotations import AnnotationTable
from ..datasets.dataset import DatasetSelection
from ..datasets.tile_planning import TILED_IMGSZ, choose_tile, find_large_classes
from ..utils.config_tree import (
    DATASET_TYPE,
    SIZED_TRANSFORMS,
    find_config_dicts,
    get_dataset_configs,
    get_imgsz,
    get_scale,
    get_tile,
)
from ..weights import Checkpoint

_EVALUATION_KEYS = ("val_dataloader", "test_dataloader", "tta_pipeline")


def _find_loaders(cfg: Config | dict) -> list[dict]:
    return find_config_dicts(cfg, ["train_dataloader"], "YOLOv10LoadImage")


def _find_letterboxes(cfg: Config | dict) -> list[dict]:
    return find_config_dicts(cfg, _EVALUATION_KEYS, "YOLOv10Letterbox")


def set_tile(cfg: Config | dict, tile: int | str | bool | None, test_only: bool) -> None:
    """Writes `tile` to the training YOLOv10LoadImage and to the evaluation YOLOv10Letterbox.

    Args:
        cfg: The config to modify.
        tile: The tile side in source pixels, or "auto". "off", False and None disable tiling.
        test_only: Leave the training pipeline unchanged.

    Raises:
        ConfigError: The pipelines lack those transforms.
    """
    loaders, letterboxes = [] if test_only else _find_loaders(cfg), _find_letterboxes(cfg)
    tile = None if tile in ("off", False) else tile
    if tile and not (letterboxes and (loaders or test_only)):
        raise ConfigError("tile needs YOLOv10LoadImage and YOLOv10Letterbox in the pipelines.")
    for loader in loaders:
        if isinstance(loader.get("tile"), int) and loader["tile"] != tile:
            loader.pop("whole_image_pass", None)  # it was decided for the previous tile
        loader["tile"] = tile
    for letterbox in letterboxes if tile != "auto" else ():
        if tile or test_only or "tile" in letterbox:  # in testing, None overrides the checkpoint's
            letterbox["tile"] = tile


def _find_undecided_loaders(cfg: Config | dict) -> list[dict]:
    return [
        loader
        for loader in _find_loaders(cfg)
        if loader.get("tile") == "auto"
        or (isinstance(loader.get("tile"), int) and "whole_image_pass" not in loader)
    ]


def is_tile_automatic(cfg: Config | dict) -> bool:
    """Returns whether `decide_tiles` has a `tile` or a `whole_image_pass` to decide in `cfg`."""
    return bool(_find_undecided_loaders(cfg))


def _split_by_dataset(cfg: Config) -> list[dict]:
    """Returns a view of `cfg` for each training dataset, with its own evaluation datasets."""
    datasets, views = get_dataset_configs(cfg, "train"), []
    if len(datasets) < 2:
        return [{key: cfg.get(key) for key in ("train_dataloader", *_EVALUATION_KEYS)}]
    evaluated = [node for stage in ("val", "test") for node in get_dataset_configs(cfg, stage)]
    for dataset in datasets:
        root = dataset.get("data_root")
        paired = [node for node in evaluated if root and node.get("data_root") == root]
        evaluated = [node for node in evaluated if not root or node.get("data_root") != root]
        # The copies stand in for a dataset that is not evaluated.
        paired = paired or copy.deepcopy(_find_letterboxes(cfg))
        views.append(dict(train_dataloader=dataset, val_dataloader=paired))
    return views


def decide_tiles(cfg: Config, resumed: Checkpoint | None = None) -> list[str]:
    """Replaces each dataset's `tile="auto"` with a number or None, and sets `whole_image_pass`.

    Args:
        cfg: The config to modify. Only a YOLOv10Dataset is tiled automatically.
        resumed: The checkpoint of a resumed run, whose `whole_image_pass` is kept.

    Returns:
        One line of explanation for each decision.
    """
    reasons, views = [], _split_by_dataset(cfg)
    # Several datasets share their batches, and so the default size.
    tiled_imgsz = get_imgsz(cfg, "train") or (TILED_IMGSZ if len(views) == 1 else 640)
    for view in filter(is_tile_automatic, views):
        datasets = find_config_dicts(view, ["train_dataloader"], DATASET_TYPE)
        selection = DatasetSelection.from_config(datasets[0]) if datasets else None
        labels = selection.load_labels() if selection and _find_letterboxes(view) else None
        prefix = f"{selection.default_name}: " if selection and len(views) > 1 else ""
        lines = _decide_tile(view, labels, tiled_imgsz, resumed if len(views) == 1 else None)
        reasons += [prefix + line for line in lines]
    return reasons


def _decide_tile(
    cfg: dict, labels: AnnotationTable | None, tiled_imgsz: int, resumed: Checkpoint | None
) -> list[str]:
    """Decides for one dataset's view of a config. Without `labels`, "auto" disables tiling."""
    reasons = []
    if any(loader["tile"] == "auto" for loader in _find_undecided_loaders(cfg)):
        configured_imgsz, tile = get_imgsz(cfg, "train"), None
        if labels is not None:
            tile, reason = choose_tile(labels, configured_imgsz or 640, tiled_imgsz)
            reasons += [reason] if reason else []
        set_tile(cfg, tile, test_only=False)
        keys = ("train_dataloader", *_EVALUATION_KEYS)
        for transform in find_config_dicts(cfg, keys, *SIZED_TRANSFORMS) if tile else ():
            transform.setdefault("imgsz", tiled_imgsz)
    for loader in _find_undecided_loaders(cfg):
        if resumed:  # an epoch must keep its samples
            if resumed.whole_image_pass:
                loader["whole_image_pass"] = True
        # False is never written, so that a dumped config is decided again for other data.
        elif labels is not None and (large_classes := find_large_classes(labels, loader["tile"])):
            loader["whole_image_pass"] = True
            reasons.append(
                f"Boxes of {format_truncated_list(large_classes)} are too large for a tile: "
                "training and prediction also use whole images."
            )
    return reasons


def copy_training_tiles(cfg: Config) -> None:
    """Evaluates each training dataset at its own scale, and any other at the model's."""
    views, (tile, whole_image_pass) = _split_by_dataset(cfg), get_scale(cfg, "train")
    if len(views) == 1 or not tile:
        return set_test_tile(cfg, tile)
    for view in views:
        has_pass = any(loader.get("whole_image_pass") for loader in _find_loaders(view))
        for letterbox in _find_letterboxes(view):
            letterbox.setdefault("tile", get_tile(view, "train"))
            letterbox["whole_image_pass"] = has_pass
    for letterbox in _find_letterboxes(cfg):
        letterbox.setdefault("tile", tile)
        letterbox.setdefault("whole_image_pass", whole_image_pass)


def set_test_tile(cfg: Config, tile: int | None, whole_image_pass: bool = False) -> None:
    """Makes evaluation use the tiling of training, unless the config or a flag has set another.

    Args:
        cfg: The config to modify.
        tile: The tile side of training, in source pixels; None if it used no tiles.
        whole_image_pass: A stored model's value. A training pipeline in `cfg` overrides it.
    """
    loaders = _find_loaders(cfg)
    for letterbox in _find_letterboxes(cfg) if tile else ():
        letterbox.setdefault("tile", tile)
        if any(loader.get("whole_image_pass") for loader in loaders):
            letterbox["whole_image_pass"] = True
        elif loaders:
            letterbox.pop("whole_image_pass", None)
        elif whole_image_pass:
            letterbox.setdefault("whole_image_pass", True)
