"""The default choice of an integration method, and the use of that criterion by every result."""

import json
import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import convlab
from tests.api.binary_data import (
    CROSSED_FORMULA,
    PAIRS_FORMULA,
    compute_exact_deviance,
    minimize_exact_deviance,
    simulate_pairs,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore::convlab.ConvergenceWarning")

CBPP = "cbind(incidence, size - incidence) ~ period + (1 | herd)", convlab.datasets.load("cbpp")
PAIRS = simulate_pairs()
SMALL = simulate_pairs(pair_count=48).assign(g=lambda rows: rows.g // 2)
FORMULAS = {"quadrature": PAIRS_FORMULA, "expectation_propagation": CROSSED_FORMULA}
CHI_SQUARE_95 = stats.chi2.ppf(0.95, 1)
parametrize_method = pytest.mark.parametrize("method", FORMULAS)


@cache
def get_fit(method):
    fit = convlab.fit(FORMULAS[method], PAIRS, family="binomial")
    assert fit.integration_method == method and fit.verdict.ok
    return fit


@cache
def get_small_fit(method):
    """Return an accurate fit whose refits are cheap, because its SDs are moderate."""
    fit = convlab.fit(FORMULAS[method], SMALL, family="binomial", quadrature="accurate")
    assert fit.integration_method == method and fit.verdict.ok
    return fit


def get_parameters(fit):
    return np.r_[fit.theta, fit.fixef]


def test_default_fit_equals_laplace_fit_where_that_is_adequate():
    default = convlab.fit(*CBPP, family="binomial")
    laplace = convlab.fit(*CBPP, family="binomial", quadrature=1)
    assert default.integration_method == laplace.integration_method == "laplace"
    assert_allclose(get_parameters(default), get_parameters(laplace), rtol=1e-9)
    assert_allclose([default.deviance, *default.se], [laplace.deviance, *laplace.se], rtol=1e-9)
    assert "Laplace approximation" in str(default.summary())


@pytest.mark.parametrize("quadrature", [None, "auto", "accurate", "expectation_propagation", 1])
def test_gaussian_likelihood_is_exact(quadrature):
    fit = convlab.fit(
        "Yield ~ (1 | Batch)", convlab.datasets.load("Dyestuff"), quadrature=quadrature
    )
    assert fit.integration_method == "exact"
    assert fit.deviance == pytest.approx(319.6543, abs=1e-4)


def test_default_fit_of_toenail_is_exact_optimum():
    formula, data = "outcome ~ treatment * time + (1 | patientID)", convlab.datasets.load("toenail")
    fit = convlab.fit(formula, data, family="binomial")
    parameters = get_parameters(fit)
    assert fit.integration_method == "quadrature"
    assert fit.deviance == pytest.approx(compute_exact_deviance(fit.model, parameters), abs=1e-5)
    for step in np.diag(0.01 * np.r_[0.4, fit.se]):
        assert compute_exact_deviance(fit.model, parameters + step) > fit.deviance
        assert compute_exact_deviance(fit.model, parameters - step) > fit.deviance


def test_default_fit_of_pairs_is_exact_optimum():
    fit = get_fit("quadrature")
    exact = minimize_exact_deviance(fit.model, [1.0, 0.0, 0.0])
    assert_allclose(get_parameters(fit), exact.x, atol=1e-3)
    assert fit.deviance == pytest.approx(exact.fun, abs=1e-5)


@pytest.mark.parametrize(("quadrature", "expected"), [(None, "laplace"), ("auto", "quadrature")])
def test_other_optimizer_defaults_to_laplace(quadrature, expected):
    fit = convlab.fit(
        PAIRS_FORMULA, PAIRS, family="binomial", optimizer="lbfgsb", quadrature=quadrature
    )
    assert (fit.run.optimizer, fit.integration_method) == ("lbfgsb", expected)
    assert fit.verdict.status == "converged" and fit.verdict.ok == (expected == "quadrature")


@pytest.mark.parametrize("quadrature", [0, -1, 2.5, True, "exact", "3", [1]])
def test_invalid_quadrature_is_rejected(quadrature):
    with pytest.raises(convlab.ConvlabError, match="quadrature is a number of points"):
        convlab.fit(*CBPP, family="binomial", quadrature=quadrature)


def test_wald_intervals_use_exact_hessian():
    fit = get_fit("quadrature")
    parameters, steps = get_parameters(fit), 1e-3 * np.eye(3)

    def compute_difference(point, step):
        upper, lower = (compute_exact_deviance(fit.model, point + sign * step) for sign in (1, -1))
        return (upper - lower) / 2e-3

    hessian = [
        [
            compute_difference(parameters + a, b) - compute_difference(parameters - a, b)
            for a in steps
        ]
        for b in steps
    ]
    variance = 2 * np.linalg.inv(np.array(hessian) / 2e-3)[2, 2]
    expected = parameters[2] + np.sqrt(CHI_SQUARE_95 * variance) * np.array([-1, 1])
    assert_allclose(fit.confint("wald", parameters="x").loc["x"], expected, rtol=1e-3)


@pytest.mark.parametrize(("name", "index"), [("g.(Intercept)", 0), ("x", 2)])
def test_profile_limits_are_those_of_exact_likelihood(name, index):
    fit = get_fit("quadrature")
    for limit in fit.confint("profile", parameters=name).iloc[0]:
        start = np.where(np.arange(3) == index, limit, get_parameters(fit))
        increase = minimize_exact_deviance(fit.model, start, index).fun - fit.deviance
        assert increase == pytest.approx(CHI_SQUARE_95, abs=0.01)


def test_profile_limits_use_expectation_propagation():
    fit = get_small_fit("expectation_propagation")
    for limit in fit.confint("profile", parameters="x").iloc[0]:
        constrained = convlab.fit(
            "y ~ 1 + offset(o) + (1 | g) + (1 | h)",
            SMALL.assign(o=limit * SMALL.x),
            family="binomial",
            quadrature="expectation_propagation",
        )
        assert constrained.deviance - fit.deviance == pytest.approx(CHI_SQUARE_95, abs=0.01)
        # The test could not tell the criteria apart if they agreed here.
        laplace = constrained.model.with_settings(quadrature=1)
        assert (
            abs(laplace.deviance(constrained.theta, constrained.fixef) - constrained.deviance)
            > 0.05
        )


@parametrize_method
def test_refit_and_bootstrap_keep_criterion(method):
    fit = get_fit(method)
    response = fit.simulate(2, seed=1).iloc[:, 1]
    options = {"family": "binomial", "quadrature": "accurate"}
    expected = convlab.fit(FORMULAS[method], PAIRS.assign(y=response), **options)
    refitted = fit.refit(response)
    assert refitted.integration_method == method and refitted.verdict.ok
    assert_allclose(get_parameters(refitted), get_parameters(expected), atol=2e-3)
    replicate = fit.bootstrap(2, seed=1, workers=1).estimates.iloc[1]
    assert_allclose(replicate[fit.fixef.index], expected.fixef, atol=2e-3)


def test_refit_of_default_laplace_fit_chooses_integration_again():
    rng = np.random.default_rng(0)
    fit = convlab.fit(
        PAIRS_FORMULA, PAIRS.assign(y=np.tile([0, 1], 60)[rng.permutation(120)]), family="binomial"
    )
    assert fit.integration_method == "laplace"
    refitted = fit.refit(PAIRS.y)
    assert refitted.integration_method == "quadrature"
    assert refitted.deviance == pytest.approx(get_fit("quadrature").deviance, abs=1e-5)


@parametrize_method
def test_random_effects_are_conditional_modes_and_enter_predictions(method):
    fit = get_fit(method)
    means = fit.predict(PAIRS)
    assert_allclose(means, fit.fitted, rtol=1e-9)
    for (group, effects), sd in zip(fit.ranef.items(), fit.theta, strict=True):
        scores = (PAIRS.y - means).groupby(PAIRS[group]).sum()
        assert_allclose(effects.iloc[:, 0], sd**2 * scores, atol=1e-6)


@parametrize_method
def test_marginal_means_use_estimates_and_covariance(method):
    fit = get_fit(method)
    means = fit.marginal_means("x", at={"x": [0, 1]}, scale="link", df="asymptotic")
    assert_allclose(means["estimate"], fit.fixef.cumsum())
    assert_allclose(means["se"], [fit.se.iloc[0], np.sqrt(fit.vcov.to_numpy().sum())])


@parametrize_method
def test_summary_and_report_name_method(method, tmp_path):
    fit, name = get_small_fit(method), method.replace("_", " ")
    assert name in str(fit.summary()).splitlines()[0] and "Laplace" not in str(fit.summary())
    assert json.loads(json.dumps(fit.to_dict()))["integration_method"] == method
    fit.report(tmp_path / "fit.html")
    html = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert name in html and "Laplace" not in html


@parametrize_method
def test_pickled_fit_keeps_criterion(method):
    fit = get_fit(method)
    restored = pickle.loads(pickle.dumps(fit))
    assert restored.integration_method == method and str(restored.summary()) == str(fit.summary())
    assert restored.model.deviance(fit.theta) == pytest.approx(fit.deviance, abs=1e-5)


@parametrize_method
def test_trace_ends_at_estimate(method):
    fit = get_fit(method)
    distances = np.abs(fit.trace.to_numpy() - [fit.deviance, *get_parameters(fit)]).max(axis=1)
    assert distances.min() < 1e-6


@parametrize_method
def test_default_prior_uses_accurate_fits(method):
    fit = get_small_fit(method)
    null_formula = FORMULAS[method].replace("x", "1")
    null = convlab.fit(null_formula, SMALL, family="binomial", quadrature="accurate")
    prior = convlab.bayes.prior(fit)
    assert null.integration_method == method
    assert prior.mean["(Intercept)"] == pytest.approx(null.fixef.iloc[0], abs=1e-6)
    assert convlab.bayes.mode(fit, prior=prior).converged


def test_compare_refits_laplace_fit_by_quadrature():
    full = get_fit("quadrature")
    with pytest.warns(convlab.ConvergenceWarning):
        reduced = convlab.fit("y ~ 1 + (1 | g)", PAIRS, family="binomial", quadrature=1)
    table = convlab.compare(reduced, full)
    expected = minimize_exact_deviance(reduced.model, [1.0, 0.0]).fun
    assert table["integration"].tolist() == ["quadrature"] * 2
    assert_allclose(table["deviance"], [expected, full.deviance], atol=1e-4)
    assert reduced.integration_method == "laplace"


def test_compare_refits_quadrature_fit_by_expectation_propagation():
    reduced, full = map(get_fit, FORMULAS)
    table = convlab.compare(reduced, full)
    expected = convlab.fit(
        PAIRS_FORMULA, PAIRS, family="binomial", quadrature="expectation_propagation"
    )
    assert table["integration"].tolist() == ["expectation_propagation"] * 2
    assert_allclose(table["deviance"], [expected.deviance, full.deviance], atol=1e-4)


def test_compare_keeps_common_laplace_criterion():
    formulas = CBPP[0].replace("period", "1"), CBPP[0]
    fits = [convlab.fit(formula, CBPP[1], family="binomial") for formula in formulas]
    table = convlab.compare(*fits)
    assert table["integration"].tolist() == ["laplace"] * 2
    assert_allclose(table["deviance"], [fit.deviance for fit in fits], atol=1e-6)


def test_unbalanced_poisson_fit_reaches_the_lower_of_two_minima():
    rng = np.random.default_rng(8)
    groups = np.r_[np.repeat([0, 1, 2], 1000), 3 + np.arange(100)]
    counts = rng.poisson(2 * np.exp(np.r_[0, 0, 0, rng.normal(0, 0.35, 100)][groups]))
    arguments = "y ~ 1 + (1 | g)", {"g": groups, "y": counts}
    fit = convlab.fit(*arguments, family="poisson")
    unguarded = convlab.fit(*arguments, family="poisson", optimizer=convlab.Newton(guard=False))
    lowest = min(fit.model.deviance([sd]) for sd in np.linspace(0, 0.6, 13))
    assert fit.deviance < lowest + 1e-6 < unguarded.deviance - 1
