"""The style of all figures. It does not use pyplot or change matplotlib's global settings.

Draw inside `use_style()`, which is also a decorator, on a figure from `create_panels`:

    with use_style():
        figure, (left, right) = create_panels(2)

Labels are plain text, so a level named `$x$` is shown literally. For mathtext, pass
`parse_math=True` to the call that needs it.
"""

import io
import math
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from convlab.output import write_atomically
from convlab.report.fonts import add_fallback_fonts

# The Okabe-Ito palette, whose colors are distinct under the common color vision deficiencies.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, BLACK, GREY = "#E69F00", "#56B4E9", "#000000", "#777777"
COLORS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK)
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
"""A marker for each of `COLORS`, so that series remain distinct in grayscale."""
PAGE_WIDTH = 7.0
"""The width of a two-column journal page, in inches."""

_RC_PARAMS: Any = {
    "axes.labelsize": 9,
    "axes.linewidth": 0.6,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "figure.labelsize": 9,
    "figure.titlesize": 10,
    "font.size": 8,
    "grid.color": "#E5E5E5",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "text.usetex": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
}
# Embed TrueType fonts in PDF, and make SVG element ids reproducible.
_FILE_RC_PARAMS: Any = {"pdf.fonttype": 42, "svg.hashsalt": "convlab"}


class Plot(Figure):
    """A matplotlib figure with font fallback, atomic saving and its own notebook display."""

    def draw(self, renderer: RendererBase) -> None:
        """Draw the figure with `renderer`, in fonts that have the glyphs of its labels."""
        add_fallback_fonts(self)
        super().draw(renderer)

    def savefig(self, fname: Any, **options: Any) -> None:
        """Save the figure as `Figure.savefig` does, but atomically and by default at 200 dpi.

        Parameters
        ----------
        fname
            A path or a file object.
        **options
            The options of `Figure.savefig`.
        """
        options.setdefault("dpi", 200)
        if not isinstance(fname, str | os.PathLike):
            with matplotlib.rc_context(_RC_PARAMS | _FILE_RC_PARAMS):
                super().savefig(fname, **options)
            return
        path, file_format = Path(fname), options.pop("format", None)
        if not (file_format := file_format or path.suffix[1:]):
            file_format = self.canvas.get_default_filetype()
            path = Path(f"{str(path).rstrip('.')}.{file_format}")
        buffer = io.BytesIO()
        self.savefig(buffer, format=file_format, **options)
        write_atomically(path, buffer.getvalue())

    def freeze_layout(self) -> None:
        """Compute the layout once, so that saving in each format does not repeat it."""
        if engine := self.get_layout_engine():
            with use_style():
                add_fallback_fonts(self)
                engine.execute(self)
        self.set_layout_engine(None)

    def _repr_png_(self) -> bytes:
        return render_png(self, dpi=110)


@contextmanager
def use_style() -> Iterator[None]:
    """Apply convlab's matplotlib settings, with mathtext disabled, within the context."""
    with matplotlib.rc_context(_RC_PARAMS | {"text.parse_math": False}):
        yield


def create_panels(
    panel_count: int = 1,
    max_columns: int = 3,
    *,
    width: float = PAGE_WIDTH,
    height: float = 2.4,
    panel_width: float = PAGE_WIDTH,
    **subplot_options: Any,
) -> tuple[Plot, list[Axes]]:
    """Create a figure with a grid of axes.

    Parameters
    ----------
    panel_count, max_columns
        The number of axes, and the maximum number in one row.
    width, panel_width
        The maximum width of the figure and of one panel, in inches.
    height
        The height of one row, in inches.
    **subplot_options
        Options of `Figure.subplots`, such as `sharey=True`.

    Returns
    -------
    tuple
        The figure, and its axes in row-major order.
    """
    column_count = min(panel_count, max_columns)
    row_count = math.ceil(panel_count / column_count)
    size = min(width, column_count * panel_width), row_count * height
    figure = Plot(figsize=size, layout="constrained")
    grid = list(figure.subplots(row_count, column_count, squeeze=False, **subplot_options).flat)
    for unused_axes in grid[panel_count:]:
        unused_axes.remove()
    for axes in grid[:panel_count]:
        # Log scales format their tick labels as mathtext. Later ticks copy the first one's setting.
        for axis in (axes.xaxis, axes.yaxis):
            for tick in (*axis.get_major_ticks(1), *axis.get_minor_ticks(1)):
                tick.label1.set_parse_math(True)
    return figure, grid[:panel_count]


def set_category_ticks(axis: Axis, labels: list[str]) -> None:
    """Put `labels`, as plain text, at the positions 0, 1, 2, ... of `axis`."""
    axis.set_ticks(range(len(labels)), labels, parse_math=False)


def wrap_label(label: str) -> str:
    """Wrap `label` to at most three lines that fit a small panel."""
    return textwrap.fill(label, 32, max_lines=3, placeholder="…")


def render_png(figure: Figure, dpi: int) -> bytes:
    """Return `figure` as a PNG image with the resolution `dpi`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def render_svg(figure: Figure, dpi: int) -> bytes:
    """Return `figure` as a reproducible SVG image, whose rasterized parts have `dpi`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=dpi, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
