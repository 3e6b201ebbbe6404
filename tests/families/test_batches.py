"""A batch must give the results of its members, evaluated one by one."""

from dataclasses import replace

import numpy as np
import pytest

from convlab.errors import ConvlabError
from convlab.families import resolve_family
from tests.families.designs import for_each_family, make_design

pytestmark = pytest.mark.filterwarnings("error")

MEMBER_COUNT, ROW_COUNT = 4, 6
DISPERSIONS = np.array([[0.4], [0.05], [2.0], [1e-3]])
WEIGHTS = {"weights": [2, 3, 1, 1, 4, 2], "frequencies": [1, 0.5, 3, 1, 1, 2]}


def make_batch(family, max_count, **columns):
    """Return a design, and responses whose last member has counts up to `max_count`."""
    rng = np.random.default_rng(0)
    limits = np.array([2, 4, 9, max_count])[:, None, None]
    responses = rng.integers(limits + 1, size=(MEMBER_COUNT, ROW_COUNT, 2)).astype(float)
    if not family.mean_is_probability:
        responses = responses[..., 0] + (not family.is_discrete)
    elif max_count == 1:
        responses = responses[..., 0] % 2
    return make_design(responses[0], **columns), responses


def draw_eta(*leading_shape):
    return np.random.default_rng(1).uniform(0.2, 2, (*leading_shape, MEMBER_COUNT, ROW_COUNT))


def evaluate_methods(family, eta, observations, dispersion):
    """Return the results of all methods: those for each row, and those for each member."""
    arguments = eta, observations, dispersion
    log_likelihood, score, information = family.expand_log_likelihood(*arguments)
    row_results = [
        family.compute_log_density(*arguments),
        score,
        information,
        family.compute_information_derivative(*arguments),
        family.compute_information_derivative(*arguments, family.expand_log_likelihood(*arguments)),
        *family.compute_expected_information(*arguments),
        *family.compute_dispersion_derivatives(*arguments),
        family.compute_deviance_residuals(*arguments),
        family.compute_variance(family.link.compute_mean(eta), dispersion),
    ]
    member_results = [
        log_likelihood,
        family.approximate_dispersion_information(*arguments),
        family.estimate_dispersion(eta, observations),
    ]
    return np.array(row_results), np.array(member_results)


@for_each_family
@pytest.mark.parametrize("max_count", [1, 30, 5000])
@pytest.mark.parametrize("columns", [{}, WEIGHTS], ids=["unweighted", "weighted"])
def test_batch_equals_members(family, max_count, columns):
    design, responses = make_batch(family, max_count, **columns)
    batch, eta = family.build_observations(design, responses), draw_eta(2)
    row_results, member_results = evaluate_methods(family, eta, batch, DISPERSIONS)
    np.testing.assert_allclose(member_results[0], row_results[0].sum(axis=-1), rtol=1e-13)
    initial_eta = family.compute_initial_eta(batch)
    assert np.isfinite(family.expand_log_likelihood(initial_eta, batch, 0.4).log_likelihood).all()
    for index, response in enumerate(responses):
        member = family.build_observations(replace(design, response=response))
        np.testing.assert_array_equal(initial_eta[index], family.compute_initial_eta(member))
        for observations in (member, batch.select(index)):
            expected = evaluate_methods(family, eta[1, index], observations, DISPERSIONS[index, 0])
            np.testing.assert_allclose(row_results[:, 1, index], expected[0], rtol=1e-12)
            np.testing.assert_allclose(member_results[:, 1, index], expected[1], rtol=1e-12)


@for_each_family
@pytest.mark.parametrize("max_count", [30, 5000])
@pytest.mark.parametrize("dispersion", [0.4, DISPERSIONS], ids=["float", "array"])
def test_unbatched_observations_broadcast(family, max_count, dispersion):
    design, responses = make_batch(family, max_count, **WEIGHTS)
    single = family.build_observations(replace(design, response=responses[-1]))
    repeated = family.build_observations(design, responses[[-1] * MEMBER_COUNT])
    assert single.select(np.array([2, 0])) is single
    assert (single.batch_size, repeated.batch_size) == (None, MEMBER_COUNT)
    actual = evaluate_methods(family, draw_eta(3), single, dispersion)
    expected = evaluate_methods(family, draw_eta(3), repeated, dispersion)
    for actual_results, expected_results in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_results, expected_results, rtol=1e-13)


@for_each_family
@pytest.mark.parametrize("indices", [[3, 0, 3], [1], [True, False, False, True]])
def test_select_picks_members(family, indices):
    design, responses = make_batch(family, 30, **WEIGHTS)
    batch, eta, indices = (
        family.build_observations(design, responses),
        draw_eta(),
        np.array(indices),
    )
    expected = evaluate_methods(family, eta, batch, DISPERSIONS)
    actual = evaluate_methods(family, eta[indices], batch.select(indices), DISPERSIONS[indices])
    for actual_results, expected_results in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_results, expected_results[:, indices], rtol=1e-13)


@for_each_family
@pytest.mark.parametrize("max_count", [1, 30, 5000])
def test_invalid_member_does_not_affect_others(family, max_count):
    design, responses = make_batch(family, max_count)
    batch, eta = family.build_observations(design, responses), draw_eta()
    expected = family.expand_log_likelihood(eta, batch, DISPERSIONS)
    eta[0, 2], eta[2, 4] = np.nan, -1.0 if family.requires_positive_eta else np.nan
    arguments = eta, batch, DISPERSIONS
    actual = family.expand_log_likelihood(*arguments)
    assert actual.log_likelihood[[0, 2]].tolist() == [-np.inf, -np.inf]
    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_field[[1, 3]], expected_field[[1, 3]])
    derivatives = [
        family.compute_information_derivative(*arguments),
        *family.compute_expected_information(*arguments),
        *family.compute_dispersion_derivatives(*arguments),
    ]
    assert np.isfinite(np.array(derivatives)[:, [1, 3]]).all()


@pytest.mark.parametrize("max_count", [30, 5000])
def test_member_with_zero_alpha_is_poisson(max_count):
    family, poisson = resolve_family("negative_binomial"), resolve_family("poisson")
    design, responses = make_batch(family, max_count)
    batch, alpha = family.build_observations(design, responses), np.array([[0.5], [0], [2], [0]])
    actual = family.expand_log_likelihood(draw_eta(), batch, alpha)
    expected = poisson.expand_log_likelihood(draw_eta(), batch, 1.0)
    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_field[[1, 3]], expected_field[[1, 3]], rtol=1e-14)


@for_each_family
def test_simulated_batch_is_valid(family):
    design, responses = make_batch(family, 30, **WEIGHTS)
    observations, rng = family.build_observations(design), np.random.default_rng(0)
    simulated = family.simulate_responses(draw_eta(), observations, DISPERSIONS, rng)
    assert simulated.shape == responses.shape
    batch = family.build_observations(design, simulated)
    np.testing.assert_array_equal(batch.total_weights, observations.total_weights, strict=True)


def test_batch_errors_identify_member_and_shape():
    family, design = resolve_family("poisson"), make_design([1, 2])
    with pytest.raises(ConvlabError, match=r"in response 2: row 1 \(-3\)"):
        family.build_observations(design, np.array([[1, 2], [-3, 2]]))
    with pytest.raises(ConvlabError, match=r"has shape \(2,\)"):
        family.build_observations(design, np.array([1, 2]))
