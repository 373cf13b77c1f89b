"""A one-line progress bar that stays below all other output."""

import sys

from rich import progress_bar
from rich.console import Console
from rich.live import Live
from rich.text import Text

_MIN_BAR_WIDTH = 5


def is_interactive_terminal() -> bool:
    """Return whether stdout is a terminal that can redraw a line; False in a pipe or notebook."""
    return sys.stdout.isatty() and not Console().is_dumb_terminal


class ProgressBar:
    """Draws on stdout from the first `draw` call until `close`, which erases it.

    Meanwhile `sys.stdout` is redirected, so that printed lines appear above the bar. There is no
    refresh thread, because a forked loader worker could inherit a lock that the thread holds.
    """

    def __init__(self) -> None:
        self._live: Live | None = None

    def draw(self, label: str, fraction: float, status: str, details: str = "") -> None:
        """Draw the bar. All strings are plain text.

        Args:
            label: The text before the bar.
            fraction: The completed part, in [0, 1].
            status: The text at the end of the line.
            details: Text before `status`, which is omitted if the terminal is too narrow.
        """
        live = self._live = self._live or _start_live_display()
        width = live.console.width - 1  # a full line would wrap in some terminals
        if details and len(f"{label}  100%  {details}  {status}") + _MIN_BAR_WIDTH <= width:
            status = f"{details}  {status}"
        suffix = f" {fraction:4.0%}  {status}"
        bar_width = max(width - len(label + suffix) - 1, _MIN_BAR_WIDTH)
        segments = live.console.render(progress_bar.ProgressBar(1, fraction, bar_width))
        bar = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        bar.align("left", bar_width)  # without colours, rich omits the remaining part
        line = Text.assemble(f"{label} ", bar, suffix)
        line.truncate(width)
        live.update(line, refresh=True)

    def close(self) -> None:
        """Erase the bar and restore `sys.stdout`. Does nothing if the bar is not drawn."""
        if self._live:
            self._live.stop()
            self._live = None


def _start_live_display() -> Live:
    """Start a transient rich display that prints redirected output verbatim."""
    console = Console(
        markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False
    )
    live = Live(
        console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()
    )
    live.start()
    console.show_cursor()  # a killed or suspended process could not restore it
    return live
