"""The deviance of the noiseless threshold model, which can be below that at a finite local optimum.

Multiply β and the SD of one factor's random intercept by t, with γ = β/SD. As t → ∞, a level's
likelihood tends to the probability that a standard normal variable lies between the largest x'γ of
its failures and the smallest x'γ of its successes. The log of that is concave in γ. Person-period
data always have a positive limit, because an event is a person's last row.

One enclosing factor may have a random intercept too. All other variances are zero, so the result is
an upper bound on the infimum of the exact deviance.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.formula.design import Design
from convlab.formula.sparsity import ModelMatrix

_MAX_SCREENED_PAIRS = 2000
_MIN_WIDTH = 1e-3
"""Below this width of a level's interval, its log-probability is extended linearly, so that the
minimization needs no feasible start."""
_MAX_SD_RATIO = 3.0
"""The limit of the enclosing factor's SD over the inner one's. It sets the trapezoidal step."""
_MAX_NODE = 7.0
_MAX_INTEGRAND_SIZE = 200_000
"""An enclosing factor is omitted if inner levels × nodes would exceed this."""


class ThresholdFit(NamedTuple):
    """The best threshold model that was found."""

    deviance: float
    fixef: Vector
    """γ, in the units of the data."""
    sds: dict[int, float]
    """The SD of the intercept of each included term, by the term's index. The inner one is 1."""


def fit_threshold_model(design: Design, is_success: Mask) -> ThresholdFit | None:
    """Return the best threshold model for `design`, or None if none fits every row.

    Each row must be all successes or all failures.
    """
    factors = {
        index: term.codes
        for index, term in enumerate(design.terms)
        if term.columns == ("(Intercept)",)
        or ("(Intercept)" in term.columns and term.structure in ("us", "diag"))
    }
    fits = []
    for index, codes in factors.items():
        if not _may_be_separated(design.fixed, is_success, codes):
            continue
        outer_index, outer_codes = _find_enclosing_factor(codes, factors)
        # An orthonormal basis makes the minimization independent of the predictors' units.
        basis, triangle = np.linalg.qr(np.asarray(design.fixed) / math.sqrt(len(codes)))
        model = _ThresholdModel(basis * math.sqrt(len(codes)), is_success, codes, outer_codes)
        deviance, parameters = model.minimize()
        if math.isfinite(deviance):
            sds = {outer_index: float(parameters[-1])} if outer_index is not None else {}
            fixef = np.linalg.solve(triangle, parameters[:-1])
            fits.append(ThresholdFit(deviance, fixef, sds | {index: 1.0}))
    return min(fits, key=lambda each: each.deviance, default=None)


def _may_be_separated(fixed: ModelMatrix, is_success: Mask, codes: Indices) -> bool:
    """Return False if no level has both outcomes, or if no γ ranks all its successes higher.

    Let the rows of D be differences between a success and a failure of one level. A non-negative,
    non-zero least-squares residual of Dγ = 1 proves that Dγ > 0 has no solution (Gordan's theorem).
    """
    representatives = np.full((2, int(codes.max()) + 1), -1)
    representatives[is_success.astype(int), codes] = np.arange(len(codes))
    partners = representatives[(~is_success).astype(int), codes]
    rows = np.flatnonzero(partners >= 0)
    if not len(rows):
        return False
    rows = rows[:: math.ceil(len(rows) / _MAX_SCREENED_PAIRS)]
    differences = np.asarray(fixed[rows] - fixed[partners[rows]])
    differences *= 2.0 * is_success[rows, None] - 1
    differences /= np.maximum(np.abs(differences).max(axis=0), np.finfo(float).tiny)
    while True:
        residuals = 1 - differences @ np.linalg.lstsq(differences, np.ones(len(differences)))[0]
        if not (is_negative := residuals < -1e-9).any():
            # Such a residual r has Σr = Σr², so its maximum is 0 or at least 1.
            return bool(residuals.max() < 0.5)
        differences = differences[~is_negative]


def _find_enclosing_factor(
    codes: Indices, factors: dict[int, Indices]
) -> tuple[int, Indices] | tuple[None, None]:
    """Return the key of the first of `factors` that is strictly coarser, and each level's code."""
    for index, other in factors.items():
        outer_codes = np.zeros(int(codes.max()) + 1, other.dtype)
        outer_codes[codes] = other
        if other.max() < codes.max() and np.array_equal(outer_codes[codes], other):
            size = len(outer_codes) * len(_build_nodes(outer_codes))
            return (index, outer_codes) if size <= _MAX_INTEGRAND_SIZE else (None, None)
    return None, None


def _build_nodes(outer_codes: Indices) -> Vector:
    """Return trapezoidal nodes whose step is at most the posterior SD of an enclosing effect."""
    step = 1 / math.sqrt(1 + _MAX_SD_RATIO**2 * np.bincount(outer_codes).max())
    return np.linspace(-_MAX_NODE, _MAX_NODE, 2 * math.ceil(_MAX_NODE / step) + 1)


@dataclass(frozen=True)
class _ThresholdModel:
    """The parameters are γ, followed by the ratio of the enclosing SD to the inner one."""

    fixed: Matrix
    is_success: Mask
    codes: Indices
    outer_codes: Indices | None

    def minimize(self) -> tuple[float, Vector]:
        """Return the lowest deviance and its parameters. It is inf if an interval is then empty."""
        from scipy.optimize import minimize  # slow to import, and rarely needed here

        size = self.fixed.shape[1]
        bounds = [(None, None)] * size + [(0.0, _MAX_SD_RATIO)]
        start = np.r_[np.zeros(size), 0.5]
        result = minimize(self.evaluate, start, jac=True, method="L-BFGS-B", bounds=bounds)
        (lower, _), (upper, _) = self._find_limits(result.x[:-1])
        return float(result.fun) if (upper - lower).min() >= _MIN_WIDTH else math.inf, result.x

    def _find_limits(self, coefficients: Vector) -> list[tuple[Vector, Matrix]]:
        """Return each level's lower and upper limit, each with its gradient in γ."""
        eta, limits = self.fixed @ coefficients, []
        for sign, is_selected in (1, ~self.is_success), (-1, self.is_success):
            rows = np.flatnonzero(is_selected)
            largest = np.full(int(self.codes.max()) + 1, -np.inf)
            np.maximum.at(largest, self.codes[rows], sign * eta[rows])
            rows = rows[sign * eta[rows] == largest[self.codes[rows]]]
            gradients = np.zeros((len(largest), len(coefficients)))
            gradients[self.codes[rows]] = self.fixed[rows]
            limits.append((sign * largest, gradients))
        return limits

    def evaluate(self, parameters: Vector) -> tuple[float, Vector]:
        """Return the deviance and a subgradient."""
        (lower, lower_gradients), (upper, upper_gradients) = self._find_limits(parameters[:-1])
        outer_codes, nodes = np.zeros(len(lower), int), np.zeros(1)
        if self.outer_codes is not None:
            outer_codes, nodes = self.outer_codes.astype(int), _build_nodes(self.outer_codes)
        shortfall = np.maximum(_MIN_WIDTH - (upper - lower), 0.0)
        is_narrow, shifts = shortfall[:, None] > 0, parameters[-1] * nodes
        starts, ends = lower[:, None] + shifts, (upper + shortfall)[:, None] + shifts
        log_probabilities = _compute_log_interval_probability(starts, ends)
        start_slopes, end_slopes = (
            np.exp(-(each**2) / 2 - math.log(2 * math.pi) / 2 - log_probabilities)
            for each in (starts, ends)
        )
        shift_slopes = end_slopes - start_slopes
        upper_slopes = np.where(is_narrow, 1 / _MIN_WIDTH, end_slopes)

        log_integrands = np.tile(special.log_softmax(-(nodes**2) / 2), (outer_codes.max() + 1, 1))
        np.add.at(log_integrands, outer_codes, log_probabilities)
        weights = special.softmax(log_integrands, axis=1)[outer_codes]
        value = special.logsumexp(log_integrands, axis=1).sum() - shortfall.sum() / _MIN_WIDTH
        gradient = np.vecdot(weights, upper_slopes) @ (upper_gradients - lower_gradients)
        gradient += np.vecdot(weights, shift_slopes) @ lower_gradients
        return -2 * value, -2 * np.r_[gradient, (weights * shift_slopes).sum(axis=0) @ nodes]


def _compute_log_interval_probability(starts: Matrix, ends: Matrix) -> Matrix:
    """Return log(Φ(end) − Φ(start)), reflecting an interval in the upper tail for accuracy."""
    is_reflected = starts > 0
    larger = special.log_ndtr(np.where(is_reflected, -starts, ends))
    smaller = special.log_ndtr(np.where(is_reflected, -ends, starts))
    return larger + np.log(-np.expm1(smaller - larger))
