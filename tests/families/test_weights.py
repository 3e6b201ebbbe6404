"""The meaning of weights, and the advice in the errors that reject them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from convlab.errors import ConvlabError
from convlab.families import resolve_family
from convlab.formula.build import build_design
from tests.families.designs import for_each_family, make_design

pytestmark = pytest.mark.filterwarnings("error")

ETA = np.array([0.3, -1.0, 0.8, 2.0])
DATA = pd.DataFrame(
    {
        "y": [1, 0, 0, 1],
        "s": [1, 0, 2, 3],
        "n": [2, 3, 4, 3],
        "w": [0.2, 2.5, 1, 1e-9],
        "g": [1, 2] * 2,
    }
).eval("p = s / n")


def compute_binomial_log_likelihood(response, link="logit", **columns):
    design = build_design(f"{response} ~ 1 + (1 | g)", DATA, **columns)
    family = resolve_family("binomial", link)
    return family.expand_log_likelihood(ETA, family.build_observations(design), 1.0).log_likelihood


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("response", ["y", "factor(y)", "cbind(y, 1 - y)"])
def test_fractional_weights_on_binary_response(response, link):
    mean = resolve_family("binomial", link).link.compute_mean(ETA)
    expected = stats.bernoulli.logpmf(DATA.y, mean) @ DATA.w
    actual = compute_binomial_log_likelihood(response, link, weights="w")
    assert actual == pytest.approx(expected, rel=1e-13)


def test_advice_in_binomial_errors_can_be_followed():
    log_densities = stats.binom.logpmf(DATA.s, DATA.n, stats.logistic.cdf(ETA))
    with pytest.raises(
        ConvlabError, match=r"cbind\(successes, failures\), or .* trials as weights"
    ):
        compute_binomial_log_likelihood("s")
    assert compute_binomial_log_likelihood("cbind(s, n - s)") == pytest.approx(log_densities.sum())
    assert compute_binomial_log_likelihood("p", weights="n") == pytest.approx(log_densities.sum())
    with pytest.raises(ConvlabError, match=r"write the response as cbind.*row 1 \(0.2\)"):
        compute_binomial_log_likelihood("p", weights="w")
    actual = compute_binomial_log_likelihood("cbind(s, n - s)", weights="w")
    assert actual == pytest.approx(log_densities @ DATA.w)


@for_each_family
@pytest.mark.parametrize("weights", [[2, 3], [0.5, 3]])
def test_multiplying_weights_are_those_that_simulation_ignores(family, weights):
    weighted_design = make_design([1] * 100, weights=weights * 50)
    weighted, unweighted = (
        family.simulate_responses(
            np.full(100, 0.5), family.build_observations(design), 0.4, np.random.default_rng(0)
        )
        for design in (weighted_design, make_design([1] * 100))
    )
    is_ignored = np.array_equal(weighted, unweighted)
    assert family.weights_multiply_log_likelihood(weighted_design) == is_ignored


@pytest.mark.parametrize(
    ("name", "y", "weights", "expected"),
    [
        ("gamma", [1, 2], [0.5, 3], [0.5, 3]),
        ("binomial", [0.5, 1], [2, 3], [2, 3]),
        ("binomial", [0, 1], [0.5, 3], [1, 1]),
        ("binomial", [(1, 3), (2, 0)], [0.5, 3], [4, 2]),
    ],
)
def test_simulation_weights_round_trip(name, y, weights, expected):
    family, design = resolve_family(name), make_design(y, weights=weights)
    fitted_weights = family.get_simulation_weights(family.build_observations(design))
    assert fitted_weights.tolist() == expected
    new_rows = family.build_simulation_observations(design, np.append(fitted_weights, 7))
    assert new_rows.weights.tolist() == [*expected, 7]


def test_new_binomial_rows_require_whole_trials():
    with pytest.raises(ConvlabError, match=r"numbers of trials.*row 3 \(2.5\)"):
        resolve_family("binomial").build_simulation_observations(
            make_design([0, 1], rows=np.array([4, 9])), np.array([1, 2, 2.5])
        )
