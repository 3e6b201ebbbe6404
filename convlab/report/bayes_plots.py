"""Plots of posterior draws and of prior sensitivity."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from convlab.bayes.posterior import PosteriorSample
from convlab.bayes.prior_sensitivity import PriorSensitivity
from convlab.errors import ConvlabError
from convlab.report.style import BLUE, GREY, VERMILION, Plot, create_panels, use_style, wrap_label

MAX_PANELS = 60
_MAX_PLOTTED_CHAINS = 4
_DENSITY_QUANTILES = (0.001, 0.997)  # a few draws from a heavy tail would dominate the axis


@use_style()
def plot_densities(sample: PosteriorSample, names: Sequence[str]) -> Plot:
    """Plot the posterior density, 95% interval and any ICM value of each parameter in `names`."""
    from arviz_stats.base import array_stats

    figure, grid = _create_titled_panels(names)
    intervals, modes = sample.interval(), sample.mode.fixef
    for axes, name in zip(grid, names, strict=True):
        draws = sample.parameters[name].to_numpy()
        lower, upper = np.quantile(draws, _DENSITY_QUANTILES)
        values, density, _ = array_stats.kde(draws[(lower <= draws) & (draws <= upper)])
        in_interval = (intervals["lower"][name] <= values) & (values <= intervals["upper"][name])
        axes.plot(values, density, color=BLUE)
        axes.fill_between(values, density, where=in_interval, color=BLUE, alpha=0.2, linewidth=0)
        if name in modes:
            axes.axvline(modes[name], color=VERMILION, linestyle="--", linewidth=1)
        axes.set(yticks=[], ylim=(0, None))
        axes.spines["left"].set_visible(False)
    figure.supxlabel("Posterior density. Shaded: 95% credible interval. Dashed: ICM value.")
    return figure


@use_style()
def plot_traces(sample: PosteriorSample, names: Sequence[str]) -> Plot:
    """Plot the draws of each parameter in `names` against the iteration, for the first chains."""
    figure, grid = _create_titled_panels(names)
    chains_by_parameter = sample.by_chain(sample.parameters[list(names)].to_numpy())
    for axes, chains in zip(grid, chains_by_parameter, strict=True):
        axes.plot(chains[:_MAX_PLOTTED_CHAINS].T, linewidth=0.4, alpha=0.8)
    label = f"Iteration, in {min(sample.chains, _MAX_PLOTTED_CHAINS)} of {sample.chains} chains"
    figure.supxlabel(label if sample.chains > 1 else "Independent draw")
    return figure


@use_style()
def plot_sensitivity(sweep: PriorSensitivity) -> Plot:
    """Plot each fixed effect in `sweep` against the prior weight."""
    table, label = sweep.table.sort_index(), "Prior weight"
    figure, grid = _create_titled_panels(list(table.columns))
    for axes, name in zip(grid, table.columns, strict=True):
        if sweep.classical is not None:
            estimate, se = sweep.classical.loc[name].to_numpy()
            axes.axhspan(estimate - se, estimate + se, color=GREY, alpha=0.15, linewidth=0)
            axes.axhline(estimate, color=GREY, linewidth=0.8)
            label = "Prior weight. Grey: classical estimate ± 1 standard error."
        axes.plot(table.index, table[name], marker="o", color=BLUE)
        axes.set_xscale("log")
    figure.supxlabel(label)
    return figure


def _create_titled_panels(names: Sequence[str]) -> tuple[Plot, list[Axes]]:
    if not 0 < len(names) <= MAX_PANELS:
        raise ConvlabError(f"A figure shows 1 to {MAX_PANELS} parameters, not {len(names)}.")
    figure, grid = create_panels(len(names), height=1.9, panel_width=3.2)
    for axes, name in zip(grid, names, strict=True):
        axes.set_title(wrap_label(name))
    return figure, grid
