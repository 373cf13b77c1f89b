"""Makes a Config remember the values that it was created with.

MMDetection's scripts, like users' scripts, edit a Config in place and hand the runner only the
result. Those edits take precedence over the file's shorthand, so `resolve` has to identify them.
"""

from typing import Any

_ATTRIBUTE = "_yolov10_snapshot"


def take_snapshot(cfg: Any) -> None:
    """Records the current values of `cfg`, a Config, as its unedited state."""
    vars(cfg)[_ATTRIBUTE] = cfg.to_dict()


def get_snapshot(source: object) -> dict | None:
    """Returns the unedited values of a Config that came from a file, and otherwise None."""
    return getattr(source, "__dict__", {}).get(_ATTRIBUTE)


def install() -> None:
    """Extends Config's constructor, and its pickled state for multi-process jobs."""
    from mmengine.config import Config

    initialize, get_state, set_state = Config.__init__, Config.__getstate__, Config.__setstate__

    def initialize_with_snapshot(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if self.filename:
            take_snapshot(self)

    def get_state_with_snapshot(self: Any) -> tuple:
        return (*get_state(self), {_ATTRIBUTE: get_snapshot(self)})

    def set_state_with_snapshot(self: Any, state: tuple) -> None:
        set_state(self, state)
        if isinstance(state[-1], dict):
            vars(self)[_ATTRIBUTE] = state[-1].get(_ATTRIBUTE)

    Config.__init__ = initialize_with_snapshot
    Config.__getstate__, Config.__setstate__ = get_state_with_snapshot, set_state_with_snapshot
