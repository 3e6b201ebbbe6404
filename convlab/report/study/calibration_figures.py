"""A calibration's figures: ROC curves, and each rule's error rates, overall and by level."""

import math
import textwrap
from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from convlab.report.study.facets import format_size, get_series_style
from convlab.report.style import (
    GREY,
    Plot,
    create_panels,
    set_category_ticks,
    use_style,
)
from convlab.study.calibration import Calibration
from convlab.study.outcomes import STATISTICS

_RATE_LABELS = {"miss": "Bad fits missed", "false_alarm": "Good fits flagged"}
_MAX_PLOTTED_RULES = 4
_MAX_HEIGHT = 20.0  # inches
_REFERENCE_RULES = ("lme4's own warning", "lme4 2.0 rule", "2014 rule")
_OPEN_MARKER_STYLE: dict[str, Any] = {
    "linestyle": "",
    "fillstyle": "none",
    "markersize": 5.5,
    "clip_on": False,
}


def create_calibration_figures(calibration: Calibration) -> Iterator[tuple[str, Plot, str]]:
    """Yield the file stem, figure and caption of each figure that `calibration` has data for."""
    if calibration.flags.notna().any().any():
        caption = "Each rule's errors, with 95% intervals, on a square-root scale."
        yield "rates", _plot_rates(calibration), caption
        rules = _select_rules(calibration.rates())
        sizes = ["log10size"] if "log10size" in calibration.breakdowns else []
        for name, columns in (("size", sizes), ("condition", calibration.conditions)):
            if columns and rules:
                tables = {column: calibration.rates(column) for column in columns}
                caption = (
                    f"The best rules' errors by {name}, with 95% intervals. "
                    "A point is absent where there are no such fits."
                )
                yield f"rates_by_{name}", _plot_rates_by_level(tables, rules), caption
    if transfers := {name: each for name, each in calibration.transfers.items() if len(each.rates)}:
        rules = _select_rules(next(iter(transfers.values())).totals)
        tables = {name: transfer.rates for name, transfer in transfers.items()}
        caption = (
            "The best rules' errors on the fits left out, with thresholds chosen on the other "
            "fits, and 95% intervals."
        )
        yield "transfer", _plot_rates_by_level(tables, rules), caption
    if len(calibration.separation):
        caption = (
            "ROC curves on all fits, with the area under each; the dotted line is chance. "
            "Calibrated thresholds are placed by their errors on held-out replicates."
        )
        yield "roc", _plot_roc_curves(calibration), caption


@use_style()
def _plot_rates(calibration: Calibration) -> Plot:
    rates = calibration.rates()
    figure, grid = create_panels(2, height=0.9 + 0.18 * len(rates), sharey=True)
    set_category_ticks(grid[0].yaxis, list(map(_shorten_label, rates.index)))
    grid[0].set_ylim(len(rates) - 0.5, -0.5)
    for axes, (name, axis_label) in zip(grid, _RATE_LABELS.items(), strict=True):
        for is_calibrated, subset in rates.groupby("calibrated"):
            label = "Calibrated, held out" if is_calibrated else "Fixed rule"
            y = rates.index.get_indexer(subset.index)
            _draw_intervals(axes, subset, name, y, label, get_series_style(bool(is_calibrated)))
        _set_square_root_scale(axes)
        axes.grid(axis="both")
        axes.set(axisbelow=True, xlabel=axis_label)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


@use_style()
def _plot_rates_by_level(tables: dict[str, pd.DataFrame], rules: list[str]) -> Plot:
    """Plot the rates of `rules` in a row of panels for each table, indexed by rule and level."""
    level_counts = [table.index.get_level_values(1).nunique(False) for table in tables.values()]
    heights = [0.55 + 0.07 * (len(rules) + 1) * count for count in level_counts]
    figure, grid = create_panels(
        2 * len(tables),
        2,
        height=min(sum(heights) + 0.5, _MAX_HEIGHT) / len(tables),
        sharey="row",
        height_ratios=heights,
    )
    for (column, table), row in zip(tables.items(), batched(grid, 2, strict=True), strict=True):
        levels = table.index.get_level_values(1).unique()
        for axes, (name, axis_label) in zip(row, _RATE_LABELS.items(), strict=True):
            for index, rule in enumerate(rules):
                rates = table[table.index.get_level_values(0) == rule].droplevel(0)
                y = levels.get_indexer(rates.index) + (index + 1) / (len(rules) + 1) - 0.5
                _draw_intervals(axes, rates, name, y, _shorten_label(rule), get_series_style(index))
            for index in range(1, len(levels), 2):
                axes.axhspan(index - 0.5, index + 0.5, color="0.95", zorder=0)
            _set_square_root_scale(axes)
            axes.set(xlabel=axis_label, ylim=(len(levels) - 0.5, -0.5))
        labels = map(format_size if column == "log10size" else _shorten_label, levels)
        set_category_ticks(row[0].yaxis, list(labels))
        row[0].set_ylabel("size" if column == "log10size" else column)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def _draw_intervals(
    axes: Axes, rates: pd.DataFrame, name: str, y: Any, label: str, style: dict[str, Any]
) -> None:
    """Draw the rate `name` of each row of `rates`, with its interval, at the height `y`."""
    axes.hlines(y, rates[f"{name}_low"], rates[f"{name}_high"], style["color"], linewidth=1)
    # An unclipped series without any finite point would extend the layout to the figure's origin.
    options: dict[str, Any] = {"linestyle": "", "clip_on": False, "in_layout": False}
    axes.plot(rates[f"{name}_rate"], y, **style, **options, label=label)


def _select_rules(rates: pd.DataFrame) -> list[str]:
    """Return the rules with the lowest sum of error rates, and one of lme4's for comparison."""
    total_rates = rates[["miss_rate", "false_alarm_rate"]].sum(axis=1, min_count=1).dropna()
    if total_rates.empty:
        return []
    references = [rule for rule in _REFERENCE_RULES if rule in total_rates][:1]
    ranked_rules = total_rates.drop(references).sort_values(kind="stable").index
    ranked_rules = ranked_rules[~ranked_rules.str.removesuffix(", by size").duplicated()]
    return [*ranked_rules[: _MAX_PLOTTED_RULES - len(references)], *references]


def _shorten_label(value: Any) -> str:
    label = "(none)" if pd.isna(value) else str(value)
    return label if len(label) <= 40 else f"{label[:24]}…{label[-15:]}"


@use_style()
def _plot_roc_curves(calibration: Calibration) -> Plot:
    rates, areas = calibration.rates(), calibration.separation["auc"]
    row_count = math.ceil(len(areas) / 3)
    figure, grid = create_panels(len(areas), 3, height=1.75 + 0.9 / row_count, sharey=True)
    diagonal = np.linspace(0, 1, 50) ** 2
    for axes, statistic in zip(grid, areas.index, strict=True):
        curve = calibration.roc[calibration.roc["statistic"] == statistic]
        false_positive_rates = curve["false_alarms"] / curve["false_alarms"].max()
        true_positive_rates = curve["caught"] / curve["caught"].max()
        axes.plot(diagonal, diagonal, color=GREY, linewidth=0.8, linestyle=":")
        axes.plot(false_positive_rates, true_positive_rates, color="black", linewidth=1)
        thresholds = calibration.thresholds[calibration.thresholds["statistic"] == statistic]
        rule_by_label = {
            "Calibrated" + ", by size" * is_by_size: rule
            for rule, is_by_size in thresholds["by_size"].items()
        } | {rule: rule for rule in ("2014 rule", "Size-scaled rule") if rule in rates.index}
        for index, (label, rule) in enumerate(rule_by_label.items()):
            point = rates["false_alarm_rate"][rule], 1 - rates["miss_rate"][rule]
            axes.plot(*point, **get_series_style(index), **_OPEN_MARKER_STYLE, label=label)
        name = STATISTICS.get(statistic, statistic)
        title = textwrap.fill(name, 30, max_lines=2, placeholder="…")
        axes.set_title(f"{title}\narea {areas[statistic]:.4f}", fontsize=8, y=1)
        axes.set(ylim=(-0.03, 1.05), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _set_square_root_scale(axes)
    figure.supxlabel("Good fits flagged")
    figure.supylabel("Bad fits caught")
    if rule_by_label:
        figure.legend(*grid[-1].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _set_square_root_scale(axes: Axes) -> None:
    """Give the x axis of `axes` a square-root scale from 0 to 1, which resolves small rates."""
    forward_and_inverse = (lambda x: np.sign(x) * np.abs(x) ** 0.5, lambda x: x * np.abs(x))
    axes.set_xscale("function", functions=forward_and_inverse)
    axes.set_xlim(-0.002, 1)
    axes.set_xticks([0, 0.05, 0.25, 0.5, 1], ["0", "5", "25", "50", "100%"])
