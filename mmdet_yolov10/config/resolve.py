"""`resolve`: the ordered steps from a config, its shorthand and flags to an ordinary config."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope

from yolov10_runtime.errors import DataError

from ..patches.config_snapshot import take_snapshot
from ..utils.config_tree import is_type
from ..utils.read_cache import cache_reads
from . import derived, resuming, scoring, settings, training
from .context import ResolveContext
from .data_sources import name_datasets, report_unlisted_classes
from .files import ConfigSource
from .flipping import disable_unsafe_flip
from .machine import fit_to_machine
from .masks import configure_mask_metrics, configure_training_masks
from .plugin_components import add_plugin_components
from .tta import apply_tta

# Steps by the label under which their changes are logged.
type Steps = dict[str, Sequence[Callable[[ResolveContext], None]]]

_SETTING_STEPS: Steps = {
    "Shorthand": [settings.apply_config_shorthand],
    "Edits after reading the config": [settings.restore_edits],
    "Flags": [settings.apply_flags],
    "Options": [settings.apply_cfg_options],
}
_TRAIN_STEPS: Steps = {
    "To resume": [resuming.select_checkpoint],
    "From the data and the weights": [
        derived.order_builtin_classes,
        training.read_classes,
        training.fit_to_initial_weights,
        derived.configure_model,
        derived.set_model_classes,
        training.pin_validation_split,
        training.adopt_checkpoint_scale,
        training.decide_training_tile,
        training.set_evaluation_scale,
        training.report_kept_classes,
        configure_training_masks,
        configure_mask_metrics,
        name_datasets,
        report_unlisted_classes,
        disable_unsafe_flip,
        derived.adjust_max_detections,
        derived.reapply_model_options,
        training.select_run_directory,
    ],
}
_TEST_STEPS: Steps = {
    "For testing": [scoring.remove_training_keys],
    "From the data and the weights": [
        derived.order_builtin_classes,
        scoring.read_classes,
        derived.configure_model,
        scoring.inspect_backend,
        scoring.set_test_scale,
        derived.set_model_classes,
        scoring.pin_test_split,
        configure_mask_metrics,
        name_datasets,
        derived.adjust_max_detections,
        derived.reapply_model_options,
    ],
    "Test flags": [scoring.use_backend, apply_tta, scoring.add_result_dump],
}
_FINAL_STEPS: Steps = {
    "For this machine": [fit_to_machine],
    "For the plugin's components": [add_plugin_components],
}


def resolve(
    config: ConfigSource, task: str | None = None, cfg_options: dict | None = None, **flags: Any
) -> Config:
    """Turns a config and flags into an ordinary config, which any Runner can run.

    In order of increasing precedence, it applies the config, its shorthand, edits made to a
    `Config` after it was read, `flags` and `cfg_options`. It then derives the values that depend
    on the data, the weights and the machine, and logs every change.

    Args:
        config: A file, the name of a shipped config, a `Config` or a dict. It is not modified.
        task: "train" or "test". With None, the result serves both, and missing data is reported
            only by the loop that needs it.
        cfg_options: Values by dotted key, as --cfg-options takes them.
        **flags: The keywords of `train`, or for "test" those of `evaluate` and `weights`. None
            means unset.

    Returns:
        A new config without shorthand.

    Raises:
        TypeError: `task` does not take one of the flags.
        UserError: A setting, the dataset or the weights are invalid.
    """
    with cache_reads():
        context = ResolveContext.from_arguments(config, task, cfg_options, flags)
        _select_run(context)
        _run_steps(context, _SETTING_STEPS)
        if task != "test":
            _run_steps(context, _TRAIN_STEPS)
        elif not is_type(context.cfg.model, "YOLOv10BackendDetector"):  # already resolved
            _run_steps(context, _TEST_STEPS)
        _run_steps(context, _FINAL_STEPS)
    vars(context.cfg)["resolved_by"] = context.changes.lines  # not a key; the runner logs it
    return context.cfg


@cache_reads()
def apply_settings(config: ConfigSource, cfg_options: dict | None = None, **flags: Any) -> Config:
    """Runs only the first steps of `resolve`, which read neither data nor weights.

    Args:
        config: A file, the name of a shipped config, a `Config` or a dict. It is not modified.
        cfg_options: Values by dotted key.
        **flags: The keywords of `train`.

    Returns:
        A new config with its shorthand, `flags` and `cfg_options` applied.
    """
    context = ResolveContext.from_arguments(config, "train", cfg_options, flags, "WARNING")
    _run_steps(context, _SETTING_STEPS)
    return context.cfg


def _select_run(context: ResolveContext) -> None:
    """Sets `work_dir` and `launcher`, in the stored config of the run if it is resumed."""
    cfg, options = context.cfg, context.options
    default_directory = f"work_dirs/{Path(cfg.filename or 'run').stem}"
    work_dir = os.fspath(options.work_dir or cfg.get("work_dir") or default_directory)
    launcher = options.launcher or cfg.get("launcher", "none")
    if launcher == "none" and "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = "pytorch"  # otherwise each process would train alone, in the same directory
    if options.resume:
        resuming.load_stored_config(context, work_dir)
    context.cfg.update(work_dir=work_dir, launcher=launcher)


def _run_steps(context: ResolveContext, steps: Steps) -> None:
    cfg, deferred_errors = context.cfg, [] if context.task else [DataError]
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope", "mmdet")):
        for label, functions in steps.items():
            with context.changes.by(label, cfg):
                for function in functions:
                    with suppress(*deferred_errors):
                        function(context)
    take_snapshot(cfg)  # so that a later `resolve` does not take these changes for a script's
