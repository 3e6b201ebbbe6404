"""The `Family` interface, and the records that its methods return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.families.links import Link
from convlab.families.observations import Observations, apply_weights
from convlab.families.row_blocks import map_row_blocks
from convlab.formula.design import Design
from convlab.linalg.parallel import MIN_SPLIT_ROW_COUNT

type Dispersion = float | Vector
"""One dispersion for all members, or an array of shape (B, 1). The three methods for the log-kernel
also take one for each row, of shape (n,)."""

MAX_SMALL_COUNT = 200
"""Up to this count, the textbook form of a log-density loses under 1e-12 a row to cancellation."""

NOISELESS_RELATIVE_VARIANCE = 1e-11
"""A relative residual variance below which the model is taken to reproduce the response exactly.

It is the variance of rounding to six significant digits, (1e-5)² / 12. A larger threshold would
deny an optimum to precise measurements that have one.
"""

_EXACT_FIT_TOLERANCE = 1e-13
"""Relative residuals below this are the rounding error of the link and its inverse."""

ignore_float_errors = np.errstate(all="ignore")
"""Decorator for methods that a line search calls outside the link's range."""


def replace_nan(log_density: Vector) -> Vector:
    """Replace NaN, which marks a parameter outside its range, by -inf."""
    return np.fmax(log_density, -np.inf)


ONE_SEGMENT = np.zeros(1, np.intp)
"""The `starts` of a single segment that holds all rows."""


def sum_segments(values: Vector, starts: Indices) -> Vector:
    """Sum the last axis of `values` over the segments that begin at `starts`."""
    return np.add.reduceat(values, starts, axis=-1)


class Expansion(NamedTuple):
    """The second-order Taylor expansion of the log-likelihood ℓ in the linear predictor η."""

    log_likelihood: Vector
    """The sum over rows with all constants, of shape `eta.shape[:-1]`. It is -inf for a member
    outside the link's range, whose other fields are then undefined."""
    score: Vector
    """dℓ/dη for each row."""
    information: Vector
    """The observed -d²ℓ/dη² for each row. It may be negative under a non-canonical link."""


class ExpectedInformation(NamedTuple):
    """Each row's Fisher information (dμ/dη)² / variance, with its derivatives."""

    information: Vector
    eta_derivative: Vector
    dispersion_derivative: Vector


class DispersionDerivatives(NamedTuple):
    """Derivatives in the dispersion, for each row."""

    log_density: Vector
    score: Vector
    information: Vector


class CanonicalRows(NamedTuple):
    """Rows whose log-kernel is `counts` × t − `weights` × b(t), with t = `signs` × η."""

    is_logistic: bool
    """Whether b(t) is log(1 + exp(t)). Otherwise it is exp(t)."""
    signs: Vector
    counts: Vector
    weights: Vector


@dataclass(frozen=True)
class Family[ObservationsT: Observations](ABC):
    """A response distribution with its link.

    The methods share these parameters:

    eta
        The linear predictor, of shape (n,) or (..., B, n).
    observations
        The result of `build_observations`, with or without a batch axis of length B.
    dispersion
        A float, or an array of shape (B, 1). It is on the scale of a variance, and is ignored by a
        family that has none.

    Results for each row have the shape of `eta`, and include the row's weight and frequency unless
    stated otherwise. Results for each member have the shape `eta.shape[:-1]`.
    """

    link: Link

    name: ClassVar[str]
    """The key in `FAMILIES`. It is a label: no behaviour depends on it."""
    distribution_name: ClassVar[str]
    """Identifies the density. A subclass overrides it only if it changes the density."""
    links: ClassVar[tuple[Link, ...]]
    """The supported links, the default first."""

    is_linear: ClassVar[bool] = False
    """Whether the model is a linear mixed model: the marginal likelihood has a closed form, θ is
    relative to σ, β and σ² are profiled out, and REML applies."""
    is_discrete: ClassVar[bool] = False
    """Whether the likelihood is a probability rather than a density."""
    mean_is_probability: ClassVar[bool] = False
    """Whether the response is a proportion of trials."""
    eta_prior_scale: ClassVar[float] = 1.0
    """The scale of a weakly informative prior on η, in units of the link."""
    example_responses: ClassVar[tuple[float, float]] = (1.0, 2.0)
    """Two valid response values, for a design whose response is yet to be simulated."""

    dispersion_name: ClassVar[str | None] = None
    """The dispersion's symbol in reports, or None if the family has no dispersion."""
    dispersion_is_residual_variance: ClassVar[bool] = False
    """Whether a row's variance is proportional to dispersion / weight. The likelihood of a model
    that reproduces the response is then unbounded as the dispersion tends to 0."""
    zero_dispersion_distribution: ClassVar[str | None] = None
    """The `distribution_name` that results from a dispersion of 0, if that value is valid."""
    zero_dispersion_description: ClassVar[str] = "the dispersion is zero"
    """The clause that reports an estimate on that boundary."""

    @property
    def has_dispersion(self) -> bool:
        """Whether there is a dispersion parameter to estimate."""
        return self.dispersion_name is not None

    @property
    def dispersion_can_vanish(self) -> bool:
        """Whether a dispersion of 0 is a valid boundary, like that of a variance component."""
        return self.zero_dispersion_distribution is not None

    @property
    def requires_positive_eta(self) -> bool:
        """Whether only η > 0 corresponds to a valid mean."""
        return False

    # Observations

    @abstractmethod
    def build_observations(self, design: Design, responses: Matrix | None = None) -> ObservationsT:
        """Validate a response and precompute the terms that do not depend on the parameters.

        Parameters
        ----------
        design
            Provides the weights and frequencies, and by default the response.
        responses
            A batch of responses in the form of `design.response`: shape (B, n), or (B, n, 2).

        Returns
        -------
        Observations
            With a batch axis if `responses` is given.

        Raises
        ------
        ConvlabError
            If a value is outside the distribution's support. The message lists the first rows.
        """

    def get_simulation_weights(self, observations: ObservationsT) -> Vector | None:
        """Return the precision weights or trials of the fitted rows, or None for ones."""
        return observations.weights

    def build_simulation_observations(self, design: Design, weights: Vector) -> ObservationsT:
        """Build placeholder observations from which to simulate new rows with these `weights`."""
        response = np.full(len(weights), self.example_responses[1])
        return self.build_observations(
            replace(design, response=response, weights=weights, frequencies=None, rows=None)
        )

    def weights_multiply_log_likelihood(self, design: Design) -> bool:
        """Whether `design.weights` act like frequencies, and do not alter a row's distribution."""
        return False

    # Starting values

    def compute_initial_eta(self, observations: ObservationsT) -> Vector:
        """Compute a linear predictor that is close to the data and inside the link's range."""
        return self.link.compute_eta(observations.y)

    def estimate_dispersion(self, eta: Vector, observations: ObservationsT) -> Vector:
        """Compute each member's mean squared Pearson residual, as a starting value.

        The result is 1 if the family has no dispersion or the residuals are all zero.
        """
        if not self.has_dispersion:
            return np.ones(eta.shape[:-1])
        mean, y = self.link.compute_mean(eta), observations.y
        squares = (y - mean) ** 2 / self.compute_variance(mean, 1.0)
        squares = apply_weights(squares, observations.weights)
        is_exact = np.isclose(mean, y, rtol=_EXACT_FIT_TOLERANCE, atol=0).all(axis=-1)
        return np.where(is_exact, 1.0, np.average(squares, -1, observations.frequencies))

    # The log-likelihood and its derivatives

    @abstractmethod
    def compute_log_density(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Vector:
        """Compute each row's normalized log-density, which is -inf outside the link's range."""

    @abstractmethod
    def expand_log_likelihood(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Expansion:
        """Compute each member's log-likelihood, and each row's score and observed information."""

    def expand_by_blocks(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Expansion:
        """Apply `expand_log_likelihood` to cache-sized blocks of rows, on several threads."""
        if eta.shape[-1] < MIN_SPLIT_ROW_COUNT:
            return self.expand_log_likelihood(eta, observations, dispersion)
        score, information = np.empty(eta.shape), np.empty(eta.shape)

        def expand_block(rows: slice, *arguments: Any) -> Vector:
            total, score[..., rows], information[..., rows] = self.expand_log_likelihood(*arguments)
            return total

        totals = map_row_blocks(expand_block, eta, observations, dispersion)
        return Expansion(np.sum(totals, axis=0), score, information)

    def compute_log_kernel(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Vector:
        """Compute each row's log-density, less any terms that do not depend on η.

        Quadrature calls this method and the next two at many nodes. A family overrides them where
        that saves time, and must do so if its constants need more than the row's own data.
        """
        return self.compute_log_density(eta, observations, dispersion)

    def compute_kernel_dispersion_score(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Vector:
        """Differentiate each row's log-density in the dispersion, less terms that are free of η."""
        return self.compute_dispersion_derivatives(eta, observations, dispersion).log_density

    def expand_log_kernel(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion, starts: Indices
    ) -> Expansion:
        """Expand `compute_log_kernel`, with a total for each segment of consecutive rows.

        `starts` holds the segments' first rows, in increasing order from 0.
        """
        totals = sum_segments(self.compute_log_kernel(eta, observations, dispersion), starts)
        return Expansion(totals, *self.expand_log_likelihood(eta, observations, dispersion)[1:])

    def has_canonical_rows(self, observations: ObservationsT) -> bool:
        """Return whether `build_canonical_rows` applies, which makes quadrature much faster."""
        return False

    def build_canonical_rows(self, observations: ObservationsT) -> CanonicalRows:
        """Express `compute_log_kernel` in canonical form, if `has_canonical_rows`."""
        raise TypeError(f"The {self.name} family has no canonical form.")

    @abstractmethod
    def compute_information_derivative(
        self,
        eta: Vector,
        observations: ObservationsT,
        dispersion: Dispersion,
        expansion: Expansion | None = None,
    ) -> Vector:
        """Compute the derivative in η of each row's observed information.

        `expansion` is that at `eta`, if known. It saves work under a canonical link, and its
        information may itself be returned.
        """

    @abstractmethod
    def compute_expected_information(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> ExpectedInformation:
        """Compute each row's Fisher information about η, and its derivatives."""

    def compute_dispersion_derivatives(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> DispersionDerivatives:
        """Differentiate each row's log-density, score and information in the dispersion."""
        return DispersionDerivatives(*np.zeros((3, *eta.shape)))

    def approximate_dispersion_information(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Vector:
        """Approximate each member's expected second derivative of -2ℓ in the dispersion.

        The normal approximation gives Σ (∂ log variance / ∂ dispersion)² over the rows.
        """
        frequencies = observations.frequencies
        row_count = eta.shape[-1] if frequencies is None else frequencies.sum()
        return (np.full((*eta.shape[:-1], 1), row_count) / np.square(dispersion))[..., 0]

    # Moments, residuals and simulation

    @ignore_float_errors
    def compute_clipped_mean(self, eta: Vector) -> Vector:
        """Apply the inverse link, after moving `eta` to the nearest point of the link's range."""
        return self.link.compute_mean(np.maximum(eta, 0) if self.requires_positive_eta else eta)

    @abstractmethod
    def compute_variance(self, mean: Vector, dispersion: Dispersion) -> Vector:
        """Compute the variance of a response of weight 1."""

    @abstractmethod
    def compute_half_deviance(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Vector:
        """Compute half of each row's unit deviance. As in R, it is not divided by σ² or φ."""

    def compute_deviance_residuals(
        self, eta: Vector, observations: ObservationsT, dispersion: Dispersion
    ) -> Vector:
        """Compute sign(y - μ) √(weight × unit deviance), for one occurrence of each row."""
        half_deviance = self.compute_half_deviance(eta, observations, dispersion)
        deviance = np.maximum(2 * apply_weights(half_deviance, observations.weights), 0)
        return np.copysign(np.sqrt(deviance), observations.y - self.link.compute_mean(eta))

    @abstractmethod
    def simulate_responses(
        self,
        eta: Vector,
        observations: ObservationsT,
        dispersion: Dispersion,
        rng: np.random.Generator,
    ) -> Vector | Matrix:
        """Draw one response for each row, whatever its frequency, in the form of the design's."""

    # Conditions under which no estimate exists

    def is_noiseless(self, observations: ObservationsT, dispersion: Dispersion) -> Mask:
        """Test each member's residual variance against `NOISELESS_RELATIVE_VARIANCE`.

        The result has shape (B,) if either argument has a batch axis, and otherwise (). It is
        false unless `dispersion_is_residual_variance`.
        """
        unit = self._compute_dispersion_unit(observations)
        is_small = dispersion <= NOISELESS_RELATIVE_VARIANCE * unit
        return is_small[..., 0] & self.dispersion_is_residual_variance

    def _compute_dispersion_unit(self, observations: ObservationsT) -> Vector:
        """Compute the dispersion at which the relative variance is 1: the mean weight."""
        weights = apply_weights(np.ones(observations.y.shape), observations.weights)
        return np.average(weights, -1, observations.frequencies, keepdims=True)

    def compute_separation_signs(self, observations: ObservationsT) -> Vector:
        """Return ±1 for a row whose likelihood has its supremum at η = ±∞, and otherwise 0."""
        return np.zeros(observations.y.shape)

    def describe_separated_rows(self, design: Design, sign: int) -> str:
        """Return a clause that states the response in rows with this separation sign."""
        return f"{design.response_name} is at the limit of its range"

    def count_level_trials(self, observations: ObservationsT, codes: Indices) -> Vector | None:
        """Count the Bernoulli trials in each level of `codes`, or return None if there are none."""
        return None

    def has_single_trial_levels(self, observations: ObservationsT, codes: Indices) -> Mask:
        """Test for each member whether no level of `codes` has more than one Bernoulli trial.

        The variance of a random intercept for such a factor only rescales the linear predictor.
        """
        trials = self.count_level_trials(observations, codes)
        is_single = False if trials is None else trials.max(axis=-1) <= 1
        return np.full(observations.y.shape[:-1], is_single)
