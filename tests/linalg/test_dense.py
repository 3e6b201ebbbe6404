"""The batched dense operations against NumPy and mpmath."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convlab.linalg import dense
from convlab.linalg.precision import EXTENDED

BATCH_SIZES = pytest.mark.parametrize("batch_sizes", [(1, 1), (3, 3), (1, 3), (3, 1)])


@BATCH_SIZES
@pytest.mark.parametrize("shape", [(2, 3, 2500), (9, 12, 40), (9, 9, 0), (0, 2, 5)])
def test_inner_products(rng, batch_sizes, shape):
    left = rng.normal(size=(batch_sizes[0], shape[0], shape[2]))
    right = rng.normal(size=(batch_sizes[1], shape[1], shape[2]))
    assert_allclose(dense.compute_inner_products(left, right), left @ right.mT, atol=1e-11)
    assert_allclose(dense.compute_inner_products(left, left), left @ left.mT, atol=1e-11)


def test_adds_products_of_overlapping_operands_to_an_asymmetric_output(rng):
    vectors, out = rng.normal(size=(2, 9, 20)), rng.normal(size=(2, 9, 9))
    expected = out - vectors[:1] @ vectors.mT
    dense.add_inner_products(out, -1.0, vectors[:1], vectors)
    assert_allclose(out, expected, atol=1e-12)


@BATCH_SIZES
@pytest.mark.parametrize("size", [0, 3, 20])
def test_schur_complement_cholesky_and_triangular_solve(rng, precision, batch_sizes, size):
    gram = rng.normal(size=(batch_sizes[0], size, 50))
    gram = gram @ gram.mT + 10 * np.eye(size)
    z = rng.normal(size=(batch_sizes[1], size, 1100)) / 30
    original_z = z.copy()
    complement = dense.compute_schur_complement(gram.astype(precision), z.astype(precision))
    upper, is_positive_definite = dense.compute_cholesky(complement)
    assert complement.dtype == precision and is_positive_definite.all()
    assert_allclose(complement.real, gram - z @ z.mT, atol=1e-12)
    assert_allclose(upper, np.linalg.cholesky(gram - z @ z.mT, upper=True), atol=1e-12)
    for factors in (upper, upper[:1]):
        expected = np.linalg.solve(factors.mT, z)
        assert_allclose(dense.solve_transposed_triangular(factors, z), expected, atol=1e-12)
    assert_array_equal(z, original_z)


@pytest.mark.parametrize("size", [2, 20])
def test_cholesky_flags_each_member_that_is_not_positive_definite(precision, size):
    matrices = np.tile(np.eye(size, dtype=precision), (4, 1, 1))
    matrices[:, -1, -1] = -1, 1, 0, np.nan
    assert dense.compute_cholesky(matrices)[1].tolist() == [False, True, False, False]


def test_extended_precision_schur_complement_survives_cancellation(rng):
    z = 1e6 * rng.normal(size=(1, 2, 30))
    gram = z @ z.mT + np.eye(2)
    upper, _ = dense.compute_cholesky(dense.compute_schur_complement(gram.astype(EXTENDED), z))
    with mpmath.workdps(60):
        exact_z = mpmath.matrix(z[0])
        expected = mpmath.cholesky(mpmath.matrix(gram[0]) - exact_z * exact_z.T).T
    assert_allclose(upper[0], np.array(expected.tolist(), float), rtol=1e-14)
