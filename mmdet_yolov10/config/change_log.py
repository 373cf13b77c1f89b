"""Logs the decisions that `resolve` takes and the config values that it changes."""

import logging
import os
import textwrap
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.config import Config
from mmengine.logging import MMLogger

from ..utils.config_tree import flatten_config
from ..utils.console import configure_console, log_detail

_MAX_VALUE_LENGTH = 200


class ChangeLog:
    """The log of one `resolve` call, which runs before the runner's log file exists.

    Args:
        level: The minimum level of the messages to print, such as "INFO".
        verbose: Also print the changed config values.

    Attributes:
        lines: Every message so far. The runner copies them to its log file.
    """

    def __init__(self, level: str, verbose: bool = False) -> None:
        is_main_process = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
        # A new current logger, so that no message is written to an earlier run's log file.
        self._logger = MMLogger.get_instance(
            uuid.uuid4().hex, log_level=level if is_main_process else "ERROR"
        )
        configure_console(self._logger, verbose)
        self.lines: list[str] = []

    def info(self, line: str, level: int = logging.INFO) -> None:
        """Print `line`, an automatic decision, at the logging `level`, and record it."""
        self.lines.append(line)
        self._logger.log(level, line)

    def warn(self, line: str) -> None:
        """Print `line` as a warning, and record it."""
        self.info(line, logging.WARNING)

    @contextmanager
    def by(self, cause: str, cfg: Config) -> Iterator[None]:
        """Record the values of `cfg` that the `with` block changes, in one line for the log file.

        Args:
            cause: The prefix of that line, such as "Flags".
            cfg: The config that the block modifies in place.
        """
        before = flatten_config(cfg)
        yield
        if differences := format_differences(before, flatten_config(cfg)):
            self.lines.append(f"{cause}: {', '.join(differences)}")
            log_detail(self.lines[-1])


def format_differences(before: dict, after: dict) -> list[str]:
    """Compare two results of `flatten_config`.

    Args:
        before: The old values, by key path.
        after: The new values, by key path.

    Returns:
        One "dotted.key=new (was old)" string for each value that differs.
    """

    def format_value(values: dict, path: tuple) -> str:
        if path not in values:
            return "unset"
        return textwrap.shorten(repr(values[path]), _MAX_VALUE_LENGTH)

    return [
        f"{'.'.join(map(str, path))}={format_value(after, path)}"
        + (f" (was {format_value(before, path)})" if path in before else "")
        for path in {**after, **before}
        if before.get(path, ...) != after.get(path, ...)
    ]
