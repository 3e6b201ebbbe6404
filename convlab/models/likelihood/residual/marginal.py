"""The marginal covariance V = B + Z₀ΣZ₀', as an operator on whitened vectors.

After whitening it is Ṽ = I + Z̃ΛΛ'Z̃'. The variables and the shapes are those of `blocks`.
"""

from typing import NamedTuple

import numpy as np

from convlab.arrays import EPSILON, Matrix, Tensor, Vector
from convlab.linalg.dense import solve_transposed_triangular
from convlab.models.likelihood.residual.blocks import BlockLayout
from convlab.models.likelihood.residual.outer import OuterTerms
from convlab.optimizers.batch import BatchRecord

_MAX_UNREFINED_PIVOT = 1e4
"""A regression on the effects loses as many digits as the largest pivot of C has."""


class Regression(NamedTuple):
    """The ridge regression of whitened vectors A on the outer effects: A = E + Z̃ΛU.

    The products A'Ṽ⁻¹A = E'E + U'U have no cancellation.
    """

    residuals: Tensor
    """(members, m, rows) E = Ṽ⁻¹A."""
    spherical_effects: Tensor
    """(members, m, outer effects) U."""

    def compute_products(self) -> Tensor:
        """Return A'Ṽ⁻¹A."""
        residuals, effects = self
        products = residuals @ residuals.mT
        return products + effects @ effects.mT if effects.size else products

    def divide(self, upper: Tensor) -> Regression:
        """Return the regression of AR⁻¹, for the triangular R `upper`."""
        residuals, effects = self
        if effects.size:
            effects = solve_transposed_triangular(upper, effects)
        return Regression(solve_transposed_triangular(upper, residuals), effects)

    def select_vectors(self, vectors: slice) -> Regression:
        """Return the regression of some of the vectors."""
        return Regression(self.residuals[:, vectors], self.spherical_effects[:, vectors])


class MarginalCovariance(BatchRecord):
    """V without outer terms, for a batch of factors Λ of Σ and of the residual's `parameters`.

    Attributes
    ----------
    blocks
        B.
    log_determinant : (members,)
        log|V| for unit weights.
    value_error, gradient_error : (members,)
        The rounding errors that V causes in the deviance, and relative to its gradient.
    """

    def __init__(self, layout: BlockLayout, factor: Tensor, parameters: Matrix) -> None:
        self.factor, covariance = factor, (factor @ factor.mT).reshape(len(factor), -1)
        self.blocks = layout.factorize(np.concatenate([covariance, parameters], axis=1))
        self.log_determinant = self.blocks.log_determinant
        self.value_error: Vector = EPSILON * self.blocks.value_growth
        self.gradient_error: Vector = EPSILON * self.blocks.cancellation

    def regress(self, vectors: Tensor) -> Regression:
        """Regress whitened `vectors` on the outer effects."""
        return Regression(vectors, np.empty((*vectors.shape[:2], 0)))

    def _split_gradient(self, gradient: Matrix) -> tuple[Tensor, Matrix]:
        """Convert a gradient in the variables to Λ'GΛ and the gradient in the parameters."""
        factor, count = self.factor, self.factor[0].size
        return factor.mT @ gradient[:, :count].reshape(factor.shape) @ factor, gradient[:, count:]

    def differentiate_deviance(self, regression: Regression) -> tuple[Tensor, Matrix]:
        """Return the gradient of log|V| + tr(A'V⁻¹A): Λ'GΛ for Σ, and that in the parameters."""
        return self._split_gradient(self.blocks.differentiate_deviance(regression.residuals))

    def contract_derivatives(self, regression: Regression) -> tuple[Tensor, Matrix]:
        """Return the gradient of −tr(A'V⁻¹A), in the form of `differentiate_deviance`."""
        residuals = regression.residuals
        return self._split_gradient(self.blocks.contract_derivatives(residuals, residuals))

    def apply_derivatives(self, directions: Tensor, vectors: Tensor) -> Tensor:
        """Return L⁻¹V̇L⁻ᵀ × `vectors` along each of `directions`, as (members, c, m, rows)."""
        return self.blocks.apply_derivatives(directions, vectors)


class MarginalCovarianceWithOuterTerms(MarginalCovariance):
    """V with the terms `outer`, whose whitened values differ between members."""

    def __init__(
        self, layout: BlockLayout, outer: OuterTerms, factor: Tensor, parameters: Matrix
    ) -> None:
        super().__init__(layout, factor, parameters)
        self.outer, symbolic = outer, outer.symbolic
        self.values = self.blocks.whiten(outer.values)
        products = np.array([outer.compute_cross_products(each) for each in self.values])
        self.factorization = outer.solver.factorize(products, outer.distribute(factor))
        self.log_determinant = self.log_determinant + self.factorization.log_determinant
        self.value_error += symbolic.column_count * self.factorization.relative_error
        self.gradient_error += self.factorization.relative_error

    def _project(self, vectors: Tensor) -> Tensor:
        """Return Z̃' `vectors`."""
        project = self.outer.symbolic.project_vectors
        return np.concatenate(
            [project(z, v[None]) for z, v in zip(self.values, vectors, strict=True)]
        )

    def _add_effects(self, effects: Tensor, out: Tensor) -> None:
        """Add Z̃ `effects` to `out` in place."""
        for arguments in zip(self.values, effects, out, strict=True):
            self.outer.symbolic.add_effects(*arguments)

    def regress(self, vectors: Tensor) -> Regression:
        residuals = np.array(vectors, order="C")
        spherical = np.zeros((*vectors.shape[:2], self.outer.symbolic.column_count))
        needs_refinement = (self.factorization.pivot_minus_one > _MAX_UNREFINED_PIVOT).any()
        for _ in range(2 if needs_refinement else 1):
            step = self.factorization.solve(self._project(residuals), -spherical)
            self._add_effects(-step.effects, residuals)
            spherical += step.spherical_effects
        return Regression(residuals, spherical)

    def differentiate_deviance(self, regression: Regression) -> tuple[Tensor, Matrix]:
        """The outer terms add log|C|, whose derivative in B is −tr(ΛC⁻¹Λ' Z̃'EZ̃)."""
        trace_term, panels = self.factorization.compute_conditional_covariance()
        weighted = self.outer.multiply_by_row_covariances(panels, self.values)
        correction = self.blocks.contract_derivatives(self.values, weighted)
        own = self.blocks.differentiate_deviance(regression.residuals)
        inner, gradient = self._split_gradient(own - correction)
        return inner + self.outer.collect(trace_term - self._sum_effects(regression)), gradient

    def _sum_effects(self, regression: Regression) -> Tensor:
        """Return the outer products of the spherical effects, summed over levels and vectors."""
        effects = regression.spherical_effects
        return self.outer.symbolic.sum_level_products(effects, effects)

    def contract_derivatives(self, regression: Regression) -> tuple[Tensor, Matrix]:
        inner, gradient = super().contract_derivatives(regression)
        return inner + self.outer.collect(self._sum_effects(regression)), gradient

    def apply_derivatives(self, directions: Tensor, vectors: Tensor) -> Tensor:
        result = np.ascontiguousarray(super().apply_derivatives(directions, vectors))
        projections, shape = self._project(vectors), (-1, *self.factor.shape[1:])
        effects = [
            self.outer.symbolic.apply_factor(
                self.outer.distribute(own[:, : self.factor[0].size].reshape(shape)),
                projection[None],
            ).reshape(-1, projection.shape[1])
            for own, projection in zip(directions, projections, strict=True)
        ]
        self._add_effects(np.array(effects), result.reshape(len(result), -1, result.shape[3]))
        return result
