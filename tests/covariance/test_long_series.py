"""The linear-time form of an ar1 term, against the form with a column for each visit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import convlab
from convlab.formula import visit_terms
from convlab.models.deviance_function import DevianceFunction

pytestmark = pytest.mark.filterwarnings("error")


def simulate_series(group_count, length, kept_share=0.8):
    rng = np.random.default_rng(3)
    effects = rng.normal(size=(group_count, length))
    for t in range(1, length):
        effects[:, t] = 0.8 * effects[:, t - 1] + 0.6 * effects[:, t]
    g, t = np.nonzero(rng.random(effects.shape) < kept_share)
    x = rng.normal(size=len(g))
    eta = effects[g, t] + 0.3 * x
    data = {"g": g, "t": t, "x": x, "h": rng.integers(3, size=len(g)), "y": rng.normal(eta, 0.5)}
    return pd.DataFrame(data | {"count": rng.poisson(np.exp(eta))}).sample(frac=1, random_state=0)


DATA = simulate_series(6, 12)


def build_both_forms(monkeypatch, build):
    results = [build()]
    monkeypatch.setattr(visit_terms, "MAX_SHORT_SERIES", 2)
    return [*results, build()]


@pytest.mark.parametrize(("sd", "rho"), [(0.8, 0.6), (0.8, -1), (0.8, 1), (1e-3, 0), (1e4, 0.5)])
@pytest.mark.parametrize("others", ["", "+ (1 | g)", "+ (x | g) + (1 | h)"])
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_deviance_and_gradient_match_dense_form(monkeypatch, response, family, others, sd, rho):
    formula = f"{response} ~ x + ar1(0 + t | g) {others}"
    dense, series = build_both_forms(
        monkeypatch, lambda: convlab.Model(formula, DATA, family=family)
    )
    assert series.likelihood.random.series and not dense.likelihood.random.series
    own = {"g.*": sd if family == "gaussian" else min(sd, 3), "g.rho": rho}
    names = dense.likelihood.parameter_names
    assert series.likelihood.parameter_names == names
    parameters = np.array([own.get(name, 0.4) for name in names])
    actual, expected = (DevianceFunction(model.likelihood) for model in (series, dense))
    assert actual(parameters) == pytest.approx(expected(parameters), abs=1e-7)
    assert_allclose(*(each.compute_gradient(parameters) for each in (actual, expected)), 1e-6, 1e-6)


def test_inference_matches_dense_form(monkeypatch):
    formula = "y ~ x + ar1(0 + t | g) + (1 | g)"
    dense, series = build_both_forms(monkeypatch, lambda: convlab.fit(formula, DATA))
    assert_allclose(series.coefficients(), dense.coefficients(), 1e-3)
    actual, expected = (fit.predict(DATA[:9], interval="confidence") for fit in (series, dense))
    assert_allclose(actual, expected, 1e-4)
    effects = series.ranef["g:t"]["t"]
    g, t = effects.index[0].split(":")
    assert effects.iloc[0] == pytest.approx(dense.ranef["g"].loc[g, f"t{t}"], abs=1e-5)


def test_long_series_recovers_parameters_and_simulates_them():
    data = simulate_series(1, 5000, kept_share=0.5).sort_values("t")
    fit = convlab.fit("y ~ x + ar1(0 + t | g)", data)
    assert fit.verdict.ok
    assert_allclose(fit.variance_components["sd_or_corr"], [1, 0.8, 0.5], atol=0.06)
    noise = fit.simulate(20, seed=1).to_numpy() - fit.predict(groups=False).to_numpy()[:, None]
    for lag in 1, 3:
        products = (noise[1:] * noise[:-1])[np.diff(data.t) == lag]
        assert products.mean() == pytest.approx(0.8**lag, abs=0.1)


@pytest.mark.parametrize(
    ("formula", "family", "df"),
    [("y ~ t", "gaussian", "kenward-roger"), ("count ~ t", "poisson", "auto")],
)
def test_small_sample_tests_allow_for_error_in_rho(monkeypatch, formula, family, df):
    data, options = simulate_series(1, 40, kept_share=1), {"family": family, "quadrature": 1}
    dense, series = build_both_forms(
        monkeypatch,
        lambda: convlab.fit(f"{formula} + ar1(0 + t | g)", data, **options).coefficients(df=df),
    )
    assert_allclose(series["se"], dense["se"], 0.1)
    if family == "gaussian":
        assert_allclose(series["df"], dense["df"], 0.2)
    else:  # The scoring step is infeasible here, and the two forms project it differently.
        assert (series["df"] / dense["df"]).between(0.7, 1).all()


@pytest.mark.parametrize(("rho", "seed"), [(0.8, 101), (0.95, 100)])
def test_generalized_df_match_dense_form(monkeypatch, rho, seed):
    rng = np.random.default_rng(seed)
    effects = rng.normal(size=25)
    for t in range(1, 25):
        effects[t] = rho * effects[t - 1] + (1 - rho**2) ** 0.5 * effects[t]
    data = pd.DataFrame({"g": 0, "t": range(25), "n": rng.poisson(np.exp(2.5 + 0.7 * effects))})
    options = {"family": "poisson", "quadrature": 1}
    dense, series = build_both_forms(
        monkeypatch, lambda: convlab.fit("n ~ 1 + ar1(0 + t | g)", data, **options).coefficients()
    )
    assert_allclose(series[["se", "df"]], dense[["se", "df"]], 0.05)


def test_visits_many_lags_apart_are_identified():
    data = simulate_series(30, 5, kept_share=1)
    data["y"] = np.random.default_rng(1).normal(size=(30, 5)).cumsum(axis=1)[data.g, data.t]
    data["t"] = pd.to_datetime([f"2020-0{t + 1}-01" for t in data.t])
    fit = convlab.fit("y ~ 1 + ar1(0 + t | g)", data)
    assert fit.verdict.ok and fit.theta["g.rho"] ** 30 > 0.5


@pytest.mark.parametrize("others", ["", "+ (1 | g) + (1 | h)"])
def test_predictions_at_unobserved_visits_match_dense_form(monkeypatch, others):
    data = DATA.assign(y=DATA.y + DATA.h + 2 * (DATA.g % 3))
    formula = f"y ~ x + ar1(0 + t | g) {others}"
    dense, series = build_both_forms(monkeypatch, lambda: convlab.fit(formula, data))
    g, t = np.divmod(np.arange(7 * 12), 12)
    grid = pd.DataFrame({"g": g, "t": t, "x": 0.5, "h": t % 3})
    actual, expected = (
        fit.predict(grid, interval="prediction", new_groups="population") for fit in (series, dense)
    )
    assert_allclose(actual[["estimate", "se"]], expected[["estimate", "se"]], 1e-4, 1e-5)
    with pytest.raises(convlab.ConvlabError, match="new level '6:0'"):
        series.predict(grid)


def test_single_series_is_interpolated_and_forecast_by_kriging():
    data = simulate_series(1, 60, kept_share=0.6)
    fit, times = convlab.fit("y ~ 1 + ar1(0 + t | g)", data), np.arange(-3, 65)
    (scale, rho), t = fit.theta, data.t.to_numpy()
    cross, own = (scale**2 * rho ** np.abs(each[:, None] - t) for each in (times, t))
    precision = np.linalg.inv(own + np.eye(len(t)))
    gain = cross @ precision
    variances = scale**2 - np.vecdot(gain, cross) + (1 - gain.sum(axis=1)) ** 2 / precision.sum()
    actual = fit.predict(pd.DataFrame({"g": 0, "t": times}), interval="confidence", df="asymptotic")
    mean = fit.fixef.iloc[0]
    assert_allclose(actual["estimate"], mean + gain @ (data.y - mean), atol=1e-8)
    assert_allclose(actual["se"], fit.sigma * variances**0.5, 1e-6)
    with pytest.raises(convlab.ConvlabError, match=r"'t' has the value '2\.5'"):
        fit.predict(pd.DataFrame({"g": [0], "t": [2.5]}))


def test_principal_components_include_series(monkeypatch):
    formula = "y ~ x + ar1(0 + t | g)"
    long = convlab.fit(formula, simulate_series(1, 150))
    assert long.principal_components["sd"].item() == pytest.approx(long.sigma * long.theta.iloc[0])
    dense, series = build_both_forms(
        monkeypatch, lambda: convlab.fit(formula, DATA).principal_components
    )
    assert_allclose(series["sd"], dense["sd"], 1e-4)
    assert series["weights"][0] == pytest.approx(dense["weights"][0], abs=1e-4)


def test_intercept_is_ignored_and_reported():
    expected = convlab.Model("y ~ x + ar1(0 + t | g)", DATA).deviance([0.8, 0.5])
    fit = convlab.fit("y ~ x + ar1(t | g)", DATA)
    assert fit.model.deviance([0.8, 0.5]) == expected
    assert "no intercept, as if written 0 + t." in " ".join(str(fit.summary()).split())


def test_summary_explains_minimum_df():
    rng = np.random.default_rng(0)
    y = rng.normal(size=60).cumsum() + rng.normal(size=60)
    fit = convlab.fit("y ~ t + ar1(0 + t | g)", pd.DataFrame({"y": y, "t": range(60), "g": 0}))
    assert fit.verdict.ok and fit.coefficients()["df"].iloc[0] == 1
    assert "cannot be told from a random walk" in " ".join(str(fit.summary()).split())
    assert "barely" not in str(convlab.fit("y ~ x + ar1(0 + t | g)", DATA).summary())
