"""`AccurateQuadratureLikelihood` against brute-force integration of SciPy's densities."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import convlab
from convlab.errors import ConvlabError
from convlab.models.diagnostics.verdict import assess_estimate
from convlab.models.estimate import Estimate
from convlab.models.fitting import run_optimizer
from convlab.models.likelihood.nested_quadrature import (
    AccurateQuadratureLikelihood,
    grid,
    supports_accurate_quadrature,
)
from convlab.models.model import Model
from convlab.optimizers.solver import minimize

INTERCEPT, SLOPE, NESTED = "y ~ x + (1 | g)", "y ~ x + (x | g)", "y ~ x + (1 | g) + (1 | h)"
INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": lambda eta: np.where(eta > 0, eta, np.nan),
    "inverse": lambda eta: np.where(eta > 0, 1 / eta, np.nan),
    "sqrt": lambda eta: np.where(eta > 0, eta**2, np.nan),
}
DISPERSION = 0.4


def build_distribution(family, mean):
    if family == "binomial":
        return stats.bernoulli(mean)
    if family == "poisson":
        return stats.poisson(mean)
    if family == "gamma":
        return stats.gamma(1 / DISPERSION, scale=mean * DISPERSION)
    return stats.nbinom(1 / DISPERSION, 1 / (1 + DISPERSION * mean))


def simulate_data(
    family="binomial", link="logit", intercept=-1.0, sd=1.0, level_count=12, level_size=3, seed=0
):
    """Levels `g` in shuffled rows, nested in `h`. `row` is a level for each row."""
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.arange(level_count).repeat(level_size))
    x = rng.uniform(-1, 1, len(g))
    eta = intercept + 0.3 * x + sd * rng.normal(size=level_count)[g]
    y = build_distribution(family, INVERSE_LINKS[link](eta)).rvs(random_state=rng)
    return pd.DataFrame({"y": y, "x": x, "g": g, "h": g % 4, "row": np.arange(len(g))})


@np.errstate(all="ignore")
def integrate_on_grid(data, family, link, fixef, axes, node_count):
    """Return −2 log L. `axes` holds a grouping column and the rows' loadings, outermost first."""
    nodes = np.linspace(-7, 7, node_count)
    log_weights = -(nodes**2) / 2 - special.logsumexp(-(nodes**2) / 2)
    eta, y = fixef[0] + fixef[1] * data.x.to_numpy(), data.y.to_numpy()
    for _, loadings in reversed(axes):
        eta = eta + np.multiply.outer(nodes, np.ones(eta.shape) * np.asarray(loadings))
    distribution = build_distribution(family, INVERSE_LINKS[link](eta))
    terms = distribution.logpdf(y) if family == "gamma" else distribution.logpmf(y)
    terms, rows = np.fmax(terms, -1e300) * np.asarray(data.get("w", 1.0)), data
    for group, _ in reversed(axes):
        terms = terms @ (rows[group].to_numpy()[:, None] == np.unique(rows[group]))
        terms = special.logsumexp(terms + log_weights[:, None], axis=-2)
        rows = rows.groupby(group, as_index=False).first()
    return -2 * terms.sum()


def build_likelihood(formula, data, family="binomial", link=None, **options):
    model = Model(formula, data, family=family, link=link, **options)
    return AccurateQuadratureLikelihood(model.likelihood)


def evaluate_parameters(likelihood, parameters):
    return likelihood.evaluate(likelihood.convert_to_points(np.array(parameters, float)))


def assert_gradient_matches_differences(likelihood, parameters, tolerance=2e-4):
    parameters = np.array(parameters, float)
    evaluation = evaluate_parameters(likelihood, parameters)
    scales, step = likelihood.compute_parameter_scales(evaluation), 1e-3
    values = [
        evaluate_parameters(likelihood, parameters + multiple * step * np.diag(scales)).value
        for multiple in (-2, -1, 1, 2)
    ]
    expected = np.array([1, -8, 8, -1]) @ values / (12 * step)
    gradient = likelihood.compute_parameter_gradient(evaluation, parameters)
    assert scales * gradient == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("family", "link", "intercept", "sd"),
    [
        ("binomial", "logit", -3.0, 1.0),
        ("binomial", "logit", 0.0, 6.0),
        ("binomial", "probit", -1.0, 3.0),
        ("binomial", "cloglog", -1.0, 3.0),
        ("poisson", "log", -1.0, 2.0),
        ("poisson", "sqrt", 3.0, 0.5),
        ("negative_binomial", "log", 0.0, 1.5),
        ("gamma", "log", 0.0, 1.0),
        ("gamma", "identity", 3.0, 0.7),
    ],
)
def test_random_intercept_matches_grid(family, link, intercept, sd):
    data = simulate_data(family, link, intercept, sd)
    likelihood = build_likelihood(INTERCEPT, data, family, link)
    parameters = [sd, intercept, 0.3, *[DISPERSION**0.5] * likelihood.family.has_dispersion]
    expected = integrate_on_grid(data, family, link, [intercept, 0.3], [("g", sd)], 2001)
    assert evaluate_parameters(likelihood, parameters).value == pytest.approx([expected], abs=1e-6)
    assert_gradient_matches_differences(likelihood, parameters)


@pytest.mark.parametrize(
    ("formula", "theta", "axes", "node_count"),
    [
        (SLOPE, [3, -1, 2], [("g", "2 * x"), ("g", "3 - x")], 101),
        ("y ~ x + (x || g)", [2, 1], [("g", "x"), ("g", "2")], 71),
        (NESTED, [4, 2], [("h", "2"), ("g", "4")], 101),
        (
            "y ~ x + (1 | g) + (x | h)",
            [1, 0.8, 0.3, 0.5],
            [("h", "0.5 * x"), ("h", "0.8 + 0.3 * x"), ("g", "1")],
            29,
        ),
        (NESTED + " + (1 | row)", [1, 0.7, 0.5], [("h", "0.5"), ("g", "0.7"), ("row", "1")], 29),
    ],
)
def test_multiple_axes_match_grid(formula, theta, axes, node_count):
    data = simulate_data(sd=2.0)
    likelihood = build_likelihood(formula, data)
    axes = [(group, data.eval(expression)) for group, expression in axes]
    expected = integrate_on_grid(data, "binomial", "logit", [-1, 0.3], axes, node_count)
    evaluation = evaluate_parameters(likelihood, [*theta, -1, 0.3])
    assert abs(evaluation.value - expected) < evaluation.value_error < 1e-3
    assert_gradient_matches_differences(likelihood, [*theta, -1, 0.3], tolerance=2e-3)


@pytest.mark.parametrize(
    ("family", "link", "dispersion"),
    [("poisson", "identity", 1.0), ("gamma", "inverse", DISPERSION), ("gamma", "inverse", 2.0)],
)
def test_integrand_that_ends_at_link_bound(family, link, dispersion):
    """At η = 0 these integrands have a jump, a kink or an infinite derivative."""
    data = simulate_data(family, link, intercept=2.5, sd=0.5)
    likelihood = build_likelihood(INTERCEPT, data, family, link)

    def compute_integrand(effect, x, y):
        mean = INVERSE_LINKS[link](2.5 + 0.3 * x + effect[..., None])
        if family == "poisson":
            densities = stats.poisson.pmf(y, mean)
        else:
            densities = stats.gamma.pdf(y, 1 / dispersion, scale=mean * dispersion)
        return densities.prod(axis=-1) * stats.norm.pdf(effect, scale=0.8)

    expected = 0.0
    for _, rows in data.groupby("g"):
        integrand = partial(compute_integrand, x=rows.x.to_numpy(), y=rows.y.to_numpy())
        lower = -2.5 - 0.3 * rows.x.min()
        expected -= 2 * np.log(integrate.tanhsinh(integrand, lower, 8, minlevel=5).integral)
    parameters = [0.8, 2.5, 0.3, *[dispersion**0.5] * likelihood.family.has_dispersion]
    assert evaluate_parameters(likelihood, parameters).value == pytest.approx([expected], abs=1e-6)
    assert_gradient_matches_differences(likelihood, parameters)


@pytest.mark.parametrize(
    ("formula", "theta"), [(NESTED, [0.5, 0.4]), (NESTED, [1e-3, 0.8]), (SLOPE, [0.7, 0.1, 0.3])]
)
def test_gradient_with_link_bound_on_two_axes(formula, theta):
    data = simulate_data("gamma", "inverse", intercept=2.5, sd=0.5)
    likelihood = build_likelihood(formula, data, "gamma", "inverse")
    assert_gradient_matches_differences(likelihood, [*theta, 2.5, 0.3, 0.6], tolerance=2e-3)


def test_weights_and_offset_match_grid():
    data = simulate_data("poisson", "log").assign(w=np.linspace(0.5, 3, 36))
    likelihood = build_likelihood("y ~ 1 + offset(x) + (1 | g)", data, "poisson", weights="w")
    expected = integrate_on_grid(data, "poisson", "log", [-1, 1], [("g", 1.5)], 501)
    assert evaluate_parameters(likelihood, [1.5, -1]).value == pytest.approx([expected], abs=1e-6)


def test_binomial_counts_match_single_trials():
    data = simulate_data(level_size=8).assign(x=lambda rows: rows.x.round())
    counts = data.groupby(["g", "x"], as_index=False).y.agg(s="sum", n="size")
    likelihood = build_likelihood("cbind(s, n - s) ~ x + (1 | g)", counts)
    expected = integrate_on_grid(data, "binomial", "logit", [-1, 0.3], [("g", 3.0)], 501)
    expected -= 2 * np.log(special.comb(counts.n, counts.s)).sum()
    evaluation = evaluate_parameters(likelihood, [3, -1, 0.3])
    assert evaluation.value == pytest.approx([expected], abs=1e-6)


def test_frequencies_match_repeated_rows():
    data = simulate_data("negative_binomial", "log").assign(count=lambda rows: 1 + rows.row % 3)
    weighted = build_likelihood(NESTED, data, "negative_binomial", frequencies="count")
    repeated = build_likelihood(
        NESTED, data.loc[data.index.repeat(data["count"])], "negative_binomial"
    )
    actual, expected = (
        evaluate_parameters(each, [1, 0.5, -1, 0.3, 0.6]) for each in (weighted, repeated)
    )
    assert actual.value == pytest.approx(expected.value, abs=1e-6)
    assert actual.covariance_gradient == pytest.approx(expected.covariance_gradient, abs=1e-5)


def test_huge_sd_matches_grid():
    data = simulate_data(sd=20.0)
    expected = integrate_on_grid(data, "binomial", "logit", [-20, 3], [("g", 637.0)], 20_001)
    evaluation = evaluate_parameters(build_likelihood(INTERCEPT, data), [637, -20, 3])
    assert evaluation.value == pytest.approx([expected], abs=1e-6)


def test_value_is_infinite_beyond_work_limit():
    likelihood = build_likelihood(NESTED, simulate_data(sd=20.0, level_count=8, level_size=2))
    assert evaluate_parameters(likelihood, [1e6, 1e6, -20, 3]).value == np.inf


@pytest.mark.parametrize("formula", [INTERCEPT, "y ~ x + (1 | row) + (1 | g)"])
def test_huge_counts_match_laplace(formula):
    """With counts of 1e9 the integrand is Gaussian to 9 digits."""
    data = simulate_data("negative_binomial" if "row" in formula else "poisson", "log", 20.0)
    model = Model(formula, data, family="poisson")
    laplace = run_optimizer(model).estimate.evaluation
    evaluation = AccurateQuadratureLikelihood(model.likelihood).evaluate(laplace.point, laplace)
    assert evaluation.value == pytest.approx(laplace.value, abs=1e-5)
    assert evaluation.gradient == pytest.approx(laplace.gradient, abs=1e-4)


@pytest.mark.parametrize(
    ("formula", "theta"), [(INTERCEPT, [0]), (SLOPE, [2, 1, 0]), (NESTED, [0, 2]), (NESTED, [2, 0])]
)
def test_gradient_at_singular_covariance(formula, theta):
    likelihood = build_likelihood(formula, simulate_data(sd=2.0))
    evaluation = evaluate_parameters(likelihood, [*theta, -1, 0.3])
    point, step = evaluation.point, 1e-3
    index = point.singular_values[0].argmin()
    values = []
    for variance in step, 2 * step:
        singular_values = point.singular_values.copy()
        singular_values[0, index] = variance**0.5
        values.append(likelihood.evaluate(point._replace(singular_values=singular_values)).value)
    expected = (4 * values[0] - values[1] - 3 * evaluation.value) / (2 * step)
    assert evaluation.covariance_gradient[:, index, index] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "logit"), ("poisson", "log"), ("gamma", "log")]
)
def test_batch_of_responses_matches_single_responses(family, link):
    data = simulate_data(family, link)
    responses = np.array([np.roll(data.y, shift) for shift in range(3)], float)
    likelihood = build_likelihood(NESTED, data, family, link)
    batch = pickle.loads(pickle.dumps(likelihood.replace_design(likelihood.design, responses)))
    parameters = np.array([[1, 0.5, -1, 0.3, 0.8], [2, 0.1, 0, 0, 0.9], [0.3, 1, -1, 1, 0.8]])
    parameters = parameters[:, : len(likelihood.parameter_names)]
    evaluation = evaluate_parameters(batch, parameters)
    for index in range(3):
        single = batch.replace_design(batch.select_design(index))
        expected = evaluate_parameters(single, parameters[index])
        assert evaluation.value[index] == pytest.approx(expected.value[0], abs=1e-6)
        gradient = evaluation.covariance_gradient[index]
        assert gradient == pytest.approx(expected.covariance_gradient[0], abs=1e-5)


@pytest.mark.parametrize(
    ("terms", "theta", "level_size"),
    [
        ("(1 | g)", [1.5], 6000),  # several blocks of rows, and a product that would overflow
        ("(1 | g)", [40.0], 4),
        ("(x | g)", [2, -0.5, 1], 5),
        ("(x | g)", [1, 0.5, 0], 400),
        ("(x + I(x^2) | g)", [1, 0.3, 0.2, 0.6, -0.2, 0.4], 3),
    ],
)
@pytest.mark.parametrize("response", ["binary", "trials", "counts"])
def test_grid_rule_matches_recursion(terms, theta, level_size, response, monkeypatch):
    family, link = ("poisson", "log") if response == "counts" else ("binomial", "logit")
    data = simulate_data(family, link, level_count=3, level_size=level_size)
    data = data.assign(successes=data.y + data.row % 3, failures=data.row % 4, w=1 + data.x / 2)
    if response == "trials":
        formula = f"cbind(successes, failures) ~ x + {terms}"
        likelihood = build_likelihood(formula, data.query("successes + failures > 0"), weights="w")
    else:
        likelihood = build_likelihood(f"y ~ x + {terms}", data, family)
    actual = evaluate_parameters(likelihood, [*theta, -1, 0.3])
    monkeypatch.setattr(type(likelihood.family), "has_canonical_rows", lambda *_: False)
    monkeypatch.setattr(grid, "sum_grids", None)
    expected = evaluate_parameters(likelihood, [*theta, -1, 0.3])
    assert abs(actual.value - expected.value) < actual.value_error < 1e-5
    assert actual.gradient == pytest.approx(expected.gradient, rel=1e-6, abs=1e-5)


def test_toenail_optimum():
    """The Laplace approximation gives an SD of 4.57."""
    data = convlab.datasets.load("toenail")
    model = Model("outcome ~ treatment * time + (1 | patientID)", data, family="binomial")
    laplace = run_optimizer(model).estimate.evaluation
    model.likelihood = likelihood = AccurateQuadratureLikelihood(model.likelihood)
    result = minimize(likelihood, likelihood.evaluate(laplace.point, laplace))
    parameters = likelihood.convert_to_parameters(result.evaluation.point)[0]
    assert parameters[:2] == pytest.approx([4.007, -1.618], abs=1e-3)
    estimate = Estimate(model, result.evaluation, result.hessian)
    assert assess_estimate(estimate).status == "converged"


@pytest.mark.parametrize("formula", [INTERCEPT, SLOPE, NESTED])
@pytest.mark.parametrize(("level_size", "sd"), [(2, 1.0), (4, 4.0), (40, 1.0)])
def test_estimated_gradient_errors_are_conservative(formula, level_size, sd):
    data = simulate_data(sd=sd, level_count=24, level_size=level_size)
    model = Model(formula, data, family="binomial")
    theta = [sd, 0.2, 0.5][: len(model.theta_names)]
    laplace = evaluate_parameters(model.likelihood, [*theta, -1, 0.3])
    likelihood = AccurateQuadratureLikelihood(model.likelihood)
    expected = likelihood.evaluate(laplace.point, laplace).gradient[0]
    covariance = np.linalg.inv(model.likelihood.compute_information(laplace)[0]) / 2
    for *_, (gradient,), (error,), _ in likelihood.estimate_exact_gradients(
        laplace, np.ones(1, bool)
    ):
        difference = gradient - expected
        assert difference @ covariance @ difference <= error @ covariance @ error
    assert error @ covariance @ error < 1e-3**2


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x | g)", True),
        ("(1 | h) + (1 | row) + (1 | g)", True),
        ("(1 | g) + (0 + x | same)", True),
        ("(1 | g) + (1 | crossed)", False),
        ("(1 | row) + (1 | g) + (1 | crossed)", False),
        ("(x | g) + (x | h)", False),
    ],
)
def test_nesting_is_detected_from_codes(terms, expected):
    data = simulate_data().assign(same=lambda d: 20 - d.g, crossed=lambda d: d.row % 5)
    model = Model(f"y ~ x + {terms}", data, family="binomial")
    assert supports_accurate_quadrature(model.design) == expected
    if not expected:
        with pytest.raises(ConvlabError, match="nested grouping factors"):
            AccurateQuadratureLikelihood(model.likelihood)
