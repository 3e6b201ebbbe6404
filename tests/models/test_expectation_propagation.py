"""Expectation propagation, against likelihoods that are integrated by brute force."""

import itertools
import pickle
from functools import cache

import numpy as np
import pytest
from scipy import special, stats

from convlab.models.diagnostics.verdict import assess_estimate
from convlab.models.estimate import Estimate
from convlab.models.fitting import run_optimizer
from convlab.models.likelihood.expectation_propagation import fixed_point, sampling
from convlab.models.likelihood.expectation_propagation.likelihood import (
    ExpectationPropagationLikelihood,
)
from convlab.models.model import Model
from convlab.optimizers.batch import take_members
from convlab.optimizers.hessian import compute_hessian
from convlab.optimizers.solver import minimize

ONE_FACTOR, CROSSED = "y ~ x + (1 | g)", "y ~ x + (1 | g) + (1 | h)"
INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": lambda eta: eta,
    "sqrt": np.square,
    "inverse": np.reciprocal,
}
# Family, link, and the parameters: the SDs of g and h, β, and the square root of any dispersion.
MODELS = {
    "logit": ("binomial", "logit", [3.0, 1.5, -1.0, 0.5]),
    "probit": ("binomial", "probit", [1.5, 0.5, 0.3, 0.5]),
    "cloglog": ("binomial", "cloglog", [1.5, 0.5, -1.0, 0.5]),
    "poisson": ("poisson", "log", [1.5, 0.5, -2.0, 0.5]),
    "negative_binomial": ("negative_binomial", "log", [1.5, 0.5, -1.0, 0.5, 0.8]),
    "gamma": ("gamma", "log", [1.0, 0.5, 0.0, 0.5, 1.2]),
    "gamma_inverse": ("gamma", "inverse", [0.6, 0.3, 3.0, 0.2, 0.5]),
    "gamma_identity": ("gamma", "identity", [0.8, 0.3, 4.0, 0.2, 0.4]),
    "poisson_sqrt": ("poisson", "sqrt", [0.4, 0.2, 2.5, 0.2]),
    "poisson_identity": ("poisson", "identity", [1.0, 0.4, 5.0, 0.2]),
}
UNLIMITED_RANGE = list(MODELS)[:6]


def simulate_data(family, link, parameters, level_count=30, row_count=4, second_level_count=2):
    rng, (g_sd, h_sd, intercept, slope, *root_dispersion) = np.random.default_rng(1), parameters
    g = np.repeat(np.arange(level_count), row_count)
    h, x = rng.integers(second_level_count, size=len(g)), rng.normal(size=len(g))
    effects = g_sd * rng.normal(size=level_count)[g] + h_sd * rng.normal(size=h.max() + 1)[h]
    mean = INVERSE_LINKS[link](intercept + slope * x + effects)
    for root in root_dispersion:
        mean = rng.gamma(root**-2, mean * root**2)
    if family == "binomial":
        mean = rng.binomial(1, mean)
    y = mean if family in ("binomial", "gamma") else rng.poisson(mean)
    return {"y": y, "x": x, "g": g, "h": h}


@np.errstate(all="ignore")
def compute_log_density(family, link, y, eta, dispersion):
    mean = INVERSE_LINKS[link](eta)
    if family == "binomial":
        return np.log(np.where(y, mean, 1 - mean))
    if family == "poisson":
        log_density = special.xlogy(y, mean) - mean - special.gammaln(y + 1)
    elif family == "gamma":
        log_density = stats.gamma.logpdf(y, 1 / dispersion, scale=mean * dispersion)
    else:
        log_density = stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * mean))
    return log_density if link == "log" else np.where(eta > 0, log_density, -np.inf)


def compute_exact_deviance(family, link, data, parameters):
    """Use the trapezoidal rule for each level of g, inside one for the two effects of h."""
    g_sd, h_sd, intercept, slope, *root_dispersion = parameters
    inner, outer = np.linspace(-6.5, 6.5, 221), np.linspace(-4.5, 4.5, 21 if h_sd else 2)
    eta = intercept + slope * data["x"] + g_sd * inner[:, None] + h_sd * outer[:, None, None]
    rows = compute_log_density(family, link, data["y"], eta, np.square(root_dispersion))
    rows = np.maximum(rows, -1e6)
    is_in_level = data["g"][:, None] == np.unique(data["g"])
    first, second = (rows @ (is_in_level * (data["h"] == level)[:, None]) for level in (0, 1))
    inner_weights, outer_weights = special.softmax(-(inner**2) / 2), -(outer**2) / 2
    outer_weights = special.log_softmax(outer_weights)
    products = np.einsum("aij,i,bij->abj", np.exp(first), inner_weights, np.exp(second))
    levels = np.log(products + 1e-300).sum(axis=2)
    return -2 * special.logsumexp(levels + outer_weights[:, None] + outer_weights)


def differentiate_numerically(function, parameters, step=1e-4):
    steps = step * np.eye(len(parameters))
    return np.array([function(parameters + s) - function(parameters - s) for s in steps]) / step / 2


def evaluate_parameters(likelihood, parameters, warm_start=None):
    return likelihood.evaluate(likelihood.convert_to_points(np.array(parameters)), warm_start)


def build_likelihood(formula, data, **options):
    return ExpectationPropagationLikelihood(Model(formula, data, **options).likelihood)


@cache
def fit_crossed_model(name):
    """Return the data, the model, the Laplace optimum and the solver's result for EP."""
    family, link, parameters = MODELS[name]
    data = simulate_data(family, link, parameters)
    model = Model(CROSSED, data, family=family, link=link)
    laplace = run_optimizer(model).estimate.evaluation
    likelihood = ExpectationPropagationLikelihood(model.likelihood)
    return data, model, laplace, minimize(likelihood, likelihood.evaluate(laplace.point, laplace))


def compute_exact_gradient(family, link, data, evaluation):
    """Return the gradient of the brute-force deviance, in the coordinates of `evaluation`."""
    likelihood, dimension = evaluation.likelihood, evaluation.gradient.shape[1]
    origin = take_members(evaluation, np.zeros(dimension, int), 1)
    parametrization = likelihood.parametrization
    points = parametrization.perturb_coordinate(
        origin, np.arange(dimension), np.full(dimension, 1e-5)
    )
    displacements = parametrization.compute_displacement(
        origin, likelihood.evaluate(points, origin)
    )
    parameters = np.vstack(
        [likelihood.convert_to_parameters(p) for p in (evaluation.point, points)]
    )
    if len(likelihood.random.terms) == 1:
        parameters = np.insert(parameters, 1, 0.0, axis=1)
    deviances = np.array([compute_exact_deviance(family, link, data, each) for each in parameters])
    return np.linalg.solve(displacements, deviances[1:] - deviances[0])


def convert_to_distance(gradient, evaluation):
    """Return the size of the Newton step for `gradient`, in standard errors."""
    eigenvalues, eigenvectors = np.linalg.eigh(
        compute_hessian(evaluation.likelihood, evaluation)[0]
    )
    return np.linalg.norm(gradient @ eigenvectors / np.sqrt(2 * np.abs(eigenvalues)))


@pytest.mark.parametrize("name", UNLIMITED_RANGE)
def test_deviance_is_exact_for_one_factor(name):
    family, link, parameters = MODELS[name]
    data, parameters = simulate_data(*MODELS[name]), [parameters[0], 0.0, *parameters[2:]]
    likelihood = build_likelihood(ONE_FACTOR, data, family=family, link=link)
    evaluation = evaluate_parameters(likelihood, np.delete(parameters, 1))
    expected = compute_exact_deviance(family, link, data, parameters)
    assert evaluation.value[0] == pytest.approx(expected, abs=evaluation.value_error[0])
    assert evaluation.value_error[0] < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_crossed_optimum_is_close_to_exact_optimum(name):
    """With two levels of h most rows share both effects, which is the worst case for stars."""
    data, _, _, result = fit_crossed_model(name)
    family, link, _ = MODELS[name]
    evaluation = result.evaluation
    parameters = evaluation.likelihood.convert_to_parameters(evaluation.point)[0]
    expected = compute_exact_deviance(family, link, data, parameters)
    assert result.is_converged[0]
    assert evaluation.value[0] == pytest.approx(expected, abs=0.3)
    error = compute_exact_gradient(family, link, data, evaluation) - evaluation.gradient[0]
    assert convert_to_distance(error, evaluation) < 0.25


@pytest.mark.parametrize("name", ["logit", "negative_binomial", "gamma", "poisson_identity"])
def test_gradient_matches_differences_with_slopes_weights_and_offset(name):
    family, link, (g_sd, h_sd, *others) = MODELS[name]
    data = simulate_data(*MODELS[name], level_count=15, second_level_count=8)
    data |= {"w": 1 + np.arange(60) % 3, "f": 1 + np.arange(60) % 2, "o": np.linspace(0, 0.3, 60)}
    formula = "y ~ x + offset(o) + (x | g) + (1 | h)"
    likelihood = build_likelihood(
        formula, data, family=family, link=link, weights="w", frequencies="f"
    )
    parameters = np.array([g_sd / 2, 0.2, 0.3, h_sd, *others])
    evaluation = evaluate_parameters(likelihood, parameters)
    expected = differentiate_numerically(
        lambda each: evaluate_parameters(likelihood, each, evaluation).value[0], parameters
    )
    gradient = likelihood.compute_parameter_gradient(evaluation, parameters)
    assert gradient == pytest.approx(expected, rel=1e-4, abs=5e-4)


def test_frequencies_and_trials_equal_repeated_rows():
    data = simulate_data(*MODELS["logit"])
    repeated = {name: np.repeat(column, 2) for name, column in data.items()}
    data["n"], parameters = np.full(120, 2), [4.0, -1.0, 0.5]
    likelihood = build_likelihood(ONE_FACTOR, repeated, family="binomial")
    expected = evaluate_parameters(likelihood, parameters).value
    for option in ("weights", "frequencies"):
        likelihood = build_likelihood(ONE_FACTOR, data, family="binomial", **{option: "n"})
        assert evaluate_parameters(likelihood, parameters).value == pytest.approx(
            expected, abs=1e-3
        )


@pytest.mark.parametrize("sds", [(0.0, 0.0), (0.0, 0.8), (2.0, 0.0)])
def test_gradient_at_zero_variance_is_limit_of_gradient(sds):
    data = simulate_data(*MODELS["logit"], second_level_count=20)
    likelihood = build_likelihood(CROSSED, data, family="binomial")
    singular, near = (
        evaluate_parameters(likelihood, [*np.maximum(sds, floor), -1.0, 0.5]) for floor in (0, 3e-3)
    )
    assert singular.point.singular_values.min() <= 1e-30
    assert singular.gradient == pytest.approx(near.gradient, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "parameters"),
    [("poisson", [1.0, 0.5, 19.0, 0.5]), ("gamma", [1.0, 0.5, 0.0, 0.5, 3e-4])],
)
def test_narrow_likelihood_agrees_with_laplace(family, parameters):
    model = Model(CROSSED, simulate_data(family, "log", parameters), family=family, link="log")
    laplace = evaluate_parameters(model.likelihood, parameters)
    evaluation = ExpectationPropagationLikelihood(model.likelihood).evaluate(laplace.point)
    assert evaluation.value == pytest.approx(laplace.value, abs=1e-3)
    assert convert_to_distance((evaluation.gradient - laplace.gradient)[0], laplace) < 1e-3


def test_result_does_not_depend_on_warm_start():
    _, _, laplace, result = fit_crossed_model("logit")
    likelihood, parameters = result.evaluation.likelihood, [1.0, 2.0, 0.0, 0.0]
    expected = evaluate_parameters(likelihood, parameters)
    for warm_start in (laplace, result.evaluation):
        evaluation = evaluate_parameters(likelihood, parameters, warm_start)
        assert evaluation.value == pytest.approx(expected.value, abs=expected.value_error[0])
        assert evaluation.gradient == pytest.approx(expected.gradient, abs=2e-3)


def test_batch_of_responses_equals_separate_evaluations_after_pickling():
    data = simulate_data(*MODELS["poisson"])
    responses = np.array([data["y"], data["y"][::-1]], float)
    likelihood = build_likelihood(CROSSED, data, family="poisson")
    parameters = MODELS["poisson"][2]
    evaluate_parameters(likelihood, parameters)
    batched = pickle.loads(pickle.dumps(likelihood.replace_design(likelihood.design, responses)))
    values = evaluate_parameters(batched, [parameters] * 2).value
    for response, value in zip(responses, values, strict=True):
        separate = build_likelihood(CROSSED, data | {"y": response}, family="poisson")
        assert value == pytest.approx(evaluate_parameters(separate, parameters).value[0], abs=1e-3)


def test_verdict_confirms_optimum():
    _, model, _, result = fit_crossed_model("logit")
    assert assess_estimate(Estimate(model, result.evaluation)).status in ("converged", "boundary")


@pytest.mark.parametrize(("limit", "value"), [("MAX_SWEEPS", 2), ("MAX_NODES_PER_ROW", 30)])
def test_deviance_is_infinite_beyond_work_limit(monkeypatch, limit, value):
    monkeypatch.setattr(fixed_point, limit, value)
    likelihood = build_likelihood(CROSSED, simulate_data(*MODELS["logit"]), family="binomial")
    values = evaluate_parameters(likelihood, [[6.0, 1.0, 0.0, 0.5], [0.0, 0.0, 0.0, 0.5]]).value
    assert np.isfinite(values).tolist() == [False, True]


def generate_estimates(likelihood, evaluation):
    estimates = likelihood.estimate_exact_gradients(evaluation, np.ones(1, bool))
    return ((each.gradient[0], each.error[0]) for each in estimates)


@pytest.mark.parametrize("name", ["logit", "poisson", "negative_binomial", "gamma_inverse"])
@pytest.mark.parametrize("is_laplace", [True, False])
def test_gradient_estimates_are_within_their_errors(name, is_laplace):
    data, _, laplace, result = fit_crossed_model(name)
    evaluation = laplace if is_laplace else result.evaluation
    expected = compute_exact_gradient(*MODELS[name][:2], data, evaluation)
    estimates = generate_estimates(result.evaluation.likelihood, evaluation)
    for gradient, error in itertools.islice(estimates, 3):
        bound = convert_to_distance(error, evaluation)
        assert convert_to_distance(gradient - expected, evaluation) < bound + 0.02
    assert bound < 0.3


def test_first_estimate_detects_error_shared_by_laplace_and_row_wise_method():
    data = simulate_data("binomial", "logit", [4.0, 0.0, 0.0, 0.5], level_count=300, row_count=5)
    model = Model(ONE_FACTOR, data, family="binomial")
    laplace = run_optimizer(model).estimate.evaluation
    likelihood = ExpectationPropagationLikelihood(model.likelihood)
    gradient, _ = next(generate_estimates(likelihood, laplace))
    expected = compute_exact_gradient("binomial", "logit", data, laplace)
    assert convert_to_distance(expected, laplace) > 0.5
    assert convert_to_distance(gradient - expected, laplace) < 0.02


def test_adequate_laplace_fit_is_confirmed_without_fixed_point(monkeypatch):
    data = simulate_data("poisson", "log", [0.5, 0.3, 2.0, 0.3], 40, 10, second_level_count=12)
    model = Model(CROSSED, data, family="poisson")
    laplace = run_optimizer(model).estimate.evaluation
    monkeypatch.setattr(fixed_point, "MAX_SWEEPS", 0)
    estimates = generate_estimates(ExpectationPropagationLikelihood(model.likelihood), laplace)
    assert sum(convert_to_distance(each, laplace) for each in next(estimates)) < 0.05


def test_sampling_is_reproducible_and_ends_at_work_limit(monkeypatch):
    evaluation = fit_crossed_model("poisson")[3].evaluation
    monkeypatch.setattr(sampling, "MAX_ROW_EVALUATIONS", 1_500_000)
    first, second = (list(generate_estimates(evaluation.likelihood, evaluation)) for _ in range(2))
    assert 2 <= len(first) <= 5
    assert np.array_equal(first, second)


def test_deviance_is_exact_for_one_factor_with_slope():
    data = simulate_data(*MODELS["logit"], level_count=12)
    likelihood = build_likelihood("y ~ x + (x | g)", data, family="binomial")
    evaluation = evaluate_parameters(likelihood, [2.0, 0.5, 1.5, -1.0, 0.5])
    first, second = np.mgrid[-6:6:61j, -6:6:61j].reshape(2, -1, 1)
    eta = -1.0 + 2.0 * first + (0.5 + 0.5 * first + 1.5 * second) * data["x"]
    rows = special.log_expit((2 * data["y"] - 1) * eta)
    log_weights = special.log_softmax(-(first**2 + second**2) / 2)
    levels = special.logsumexp(rows.reshape(-1, 12, 4).sum(axis=2) + log_weights, axis=0)
    assert evaluation.value[0] == pytest.approx(-2 * levels.sum(), abs=evaluation.value_error[0])


@pytest.mark.parametrize("sd", [15.0, 30.0])
def test_deviance_is_exact_at_very_large_sd_from_cold_start(sd):
    data = simulate_data("binomial", "logit", [6.0, 0.0, 0.0, 0.5], level_count=10)
    likelihood = build_likelihood(ONE_FACTOR, data, family="binomial")
    evaluation = evaluate_parameters(likelihood, [sd, 0.0, 0.5])
    grid = np.linspace(-7, 7, 2001)[:, None]
    rows = special.log_expit((2 * data["y"] - 1) * (sd * grid + 0.5 * data["x"]))
    log_weights = special.log_softmax(-(grid**2) / 2)
    levels = special.logsumexp(rows.reshape(-1, 10, 4).sum(axis=2) + log_weights, axis=0)
    assert evaluation.value[0] == pytest.approx(-2 * levels.sum(), abs=evaluation.value_error[0])
