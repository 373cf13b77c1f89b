"""The `tta` flag."""

import copy

from yolov10_runtime.errors import ConfigError, format_truncated_list

from ..utils.config_tree import find_config_dicts, get_dataset_configs, get_imgsz
from .context import ResolveContext
from .flipping import find_chiral_classes
from .masks import predicts_masks
from .plugin_components import PACKED_KEYS


def apply_tta(context: ResolveContext) -> None:
    """Wraps the model and the test pipeline for test-time augmentation, if `tta` is set.

    Without a `tta_pipeline`, the horizontally flipped image is added, as in MMDetection.
    """
    if not context.options.tta:
        return
    if predicts_masks(context):
        raise ConfigError(
            "--tta cannot merge masks: MMDetection's DetTTAModel supports only boxes."
        )
    cfg, imgsz = context.cfg, get_imgsz(context.cfg, "test") or 640
    for dataset in get_dataset_configs(cfg, "test"):
        load, *transforms, pack = dataset.pipeline
        keys = (*pack.get("meta_keys", PACKED_KEYS), "flip", "flip_direction")
        flips = [dict(type="RandomFlip", prob=probability) for probability in (0.0, 1.0)]
        views = [flips, *([transform] for transform in transforms), [dict(pack, meta_keys=keys)]]
        default_pipeline = [load, dict(type="TestTimeAug", transforms=views)]
        dataset.pipeline = copy.deepcopy(cfg.get("tta_pipeline")) or default_pipeline
    for letterbox in find_config_dicts(cfg, ["test_dataloader"], "YOLOv10Letterbox"):
        letterbox.setdefault("imgsz", imgsz)
    tta_cfg = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=100)
    tta_model = cfg.get("tta_model") or dict(type="DetTTAModel", tta_cfg=tta_cfg)
    cfg.model = dict(tta_model, module=cfg.model)
    flips = find_config_dicts(cfg, ["test_dataloader"], "RandomFlip")
    if (chiral := find_chiral_classes(context.classes)) and any(flip.get("prob") for flip in flips):
        raise ConfigError(
            f"--tta flips images, which would confuse {format_truncated_list(chiral)}. "
            "Configure a tta_pipeline without RandomFlip."
        )
