"""The Gaussian family."""

from dataclasses import dataclass

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.families.base import (
    Dispersion,
    DispersionDerivatives,
    Expansion,
    ExpectedInformation,
    Family,
    ignore_float_errors,
    replace_nan,
)
from convlab.families.links import IDENTITY
from convlab.families.observations import Observations, apply_weights
from convlab.families.stirling import LOG_TWO_PI
from convlab.families.validation import get_numeric_response
from convlab.formula.design import Design


@dataclass(frozen=True)
class Gaussian(Family[Observations]):
    """y ~ N(η, σ² / weight). The dispersion is σ²."""

    name = distribution_name = "gaussian"
    links = (IDENTITY,)
    is_linear = True
    dispersion_name = "sigma2"
    dispersion_is_residual_variance = True

    def build_observations(self, design: Design, responses: Matrix | None = None) -> Observations:
        y = get_numeric_response(design, responses, self.name)
        return Observations(y, design.weights, design.frequencies)

    @ignore_float_errors
    def compute_log_density(
        self, eta: Vector, observations: Observations, dispersion: Dispersion
    ) -> Vector:
        precision = _compute_precision(observations, dispersion)
        log_density = (np.log(precision) - LOG_TWO_PI - precision * (observations.y - eta) ** 2) / 2
        return replace_nan(apply_weights(log_density, observations.frequencies))

    @ignore_float_errors
    def expand_log_likelihood(
        self, eta: Vector, observations: Observations, dispersion: Dispersion
    ) -> Expansion:
        information = _compute_information(eta, observations, dispersion)
        log_likelihood = self.compute_log_density(eta, observations, dispersion).sum(axis=-1)
        return Expansion(log_likelihood, information * (observations.y - eta), information)

    def compute_information_derivative(
        self,
        eta: Vector,
        observations: Observations,
        dispersion: Dispersion,
        expansion: Expansion | None = None,
    ) -> Vector:
        return np.zeros_like(eta)

    @ignore_float_errors
    def compute_expected_information(
        self, eta: Vector, observations: Observations, dispersion: Dispersion
    ) -> ExpectedInformation:
        information = _compute_information(eta, observations, dispersion)
        return ExpectedInformation(information, np.zeros_like(eta), -information / dispersion)

    @ignore_float_errors
    def compute_dispersion_derivatives(
        self, eta: Vector, observations: Observations, dispersion: Dispersion
    ) -> DispersionDerivatives:
        residuals = observations.y - eta
        squares = _compute_precision(observations, dispersion) * residuals**2
        log_density = apply_weights(squares - 1, observations.frequencies) / (2 * dispersion)
        information = -_compute_information(eta, observations, dispersion) / dispersion
        return DispersionDerivatives(log_density, information * residuals, information)

    def compute_variance(self, mean: Vector, dispersion: Dispersion) -> Vector:
        return np.full(np.shape(mean), dispersion)

    def compute_half_deviance(
        self, eta: Vector, observations: Observations, dispersion: Dispersion
    ) -> Vector:
        return (observations.y - eta) ** 2 / 2

    def simulate_responses(
        self,
        eta: Vector,
        observations: Observations,
        dispersion: Dispersion,
        rng: np.random.Generator,
    ) -> Vector:
        return rng.normal(eta, _compute_precision(observations, dispersion) ** -0.5)

    def _compute_dispersion_unit(self, observations: Observations) -> Vector:
        """Compute the weighted mean square of the centred response, which has the units of σ²."""
        y = observations.y
        centred = y - np.average(y, -1, observations.total_weights, keepdims=True)
        squares = apply_weights(centred**2, observations.weights)
        return np.average(squares, -1, observations.frequencies, keepdims=True)


def _compute_precision(observations: Observations, dispersion: Dispersion) -> Vector:
    return apply_weights(np.divide(1.0, dispersion), observations.weights)


def _compute_information(eta: Vector, observations: Observations, dispersion: Dispersion) -> Vector:
    return apply_weights(np.full(eta.shape, np.divide(1.0, dispersion)), observations.total_weights)
