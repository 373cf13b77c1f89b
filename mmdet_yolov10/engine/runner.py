"""A subclass of MMEngine's Runner, limited to the changes that a hook cannot make."""

import itertools
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import BaseLoop, Runner
from mmengine.runner.checkpoint import _load_checkpoint, _load_checkpoint_to_model
from mmengine.visualization import Visualizer

from yolov10_runtime.errors import ConfigError, UserError
from yolov10_runtime.version import __version__

from ..utils.config_tree import format_config, parse_dumped_config
from ..utils.console import configure_console, log_detail
from ..utils.devices import resolve_device, validate_not_mps
from ..utils.distributed import start_process_group, wrap_cpu_model
from ..utils.wrappers import unwrap_model
from . import run_directory
from .console import ProgressHook, SummaryHook

_RUNNER_COUNTER = itertools.count(1)


class ResolvedRunner(Runner):
    """A Runner for a resolved config. It locks a run directory, and supports DDP on CPUs.

    Its console shows a summary, a progress bar and a table; `cfg.verbose` prints the full log.
    The registered subclass, YOLOv10Runner, resolves the config first.
    """

    _work_dir: str

    @classmethod
    def from_resolved(cls, cfg: Config) -> Self:
        """Start the process group, if any, and return a runner for the resolved config `cfg`."""
        dist_cfg, device = cfg.get("env_cfg", {}).get("dist_cfg", {}), _resolve_runner_device(cfg)
        start_process_group(cfg.get("launcher", "none"), dist_cfg, device)
        return super().from_cfg(cfg)

    def __init__(self, **kwargs: Any) -> None:
        # MMEngine shares a logger, message hub or visualiser among runners with the same name.
        if (number := next(_RUNNER_COUNTER)) > 1:
            source = getattr(kwargs.get("cfg"), "filename", None) or "run"
            kwargs["experiment_name"] = (
                f"{kwargs.get('experiment_name') or Path(source).stem}_{number}"
            )
        visualizer = kwargs.get("visualizer")
        if isinstance(visualizer, dict) and Visualizer.check_instance_created(
            visualizer.get("name", "")
        ):
            kwargs["visualizer"] = dict(visualizer, name=uuid.uuid4().hex)
        super().__init__(**kwargs)

    def setup_env(self, env_cfg: dict) -> None:
        with warnings.catch_warnings():
            # Creating any lock sets Python's default start method; the user did not choose it.
            warnings.filterwarnings("ignore", "Multi-processing start method .* `forkserver`")
            super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Build MMEngine's logger, with the console filter unless `cfg.verbose` is set."""
        logger = super().build_logger(*args, **kwargs)
        for file_handler in logger.handlers[1:]:  # the locale may not encode a class name
            file_handler.stream.reconfigure(errors="backslashreplace")
        configure_console(logger, self.cfg.get("verbose", False))
        return logger

    def _log_env(self, env_cfg: dict) -> None:
        log_detail(f"mmdet_yolov10 {__version__}, {torch.get_num_threads()} threads")
        for line in vars(self.cfg).get("resolved_by", ()):
            log_detail(line)
        super()._log_env(env_cfg)

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        """Register the console's hooks, and then the config's."""
        self._progress_hook = ProgressHook()
        self.register_hook(SummaryHook())
        self.register_hook(self._progress_hook)
        super().register_hooks(*args, **kwargs)

    def dump_config(self) -> None:
        """Do nothing: only `train` may replace the config file in the work directory."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: Any) -> Any:
        """Return `model` on the configured device, wrapped for DDP under a launcher."""
        device = _resolve_runner_device(self.cfg)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if device.type != "cpu" or is_model_wrapper(model):
            return super().wrap_model(model_wrapper_cfg, model)
        if not self.distributed:  # MMEngine would move it to any accelerator that it finds
            return revert_sync_batchnorm(model)
        return wrap_cpu_model(model, model_wrapper_cfg, self.cfg)

    def load_checkpoint(
        self,
        filename: str,
        map_location: Any = "cpu",
        strict: bool = False,
        revise_keys: Any = ((r"^module.", ""),),
    ) -> dict:
        """Load a checkpoint as MMEngine does, but log its messages, which MMEngine prints."""
        checkpoint = _load_checkpoint(filename, map_location, self.logger)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        model = unwrap_model(self.model)
        _load_checkpoint_to_model(model, checkpoint, strict, self.logger, revise_keys)
        self._has_loaded = True
        log_detail(f"Load checkpoint from {filename}")
        return checkpoint

    def resume(self, filename: str, *args: Any, map_location: Any = "cpu", **kwargs: Any) -> None:
        """Resume as MMEngine does, but read the checkpoint to the CPU by default."""
        super().resume(filename, *args, map_location=map_location, **kwargs)

    def train(self) -> torch.nn.Module:
        """Train in the first free run directory, which becomes `work_dir`, and return the model."""
        directory_or_error: list[Any] = [None]  # from rank 0
        with self._release_resources(), ExitStack() as stack:
            try:
                if is_main_process():
                    resume_path = self._load_from if self._resume else None
                    directory_or_error[0] = stack.enter_context(
                        run_directory.lock_run_directory(Path(self.work_dir), resume_path)
                    )
            except UserError as error:
                directory_or_error[0] = error
            broadcast_object_list(directory_or_error)
            if isinstance(directory_or_error[0], UserError):
                raise directory_or_error[0]
            self._work_dir = str(directory_or_error[0])
            self.register_hook(_ConfigDumpHook(), "HIGHEST")
            return super().train()

    def val(self) -> dict:
        """Run validation, and return the metrics by name."""
        with self._release_resources():
            return super().val()

    def test(self) -> dict:
        """Run the test loop, and return the metrics by name."""
        with self._release_resources():
            return super().test()

    @contextmanager
    def _release_resources(self) -> Iterator[None]:
        """On exit, erase the progress bar and stop persistent loader workers."""
        try:
            yield
        finally:
            self._progress_hook.erase_bar()
            for loop in (self._train_loop, self._val_loop, self._test_loop):
                if isinstance(loop, BaseLoop):
                    loop.dataloader._iterator = None

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint as MMEngine does; atomically if `out_dir` is local."""
        # YOLOv10CheckpointHook passes a partial file, which it renames itself.
        if "://" in str(out_dir) or run_directory.is_partial_name(filename):
            return super().save_checkpoint(out_dir, filename, *args, **kwargs)
        run_directory.save_atomically(
            super().save_checkpoint, Path(out_dir, filename), *args, **kwargs
        )


def _resolve_runner_device(cfg: Config) -> torch.device:
    """Return the device that `cfg` names, or raise ConfigError if it cannot be used."""
    validate_not_mps(device := resolve_device(cfg.get("device")))
    if ":" in str(cfg.get("device")) and cfg.get("launcher", "none") != "none":
        raise ConfigError(
            f"device is {cfg.device}, but under a launcher each process has its own GPU. "
            "Use device='cuda'."
        )
    return device


class _ConfigDumpHook(Hook):
    """Writes the resolved config to the run directory once training is certain to start."""

    @master_only
    def before_train(self, runner: Any) -> None:
        cfg, directory = runner.cfg.copy(), Path(runner.work_dir)
        cfg.pop("verbose", None)  # it applies to one command, not to the run
        path = run_directory.find_config_file(directory, cfg.filename) if runner._resume else None
        if path and path.is_file() and (previous := parse_dumped_config(path.read_bytes())):
            # Keep the initial weights: the resumed checkpoint will be rotated out.
            cfg.update(resume=previous.get("resume", False))
            cfg.update(load_from=previous.get("load_from") or previous.get("weights"))
        run_directory.write_config(directory, cfg.filename, format_config(cfg), runner._resume)
