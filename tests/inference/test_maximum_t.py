"""Tukey's and Dunnett's distributions, against SciPy and closed forms."""

import numpy as np
import pytest
from scipy import special, stats

from convlab.inference.maximum_t import build_dunnett_distribution, build_tukey_distribution
from tests.inference.cases import assert_close


@pytest.mark.parametrize("mean_count", [3, 100, 2000])
def test_tukey_p_values_match_scipy(mean_count):
    t, df = np.array([1.5, 40, 3.3, 4.2, 5.0]), np.array([1, 2.5, 10, 300, np.inf])
    expected = stats.studentized_range.sf(np.sqrt(2) * t, mean_count, df)
    actual = build_tukey_distribution(mean_count).compute_p_values(t, df)
    assert_close(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("df", [0.5, 1, 7.3, 1e3, 1e10, np.inf])
def test_range_of_two_means_is_student_t_far_into_the_tail(df):
    t = np.array([0, 1, 8, 20, 35.0])
    actual = build_tukey_distribution(2).compute_p_values(t, np.full(5, df))
    assert_close(actual, 2 * stats.t.sf(t, df), rtol=1e-10)


@pytest.mark.parametrize(
    "df", [[4.0, np.inf], [*np.geomspace(1, 1e4, 50), np.inf], 12 + 1e-14 * np.arange(50)]
)
def test_critical_values_have_the_stated_tail_probability(df):
    distribution, df = build_tukey_distribution(100), np.array(df)
    critical_values = distribution.compute_critical_values(0.9, df)
    assert_close(distribution.compute_p_values(critical_values, df), np.full(len(df), 0.1), 1e-6)


@pytest.mark.parametrize(("count", "tolerance"), [(2, 1e-4), (5, 1e-3), (40, 3e-3)])
def test_dunnett_matches_quadrature_for_one_factor_correlations(count, tolerance):
    loadings, t = np.linspace(-0.5, 0.9, count), np.array([1.0, 2, 3, 4, 6])
    unique_sd = np.sqrt(1 - loadings**2)
    z, weights = special.roots_hermitenorm(200)
    shifts = loadings * z[:, None, None]
    inside = stats.norm.cdf(t[:, None], shifts, unique_sd) - stats.norm.cdf(
        -t[:, None], shifts, unique_sd
    )
    expected = weights @ (1 - inside.prod(axis=2)) / weights.sum()
    covariance = 4 * (np.outer(loadings, loadings) + np.diag(unique_sd**2))
    actual = build_dunnett_distribution(covariance).compute_p_values(t, np.full(5, np.inf))
    assert_close(actual, expected, rtol=tolerance)


def test_dunnett_with_singular_covariance_reproduces_tukey_and_student_t():
    t, df = np.array([1.0, 3, 9]), np.array([3.0, 8, 20])
    first, second = np.triu_indices(4, 1)
    pairs = np.eye(4)[first] - np.eye(4)[second]
    actual = build_dunnett_distribution(pairs @ pairs.T).compute_p_values(t, df)
    assert_close(actual, build_tukey_distribution(4).compute_p_values(t, df), rtol=1e-3)
    collinear = build_dunnett_distribution(np.outer([1.0, -2, 5], [1.0, -2, 5]))
    assert_close(collinear.compute_critical_values(0.95, df), stats.t.isf(0.025, df), rtol=1e-9)
