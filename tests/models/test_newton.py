"""The Newton solver on mixed models: its quadratic model, warm start, guard and boundaries."""

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.models.diagnostics.verdict import assess_estimate
from convlab.models.newton import Newton
from convlab.optimizers.hessian import compute_hessian
from convlab.optimizers.solver import minimize
from convlab.optimizers.trust_region import build_quadratic_model


def simulate_table():
    rng = np.random.default_rng(3)
    g = rng.choice(9, 80, p=rng.dirichlet(np.full(9, 2)))
    x, z, w = rng.normal(size=80), rng.normal(size=80), rng.uniform(0.5, 2, 80)
    signal = rng.normal(size=9)[g] * (1 + x) + rng.normal(size=9)[g] * z
    columns = {"y": rng.normal(signal), "count": rng.poisson(np.exp(1 + signal / 3))}
    return pd.DataFrame(columns | {"g": g, "h": np.arange(80) % 4, "x": x, "z": z, "w": w})


CASES = [
    ("y ~ x + (1 | g)", [0.7], {}),
    ("y ~ x + (x | g)", [0.7, 0.4, 0.0], {"reml": False}),
    ("y ~ x + (x || g)", [0.0, 1.5], {"weights": "w"}),
    ("y ~ 0 + (x + z | g)", [1, 0.2, -0.3, 0.5, 0.1, 2], {}),
    ("y ~ x + z + (x | g) + (0 + z | g)", [1, 0.2, 0.5, 2], {"weights": "w"}),
    ("y ~ x + (x | g) + (1 | h)", [1, 0.2, 0.5, 0.0], {}),
    ("count ~ x + (x | g)", [0.5, 0.2, 0.0], {"family": "poisson"}),
]


def evaluate_step(evaluation, step):
    """Return the deviance after `step` from a batch of one."""
    likelihood = evaluation.likelihood
    points = likelihood.parametrization.apply_step(evaluation, step[None])
    return likelihood.evaluate(points).value[0]


@pytest.mark.parametrize(("formula", "theta", "options"), CASES)
def test_quadratic_model_matches_differences_of_deviance(formula, theta, options):
    """With one Gaussian factor the Hessian has a closed form. Otherwise it comes from gradients."""
    current = convlab.Model(formula, simulate_table(), **options).evaluate_likelihood(theta)
    likelihood, h = current.likelihood, 2e-3
    (gradient,), (hessian,) = build_quadratic_model(
        likelihood.parametrization, current, compute_hessian(likelihood, current)
    )
    for direction in np.random.default_rng(0).normal(size=(6, len(hessian))):
        # No entry may be small, because `apply_step` rounds tiny singular values to zero.
        direction = np.sign(direction) * (1 + np.tanh(direction**2)) / 2
        forward, backward = (evaluate_step(current, sign * h * direction) for sign in (1, -1))
        first_derivative = (forward - backward) / (2 * h)
        second_derivative = (forward + backward - 2 * current.value[0]) / h**2
        assert first_derivative == pytest.approx(direction @ gradient, rel=1e-3, abs=1e-3)
        assert second_derivative == pytest.approx(
            direction @ hessian @ direction, rel=1e-3, abs=1e-2
        )


@pytest.mark.parametrize(("formula", "theta", "options"), CASES)
def test_minimization_from_zero_reaches_local_minimum(formula, theta, options):
    model = convlab.Model(formula, simulate_table(), **options)
    start = model.evaluate_likelihood(np.zeros(len(theta)))
    minimum, _, is_converged = minimize(model.likelihood, start)
    assert is_converged[0] and minimum.value[0] < start.value[0] - 1
    for step in np.random.default_rng(0).normal(0, 0.01, (20, minimum.gradient.shape[1])):
        assert evaluate_step(minimum, step) > minimum.value[0]


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("scale", [0.1, 1, 10])
def test_hessian_lower_bound_holds_and_is_tight_for_large_effects(reml, scale):
    model = convlab.Model("y ~ x + (x | g) + (z || h)", simulate_table(), reml=reml, weights="w")
    likelihood = model.likelihood
    current = model.evaluate_likelihood(scale * np.array([1, 0.2, 0.5, 0.7, 0.4]))
    bound = likelihood.bound_hessian(current, likelihood.compute_information(current))
    (slack,) = np.linalg.eigvalsh(compute_hessian(likelihood, current) - bound)
    assert slack[0] > -1e-4
    assert scale < 10 or slack[-1] < 0.25 * np.diag(4 * current.score_terms.trace_term[0]).max()


def test_warm_start_is_exact_for_balanced_groups():
    data = convlab.datasets.load("Dyestuff")
    between = 5 * data.groupby("Batch")["Yield"].mean().var()
    within = data.groupby("Batch")["Yield"].var().mean()
    trace = convlab.fit("Yield ~ 1 + (1 | Batch)", data).trace
    assert trace.iloc[1, 1] ** 2 == pytest.approx((between / within - 1) / 5, rel=1e-5)


def build_two_minima_data():
    """Return large groups with equal means and two outlying singletons. One minimum is at θ = 0."""
    within = np.tile([-1.0, 1.0], 30)
    groups = np.r_[np.repeat([0, 1, 2], 20), 3, 4]
    return pd.DataFrame({"y": [*within, 4, -4], "g": groups})


def test_multistart_and_guard_find_lower_of_two_minima():
    data = build_two_minima_data()
    model = convlab.Model("y ~ 1 + (1 | g)", data)
    grid = np.array([model.deviance([theta]) for theta in np.linspace(0, 6, 121)])
    assert grid[0] < grid[1] and grid.min() < grid[0] - 1

    local = convlab.check("y ~ 1 + (1 | g)", data, theta=[0], starts=6)
    assert local.status == "boundary" and "better optimum elsewhere" in str(local)
    assert [each.deviance for each in local.other_optima] == pytest.approx([grid.min()], abs=0.01)

    unguarded = convlab.fit("y ~ 1 + (1 | g)", data, start=[0], optimizer=Newton(guard=False))
    guarded = convlab.fit("y ~ 1 + (1 | g)", data, start=[0], starts=6)
    assert unguarded.deviance == pytest.approx(grid[0]) and guarded.deviance <= grid.min()
    assert guarded.verdict.better_optimum is None and guarded.verdict.ok


def test_zero_residual_variance_is_boundary_optimum():
    """With two effects and two rows in each level, Σ is then the effects' sample covariance."""
    g, statuses = np.repeat(np.arange(30), 2), set()
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x, effects = rng.normal(size=60), rng.normal(size=(2, 30))
        data = pd.DataFrame({"y": effects[0, g] + effects[1, g] * x, "g": g, "x": x})
        fit = convlab.fit("y ~ x + (x | g)", data, reml=False)
        covariance = np.cov(effects, bias=True)
        noiseless = 30 * np.linalg.slogdet(2 * np.pi * np.e * covariance)[1]
        noiseless += 2 * np.log(np.abs(x[::2] - x[1::2])).sum()
        statuses.add(fit.verdict.status)
        assert fit.deviance < noiseless + 1e-5
        if fit.verdict.status == "boundary":
            assert fit.verdict.singular == ("the residual variance is zero",)
            assert fit.covariances[0].to_numpy() == pytest.approx(covariance, abs=1e-3)
    assert statuses == {"boundary", "converged"}


def test_large_model_is_fitted_and_assessed_to_requested_tolerance():
    rng = np.random.default_rng(0)
    a, b = rng.integers(3000, size=20_000), rng.integers(150, size=20_000)
    y = rng.normal(rng.normal(size=3000)[a] + rng.normal(size=150)[b])
    arguments = "y ~ 1 + (1 | a) + (1 | b)", pd.DataFrame({"y": y, "a": a, "b": b})
    fine = convlab.fit(*arguments, tolerance=3e-5)
    assert fine.verdict.status == "converged"
    assert convlab.check(*arguments, theta=fine.theta).one_step_distance < 3e-5

    default = convlab.fit(*arguments)
    exact = convlab.check(*arguments, theta=default.theta).one_step_distance
    assert exact <= default.verdict.distance * 1.001 < 3.2e-4
    assert assess_estimate(default, tolerance=1e-5).distance == pytest.approx(
        exact, rel=0.05, abs=3e-6
    )


def test_saturated_gamma_model_can_have_zero_dispersion():
    statuses = set()
    for seed in range(8):
        rng = np.random.default_rng(seed)
        a, b, x = np.arange(12) // 2, np.arange(12) % 6, rng.normal(size=12)
        y = np.exp(rng.normal(size=6)[a] + rng.normal(size=6)[b] * x + rng.normal(0, 0.01, 12))
        data = pd.DataFrame({"y": y, "a": a, "b": b, "x": x})
        fit = convlab.fit("y ~ 0 + (1 | a) + (0 + x | b)", data, family="gamma", link="log")
        statuses |= {fit.verdict.status, *fit.verdict.singular}
    assert statuses == {"converged", "boundary", "the residual variance is zero"}


@pytest.mark.parametrize("seed", [46, 66, 184])
def test_zero_dispersion_gamma_fit_matches_regressions_by_level(seed):
    rng = np.random.default_rng(seed)
    a, x = np.arange(30) // 2, rng.normal(size=30)
    y = np.exp(rng.normal(size=15)[a] + x * rng.normal(size=15)[a] / 2) * rng.gamma(200, 0.005, 30)
    data = pd.DataFrame({"y": y, "a": a, "x": x})
    fit = convlab.fit("y ~ x + (x | a)", data, family="gamma", link="log")

    designs = np.column_stack([x**0, x]).reshape(15, 2, 2)
    coefficients = np.linalg.solve(designs, np.log(y).reshape(15, 2, 1))[..., 0]
    covariance = np.cov(coefficients.T, ddof=0)
    jacobian = np.log(y).sum() + np.linalg.slogdet(designs)[1].sum()
    deviance = 15 * (np.linalg.slogdet(2 * np.pi * covariance)[1] + 2) + 2 * jacobian
    assert fit.verdict.singular == ("the residual variance is zero",)
    assert fit.deviance == pytest.approx(deviance, abs=1e-4)
    assert fit.se.tolist() == pytest.approx(np.sqrt(covariance.diagonal() / 15), rel=1e-4)
