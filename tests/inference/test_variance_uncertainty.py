"""Prediction errors against a dense posterior, integrated on a grid of the variance parameters."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.linalg import toeplitz

import convlab
from convlab.inference.variance_uncertainty import VariancePosterior

GROUP, VISIT = np.divmod(np.arange(8 * 4), 4)
IS_KEPT = (VISIT < 3) | (GROUP % 2 == 0)
GRID = (np.arange(30) + 0.5) / 30


def simulate_data(seed, sd):
    rng = np.random.default_rng(seed)
    effects = rng.multivariate_normal(np.zeros(4), toeplitz(0.6 ** np.arange(4)), 8).ravel()
    return pd.DataFrame({"g": GROUP, "t": VISIT, "y": sd * effects + rng.normal(size=32)})


def build_autoregression(position):
    """Return the correlations of all rows, for the ρ at this `position` in its range."""
    return np.kron(np.eye(8), toeplitz((2 * position - 1) ** np.arange(4)))


def compute_dense_se(y, estimates, covariances):
    """Average over `covariances`, equally likely pairs for the target and for the response."""
    log_densities, errors, df = [], [], len(y) - 1
    for target, response in covariances:
        precision = np.linalg.inv(response[np.ix_(IS_KEPT, IS_KEPT)])
        total, gain = precision.sum(), target[:, IS_KEPT] @ precision
        mean = precision.sum(axis=0) @ y / total
        squares = (y - mean) @ precision @ (y - mean)
        log_densities.append(np.linalg.slogdet(precision)[1] - np.log(total) - df * np.log(squares))
        variances = target.diagonal() - np.vecdot(gain, target[:, IS_KEPT])
        variances += (1 - gain.sum(axis=1)) ** 2 / total
        errors.append(squares / df * variances + (mean + gain @ (y - mean) - estimates) ** 2)
    weights = np.exp((log_densities - np.max(log_densities)) / 2)
    return np.sqrt(np.average(errors, 0, weights))


@pytest.mark.parametrize(("seed", "sd"), [(0, 0.0), (1, 1.0), (3, 3.0)])
def test_structured_term_matches_dense_posterior(seed, sd):
    data = simulate_data(seed, sd)
    fit = convlab.fit("y ~ 1 + ar1(0 + t | g)", data[IS_KEPT])
    actual = fit.predict(data, interval="confidence")
    targets = [(share * build_autoregression(x), 1 - share) for share, x in product(GRID, GRID)]
    covariances = [(target, target + noise * np.eye(32)) for target, noise in targets]
    expected = compute_dense_se(data["y"][IS_KEPT], actual["estimate"], covariances)
    expected = np.maximum(expected, fit.predict(data, interval="confidence", df="asymptotic")["se"])
    assert actual["se"].tolist() == pytest.approx(expected.tolist(), rel=0.15)
    assert (actual["se"] / expected).mean() == pytest.approx(1, abs=0.05)


def test_conditional_forecast_matches_dense_posterior():
    data = simulate_data(2, 3.0)
    fit = convlab.fit("y ~ 1", data[IS_KEPT], residual="ar1(t | g)")
    actual = fit.predict(data, interval="prediction", conditional=True)
    covariances = [[build_autoregression(position)] * 2 for position in GRID]
    with np.errstate(invalid="ignore"):  # A fitted row has the variance 0, up to rounding.
        expected = compute_dense_se(data["y"][IS_KEPT], actual["estimate"], covariances)
    assert actual["se"][~IS_KEPT].tolist() == pytest.approx(expected[~IS_KEPT].tolist(), rel=0.01)
    assert actual["se"][IS_KEPT].max() < 1e-6


@pytest.mark.parametrize("seed", [5, 9])
def test_random_walk_has_finite_tests(seed):
    y = np.random.default_rng(seed).normal(size=60).cumsum()
    fit = convlab.fit("y ~ t", {"y": y, "t": range(60)}, residual="ar1(t)")
    table = fit.coefficients()
    assert table["df"].min() == 1 and table["p_value"].between(0.05, 1).all()
    assert np.isfinite(fit.anova()["p_value"]).all()


def test_mean_of_one_series_matches_dense_posterior():
    rng, lags = np.random.default_rng(0), toeplitz(np.arange(100))
    y = rng.multivariate_normal(np.zeros(100), 0.5**lags)
    actual = convlab.fit("y ~ 1", {"y": y, "t": range(100)}, residual="ar1(t)").coefficients()
    precisions = np.linalg.inv(GRID[:, None, None] ** lags)
    totals = precisions.sum(axis=(1, 2))
    means = precisions.sum(axis=1) @ y / totals
    squares = precisions @ y @ y - totals * means**2
    weights = np.exp((np.linalg.slogdet(precisions)[1] - np.log(totals) - 99 * np.log(squares)) / 2)
    errors = squares / 99 / totals + (means - actual["estimate"].item()) ** 2
    assert actual["se"].item() == pytest.approx(
        np.average(errors, weights=weights) ** 0.5, rel=0.02
    )


def test_long_residual_series_is_forecast():
    y = np.random.default_rng(0).normal(size=6000)
    fit = convlab.fit("y ~ 0", {"y": y, "t": range(6000)}, residual="ar1(t)")
    forecast = fit.predict({"t": [6000]}, conditional=True, interval="confidence")
    assert forecast["estimate"].item() == pytest.approx(fit.theta.item() * y[-1])
    assert forecast["se"].item() == pytest.approx(abs(y[-1]) / 6000**0.5, rel=0.05)


def test_precise_variances_need_no_evaluation(monkeypatch):
    rng, g = np.random.default_rng(0), np.arange(4000) // 4
    fit = convlab.fit("y ~ (1 | g)", {"g": g, "y": rng.normal(rng.normal(size=1000)[g])})
    monkeypatch.delattr(VariancePosterior, "_evaluate")
    default, plugin = (fit.predict(interval="confidence", df=df) for df in ("auto", "asymptotic"))
    assert default["se"].equals(plugin["se"])


def test_unstructured_forecast_covers_the_exact_regression_interval():
    data = simulate_data(4, 1.0).query("t > 1 and g < 6")
    earlier, later = data["y"].to_numpy().reshape(6, 2).T
    fit = convlab.fit("y ~ factor(t)", data.iloc[:-1], residual="us(t | g)")
    actual = fit.predict(data.iloc[-1:], interval="prediction", conditional=True).iloc[0]
    x, df = np.column_stack([np.ones(6), earlier]), 3
    coefficients, (squares,), *_ = np.linalg.lstsq(x[:5], later[:5])
    leverage = x[5] @ np.linalg.solve(x[:5].T @ x[:5], x[5])
    half_width = stats.t.ppf(0.975, df) * np.sqrt(squares / df * (1 + leverage))
    assert actual["estimate"] == pytest.approx(x[5] @ coefficients, abs=0.1 * half_width)
    # A posterior mean of the variance exceeds its estimate by at most df / (df − 2).
    assert 1 <= (actual["upper"] - actual["estimate"]) / half_width <= (df / (df - 2)) ** 0.5
    critical_value = (actual["upper"] - actual["estimate"]) / actual["se"]
    assert critical_value == pytest.approx(stats.t.ppf(0.975, df), rel=0.03)
