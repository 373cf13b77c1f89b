"""Aligns loaded weights to the model, and adds the model's description to saved checkpoints."""

from dataclasses import asdict
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import BaseLoop

from yolov10_runtime.classes import match_classes
from yolov10_runtime.errors import WeightsError, format_truncated_list

from ...datasets import YOLOv10Dataset
from ...datasets.splitting.split_record import SplitRecord
from ...utils.config_tree import format_config, get_imgsz, get_scale, is_type, iter_config_dicts
from ...utils.console import log_detail
from ...utils.wrappers import get_metainfo, unwrap_datasets, unwrap_detector
from ...weights import Checkpoint, build_metadata, convert_to_plain_data, read_checkpoint
from ...weights.matching import WeightTransfer, transfer_weights
from ..loops import YOLOv10TrainLoop


@HOOKS.register_module()
class YOLOv10WeightsHook(Hook):
    """Loads the weights that match the model, with class rows matched by name; logs the rest.

    Resuming, validation and testing need every weight. The hook also reduces saved checkpoints to
    tensors and plain data, and adds the model's description to them.
    """

    priority = "HIGH"  # before an EMA hook copies the weights

    def __init__(self) -> None:
        self.transfer: WeightTransfer | None = None  # from loading until training starts
        self._split = SplitRecord()  # of the loaded weights, and then of this run too

    def before_run(self, runner: Any) -> None:
        """Drops a Pretrained `init_cfg` whose download would only be overwritten."""
        if not runner._load_from:
            return
        for name, module in unwrap_detector(runner.model).named_modules():
            if is_type(getattr(module, "init_cfg", None), "Pretrained"):
                stored_state = read_checkpoint(runner._load_from).state_dict
                if stored_state.keys() >= module.state_dict(prefix=name and f"{name}.").keys():
                    module.init_cfg = None

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        content = dict(checkpoint) if "state_dict" in checkpoint else dict(state_dict=checkpoint)
        loaded = Checkpoint(str(runner._load_from or "The checkpoint"), content)
        loaded.meta.pop("config", None)  # MMEngine's resume would execute it
        self._split = SplitRecord(**loaded.split or {})
        loops = (runner._train_loop, runner._test_loop, runner._val_loop)
        datasets = [loop.dataloader.dataset for loop in loops if isinstance(loop, BaseLoop)]
        model, self._source = unwrap_detector(runner.model), loaded.source
        groups = getattr(getattr(model, "bbox_head", None), "class_groups", None)
        classes = get_metainfo(datasets[0]).get("classes") if datasets else None  # the running loop
        self.transfer = transfer_weights(loaded, model.state_dict(), classes, groups)
        checkpoint["state_dict"] = self.transfer.state_dict
        if runner._resume and isinstance(runner.optim_wrapper, BaseOptimWrapper):
            loaded.validate_resumable(classes)
            self._validate_complete(runner)
            _validate_parameter_groups(loaded, runner.optim_wrapper)
            # MMEngine compares pickled metadata, and would warn even if the values are equal.
            loaded.meta["dataset_meta"] = datasets[0].metainfo
        elif getattr(model, "keep_classes", False) and not self.transfer.is_complete:
            if self.transfer.lacks_only_masks:
                raise WeightsError(
                    f"keep_classes cannot give masks to the classes of {loaded.source}, which has "
                    "none. Start from weights with masks, or train without keep_classes."
                )
            self._validate_complete(runner)  # random layers would stay frozen

    def before_train(self, runner: Any) -> None:
        transfer, self.transfer = self.transfer, None
        if transfer and not runner._resume:
            self._log_transfer(runner, transfer)
            is_usable = transfer.is_complete and transfer.known_labels and not transfer.new_classes
            if is_usable and isinstance(runner.train_loop, YOLOv10TrainLoop):
                runner.train_loop.validates_initial_weights = True
        datasets = unwrap_datasets(runner.train_dataloader.dataset)
        datasets = [dataset for dataset in datasets if isinstance(dataset, YOLOv10Dataset)]
        self._split = self._split.add_round(
            [dataset.labels for dataset in datasets], [dataset.held_out for dataset in datasets]
        )

    def _log_transfer(self, runner: Any, transfer: WeightTransfer) -> None:
        """Logs what was loaded, and the classes that the result will no longer detect."""
        summary = "every weight" if transfer.is_complete else "the weights that match"
        if transfer.lacks_only_masks:
            summary = "every weight for boxes"
        if transfer.new_classes:
            summary += f", except for {len(transfer.new_classes)} new classes"
        runner.logger.info(f"Transferred from {self._source}: {summary}.")
        for line in transfer.mismatches:
            log_detail(f"Not transferred: {line}")
        classes = get_metainfo(runner.train_dataloader.dataset).get("classes") or ()
        source_classes = transfer.source_classes or ()
        matches = match_classes(source_classes, classes)
        if classes and (lost := [name for name, m in zip(source_classes, matches) if m is None]):
            runner.logger.info(
                f"The result will no longer detect {format_truncated_list(lost, 3)}. "
                "--keep-classes keeps them."
            )
            log_detail(f"No longer detected: {', '.join(lost)}")

    def _validate_complete(self, runner: Any) -> None:
        if self.transfer and self.transfer.mismatches:
            raise WeightsError(
                f"{self._source} does not fit the model: {'; '.join(self.transfer.mismatches)}. "
                "Use the config and the classes that these weights were trained with, or --data."
            )

    before_val = before_test = _validate_complete

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        meta, cfg = checkpoint["meta"], runner.cfg
        if "model" in cfg:
            stage = "val" if cfg.get("val_dataloader") else "train"
            imgsz, (tile, whole_image_pass) = get_imgsz(cfg, stage) or 640, get_scale(cfg, stage)
            settings: dict = dict(whole_image_pass=whole_image_pass, split=asdict(self._split))
            for node in iter_config_dicts(cfg.get(f"{stage}_dataloader")):
                settings.update((key, node[key]) for key in node.keys() & {"pixel_scaling"})
            meta["yolov10"] = build_metadata(cfg.model, None, imgsz, tile, **settings)["yolov10"]
            meta["cfg"] = format_config(cfg)
        checkpoint["meta"], hub = convert_to_plain_data(meta), checkpoint.pop("message_hub")
        if "optimizer" in checkpoint:
            info = convert_to_plain_data(hub["runtime_info"])
            resumed = dict.fromkeys(info, True)
            checkpoint["message_hub"] = dict(
                log_scalars={}, runtime_info=info, resumed_keys=resumed
            )


def find_weights_hook(runner: Any) -> YOLOv10WeightsHook | None:
    """Returns the runner's hook, whose `transfer` is set until its `before_train` has run."""
    return next((hook for hook in runner.hooks if isinstance(hook, YOLOv10WeightsHook)), None)


def _validate_parameter_groups(checkpoint: Checkpoint, wrapper: Any) -> None:
    states = (checkpoint.content["optimizer"], wrapper.state_dict())
    stored_sizes, current_sizes = (
        [len(group["params"]) for group in state["param_groups"]] for state in states
    )
    if stored_sizes != current_sizes:
        raise WeightsError(
            f"{checkpoint.source} was trained with other parameter groups (sizes "
            f"{format_truncated_list(stored_sizes)}) than this run has "
            f"({format_truncated_list(current_sizes)}). frozen_stages and paramwise_cfg cannot "
            "change on resuming: start a new run from it with --weights."
        )
