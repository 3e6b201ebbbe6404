"""Every family and link against textbook densities, differenced in 400-digit arithmetic."""

import mpmath
import numpy as np
import pytest

from convlab.families import FAMILIES, resolve_family
from tests.families.designs import make_design

pytestmark = pytest.mark.filterwarnings("error")

mp = mpmath.mp.clone()
mp.dps = 400
STEP = mp.mpf(10) ** -30
INVERSE_LINKS = {
    "log": mp.exp,
    "identity": lambda eta: eta,
    "inverse": lambda eta: 1 / eta,
    "sqrt": lambda eta: eta**2,
    "logit": lambda eta: 1 / (1 + mp.exp(-eta)),
    "probit": mp.ncdf,
    "cloglog": lambda eta: -mp.expm1(-mp.exp(eta)),
}
FAMILY_LINK_PAIRS = [
    (name, link.name) for name, family_class in FAMILIES.items() for link in family_class.links
]


def evaluate_textbook_density(name, link, y, weight, eta, dispersion):
    """Return the log-density and the expected information."""
    mean = INVERSE_LINKS[link](eta)
    inner_step = STEP**2
    mean_derivative = (
        INVERSE_LINKS[link](eta + inner_step) - INVERSE_LINKS[link](eta - inner_step)
    ) / (2 * inner_step)
    if name == "binomial":
        s, f = map(mp.mpf, y)
        complement = mp.exp(-mp.exp(eta)) if link == "cloglog" else INVERSE_LINKS[link](-eta)
        mean_derivative = {
            "logit": mean * complement,
            "probit": mp.npdf(eta),
            "cloglog": mp.exp(eta) * complement,
        }[link]
        log_mean = mp.log(mean) if mean < 0.5 else mp.log1p(-complement)
        log_complement = mp.log(complement) if complement < 0.5 else mp.log1p(-mean)
        density = weight * (mp.log(mp.binomial(s + f, s)) + s * log_mean + f * log_complement)
        return density, weight * (s + f) * mean_derivative**2 / (mean * complement)
    y = mp.mpf(y)
    if name == "gaussian":
        variance = dispersion
        density = mp.log(mp.npdf(y, mean, mp.sqrt(dispersion / weight)))
    elif name == "gamma":
        variance, shape = dispersion * mean**2, weight / dispersion
        density = shape * (mp.log(shape * y / mean) - y / mean) - mp.loggamma(shape) - mp.log(y)
    elif name == "poisson":
        variance = mean
        density = weight * (y * mp.log(mean) - mean - mp.loggamma(y + 1))
    else:
        variance, size = mean + dispersion * mean**2, 1 / dispersion
        density = mp.loggamma(y + size) - mp.loggamma(size) - mp.loggamma(y + 1)
        density += y * mp.log(mean / (mean + size)) + size * mp.log(size / (mean + size))
        density *= weight
    return density, weight * mean_derivative**2 / variance


def compute_reference(name, link, y, weight, eta, dispersion):
    eta, dispersion = mp.mpf(eta), mp.mpf(dispersion or "1e-110")

    def differentiate_in_eta(trial_dispersion):
        (a, _), (b, below), (c, fisher), (d, above), (e, _) = (
            evaluate_textbook_density(name, link, y, weight, eta + k * STEP, trial_dispersion)
            for k in range(-2, 3)
        )
        first, second = (d - b) / (2 * STEP), (b - 2 * c + d) / STEP**2
        third = (e - 2 * d + 2 * b - a) / (2 * STEP**3)
        return np.array([c, first, -second, fisher, -third, (above - below) / (2 * STEP)])

    base_values = differentiate_in_eta(dispersion)
    perturbed_values = (
        differentiate_in_eta(dispersion * (1 + STEP))
        if FAMILIES[name].dispersion_name
        else base_values
    )
    return np.array(
        [*base_values, *((perturbed_values - base_values)[:4] / (dispersion * STEP))], dtype=float
    )


def assert_matches_reference(
    name, link, y, eta, dispersion, weight=None, frequency=None, rtol=1e-11, atol=0.0
):
    family = resolve_family(name, link)
    columns = {"weights": weight, "frequencies": frequency}
    observations = family.build_observations(
        make_design([y], **{key: [x] for key, x in columns.items() if x})
    )
    arguments = np.array([float(eta)]), observations, dispersion
    total, score, information = family.expand_log_likelihood(*arguments)
    fisher, fisher_by_eta, fisher_by_dispersion = family.compute_expected_information(*arguments)
    actual = [family.compute_log_density(*arguments), score, information, fisher]
    actual += [family.compute_information_derivative(*arguments), fisher_by_eta]
    actual += [*family.compute_dispersion_derivatives(*arguments), fisher_by_dispersion]
    shortcut = family.compute_information_derivative(
        *arguments, family.expand_log_likelihood(*arguments)
    )
    reference = (frequency or 1) * compute_reference(
        name, link, y, weight or 1, float(eta), dispersion
    )
    case = f"y={y}, eta={eta}, dispersion={dispersion}"
    np.testing.assert_allclose(np.ravel(actual), reference, rtol=rtol, atol=atol, err_msg=case)
    np.testing.assert_allclose(shortcut, reference[4], rtol=rtol, atol=atol, err_msg=case)
    np.testing.assert_allclose(total, reference[0], rtol=rtol, atol=atol, err_msg=case)


@pytest.mark.parametrize(("name", "link"), FAMILY_LINK_PAIRS)
@pytest.mark.parametrize(("weight", "frequency"), [(None, None), (1.7, 2.5)])
def test_ordinary_values(name, link, weight, frequency):
    responses = {
        "binomial": [(0, 1), (1, 0), (3, 8), (0, 0), (700, 450)],
        "gamma": [0.03, 7.3],
        "gaussian": [-1.5],
    }
    for y in responses.get(name, [0, 1, 6, 900]):
        for eta in (0.31, 2.2):
            assert_matches_reference(name, link, y, eta, 0.37, weight, frequency, atol=1e-40)


@pytest.mark.parametrize(
    ("link", "etas"),
    [
        ("logit", [-700, -40, -1e-3, 0, 40, 700]),
        ("probit", [-300, -37, -8, -5.01, -4.99, 0.01, 8, 37]),
        ("cloglog", [-40, -15, -2.31, -2.29, 0.01, 3, 6, 30]),
    ],
)
def test_binomial_tails(link, etas):
    for y in [(0, 1), (1, 0), (4, 0), (2, 3)]:
        for eta in etas:
            assert_matches_reference("binomial", link, y, eta, 1.0, rtol=1e-10, atol=1e-305)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("trials", [1e9, 1e10])
def test_large_trial_counts(link, trials):
    eta = resolve_family("binomial", link).link.compute_eta(0.30002)
    assert_matches_reference("binomial", link, (0.3 * trials, 0.7 * trials), eta, 1.0, rtol=1e-10)
    rare_eta = resolve_family("binomial", link).link.compute_eta(5 / trials)
    assert_matches_reference("binomial", link, (3, trials), rare_eta, 1.0, rtol=1e-10)


@pytest.mark.parametrize("alpha", [0.0, 1e-60, 1e-12, 1e-5, 0.09, 0.11, 1e3])
@pytest.mark.parametrize("link", ["log", "identity"])
def test_negative_binomial_over_range_of_alpha(alpha, link):
    compute_eta = resolve_family("negative_binomial", link).link.compute_eta
    for y, mean in [(0, 1e-6), (0, 3e5), (3, 1.2), (150, 171.0), (1e9, 1.0001e9), (1e9, 7.0)]:
        # One rounding of a mean of 1e9 moves y - μ by 1e-12 of itself.
        assert_matches_reference(
            "negative_binomial", link, y, compute_eta(mean), alpha, atol=1e-150 if alpha else 1e-90
        )


@pytest.mark.parametrize("link", ["log", "identity"])
def test_poisson_over_range_of_counts(link):
    compute_eta = resolve_family("poisson", link).link.compute_eta
    for y, mean in [(0, 1e-6), (200, 190.0), (201, 190.0), (1e10, 1.0003e10), (1e10, 7.0)]:
        assert_matches_reference("poisson", link, y, compute_eta(mean), 1.0, atol=1e-90)


@pytest.mark.parametrize("shape", [1e-3, 9.0, 11.0, 1e5, 1e10])
def test_gamma_shapes(shape):
    # One rounding of the mean moves y - μ, which is about μ/√shape, by 1e-11 of itself.
    for mean in (5 * (1 + 2 / np.sqrt(shape)), 1e-9, 1e9):
        assert_matches_reference(
            "gamma", "log", 5.0, np.log(mean), 1 / shape, rtol=1e-10, atol=1e-30
        )
