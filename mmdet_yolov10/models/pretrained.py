"""A `Pretrained` initialisation that raises if few weights match, where MMEngine only warns."""

import logging
from typing import ClassVar

from mmengine.logging import print_log
from mmengine.model import BaseModule

from ..weights import match_state_dict, read_checkpoint, remap_state_dict_keys, select_prefix
from ..weights.checkpoint import rename_keys


class StrictlyPretrained(BaseModule):
    """A backbone, neck or head that loads its own tensors from a whole detector's weights."""

    checkpoint_prefix: ClassVar[str]  # this module's name in a detector's state dict

    def get_unbuilt_prefixes(self) -> tuple[str, ...]:
        """Returns the name prefixes of the layers that this module's arguments leave out."""
        return ()

    def init_weights(self) -> None:
        if self.is_init:
            return
        original_cfg = self.init_cfg  # type: ignore[has-type]
        init_cfgs = [original_cfg] if isinstance(original_cfg, dict) else list(original_cfg or [])
        pretrained = [cfg for cfg in init_cfgs if cfg["type"] == "Pretrained"]
        self.init_cfg = [cfg for cfg in init_cfgs if cfg not in pretrained] or None
        super().init_weights()
        self.init_cfg = original_cfg
        for module in self.modules():  # MMEngine does not look inside plain containers
            if isinstance(module, BaseModule) and not module.is_init:
                module.init_weights()
        for cfg in pretrained:
            self._load_pretrained(cfg["checkpoint"], cfg.get("prefix"))

    def _load_pretrained(self, source: str, prefix: str | None) -> None:
        state, default_prefix = read_checkpoint(source).state_dict, f"{self.checkpoint_prefix}."
        if prefix or any(name.startswith(default_prefix) for name in state):
            state = remap_state_dict_keys(state, self.state_dict(prefix=default_prefix))
            state = select_prefix(state, prefix or default_prefix)
        unbuilt = self.get_unbuilt_prefixes()
        state = rename_keys(state, (None if name.startswith(unbuilt) else name for name in state))
        match = match_state_dict(self.state_dict(), state)
        match.validate(source, strict=False)
        self.load_state_dict(match.matched, strict=False)
        print_log(f"{type(self).__name__} is initialised from {source}.", "current")
        for line in match.describe_mismatches():
            print_log(f"Not loaded: {line}.", "current", logging.WARNING)
