"""The inputs and intermediate results that the steps of `resolve` share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from mmengine.config import Config

from yolov10_runtime.backends import is_exported
from yolov10_runtime.backends.info import ModelInfo
from yolov10_runtime.options import SHORTHAND, Options, list_option_names
from yolov10_runtime.ranges import validate_ranges

from ..patches.config_snapshot import get_snapshot
from ..utils.config_tree import flatten_config
from ..weights import Checkpoint, read_checkpoint
from .change_log import ChangeLog
from .files import ConfigSource, load_config


@dataclass
class ResolveContext:
    """The state of one `resolve` call. Each step takes it, and modifies `cfg` in place.

    The dataset index is in the `cache_reads` block around the steps, which the runner shares.

    Attributes:
        cfg: A copy of the caller's config.
        task: "train", "test", or None if the result has to serve both.
        options: The flags, overridden by the shorthand keys of `cfg_options`.
        shorthand: The shorthand that the caller set, by name. None cancels the config's value.
        cfg_options: The other dotted keys and their values.
        edits: The values that a script changed after reading the config, by key path.
        original_load_from: `load_from` before those edits.
        is_flip_configured: Whether flipping was set explicitly, or by an earlier `resolve`.
        resume_checkpoint: The checkpoint that the `resume` flag selected.
        initial_weights: The value of the `weights` shorthand.
        classes: The class names in the order of the model's outputs.
        data_classes: Those that the training data lists; with `keep_classes`, not all.
        backend_model: The config of the detector that replaces the model to test a backend.
        backend_info: The description of that backend's model.
    """

    cfg: Config
    task: str | None
    options: Options
    shorthand: dict[str, Any]
    cfg_options: dict[str, Any]
    changes: ChangeLog
    edits: dict[tuple, Any] = field(default_factory=dict)
    original_load_from: str | None = None
    is_flip_configured: bool = False
    resume_checkpoint: str | None = None
    initial_weights: str = ""
    classes: Sequence[str] = ()
    data_classes: Sequence[str] = ()
    backend_model: dict | None = None
    backend_info: ModelInfo | None = None

    @classmethod
    def from_arguments(
        cls,
        config: ConfigSource,
        task: str | None,
        cfg_options: dict | None,
        flags: dict[str, Any],
        log_level: str | None = None,
    ) -> Self:
        """Validates the arguments of `resolve` and loads the config.

        Raises:
            TypeError: `flags` has a name that `task` does not take.
            ConfigError: A value is out of range, or the config cannot be read.
        """
        if task not in ("train", "test", None):
            raise ValueError(f"task must be 'train', 'test' or None, got {task!r}.")
        flags = {name: value for name, value in flags.items() if value is not None}
        if unknown := set(flags) - set(list_option_names(task or "train")):
            raise TypeError(f"There is no such flag for {task or 'train'}: {', '.join(unknown)}.")
        cfg_options = dict(cfg_options or {})
        flags |= {k: cfg_options.pop(k) for k in (*SHORTHAND, "work_dir") if k in cfg_options}
        validate_ranges(flags, automatic=["batch_size"])
        cfg = load_config(config)
        level = log_level or cfg_options.get("log_level") or cfg.get("log_level", "INFO")
        verbose = flags.get("verbose") or cfg_options.get("verbose", cfg.get("verbose", False))
        shorthand = {name: flags[name] for name in SHORTHAND if name in flags}
        context = cls(
            cfg, task, Options(**flags), shorthand, cfg_options, ChangeLog(level, verbose)
        )
        if snapshot := get_snapshot(config):
            original, current = flatten_config(snapshot), flatten_config(config)
            context.edits = {p: v for p, v in current.items() if original.get(p, ...) != v}
            context.original_load_from = snapshot.get("load_from")
        context.is_flip_configured = "resolved_by" in getattr(config, "__dict__", ())
        return context

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The weights in `cfg.load_from`; None for an export. Read it once that key is final."""
        source = self.cfg.get("load_from")
        if not source or (self.task == "test" and is_exported(source)):
            return None
        return read_checkpoint(source)

    @property
    def is_resuming(self) -> bool:
        """Whether training continues from `checkpoint` with its optimizer state."""
        return bool(self.cfg.get("resume") and self.cfg.get("load_from"))

    @property
    def keeps_classes(self) -> bool:
        """Whether training keeps the classes of the initial weights."""
        return self.task != "test" and bool(self.cfg.model.get("keep_classes"))

    def set_default_options(self, defaults: dict[str, Any]) -> None:
        """Sets those fields of `options` in `defaults` that the caller left unset."""
        unset = {k: v for k, v in defaults.items() if getattr(self.options, k) is None}
        self.options = replace(self.options, **unset)
        self.shorthand = {k: unset[k] for k in SHORTHAND if k in unset} | self.shorthand
