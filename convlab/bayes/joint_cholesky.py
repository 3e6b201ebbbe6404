"""The block Cholesky factor of the posterior precision of (u, β), for a batch of chains.

The factor is [R R_X; 0 T]. Its random-effects block R is sparse, and T is the dense Cholesky factor
of the fixed-effects Schur complement. A batch of one factor is broadcast to all chains.
"""

import math
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.linalg.cholesky import CholeskyFactor
from convlab.linalg.dense_panels import cholesky_in_place
from convlab.linalg.jit import jit


class JointCholesky(NamedTuple):
    """The factor and the transformed response. Each field has a leading chain axis."""

    random_cholesky: CholeskyFactor
    """R, with R'R = Λ'Z'WZΛ/σ² + I."""
    sigmas: Vector
    off_diagonal: Matrix
    """[R_X r_y] = R⁻ᵀΛ'Z'W[X y]/σ², transposed."""
    schur_cholesky: Matrix
    """[T r], where T'T is the marginal precision of β and T⁻¹r is its mean."""

    def transform_to_effects(self, noncentred: Matrix) -> tuple[Matrix, Matrix]:
        """Return β = T⁻¹(r + e₁) and b = ΛR⁻¹(r_y − R_X β + e₂) for each row e of `noncentred`."""
        beta, rhs = _back_substitute(
            self.sigmas, self.off_diagonal, self.schur_cholesky, noncentred
        )
        cholesky = self.random_cholesky
        spherical = cholesky.substitute_backward(rhs[:, None], overwrite=True)
        return beta, cholesky.symbolic.apply_factor(cholesky.covariance_factor, spherical)[:, 0]

    def pull_back_gradient(self, beta_gradient: Matrix, effects_gradient: Matrix) -> Matrix:
        """Return the gradient in e from those in β and b: the adjoint of `transform_to_effects`."""
        solved = self.random_cholesky.substitute_forward(effects_gradient[:, None])[:, 0]
        return _forward_substitute(
            self.sigmas, self.off_diagonal, self.schur_cholesky, beta_gradient, solved
        )


@jit
def factorize_schur_in_place(complements: Matrix) -> Vector:
    """Overwrite [S g] by [T r] in each matrix [S g; g' c], and return log |S| + c − g'S⁻¹g."""
    fixed_count = complements.shape[1] - 1
    deviances, squared_pivots = np.empty(len(complements)), np.empty(fixed_count + 1)
    for chain in range(len(complements)):
        matrix = complements[chain]
        cholesky_in_place(matrix[:fixed_count], 0.0, squared_pivots)
        deviances[chain] = matrix[fixed_count, fixed_count]
        for i in range(fixed_count):
            deviances[chain] += math.log(squared_pivots[i]) - matrix[i, fixed_count] ** 2
    return deviances


@jit
def _back_substitute(
    sigmas: Vector, off_diagonals: Matrix, schur_choleskys: Matrix, noncentred: Matrix
) -> tuple[Matrix, Matrix]:
    """Return β, and the right-hand side σ(r_y − R_X β + e₂) of the solve with R."""
    chain_count = len(noncentred)
    fixed_count, random_count = off_diagonals.shape[1] - 1, off_diagonals.shape[2]
    beta, rhs = np.empty((chain_count, fixed_count)), np.empty((chain_count, random_count))
    for chain in range(chain_count):
        index = chain % len(sigmas)
        upper, off_diagonal, sigma = schur_choleskys[index], off_diagonals[index], sigmas[index]
        for j in range(random_count):
            normal = noncentred[chain, np.uint64(fixed_count + j)]
            rhs[chain, j] = sigma * (off_diagonal[fixed_count, j] + normal)
        for i in range(fixed_count - 1, -1, -1):
            total = upper[i, fixed_count] + noncentred[chain, i]
            for j in range(i + 1, fixed_count):
                total -= upper[i, j] * beta[chain, j]
            beta[chain, i] = coefficient = total / upper[i, i]
            for j in range(random_count):
                rhs[chain, j] -= sigma * coefficient * off_diagonal[i, j]
    return beta, rhs


@jit
def _forward_substitute(
    sigmas: Vector,
    off_diagonals: Matrix,
    schur_choleskys: Matrix,
    beta_gradient: Matrix,
    rhs_gradient: Matrix,
) -> Matrix:
    """Apply the adjoint of `_back_substitute` to the gradients in its two results."""
    (chain_count, fixed_count), random_count = beta_gradient.shape, rhs_gradient.shape[1]
    gradient = np.empty((chain_count, fixed_count + random_count))
    for chain in range(chain_count):
        index = chain % len(sigmas)
        upper, off_diagonal = schur_choleskys[index], off_diagonals[index]
        random_gradient = gradient[chain, fixed_count:]
        for j in range(random_count):
            random_gradient[j] = sigmas[index] * rhs_gradient[chain, j]
        for i in range(fixed_count):
            total = beta_gradient[chain, i]
            for j in range(random_count):
                total -= off_diagonal[i, j] * random_gradient[j]
            for j in range(i):
                total -= upper[j, i] * gradient[chain, j]
            gradient[chain, i] = total / upper[i, i]
    return gradient
