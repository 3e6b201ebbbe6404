"""The methods of `Fit` that test the fixed effects."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Matrix
from convlab.errors import ConvlabError, translate_memory_error
from convlab.inference.anova import build_anova_table
from convlab.inference.distributions import (
    check_choice,
)
from convlab.inference.linear_hypotheses import build_contrast_table
from convlab.inference.refit import require_optimum
from convlab.inference.scales import Scales, label_scale
from convlab.inference.separation_limit import SeparationLimit, find_separation_limit
from convlab.inference.wald import DF_METHODS, DfMethod, WaldInference
from convlab.linalg.threads import single_threaded_blas
from convlab.models.default_fit import FitSettings
from convlab.models.diagnostics.verdict import Verdict
from convlab.models.estimate import Estimate
from convlab.models.fitting import Run


class FitInference(Estimate):
    """An estimate whose verdict decides whether tests and intervals are defined."""

    run: Run
    verdict: Verdict
    _settings: FitSettings

    @cached_property
    def whitened_covariance(self) -> Matrix:
        """The covariance of the whitened fixed effects; NaN if there is no optimum."""
        if self.verdict.status == "no_optimum":
            return np.full((len(self.fixef),) * 2, np.nan)
        return self.run.estimate.whitened_covariance

    @cached_property
    def fixef_covariance(self) -> Matrix:
        """`vcov` as an array. It is NaN for the coefficients that have no finite estimate."""
        if self._separation_limit is None:
            return super().fixef_covariance
        return self._get_wald("asymptotic").compute_covariance(np.eye(len(self.fixef)))

    @cached_property
    @single_threaded_blas
    def _separation_limit(self) -> SeparationLimit | None:
        return find_separation_limit(self.verdict, self._settings)

    @cached_property
    def _wald_by_method(self) -> dict[DfMethod, WaldInference]:
        return {}

    def _get_wald(self, df: DfMethod) -> WaldInference:
        """Return the inference for the method `df`, or raise NoOptimumError if none is defined."""
        check_choice("df", df, DF_METHODS)
        if self._separation_limit is None:
            require_optimum(self.verdict)
        return self._wald_by_method.setdefault(df, WaldInference(self, df, self._separation_limit))

    def _resolve_df_method(self, df: DfMethod) -> DfMethod:
        """Return the method that `df` selects for this fit."""
        if self.verdict.optimum is None:
            return "satterthwaite" if df == "auto" else df
        return self._get_wald(df).method

    def _label_link_scale(self, table: pd.DataFrame) -> pd.DataFrame:
        return label_scale(table, Scales(self.model.design, self.model.family).link_name)

    @translate_memory_error("this call of coefficients")
    def coefficients(self, df: DfMethod = "auto") -> pd.DataFrame:
        """Test each fixed effect against zero.

        Parameters
        ----------
        df : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}
            How to allow for the error in the estimated variances. "satterthwaite" gives t tests; in
            a generalized model it also corrects the standard errors for the downward bias of ML
            variances. "kenward-roger" is for Gaussian models, and uses the REML estimates even if
            the fit is by ML. "asymptotic" gives z tests with the uncorrected `se` of the fit.
            "auto" is "satterthwaite", but "kenward-roger" for a REML fit with correlated effects
            where that enlarges a standard error by over 4%. With at most four ar1 series, all but
            "asymptotic" also average the standard errors over the variance parameters.

        Returns
        -------
        DataFrame
            One row per fixed effect: estimate, se, df, statistic and p_value. A coefficient with no
            finite estimate has the value at which the search stopped, and otherwise NaN.

        Raises
        ------
        ConvlabError
            If `df` is unknown, or does not apply to the family.
        """
        check_choice("df", df, DF_METHODS)
        if self.verdict.optimum is None and self._separation_limit is None:
            tests = dict.fromkeys(["se", "df", "statistic", "p_value"], np.nan)
            return self._label_link_scale(self.fixef.to_frame().assign(**tests))
        table = self._get_wald(df).compute_t_tests(np.eye(len(self.fixef)), self.fixef.index)
        if self._separation_limit:
            table = table.fillna({"estimate": self.fixef})
        return self._label_link_scale(table)

    @translate_memory_error("this call of anova")
    def anova(self, type: int = 3, *, df: DfMethod = "auto") -> pd.DataFrame:
        """Test each fixed-effects term with a Wald F test.

        Parameters
        ----------
        type : {3, 2}
            Type III averages equally over the factors with which a term interacts. Type II adjusts
            a term for all terms that do not contain it.
        df : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}
            As in `coefficients`.

        Returns
        -------
        DataFrame
            One row per term: numerator_df, df, statistic and p_value. They are NaN for a term that
            involves a separated cell.

        Raises
        ------
        ConvlabError
            If `type` is not 2 or 3, or `df` is invalid.
        NoOptimumError
            If the model has no optimum.
        """
        if isinstance(type, Estimate):
            raise ConvlabError("anova tests one fit's terms. For two fits, use convlab.compare.")
        return build_anova_table(self._get_wald(df), type)

    @translate_memory_error("this call of contrast")
    def contrast(
        self,
        weights: Any,
        *,
        level: float = 0.95,
        joint: bool = False,
        df: DfMethod = "auto",
    ) -> pd.DataFrame:
        """Test linear combinations of the fixed effects.

        Parameters
        ----------
        weights : mapping, sequence or DataFrame
            One contrast is a mapping from names to weights, or a sequence with one weight per fixed
            effect. Several are a list of contrasts, a mapping from labels to contrasts, or a
            DataFrame with one per row. The names `x:z` and `z:x` are equivalent.
        level : float
            The confidence level of the intervals.
        joint : bool
            Whether to return one F test that all the contrasts are zero.
        df : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}
            As in `coefficients`.

        Returns
        -------
        DataFrame
            One row per contrast: estimate, se, df, statistic, p_value, lower and upper. If `joint`,
            a single row: numerator_df, df, statistic and p_value.

        Raises
        ------
        ConvlabError
            If a name is unknown or repeated, or a contrast has the wrong length or is all zero.
        NoOptimumError
            If the model has no optimum.
        """
        table = build_contrast_table(self._get_wald(df), weights, level, joint)
        return table if joint else self._label_link_scale(table)
