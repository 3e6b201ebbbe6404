"""The deviance under naive sequential summation, which reproduces lme4's rounding error."""

import math
from dataclasses import replace

import numpy as np

from convlab.arrays import Indices, Vector
from convlab.families import apply_weights
from convlab.linalg.jit import jit
from convlab.models.deviance_function import DevianceFunction
from convlab.models.likelihood.gaussian import GaussianEvaluation
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.model import Model


@jit
def sum_sequentially(terms: Vector, order: Indices) -> float:
    """Return terms[order[0]] + terms[order[1]] + …, rounded after every addition."""
    total = 0.0
    for index in order:
        total += terms[index]
    return total


class SequentialDeviance:
    """The deviance of `model` as a function of its parameters, summed in the order `row_order`.

    The stable engine supplies β, the conditional modes and the log-determinants. The squared
    residual or log-density of each design row is added once per occurrence in `row_order`.
    """

    def __init__(self, model: Model, row_order: Indices) -> None:
        self.design, self.family, self.row_order = model.design, model.family, row_order
        self.objective, self.random = DevianceFunction(model.likelihood), model.likelihood.random
        self.random_design_values = self.random.compute_values()
        # `row_order` repeats the rows, so the frequencies must not weight them as well.
        self.observations = model.family.build_observations(replace(model.design, frequencies=None))

    def __call__(self, parameters: Vector) -> float:
        if not math.isfinite(self.objective(parameters)):
            return math.inf
        evaluation = self.objective.evaluate(parameters)
        if isinstance(evaluation, GaussianEvaluation):
            return self._compute_gaussian_deviance(evaluation)
        assert isinstance(evaluation, LaplaceEvaluation)
        return self._compute_generalized_deviance(evaluation)

    def _compute_gaussian_deviance(self, evaluation: GaussianEvaluation) -> float:
        fitted = self.design.fixed @ evaluation.fixef[0]
        if self.design.offset is not None:
            fitted += self.design.offset
        self.random.symbolic.add_effects(
            self.random_design_values, evaluation.effects, fitted[None]
        )
        squares = apply_weights((self.observations.y - fitted) ** 2, self.observations.weights)
        spherical = evaluation.spherical_effects
        penalized_rss = sum_sequentially(squares, self.row_order) + np.vecdot(spherical, spherical)
        return float(
            evaluation.likelihood.compute_deviance(evaluation.log_determinants, penalized_rss)[0]
        )

    def _compute_generalized_deviance(self, evaluation: LaplaceEvaluation) -> float:
        modes, dispersion = evaluation.modes.iterate, float(evaluation.dispersion[0])
        log_densities = self.family.compute_log_density(modes.eta[0], self.observations, dispersion)
        log_determinant = evaluation.value - modes.penalized_deviance
        penalty = np.vecdot(modes.spherical_effects, modes.spherical_effects)
        return float(
            (penalty + log_determinant)[0] - 2 * sum_sequentially(log_densities, self.row_order)
        )
