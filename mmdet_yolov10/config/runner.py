"""The registered runner, which resolves the config that it is built from."""

from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS  # MMDetection's train.py looks in MMEngine's registry

from ..engine.runner import ResolvedRunner
from .resolve import resolve


@RUNNERS.register_module()
class YOLOv10Runner(ResolvedRunner):
    """A Runner that resolves its config, locks its run directory, and runs DDP on CPUs.

    Args:
        **kwargs: The arguments of MMEngine's `Runner`. Only `from_cfg` resolves a config.
    """

    @classmethod
    def from_cfg(cls, cfg: Config) -> Any:
        """Builds a runner from `resolve(cfg)`, which serves both `train()` and `test()`."""
        return cls.from_resolved(resolve(cfg))
