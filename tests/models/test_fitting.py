"""Every optimizer through `convlab.fit`, against optima found without convlab's solver."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import convlab
from convlab import ConvergenceWarning, ConvlabError, Newton
from convlab.models.deviance_function import DevianceFunction
from convlab.models.fitting import OPTIMIZERS, run_optimizer
from convlab.optimizers import Outcome

# Deviances from lme4 2.0-6 (Gaussian) and glmmTMB 1.1.14, by optima.R.
MODELS = {
    "slopes": ("sleepstudy", "Reaction ~ Days + (Days | Subject)", {}, 1743.628272),
    "crossed_ml": (
        "Penicillin",
        "diameter ~ 1 + (1 | plate) + (1 | sample)",
        {"reml": False},
        332.1883487,
    ),
    "singular": ("Dyestuff2", "Yield ~ 1 + (1 | Batch)", {}, 161.8282778),
    "ill_conditioned": ("Sitka89", "size ~ Time * treat + (Time | tree)", {}, -362.7478006),
    "binomial": (
        "cbpp",
        "cbind(incidence, size - incidence) ~ period + (1 | herd)",
        {"family": "binomial"},
        184.0525637,
    ),
    "poisson": ("cbpp", "incidence ~ 1 + (1 | herd)", {"family": "poisson"}, 240.0397995),
    "negative_binomial": (
        "grouseticks",
        "TICKS ~ 1 + (1 | LOCATION)",
        {"family": "negative_binomial"},
        1983.6877626,
    ),
    "gamma": (
        "sleepstudy",
        "Reaction ~ Days + (1 | Subject)",
        {"family": "gamma", "link": "log"},
        1767.1566734,
    ),
}
BADLY_SCALED = ("ill_conditioned", "gamma")
parametrize_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
parametrize_model = pytest.mark.parametrize("model", ["slopes", "binomial"])


@cache
def load_arguments(model):
    table, formula, options, _ = MODELS[model]
    return formula, convlab.datasets.load(table), options


def fit_model(model, **settings):
    """Return the fit, after asserting that it warned once if it is not ok, and otherwise never."""
    formula, data, options = load_arguments(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = convlab.fit(formula, data, **options, **settings)
    assert [each.category for each in caught] == [ConvergenceWarning] * (not result.verdict.ok)
    assert all(each.filename == __file__ for each in caught)
    return result


@cache
def get_default_fit(model, name):
    return fit_model(model, optimizer=name)


def create_truncated_optimizer(name):
    return Newton(max_steps=0) if name == "newton" else OPTIMIZERS[name](max_evaluations=2)


@parametrize_optimizer
@pytest.mark.parametrize("model", MODELS)
def test_optimizer_reaches_optimum_or_verdict_is_not_converged(model, name):
    result = get_default_fit(model, name)
    gap = result.deviance - MODELS[model][-1]
    assert result.verdict.gap == pytest.approx(gap, abs=2e-6)
    status_at_optimum = "boundary" if model == "singular" else "converged"
    assert result.verdict.status == (status_at_optimum if gap < 1e-4 else "not_converged")
    assert result.verdict.ok or (model in BADLY_SCALED and name != "newton")


@parametrize_optimizer
@parametrize_model
@pytest.mark.parametrize("stops_early", [False, True])
def test_estimate_equals_final_point_of_optimizer(model, name, stops_early):
    result = (
        fit_model(model, optimizer=create_truncated_optimizer(name))
        if stops_early
        else get_default_fit(model, name)
    )
    theta, fixef = np.split(result.run.outcome.x, [len(result.theta)])
    assert result.run.optimizer == name
    np.testing.assert_array_equal(result.theta, theta)
    if model == "binomial":
        np.testing.assert_allclose(result.fixef, fixef, rtol=1e-12)
    assert result.deviance == pytest.approx(result.model.deviance(theta, result.fixef), abs=1e-8)


@parametrize_optimizer
@parametrize_model
def test_witness_of_early_stop_is_optimum(model, name):
    # In a balanced design, Newton's warm start reaches the optimum before the first step.
    start = [1, 0, 1] if model == "slopes" else None
    result = fit_model(model, optimizer=create_truncated_optimizer(name), start=start, quadrature=1)
    verdict, optimum = result.verdict, MODELS[model][-1]
    assert verdict.status == "not_converged"
    assert not result.run.outcome.claims_success
    assert result.deviance - verdict.gap == pytest.approx(optimum, abs=2e-6)
    assert result.model.deviance(verdict.witness) == pytest.approx(optimum, abs=2e-6)
    assert fit_model(model, optimizer=name, start=verdict.witness).verdict.status == "converged"


@parametrize_optimizer
@parametrize_model
def test_trace_deviances_match_recomputed_values(model, name):
    result = get_default_fit(model, name)
    trace, size = result.trace, len(result.theta)
    fixed = list(result.fixef.index) * (model == "binomial")
    assert list(trace) == ["deviance", *result.theta.index, *fixed]
    assert trace["deviance"].min() == pytest.approx(result.deviance, abs=1e-8)
    for deviance, *parameters in trace.to_numpy()[[0, len(trace) // 2, -1]]:
        recomputed = result.model.deviance(parameters[:size], parameters[size:] or None)
        assert recomputed == pytest.approx(deviance, abs=1e-8)


@parametrize_optimizer
@pytest.mark.parametrize(("model", "start"), [("slopes", [2.0, -0.1, 0.7]), ("binomial", [1.7])])
def test_first_evaluation_is_at_given_start(model, start, name):
    reversed_start = pd.Series(start, get_default_fit(model, name).theta.index)[::-1]
    result = fit_model(model, optimizer=name, start=reversed_start.to_dict())
    np.testing.assert_allclose(result.trace.iloc[0, 1 : 1 + len(start)], start, rtol=1e-12)
    assert result.deviance == pytest.approx(MODELS[model][-1], abs=1e-4)


@parametrize_optimizer
def test_fit_from_zero_is_ok_only_at_optimum(name):
    result = fit_model("slopes", optimizer=name, start=[0, 0, 0])
    assert result.verdict.ok == (result.deviance < MODELS["slopes"][-1] + 1e-4)
    assert result.verdict.ok or name != "newton"


class Slsqp:
    def __init__(self):
        self.values = []

    def minimize(self, problem):
        def objective(x):
            self.values.append(problem.objective(x))
            return self.values[-1]

        bounds = [(lower, None) for lower in problem.lower]
        settings = {"method": "SLSQP", "bounds": bounds, "tol": 1e-10}
        result = minimize(objective, problem.start, jac=problem.gradient, **settings)
        return Outcome(result.x, result.success, result.message)


@parametrize_model
def test_custom_optimizer_object_is_run_and_traced(model):
    optimizer = Slsqp()
    result = fit_model(model, optimizer=optimizer)
    assert (result.run.optimizer, result.verdict.status) == ("Slsqp", "converged")
    assert result.deviance == pytest.approx(MODELS[model][-1], abs=1e-5)
    assert result.trace["deviance"].tolist() == optimizer.values


@parametrize_model
def test_verdict_ignores_claims_success(model):
    def return_start(problem):
        return Outcome(problem.start, True, "done")

    result = fit_model(model, optimizer=return_start)
    assert (result.run.optimizer, result.verdict.status) == ("return_start", "not_converged")
    assert result.trace.empty

    optimum = get_default_fit(model, "newton").run.outcome.x
    assert fit_model(model, optimizer=lambda _: Outcome(optimum, False, "gave up")).verdict.ok


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "bobyka"}, "Unknown optimizer 'bobyka'"),
        ({"optimizer": 3}, "An optimizer is a name"),
        ({"optimizer": lambda problem: problem.start}, "must return an Outcome"),
        ({"optimizer": lambda _: Outcome(np.ones(2))}, "needs 3 values"),
        ({"optimizer": lambda _: Outcome(np.full(3, np.nan))}, "nan for 'Subject"),
        ({"start": [1.0]}, "needs 3 values"),
        ({"start": {"Days": 1.0}}, "unknown name 'Days'"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ConvlabError, match=message):
        fit_model("slopes", **settings)


@pytest.mark.parametrize(
    ("r_name", "name"), [("Nelder-Mead", "nelder_mead"), ("L-BFGS-B", "lbfgsb")]
)
def test_r_optimizer_names_are_accepted(r_name, name):
    assert fit_model("singular", optimizer=r_name).run.optimizer == name


@pytest.fixture(scope="module")
def zero_count_model():
    data = {"y": [0, 0, 0, 0, 2, 1, 3, 2, 1, 4, 2, 3], "g": np.repeat([1, 2, 3], 4)}
    return convlab.Model("y ~ (1 | g)", data, family="poisson", link="identity")


@parametrize_optimizer
def test_default_start_has_finite_deviance(zero_count_model, name):
    likelihood = zero_count_model.likelihood
    assert DevianceFunction(likelihood)(likelihood.build_conventional_start()) == np.inf
    assert np.isfinite(
        run_optimizer(zero_count_model, create_truncated_optimizer(name)).estimate.deviance
    )


def test_undefined_warm_start_is_replaced_and_undefined_theta_is_rejected(zero_count_model):
    likelihood = zero_count_model.likelihood
    undefined = likelihood.convert_to_points(likelihood.build_conventional_start())
    assert np.isfinite(run_optimizer(zero_count_model, start=undefined).estimate.deviance)
    with pytest.raises(ConvlabError, match="cannot be evaluated"):
        run_optimizer(zero_count_model, start=[10])


def test_reml_rejects_string():
    with pytest.raises(ConvlabError, match="reml is True or False"):
        fit_model("singular", reml="no")


def test_lbfgsb_continues_after_step_outside_link_range():
    rng = np.random.default_rng(1)
    g, x = np.repeat(np.arange(10), 8), rng.normal(size=80)
    data = {"y": rng.gamma(5, 20 * np.exp(0.3 * rng.normal(size=10)[g] + 0.2 * x)), "x": x, "g": g}
    model = convlab.Model("y ~ x + (x || g)", data, family="gamma", link="inverse")
    run = run_optimizer(model, "lbfgsb")
    assert np.isinf(run.trace.deviances).any()
    assert run.estimate.deviance < run.trace.deviances[0]
