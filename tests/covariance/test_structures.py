"""cs, ar1, toep and homogeneous terms, against a dense formula and R's stored answers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import convlab
from convlab.covariance.householder import orthonormalize_rows
from convlab.inference.nesting import classify_nesting
from convlab.models.fitting import OPTIMIZERS
from convlab.optimizers.hessian import compute_hessian
from experiments.structures.terms import build_formula, convert_estimate, simulate

ANSWERS = json.loads(Path(__file__).with_name("r_answers.json").read_text())
VISITS = pd.DataFrame(ANSWERS["visits"])
SEEDS = range(9)
"""One for each structure, and one for a long series."""
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("answer", ANSWERS["fits"], ids=lambda answer: answer["formula"])
def test_fit_matches_r(answer):
    data = pd.DataFrame(ANSWERS[answer["data"]])
    fit = convlab.fit(answer["formula"], data, family=answer["family"], quadrature=1)
    assert fit.verdict.status == "converged"
    assert fit.deviance == pytest.approx(answer["deviance"], abs=1e-5)
    assert_allclose(fit.fixef, answer["fixef"], atol=1e-4)
    if answer["theta"]:
        assert fit.theta.to_dict() == pytest.approx(answer["theta"], abs=1e-4)
    # In a Gaussian model, glmmTMB's standard errors also allow for the error in the variances.
    if answer["theta"] or answer["family"] != "gaussian":
        assert_allclose(fit.se, answer["se"], 1e-3)


@pytest.mark.parametrize("is_on_bound", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_deviance_and_gradient_match_dense_formula(seed, is_on_bound):
    dense, data = simulate(seed)
    model = convlab.Model(build_formula(dense), data, reml=dense.reml)
    theta = dense.draw_start(np.random.default_rng(seed))[:-1]
    if is_on_bound:
        theta[0] *= dense.is_homogeneous
        theta[-1] = 0.5 if dense.kind == "us" else dense.bounds[0, -2]
    sigma = model.evaluate(theta).dispersion ** 0.5
    units = np.where(np.arange(len(theta)) < dense.sd_count, sigma, 1.0)
    deviance, gradient = dense.evaluate(np.append(theta * units, sigma**2))
    assert model.deviance(theta) == pytest.approx(deviance, abs=1e-8)
    assert_allclose(model.gradient(theta), gradient[:-1] * units, 1e-7, 1e-7)


@pytest.mark.parametrize("seed", SEEDS)
def test_quadratic_model_matches_differences_of_steps(seed):
    dense, data = simulate(seed)
    likelihood, rng = convlab.Model(build_formula(dense), data).likelihood, np.random.default_rng(1)
    origin = likelihood.evaluate(likelihood.convert_to_points(dense.draw_start(rng)[:-1]))
    parametrization = likelihood.parametrization
    (gradient,), (hessian,) = parametrization.pull_back(origin, compute_hessian(likelihood, origin))
    step = 3e-4 * rng.normal(size=len(gradient))
    above, below = (
        likelihood.evaluate(parametrization.apply_step(origin, sign * step[None])).value[0]
        for sign in (1, -1)
    )
    assert (above - below) / 2 == pytest.approx(gradient @ step, rel=1e-4)
    assert above + below - 2 * origin.value[0] == pytest.approx(step @ hessian @ step, rel=2e-3)


@pytest.mark.parametrize("hom", ["TRUE", "FALSE"])
@pytest.mark.parametrize(
    ("kind", "size"), [("cs", 2), ("us", 2), ("ar1", 2), ("toep", 2), ("ar1", 50)]
)
def test_check_finds_descent_from_zero_along_another_correlation(kind, size, hom):
    """Each visit varies less than noise would, but successive visits are strongly opposed."""
    if size > 2 and hom == "FALSE":
        size = 6
    rng, group_count = np.random.default_rng(0), 200 // size
    g, visit, replicate = np.indices((group_count, size, 2)).reshape(3, -1)
    noise = rng.normal(size=(group_count, size))[g, visit] * (-1) ** replicate
    effects = 0.9 * rng.choice([-1, 1], group_count)[g] * (-1) ** visit
    data = pd.DataFrame({"y": effects + noise, "g": g, "visit": visit})
    formula = f"y ~ 1 + {kind}(0 + factor(visit) | g, hom = {hom})"
    theta = np.zeros(len(convlab.Model(formula, data).theta_names))
    assert convlab.fit("y ~ 1 + (1 | g:visit)", data).theta.iloc[0] == 0
    assert convlab.check(formula, data, theta=theta).status == "not_converged"


@pytest.mark.parametrize("seed", [22, 41, 44, 84])
def test_default_fit_reaches_lowest_dense_minimum(seed):
    """The first has a nearly flat valley, and the others a second minimum."""
    dense, data = simulate(seed)
    fit = convlab.fit(build_formula(dense), data, reml=dense.reml)
    assert fit.verdict.status == "boundary"
    assert fit.deviance < dense.search_globally(np.random.default_rng(0), 6) + 1e-5


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("term", "pattern", "phrase"),
    [
        ("ar1(0 + visit | g)", [1, 1, 1], "the correlation for g is +1"),
        ("cs(0 + factor(visit) | g, hom = TRUE)", None, "is -0.5, the least possible among 3"),
    ],
)
def test_optimizers_stop_at_correlation_bound(term, pattern, phrase, optimizer):
    rng = np.random.default_rng(2)
    g, visit, replicate = np.indices((12, 3, 2)).reshape(3, -1)
    effects = rng.normal(0, 2, (12, 3))
    effects = effects[:, :1] * pattern if pattern else effects - effects.mean(1, keepdims=True)
    y = effects[g, visit] + rng.normal(size=(12, 3))[g, visit] * (-1) ** replicate
    fit = convlab.fit(f"y ~ 1 + {term}", {"y": y, "g": g, "visit": visit}, optimizer=optimizer)
    assert fit.theta["g.rho"] == pytest.approx(1 if pattern else -0.5, abs=1e-6)
    assert fit.verdict.status == "boundary" and phrase in fit.verdict.singular[0]


def test_common_correlation_with_one_row_for_each_visit_is_unidentified():
    data = VISITS.query("replicate == 1")
    with pytest.warns(convlab.ConvergenceWarning):
        fit = convlab.fit("y ~ x + cs(0 + visit | g, hom = TRUE)", data)
    assert fit.verdict.trade_offs == ("g.*", "g.rho", "Residual")
    assert convlab.fit("y ~ x + cs(0 + visit | g)", data).verdict.ok


def test_correlation_beyond_its_bound_is_rejected():
    model = convlab.Model("y ~ x + cs(0 + visit | g, hom = TRUE)", VISITS)
    with pytest.raises(convlab.ConvlabError, match=r"g.rho must be between -0.333 and 1, not -0.5"):
        model.deviance([1.0, -0.5])


def test_certificate_names_structure_that_it_does_not_cover():
    fit = convlab.fit("y ~ x + ar1(0 + visit | g)", VISITS, certify=True)
    result, detail = fit.verdict.checks.loc["global_optimum"]
    assert result == "not_checked" and "the ar1 structure of 'g'" in detail


@pytest.mark.parametrize(
    ("seed", "name"),
    [(4, "g.*"), (4, "Residual"), (5, "g.factor(visit)1"), (6, "g.pacf1"), (6, "g.pacf2")],
)
def test_profile_limit_raises_dense_deviance_by_chi_square_quantile(seed, name):
    dense, data = simulate(seed)
    fit = convlab.fit(build_formula(dense), data, reml=dense.reml)
    names, start = [*fit.theta.index, "Residual"], convert_estimate(dense, fit)
    limit = fit.confint(parameters=name).iloc[0, 0 if "pacf" in name else 1]

    def compute_residual(x):
        if "pacf" not in name:
            return np.append(x[:-1], x[-1] ** 0.5)[names.index(name)] - limit
        return dense.build_covariances(x[None, :-1])[0, 0, int(name[-1])] / x[0] ** 2 - limit

    constraint = {"type": "eq", "fun": compute_residual}
    options = {"jac": True, "bounds": dense.bounds.T, "constraints": constraint, "tol": 1e-9}
    # With one SD and ρ, the constrained deviance has several minima, and is stationary at SD = 0.
    starts = [start]
    if dense.kind == "ar1" and dense.is_homogeneous:
        starts += [[sd, rho, limit**2] for sd in (0.05, 0.1) for rho in (-1.0, 0.0)]
    results = [minimize(dense.evaluate, each, **options) for each in starts]
    lowest = min(each.fun for each in results if each.success)
    assert lowest - fit.deviance == pytest.approx(3.8415, abs=5e-3)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_intervals_equal_those_of_equivalent_unstructured_term(family):
    data = VISITS.query("visit < 'v3'").assign(
        y=lambda d: d["y" if family == "gaussian" else "count"]
    )
    actual, expected = (
        convlab.fit(f"y ~ x + {kind}(0 + visit | g)", data, family=family, quadrature=1)
        for kind in ("cs", "us")
    )
    order = [0, 1, 2, 4, 3, 5][: len(expected.confint("wald"))]
    for method in "profile", "wald":
        assert_allclose(actual.confint(method), expected.confint(method).iloc[order], atol=2e-3)
    assert_allclose(actual.confint().iloc[2:4], expected.confint().iloc[order[2:4]], atol=2e-3)


def test_residual_intervals_equal_those_of_equivalent_random_intercept():
    data = VISITS.query("replicate == 1")
    actual = convlab.fit("y ~ x", data, residual="cs(visit | g, hom = TRUE)").confint("profile")
    expected = convlab.fit("y ~ x + (1 | g)", data).confint("profile")
    assert_allclose(actual.iloc[:2], expected.iloc[:2], atol=1e-4)


@pytest.mark.parametrize(
    ("reduced", "full", "expected"),
    [
        ("cs(0 + visit | g)", "us(0 + visit | g)", "interior"),
        ("diag(0 + visit | g, hom = TRUE)", "ar1(0 + visit | g)", "interior"),
        ("diag(0 + visit | g)", "ar1(0 + visit | g, hom = FALSE)", "interior"),
        ("ar1(0 + visit | g)", "toep(0 + visit | g)", "interior"),
        ("cs(0 + visit | g, hom = TRUE)", "us(0 + visit | g, hom = TRUE)", "interior"),
        ("(1 | g)", "ar1(0 + visit | g)", "boundary"),
        ("(1 | g)", "toep(0 + visit | g)", "boundary"),
        ("ar1(0 + visit | g)", "(1 | g) + ar1(0 + visit | g)", "boundary"),
        ("diag(0 + visit | g)", "ar1(0 + visit | g)", None),
        ("ar1(0 + visit | g)", "cs(0 + visit | g)", None),
        ("cs(0 + visit | g, hom = TRUE)", "(1 | g) + diag(0 + visit | g)", None),
        ("(1 | g)", "(1 | g); ar1(visit | g)", "interior"),
        ("(1 | g)", "1; us(visit | g)", "interior"),
        ("1; ar1(visit | g)", "1; toep(visit | g)", "interior"),
        ("1; ar1(visit | g)", "(1 | g); ar1(visit | g)", "boundary"),
        ("1; diag(visit)", "1; cs(visit | g)", "interior"),
        ("1; ar1(visit | g)", "1; cs(visit | g)", None),
        ("(1 | g); ar1(visit | g)", "(x | g)", None),
    ],
)
def test_nesting_follows_constraints_of_structures(reduced, full, expected):
    data = VISITS.query("replicate == 1") if ";" in reduced + full else VISITS
    parts = (text.partition("; ") for text in (reduced, full))
    models = [convlab.Model(f"y ~ {a}", data, residual=b or None) for a, _, b in parts]
    assert classify_nesting(*models) == expected


def test_iterative_solver_is_refused_for_constrained_term():
    with pytest.raises(convlab.ConvlabError, match="the term for 'g' is ar1"):
        convlab.Model("y ~ ar1(0 + visit | g) + (1 | replicate)", VISITS, solver="iterative")


def test_binary_fit_matches_quadrature_over_all_visits():
    data = VISITS.query("visit < 'v4'").assign(y=lambda d: 1 * (d["y"] > 0))
    formula, options = "y ~ x + ar1(0 + visit | g)", {"family": "binomial"}
    fit = convlab.fit(formula, data, quadrature="expectation_propagation", **options)
    exact = convlab.fit(formula, data, quadrature=9, **options)
    assert fit.verdict.ok
    assert exact.model.deviance(fit.theta, fit.fixef) - exact.deviance < 0.2**2


def test_verdict_confirms_long_series_without_residual_variance():
    dense, data = simulate(1439)
    fit = convlab.fit(build_formula(dense), data, optimizer=convlab.Newton(guard=False))
    verdict = convlab.check(build_formula(dense), data, theta=[1.4, 0.0])
    assert (fit.verdict.status, verdict.status) == ("boundary", "not_converged")


@pytest.mark.parametrize("intercept_sd", [0.0, 1e-3, 1.0])
@pytest.mark.parametrize("scale", [1e2, 1e4])
def test_gradient_is_accurate_for_intercept_in_span_of_large_term(scale, intercept_sd):
    dense, data = simulate(0, has_intercept=True)
    likelihood = convlab.Model(build_formula(dense), data, reml=dense.reml).likelihood
    theta = np.array([[1.0, 1.0, 0.3], [intercept_sd, scale, 0.3]])
    evaluation = likelihood.evaluate(likelihood.convert_to_points(theta))
    for index, (sd, term_sd, rho) in enumerate(theta):
        # The dense gradient in an SD vanishes at zero, so it is taken at a negligible SD.
        sd, sigma = max(sd, 1e-9), evaluation.dispersion[index] ** 0.5
        gradient = dense.evaluate(np.array([sd * sigma, term_sd * sigma, rho, sigma**2]))[1]
        expected = gradient[0] * sigma / (2 * sd)
        assert evaluation.covariance_gradient[index, 0, 0] == pytest.approx(expected, rel=1e-5)


def test_zero_intercept_and_residual_variances_are_boundary_with_standard_errors():
    data = simulate(25, has_intercept=True)[1]
    fit = convlab.fit("y ~ x + (1 | g) + ar1(0 + factor(visit) | g)", data)
    expected = convlab.fit("y ~ x", data, residual="ar1(visit | g)")
    assert fit.verdict.status == "boundary"
    assert "g.(Intercept) is zero and the residual variance is zero" in str(fit.verdict)
    assert fit.theta.iloc[0] == 0
    assert fit.deviance == pytest.approx(expected.deviance, abs=1e-6)
    assert_allclose(fit.se, expected.se, 1e-4)


def test_verdict_follows_flat_valley_after_radius_has_shrunk():
    dense, data = simulate(20340, has_intercept=True)
    verdict = convlab.check(build_formula(dense), data, theta=[0.9959, 1.0021, 0.002], reml=False)
    assert verdict.has_converged


def test_guard_leaves_zero_residual_variance_beside_intercept():
    dense, data = simulate(20350, has_intercept=True)
    fit = convlab.fit(build_formula(dense), data, reml=dense.reml)
    assert fit.deviance < dense.search_globally(np.random.default_rng(0), 6) + 1e-5


def test_series_on_monthly_dates_without_residual_variance_is_boundary():
    rng, dates = np.random.default_rng(0), pd.date_range("2020-01-01", periods=5, freq="MS")
    y = rng.normal(size=(20, 6)).cumsum(axis=1)
    data = pd.DataFrame({"y": (y[:, 1:] + y[:, :-1]).ravel(), "g": np.arange(20).repeat(5)})
    data["visit"] = np.tile(dates, 20)
    fit = convlab.fit("y ~ 1 + ar1(0 + visit | g)", data)
    expected = convlab.fit("y ~ 1", data, residual="ar1(visit | g)")
    assert fit.verdict.status == "boundary"
    assert fit.deviance == pytest.approx(expected.deviance, abs=1e-5)


@pytest.mark.parametrize("defect", ["none", "repeated", "zero", "nan"])
def test_orthonormalized_rows_span_the_leading_vectors(defect):
    vectors = np.random.default_rng(3).normal(size=(4, 3, 7))
    if defect != "none":
        vectors[:, 1] = {"repeated": 2 * vectors[:, 0], "zero": 0.0, "nan": np.nan}[defect]
    basis = orthonormalize_rows(vectors)
    assert np.abs(basis @ basis.mT - np.eye(3)).max() < 1e-14
    vectors = np.nan_to_num(vectors)
    assert np.abs(np.tril(vectors @ basis.mT) @ basis - vectors).max() < 1e-14
