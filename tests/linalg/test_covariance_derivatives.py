"""The covariance derivatives against dense matrices and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from convlab.linalg import dense
from convlab.linalg.cholesky import SparseCholeskySolver
from convlab.linalg.covariance_derivatives import apply_directions, compute_one_factor_hessian


def build_direction(size, row, column):
    direction = np.zeros((size, size))
    direction[row, column] = 1
    return direction + direction.T


def test_apply_directions(system, rng):
    rows, columns = np.nonzero(np.tril(system.draw_factors(rng, 1)[0]))
    vectors = rng.normal(size=(2, system.symbolic.column_count))
    actual = apply_directions(system.symbolic, rows, columns, vectors)
    for index, entry in enumerate(zip(rows, columns, strict=True)):
        direction = build_direction(system.symbolic.coefficient_count, *entry)
        assert_allclose(actual[:, index], vectors @ system.expand_factor(direction))


@pytest.mark.parametrize("reml", [False, True])
def test_one_factor_hessian_matches_finite_differences(build_system, rng, reml):
    system = build_system([np.arange(40) % 8], [2], rng)
    symbolic, data = system.symbolic, rng.normal(size=(1, 3, 40))  # two predictors and a response
    factors, scales = system.draw_factors(rng, 2), rng.uniform(0.5, 2, (2, 2))
    rows, columns = np.tril_indices(2)
    degrees_of_freedom = 40 - 2 * reml

    products = symbolic.compute_cross_products(system.values, np.ones((1, 40)))
    cholesky = SparseCholeskySolver(symbolic).factorize(products, factors)
    z = cholesky.substitute_forward(symbolic.project_vectors(system.values, data))
    upper, _ = dense.compute_cholesky(dense.compute_schur_complement(data @ data.mT, z))
    vectors = cholesky.substitute_backward(dense.solve_transposed_triangular(upper, z))
    weights = 2.0 * np.array([[reml, reml, degrees_of_freedom]])
    blocks = cholesky.compute_inverse_blocks().level_blocks
    actual = compute_one_factor_hessian(rows, columns, blocks, vectors, weights, scales)

    def compute_deviance(member, step):
        change = sum(
            length * build_direction(2, i, j) / (scales[member, i] * scales[member, j])
            for length, i, j in zip(step, rows, columns, strict=True)
        )
        covariance = system.expand_factor(
            factors[member] @ (np.eye(2) + change) @ factors[member].T
        )
        marginal = np.eye(40) + system.dense_z @ covariance @ system.dense_z.T
        pivots = np.linalg.cholesky(data[0] @ np.linalg.solve(marginal, data[0].T)).diagonal()
        return np.linalg.slogdet(marginal)[1] + weights[0] @ np.log(pivots)

    steps = 1e-4 * np.eye(3)
    for member, a, b in np.ndindex(actual.shape):
        difference = sum(
            s * t * compute_deviance(member, s * steps[a] + t * steps[b])
            for s in (1, -1)
            for t in (1, -1)
        )
        assert actual[member, a, b] == pytest.approx(difference / 4e-8, rel=1e-5, abs=1e-5)
