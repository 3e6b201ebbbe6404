"""Default tests and intervals where a variance is estimated from few levels."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import convlab


def build_one_way_data(level_count, size, f_statistic):
    """Return balanced data with a within-level mean square of 1 and the given F statistic."""
    rng = np.random.default_rng(0)
    noise, means = rng.normal(size=(level_count, size)), rng.normal(size=level_count)
    noise -= noise.mean(axis=1, keepdims=True)
    noise /= np.sqrt(noise.var(axis=1, ddof=1).mean())
    means = stats.zscore(means, ddof=1) * np.sqrt(f_statistic / size)
    codes = np.arange(noise.size) // size
    return pd.DataFrame({"y": (noise + means[:, None]).ravel(), "g": codes, "a": codes % 2}), means


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize(("m", "n", "f_statistic"), [(6, 5, 0.5), (20, 3, 0.8), (20, 3, 2.0)])
def test_fitted_level_error_matches_one_way_posterior(m, n, f_statistic, reml):
    data, means = build_one_way_data(m, n, f_statistic)
    fit = convlab.fit("y ~ 1 + (1 | g)", data, reml=reml)
    actual = fit.predict({"g": np.arange(m)}, interval="confidence")
    shrinkage = np.linspace(0, 1, 4001)[1:, None]
    squares = m * (n - 1) + shrinkage * (m - 1) * f_statistic
    prior = shrinkage**-0.75 * (1 + (n - 1) * shrinkage) ** -1.25  # Beta(1, 1/4) for the ICC
    density = prior * shrinkage ** ((m - 1) / 2) * (squares / squares[0]) ** (-(m * n - 1) / 2)
    variances = squares / (m * n - 1) / n * (1 - shrinkage + shrinkage / m)
    errors = (1 - shrinkage) * means - actual["estimate"].to_numpy()
    expected = (density * (variances + errors**2)).sum(axis=0) / density.sum()
    assert actual["se"].tolist() == pytest.approx(np.sqrt(expected).tolist(), rel=0.02)


def test_precise_levels_have_nearly_the_t_interval_of_their_own_mean():
    data, means = build_one_way_data(6, 5, 1e6)
    actual = convlab.fit("y ~ 1 + (1 | g)", data).predict({"g": range(6)}, interval="confidence")
    half_width = stats.t.ppf(0.975, 24) / np.sqrt(5)
    assert 1 <= (actual["upper"] - means).mean() / half_width <= 1.015  # a coverage up to 95.3%


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (x | g)", {}),
        ("y ~ x + (x || g) + (1 | t)", {}),
        ("y ~ x + (1 | g)", {"residual": "ar1(t | g)"}),
        ("y ~ x + (x | g)", {"family": "poisson"}),
        ("y ~ x + (1 | g)", {"family": "negative_binomial"}),
        ("y + 1 ~ x + (1 | g)", {"family": "gamma"}),
    ],
)
def test_interval_does_not_collapse_without_variation_between_levels(formula, options):
    rng, g = np.random.default_rng(3), np.arange(48) // 6
    y = rng.permuted(np.tile([0, 1, 2, 3, 5, 9], (8, 1)), axis=1).ravel()
    data = {"y": y, "g": g, "t": np.arange(48) % 6, "x": rng.normal(size=48)}
    fit = convlab.fit(formula, data, **options)
    default, plugin = (
        fit.predict(interval="confidence", scale="link", df=df) for df in ("auto", "asymptotic")
    )
    assert default["estimate"].equals(plugin["estimate"])
    assert 1.05 < (default["se"] / plugin["se"]).median() < 3


def test_zero_variance_with_four_clusters_keeps_the_cluster_df():
    tables = [build_one_way_data(4, 10, f_statistic)[0] for f_statistic in (0.3, 30.0)]
    fits = [convlab.fit("y ~ a + (1 | g)", table) for table in tables]
    expected = pd.DataFrame([fit.coefficients().loc["a"] for fit in fits])
    assert expected["df"].tolist() == pytest.approx([2, 2], rel=1e-4)
    assert fits[0].coefficients(df="satterthwaite").loc["a", "df"] == pytest.approx(38)
    responses = np.column_stack([table["y"] for table in tables])
    batch = convlab.fit_many("y ~ a + (1 | g)", tables[0][["a", "g"]], responses, workers=1)
    actual = batch.coefficients.xs("a", level="term")
    assert actual["p_value"].tolist() == pytest.approx(expected["p_value"].tolist(), rel=1e-4)


def test_zero_variance_with_six_clusters_keeps_satterthwaite_df():
    fit = convlab.fit("y ~ a + (1 | g)", build_one_way_data(6, 10, 0.3)[0])
    assert fit.coefficients().loc["a", "df"] == pytest.approx(58)
