"""Runs the checks that precede a run, under any runner and loop."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper

from ...acceleration import accelerate
from ...evaluation.compact_masks import request_compact_masks
from ...utils.devices import validate_not_mps
from ...utils.wrappers import unwrap_detector
from .. import config_checks, data_audit
from ..optim.schedulers import list_recipe_schedulers


@HOOKS.register_module()
class YOLOv10SetupHook(Hook):
    """Validates the config and audits the training data before a run.

    It raises for unresolved shorthand, an MPS device, a class count that differs from the data's,
    conflicting learning rate settings, or a training set without targets. It warns about leaks
    between splits and about classes without targets.

    It is the only plugin hook that every config has, so it also makes the calls for which a
    built-in Runner has no other entry point: it enables the CPU kernels, passes the training
    loop to YOLOv10LR and YOLOv10Momentum, and keeps masks compact where only YOLOv10Metric reads
    them.
    """

    priority = "HIGHEST"

    def before_run(self, runner: Any) -> None:
        config_checks.validate_no_shorthand(runner.cfg)
        model = unwrap_detector(runner.model)
        validate_not_mps(next(model.parameters()).device)
        if isinstance(runner.optim_wrapper, BaseOptimWrapper):  # only training builds it
            data_audit.validate_has_boxes(runner.train_dataloader.dataset)
            config_checks.validate_class_count(model, runner.train_dataloader.dataset)
            config_checks.validate_optimization(runner)
            data_audit.audit_annotations(runner)
            data_audit.audit_pipeline(runner)
            accelerate(model, huge_pages=True)

    def before_train(self, runner: Any) -> None:
        for scheduler in list_recipe_schedulers(runner):
            scheduler.bind_loop(runner.train_loop)

    def before_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        request_compact_masks(runner, runner.val_evaluator, data_batch)

    def before_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        request_compact_masks(runner, runner.test_evaluator, data_batch)
