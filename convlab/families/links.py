"""Link functions η = g(μ): powers of the mean, and quantile functions of a probability."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from convlab.arrays import Vector
from convlab.linalg.elementary import compute_exp, compute_log_expit

_PROBIT_TAIL_START = -5.0
"""Below this η, the direct forms of the probit's higher derivatives lose over three digits."""
_CONTINUED_FRACTION_DEPTH = 40
"""Enough terms for double precision at `_PROBIT_TAIL_START`."""
_HAZARD_SERIES_LIMIT = 0.1
"""Below this hazard t, t / (eᵗ - 1) + t - 1 cancels, and its Bernoulli series is used."""
_HAZARD_SERIES = (0, 1 / 12, -1 / 720, 1 / 30240, -1 / 1209600)
_MAX_LOG_HAZARD = 600.0
"""Keeps the hazard finite, so that its product with a count of zero failures is zero."""


@dataclass(frozen=True)
class Link(ABC):
    """A link function, under R's name for it."""

    name: str

    @property
    def eta_has_units(self) -> bool:
        """Whether η is rescaled, rather than shifted, by a change in the units of the mean."""
        return False

    @abstractmethod
    def compute_eta(self, mean: Vector) -> Vector:
        """Apply the link function."""

    @abstractmethod
    def compute_mean(self, eta: Vector) -> Vector:
        """Apply the inverse link function."""

    @abstractmethod
    def compute_mean_derivative(self, eta: Vector) -> Vector:
        """Compute dμ/dη."""


@dataclass(frozen=True)
class PowerLink(Link):
    """η = μ^λ, or log μ for λ = 0."""

    power: float

    @property
    def eta_has_units(self) -> bool:
        return self.power != 0

    def compute_eta(self, mean: Vector) -> Vector:
        return mean**self.power if self.power else np.log(mean)

    def compute_mean(self, eta: Vector) -> Vector:
        return eta ** (1 / self.power) if self.power else np.exp(eta)

    def compute_mean_derivative(self, eta: Vector) -> Vector:
        return eta ** (1 / self.power - 1) / self.power if self.power else np.exp(eta)

    def compute_positive_mean(self, eta: Vector) -> Vector:
        """Apply the inverse link, with NaN where `eta` corresponds to no positive mean."""
        return self.compute_mean(np.where(eta > 0, eta, np.nan)) if self.power else compute_exp(eta)

    def apply_chain_rule(self, derivative: Vector, eta: Vector, order: int) -> Vector:
        """Multiply by (d log μ / dη)^order, where d log μ / dη is 1/(λη), or 1 for λ = 0."""
        if not self.power:
            return derivative
        return derivative / math.prod([self.power * eta] * order)  # far faster than a cube


class OutcomeDerivatives(NamedTuple):
    """Derivatives in η of the log-probability ℓ of one outcome: ℓ', -ℓ'' and -ℓ'''."""

    score: Vector
    information: Vector
    information_derivative: Vector


@dataclass(frozen=True)
class ProbabilityLink(Link):
    """A link for a probability. Success and failure are separate, for accuracy in both tails."""

    is_symmetric: ClassVar[bool] = True
    """Whether failure at η has the probability of success at -η."""
    is_canonical: ClassVar[bool] = False
    """Whether η is the log-odds."""

    def compute_mean_derivative(self, eta: Vector) -> Vector:
        return self.compute_mean(eta) * self.differentiate_log_success(eta).score

    @abstractmethod
    def compute_log_success(self, eta: Vector) -> Vector:
        """Compute log μ."""

    @abstractmethod
    def differentiate_log_success(self, eta: Vector) -> OutcomeDerivatives:
        """Compute the derivatives of log μ."""

    def compute_log_failure(self, eta: Vector) -> Vector:
        """Compute log(1 - μ)."""
        return self.compute_log_success(-eta)

    def differentiate_log_failure(self, eta: Vector) -> OutcomeDerivatives:
        """Compute the derivatives of log(1 - μ)."""
        score, information, information_derivative = self.differentiate_log_success(-eta)
        return OutcomeDerivatives(-score, information, -information_derivative)


@dataclass(frozen=True)
class Logit(ProbabilityLink):
    """μ = 1 / (1 + exp(-η))."""

    name: str = "logit"
    is_canonical: ClassVar[bool] = True

    def compute_eta(self, mean: Vector) -> Vector:
        return special.logit(mean)

    def compute_mean(self, eta: Vector) -> Vector:
        return special.expit(eta)

    def compute_log_success(self, eta: Vector) -> Vector:
        return compute_log_expit(eta)

    def differentiate_log_success(self, eta: Vector) -> OutcomeDerivatives:
        failure_probability = special.expit(-eta)
        information = special.expit(eta) * failure_probability
        return OutcomeDerivatives(
            failure_probability, information, information * np.tanh(-0.5 * eta)
        )


@dataclass(frozen=True)
class Probit(ProbabilityLink):
    """μ = Φ(η)."""

    name: str = "probit"

    def compute_eta(self, mean: Vector) -> Vector:
        return special.ndtri(mean)

    def compute_mean(self, eta: Vector) -> Vector:
        return special.ndtr(eta)

    def compute_log_success(self, eta: Vector) -> Vector:
        return special.log_ndtr(eta)

    def differentiate_log_success(self, eta: Vector) -> OutcomeDerivatives:
        """Return m, mc and m(1 - mc - c²), for the inverse Mills ratio m = φ/Φ and c = m + η.

        Both differences cancel in the lower tail. There Laplace's continued fraction
        cₖ = k / (cₖ₊₁ - η) gives c = c₁ and 1 - mc - c² = c₁²c₂(c₂ - c₃).
        """
        eta = np.asarray(eta)
        score = np.sqrt(2 / np.pi) / special.erfcx(eta * -np.sqrt(0.5))
        second_factor = np.asarray(score + eta)
        third_factor = np.asarray(1 - second_factor * (score + second_factor))
        if (in_tail := eta < _PROBIT_TAIL_START).any():
            tail_eta = eta[in_tail]
            c1 = c2 = c3 = np.zeros_like(tail_eta)
            for k in range(_CONTINUED_FRACTION_DEPTH, 0, -1):
                c1, c2, c3 = k / (c1 - tail_eta), c1, c2
            second_factor[in_tail] = c1
            third_factor[in_tail] = c1**2 * c2 * (c2 - c3)
        return OutcomeDerivatives(score, score * second_factor, score * third_factor)


@dataclass(frozen=True)
class ComplementaryLogLog(ProbabilityLink):
    """μ = 1 - exp(-t), with the cumulative hazard t = exp(η)."""

    name: str = "cloglog"
    is_symmetric: ClassVar[bool] = False

    def compute_eta(self, mean: Vector) -> Vector:
        return np.log(-np.log1p(-mean))

    def compute_mean(self, eta: Vector) -> Vector:
        return -np.expm1(-_compute_hazard(eta))

    def compute_log_success(self, eta: Vector) -> Vector:
        hazard = _compute_hazard(eta)
        upper_branch = np.log1p(-np.exp(-np.maximum(hazard, 1)))
        lower_branch = eta + np.log(special.exprel(-hazard))
        return np.where(hazard > 1, upper_branch, lower_branch)

    def compute_log_failure(self, eta: Vector) -> Vector:
        return -_compute_hazard(eta)

    def differentiate_log_success(self, eta: Vector) -> OutcomeDerivatives:
        """Return m, mc and mt - mc(m + c), for m = t / (eᵗ - 1) and c = m + t - 1."""
        hazard = _compute_hazard(eta)
        score = 1 / special.exprel(hazard)
        series_hazard = np.minimum(hazard, _HAZARD_SERIES_LIMIT)
        series = series_hazard / 2 + polyval(series_hazard**2, _HAZARD_SERIES)
        factor = np.where(hazard < _HAZARD_SERIES_LIMIT, series, score + hazard - 1)
        information = score * factor
        return OutcomeDerivatives(
            score, information, score * hazard - information * (score + factor)
        )

    def differentiate_log_failure(self, eta: Vector) -> OutcomeDerivatives:
        hazard = _compute_hazard(eta)
        return OutcomeDerivatives(-hazard, hazard, hazard)


def _compute_hazard(eta: Vector) -> Vector:
    return np.exp(np.minimum(eta, _MAX_LOG_HAZARD))


LOG = PowerLink("log", 0.0)
IDENTITY = PowerLink("identity", 1.0)
INVERSE = PowerLink("inverse", -1.0)
SQRT = PowerLink("sqrt", 0.5)
