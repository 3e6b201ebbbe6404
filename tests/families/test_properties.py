"""The members of `Family` that callers consult instead of its class or name."""

import numpy as np
import pytest

from convlab.families import FAMILIES, resolve_family
from tests.families.designs import for_each_family, make_design

pytestmark = pytest.mark.filterwarnings("error")


@for_each_family
def test_renamed_subclass_behaves_like_its_parent(family):
    renamed = type("Renamed", (type(family),), {"name": "renamed"})(family.link)
    design = make_design(family.example_responses, weights=[1, 3])

    def collect_results(each):
        observations = each.build_observations(design)
        eta = each.compute_initial_eta(observations)
        return [
            each.distribution_name,
            each.expand_log_likelihood(eta, observations, 0.5),
            each.compute_separation_signs(observations),
            each.describe_separated_rows(design, -1),
            each.has_single_trial_levels(observations, np.arange(2)),
            each.weights_multiply_log_likelihood(design),
            each.is_noiseless(observations, 1e-20),
        ]

    np.testing.assert_equal(collect_results(renamed), collect_results(family))


@for_each_family
def test_separation_signs_give_direction_of_increasing_likelihood(family):
    observations = family.build_observations(make_design([0, 1] if family.is_discrete else [1, 2]))
    signs = family.compute_separation_signs(observations)
    initial = family.compute_log_density(family.compute_initial_eta(observations), observations, 1)
    for sign in (-1, 1):
        extreme = family.compute_log_density(np.full(2, sign * 100.0), observations, 1)
        np.testing.assert_array_equal(extreme > initial, signs == sign)


@for_each_family
def test_range_properties_match_density(family):
    observations = family.build_observations(make_design([1]))
    eta = np.array([-1.0])
    is_invalid = family.compute_log_density(eta, observations, 1.0)[0] == -np.inf
    assert family.requires_positive_eta == is_invalid
    limit = np.inf if family.link.name == "inverse" else 0
    expected_mean = limit if is_invalid else family.link.compute_mean(eta)
    assert family.compute_clipped_mean(eta) == expected_mean
    assert family.link.eta_has_units == (family.link.name in ("identity", "inverse", "sqrt"))


@pytest.mark.parametrize("name", FAMILIES)
def test_dispersion_properties_match_variance(name):
    family, mean = resolve_family(name), np.array([0.3])
    at_zero, at_one, at_two = (family.compute_variance(mean, value)[0] for value in (0.0, 1.0, 2.0))
    assert family.has_dispersion == (at_one != at_two)
    assert family.dispersion_is_residual_variance == (at_two == 2 * at_one)
    assert family.dispersion_can_vanish == (0 < at_zero < at_one)
    if family.dispersion_can_vanish:
        limit = resolve_family(family.zero_dispersion_distribution)
        assert at_zero == limit.compute_variance(mean, 1.0)[0]


@pytest.mark.parametrize(
    ("name", "dispersion"), [("gaussian", 3.0), ("gamma", 0.01), ("negative_binomial", 0.01)]
)
def test_dispersion_information_approximates_score_variance(name, dispersion):
    family, rng = resolve_family(name), np.random.default_rng(0)
    design, eta = make_design(np.ones(20_000)), family.link.compute_eta(np.full((1, 20_000), 100.0))
    y = family.simulate_responses(eta, family.build_observations(design), dispersion, rng)
    arguments = eta, family.build_observations(design, y), dispersion
    scores = family.compute_dispersion_derivatives(*arguments).log_density
    actual = family.approximate_dispersion_information(*arguments)
    assert actual == pytest.approx([2 * (scores**2).sum()], rel=0.1)


@pytest.mark.parametrize("name", ["gaussian", "gamma", "negative_binomial"])
@pytest.mark.parametrize(("unit", "weight"), [(1, 1), (1e9, 1), (1, 1e-8)])
def test_noiseless_threshold_is_invariant_to_units(name, unit, weight):
    family = resolve_family(name)
    observations = family.build_observations(make_design([unit, 3 * unit], weights=[weight] * 2))
    dispersions = weight * np.array([[1e-12], [1e-10]]) * (unit**2 if family.is_linear else 1)
    expected = [name != "negative_binomial", False]
    assert family.is_noiseless(observations, dispersions).tolist() == expected
    assert family.is_noiseless(observations, dispersions[0, 0]) == expected[0]


@pytest.mark.parametrize(
    ("name", "y", "codes", "columns", "expected"),
    [
        ("binomial", [0, 1, 1], [0, 1, 2], {}, True),
        ("binomial", [0, 1, 1], [0, 1, 1], {}, False),
        ("binomial", [0, 1, 1], [0, 1, 2], {"frequencies": [1, 2, 1]}, False),
        ("binomial", [(0, 1), (1, 1)], [0, 1], {}, False),
        ("binomial", [0, 1, 1], [0, 1, 2], {"weights": [0.1, 0.5, 1]}, True),
        ("binomial", [0, 1, 1], [0, 1, 1], {"weights": [0.1, 0.1, 0.1]}, False),
        ("poisson", [0, 1, 1], [0, 1, 2], {}, False),
    ],
)
def test_single_trial_levels(name, y, codes, columns, expected):
    family, design = resolve_family(name), make_design(y, **columns)
    batch = family.build_observations(design, np.array([y, y]))
    assert family.has_single_trial_levels(batch, np.array(codes)).tolist() == [expected] * 2
    assert family.has_single_trial_levels(batch.select(0), np.array(codes)) == expected
