"""Selects and formats the log records that appear on the console.

The log file receives every record. The console omits MMEngine's routine records and those from
`log_detail`, and shows all others, including those of a user's own components.
"""

import inspect
import logging
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence

from mmengine.logging import MMLogger
from rich.cells import cell_len

MAX_LINE_WIDTH = 120
# MMEngine modules that log only if a config opts in to them, so their INFO records are results.
_OPT_IN_MODULES = (
    "mmengine.hooks.early_stopping_hook",
    "mmengine.hooks.profiler_hook",
    "mmengine.evaluator.metric",
)
# MMEngine warnings about its own internals, on which a user cannot act.
_IGNORED_WARNINGS = ('"FileClient" will be deprecated', '"HardDiskBackend" is the alias')


def log_detail(message: str) -> None:
    """Log `message` at INFO level to the log file, and to the console only in verbose mode."""
    MMLogger.get_current_instance().info(message, extra={"is_detail": True})


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align strings in columns, the first to the left and the others to the right.

    Args:
        header: The column titles.
        rows: One string per column for each row.

    Returns:
        Plain text with one line for the header and one per row, without a trailing newline.
    """
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    lines = []
    for row in (header, *rows):
        padding = [" " * (width - cell_len(text)) for text, width in zip(row, widths)]
        columns = [row[0] + padding[0], *(pad + text for pad, text in zip(padding[1:], row[1:]))]
        lines.append("  ".join(columns).rstrip())
    return "\n".join(lines)


def format_metric(key: str, value: float) -> str:
    """Format a metric for the console.

    Args:
        key: The metric's name, such as "coco/bbox_mAP".
        value: Its value. For AP and AR, a fraction, or -1 if there is no such object.

    Returns:
        AP and AR in points, such as "39.58", and any other value with four significant digits.
    """
    if re.search(r"(?<![A-Za-z])m?A[PR](?![A-Za-z])|_precision$", key) and value <= 1:
        return f"{100 * value:.2f}" if value >= 0 else "-"
    return f"{value:.4g}"


def configure_console(logger: MMLogger, verbose: bool) -> None:
    """Replace the stdout handler of `logger`, keeping its level.

    Args:
        logger: A newly built logger.
        verbose: Print every record in MMEngine's format. `log_level="DEBUG"` implies it.
    """
    builtin_handler = logger.handlers[0]
    handler = logger.handlers[0] = _StdoutHandler(builtin_handler.level)
    handler.filters = list(builtin_handler.filters)
    if verbose or handler.level <= logging.DEBUG:
        handler.setFormatter(builtin_handler.formatter)
    else:
        handler.setFormatter(_ConsoleFormatter())
        handler.addFilter(_is_console_record)


def is_console_filtered(logger: MMLogger) -> bool:
    """Return whether `logger` prints INFO records through the filter: neither verbose nor quiet."""
    return any(
        _is_console_record in handler.filters and handler.level <= logging.INFO
        for handler in logger.handlers
    )


class _StdoutHandler(logging.Handler):
    """Writes to the current `sys.stdout`, which an active progress bar redirects."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            stream = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            text = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
            print(text, flush=True)
        except Exception:  # as in logging.StreamHandler: a closed pipe must not stop training
            self.handleError(record)


class _ConsoleFormatter(logging.Formatter):
    """Formats a record without a timestamp, and wraps long lines without splitting paths."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        width = MAX_LINE_WIDTH
        if sys.stdout.isatty():
            width = min(width, shutil.get_terminal_size().columns)
        wrapper = textwrap.TextWrapper(
            width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "\n".join(map(wrapper.fill, (prefix + super().format(record)).splitlines()))


def _is_console_record(record: logging.LogRecord) -> bool:
    """Return whether `record` appears on the console outside verbose mode."""
    if record.levelno >= logging.WARNING:
        return not str(record.msg).startswith(_IGNORED_WARNINGS)
    if getattr(record, "is_detail", False):
        return False
    module = _get_emitting_module()
    return not module.startswith("mmengine.") or module in _OPT_IN_MODULES


def _get_emitting_module() -> str:
    """Return the name of the module whose logging call is in progress."""
    # LogRecord.pathname does not identify it: for print_log it is always MMEngine's logger.py.
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module not in (__name__, "logging", MMLogger.__module__):
            return module
        frame = frame.f_back
    return ""
