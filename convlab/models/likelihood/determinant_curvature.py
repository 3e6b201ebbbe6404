"""The second derivative of the Laplace approximation's log-determinant in β.

The notation is that of `laplace`. Let E = dη/dβ at the modes, P = ZΛC̃⁻¹Λ'Z' with the leverages h on
its diagonal, and primes on W denote derivatives in η. The Hessian of log|C̃| is

    E' [diag(hW̃'' − aW') − W̃'(P ∘ P)W̃'] E,    with a = ZΛC⁻¹Λ'Z'(hW̃').

Off its diagonal, P ∘ P is approximated by omitting the conditional covariances between different
levels. So the result is exact for one grouping factor.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Tensor
from convlab.linalg.design_pattern import DesignPattern
from convlab.linalg.solver import Factorization
from convlab.models.likelihood.row_vectors import SparseVectors


class WeightDerivatives(NamedTuple):
    """Derivatives in η of each row's weights, as (1, n)."""

    observed_first: Matrix
    """W'."""
    first: Matrix
    """W̃'."""
    second: Matrix
    """W̃''."""


def compute_determinant_curvature(
    pattern: DesignPattern,
    values: Matrix,
    factorization: Factorization,
    covariance: Matrix,
    eta_derivatives: SparseVectors,
    weights: WeightDerivatives,
) -> Tensor:
    """Return the (1, p, p) Hessian of log|C̃| for a batch of one.

    Parameters
    ----------
    pattern, values
        Z.
    factorization, covariance
        The factorization of C, and the panels of ΛC̃⁻¹Λ'.
    eta_derivatives
        E'.
    weights
        The derivatives of W and W̃.
    """
    from scipy import sparse

    leverage = pattern.compute_quadratic_forms(values, covariance)
    right_side = pattern.project_vectors(values, (leverage * weights.first)[:, None])
    effects = factorization.solve(right_side).effects[:, 0]
    adjoint = pattern.add_effects(values, effects, np.zeros(leverage.shape))

    omitted_squares, curvature = leverage**2, 0.0
    offsets, sloped = np.arange(pattern.row_count + 1), eta_derivatives * weights.first
    level_blocks = pattern.extract_level_blocks(covariance)
    for grouping, (blocks,) in zip(pattern.groupings, level_blocks, strict=True):
        variances, axes = np.linalg.eigh(blocks)
        roots = axes * np.sqrt(np.maximum(variances, 0))[:, None]
        loadings = np.einsum("nij,in->jn", roots[grouping.codes], values[grouping.coefficients])
        omitted_squares -= np.square(loadings).sum(axis=0) ** 2
        for first, second in combinations_with_replacement(range(len(loadings)), 2):
            entries = loadings[first] * loadings[second], grouping.codes, offsets
            sums = sloped.project_columns(sparse.csr_array(entries))
            curvature -= (1 if first == second else 2) * (sums @ sums.mT)
    diagonal = leverage * weights.second - adjoint * weights.observed_first
    diagonal -= omitted_squares * weights.first**2
    return curvature + eta_derivatives * diagonal @ eta_derivatives.mT
