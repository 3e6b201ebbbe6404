"""The facet grid of a study's figures, whose horizontal axis is the size or a condition.

Logarithms are drawn on linear axes with plain-text ticks, which is several times faster than
matplotlib's log scales with their mathtext labels and minor ticks.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.special import stdtrit

from convlab.report.style import COLORS, GREY, MARKERS, PAGE_WIDTH, Plot, create_panels
from convlab.study.outcomes import get_condition_names

MAX_PART_COUNT = 6
"""The most parts into which a figure is split. The tables have every combination."""
REFERENCE_LINE_STYLE: dict[str, Any] = {
    "color": "black",
    "linewidth": 0.7,
    "linestyle": (0, (4, 2)),
    "zorder": 4,
}
_LINE_OPTIONS: dict[str, Any] = {
    "dashes": False,
    "errorbar": None,
    "err_style": "bars",
    "err_kws": {"elinewidth": 0.7},
    "linewidth": 1.1,
    "markersize": 3.6,
    "markeredgewidth": 0,
    "zorder": 3,
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MAX_TICK_CHARACTERS = 22  # what fits side by side under the narrowest panel
_MAX_VECTOR_POINTS = 2_000  # more are rasterized, to keep SVG files small
_MAX_ABSOLUTE_LOG10 = 16  # values beyond the precision of a double do not extend the axis


@dataclass(frozen=True)
class Factor:
    """The `column` on the horizontal axis: `log10size`, or a condition with `levels` in order."""

    column: str
    label: str
    levels: list[Any]

    @property
    def is_size(self) -> bool:
        return self.column == "log10size"

    def compute_positions(self, values: Any) -> Any:
        """Return the horizontal coordinate of each of `values`."""
        return np.asarray(values) if self.is_size else pd.Index(self.levels).get_indexer(values)


def choose_factor(fits: pd.DataFrame) -> Factor:
    """Return the size or the condition with the most levels. A tie goes to the size."""
    column = max(["log10size", *get_condition_names(fits)], key=lambda name: fits[name].nunique())
    if column != "log10size":
        return Factor(column, column, fits[column].unique().tolist())
    rows_equal_size = np.allclose(fits["rows"], 10 ** fits["log10size"], rtol=0.01)
    label = "Rows" if rows_equal_size and not fits["failed"].all() else "Size"
    return Factor(column, label, sorted(fits[column].dropna().unique()))


def describe_omitted_parts(part_count: int) -> str:
    """Return the sentence for the captions of a figure that would have `part_count` parts."""
    if part_count <= MAX_PART_COUNT:
        return ""
    return f" Only the first {MAX_PART_COUNT} of {part_count} parts are drawn; the tables have all."


@dataclass(frozen=True)
class Facet:
    """The fits that form one column of the grid."""

    title: str
    fits: pd.DataFrame


class FacetGrid:
    """A figure with a column for each of `facets` and a row for each of `row_labels`.

    An optimizer's color and marker depend only on its index in `optimizers`. The horizontal
    axis is `factor`, if that is given.
    """

    def __init__(
        self,
        facets: Sequence[Facet],
        row_labels: Sequence[str],
        optimizers: Sequence[str],
        factor: Factor | None = None,
        *,
        height: float = 1.6,
        sharey: bool | str = "row",
    ) -> None:
        self.facets, self.optimizers, self.factor = facets, list(optimizers), factor
        self._plotted_optimizers: set[str] = set()
        self.figure, grid = create_panels(
            len(row_labels) * len(facets),
            len(facets),
            width=PAGE_WIDTH if len(facets) > 1 else 4.6,
            height=height + 0.9 / len(row_labels),
            sharex=True,
            sharey=sharey,
        )
        self.rows = [grid[k : k + len(facets)] for k in range(0, len(grid), len(facets))]
        for row, label in zip(self.rows, row_labels, strict=True):
            row[0].set_ylabel(textwrap.fill(label, 24) if " " not in label else label)
        for axes, facet in zip(self.rows[0], facets, strict=True):
            axes.set_title(self.wrap_title(facet.title), y=1)

    def wrap_title(self, title: str) -> str:
        """Wrap `title` to at most two lines of the width of a column."""
        width = 84 // max(len(self.facets), 2)
        return textwrap.fill(title, width, max_lines=2, placeholder="…")

    def get_panels(self, row_index: int) -> list[tuple[Axes, pd.DataFrame]]:
        """Return the axes and the fits of each panel in the row `row_index`."""
        pairs = zip(self.rows[row_index], self.facets, strict=True)
        return [(axes, facet.fits) for axes, facet in pairs]

    def draw_points(self, axes: Axes, fits: pd.DataFrame, x: pd.Series, y: pd.Series) -> None:
        """Draw a point at (`x`, `y`) for each of `fits`, in its optimizer's style."""
        for optimizer, index in fits.groupby("optimizer").groups.items():
            axes.plot(
                x[index],
                y[index],
                **self._use_optimizer_style(str(optimizer)),
                linestyle="",
                markersize=3.0,
                markeredgewidth=0,
                alpha=0.65,
                rasterized=len(fits) > _MAX_VECTOR_POINTS,
            )

    def draw_values(
        self,
        axes: Axes,
        fits: pd.DataFrame,
        y: pd.Series,
        limits: tuple[float, float] = (-np.inf, np.inf),
    ) -> None:
        """Draw `y` against the factor, with a line through each optimizer's medians.

        Points and medians are clipped to `limits`.
        """
        self.draw_points(axes, fits, self._dodge_positions(fits), y.clip(*limits))
        self._draw_lines(
            axes, fits, y, estimator=lambda values: np.clip(values.median(), *limits), markersize=0
        )

    def draw_proportions(
        self, row_index: int, indicator: pd.Series, has_full_range: bool = True
    ) -> None:
        """Draw the mean of the 0/1 `indicator`, with 95% intervals, in the row `row_index`."""
        for axes, fits in self.get_panels(row_index):
            self._draw_lines(axes, fits, indicator, errorbar=_compute_proportion_interval)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            if has_full_range:
                axes.set_ylim(-0.05, 1.05)

    def draw_means(self, row_index: int, values: pd.Series) -> None:
        """Draw the mean of `values`, with 95% intervals, in the row `row_index`."""
        for axes, fits in self.get_panels(row_index):
            self._draw_lines(axes, fits, values, errorbar=_compute_mean_interval)

    def finalize_figure(self) -> Plot:
        """Add a legend of the plotted optimizers, and return the figure."""
        if self.factor:
            for axes in self.rows[-1]:
                _set_factor_axis(axes, self.factor)
        names = [name for name in self.optimizers if name and name in self._plotted_optimizers]
        if names:
            styles = map(self._use_optimizer_style, names)
            handles = [Line2D([], [], **style, markersize=4.5) for style in styles]
            entry_width_inches = 0.5 + 0.065 * min(max(map(len, names)), 30)
            row_count = math.ceil(len(names) / (self.figure.get_figwidth() // entry_width_inches))
            self.figure.legend(
                handles,
                [textwrap.fill(name, 30) for name in names],
                loc="outside upper center",
                ncols=math.ceil(len(names) / row_count),
                columnspacing=1.2,
                handlelength=1.6,
            )
        self.figure.align_ylabels()
        return self.figure

    def _draw_lines(self, axes: Axes, fits: pd.DataFrame, y: pd.Series, **options: Any) -> None:
        """Draw a line for each optimizer through a summary of `y` at each level of the factor."""
        points = fits[["optimizer"]].assign(x=self._dodge_positions(fits), y=y.astype(float))
        points = points.dropna()
        styles = {name: self._use_optimizer_style(name) for name in points["optimizer"].unique()}
        if not styles:
            return
        labels = {"xlabel": axes.get_xlabel(), "ylabel": axes.get_ylabel()}
        sns.lineplot(
            points,
            x="x",
            y="y",
            hue="optimizer",
            style="optimizer",
            palette={name: style["color"] for name, style in styles.items()},
            markers={name: style["marker"] for name, style in styles.items()},
            legend=False,
            ax=axes,
            **_LINE_OPTIONS | options,
        )
        axes.set(**labels)

    def _use_optimizer_style(self, optimizer: str) -> dict[str, Any]:
        """Return the style of `optimizer`, and include it in the legend."""
        self._plotted_optimizers.add(optimizer)
        return get_series_style(self.optimizers.index(optimizer))

    def _dodge_positions(self, fits: pd.DataFrame) -> pd.Series:
        """Return the factor's positions plus an offset for each optimizer, to avoid overlaps."""
        assert self.factor
        optimizers = [name for name in self.optimizers if (fits["optimizer"] == name).any()]
        count = max(len(optimizers), 1)
        spacing = _compute_min_spacing(self.factor.compute_positions(self.factor.levels))
        offsets = (
            (0.6 if count > 2 else 0.3)
            * spacing
            * (np.arange(len(optimizers)) - (count - 1) / 2)
            / count
        )
        offset_by_optimizer = dict(zip(optimizers, offsets, strict=True))
        positions = self.factor.compute_positions(fits[self.factor.column])
        return fits["optimizer"].map(offset_by_optimizer).astype(float) + positions


def _compute_proportion_interval(indicator: pd.Series) -> tuple[float, float]:
    from statsmodels.stats.proportion import proportion_confint

    return proportion_confint(indicator.sum(), len(indicator), method="beta")


def _compute_mean_interval(values: pd.Series) -> tuple[float, float]:
    mean = values.mean()
    half_width = stdtrit(len(values) - 1, 0.975) * values.std() / math.sqrt(len(values))
    return mean - half_width, mean + half_width


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and marker of series `index`. Each cycle of colors shifts the markers."""
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "marker": MARKERS[(color_index + cycle) % len(MARKERS)]}


class LogValues(NamedTuple):
    """Logarithms, and a label for each coordinate at which values beyond the scale are drawn."""

    coordinates: pd.Series
    limit_labels: dict[float, str]


def compute_clipped_log10(values: pd.Series) -> LogValues:
    """Return log10 of `values`, with zero and infinity a decade beyond the other values."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logarithms = pd.Series(np.log10(values.astype(float)))
    finite = logarithms[logarithms.abs() <= _MAX_ABSOLUTE_LOG10]
    lower, upper = (finite.min() - 1, finite.max() + 1) if len(finite) else (-1.0, 1.0)
    labels = {}
    for limit, sign, exact_label, operator in ((lower, -1, "0", "<"), (upper, 1, "∞", ">")):
        is_beyond = sign * logarithms > _MAX_ABSOLUTE_LOG10
        if is_beyond.any():
            bound = f"{operator} {_format_power_of_ten(sign * _MAX_ABSOLUTE_LOG10)}"
            labels[limit] = (
                f"exactly {exact_label}" if np.isinf(logarithms[is_beyond]).all() else bound
            )
            logarithms = logarithms.mask(is_beyond, limit)
    return LogValues(logarithms, labels)


def mark_limits(axes: Axes, labels: dict[float, str], is_vertical: bool = False) -> None:
    """Draw a labelled dotted line at each coordinate where values beyond the scale are drawn."""
    style: dict[str, Any] = {"color": GREY, "linewidth": 0.7, "linestyle": ":", "zorder": 1}
    text_style: dict[str, Any] = {"fontsize": 6.5, "color": "0.25", "textcoords": "offset points"}
    for coordinate, label in labels.items():
        if is_vertical:
            axes.axvline(coordinate, **style)
            position, transform = (coordinate, 1.0), axes.get_xaxis_transform()
            options: dict[str, Any] = {"xytext": (3, -2), "rotation": 90, "va": "top"}
        else:
            axes.axhline(coordinate, **style)
            position, transform = (0.0, coordinate), axes.get_yaxis_transform()
            options = {"xytext": (2, 3)}
        axes.annotate(label, position, xycoords=transform, zorder=5, **options, **text_style)


def set_power_of_ten_ticks(axis: Any) -> None:
    """Label `axis`, an x or y axis whose coordinates are log10 values, with powers of ten."""
    lower, upper = axis.get_view_interval()
    if np.floor(upper) - np.ceil(lower) < 1:  # fewer than two ticks are in view
        limits = np.floor(lower) - 0.05, np.ceil(upper) + 0.05
        axis.axes.set(**{f"{axis.axis_name}lim": limits})
    lower, upper = axis.get_view_interval()
    exponents = MaxNLocator(6, integer=True, steps=[1, 2, 3, 4, 5, 10]).tick_values(lower, upper)
    exponents = [exponent for exponent in exponents if lower <= exponent <= upper]
    axis.set_ticks(exponents, list(map(_format_power_of_ten, exponents)))


def _format_power_of_ten(exponent: float) -> str:
    return "10" + str(round(exponent)).translate(_SUPERSCRIPTS)


def format_size(log10size: float) -> str:
    """Format the size 10^`log10size`, as a power of ten if it is one and is at least 100."""
    is_power_of_ten = log10size >= 2 and abs(log10size - round(log10size)) < 1e-6
    return _format_power_of_ten(log10size) if is_power_of_ten else f"{10**log10size:,.0f}"


def _set_factor_axis(axes: Axes, factor: Factor) -> None:
    """Fit the x axis to `factor`. Sizes that span two decades get powers of ten."""
    positions = factor.compute_positions(factor.levels)
    margin = 0.6 * _compute_min_spacing(positions)
    axes.set(xlabel=factor.label, xlim=(positions[0] - margin, positions[-1] + margin))
    if factor.is_size and positions[-1] - positions[0] >= 2:
        set_power_of_ten_ticks(axes.xaxis)
        return
    labels = [
        f"{10**level:,.0f}"
        if factor.is_size
        else f"{level:g}"
        if isinstance(level, float)
        else str(level)
        for level in factor.levels
    ]
    step = math.ceil(len(labels) / 4) if factor.is_size else 1
    is_crowded = sum(len(label) + 1 for label in labels[::step]) > _MAX_TICK_CHARACTERS
    axes.set_xticks(positions[::step], labels[::step], rotation=90 * is_crowded, parse_math=False)


def _compute_min_spacing(positions: np.ndarray) -> float:
    return float(np.diff(positions).min(initial=1.0))
