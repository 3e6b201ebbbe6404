"""The posterior at fixed variances, partitioned into two blocks for ICM and Gibbs sampling."""

from functools import cached_property

import numpy as np
from scipy.linalg import eigh

from convlab.arrays import Matrix, Vector
from convlab.bayes.joint_model import JointModel
from convlab.bayes.schur_complement import eliminate_random_effects
from convlab.bayes.variances import VarianceParameters

_NULL_SINGULAR_VALUE = 1e-7
"""A singular value of Λ/σ below this is zero in the pseudoinverse: its square is rounding error."""


class BlockParametrization:
    """Hierarchical centring of the model `joint` at the given `variances`.

    The population block is β. The group block is v = u + M'β, so that Λv holds the centred group
    coefficients. M is zero along the null space of a singular Ψ, which stays non-centred.
    """

    def __init__(self, joint: JointModel, variances: VarianceParameters) -> None:
        point = joint.random.parametrization.build_point(variances.factor[None], np.empty((1, 0)))
        eigenvectors, singular_values = point.eigenvectors[0], point.singular_values[0]
        self.joint = joint
        self.variances = VarianceParameters(point.factor[0], variances.dispersion)
        self.sigma = float(joint.get_scale_parameter(variances.dispersion)) ** 0.5
        unit = self.sigma if joint.is_gaussian else 1.0
        is_nonzero = singular_values > _NULL_SINGULAR_VALUE * unit
        self._factor_pseudoinverse = (eigenvectors * (is_nonzero / singular_values)).T

    @cached_property
    def centring_matrix(self) -> Matrix:
        """M, as fixed effects × columns of Z."""
        joint = self.joint
        variances = self.variances.compute_covariance(joint.random).diagonal()
        whitened = joint.likelihood.fixed_basis.inverse.T @ joint.centring.build_matrix(variances)
        return joint.multiply_blocks(self._factor_pseudoinverse @ joint.random.whitening, whitened)

    @cached_property
    def residual_design(self) -> Matrix:
        """X̃ = X − ZΛM', as columns × observations: the derivative of η in β at fixed v."""
        design = self.joint.fixed_design.copy()
        self.joint.random_design.add_product(-self.apply_factor(self.centring_matrix), design)
        return design

    def apply_factor(self, spherical: Matrix) -> Matrix:
        """Return b = Λu for each u along the last axis of `spherical`."""
        return self.joint.multiply_blocks(self.variances.factor, spherical)


class BlockPrecision:
    """The negative Hessian P of the log posterior, with β as block 1 and v as block 2.

    With R'R = Λ'Z'WZΛ + I, the group block is whitened to t = Rv, so that P₂₂ = I.

    Parameters
    ----------
    blocks
        The parametrization.
    information
        The observed information of each observation. Its positive part is the diagonal of W.
    """

    def __init__(self, blocks: BlockParametrization, information: Vector) -> None:
        joint, sigma = blocks.joint, blocks.sigma
        self.blocks, self._weights = blocks, np.maximum(information, 0)
        if joint.is_gaussian:
            products = joint.get_gaussian_cross_products(blocks.variances)
        else:
            products = joint.compute_cross_products(
                sigma**2 * self._weights, np.zeros(len(information))
            )
        self._cholesky, (off_diagonal,), (schur_complement,) = eliminate_random_effects(
            joint.structure, products, blocks.variances.factor[None] / sigma
        )
        self._dtype = products.dense.dtype
        self.off_diagonal = off_diagonal[:-1] / sigma
        """R⁻ᵀΛ'Z'WX, transposed: minus the derivative in β of the conditional mean of Ru."""
        self.marginal_precision = schur_complement[:-1, :-1] / sigma**2 + joint.prior_precision
        """S = X'V⁻¹X + V₀⁻¹, the precision of β with the random effects integrated out."""

    def solve_forward(self, scores: Matrix, spherical: Matrix) -> Matrix:
        """Return R⁻ᵀ(Λ'Z'g − u) for each row g of `scores` and u of `spherical`."""
        projections = self.blocks.joint.random_design.multiply_transposed(scores)
        scaled = (projections * self.blocks.sigma).astype(self._dtype)
        return self._cholesky.substitute_forward(scaled[None], -spherical[None])[0].real

    def solve_backward(self, whitened: Matrix) -> tuple[Matrix, Matrix]:
        """Return u = R⁻¹t and b = Λu for each row t of `whitened`."""
        (spherical,) = self._cholesky.substitute_backward(whitened[None])
        return spherical, self.blocks.apply_factor(spherical)

    @cached_property
    def missing_information(self) -> Matrix:
        """P₁₁ − S = P₁₂P₂₂⁻¹P₂₁ = BB', where B' = R⁻ᵀ(Λ'Z'WX̃ − M')."""
        if not len(self.marginal_precision):
            return self.marginal_precision
        cross_precision = self.solve_forward(
            self.blocks.residual_design * self._weights, self.blocks.centring_matrix
        )
        return cross_precision @ cross_precision.T

    @cached_property
    def _generalized_eigenpairs(self) -> tuple[Vector, Matrix]:
        """The eigenvalues and eigenvectors of BB' with respect to S."""
        eigenvalues, eigenvectors = eigh(self.missing_information, self.marginal_precision)
        return np.maximum(eigenvalues, 0), eigenvectors

    @cached_property
    def conditional_covariance(self) -> Matrix:
        """The covariance of β given v, (S + BB')⁻¹. Forming that sum could round S away."""
        eigenvalues, eigenvectors = self._generalized_eigenpairs
        return eigenvectors / (1 + eigenvalues) @ eigenvectors.T

    @property
    def contraction_rates(self) -> Vector:
        """The eigenvalues aᵢ of P₁₁⁻¹P₁₂P₂₂⁻¹P₂₁, by which a sweep multiplies the error in β."""
        eigenvalues, _ = self._generalized_eigenpairs
        return eigenvalues / (1 + eigenvalues)
