"""A study's figures. A figure is omitted if the table of fits lacks its columns."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from convlab.convergence.rules import SIZE_SCALED_CUTOFF, STUDY_TOLERANCE
from convlab.report.study.facets import (
    MAX_PART_COUNT,
    REFERENCE_LINE_STYLE,
    Facet,
    FacetGrid,
    Factor,
    choose_factor,
    compute_clipped_log10,
    describe_omitted_parts,
    mark_limits,
    set_power_of_ten_ticks,
)
from convlab.report.style import GREY, Plot, use_style
from convlab.study.observations import describe_levels, list_varying_columns
from convlab.study.outcomes import (
    GRADIENTS,
    STATISTICS,
    TOLERANCE,
    GroundTruth,
    apply_published_rules,
    get_theta_names,
    has_columns,
    is_fit_failure,
)
from convlab.study.summaries import list_setting_columns

type _CaptionedGrid = tuple[FacetGrid, str]
_MAX_FACETS, _MAX_PARAMETERS = 3, 4  # the columns and rows that remain legible on one page
_EIGENVALUE_LABELS = {  # in increasing order of accuracy
    "min_eig_fd": "Finite differences",
    "min_eig_richardson": "Richardson",
    "min_eig_exact": "Exact",
}
_TIMING_LABELS = {
    "seconds_fit": "Fit (s)",
    "seconds_fd": "Finite-difference\nHessian (s)",
    "seconds_richardson": "Richardson\nHessian (s)",
    "seconds_exact": "Exact\nHessian (s)",
}
_ERROR_LABELS = {
    "relative_error": "Relative error in θ",
    "distance": "Distance from the optimum (SE)",
    "fixef_error": "Error of the fixed effects (SE)",
    "se_error": "Relative error of the standard errors",
    "consensus": "Consensus error",
}
_PLOTTED_RULES = (
    "2014 rule",
    "Size-scaled rule",
    "lme4 2.0 rule",
    "lme4's own warning",
    "The fitter's own warning",
)
_SIZE_FIGURES = ("gradients", "eigenvalues", "eigenvalues_clamped", "size_scaled_error", "noise")
"""The figures about the effect of size on numerical derivatives."""
_INTERVALS_NOTE = "Bars are 95% intervals."
_POINTS_NOTE = "A point is a fit, and lines join medians."


def create_figures(
    fits: pd.DataFrame, truth: GroundTruth, consensus: GroundTruth
) -> Iterator[tuple[str, Plot, str]]:
    """Yield the file stem, figure and caption of each figure of `fits`.

    `truth` and `consensus` classify the fits by their distance from the optimum and from the other
    optimizers. With more than `_MAX_FACETS` facets, each figure is split into numbered parts.
    """
    factor = choose_factor(fits)
    columns = list_varying_columns(fits, [*list_setting_columns(fits), "log10size"])
    columns = [name for name in columns if name != factor.column]
    if not factor.is_size and (fits.groupby("optimizer")["arithmetic"].nunique() == 1).all():
        columns = [name for name in columns if name != "arithmetic"]  # the colors imply it
    facets = [
        Facet(describe_levels(subset[columns].iloc[0].to_dict()), subset)
        for _, subset in fits.groupby(columns or "model", sort=False)
    ]
    part_count = math.ceil(len(facets) / _MAX_FACETS)
    optimizers = list(fits["optimizer"].unique())
    plotters = [
        _StudyPlotter([facets[index] for index in indices], optimizers, factor, truth, consensus)
        for indices in np.array_split(np.arange(len(facets)), part_count)[:MAX_PART_COUNT]
    ]
    for name, plot in _PLOT_FUNCTIONS.items():
        if name in _SIZE_FIGURES and not factor.is_size:
            continue
        for part_number, plotter in enumerate(plotters, 1):
            with use_style():
                if (result := plot(plotter)) is None:
                    continue
                grid, caption = result
                figure = grid.finalize_figure()
            caption += describe_omitted_parts(part_count)
            yield name + (f"_{part_number}" if part_count > 1 else ""), figure, caption


class _StudyPlotter:
    """The plots of one set of facets. Each method returns None if its data are missing."""

    def __init__(
        self,
        facets: list[Facet],
        optimizers: list[str],
        factor: Factor,
        truth: GroundTruth,
        consensus: GroundTruth,
    ) -> None:
        self.facets, self.optimizers, self.factor = facets, optimizers, factor
        self.truth, self.consensus = truth, consensus
        self.fits = pd.concat([facet.fits for facet in facets])

    def plot_gradients(self) -> _CaptionedGrid | None:
        grid = self._plot_log_values({name: STATISTICS[name] for name in GRADIENTS}, sharey=True)
        if grid is None:
            return None
        for axes in grid.figure.axes:
            axes.axhline(np.log10(STUDY_TOLERANCE), **REFERENCE_LINE_STYLE)
        _draw_unit_slope_lines(grid)
        return grid, (
            f"The largest component of the finite-difference gradient. {_POINTS_NOTE} Grey lines "
            f"have slope 1, and the dashed line is the cutoff of {STUDY_TOLERANCE:g}."
        )

    def plot_flag_rates(self) -> _CaptionedGrid | None:
        flags = apply_published_rules(self.fits)
        rules = [rule for rule in _PLOTTED_RULES if rule in flags]
        if not rules:
            return None
        grid = self._create_grid([textwrap.fill(rule, 16) for rule in rules], height=1.4)
        for row_index, rule in enumerate(rules):
            grid.draw_proportions(row_index, flags[rule])
        caption = (
            f"The proportion of estimates that each rule flags, good or bad. {_INTERVALS_NOTE}"
        )
        if "lme4 2.0 rule" in rules:
            caption += " lme4 2.0 skips its check from 10,000 rows, and for singular fits."
        return grid, caption

    def plot_eigenvalues(self, clamp: bool = False) -> _CaptionedGrid | None:
        names = [name for name in _EIGENVALUE_LABELS if has_columns(self.fits, name)]
        if not names:
            return None
        # The limits come from the most accurate method that is present.
        lower, upper = self.fits[names[-1]].quantile([0.02, 0.98])
        scale = max(abs(lower), abs(upper)) or 1.0
        lower, upper = min(lower, 0) - scale / 4, max(upper, 0) + scale / 2
        limits = (lower, upper) if clamp else (-np.inf, np.inf)
        labels = [_EIGENVALUE_LABELS[name] for name in names]
        grid = self._create_grid(labels, sharey=clamp or "row")
        grid.figure.supylabel("Smallest eigenvalue of the Hessian" + ", clamped" * clamp)
        for row_index, name in enumerate(names):
            for axes, fits in grid.get_panels(row_index):
                grid.draw_values(axes, fits, fits[name], limits)
                axes.axhline(0, **REFERENCE_LINE_STYLE)
                is_clamped = (fits[name] < limits[0]).any(), (fits[name] > limits[1]).any()
                labels_by_limit = {lower: f"≤ {lower:.2g}", upper: f"≥ {upper:.2g}"}
                mark_limits(axes, dict(compress(labels_by_limit.items(), is_clamped)))
        caption = f"The smallest eigenvalue by each method. {_POINTS_NOTE} "
        clamp_note = f"Values beyond {lower:.2g} and {upper:.2g} are drawn on the dotted lines."
        return grid, caption + (clamp_note if clamp else "Each row has its own scale.")

    def plot_timing(self) -> _CaptionedGrid | None:
        grid = self._plot_log_values(_TIMING_LABELS, sharey=True, height=1.35)
        caption = f"Seconds for the fit and for each Hessian. {_POINTS_NOTE}"
        return (grid, caption) if grid else None

    def plot_estimates(self) -> _CaptionedGrid | None:
        names_by_facet = [_select_least_accurate(facet.fits) for facet in self.facets]
        if not any(names_by_facet):
            return None
        row_count = max(map(len, names_by_facet))
        grid = self._create_grid(["θ"] * row_count, sharey=False, height=1.7)
        for facet_index, (facet, names) in enumerate(zip(self.facets, names_by_facet, strict=True)):
            for row_index, row in enumerate(grid.rows):
                axes = row[facet_index]
                if row_index >= len(names):
                    axes.set_yticks([])
                    axes.spines["left"].set_visible(False)
                    continue
                grid.draw_values(axes, facet.fits, facet.fits[names[row_index]])
                parameter_title = grid.wrap_title(names[row_index].removeprefix("theta_"))
                axes.set_title(f"{axes.get_title('left')}\n{parameter_title}".strip(), y=1)
        caption = f"The estimates. {_POINTS_NOTE}"
        if any(len(_list_theta_columns(facet.fits)) > _MAX_PARAMETERS for facet in self.facets):
            caption += f" Shown are the {_MAX_PARAMETERS} parameters with the largest errors."
        return grid, caption

    def plot_consensus_rates(self) -> _CaptionedGrid:
        failed = self.fits["failed"]
        undefined = self.consensus.error[self.fits.index].isna() & ~failed
        indicators = {}
        if self.consensus.error[self.fits.index].notna().any() or self.truth.kind == "consensus":
            indicators["Off consensus"] = self.consensus.bad
            indicators |= {"No consensus": undefined} if undefined.any() else {}
        if self.truth.kind != "consensus" and not failed.all():
            indicators["Off the optimum"] = self.truth.bad
        for name in ("flagged", "singular"):
            if name in self.fits and (indicator := self.fits[name].eq(True)).any():
                indicators[name.capitalize()] = indicator
        is_failure = is_fit_failure(self.fits)
        is_fault = failed & ~is_failure
        indicators |= {"Failed": is_failure} if is_failure.any() else {}
        indicators |= {"Environment fault": is_fault} if is_fault.any() else {}
        grid = self._create_grid(list(indicators), height=1.4)
        for row_index, indicator in enumerate(indicators.values()):
            grid.draw_proportions(row_index, indicator)
        caption = f"Proportions of all fits, failed ones included. {_INTERVALS_NOTE}"
        if "Flagged" in indicators:
            caption += " Flagged: the fitter warned, or reported no success."
        if "Off consensus" in indicators:
            caption += f" Off consensus: {self.consensus}."
        if "Off the optimum" in indicators:
            caption += f" Off the optimum: {self.truth}."
        return grid, caption

    def plot_gradient_against_error(self) -> _CaptionedGrid | None:
        gradient = self._get_column_or_nan("max_min_gradient")
        return self._plot_against_error(gradient, "Max-min gradient", STUDY_TOLERANCE)

    def plot_scaled_gradient_against_error(self) -> _CaptionedGrid | None:
        scaled = self._get_column_or_nan("max_min_gradient") * self.fits["rows"]
        return self._plot_against_error(scaled, "Max-min gradient × rows", 10**SIZE_SCALED_CUTOFF)

    def plot_distance_against_error(self) -> _CaptionedGrid | None:
        distance = self._get_column_or_nan("one_step_distance")
        return self._plot_against_error(distance, "Exact one-step distance (SE)", TOLERANCE)

    def plot_decrement_against_error(self) -> _CaptionedGrid | None:
        decrement = self._get_column_or_nan("newton_decrement")
        label = "Newton decrement (SE)"
        if not (plot := self._plot_against_error(decrement, label, TOLERANCE, is_optional=True)):
            return None
        return plot[0], (
            f"{plot[1]} The derivatives are the fitter's own, and for convlab's optimizers finite "
            "differences. The decrement is infinite where the Hessian is not positive definite."
        )

    def plot_noise(self) -> _CaptionedGrid | None:
        if not has_columns(self.fits, "deviance_noise"):
            return None
        grid = self._create_grid(["Rounding noise in the deviance (SD)"], height=2.1)
        log_noise, limit_labels = compute_clipped_log10(self.fits["deviance_noise"])
        for axes, fits in grid.get_panels(0):
            points = pd.DataFrame({"x": fits["log10size"], "y": log_noise[fits.index]})
            points = points.drop_duplicates()
            axes.plot(points["x"], points["y"], ".", color=GREY, markersize=3.5, alpha=0.6)
            axes.plot(points.groupby("x")["y"].median(), color="black")
            mark_limits(axes, limit_labels)
        set_power_of_ten_ticks(axes.yaxis)
        _draw_unit_slope_lines(grid)
        return grid, (
            "Rounding noise in the deviance near each data set's optimum. The black line joins "
            "medians, and grey lines have slope 1."
        )

    def _create_grid(self, row_labels: Sequence[str], **options: Any) -> FacetGrid:
        return FacetGrid(self.facets, row_labels, self.optimizers, self.factor, **options)

    def _plot_log_values(self, label_by_column: dict[str, str], **options: Any) -> FacetGrid | None:
        """Plot each nonempty column in `label_by_column` against the factor, on a log scale."""
        names = [name for name in label_by_column if has_columns(self.fits, name)]
        if not names:
            return None
        grid = self._create_grid([label_by_column[name] for name in names], **options)
        for row_index, name in enumerate(names):
            log_values, limit_labels = compute_clipped_log10(self.fits[name])
            for axes, fits in grid.get_panels(row_index):
                grid.draw_values(axes, fits, log_values)
                mark_limits(axes, limit_labels)
        for row in grid.rows:
            set_power_of_ten_ticks(row[0].yaxis)
        return grid

    def _plot_against_error(
        self, statistic: pd.Series, label: str, cutoff: float, is_optional: bool = False
    ) -> _CaptionedGrid | None:
        """Plot `statistic` against each fit's error, and count the misclassified at `cutoff`.

        A fit without the statistic is omitted if that `is_optional`, and is otherwise flagged.
        """
        error = self.truth.error[self.fits.index]
        is_counted = statistic.notna() | (not is_optional)
        if not (statistic.notna() & error.notna()).any():
            return None
        grid = FacetGrid(self.facets, [label], self.optimizers, height=2.3)
        (x, x_labels), (y, y_labels) = map(compute_clipped_log10, (error, statistic))
        flagged = ~(statistic <= cutoff)  # NaN counts as flagged
        for axes, fits in grid.get_panels(0):
            fits = fits[is_counted[fits.index]]
            grid.draw_points(axes, fits, x, y)
            mark_limits(axes, x_labels, is_vertical=True)
            mark_limits(axes, y_labels)
            axes.axvline(np.log10(self.truth.tolerance), **REFERENCE_LINE_STYLE)
            axes.axhline(np.log10(cutoff), **REFERENCE_LINE_STYLE)
            bad, good = (fits.index[mask[fits.index]] for mask in (self.truth.bad, self.truth.good))
            counts = (
                f"misses {(~flagged[bad]).sum():,} of {len(bad):,} bad\n"
                f"flags {flagged[good].sum():,} of {len(good):,} good"
            )
            axes.set_title(f"{axes.get_title('left')}\n{counts}".strip(), fontsize=8, y=1)
            axes.set_xlabel(_ERROR_LABELS[self.truth.kind])
        set_power_of_ten_ticks(axes.xaxis)
        set_power_of_ten_ticks(axes.yaxis)
        return grid, (
            f"{label} against each fit's error. Bad fits lie right of the vertical line, and those "
            f"above the horizontal one, at {cutoff:.3g}, are flagged."
            + " Fits for which the fitter computed none are omitted."
            * (not is_counted.all())
        )

    def _get_column_or_nan(self, name: str) -> pd.Series:
        return self.fits[name] if name in self.fits else pd.Series(np.nan, self.fits.index)


def _draw_unit_slope_lines(grid: FacetGrid) -> None:
    """Draw lines of slope 1, two decades apart, on the panels of `grid`, which share limits."""
    assert grid.factor
    first_axes, levels = grid.rows[0][0], grid.factor.levels
    (left, right), (bottom, top) = (levels[0] - 1, levels[-1] + 1), first_axes.get_ylim()
    first_axes.set_ylim(bottom, top)  # disables autoscaling
    intercepts = np.arange(2 * ((bottom - right) // 2), top - left, 2)
    x = np.tile([left, right, np.nan], len(intercepts))
    for axes in grid.figure.axes:
        axes.plot(x, x + intercepts.repeat(3), color="0.82", linewidth=0.5, zorder=0)


def _list_theta_columns(fits: pd.DataFrame) -> list[str]:
    return [f"theta_{name}" for name in get_theta_names(fits) if has_columns(fits, f"theta_{name}")]


def _select_least_accurate(fits: pd.DataFrame) -> list[str]:
    """Return the `_MAX_PARAMETERS` θ columns with the largest errors, in the model's order."""
    names = _list_theta_columns(fits)
    max_errors = {
        name: (fits[name] - fits.get(name.replace("theta", "best", 1), fits[name])).abs().max()
        for name in names
    }
    selected = sorted(names, key=lambda name: -max_errors[name])[:_MAX_PARAMETERS]
    return [name for name in names if name in selected]


_PLOT_FUNCTIONS: dict[str, Callable[[_StudyPlotter], _CaptionedGrid | None]] = {
    "gradients": _StudyPlotter.plot_gradients,
    "flagged": _StudyPlotter.plot_flag_rates,
    "eigenvalues": _StudyPlotter.plot_eigenvalues,
    "eigenvalues_clamped": partial(_StudyPlotter.plot_eigenvalues, clamp=True),
    "timing": _StudyPlotter.plot_timing,
    "estimates": _StudyPlotter.plot_estimates,
    "off_consensus": _StudyPlotter.plot_consensus_rates,
    "gradient_error": _StudyPlotter.plot_gradient_against_error,
    "size_scaled_error": _StudyPlotter.plot_scaled_gradient_against_error,
    "distance_error": _StudyPlotter.plot_distance_against_error,
    "decrement_error": _StudyPlotter.plot_decrement_against_error,
    "noise": _StudyPlotter.plot_noise,
}
