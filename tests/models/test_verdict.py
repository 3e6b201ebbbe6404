"""The five statuses, on data for which the expected status is known."""

import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.optimizers import NelderMead

pytestmark = pytest.mark.filterwarnings("error", "ignore::convlab.ConvergenceWarning")


def simulate_data():
    rng = np.random.default_rng(0)
    row = np.arange(72)
    g, x = row // 6, rng.normal(size=72)
    level, slope = rng.normal(size=(2, 12))[:, g]
    data = pd.DataFrame({"row": row, "g": g, "h": rng.integers(5, size=72), "x": x, "level": level})
    data["y"] = x + 1.5 * level + slope * x + rng.normal(size=5)[data.h] + rng.normal(size=72)
    data["count"] = rng.poisson(np.exp(1 + 0.7 * level))
    data["overdispersed"] = rng.poisson(rng.gamma(2, np.exp(1 + 0.7 * level)))
    data["time"] = rng.gamma(3, np.exp(level))
    data["binary"] = (data.y > 0).astype(int)
    data["centred"] = data.y - data.groupby("g").y.transform("mean")
    data["nearly_arm"] = g % 2 + 0.01 * rng.normal(size=72)
    data["nearly_g"] = np.where(row == 0, 1, g)
    return data.assign(
        g_copy=[f"a{k}" for k in g], arm=g % 2, pair=row // 2, parity=row % 2, x3=3 * x
    )


DATA = simulate_data()
MODELS = [
    ("y ~ x + (1 | g)", {}),
    ("y ~ x + (x | g) + (1 | h)", {}),
    ("count ~ x + (1 | g)", {"family": "poisson"}),
    ("binary ~ x + (1 | g)", {"family": "binomial"}),
    ("overdispersed ~ x + (1 | g)", {"family": "negative_binomial"}),
    ("time ~ x + (1 | g)", {"family": "gamma", "link": "log"}),
]


def compute_verdict(formula, data=DATA, **options):
    return convlab.fit(formula, data, **options).verdict


def test_anova_estimate_is_converged_in_balanced_design():
    within = (DATA.centred**2).sum() / 60
    between = DATA.groupby("g").y.mean().var() - within / 6
    verdict = convlab.check("y ~ 1 + (1 | g)", DATA, theta=[math.sqrt(between / within)])
    assert verdict.status == "converged" and verdict.ok and verdict.witness is None
    assert verdict.distance < 1e-5 and "local" in str(verdict)


def test_equal_group_means_give_boundary_status():
    verdict = compute_verdict("centred ~ 1 + (1 | g)")
    assert verdict.status == "boundary" and verdict.ok
    assert verdict.singular == ("the variance of g.(Intercept) is zero",) and "local" in str(
        verdict
    )


@pytest.mark.parametrize("size", [0, 1e-12, 1e-7, 1e3, 9e6, 1e12])
@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_zero_or_extreme_theta_has_optimum_as_witness(formula, options, size):
    fit = convlab.fit(formula, DATA, **options)
    theta = size * fit.model.likelihood.build_conventional_start()[: len(fit.theta)]
    try:
        verdict = convlab.check(formula, DATA, theta=theta, **options)
    except convlab.ConvlabError as error:
        assert size > 1e6 and options and "too extreme" in str(error)
        return
    assert verdict.status == "not_converged" and not verdict.ok and "local" in str(verdict)
    assert fit.model.deviance(verdict.witness) == pytest.approx(fit.deviance, abs=1e-6)
    if size < 1e6:
        assert verdict.gap == pytest.approx(fit.model.deviance(theta) - fit.deviance, rel=0.011)


@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_check_assesses_given_fixed_effects_and_dispersion(formula, options):
    fit = convlab.fit(formula, DATA, **options)

    def check_values(**given):
        return convlab.check(formula, DATA, theta=fit.theta, **given, **options)

    assert check_values(fixef=fit.fixef).ok
    # Along a column of their covariance, a shift of k standard errors adds k² to the deviance, or
    # more if they are correlated with θ, which is held fixed.
    shifted = check_values(fixef=fit.fixef + 0.1 * fit.vcov["x"] / fit.se["x"])
    assert shifted.status == "not_converged" and shifted.distance > 0.099
    assert options or shifted.distance < 0.101
    if fit.model.family.dispersion_name:
        assert check_values(dispersion=fit.dispersion).ok
        assert check_values(dispersion=1.1 * fit.dispersion).status == "not_converged"


@pytest.mark.parametrize(
    ("formula", "family", "names"),
    [
        ("y ~ x + (1 | g) + (1 | g_copy)", "gaussian", {"g.(Intercept)", "g_copy.(Intercept)"}),
        ("count ~ (1 | g) + (1 | g_copy)", "poisson", {"g.(Intercept)", "g_copy.(Intercept)"}),
        (
            "I(y + 1e6 * level) ~ (1 | g) + (1 | g_copy)",
            "gaussian",
            {"g.(Intercept)", "g_copy.(Intercept)"},
        ),
        ("y ~ x + (arm | g)", "gaussian", {"g.arm.(Intercept)", "g.arm"}),
        ("binary ~ x + (arm | g)", "binomial", {"g.arm.(Intercept)", "g.arm"}),
        ("y ~ g_copy + (1 | g)", "gaussian", {"g.(Intercept)"}),
        ("y ~ x + (x + x3 || g)", "gaussian", {"g.x", "g.x3"}),
        ("y ~ x + (0 + x + x3 | g)", "gaussian", {"g.x", "g.x3.x", "g.x3"}),
        (
            "y ~ (parity | pair)",
            "gaussian",
            {"pair.(Intercept)", "pair.parity.(Intercept)", "pair.parity", "Residual"},
        ),
        ("binary ~ 1 + (1 | row)", "binomial", {"row.(Intercept)"}),
    ],
)
def test_unidentified_status_names_ridge_parameters(formula, family, names):
    verdict = compute_verdict(formula, family=family)
    assert verdict.status == "unidentified" and not verdict.ok and set(verdict.trade_offs) == names


@pytest.mark.parametrize(
    "terms", ["(arm || g)", "(nearly_arm | g)", "(1 | g) + (1 | nearly_g)", "(x | pair)"]
)
def test_nearly_collinear_terms_are_identified(terms):
    assert compute_verdict(f"y ~ x + {terms}").ok


def generate_recodings():
    yield DATA.sample(frac=1, random_state=1)
    yield DATA.assign(g=[f"n{-k}" for k in DATA.g], h=7 - DATA.h)
    for unit, origin in [(1e-8, 0), (1e8, 0), (1, 2000), (1e-3, 1e3)]:
        yield DATA.assign(x=origin + unit * DATA.x)


@pytest.mark.parametrize(
    ("formula", "options"),
    [*MODELS, ("centred ~ x + (x | h)", {}), ("y ~ x + (x | g) + (1 | g_copy)", {})],
)
def test_status_and_deviance_are_invariant_to_recoding(formula, options):
    first = convlab.fit(formula, DATA, reml=False, **options)
    for data in generate_recodings():
        other = convlab.fit(formula, data, reml=False, **options)
        assert other.verdict.status == first.verdict.status
        assert other.deviance == pytest.approx(first.deviance, abs=1e-6)


@pytest.mark.parametrize(("unit", "origin"), [(1e-8, 0), (1e8, 0), (1, 1e8)])
def test_gap_is_invariant_to_term_order_and_response_units(unit, origin):
    theta = {"g.(Intercept)": 0.0, "h.(Intercept)": math.pi}
    first = convlab.check("y ~ x + (1 | g) + (1 | h)", DATA, theta=theta)
    data = DATA.assign(y=origin + unit * DATA.y)
    other = convlab.check("y ~ (1 | h) + (1 | g) + x", data, theta=theta)
    assert other.gap == pytest.approx(first.gap, rel=1e-6) and first.gap > 1


@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_frequencies_are_equivalent_to_repeated_rows(formula, options):
    data = DATA.assign(n=DATA.row % 4)
    counted = compute_verdict(formula, data, frequencies="n", **options)
    repeated = compute_verdict(formula, data.loc[data.index.repeat(data.n)], **options)
    assert counted.status == repeated.status
    assert counted.estimate.deviance == pytest.approx(repeated.estimate.deviance, abs=1e-7)


@pytest.mark.parametrize("observation_count", [1e9, 1e12])
def test_verdict_is_accurate_with_large_frequencies(observation_count):
    model = "y ~ x + (x | g) + (1 | h)", DATA.assign(n=observation_count // 72)
    fit = convlab.fit(*model, frequencies="n")
    assert fit.verdict.status == "converged" and fit.verdict.accuracy < 1e-4
    assert not convlab.check(*model, theta=1.1 * fit.theta, frequencies="n").ok


def test_verdict_is_not_ok_when_rounding_error_is_too_large():
    data = DATA.assign(n=1e13)
    verdict = compute_verdict(
        "count ~ x + (1 | g) + (1 | h)", data, family="poisson", frequencies="n"
    )
    assert not verdict.ok and "rounding" in str(verdict)


@pytest.mark.parametrize(
    ("formula", "family", "expected_text"),
    [
        ("level ~ x + (1 | g)", "gaussian", "constant within each level of 'g'"),
        ("exp(level) ~ 1 + (1 | g)", "gamma", "constant within each level of 'g'"),
        ("binary ~ y + (1 | g)", "binomial", "are completely separated"),
        ("I(count * parity) ~ parity + (1 | g)", "poisson", "every count is 0 in the 36 rows"),
        ("I(count * parity) ~ parity + (1 | g)", "negative_binomial", "every count is 0 in the 36"),
    ],
)
def test_no_optimum_names_its_cause(formula, family, expected_text):
    verdict = compute_verdict(formula, family=family)
    assert verdict.status == "no_optimum" and not verdict.ok and expected_text in str(verdict)


@pytest.mark.parametrize(
    ("formula", "expected_text"),
    [
        ("arm ~ x + (1 | g)", "constant within each level of 'g'"),
        ("I(x * (arm - 0.5) > 0) ~ 1 + (0 + x | g)", "The sign of x determines"),
    ],
)
def test_no_optimum_names_separation_within_groups(formula, expected_text):
    verdict = compute_verdict(formula, family="binomial")
    assert verdict.status == "no_optimum" and not verdict.ok and expected_text in str(verdict)


def test_underdispersed_counts_reach_the_poisson_limit():
    data = DATA.assign(y=DATA.g + DATA.parity)
    verdict = compute_verdict("y ~ 1 + (1 | g)", data, family="negative_binomial")
    poisson = compute_verdict("y ~ 1 + (1 | g)", data, family="poisson")
    assert verdict.status == "boundary" and "Poisson" in str(verdict)
    assert verdict.estimate.deviance == pytest.approx(poisson.estimate.deviance, abs=1e-7)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_model_without_fixed_effects_is_assessed(response, family):
    formula = f"{response} ~ 0 + (1 | g)"
    assert compute_verdict(formula, family=family).status == "converged"
    assert "Not converged" in str(convlab.check(formula, DATA, theta=[0], family=family))


@pytest.mark.parametrize(
    ("formula", "options", "count"),
    [
        ("y ~ x + (x | g)", {}, 0),
        ("centred ~ (1 | g)", {}, 0),
        ("y ~ x + (x | g)", {"optimizer": NelderMead(max_evaluations=5)}, 1),
        ("y ~ (arm | g)", {}, 1),
        ("binary ~ y + (1 | g)", {"family": "binomial"}, 1),
    ],
)
def test_fit_warns_once_unless_ok_and_can_be_pickled(formula, options, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = convlab.fit(formula, DATA, **options)
        restored = pickle.loads(pickle.dumps(fit))
        assert str(restored.verdict) == str(fit.verdict) and restored.theta.equals(fit.theta)
    assert [each.category for each in caught] == [convlab.ConvergenceWarning] * count
