"""The methods of `Fit` that give marginal means, slopes, ratios and their comparisons."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from convlab.api.inference import FitInference
from convlab.errors import translate_memory_error
from convlab.inference.means import Effects
from convlab.inference.multiplicity import Adjustment
from convlab.inference.reference_grid import Names, ReferenceGrid, list_names
from convlab.inference.wald import DfMethod

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_POINT_COUNT = 101
"""The number of values of a covariate at which its curve is drawn."""


class FitEffects(FitInference):
    """Adds inference on a reference grid. Each table names its scale in `columns.name`."""

    @translate_memory_error("the marginal means")
    def marginal_means(
        self,
        names: Names,
        *,
        by: Names = (),
        at: Mapping[str, Any] | None = None,
        scale: Literal["response", "link"] = "response",
        level: float = 0.95,
        df: DfMethod = "auto",
    ) -> pd.DataFrame:
        """Estimate marginal means, averaged equally over the levels of the other factors.

        Averages are taken on the link scale, with the random effects set to zero.

        Parameters
        ----------
        names : str or iterable of str
            The predictors whose combinations of values each have a mean. A nested factor brings
            the factors in which it is nested.
        by : str or iterable of str
            Further predictors to stratify by.
        at : mapping, optional
            Values for predictors. By default a factor takes all its levels and a covariate its
            mean, but a covariate in `names` or `by` that has only two values takes both.
        scale : {"response", "link"}
            "response" undoes the link, and a transformation of the response such as `log(y)`.
        level : float
            The confidence level of the intervals.
        df : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}
            The method for standard errors and degrees of freedom, as in `coefficients`.

        Returns
        -------
        DataFrame
            One row per combination: estimate, se, df, lower and upper; NaN if not estimable.

        Raises
        ------
        ConvlabError
            If a predictor or level is unknown, or a predictor occurs twice in `names` and `by`.
        NoOptimumError
            If the model has no optimum, unless only some of its cells are separated.
        """
        grid = ReferenceGrid(self.model.design, names, by, at)
        return Effects(self._get_wald(df), level).tabulate_means(grid, scale)

    @translate_memory_error("the slopes")
    def slopes(
        self,
        covariate: str,
        names: Names = (),
        *,
        by: Names = (),
        at: Mapping[str, Any] | None = None,
        scale: Literal["link", "ratio"] = "link",
        level: float = 0.95,
        df: DfMethod = "auto",
    ) -> pd.DataFrame:
        """Estimate the slope of each marginal mean in a covariate, and test it against zero.

        Parameters
        ----------
        covariate : str
            A numeric column. The slope is per unit of it, however the formula transforms it. A
            curve is differentiated at the covariate's mean, unless `at` sets it.
        names, by, at, level, df
            As in `marginal_means`. Without `names` or `by` there is one slope, the average.
        scale : {"link", "ratio"}
            "ratio" gives the odds ratio, rate ratio or other ratio per unit of the covariate.

        Returns
        -------
        DataFrame
            One row per combination: estimate, se, df, statistic, p_value, lower and upper.

        Raises
        ------
        ConvlabError
            As in `marginal_means`, if `covariate` is a factor, or if the model has no ratios.
        NoOptimumError
            As in `marginal_means`.
        """
        grid = ReferenceGrid(self.model.design, names, by, at)
        return Effects(self._get_wald(df), level).tabulate_slopes(grid, covariate, scale)

    @translate_memory_error("the comparisons")
    def pairwise(
        self,
        names: Names,
        *,
        by: Names = (),
        at: Mapping[str, Any] | None = None,
        control: Any = None,
        slope: str | None = None,
        scale: Literal["link", "ratio", "response"] = "link",
        adjust: Adjustment | None = None,
        level: float = 0.95,
        df: DfMethod = "auto",
    ) -> pd.DataFrame:
        """Compare marginal means or slopes, in all pairs or each with a control.

        Parameters
        ----------
        names, by, at, level, df
            As in `marginal_means`. Comparisons are made within each combination of `by`.
        control : optional
            The value of `names` with which each other is compared, or a tuple for several `names`.
        slope : str, optional
            A covariate whose slopes are compared instead of the means.
        scale : {"link", "ratio", "response"}
            Differences on the link scale; the odds, rate or other ratios that they stand for; or
            differences of the means on the response scale, by the delta method.
        adjust : {"tukey", "dunnett", "holm", "bonferroni", "none"}, optional
            The multiplicity adjustment of both the p-values and the intervals. The default is
            "tukey", or "dunnett" with a `control`. Without one, "dunnett" takes the first value.

        Returns
        -------
        DataFrame
            One row per pair: estimate, se, df, statistic, p_value, lower and upper.

        Raises
        ------
        ConvlabError
            As in `marginal_means`, if `names` gives fewer than two means, if `control` is not one
            of them, or if the model has no ratios.
        NoOptimumError
            As in `marginal_means`.
        """
        grid = ReferenceGrid(self.model.design, names, by, at)
        return Effects(self._get_wald(df), level).tabulate_comparisons(
            grid, control=control, slope=slope, scale=scale, adjust=adjust
        )

    def ratios(self, *, level: float = 0.95, df: DfMethod = "auto") -> pd.DataFrame:
        """Express the fixed effects as odds ratios, rate ratios or other ratios.

        The intercept's row is the baseline odds, rate or mean, which the ratios multiply.

        Parameters
        ----------
        level, df
            As in `marginal_means`.

        Returns
        -------
        DataFrame
            One row per fixed effect: estimate, se, df, statistic, p_value, lower and upper. The
            tests are those of `coefficients`.

        Raises
        ------
        ConvlabError
            Unless the link is log, logit or cloglog, or the response is a logarithm or a logit.
        NoOptimumError
            As in `marginal_means`.
        """
        return Effects(self._get_wald(df), level).tabulate_coefficient_ratios()

    def plot_effects(
        self,
        names: Names,
        *,
        by: Names = (),
        at: Mapping[str, Any] | None = None,
        scale: Literal["response", "link"] = "response",
        level: float = 0.95,
        df: DfMethod = "auto",
    ) -> Figure:
        """Plot marginal means with their confidence intervals.

        Parameters
        ----------
        names : str or iterable of str
            The predictor on the horizontal axis, then any whose values each have a colour. A
            covariate on the axis is drawn as a curve over its observed range, unless `at` sets it.
        by : str or iterable of str
            Predictors whose values each have a panel.
        at, scale, level, df
            As in `marginal_means`.

        Returns
        -------
        Figure
            A matplotlib figure, which displays in a notebook and has `savefig`.

        Raises
        ------
        ConvlabError
            As in `marginal_means`, or if there are too many colours or panels to tell apart.
        NoOptimumError
            As in `marginal_means`.
        """
        from convlab.report.effects_plot import plot_means

        design, names, by = self.model.design, list_names(names), list_names(by)
        grid = ReferenceGrid(design, names, by, at)
        extent = grid.encoder.observed.ranges.get(names[0]) if names else None
        is_curve = extent is not None and not extent.is_binary
        if extent is not None and is_curve:
            values = np.linspace(extent.minimum, extent.maximum, _CURVE_POINT_COUNT)
            grid = ReferenceGrid(design, names, by, {names[0]: values, **(at or {})})
        means = Effects(self._get_wald(df), level).tabulate_means(grid, scale)
        return plot_means(means, names[0], grid.by, level, is_curve=is_curve)
