"""The negative binomial family, and the Poisson family as its limit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from convlab.arrays import Indices, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.families.base import (
    MAX_SMALL_COUNT,
    CanonicalRows,
    Dispersion,
    DispersionDerivatives,
    Expansion,
    ignore_float_errors,
    replace_nan,
)
from convlab.families.kernels import expand_poisson
from convlab.families.links import IDENTITY, INVERSE, LOG, SQRT
from convlab.families.observations import (
    TabulatedObservations,
    apply_weights,
    look_up_codes,
    multiply_weights,
    tabulate_small_counts,
    tabulate_values,
)
from convlab.families.quadratic_variance import QuadraticVarianceFamily
from convlab.families.row_blocks import evaluate_by_blocks
from convlab.families.stirling import (
    LOG_TWO_PI,
    compute_stirling_error,
    compute_stirling_error_derivative,
)
from convlab.families.validation import (
    get_numeric_response,
    is_count,
    require_valid_rows,
    round_counts,
)
from convlab.formula.design import Design

_MIN_ALPHA = 1e-150
"""Substituted for a smaller α, 0 included. It gives the Poisson density to double precision, and
its square does not underflow."""
_MAX_SIMULATED_MEAN = 1e18
"""NumPy draws Poisson counts as 64-bit integers."""
_MIN_INITIAL_OVERDISPERSION = 0.01
"""The starting α adds at least this fraction to the variance, to start off the boundary."""
_LOG_SERIES_LIMIT = 0.05
_LOG_SERIES = 1 / np.arange(2, 15)
"""(x - log(1 + x)) / x² in powers of -x, to full precision for |x| < `_LOG_SERIES_LIMIT`."""


@dataclass(frozen=True, eq=False)
class CountObservations(TabulatedObservations):
    """Counts, with their frequency table."""

    has_small_counts: bool
    """Whether no count exceeds `MAX_SMALL_COUNT`."""

    @cached_property
    def explicit_weights(self) -> Vector:
        """`total_weights` as an array, even if they are all 1."""
        return apply_weights(np.ones(self.y.shape[-1]), self.total_weights)


@dataclass(frozen=True)
class CountFamily(QuadraticVarianceFamily[CountObservations]):
    """Counts of mean μ and variance μ + αμ². Weights multiply the log-density.

    For small counts ℓ = y log μ - (y + 1/α) log(1 + αμ) + Σ_{j<y} log(1 + jα) - log y!. For large
    counts those terms cancel, so ℓ is computed as its value at μ = y minus half the deviance.
    """

    links = (LOG, INVERSE, IDENTITY, SQRT)
    is_discrete = True
    linear_coefficient = 1.0

    def _get_quadratic_coefficient(self, dispersion: Dispersion) -> Dispersion:
        return np.maximum(dispersion, _MIN_ALPHA) if self.has_dispersion else 0.0

    def build_observations(
        self, design: Design, responses: Matrix | None = None
    ) -> CountObservations:
        y = get_numeric_response(design, responses, self.name)
        rule = f"The {self.name} response {design.response_name!r} must be a whole number from 0 up"
        require_valid_rows(is_count(y), design, rule, y)
        y, weights, frequencies = round_counts(y), design.weights, design.frequencies
        has_small_counts = bool(y.max() <= MAX_SMALL_COUNT)
        tabulate = tabulate_small_counts if has_small_counts else tabulate_values
        table = tabulate(y, multiply_weights(weights, frequencies))
        return CountObservations(y, weights, frequencies, *table, has_small_counts)

    def weights_multiply_log_likelihood(self, design: Design) -> bool:
        return True

    @ignore_float_errors
    def compute_log_density(
        self, eta: Vector, observations: CountObservations, dispersion: Dispersion
    ) -> Vector:
        alpha = self._get_quadratic_coefficient(dispersion)
        constants = look_up_codes(_compute_constants(observations, alpha), observations.codes)
        constants = apply_weights(constants, observations.total_weights)
        return replace_nan(constants + self.compute_log_kernel(eta, observations, dispersion))

    def _compute_log_kernel(
        self, eta: Vector, mean: Vector, observations: CountObservations, dispersion: Dispersion
    ) -> Vector:
        y, alpha = observations.y, self._get_quadratic_coefficient(dispersion)
        if observations.has_small_counts:
            log_kernel = y * (np.log(mean) if self.link.power else eta)
            log_kernel -= (y + 1 / alpha) * np.log1p(alpha * mean) if self.has_dispersion else mean
        else:
            log_kernel = -self._compute_half_deviance(y, mean, alpha)
        return apply_weights(log_kernel, observations.total_weights)

    def _sum_constants(self, observations: CountObservations, dispersion: Dispersion) -> Vector:
        alpha = self._get_quadratic_coefficient(dispersion)
        return observations.sum_constants(_compute_constants, alpha)

    @ignore_float_errors
    def compute_half_deviance(
        self, eta: Vector, observations: CountObservations, dispersion: Dispersion
    ) -> Vector:
        mean = self.link.compute_positive_mean(eta)
        alpha = self._get_quadratic_coefficient(dispersion)
        return self._compute_half_deviance(observations.y, mean, alpha)

    def _compute_half_deviance(self, y: Vector, mean: Vector, alpha: Dispersion) -> Vector:
        """Compute y log[y(1 + αμ) / (μ(1 + αy))] - log[(1 + αy) / (1 + αμ)] / α.

        A ratio below 1 is inverted, so that log1p has a non-negative argument and loses no digits.
        """
        lower, upper = np.minimum(y, mean), np.maximum(y, mean)
        difference = upper - lower
        first = special.xlog1py(y, difference / (1 + alpha * upper) / np.maximum(lower, y == 0))
        if not self.has_dispersion:
            return np.abs(first - difference)
        return np.abs(first - np.log1p(alpha * difference / (1 + alpha * lower)) / alpha)

    def simulate_responses(
        self,
        eta: Vector,
        observations: CountObservations,
        dispersion: Dispersion,
        rng: np.random.Generator,
    ) -> Vector:
        rate = self._compute_simulation_mean(eta)
        alpha = self._get_quadratic_coefficient(dispersion)
        if np.any(alpha > _MIN_ALPHA):
            rate = rng.gamma(1 / alpha, alpha * rate)
        if rate.max() > _MAX_SIMULATED_MEAN:
            raise ConvlabError(f"Cannot simulate a count whose mean is {rate.max():.0e}.")
        return rng.poisson(rate).astype(float)

    def compute_separation_signs(self, observations: CountObservations) -> Vector:
        # A mean of 0 is at η = -∞ for the log link, +∞ for a negative power, and otherwise 0.
        power = self.link.power
        return (observations.y == 0) * (-1.0 if power == 0 else float(power < 0))

    def describe_separated_rows(self, design: Design, sign: int) -> str:
        return "every count is 0"


@dataclass(frozen=True)
class Poisson(CountFamily):
    """Counts whose variance equals their mean."""

    name = distribution_name = "poisson"

    def compute_initial_eta(self, observations: CountObservations) -> Vector:
        return self.link.compute_eta(observations.y + 0.1)

    def has_canonical_rows(self, observations: CountObservations) -> bool:
        return not self.link.power and observations.has_small_counts

    def build_canonical_rows(self, observations: CountObservations) -> CanonicalRows:
        weights = observations.explicit_weights
        return CanonicalRows(False, np.ones(len(weights)), weights * observations.y, weights)

    @ignore_float_errors
    def expand_log_kernel(
        self, eta: Vector, observations: CountObservations, dispersion: Dispersion, starts: Indices
    ) -> Expansion:
        if not self.has_canonical_rows(observations):
            return super().expand_log_kernel(eta, observations, dispersion, starts)
        weights = observations.explicit_weights
        totals, score, information = expand_poisson(eta, observations.y, weights, starts)
        return Expansion(replace_nan(totals), score, information)


@dataclass(frozen=True)
class NegativeBinomial(CountFamily):
    """Counts of variance μ + αμ². The dispersion is α = 1/size, and may be exactly 0."""

    name = distribution_name = "negative_binomial"
    dispersion_name = "alpha"
    zero_dispersion_distribution = Poisson.distribution_name
    zero_dispersion_description = (
        "the negative binomial's dispersion is zero, which is the Poisson model"
    )

    def compute_initial_eta(self, observations: CountObservations) -> Vector:
        return self.link.compute_eta(np.maximum(observations.y, 1 / 6))

    def estimate_dispersion(self, eta: Vector, observations: CountObservations) -> Vector:
        """Compute the moment estimate Σ((y - μ)² - μ) / Σμ², bounded away from 0."""
        mean = self.link.compute_mean(eta)
        excess_variance, mean_total, square_total = (
            apply_weights(moment, observations.total_weights).sum(axis=-1)
            for moment in ((observations.y - mean) ** 2 - mean, mean, mean**2)
        )
        return np.maximum(excess_variance, _MIN_INITIAL_OVERDISPERSION * mean_total) / square_total

    @evaluate_by_blocks()
    @ignore_float_errors
    def compute_kernel_dispersion_score(
        self, eta: Vector, observations: CountObservations, dispersion: Dispersion
    ) -> Vector:
        """Use ∂(half deviance)/∂α = -(x - log(1 + x))/α², where x = α(y - μ)/(1 + αμ)."""
        alpha = self._get_quadratic_coefficient(dispersion)
        y, mean = observations.y, self.link.compute_positive_mean(eta)
        variance_ratio = 1 + alpha * mean
        scaled_residual = (y - mean) / variance_ratio
        x = alpha * scaled_residual
        # 1 + x cancels as x tends to -1, so it is computed as a ratio.
        derivative = (x - np.log((1 + alpha * y) / variance_ratio)) / alpha**2
        is_small = np.abs(x) < _LOG_SERIES_LIMIT
        derivative[is_small] = scaled_residual[is_small] ** 2 * polyval(-x[is_small], _LOG_SERIES)
        return apply_weights(derivative, observations.total_weights)

    @ignore_float_errors
    def compute_dispersion_derivatives(
        self, eta: Vector, observations: CountObservations, dispersion: Dispersion
    ) -> DispersionDerivatives:
        alpha = self._get_quadratic_coefficient(dispersion)
        saturated = _differentiate_saturated_log_density(observations.distinct_values, alpha)
        constants = look_up_codes(saturated, observations.codes)
        derivative = self.compute_kernel_dispersion_score(eta, observations, dispersion)
        return DispersionDerivatives(
            derivative + apply_weights(constants, observations.total_weights),
            *self._differentiate_expansion(eta, observations, alpha),
        )

    @ignore_float_errors
    def approximate_dispersion_information(
        self, eta: Vector, observations: CountObservations, dispersion: Dispersion
    ) -> Vector:
        mean = self.link.compute_mean(eta)
        squares = (mean / (1 + dispersion * mean)) ** 2
        return apply_weights(squares, observations.total_weights).sum(axis=-1)


def _compute_constants(observations: CountObservations, alpha: Dispersion) -> Vector:
    """Compute the terms that `_compute_log_kernel` omits, for each distinct count."""
    counts = observations.distinct_values
    if not observations.has_small_counts:
        return _compute_saturated_log_density(counts, alpha)
    log_rising_products = np.log1p(alpha * np.arange(max(counts.max(), 1))).cumsum(axis=-1)
    last_indices = np.maximum(counts - 1, 0).astype(int)
    return look_up_codes(log_rising_products, last_indices) - special.gammaln(counts + 1)


def _compute_saturated_log_density(counts: Vector, alpha: Dispersion) -> Vector:
    """Compute ℓ at μ = y: δ(α/(1 + αy)) - δ(α) - δ(1/y) - ½ log(2πy(1 + αy)), or 0 for y = 0."""
    y = np.maximum(counts, 1)
    variance_ratio = 1 + alpha * y
    stirling_terms = (
        compute_stirling_error(alpha / variance_ratio)
        - compute_stirling_error(alpha)
        - compute_stirling_error(1 / y)
    )
    return np.where(counts > 0, stirling_terms - 0.5 * (LOG_TWO_PI + np.log(y * variance_ratio)), 0)


def _differentiate_saturated_log_density(counts: Vector, alpha: Dispersion) -> Vector:
    variance_ratio = 1 + alpha * counts
    return (
        compute_stirling_error_derivative(alpha / variance_ratio) / variance_ratio**2
        - compute_stirling_error_derivative(alpha)
        - 0.5 * counts / variance_ratio
    )
