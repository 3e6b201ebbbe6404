"""The published convergence rules, and the gradient statistics that they test.

Each rule takes the statistics of one fit, or arrays with one element per fit, and is true where
the fit is flagged. A statistic that could not be computed (NaN) flags the fit.

lme4's default tolerances are those of `lmerControl` and `glmerControl` in each version.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from convlab.arrays import Mask, Matrix, Vector

STUDY_TOLERANCE = 1e-3
"""The gradient tolerance of the 2014 study (B. Bolker, "Exploring convergence issues")."""
SIZE_SCALED_CUTOFF = 2.5
"""That study's cutoff for log10(max-min gradient) + log10(observation count)."""
LME4_GRADIENT_TOLERANCE = 2e-3
"""`check.conv.grad` of lmer in all three versions, and of glmer in lme4 2.0."""
GLMER_2014_GRADIENT_TOLERANCE = 1e-3
"""`check.conv.grad` of glmer in lme4 1.1-6 and 1.1-7."""
LME4_EIGENVALUE_TOLERANCE = 1e-6
"""`check.conv.hess`: the lower limit on the smallest eigenvalue, on the reciprocal of the largest,
and on their ratio."""
LME4_SINGULAR_TOLERANCE = 1e-4
"""`check.conv.singular`: a fit is singular if an element of θ is this close to its bound."""
LME4_OBSERVATION_LIMIT = 10_000
"""`check.conv.nobsmax`: lme4 2.0 skips its check from this many observations."""
LMER_PARAMETER_LIMIT, GLMER_PARAMETER_LIMIT = 10, 20
"""`check.conv.nparmax`: lme4 2.0 skips its check from this many parameters."""

type EigenvalueRange = tuple[ArrayLike, ArrayLike]
"""The smallest and the largest eigenvalue of a Hessian."""


@dataclass(frozen=True)
class GradientStatistics:
    """The max-norm of a gradient g under each published scaling by the Hessian H.

    Attributes
    ----------
    absolute : float
        maxᵢ |gᵢ|.
    scaled : float
        maxᵢ |(H⁻¹g)ᵢ|, or NaN if H is singular.
    max_min : float
        maxᵢ min(|(H⁻¹g)ᵢ|, |gᵢ|).
    cholesky_scaled, cholesky_max_min : float
        The last two with lme4's scaling R⁻¹g, where H = R'R and R is upper triangular. They are
        NaN unless H is positive definite.
    """

    absolute: float
    scaled: float
    max_min: float
    cholesky_scaled: float
    cholesky_max_min: float


def compute_relative_error(theta: Matrix, optimum: Matrix) -> Vector:
    """Compute max |1 − θ/optimum| along the last axis.

    Parameters
    ----------
    theta, optimum : ndarray
        Arrays of one shape. NaN elements are ignored, because a table with several models has
        missing values in every row.

    Returns
    -------
    ndarray
        The largest error. It is absolute for elements of `optimum` whose magnitude is below
        `LME4_SINGULAR_TOLERANCE`.
    """
    scale = np.where(np.abs(optimum) < LME4_SINGULAR_TOLERANCE, 1.0, np.abs(optimum))
    return np.fmax.reduce(np.abs(theta - optimum) / scale, axis=-1)


def scale_gradient(gradient: Vector, hessian: Matrix, *, cholesky: bool = False) -> Vector:
    """Solve Hs = g for the scaled gradient s.

    Parameters
    ----------
    gradient, hessian : ndarray
        g and H.
    cholesky : bool
        Solve Rs = g instead, where R is the upper-triangular Cholesky factor of H.

    Returns
    -------
    ndarray
        s, or all NaN if H is not finite or the factorization fails.
    """
    undefined = np.full(len(gradient), np.nan)
    if not np.isfinite(hessian).all():
        return undefined
    try:
        matrix = np.linalg.cholesky(hessian).T if cholesky else hessian
        return np.linalg.solve(matrix, gradient).astype(float)
    except np.linalg.LinAlgError:
        return undefined


def compute_gradient_statistics(gradient: Vector, hessian: Matrix) -> GradientStatistics:
    """Compute the `GradientStatistics` of one fit from its `gradient` and `hessian`."""
    absolute = np.abs(gradient)
    scaled = np.abs(scale_gradient(gradient, hessian))
    cholesky_scaled = np.abs(scale_gradient(gradient, hessian, cholesky=True))
    return GradientStatistics(
        absolute=float(absolute.max()),
        scaled=float(scaled.max()),
        max_min=float(np.minimum(scaled, absolute).max()),
        cholesky_scaled=float(cholesky_scaled.max()),
        cholesky_max_min=float(np.minimum(cholesky_scaled, absolute).max()),
    )


def compute_newton_decrement(gradient: Vector, hessian: Matrix) -> float:
    """Compute √(g'H⁻¹g / 2), the distance in standard errors that a quadratic model predicts.

    Parameters
    ----------
    gradient, hessian : ndarray
        g and H of a deviance, in any parametrization.

    Returns
    -------
    float
        The decrement, or infinity unless both are finite and H is positive definite.
    """
    if not (np.isfinite(gradient).all() and np.isfinite(hessian).all()):
        return math.inf
    try:
        whitened = np.linalg.solve(np.linalg.cholesky(hessian), gradient)
    except np.linalg.LinAlgError:
        return math.inf
    return math.sqrt(whitened @ whitened / 2)


def apply_lme4_11_rule(
    max_gradient: ArrayLike, eigenvalue_range: EigenvalueRange | None, *, generalized: ArrayLike
) -> Mask:
    """Apply the check of lme4 1.1-6 or 1.1-7, which differ only in the gradient that they test.

    Neither version skips the check for a singular or a large fit.

    Parameters
    ----------
    max_gradient : array_like
        `GradientStatistics.absolute` for 1.1-6, and `GradientStatistics.scaled` for 1.1-7.
    eigenvalue_range : tuple of array_like, or None
        The Hessian's smallest and largest eigenvalue. With None only the gradient is tested.
    generalized : array_like of bool
        Whether glmer's gradient tolerance applies, and not lmer's.

    Returns
    -------
    ndarray of bool
        True where lme4 warns about the gradient or the Hessian.
    """
    tolerance = np.where(generalized, GLMER_2014_GRADIENT_TOLERANCE, LME4_GRADIENT_TOLERANCE)
    flagged = _exceeds_limit(max_gradient, tolerance)
    if eigenvalue_range is None:
        return flagged
    return flagged | _reduce_any(_check_hessian(eigenvalue_range))


def apply_2014_rule(max_min_gradient: ArrayLike, min_eigenvalue: ArrayLike) -> Mask:
    """Flag fits whose `max_min_gradient` exceeds `STUDY_TOLERANCE` or `min_eigenvalue` is < 0."""
    is_indefinite = _exceeds_limit(np.negative(min_eigenvalue), 0.0)
    return _exceeds_limit(max_min_gradient, STUDY_TOLERANCE) | is_indefinite


def apply_size_scaled_rule(max_min_gradient: ArrayLike, observation_count: ArrayLike) -> Mask:
    """Flag fits whose log10(`max_min_gradient` × `observation_count`) exceeds the cutoff.

    This is the rule as published: its gradient tolerance decreases as the data grow.
    """
    with np.errstate(divide="ignore"):
        statistic = np.log10(max_min_gradient) + np.log10(observation_count)
    return _exceeds_limit(statistic, SIZE_SCALED_CUTOFF)


@dataclass(frozen=True)
class Lme4Check:
    """The result of lme4 2.0's check.

    Attributes
    ----------
    failures : dict of str to ndarray
        For each warning, the fits that trigger it, including those whose check is skipped.
    skip_conditions : dict of str to ndarray
        For each reason to skip the check, the fits to which it applies.
    """

    failures: dict[str, Mask]
    skip_conditions: dict[str, Mask]

    @property
    def skipped(self) -> Mask:
        """True where lme4 does not run its check."""
        return _reduce_any(self.skip_conditions)

    @property
    def would_flag(self) -> Mask:
        """True where lme4 would warn if it never skipped its check."""
        return _reduce_any(self.failures)

    @property
    def flagged(self) -> Mask:
        """True where lme4 warns."""
        return self.would_flag & ~self.skipped

    @property
    def reasons(self) -> tuple[str, ...]:
        """For a single fit, why it is skipped, or else why it is flagged; empty if it passes."""
        conditions = self.skip_conditions if self.skipped else self.failures
        return tuple(reason for reason, applies in conditions.items() if applies)


def apply_lme4_20_rule(
    cholesky_max_min: ArrayLike,
    eigenvalue_range: EigenvalueRange,
    *,
    observation_count: ArrayLike,
    parameter_count: ArrayLike,
    bound_distance: ArrayLike,
    generalized: bool,
) -> Lme4Check:
    """Apply lme4 2.0's check of the gradient and the Hessian, and its conditions for skipping it.

    lme4's `checkConv` also has a test of the fixed-effects block of the Hessian, which applies when
    there are more parameters than lower bounds. glmer passes a bound for every parameter, so that
    test never runs, and it is omitted here.

    Parameters
    ----------
    cholesky_max_min : array_like
        `GradientStatistics.cholesky_max_min`.
    eigenvalue_range : tuple of array_like
        The Hessian's smallest and largest eigenvalue.
    observation_count : array_like
        The number of observations.
    parameter_count : array_like
        The length of θ, plus that of β in a generalized model.
    bound_distance : array_like
        min(θ − lower bound).
    generalized : bool
        Whether glmer's parameter limit applies, and not lmer's.

    Returns
    -------
    Lme4Check
    """
    failures = {
        "the scaled gradient cannot be evaluated": np.isnan(cholesky_max_min),
        f"the max-min gradient is above {LME4_GRADIENT_TOLERANCE}": np.greater(
            cholesky_max_min, LME4_GRADIENT_TOLERANCE
        ),
        **_check_hessian(eigenvalue_range),
    }
    parameter_limit = GLMER_PARAMETER_LIMIT if generalized else LMER_PARAMETER_LIMIT
    skip_conditions = {
        "the fit is singular": np.less(bound_distance, LME4_SINGULAR_TOLERANCE),
        f"there are {LME4_OBSERVATION_LIMIT:,} rows or more": np.greater_equal(
            observation_count, LME4_OBSERVATION_LIMIT
        ),
        f"there are {parameter_limit} parameters or more": np.greater_equal(
            parameter_count, parameter_limit
        ),
    }
    return Lme4Check(failures, skip_conditions)


def _check_hessian(eigenvalue_range: EigenvalueRange) -> dict[str, Mask]:
    """Evaluate each condition of lme4's Hessian check, which is the same in all three versions."""
    tolerance = LME4_EIGENVALUE_TOLERANCE
    smallest, largest = (np.asarray(eigenvalue, dtype=float) for eigenvalue in eigenvalue_range)
    is_definite = smallest >= tolerance
    return {
        "the Hessian is not finite": np.isnan(smallest) | np.isnan(largest),
        "the Hessian has a negative eigenvalue": smallest < -tolerance,
        "the Hessian is numerically singular": (smallest >= -tolerance) & ~is_definite,
        "the Hessian has a very large eigenvalue": is_definite & (largest * tolerance > 1),
        "the Hessian has a large eigenvalue ratio": is_definite & (smallest < largest * tolerance),
    }


def _exceeds_limit(statistic: ArrayLike, limit: ArrayLike) -> Mask:
    """Return true where `statistic` is greater than `limit` or is NaN."""
    return ~np.less_equal(statistic, limit)


def _reduce_any(conditions: dict[str, Mask]) -> Mask:
    return np.any(np.broadcast_arrays(*conditions.values()), axis=0)
