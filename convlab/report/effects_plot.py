"""The plot of marginal means with their confidence intervals."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from convlab.arrays import Indices, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.factors import format_label
from convlab.report.style import (
    COLORS,
    MARKERS,
    Plot,
    create_panels,
    set_category_ticks,
    use_style,
    wrap_label,
)

_LINE_STYLES = ("-", "--", ":")
_MAX_SERIES = len(COLORS) * len(_LINE_STYLES)
_MAX_PANELS = 36
_MAX_TICKS = 50  # more labels overlap even when rotated
_LABEL_CHARACTERS_PER_INCH = 13
_DODGE_WIDTH = 0.5
"""The fraction of the distance between categories over which the series are spread."""


@use_style()
def plot_means(
    means: pd.DataFrame, name: str, by: list[str], level: float, *, is_curve: bool
) -> Plot:
    """Plot the table `means` against its index level `name`, with a panel for each value of `by`.

    Each combination of the other index levels is a series. It is drawn as a curve with a band if
    `is_curve`, and otherwise as points with error bars. `level` is the intervals' coverage.
    """
    if means["estimate"].isna().all():
        raise ConvlabError(f"No mean for '{name}' is estimable, so there is nothing to plot.")
    cells = means.index.to_frame(index=False)
    series_names = [each for each in cells.columns if each != name and each not in by]
    panel_codes, panel_labels = _label_combinations(cells[by])
    series_codes, series_labels = _label_combinations(cells[series_names])
    category_codes, categories = _label_combinations(cells[[name]])
    for noun, names, count, limit in (
        ("series", series_names, len(series_labels), _MAX_SERIES),
        ("panels", by, len(panel_labels), _MAX_PANELS),
    ):
        if count > limit:
            raise ConvlabError(
                f"{', '.join(names)} would need {count:,} {noun}; the limit is {limit}. "
                "Select values with at=."
            )
    figure, grid = create_panels(
        len(panel_labels),
        2 if len(panel_labels) == 4 else 3,
        height=3.2 if len(panel_labels) == 1 else 2.5,
        panel_width=max(4.8, 0 if is_curve else 0.15 * len(categories)),
        sharey=True,
    )
    limits, handles = means[["estimate", "lower", "upper"]].to_numpy(), {}
    for panel, axes in enumerate(grid):
        in_panel = panel_codes == panel
        if is_curve:
            x = cells[name].to_numpy()
            axes.locator_params("x", nbins=5)
        else:
            shown, positions = np.unique(category_codes[in_panel], return_inverse=True)
            x = np.zeros(len(cells))
            x[in_panel] = positions + _compute_dodges(positions)
            width = figure.get_figwidth() / min(len(grid), 3)
            _label_categories(axes, [categories[code] for code in shown], width)
        for series in np.unique(series_codes[in_panel]).tolist():
            rows = np.flatnonzero(in_panel & (series_codes == series))
            rows = rows[np.argsort(x[rows])]
            handles[series] = _draw_series(axes, x[rows], limits[rows], series, is_curve)
        axes.set_title(wrap_label(f"{', '.join(by)}: {panel_labels[panel]}") if by else "")
        axes.set_xlabel(wrap_label(name))
    figure.supylabel(
        f"{means.columns.name}\nwith {100 * level:g}% confidence interval", ma="center"
    )
    if series_names:
        figure.legend(
            [handles[series] for series in range(len(series_labels))],
            list(map(wrap_label, series_labels)),
            title=wrap_label(", ".join(series_names)),
            loc="outside right center",
        )
    return figure


def _label_combinations(cells: pd.DataFrame) -> tuple[Indices, list[str]]:
    """Return each row's index among the distinct rows of `cells`, and the labels of those."""
    texts = [", ".join(map(format_label, row[1:])) for row in cells.itertuples()]
    codes, labels = pd.Index(texts).factorize()
    return codes, list(labels)


def _compute_dodges(positions: Indices) -> Vector:
    """Return offsets that separate the points with equal `positions`, centred on zero."""
    groups = pd.Series(positions).groupby(positions)
    sizes = groups.transform("size").to_numpy()
    return _DODGE_WIDTH * ((groups.cumcount().to_numpy() + 0.5) / sizes - 0.5)


def _label_categories(axes: Axes, labels: list[str], width: float) -> None:
    """Put `labels` on the horizontal axis, rotated if they exceed its `width` in inches."""
    stride = -(-len(labels) // _MAX_TICKS)
    labels = [wrap_label(label) if k % stride == 0 else "" for k, label in enumerate(labels)]
    set_category_ticks(axes.xaxis, labels)
    axes.set_xlim(-0.5, len(labels) - 0.5)
    if (max(map(len, labels)) + 1) * len(labels) > _LABEL_CHARACTERS_PER_INCH * width:
        axes.tick_params("x", labelrotation=90)


def _draw_series(axes: Axes, x: Vector, limits: Matrix, index: int, is_curve: bool) -> Line2D:
    """Draw the series with this `index`, and return its handle for the legend."""
    mean, lower, upper = limits.T
    cycle, position = divmod(index, len(COLORS))
    color = COLORS[position]
    if is_curve and len(x) > 1:
        axes.fill_between(x, lower, upper, color=color, alpha=0.15, linewidth=0)
        return axes.plot(x, mean, _LINE_STYLES[cycle], color=color)[0]
    axes.vlines(x, lower, upper, color=color, linewidth=1.0)
    return axes.plot(x, mean, MARKERS[(position + cycle) % len(MARKERS)], color=color)[0]
