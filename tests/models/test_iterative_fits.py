"""Fits by the iterative solver, against the Cholesky solver on designs that both can fit."""

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.linalg.iterative.selection import select_solver
from convlab.models import refinement
from convlab.models.diagnostics.verdict import assess_estimate
from convlab.models.estimate import Estimate

FORMULA = "y ~ x + (1 | a) + (1 | b)"


def simulate_crossing(row_count=3000, skew=1.0, cluster_count=1, sd=0.7, family="gaussian"):
    """Cross 300 levels with 200. One row in a hundred links two of the clusters."""
    rng = np.random.default_rng(3)
    popularities = (np.exp(skew * rng.normal(size=count)) for count in (300, 200))
    a, b = (rng.choice(len(p), row_count, p=p / p.sum()) for p in popularities)
    b = np.where(rng.random(row_count) < 0.01, b, b - b % cluster_count + a % cluster_count)
    x, c = rng.normal(size=row_count), rng.integers(40, size=row_count)
    slopes = 0.3 * rng.normal(size=(2, 300))
    eta = 0.3 * x + rng.normal(size=300)[a] + sd * rng.normal(size=300)[b]
    eta += 0.5 * rng.normal(size=40)[c] + sd * (slopes[0, a] + slopes[1, b]) * x
    y = rng.normal(eta) if family == "gaussian" else rng.poisson(np.exp(eta / 2))
    if sd == 0:
        y -= pd.Series(y).groupby(b).transform("mean").to_numpy() / 2
    w, school = rng.normal(size=row_count), np.where(rng.random(row_count) < 0.01, c, b // 5)
    columns = {"a": a, "b": b, "c": c, "school": school}
    return pd.DataFrame({"y": y, "x": x, "w": w, "u": y + np.sin(school), **columns})


def evaluate_exactly(fit):
    """Return the estimate of `fit` under the Cholesky solver."""
    model = fit.model.with_settings(solver="cholesky")
    return Estimate(model, model.likelihood.evaluate(fit.evaluation.point))


@pytest.fixture(scope="module")
def data():
    return simulate_crossing()


@pytest.fixture(scope="module")
def fits(data):
    return [convlab.fit(FORMULA, data, solver=name) for name in ("iterative", "cholesky")]


@pytest.mark.parametrize(
    ("formula", "design", "options", "status"),
    [
        (FORMULA, {"skew": 1.5}, {"reml": False}, "converged"),
        (FORMULA, {"row_count": 900}, {}, "converged"),
        (FORMULA, {"cluster_count": 10}, {}, "converged"),
        (FORMULA, {"sd": 0}, {}, "boundary"),
        ("y ~ x + (x | a) + (x | b) + (1 | c)", {"skew": 0.1}, {"tolerance": 0.05}, "converged"),
        (f"u{FORMULA[1:]} + (1 | school)", {}, {"tolerance": 0.1}, "converged"),
        (FORMULA, {"family": "poisson"}, {"family": "poisson", "quadrature": 1}, "converged"),
    ],
    ids=["skewed", "sparse", "nearly disconnected", "zero variance", "slopes", "nested", "poisson"],
)
def test_errors_are_within_their_stated_bounds(formula, design, options, status):
    data, newton = simulate_crossing(**design), convlab.Newton(guard=False)
    fit = convlab.fit(formula, data, solver="iterative", optimizer=newton, **options)
    exact = evaluate_exactly(fit)
    verdict = assess_estimate(exact)
    assert fit.model.solver == "iterative"
    assert fit.verdict.status == verdict.status == status
    assert fit.verdict.accuracy < fit.verdict.tolerance
    assert verdict.distance <= fit.verdict.accuracy + fit.verdict.distance + 1e-5
    assert abs(fit.deviance - exact.deviance) <= fit.deviance_error < 1
    np.testing.assert_allclose(fit.se, exact.se, rtol=1e-4)
    for group, sds in exact.ranef_sd.items():
        np.testing.assert_allclose(fit.ranef[group], exact.ranef[group], atol=1e-6)
        np.testing.assert_allclose(fit.ranef_sd[group], sds, rtol=0.03)


def test_fit_depends_on_neither_the_run_nor_the_row_order(data, fits):
    assert convlab.fit(FORMULA, data, solver="iterative").deviance == fits[0].deviance
    shuffled = convlab.fit(FORMULA, data[::-1], solver="iterative")
    assert shuffled.deviance == pytest.approx(fits[0].deviance, abs=1e-7)


def test_labels_change_the_deviance_within_its_error(data, fits):
    fit = convlab.fit(FORMULA, data.assign(b=-data["b"]), solver="iterative")
    assert 0 < abs(fit.deviance - fits[1].deviance) < fit.deviance_error


def test_fine_tolerance_adds_probes(data, fits):
    tolerance = fits[0].verdict.accuracy / 1.2
    fit = convlab.fit(FORMULA, data, solver="iterative", tolerance=tolerance)
    assert fit.model.likelihood.random.solver.probes.count > 15
    assert fit.verdict.status == "converged"
    assert fit.verdict.accuracy < tolerance


def test_unreachable_tolerance_is_reported(data, monkeypatch):
    monkeypatch.setattr(refinement, "MAX_PROBE_COUNT", 15)
    verdict = convlab.fit(FORMULA, data, solver="iterative", tolerance=1e-4).verdict
    assert verdict.accuracy > 1e-4
    assert "Sampling error kept the check above its tolerance" in str(verdict)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_automatic_choice_falls_back_to_cholesky_for_a_fine_tolerance(family, monkeypatch):
    def select_iterative(factors, name):
        return select_solver(factors, "iterative")

    data, options = simulate_crossing(family=family), {"family": family, "quadrature": 1}
    expected = convlab.fit(FORMULA, data, **options)
    monkeypatch.setattr("convlab.models.likelihood.random_effects.select_solver", select_iterative)
    fit = convlab.fit(FORMULA, data, tolerance=1e-5, **options)
    assert fit.model.solver == "cholesky"
    assert fit.deviance == pytest.approx(expected.deviance, abs=1e-6)


def test_check_measures_the_distance_of_another_estimate(data, fits):
    theta = 1.02 * fits[1].theta
    iterative, exact = (
        convlab.check(FORMULA, data, theta=theta, solver=name) for name in ("iterative", "cholesky")
    )
    assert iterative.status == exact.status == "not_converged"
    assert iterative.distance == pytest.approx(exact.distance, abs=0.01)


def test_compare_allows_for_the_error_of_the_statistic(data, fits):
    iterative, exact = (
        convlab.compare(fit, convlab.fit(f"{FORMULA} + w", data, solver=fit.model.solver)).iloc[1]
        for fit in fits
    )
    assert "statistic_error" not in exact
    assert abs(iterative["statistic"] - exact["statistic"]) < iterative["statistic_error"] + 1e-5
    assert iterative["statistic_error"] < fits[0].deviance_error / 10
    assert iterative["p_value"] == pytest.approx(exact["p_value"], abs=1e-3)


def test_inference_matches_cholesky(data, fits):
    new_rows = data[:50].assign(b=data["b"][50:100].to_numpy())
    for compute in (
        lambda fit: fit.coefficients(),
        lambda fit: fit.coefficients(df="kenward-roger"),
        lambda fit: fit.predict(new_rows, interval="confidence")[["se"]],
    ):
        iterative, exact = (compute(fit).drop(columns="p_value", errors="ignore") for fit in fits)
        pd.testing.assert_frame_equal(iterative, exact, rtol=0.01)


def test_certificate_names_the_solver_that_it_needs(data):
    checks = convlab.fit(FORMULA, data, solver="iterative", certify=True).verdict.checks
    assert checks.loc["global_optimum", "result"] == "not_checked"
    assert "solver='cholesky'" in checks.loc["global_optimum", "detail"]


def test_unknown_solver_is_refused(data):
    with pytest.raises(convlab.ConvlabError, match="solver is 'auto', 'cholesky' or 'iterative'"):
        convlab.Model(FORMULA, data, solver="cg")


def test_single_effect_errors_match_cholesky_with_large_variances_and_unequal_popularity():
    rng, row_count = np.random.default_rng(0), 4000
    u, v = ((count * rng.random(row_count) ** 4).astype(int) for count in (400, 250))
    y = 30 * rng.normal(size=400)[u] + 30 * rng.normal(size=250)[v] + rng.normal(size=row_count)
    data = pd.DataFrame({"u": u, "v": v, "y": y})

    def compute_errors(solver):
        fit = convlab.fit("y ~ (1 | u) + (1 | v)", data, solver=solver)
        tables = (fit.predict(rows, interval="confidence") for rows in (None, data))
        widths = [table["upper"] - table["lower"] for table in tables]
        return np.concatenate([*widths, *fit.ranef_sd.values()], axis=None)

    assert compute_errors("iterative") == pytest.approx(compute_errors("cholesky"), rel=0.05)


def test_prediction_errors_match_cholesky_along_a_chain():
    rng, u = np.random.default_rng(0), np.arange(160).repeat(3)
    data = pd.DataFrame({"u": u, "v": u // 2 + rng.integers(3, size=len(u))})
    data["y"] = rng.normal(30 * rng.normal(size=len(u))[data].sum(axis=1))

    def compute_errors(solver):
        fit = convlab.fit("y ~ (1 | u) + (1 | v)", data, solver=solver)
        options = {"interval": "confidence", "df": "asymptotic"}
        return np.concatenate([fit.predict(rows, **options)["se"] for rows in (None, data[::9])])

    assert compute_errors("iterative") == pytest.approx(compute_errors("cholesky"), rel=0.04)
