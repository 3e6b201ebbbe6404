"""The recalibrated variances that the R package lmebayes documents for its prior set-up.

Each is S/(n − p) for a linear regression of n values on p columns X with a normal prior N(m, P) on
its coefficients, where S = RSS + (b − m)'(P/s² + (X'X)⁻¹)⁻¹(b − m) for the least-squares estimate
b and s² = RSS/(n − p). For a random coefficient, its conditional modes are regressed on its
group-level predictors. For the residual, S and n − p are summed over regressions within the levels.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from convlab.arrays import Matrix, Vector
from convlab.bayes.centring import HierarchicalCentring
from convlab.bayes.classical import ClassicalFit
from convlab.bayes.priors import PriorSpecification
from convlab.bayes.variances import VarianceParameters
from convlab.errors import ConvlabError, NoOptimumError
from convlab.formula.design import Design
from convlab.formula.rank import find_independent_columns

_OPTION = "variances='recalibrated'"


class _Regression(NamedTuple):
    """A least-squares fit."""

    coefficients: Vector
    unscaled_covariance: Matrix
    """(X'X)⁻¹."""
    residual_squares: float
    df: float

    def compute_marginal_squares(self, prior_mean: Vector, prior_covariance: Matrix) -> float:
        """Return S, in a form that is 0 for an exact fit."""
        variance, difference = self.residual_squares / self.df, self.coefficients - prior_mean
        covariance = prior_covariance + variance * self.unscaled_covariance
        penalty = difference @ np.linalg.solve(covariance, difference) if variance else 0.0
        return float(self.residual_squares + variance * penalty)


def recalibrate_variances(classical: ClassicalFit, prior: PriorSpecification) -> VarianceParameters:
    """Return the variances of `classical`, recalibrated under the fixed effects' `prior`.

    Raises
    ------
    ConvlabError
        If the model is outside the class for which lmebayes defines them.
    NoOptimumError
        If the classical fit has no optimum.
    """
    design, random = classical.model.design, classical.model.likelihood.random
    if not classical.model.family.is_linear or len(random.symbolic.groupings) > 1:
        raise ConvlabError(f"{_OPTION} needs a Gaussian response and one grouping factor.")
    if random.parametrization.correlated_spans:
        raise ConvlabError(f"{_OPTION} needs uncorrelated coefficients, as in (x || g).")
    if (estimate := classical.estimate) is None:
        raise NoOptimumError(f"{_OPTION} needs the classical fit, which has no optimum.")
    centring = HierarchicalCentring(design, random)
    centred_indices = {predictor.fixed_index for predictor in centring.predictors}
    for index, name in enumerate(design.fixed_names):
        if index not in centred_indices:
            raise ConvlabError(
                f"{_OPTION} needs each fixed effect to be the mean of a random coefficient or a "
                f"group-level predictor of one, and '{name}' is neither."
            )

    group = design.terms[0].group
    modes, prior_mean = estimate.ranef[group], prior.mean.to_numpy()
    variances, mean_variances = np.zeros(modes.shape[1]), np.zeros(modes.shape)
    for k, (column, deviations) in enumerate(modes.items()):
        predictors = [each for each in centring.predictors if each.coefficient_index == k]
        indices = [each.fixed_index for each in predictors]
        columns = np.array([each.values for each in predictors]).reshape(-1, len(modes)).T
        coefficients = columns @ estimate.fixef_values[indices] + deviations.to_numpy()
        regression = _regress(columns, coefficients, len(modes), f"'{column}' across '{group}'")
        factor = prior.covariance_factor[indices]
        squares = regression.compute_marginal_squares(prior_mean[indices], factor @ factor.T)
        variances[k] = squares / regression.df
        mean_variances[:, k] = ((columns @ factor) ** 2).sum(axis=1)
    sds = np.sqrt(classical.variances.compute_covariance(random).diagonal())
    residual_variance = _pool_residual_variance(design, sds, mean_variances)
    return VarianceParameters(random.whitening * np.sqrt(variances), np.asarray(residual_variance))


def _pool_residual_variance(design: Design, sds: Vector, mean_variances: Matrix) -> float:
    """Return ΣS/Σ(n − p) over the regressions of the response on Z within each level.

    The prior mean is the level's mean for the intercept and 0 for a slope. The prior covariance has
    the classical `sds` and the correlations of (Z'Z)⁻¹, plus the level's row of `mean_variances`.
    """
    term = design.terms[0]
    columns = np.hstack([each.values for each in design.terms])
    is_intercept = np.array([x == "(Intercept)" for each in design.terms for x in each.columns])
    y = design.response - (0 if design.offset is None else design.offset)
    counts = np.ones(len(y)) if design.frequencies is None else design.frequencies
    weights = counts if design.weights is None else counts * design.weights
    row_groups = np.split(np.argsort(term.codes), np.cumsum(np.bincount(term.codes))[:-1])
    squares = df = 0.0
    for level, rows, mean_variance in zip(term.levels, row_groups, mean_variances, strict=True):
        roots, label = np.sqrt(weights[rows]), f"level '{level}' of '{term.group}'"
        regression = _regress(
            roots[:, None] * columns[rows], roots * y[rows], counts[rows].sum(), label
        )
        scales = sds / np.sqrt(regression.unscaled_covariance.diagonal())
        covariance = np.outer(scales, scales) * regression.unscaled_covariance
        prior_mean = is_intercept * np.average(y[rows], weights=weights[rows])
        covariance += np.diag(mean_variance)
        squares += regression.compute_marginal_squares(prior_mean, covariance)
        df += regression.df
    return squares / df


def _regress(columns: Matrix, y: Vector, observation_count: float, label: str) -> _Regression:
    """Regress `y` on `columns`. `label` names the regression in the error if that is singular."""
    size = columns.shape[1]
    if observation_count <= size or (size and len(find_independent_columns(columns)[0]) < size):
        raise ConvlabError(
            f"{_OPTION} needs a regression of full rank with residual degrees of freedom for "
            f"{label}, which has {observation_count:g} values for {size} coefficients."
        )
    orthonormal, triangular = np.linalg.qr(columns)
    inverse = solve_triangular(triangular, np.eye(size))
    coefficients = inverse @ (y @ orthonormal)
    residuals = y - columns @ coefficients
    return _Regression(
        coefficients, inverse @ inverse.T, residuals @ residuals, observation_count - size
    )
