"""Wald tests of linear functions of the fixed effects."""

import math
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from convlab.arrays import Mask, Matrix, Tensor, Vector
from convlab.errors import ConvlabError
from convlab.families import Family
from convlab.inference.distributions import (
    check_choice,
    compute_f_p_value,
    compute_t_critical_value,
    compute_t_p_value,
)
from convlab.inference.refit import find_optimum
from convlab.inference.separation_limit import SeparationLimit
from convlab.inference.small_sample.few_series import has_few_series, widen_distribution
from convlab.inference.small_sample.sampling import SamplingDistribution, compute_quadratic_forms
from convlab.inference.small_sample.selection import MethodSelection, supports_batches
from convlab.linalg.threads import single_threaded_blas
from convlab.models.estimate import Estimate
from convlab.models.estimate_batch import EstimateBatch, SingleEstimate
from convlab.optimizers.batch import choose_members

type DfMethod = Literal["auto", "satterthwaite", "kenward-roger", "asymptotic"]
DF_METHODS = ("auto", "satterthwaite", "kenward-roger", "asymptotic")
T_TEST_COLUMNS = ("estimate", "se", "df", "statistic", "p_value")


class FTest(NamedTuple):
    """An F test. With infinite `df` it is the χ² test of `numerator_df` × `statistic`."""

    numerator_df: int
    df: float
    statistic: float
    p_value: float


def validate_df_method(method: DfMethod, family: Family) -> None:
    """Raise `ConvlabError` if `method` is unknown, or does not apply to `family`."""
    check_choice("df", method, DF_METHODS)
    if method == "kenward-roger" and not family.is_linear:
        raise ConvlabError(
            f"df='kenward-roger' is for Gaussian models, not {family.name} ones. The default has a "
            "small-sample correction for those."
        )


def compute_coefficient_tests(estimates: EstimateBatch, method: DfMethod) -> Tensor:
    """Return the (B, p, 5) `T_TEST_COLUMNS` of each fixed effect of `estimates`."""
    model, count = estimates.model, len(estimates)
    needs_refit = method == "kenward-roger" and not model.reml
    if needs_refit or not supports_batches(model.design):
        members = (WaldInference(estimates.extract_estimate(i), method) for i in range(count))
        identity = np.eye(len(model.design.fixed_names))
        return np.array([each.compute_t_tests(identity, None) for each in members])
    selection, whitened = MethodSelection(estimates, method), model.likelihood.fixed_basis.inverse

    def compute_tests(distribution: SamplingDistribution) -> Tensor:
        variances = compute_quadratic_forms(whitened, distribution.covariance)
        df = distribution.compute_df(whitened)
        return np.stack(_compute_t_tests(estimates.evaluation.fixef, variances, df), axis=2)

    if (mask := selection.uses_kenward_roger).all():
        return compute_tests(selection.kenward_roger)
    tests = compute_tests(selection.default)
    return (
        choose_members(mask, compute_tests(selection.kenward_roger), tests) if mask.any() else tests
    )


def _compute_t_tests(values: Vector, variances: Vector, df: Vector) -> list[Vector]:
    """Return the `T_TEST_COLUMNS`."""
    se = np.sqrt(np.where(variances > 0, variances, np.nan))
    return [values, se, df, values / se, compute_t_p_value(values / se, df)]


class WaldInference:
    """Wald inference for Lβ, where L is the `hypothesis` matrix that each method takes.

    Every result is NaN for a row of L that is not estimable.

    Parameters
    ----------
    estimate
        The fit, whose fixed columns are those of L.
    method
        How the error in the estimated variances is allowed for. See the attribute for "auto".
    limit
        If the fit has separated rows, its limit, from which all results are computed.

    Raises
    ------
    ConvlabError
        If `method` is unknown, or does not apply to the model's family.
    """

    def __init__(
        self,
        estimate: Estimate,
        method: DfMethod = "auto",
        limit: SeparationLimit | None = None,
    ) -> None:
        validate_df_method(method, estimate.model.family)
        self.estimate, self._requested_method, self.limit = estimate, method, limit

    @cached_property
    @single_threaded_blas
    def method(self) -> DfMethod:
        """The method in use. For "auto" it is Satterthwaite's, unless that is too confident."""
        if self._requested_method != "auto":
            return self._requested_method
        return "kenward-roger" if self._selection.uses_kenward_roger[0] else "satterthwaite"

    @cached_property
    def _selection(self) -> MethodSelection:
        return MethodSelection(SingleEstimate(self.source), self._requested_method)

    @cached_property
    @single_threaded_blas
    def source(self) -> Estimate:
        """The estimate that is tested: the limit, the REML refit for Kenward–Roger, or the fit."""
        estimate = self.estimate
        if self.limit:
            return self.limit.optimum
        if self._requested_method == "kenward-roger" and not estimate.model.reml:
            return find_optimum(estimate.model.with_settings(reml=True), estimate.evaluation.point)
        return estimate

    @cached_property
    @single_threaded_blas
    def _distribution(self) -> SamplingDistribution:
        selection = self._selection
        batch = selection.kenward_roger if selection.uses_kenward_roger[0] else selection.default
        if self._requested_method != "asymptotic" and has_few_series(self.source.model.design):
            return widen_distribution(self.source, batch.get_member(0))
        return batch.get_member(0)

    def is_estimable(self, hypothesis: Matrix) -> Mask:
        """Return whether each row of Lβ has a finite estimate, as all do without separation."""
        return self.limit.is_estimable(hypothesis) if self.limit else np.ones(len(hypothesis), bool)

    def _select_columns(self, hypothesis: Matrix) -> Matrix:
        """Return L for the coefficients of `source`, with NaN in rows that are not estimable."""
        if self.limit is None:
            return hypothesis
        is_estimable = self.is_estimable(hypothesis)[:, None]
        return np.where(is_estimable, hypothesis[:, self.limit.column_indices], math.nan)

    def _whiten(self, hypothesis: Matrix) -> Matrix:
        return self._select_columns(hypothesis) @ self.source.model.likelihood.fixed_basis.inverse

    def compute_values(self, hypothesis: Matrix) -> Vector:
        """Return Lβ̂."""
        values = self._select_columns(hypothesis) @ self.source.fixef_values
        return np.where(self.is_estimable(hypothesis), values, math.nan)

    def compute_covariance(self, hypothesis: Matrix) -> Matrix:
        """Return L cov(β̂) L'."""
        whitened = self._whiten(hypothesis)
        return whitened @ self._distribution.covariance @ whitened.T

    def compute_variances(self, hypothesis: Matrix) -> Vector:
        """Return the diagonal of L cov(β̂) L'."""
        return compute_quadratic_forms(self._whiten(hypothesis), self._distribution.covariance)

    def compute_df(self, hypothesis: Matrix) -> Vector:
        """Return the degrees of freedom of each row of Lβ̂, which may be infinite."""
        df = self._distribution.compute_df(self._whiten(hypothesis))
        return np.where(self.is_estimable(hypothesis), df, math.nan)

    def compute_t_tests(
        self,
        hypothesis: Matrix,
        index: Any,
        level: float | None = None,
        offset: Vector | float = 0.0,
    ) -> pd.DataFrame:
        """Return a t test of each row of Lβ + `offset`, and an interval if `level` is given."""
        values = self.compute_values(hypothesis) + offset
        tests = _compute_t_tests(
            values, self.compute_variances(hypothesis), self.compute_df(hypothesis)
        )
        columns = dict(zip(T_TEST_COLUMNS, tests, strict=True))
        if level is not None:
            half_width = columns["se"] * compute_t_critical_value(level, columns["df"])
            columns |= {"lower": values - half_width, "upper": values + half_width}
        return pd.DataFrame(columns, index)

    def compute_f_test(self, hypothesis: Matrix, offset: Vector | float = 0.0) -> FTest:
        """Return the F test of Lβ + `offset` = 0, where L has full row rank."""
        numerator_df, whitened = len(hypothesis), self._whiten(hypothesis)
        if numerator_df == 0 or not (self.compute_variances(hypothesis) > 0).all():
            return FTest(numerator_df, math.nan, math.nan, math.nan)
        # Orthonormalize the hypothesis, so that its covariance is well conditioned.
        q_factor, r_factor = np.linalg.qr(whitened.T)
        values = np.linalg.solve(r_factor.T, self.compute_values(hypothesis) + offset)
        covariance = q_factor.T @ self._distribution.covariance @ q_factor
        scale, df = self._distribution.approximate_f(whitened)
        statistic = scale * float(values @ np.linalg.solve(covariance, values)) / numerator_df
        return FTest(numerator_df, df, statistic, compute_f_p_value(statistic, numerator_df, df))
