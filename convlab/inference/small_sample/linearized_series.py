"""The working covariance of a long AR(1) series, linearized at the estimate.

The small-sample corrections move V along its tangent space, as they do for a short series. The
result is no AR(1) covariance, so it has no recursion. Products with it take linear time, though,
and the AR(1) covariance with the same Ψ is close enough to precondition conjugate gradients.
"""

import numpy as np

from convlab.arrays import Matrix, Tensor
from convlab.inference.small_sample.working_model import MarginalCovariance, WorkingModel
from convlab.models.likelihood.row_vectors import RowVectors

_RESIDUAL_TOLERANCE, _MAX_ITERATIONS = 3e-3, 100
"""The relative error of a solve, which is a tenth of that of the simulated information."""
_DEFINITENESS_MARGIN = 1.1
"""Keeps the linearized spectral density away from 0, so that few iterations are needed."""


def constrain_eigenvalues(old: Matrix, new: Matrix) -> Matrix | None:
    """Return `new`, raised until the series' covariance, linearized at `old`, is definite.

    Each holds the eigenvalues a and b of the series' 2×2 block. The spectral density is
    ab(a + b) / 2(a² sin² ω/2 + b² cos² ω/2), and its linearization is least, relative to it, at
    ω = 0 or π. The result is None if an eigenvalue would have to be raised above its `old` value,
    as when the step leaves ρ = ±1.
    """
    if not (old > 0).all():
        return None
    other = old[:, ::-1]
    bounds = _DEFINITENESS_MARGIN * new[:, ::-1] * old**2 / (other * (other + 2 * old))
    is_feasible = (bounds > 0).any() and (bounds <= np.maximum(old, new)).all()
    return np.maximum(new, bounds) if is_feasible else None


class LinearizedCovariance(MarginalCovariance):
    """V at `factor`, extrapolated linearly from `origin`. It has no gradients."""

    def __init__(self, model: WorkingModel, factor: Tensor, origin: Tensor) -> None:
        self._preconditioner, size = MarginalCovariance(model, factor), len(model.values)
        self._covariance = factor[:, :size] @ factor[:, :size].mT
        self._origin = model.random.parametrization.build_point(origin[:, :size], np.empty(0))
        super().__init__(model, factor)

    @property
    def _tangent_factor(self) -> Tensor:
        return self._origin.factor

    def _multiply(self, vectors: Tensor) -> Tensor:
        """Return VW `vectors`. cov(b) is homogeneous in Σ, so its linearization has no offset."""
        effects = self.model.random.products.apply_changes(
            self._tangent_factor, self._covariance, self._project(vectors)
        )
        products = np.array(vectors, order="C")
        self._add_effects(effects, products)
        return products

    def _regress_on_effects(self, vectors: RowVectors) -> tuple[Tensor, Tensor]:
        """Solve VWE = A by conjugate gradients, in the inner product W."""
        vectors = np.asarray(vectors)

        def compute_products(left: Tensor, right: Tensor) -> Tensor:
            return np.vecdot(left * self._weights, right)[..., None]

        def precondition(residuals: Tensor) -> Tensor:
            return np.asarray(self._preconditioner._regress_on_effects(residuals.copy())[0])

        solution, residuals, direction = np.zeros(vectors.shape), vectors, precondition(vectors)
        norms = compute_products(residuals, direction)
        thresholds = _RESIDUAL_TOLERANCE**2 * norms
        for _ in range(_MAX_ITERATIONS):
            if not (is_active := norms > thresholds).any():
                break
            image = self._multiply(direction)
            step = norms / np.where(is_active, compute_products(direction, image), np.inf)
            solution, residuals = solution + step * direction, residuals - step * image
            preconditioned, previous = precondition(residuals), np.where(is_active, norms, np.inf)
            norms = compute_products(residuals, preconditioned)
            direction = preconditioned + norms / previous * direction
        # This form of A'V⁻¹A has an error of second order in that of the solution.
        information = (solution * self._weights) @ (vectors + residuals).mT
        return solution, (information + information.mT) / 2

    def _apply_to_draws(self, directions: Tensor, draws: Tensor) -> tuple[list[Tensor], ...]:
        """The draws have the preconditioner's covariance, so its P is applied on one side."""
        residuals = self._preconditioner._compute_restricted_residuals(draws)
        left = [
            np.asarray(self._apply_direction(each, residuals)) for each in directions.swapaxes(0, 1)
        ]
        return left, super()._apply_to_draws(directions, draws)[1]
