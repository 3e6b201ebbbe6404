"""Statuses under separation within levels, at extreme scales, and with several minima in β."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import convlab
from convlab.convergence.assessment import assess_convergence
from convlab.models.diagnostics.degeneracy import MixedModelAnalysis
from convlab.models.fixed_theta import descend_to_profiled_minimum, find_witness, minimize_at_theta
from convlab.models.likelihood.modes import ConditionalModeSolver
from convlab.models.likelihood.nested_quadrature.likelihood import AccurateQuadratureLikelihood
from convlab.models.warm_start import prepare_start
from convlab.optimizers.solver import SolverSettings, minimize

pytestmark = pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
SEPARATED = "The data are separated within levels: together with x, the random effects of 'g'"


def simulate_clusters(seed, cluster_count, cluster_size):
    """Return a generator, and a table with a row-level `x`, an `arm` and a standard normal `b`."""
    rng, g = np.random.default_rng(seed), np.arange(cluster_count).repeat(cluster_size)
    x, b = rng.normal(size=len(g)), rng.normal(size=cluster_count)[g]
    return rng, pd.DataFrame({"g": g, "arm": g % 2, "x": x, "b": b})


def simulate_binary(seed, cluster_count, cluster_size, intercept, slope, sd):
    rng, data = simulate_clusters(seed, cluster_count, cluster_size)
    eta = intercept + slope * data.x + sd * data.b
    return data.assign(y=rng.random(len(data)) < special.expit(eta))


def fit_laplace(formula, data, family="binomial", **options):
    return convlab.fit(formula, data, family=family, quadrature=1, **options)


def compare_limit_with_finite_optimum(data):
    """Return the lowest exact deviance of the threshold model, minus that for SDs up to 20."""
    x, y = (data[name].to_numpy().reshape(data.g.nunique(), -1) for name in "xy")
    grid = np.linspace(-6, 6, 401)
    log_weights = special.log_softmax(-(grid**2) / 2)

    def compute_limit(beta):
        thresholds = -beta[0] - beta[1] * x
        lower, upper = np.where(y, thresholds, -40).max(1), np.where(y, 40, thresholds).min(1)
        return -2 * np.log(np.maximum(special.ndtr(upper) - special.ndtr(lower), 1e-300)).sum()

    def compute_finite(parameters):
        eta = (parameters[0] + parameters[1] * x)[..., None] + parameters[2] * grid
        log_densities = special.log_expit((2 * y - 1)[..., None] * eta).sum(axis=1)
        return -2 * special.logsumexp(log_densities + log_weights, axis=1).sum()

    limit = min(optimize.minimize(compute_limit, [0, s], method="Nelder-Mead").fun for s in (-1, 1))
    bounds = [(None, None), (None, None), (0, 20)]
    return limit - optimize.minimize(compute_finite, [0, 1, 2], bounds=bounds).fun


@pytest.mark.parametrize(
    ("seed", "design", "has_optimum"),
    [
        (5, (100, 2, -4, 0.5, 1), True),
        (10, (30, 2, 0, 2, 5), True),
        (13, (15, 6, 0, 6, 6), True),
        (3, (30, 2, 0, 2, 5), False),
        (1, (15, 6, 0, 6, 6), False),
    ],
)
def test_separable_levels_have_no_optimum_only_if_the_limit_is_best(seed, design, has_optimum):
    data = simulate_binary(seed, *design)
    assert (compare_limit_with_finite_optimum(data) > 0) == has_optimum
    fit = fit_laplace("y ~ x + (1 | g)", data)
    assert ((fit.linear_predictor > 0) == data.y).all()

    accurate = AccurateQuadratureLikelihood(fit.model.likelihood)
    end = minimize(accurate, prepare_start(accurate, None)).evaluation
    (assessment,), _ = assess_convergence(accurate, end, analysis=MixedModelAnalysis(accurate))
    for cause in (fit.verdict.cause, assessment.cause):
        assert cause is None if has_optimum else cause.startswith(SEPARATED)


def test_separation_by_several_random_coefficients():
    rng, data = simulate_clusters(0, 12, 10)
    data["y"] = rng.choice([-1, 1], 12)[data.g] * (data.x - 0.7 * data.b) > 0
    verdict = fit_laplace("y ~ x + (x | g)", data).verdict
    assert verdict.status == "no_optimum" and verdict.cause.startswith(SEPARATED)


def test_separation_by_a_random_slope_that_is_zero_in_some_rows():
    rng, data = simulate_clusters(0, 12, 8)
    data["treated"] = np.arange(96) % 2
    data["y"] = np.where(data.treated, data.b > 0, rng.random(96) < 0.5)
    verdict = fit_laplace("y ~ treated + (0 + treated | g)", data).verdict
    assert verdict.status == "no_optimum" and "wherever treated is not zero" in verdict.cause


@pytest.mark.parametrize("seed", [2, 3])
@pytest.mark.parametrize("term", ["(1 | g)", "(x | g)"])
def test_ordinary_pairs_have_an_optimum(term, seed):
    """An intercept and a slope separate any pair."""
    data = simulate_binary(seed, 100, 2, -2.0, 0.5, 1.0)
    assert fit_laplace(f"y ~ x + {term}", data).verdict.status != "no_optimum"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("weight", [1, 1e4])
def test_poisson_with_extreme_information_matches_group_level_estimate(weight, seed):
    """Each group's rate is known almost exactly, so the SD is that of the log rates."""
    rng, data = simulate_clusters(seed, 8, 8)
    data["exposure"], data["w"] = 10 ** rng.uniform(0, 11, 64), weight * rng.uniform(0.1, 1, 64)
    data["y"] = rng.poisson(data.exposure * np.exp(data.b - 2))
    formula = "y ~ 1 + offset(log(exposure)) + (1 | g)"
    fit = fit_laplace(formula, data, "poisson", weights="w")
    assert fit.verdict.status == "converged"
    assert fit.theta.iloc[0] == pytest.approx(data.b.std(ddof=0), rel=1e-3)


@pytest.mark.parametrize("shape", [1e4, 1e7, 1e10])
@pytest.mark.parametrize("link", ["log", "inverse", "identity"])
def test_gamma_with_huge_shape_matches_group_level_estimate(link, shape):
    rng, data = simulate_clusters(0, 8, 8)
    eta = 8 + data.b + 0.3 * data.x
    mean = {"log": np.exp(eta), "inverse": 1 / eta, "identity": eta}[link]
    fit = fit_laplace(
        "y ~ x + (1 | g)", data.assign(y=rng.gamma(shape, mean / shape)), "gamma", link=link
    )
    assert fit.verdict.status == "converged"
    assert fit.theta.iloc[0] == pytest.approx(data.b.std(ddof=0), rel=0.05)
    assert fit.dispersion * shape == pytest.approx(1, rel=0.5)


def test_vanishing_mode_ends_the_search_early(monkeypatch):
    rng, data = simulate_clusters(10, 8, 8)
    data["y"] = rng.gamma(0.7, np.exp(data.b))
    calls, evaluate = [], ConditionalModeSolver._evaluate
    monkeypatch.setattr(
        ConditionalModeSolver, "_evaluate", lambda *args: calls.append(0) or evaluate(*args)
    )
    verdict = fit_laplace("y ~ x + arm + (1 | g)", data, "gamma", link="identity").verdict
    assert verdict.status == "no_optimum" and "falls without bound" in verdict.cause
    assert len(calls) < 3000


def build_cloglog_model(seed):
    rng, data = simulate_clusters(seed, 20, 10)
    data["y"] = rng.random(200) < -np.expm1(-np.exp(0.7 * data.x + 8 * data.b - 3))
    return convlab.Model("y ~ x + arm + (1 | g)", data, family="binomial", link="cloglog")


@pytest.mark.parametrize("seed", [6, 7, 8])
def test_minimum_agrees_with_the_deviance_of_its_theta(seed):
    """At these seeds the first minimum is not the lowest in β."""
    likelihood = build_cloglog_model(seed).likelihood
    first = minimize(likelihood, prepare_start(likelihood, None))
    end = descend_to_profiled_minimum(first, SolverSettings()).evaluation
    assert end.value[0] < first.evaluation.value[0] - 0.1
    theta = likelihood.random.extract_theta(end.point)[0]
    assert minimize_at_theta(likelihood, theta, None, None).value == pytest.approx(end.value)


def test_witness_is_lower_than_its_estimate():
    model = convlab.Model("Yield ~ 1 + (1 | Batch)", convlab.datasets.load("Dyestuff"))
    theta, deviance = np.array([0.5]), model.deviance([0.5])
    assert find_witness(model.likelihood, theta, deviance, np.array([0.85])) == [0.85]
    shortened = find_witness(model.likelihood, theta, deviance, np.array([3.0]))
    assert model.deviance([3.0]) > deviance > model.deviance(shortened)
    assert find_witness(model.likelihood, theta, deviance, np.array([0.1])) is None


def test_identity_link_with_mode_on_the_bound_matches_direct_integration():
    """The first group has no events, so its conditional mode is where its mean is zero."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(10), 3)
    y = rng.poisson(np.r_[0, rng.uniform(1, 8, 9)][g])
    fit = convlab.fit("y ~ 1 + (1 | g)", {"g": g, "y": y}, family="poisson", link="identity")
    means, weights = np.polynomial.legendre.leggauss(200)
    means, weights = 20 * (means + 1), 20 * weights
    likelihoods = stats.poisson.pmf(y.reshape(10, 3, 1), means).prod(axis=1)

    def compute_deviance(parameters):
        return -2 * np.log(likelihoods @ (weights * stats.norm.pdf(means, *parameters))).sum()

    expected = optimize.minimize(compute_deviance, [4.0, 2.0], method="Nelder-Mead")
    assert fit.verdict.ok
    assert [*fit.fixef, *fit.theta] == pytest.approx(expected.x, abs=1e-3)
    assert fit.deviance == pytest.approx(expected.fun, abs=1e-5)
    # Away from the bound, a mode m solves Σy/m − 3 = (m − β)/σ².
    modes, variance = fit.fitted.to_numpy()[::3], fit.theta.iloc[0] ** 2
    residuals = y.reshape(10, 3).sum(axis=1) / modes - 3 - (modes - fit.fixef.iloc[0]) / variance
    assert modes[0] < 0.01 and np.abs(residuals[1:]).max() < 0.01


def test_negative_information_at_the_bound_gives_a_finite_accurate_deviance():
    """A zero count has negative information under the negative binomial's identity link."""
    data = {"g": np.repeat(np.arange(4), 3), "y": [0, 0, 0, 1, 4, 2, 7, 3, 5, 0, 2, 1]}
    options = {"family": "negative_binomial", "link": "identity", "quadrature": "accurate"}
    means, weights = np.polynomial.legendre.leggauss(200)
    means, weights = 10 * (means + 1), 10 * weights
    rows = stats.nbinom.pmf(np.reshape(data["y"], (4, 3, 1)), 2, 2 / (2 + means))
    expected = -2 * np.log(rows.prod(axis=1) @ (weights * stats.norm.pdf(means, 2, 2))).sum()
    model = convlab.Model("y ~ 1 + (1 | g)", data, **options)
    assert model.deviance([2.0], [2.0], 0.5) == pytest.approx(expected, abs=1e-5)
