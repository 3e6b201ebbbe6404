import dataclasses
import pickle

import numpy as np
import pytest
from scipy import stats

from convlab.errors import ConvlabError
from convlab.families import FAMILIES, resolve_family
from tests.families.designs import for_each_family, make_design

pytestmark = pytest.mark.filterwarnings("error")


def test_names_and_default_links():
    links = [resolve_family(name.upper(), None).link.name for name in FAMILIES]
    assert links == ["identity", "logit", "log", "log", "inverse"]
    assert resolve_family(resolve_family("Gamma"), "LOG") == resolve_family("gamma", "log")
    with pytest.raises(ConvlabError, match=r"'tweedie'.*negative_binomial"):
        resolve_family("tweedie", None)
    with pytest.raises(ConvlabError, match="no link 'log'"):
        resolve_family("gaussian", "log")


@for_each_family
def test_links_and_pickling(family):
    assert pickle.loads(pickle.dumps(family)) == family
    link, mean = family.link, np.array([0.01, 0.4, 0.9])
    eta = link.compute_eta(mean)
    np.testing.assert_allclose(link.compute_mean(eta), mean, rtol=1e-13)
    difference = (link.compute_mean(eta + 1e-6) - link.compute_mean(eta - 1e-6)) / 2e-6
    np.testing.assert_allclose(link.compute_mean_derivative(eta), difference, rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "y", "fields", "message"),
    [
        ("poisson", [1, -1, 2.5], {"rows": np.array([0, 4, 9])}, r"row 5 \(-1\), row 10 \(2.5\)"),
        ("negative_binomial", [0.5] * 8, {}, "and 3 more"),
        ("poisson", [1, np.inf], {}, r"finite.*row 2"),
        ("gamma", [1, 0], {}, r"positive.*row 2"),
        ("gaussian", [0, 1], {"response_levels": ("a", "b")}, "is a factor"),
        ("poisson", [(0, 1)], {}, "two columns"),
        ("binomial", [0, 2, 0.5], {}, r"0 or 1.*row 2.*row 3"),
        ("binomial", [(1, 2), (3, -1)], {}, r"row 2 \(3, -1\)"),
        ("binomial", [0.5, 3], {"weights": [2, 5]}, r"between 0 and 1.*row 2"),
        ("binomial", [0.33, 0.5], {"weights": [3, 3]}, r"At fault: row 2 \(0.5, 3\)"),
        ("binomial", [0, 0.5], {"weights": [1, 1.5]}, r"cbind.*row 2 \(1.5\)"),
    ],
)
def test_invalid_response_error_lists_rows(name, y, fields, message):
    with pytest.raises(ConvlabError, match=message):
        resolve_family(name).build_observations(make_design(y, **fields))


@pytest.mark.parametrize("decimals", [2, 3, 4, 6, 15])
def test_rounded_proportions_recover_counts(decimals):
    successes, trials = np.triu_indices(60, 1)
    design = make_design(np.round(successes / trials, decimals), weights=trials)
    np.testing.assert_array_equal(
        resolve_family("binomial").build_observations(design).successes, successes
    )


@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "gamma"])
@pytest.mark.parametrize("y", [2, 5000])
@pytest.mark.parametrize(
    ("link", "eta"), [("identity", -1), ("identity", 0), ("inverse", 0), ("sqrt", -2), ("log", 800)]
)
def test_log_density_is_minus_infinity_outside_link_range(name, y, link, eta):
    family = resolve_family(name, link)
    observations, row_eta = family.build_observations(make_design([y, y])), np.array([eta, 1.0])
    outside, inside = family.compute_log_density(row_eta, observations, 0.5)
    assert (
        outside
        == family.expand_log_likelihood(row_eta, observations, 0.5).log_likelihood
        == -np.inf
        < inside
    )
    with pytest.raises(ConvlabError, match="Cannot simulate"):
        family.simulate_responses(row_eta, observations, 0.5, np.random.default_rng(0))


@for_each_family
def test_simulated_responses_are_valid_and_match_moments(family):
    row_count, weight = 40_000, 1 if family.name in ("poisson", "negative_binomial") else 3
    design = make_design(np.ones(row_count), weights=np.full(row_count, weight))
    eta = family.link.compute_eta(np.full(row_count, 0.7))
    y = family.simulate_responses(
        eta, family.build_observations(design), 0.5, np.random.default_rng(0)
    )
    assert y.mean() == pytest.approx(0.7, rel=0.03)
    assert y.var() == pytest.approx(family.compute_variance(0.7, 0.5) / weight, rel=0.06)
    observations = family.build_observations(dataclasses.replace(design, response=y))
    expected = 0.5 if family.dispersion_name else 1
    assert family.estimate_dispersion(eta, observations) == pytest.approx(expected, rel=0.15)


def test_simulated_count_columns_preserve_trials():
    family = resolve_family("binomial")
    observations = family.build_observations(make_design([(2, 5), (0, 0)], weights=[0.5, 2]))
    y = family.simulate_responses(np.full(2, 50.0), observations, 1, np.random.default_rng(0))
    assert y.tolist() == [[7, 0], [0, 0]]


@pytest.mark.parametrize(
    ("name", "y", "scale", "density"),
    [
        ("gaussian", [-1, 2], 0.5, lambda y, mean: stats.norm.logpdf(y, mean, np.sqrt(0.5 / 4))),
        ("gamma", [0.1, 2], 0.5, lambda y, mean: stats.gamma.logpdf(y, 8, scale=mean / 8)),
        ("binomial", [0, 0.5, 1], 1, lambda y, mean: stats.binom.logpmf(4 * y, 4, mean)),
        ("poisson", [0, 3], 1, lambda y, mean: 4 * stats.poisson.logpmf(y, mean)),
        ("negative_binomial", [0, 3], 1, lambda y, m: 4 * stats.nbinom.logpmf(y, 2, 2 / (2 + m))),
    ],
)
def test_deviance_residuals_match_saturated_model(name, y, scale, density):
    family, y = resolve_family(name), np.array(y)
    observations = family.build_observations(
        make_design(y, weights=[4] * len(y), frequencies=[7] * len(y))
    )
    residuals = family.compute_deviance_residuals(
        family.link.compute_eta(np.full(len(y), 0.4)), observations, 0.5
    )
    expected = np.sign(y - 0.4) * np.sqrt(2 * scale * (density(y, y) - density(y, 0.4)))
    np.testing.assert_allclose(residuals, expected, rtol=1e-11)
