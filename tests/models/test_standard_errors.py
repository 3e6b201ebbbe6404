"""The covariance of β is that of an independent Hessian, whatever the path to the estimate."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, special

import convlab
from tests.models.precise_laplace import PreciseLaplace

DESIGNS = {
    "intercepts": ("(1 | g)", [("g", ["1"], True)]),
    "slopes": ("(x | g)", [("g", ["1", "x"], True)]),
    "crossed": ("(1 | g) + (1 | h)", [("g", ["1"], True), ("h", ["1"], True)]),
}
FAMILIES = [
    ("poisson", "log"),
    ("binomial", "logit"),
    ("binomial", "cloglog"),
    ("negative_binomial", "log"),
    ("gamma", "log"),
]


def simulate(design, family, link, count, seed=0):
    """Six groups of four rows. `count` is the mean, the number of trials or the Gamma's shape."""
    rng = np.random.default_rng(seed)
    g, h = np.divmod(np.arange(24), 4)
    data = pd.DataFrame({"g": g, "h": h, "arm": g % 2, "x": rng.normal(size=24)})
    eta = 0.2 * data.x + 0.8 * data.arm + rng.normal(size=6)[g]
    eta += (design == "slopes") * 0.5 * rng.normal(size=6)[g] * data.x
    eta += (design == "crossed") * 0.7 * rng.normal(size=4)[h]
    data["trials"] = trials = int(3 * count)
    if family == "binomial":
        mean = special.expit(eta - 1) if link == "logit" else -np.expm1(-np.exp(eta / 2 - 1))
        return data.assign(y=rng.binomial(trials, mean))
    if family == "gamma":
        return data.assign(y=rng.gamma(count, np.exp(eta) / count))
    frailty = rng.gamma(5, 1 / 5, size=24) if family == "negative_binomial" else 1
    return data.assign(y=rng.poisson(count * np.exp(eta) * frailty))


def fit_model(data, design, family, link, **options):
    response = "cbind(y, trials - y)" if family == "binomial" else "y"
    formula = f"{response} ~ x + arm + {DESIGNS[design][0]}"
    return convlab.fit(formula, data, family=family, link=link, quadrature=1, **options)


def compute_reference(fit, data, design, family, link):
    root = [fit.dispersion**0.5] * (family in ("gamma", "negative_binomial"))
    reference = PreciseLaplace(data, DESIGNS[design][1], family, link)
    return reference.compute_covariance_and_distance(np.r_[fit.theta, fit.fixef, root])


def measure_relative_error(estimate, covariance):
    """Return the largest relative error in the standard error of any contrast of β."""
    fixed = slice(len(estimate.theta), len(estimate.theta) + 3)
    return np.abs(np.sqrt(linalg.eigvalsh(estimate.vcov, covariance[fixed, fixed])) - 1).max()


@pytest.mark.parametrize(
    ("design", "family", "link", "count"),
    [
        # Every family meets every design and every count.
        (design, *FAMILIES[index], count)
        for index in range(len(FAMILIES))
        for design, count in zip(DESIGNS, np.roll([1, 1e5, 1e9], index), strict=True)
    ],
)
def test_covariance_matches_precise_hessian_from_any_start(design, family, link, count):
    data = simulate(design, family, link, count)
    fit = fit_model(data, design, family, link)
    expected, distance = compute_reference(fit, data, design, family, link)
    assert distance < 1e-3
    restarted = fit_model(data, design, family, link, start=3 * fit.theta + 0.1)
    for each in (fit, restarted):
        assert each.verdict.ok
        assert measure_relative_error(each, expected) < 1e-4


@pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
@pytest.mark.parametrize("optimizer", ["bobyqa", "lbfgsb", "nlminb"])
@pytest.mark.parametrize("count", [10, 1e6])
def test_covariance_does_not_depend_on_optimizer(optimizer, count):
    """An optimizer may stop short, so the reference is computed where it stopped."""
    model = "intercepts", "poisson", "log"
    data = simulate(*model, count)
    fit = fit_model(data, *model, optimizer=optimizer, start=[0.7])
    for estimate in (fit, fit.verdict.optimum):
        assert measure_relative_error(estimate, compute_reference(estimate, data, *model)[0]) < 1e-4
    assert fit.verdict.optimum.se.values == pytest.approx(fit_model(data, *model).se, rel=1e-4)


@pytest.mark.parametrize("design", DESIGNS)
def test_verdict_measures_group_level_shift_with_large_counts(design):
    model = design, "poisson", "log"
    data = simulate(*model, 1e9)
    fit = fit_model(data, *model)
    covariance = compute_reference(fit, data, *model)[0]
    # To first order, this is the nearest point whose effect of `arm` is 0.05 standard errors off.
    step = 0.05 * covariance[-1] / covariance[-1, -1] ** 0.5
    values = {"theta": fit.theta + step[:-3], "fixef": fit.fixef + step[-3:]}
    verdict = convlab.check(fit.model.design.formula, data, family="poisson", **values)
    assert verdict.status == "not_converged"
    assert verdict.distance == pytest.approx(0.05, rel=0.01)
    assert verdict.shifts.loc[("fixef", "arm"), "change"] == pytest.approx(-0.05, rel=0.01)
