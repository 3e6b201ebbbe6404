"""The sparse Cholesky factorization against dense linear algebra."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convlab.linalg.cholesky import SparseCholeskySolver
from convlab.linalg.precision import DOUBLE, EXTENDED
from convlab.linalg.symbolic import SymbolicFactorization


def factorize(system, weights, factors, precision=DOUBLE):
    products = system.symbolic.compute_cross_products(system.values, weights, precision)
    return SparseCholeskySolver(system.symbolic).factorize(products, factors)


@pytest.mark.parametrize(
    ("weight_count", "factor_count", "vector_batch_size"),
    [(2, 2, 2), (1, 2, 1), (2, 1, 2), (1, 1, 2)],
)
def test_matches_dense_algebra(
    system, precision, rng, weight_count, factor_count, vector_batch_size
):
    symbolic, dense_z = system.symbolic, system.dense_z
    weights = rng.uniform(0.5, 2, (weight_count, symbolic.row_count))
    factors = system.draw_factors(rng, factor_count)
    projections, shifts = rng.normal(size=(2, vector_batch_size, 3, symbolic.column_count))

    cholesky = factorize(system, weights, factors, precision)
    z = cholesky.substitute_forward(projections.astype(precision))
    spherical = cholesky.substitute_backward(z)
    solution = cholesky.solve(projections, shifts)
    products, shift_z = cholesky.compute_complement_products(shifts)
    inverse_blocks = cholesky.compute_inverse_blocks()
    trace_term, covariance = cholesky.compute_conditional_covariance()
    leverages = symbolic.compute_quadratic_forms(system.values, covariance)
    covariance_blocks = symbolic.extract_level_blocks(covariance)

    assert z.dtype == precision
    assert {len(field) for field in cholesky[1:]} == {max(weight_count, factor_count)}
    identity = np.eye(symbolic.column_count)
    for member in range(2):
        index, factor = (
            member % len(trace_term),
            system.expand_factor(factors[member % factor_count]),
        )
        g, c = projections[member % vector_batch_size], shifts[member % vector_batch_size]
        scaled_z = dense_z @ factor
        matrix = (scaled_z.T * weights[member % weight_count]) @ scaled_z + identity
        inverse = np.linalg.inv(matrix)

        expected = np.linalg.slogdet(matrix)[1]
        assert cholesky.compute_log_determinant()[index] == pytest.approx(expected, rel=1e-12)
        assert_allclose(spherical[member], g @ factor @ inverse, atol=1e-10)
        expected = (g @ factor + c) @ inverse
        assert_allclose(solution.spherical_effects[member], expected, atol=1e-10)
        assert_allclose(solution.effects[member], expected @ factor.T, atol=1e-10)
        assert_allclose(products[member], c @ (identity - inverse) @ c.T, rtol=1e-9)
        assert_allclose(shift_z[member] @ z[member].real.T, c @ inverse @ factor.T @ g.T, atol=1e-9)

        expected = system.sum_level_blocks(identity - inverse)
        assert_allclose(trace_term[index], expected, atol=1e-9)
        assert_allclose(inverse_blocks.trace_term[index], expected, atol=1e-9)
        if symbolic.is_block_diagonal:
            (expected,) = system.extract_level_blocks(identity - inverse)
            actual = inverse_blocks.level_blocks[index].transpose(2, 0, 1)
            assert_allclose(actual, expected, atol=1e-12)
        else:
            assert inverse_blocks.level_blocks.shape[-1] == 0
        assert_allclose(leverages[index], (scaled_z @ inverse * scaled_z).sum(1), atol=1e-9)
        expected_blocks = system.extract_level_blocks(factor @ inverse @ factor.T)
        for actual, expected in zip(covariance_blocks, expected_blocks, strict=True):
            assert_allclose(actual[index], expected, atol=1e-10)


def test_keeps_relative_accuracy_as_variance_tends_to_zero(system, rng):
    factors = system.draw_factors(rng, 1)
    vectors = rng.normal(size=(1, 2, system.symbolic.column_count))
    cholesky = factorize(system, np.ones((1, system.symbolic.row_count)), 1e-30 * factors)
    scaled_z = system.dense_z @ system.expand_factor(factors[0])
    limit = scaled_z.T @ scaled_z
    trace_term = cholesky.compute_inverse_blocks().trace_term[0]
    assert_allclose(1e60 * trace_term, system.sum_level_blocks(limit), rtol=1e-9)
    products = cholesky.compute_complement_products(vectors)[0][0]
    assert_allclose(1e60 * products, vectors[0] @ limit @ vectors[0].T, rtol=1e-9)


@pytest.mark.parametrize("scale", [1e-30, 0.7])
def test_trace_term_of_crossed_intercepts_with_equal_leaf_pivots(scale, rng):
    codes = [rng.permutation(np.arange(240) % count) for count in (20, 6, 4)]
    symbolic = SymbolicFactorization([("g", each, each.max() + 1, 1) for each in codes])
    products = symbolic.compute_cross_products(np.ones((3, 240)), np.ones((1, 240)))
    scales = [scale, 1.2, 0.4]
    cholesky = SparseCholeskySolver(symbolic).factorize(products, np.diag(scales)[None])
    z = np.hstack([np.eye(x.max() + 1)[x] * s for x, s in zip(codes, scales, strict=True)])
    diagonal = np.diag(z.T @ np.linalg.solve(np.eye(240) + z @ z.T, z))
    actual = cholesky.compute_inverse_blocks().trace_term[0].diagonal()
    assert_allclose(actual, np.add.reduceat(diagonal, [0, 20, 26]), rtol=1e-10)


def test_indefinite_member_does_not_affect_the_others(system, precision, rng):
    weights = np.array([[-1.0], [1.0]]).repeat(system.symbolic.row_count, axis=1)
    factors = 10 * system.draw_factors(rng, 1)
    batch = factorize(system, weights, factors, precision)
    single = factorize(system, weights[1:], factors, precision)
    assert batch.is_positive_definite.tolist() == [False, True]
    assert batch.relative_error[0] == np.inf
    assert_array_equal(batch.log_determinant, [np.nan, single.log_determinant[0]])
    assert_array_equal(
        batch.compute_inverse_blocks().trace_term[1:], single.compute_inverse_blocks().trace_term
    )


def test_members_of_both_precisions_merge_field_by_field(system, rng):
    weights, factors = np.ones((1, system.symbolic.row_count)), system.draw_factors(rng, 2)
    double = factorize(system, weights, factors[:1])
    extended = factorize(system, weights, factors[1:], EXTENDED).drop_extended_precision()
    fields = [np.concatenate(pair) for pair in zip(double[1:], extended[1:], strict=True)]
    merged = type(double)(system.symbolic, *fields)
    projections = rng.normal(size=(1, 2, system.symbolic.column_count))
    expected = factorize(system, weights, factors).solve(projections)
    assert_allclose(merged.solve(projections), expected, atol=1e-10)
    with pytest.raises(ValueError, match="extended-precision factor"):
        merged.substitute_forward(projections.astype(EXTENDED))


def test_backward_substitution_overwrites_only_on_request(system, rng):
    cholesky = factorize(
        system, np.ones((1, system.symbolic.row_count)), system.draw_factors(rng, 1)
    )
    z = rng.normal(size=(1, 2, system.symbolic.column_count))
    original = z.copy()
    expected = cholesky.substitute_backward(z)
    assert_array_equal(z, original)
    assert np.shares_memory(cholesky.substitute_backward(z, overwrite=True), z)
    assert_array_equal(z, expected)


def test_empty_batch_and_empty_vector_list(system, rng):
    weights, column_count = np.ones((1, system.symbolic.row_count)), system.symbolic.column_count
    factors = system.draw_factors(rng, 1)
    empty = factorize(system, weights, factors[:0])
    assert empty.solve(np.ones((1, 2, column_count))).effects.shape == (0, 2, column_count)
    assert len(empty.compute_inverse_blocks().trace_term) == 0
    solution = factorize(system, weights, factors).solve(np.ones((1, 0, column_count)))
    assert solution.effects.shape == (1, 0, column_count)


@pytest.mark.parametrize("scale", [1.0, 1e3, 1e6])
def test_relative_error_bounds_the_error_of_the_log_determinant(precision, scale, rng):
    codes = [rng.permutation(np.arange(60) % count) for count in (7, 4)]
    symbolic = SymbolicFactorization([("g", each, each.max() + 1, 1) for each in codes])
    products = symbolic.compute_cross_products(np.ones((2, 60)), np.ones((1, 60)), precision)
    cholesky = SparseCholeskySolver(symbolic).factorize(products, scale * np.eye(2)[None])
    z = np.hstack([np.eye(each.max() + 1)[each] for each in codes])
    with mpmath.workdps(60):
        expected = mpmath.log(mpmath.det(mpmath.matrix(z.T @ z) * scale**2 + mpmath.eye(11)))
        error = abs(float(expected - cholesky.log_determinant[0]))
    assert error <= 11 * cholesky.relative_error[0] + np.spacing(float(expected))
    assert cholesky.relative_error[0] < (1e-14 if precision == EXTENDED else 1e-13 * scale**2)


@pytest.mark.parametrize(("size", "rows_per_level"), [(1, 1), (2, 1), (2, 6), (3, 2), (3, 6)])
def test_relative_error_measures_cancellation_within_blocks(size, rows_per_level, rng):
    """Pivots near 1e12 cancel only in a level that has fewer rows than coefficients."""
    codes = np.arange(4).repeat(rows_per_level)
    values, factor = rng.normal(size=(size, len(codes))), 1e6 * rng.normal(size=(size, size))
    symbolic = SymbolicFactorization([("g", codes, 4, size)])
    products = symbolic.compute_cross_products(values, np.ones((1, len(codes))))
    cholesky = SparseCholeskySolver(symbolic).factorize(products, factor[None])
    with mpmath.workdps(60):
        rows = [mpmath.matrix(values.T[codes == k]) * mpmath.matrix(factor) for k in range(4)]
        expected = sum(mpmath.log(mpmath.det(z.T * z + mpmath.eye(size))) for z in rows)
        error = abs(float(expected - cholesky.log_determinant[0]))
    assert error <= 4 * size * cholesky.relative_error[0] + np.spacing(float(expected))
    assert (cholesky.relative_error[0] < 1e-9) == (rows_per_level >= size)
