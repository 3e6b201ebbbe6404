import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from convlab.formula.rank import find_independent_columns


@pytest.mark.parametrize("row_count", [30, 50_000])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("aliased", [False, True])
def test_cholesky_factor_of_independent_columns(row_count, weighted, aliased):
    random = np.random.default_rng(0)
    x = random.normal(size=(row_count, 6)) * [1, 1e-6, 1, 1e8, 1, 1]
    if aliased:
        x[:, 2], x[:, 4] = x[:, 0] - 1e6 * x[:, 1], 0
    weights = random.uniform(0.1, 3, row_count) if weighted else np.ones(row_count)
    kept, cholesky = find_independent_columns(x, weights if weighted else None)
    assert kept.tolist() == ([0, 1, 3, 5] if aliased else [0, 1, 2, 3, 4, 5])
    expected = np.linalg.cholesky(x[:, kept].T @ (weights[:, None] * x[:, kept])).T
    assert_allclose(cholesky, expected, rtol=1e-9)


@pytest.mark.parametrize(("noise", "rank"), [(1e-6, 3), (1e-8, 2)])
def test_rank_depends_on_relative_residual(noise, rank):
    x, z = np.random.default_rng(1).normal(size=(2, 500))
    assert len(find_independent_columns(np.column_stack([x**0, x, x + noise * z]))[0]) == rank


def test_calendar_year_cubic_against_high_precision():
    x = np.arange(1995.0, 2021)[:, None] ** np.arange(4)
    kept, cholesky = find_independent_columns(x)
    with mpmath.workdps(60):
        exact = mpmath.matrix(x.tolist())
        expected = np.array(mpmath.cholesky(exact.T * exact).T.tolist(), dtype=float)
    assert len(kept) == 4
    assert_allclose(cholesky, expected, rtol=1e-8)


def test_timestamps_are_kept_and_dependent_columns_dropped():
    start, wait = np.random.default_rng(2).integers(0, 60, size=(2, 100_000))
    start = start + 1.7e9
    kept, cholesky = find_independent_columns(
        np.column_stack([start**0, start, start / 60, start + wait, wait])
    )
    assert kept.tolist() == [0, 1, 3]
    assert cholesky[1, 1] == pytest.approx(np.std(start - 1.7e9) * 100_000**0.5, rel=1e-12)


@pytest.mark.parametrize("row_count", [4, 1_000_000])
def test_broadcast_ones(row_count):
    kept, cholesky = find_independent_columns(
        np.broadcast_to(1.0, (row_count, 1)), np.full(row_count, 4.0)
    )
    assert (kept.tolist(), cholesky.tolist()) == ([0], [[2 * row_count**0.5]])


def test_degenerate_shapes():
    assert find_independent_columns(np.empty((5, 0)))[1].shape == (0, 0)
    assert find_independent_columns(np.zeros((5, 2)))[1].shape == (0, 0)
    wide = np.random.default_rng(3).normal(size=(3, 7))
    assert find_independent_columns(wide)[0].tolist() == [0, 1, 2]
