"""Chart and CSV helpers that treat users' class and file names as literal text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine

from yolov10_runtime.io.files import write_csv
from yolov10_runtime.media.fonts import find_renderable_text

from ...utils.console import format_table


@contextmanager
def create_chart(path: Path, width: float, height: float, columns: int = 1) -> Iterator[Any]:
    """Creates a figure, and saves it as a PNG file when the block ends.

    Args:
        path: The output file.
        width: The figure's width in inches.
        height: The figure's height in inches.
        columns: The number of subplots, side by side.

    Yields:
        The Matplotlib axes, or an array of them if there are several.
    """
    figure = Figure((width, height), dpi=110)
    yield figure.subplots(ncols=columns)
    ConstrainedLayoutEngine().execute(figure)  # attached to the figure, it would cost a second draw
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi="figure", pil_kwargs=dict(compress_level=1))


def get_literal_text(name: str, size: float = 9) -> dict[str, Any]:
    """Returns Matplotlib `Text` properties that show `name` without mathtext, at `size` points."""
    text, font = find_renderable_text(name if len(name) <= 40 else f"{name[:39]}…")
    return dict(text=text, parse_math=False, fontproperties=FontProperties(fname=font, size=size))


def set_tick_names(axis: Any, names: Sequence[str], **style: Any) -> None:
    """Labels positions 0, 1, ... of a Matplotlib `axis` with `names`, in the given text style."""
    properties = [get_literal_text(name) for name in names]
    axis.set_ticks(range(len(names)), [entry["text"] for entry in properties], **style)
    for tick, entry in zip(axis.get_ticklabels(), properties):
        tick.update(entry)


def draw_named_bars(axes: Any, names: Sequence[str], values: Sequence[float], label: str) -> None:
    """Draws one horizontal bar per name, from the top down, with `label` on the value axis."""
    axes.bar_label(axes.barh(range(len(names)), values), fmt="%.4g", padding=2, fontsize=8)
    set_tick_names(axes.yaxis, names)
    axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    axes.margins(x=0.1)


def save_table(path: Path, rows: Sequence[Sequence[Any]]) -> str:
    """Writes `rows`, the first of which is the header, as CSV, and returns them as aligned text."""
    write_csv(path, rows)
    header, *body = ([f"{v:.4g}" if isinstance(v, float) else str(v) for v in row] for row in rows)
    return format_table(header, body)
