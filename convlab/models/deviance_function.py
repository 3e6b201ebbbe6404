"""A likelihood as an ordinary function of the parameters that users and bounded optimizers see."""

import math

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.models.likelihood.base import Likelihood, LikelihoodEvaluation
from convlab.optimizers.euclidean import FunctionObjective
from convlab.optimizers.hessian import CENTRAL, CENTRAL_EIGHTH_ORDER, compute_hessian

_EIGHTH_ORDER_STEP = 0.01
"""Its eighth power is below rounding error, and so long a step magnifies that error little."""


class DevianceFunction:
    """The deviance in θ, followed for a generalized model by β and √dispersion.

    The last evaluation is cached, so the gradient at the same parameters needs no second one.

    Parameters
    ----------
    likelihood
        A likelihood with one response.
    known
        Parameters and their evaluation, with which to initialize the cache.
    """

    def __init__(
        self, likelihood: Likelihood, known: tuple[Vector, LikelihoodEvaluation] | None = None
    ) -> None:
        self.likelihood, self._cache = likelihood.increase_precision(), known
        self._latest_finite = self._lowest = known[1] if known else None

    def __call__(self, parameters: Vector) -> float:
        is_finite = all(map(math.isfinite, parameters))
        return float(self.evaluate(parameters).value[0]) if is_finite else math.inf

    def evaluate(self, parameters: Vector) -> LikelihoodEvaluation:
        """Return the evaluation at `parameters`, as a batch of one."""
        if self._cache is None or list(parameters) != self._cache[0].tolist():
            parameters = np.array(parameters, dtype=float)
            self._cache = parameters, self._evaluate_with_warm_start(parameters)
        return self._cache[1]

    def _evaluate_with_warm_start(self, parameters: Vector) -> LikelihoodEvaluation:
        """Under a link with a limited range, the modes may be reachable only from nearby ones."""
        point = self.likelihood.convert_to_points(parameters)
        evaluation = self.likelihood.evaluate(point, self._latest_finite)
        if not math.isfinite(evaluation.value[0]) and self._lowest is not self._latest_finite:
            evaluation = self.likelihood.evaluate(point, self._lowest)
        if math.isfinite(evaluation.value[0]):
            self._latest_finite = evaluation
            if self._lowest is None or evaluation.value[0] < self._lowest.value[0]:
                self._lowest = evaluation
        return evaluation

    def compute_gradient(self, parameters: Vector) -> Vector:
        """Return the exact gradient, or NaN where the deviance is infinite."""
        if not math.isfinite(self(parameters)):
            return np.full(len(parameters), np.nan)
        return self.likelihood.compute_parameter_gradient(self.evaluate(parameters), parameters)

    def compute_hessian(self, parameters: Vector, high_order: bool = False) -> Matrix:
        """Return central differences of the exact gradient, or NaN where they do not exist.

        `high_order` takes four times the work, and gives eight digits at a million rows.
        """
        if not math.isfinite(self(parameters)):
            return np.full((len(parameters),) * 2, np.nan)
        evaluation = self.evaluate(parameters)
        scales = self.likelihood.compute_parameter_scales(evaluation)
        # The cube root balances the errors. `gradient_error` is a bound, about 100 times too large.
        stencil, step = CENTRAL, max(evaluation.gradient_error[0] / 100, 1e-14) ** (1 / 3)
        if high_order:
            stencil, step = CENTRAL_EIGHTH_ORDER, _EIGHTH_ORDER_STEP
        objective = FunctionObjective(self, self.compute_gradient, scales)
        centre = objective.evaluate(parameters[None])
        hessian = compute_hessian(objective, centre, stencil=stencil, step=np.array([step]))[0]
        return hessian / np.outer(scales, scales)
