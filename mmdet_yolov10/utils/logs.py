"""Temporarily disables MMEngine's logger."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.logging import MMLogger


@contextmanager
def mute_logs() -> Iterator[None]:
    """Disables the current MMLogger inside the block."""
    logger = MMLogger.get_current_instance()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
