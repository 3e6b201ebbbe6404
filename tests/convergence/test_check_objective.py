"""`check_objective` on functions whose optima are known in closed form."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import Bounds, rosen, rosen_der, rosen_hess
from scipy.special import expit, gammaln

import convlab
from convlab.errors import ConvlabError

POSITIVE = [(0, None), (None, None)]


def check_deviance(function, x, **options):
    return convlab.check_objective(function, x, scale="deviance", **options)


def build_variance_deviance(best_variance):
    return lambda x: (np.exp(2 * x[0]) - best_variance) ** 2 + x[1] ** 2


def compute_total_variance_deviance(variance):
    return 100 * (np.log(variance) + 2 / variance)


def compute_ridge_deviance(x):
    return compute_total_variance_deviance(np.exp(2 * x[0]) + np.exp(2 * x[1])) + x[2] ** 2


def build_covariance_deviance(sample):
    """The covariance is I plus a matrix in glmmTMB's parameters: two log SDs and a correlation."""

    def compute_deviance(x):
        correlation, sds = x[2] / np.hypot(1, x[2]), np.exp(x[:2])
        matrix = np.eye(2) + np.outer(sds, sds) * [[1, correlation], [correlation, 1]]
        return 30 * (np.linalg.slogdet(matrix)[1] + np.trace(np.linalg.solve(matrix, sample)))

    return compute_deviance


def raise_if_negative(x):
    if x[0] < 0:
        raise ValueError("negative variance")
    return (x[0] + 1) ** 2 + (x[1] - x[0]) ** 2


def compute_negative_binomial_deviance(x):
    """For underdispersed counts. Cancellation ruins it as the log size x[1] grows."""
    counts, size = np.tile([2, 3, 4, 3], 25), np.exp(x[1])
    terms = gammaln(counts + size) - gammaln(size) - size * np.log1p(np.exp(x[0] - x[1]))
    return -2 * np.sum(terms + counts * (x[0] - np.logaddexp(x[0], x[1])))


# Each case has a function, a point, the status, and the gap or the parameters to be named.
CASES = {
    "saddle": (lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2, [0, 0], "not_converged", 1),
    "inflection": (lambda x: x[0] ** 3 + x[0] ** 4, [0], "not_converged", 27 / 256),
    "curved valley": (rosen, [-1.2, 1], "not_converged", 24.2),
    "narrow valley": (
        lambda x: 1e6 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2,
        [1, 1],
        "converged",
        0,
    ),
    "quartic minimum": (lambda x: x[0] ** 4 + x[1] ** 2, [0, 0], "converged", 0),
    "distant start": (lambda x: x @ x, [1e6, -1e7], "not_converged", 1.01e14),
    "large offset": (lambda x: np.log1p(1e4 * (x[0] - 1e6) ** 2), [1e6], "converged", 0),
    "log plateau": (build_variance_deviance(1), [-12, 0], "not_converged", 1),
    "deep log plateau": (build_variance_deviance(1), [-300, 0], "not_converged", 1),
    "shallow dip": (build_variance_deviance(0.02), [-30, 0], "not_converged", 4e-4),
    "log boundary": (build_variance_deviance(-1), [-12, 0], "boundary", ["x[0]"]),
    "descent to boundary": (build_variance_deviance(-1), [0, 1], "not_converged", 4),
    "logit plateau": (lambda x: 100 * (expit(x[0]) - 0.3) ** 2, [25], "not_converged", 49),
    "logit boundary": (lambda x: 100 * (expit(x[0]) - 1.3) ** 2, [25], "boundary", ["x[0]"]),
    "straight ridge": (
        lambda x: (x[0] + 3 * x[2]) ** 2 + x[1] ** 2,
        [3, 0, -1],
        "unidentified",
        ["x[0]", "x[2]"],
    ),
    "hyperbolic ridge": (
        lambda x: 50 * (x[0] * x[1] - 2) ** 2 + x[2] ** 2,
        [4, 0.50001, 0],
        "unidentified",
        ["x[0]", "x[1]"],
    ),
    "circular ridge": (lambda x: 50 * (x @ x - 1) ** 2, [1, 0], "unidentified", ["x[0]", "x[1]"]),
    "two variances": (compute_ridge_deviance, [0, 0, 0], "unidentified", ["x[0]", "x[1]"]),
    "end of ridge": (
        compute_ridge_deviance,
        [np.log(2) / 2, -12, 0],
        "unidentified",
        ["x[0]", "x[1]"],
    ),
    "unused parameter": (lambda x: x[0] ** 2, [0, 3], "unidentified", ["x[1]"]),
    "irrelevant correlation": (
        build_covariance_deviance(np.diag([2, 0.8])),
        [0, -14, 2],
        "boundary",
        ["x[1]"],
    ),
    "domain edge": (raise_if_negative, [0, 0], "boundary", ["x[0]"]),
    "descent to domain edge": (raise_if_negative, [1, 3], "not_converged", 7),
    "start at domain edge": (
        lambda x: np.nan if x[0] < 0 else (x[0] - 1) ** 2,
        [0],
        "not_converged",
        1,
    ),
    "oblique domain edge": (
        lambda x: np.nan if x.sum() < 0 else (x[0] + 1) ** 2 + (x[1] + 2) ** 2,
        [0, 0],
        "no_optimum",
        np.inf,
    ),
    "linear": (lambda x: x[1] ** 2 - x[0], [0, 0], "no_optimum", np.inf),
    "logarithmic growth": (lambda x: -np.log(x[0]), [1], "no_optimum", np.inf),
    "logarithmic pole": (lambda x: np.log(x[0]), [1], "no_optimum", np.inf),
    "concave": (lambda x: -np.exp(x[0]), [0], "no_optimum", np.inf),
}


@pytest.mark.parametrize("is_rescaled", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_status_and_gap_do_not_depend_on_units(name, is_rescaled):
    function, x, status, expected = CASES[name]
    units = np.array([1e-3, -1e3, 30])[: len(x)] if is_rescaled else np.ones(len(x))
    verdict = check_deviance(lambda z: function(z / units) + 1234.5 * is_rescaled, units * x)
    assert verdict.status == status
    if status == "boundary":
        assert [phrase.split()[0] for phrase in verdict.singular] == expected
    elif status == "unidentified":
        assert list(verdict.trade_offs) == expected
    else:
        assert verdict.gap == pytest.approx(expected, rel=0.01, abs=1e-5)
    if status == "not_converged":
        decrease = function(np.array(x, float)) - function(verdict.witness.to_numpy() / units)
        assert decrease == pytest.approx(verdict.gap, rel=1e-3)
    else:
        assert verdict.witness is None


@pytest.mark.parametrize("noise_sd", [0, 1e-8, 1e-4])
@pytest.mark.parametrize("distance", [0.002, 0.1, 3])
def test_distance_and_noise_are_measured_under_bad_scaling(distance, noise_sd):
    rng, scales = np.random.default_rng(0), np.array([1e-10, 1, 1e10])
    verdict = check_deviance(
        lambda x: 1e5 + np.sum((x / scales - 5) ** 2) + noise_sd * rng.normal(),
        scales * (5 + distance / 3**0.5),
    )
    assert verdict.status == ("converged" if distance < 0.01 else "not_converged")
    assert verdict.distance == pytest.approx(distance, rel=0.02, abs=1e-3)
    assert noise_sd / 3 <= verdict.noise < 3 * noise_sd + 1e-10
    assert (verdict.accuracy > verdict.tolerance) == (noise_sd == 1e-4)


@pytest.mark.parametrize("round_value", [np.float32, lambda value: round(value, 3)])
def test_rounded_values_count_as_noise(round_value):
    at_optimum, short = (
        check_deviance(lambda x: round_value(1000 + x @ x), x) for x in ([0, 0], [1, 1])
    )
    assert (at_optimum.status, short.status) == ("converged", "not_converged")
    assert short.gap == pytest.approx(2, abs=0.01)
    assert 0.005 < at_optimum.accuracy < 0.1


def test_overwhelming_noise_gives_no_optimum():
    rng = np.random.default_rng(0)
    assert check_deviance(lambda x: x @ x + rng.normal(), [0, 0]).status == "no_optimum"


@pytest.mark.parametrize("log_size", range(4, 22))
def test_cancellation_along_plateau_is_no_witness(log_size):
    counts = np.array([2, 3, 4, 3])
    poisson_deviance = -50 * np.sum(counts * np.log(3) - 3)
    verdict = check_deviance(compute_negative_binomial_deviance, [np.log(3), log_size])
    assert verdict.optimum_deviance == pytest.approx(poisson_deviance, abs=2e-3)
    assert verdict.status == "not_converged" if log_size < 15 else verdict.has_converged


def test_dip_is_found_when_value_at_zero_equals_plateau():
    verdict = check_deviance(build_variance_deviance(0.5), [-12, 0])
    assert (verdict.status, verdict.gap) == ("not_converged", pytest.approx(0.25))


@pytest.mark.parametrize("start", [[0, -14, 2], [-13, -14, 2]])
def test_zero_sd_with_correlation_of_wrong_sign_is_not_converged(start):
    sample = np.array([[2 if start[0] == 0 else 0.9, -0.5], [-0.5, 0.8]])
    function, eigenvalues = build_covariance_deviance(sample), np.linalg.eigvalsh(sample)
    fitted = np.maximum(eigenvalues, 1)
    minimum = 30 * np.sum(np.log(fitted) + eigenvalues / fitted)
    verdict = check_deviance(function, start)
    assert verdict.gap == pytest.approx(function(np.array(start, float)) - minimum, rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_isolated_failures_are_survived(seed):
    rng = np.random.default_rng(seed)

    def compute_deviance(x):
        return np.nan if x[0] not in (0, 1) and rng.random() < 0.05 else x @ x

    assert check_deviance(compute_deviance, [0, 0, 0]).status == "converged"
    assert check_deviance(compute_deviance, [1, 2, 3]).gap == pytest.approx(14)


@pytest.mark.parametrize(
    ("centre", "x", "bounds", "status", "gap"),
    [
        (-1, [0, 0], POSITIVE, "boundary", 0),
        (1, [0, 0], POSITIVE, "not_converged", 1),
        (3, [0.5, 0], Bounds([0, -1e6], [2, 1e6]), "not_converged", 5.5),
        (3, [2, 2], [(None, 2), (None, None)], "boundary", 0),
        (1, [0, 0], [(0, 0), (None, None)], "converged", 0),
    ],
)
def test_bounds_are_respected(centre, x, bounds, status, gap):
    points = []

    def compute_deviance(x):
        points.append(x[0])
        return (x[0] - centre) ** 2 + (x[1] - x[0]) ** 2

    verdict = check_deviance(compute_deviance, x, bounds=bounds)
    assert (verdict.status, verdict.gap) == (status, pytest.approx(gap, abs=1e-5))
    lower, upper = (0, 2) if isinstance(bounds, Bounds) else bounds[0]
    assert (lower is None or min(points) >= lower) and (upper is None or max(points) <= upper)


@pytest.mark.parametrize(("best_variance", "expected"), [(1, "not_converged"), (-1, "boundary")])
def test_zero_gradient_on_bound(best_variance, expected):
    verdict = check_deviance(
        lambda x: (x[0] ** 2 - best_variance) ** 2 + x[1] ** 2, [0, 0], bounds=POSITIVE
    )
    assert verdict.status == expected


def test_covariance_of_ill_conditioned_regression():
    """The correlation matrix of a quadratic in the year has a condition number of 1e11."""
    design, y = np.vander(np.arange(1990.0, 2020), 3), np.random.default_rng(0).normal(size=30)
    scales = design.max(axis=0)
    inverse = np.linalg.pinv(design / scales) / scales[:, None]
    verdict = check_deviance(lambda x: np.sum((y - design @ x) ** 2), inverse @ y)
    assert verdict.status == "converged"
    assert verdict.covariance.to_numpy() == pytest.approx(inverse @ inverse.T, rel=1e-4)


@pytest.mark.parametrize(("has_gradient", "max_count"), [(False, 12_000), (True, 1200)])
def test_sixty_parameters(has_gradient, max_count):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(90, 60)) * 10 ** rng.uniform(-3, 3, 60)
    x = np.linalg.lstsq(design, rng.normal(size=90))[0]
    verdict = convlab.check_objective(
        lambda x: np.log(np.cosh(design @ x)).sum(),
        x,
        scale="negative_log_likelihood",
        gradient=(lambda x: np.tanh(design @ x) @ design) if has_gradient else None,
    )
    assert verdict.gap == pytest.approx(2 * np.log(np.cosh(design @ x)).sum())
    assert verdict.evaluations < max_count


@pytest.mark.parametrize(
    ("derivatives", "wrong"),
    [
        ({"gradient": rosen_der, "hessian": rosen_hess}, None),
        ({"gradient": lambda x: np.full(2, np.nan)}, None),
        ({"gradient": lambda x: rosen_der(x) + np.array([0, 1])}, "gradient"),
        ({"gradient": lambda x: rosen_der(x) / 2}, "gradient"),
        ({"gradient": lambda x: 0 * x}, "gradient"),
        (
            {"gradient": rosen_der, "hessian": lambda x: np.diag(rosen_hess(x).diagonal())},
            "Hessian",
        ),
    ],
)
@pytest.mark.parametrize("x", [[1.0, 1.0], [0.5, 0.25]])
def test_wrong_derivatives_are_reported_and_ignored(x, derivatives, wrong):
    verdict = check_deviance(rosen, x, **derivatives)
    assert verdict.gap == pytest.approx(rosen(x), abs=1e-5)
    assert verdict.covariance.to_numpy() == pytest.approx(
        2 * np.linalg.inv(rosen_hess([1, 1])), rel=0.02
    )
    assert [note.split()[2] for note in verdict.notes] == [wrong] * bool(wrong)


@pytest.mark.parametrize("hessian", [None, lambda x: np.diag(2 + 12 * x**2)])
def test_gradient_without_cross_term_does_not_hide_saddle(hessian):
    verdict = check_deviance(
        lambda x: x @ x + 3 * x[0] * x[1] + np.sum(x**4),
        [0, 0],
        gradient=lambda x: 2 * x + 4 * x**3,
        hessian=hessian,
    )
    assert (verdict.status, verdict.gap) == ("not_converged", pytest.approx(1 / 8, rel=1e-4))
    assert verdict.notes[0].startswith("The supplied gradient is wrong")


@pytest.mark.parametrize(("x", "expected"), [([1, 1], "no_optimum"), ([-1.2, 1], "not_converged")])
def test_exhausted_budget_never_passes(x, expected):
    calls = []
    verdict = check_deviance(lambda x: calls.append(x) or rosen(x), x, max_evaluations=14)
    assert (verdict.status, verdict.optimum) == (expected, None)
    assert len(calls) == verdict.evaluations <= 14
    assert "budget of 14 evaluations" in str(verdict)
    assert expected == "no_optimum" or rosen(x) - rosen(verdict.witness) == pytest.approx(
        verdict.gap
    )


def test_further_starts_find_better_optimum():
    verdict = check_deviance(lambda x: min(x[0] ** 2, (x[0] - 3) ** 2 - 1), [0], starts=8)
    assert (verdict.status, verdict.ok) == ("converged", False)
    assert verdict.better_optimum.iloc[0] == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize(("factor", "expected"), [(1.05, True), (0.85, False)])
def test_reported_covariance_is_checked(factor, expected):
    verdict = convlab.check_objective(
        lambda x: -((x[0] - 1) ** 2 + (x[1] - 4) ** 2 / 4) / 2,
        pd.Series({"a": 1.0, "b": 4.0}),
        scale="log_likelihood",
        covariance=pd.DataFrame({"b": {"b": (2 * factor) ** 2}}),
    )
    assert (verdict.status, verdict.ok) == ("converged", expected)
    assert verdict.coefficients.loc["b", "p_value"] == pytest.approx(0.0455, abs=1e-4)
    assert ("At the optimum" in str(verdict)) != expected
    assert json.loads(json.dumps(verdict.to_dict()))["ok"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": "loglik"}, "scale is 'deviance'"),
        ({"x": [1, np.nan]}, r"x\[1\] is nan"),
        ({"x": [[1, 2]]}, "shape is"),
        ({"names": ["a"]}, "1 names for 2"),
        ({"names": ["a", "a"]}, "called 'a'"),
        ({"bounds": [(0, 1)]}, "each of the 2"),
        ({"bounds": [(0, 1), (0, 1)]}, r"x\[1\] is 2, outside"),
        ({"bounds": [(1, 0), (0, 3)]}, "not in order"),
        ({"objective": lambda x: x}, "objective must return one number"),
        ({"objective": lambda x: x[5]}, "IndexError"),
        ({"objective": lambda x: None}, "not finite at the estimate"),
        ({"gradient": lambda x: 1.0}, r"gradient must return an array of shape \(2,\)"),
        ({"hessian": rosen_hess}, "only together with gradient"),
        ({"covariance": np.eye(3)}, r"shape \(2, 2\)"),
        ({"max_evaluations": 0}, "max_evaluations is a whole number"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(ConvlabError, match=message):
        convlab.check_objective(**{"objective": rosen, "x": [1, 2], "scale": "deviance"} | options)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_ridge_between_bounded_variances(has_gradient):
    def compute_gradient(x):
        return np.full(2, 100 * (x.sum() - 2) / x.sum() ** 2)

    verdict = check_deviance(
        lambda x: compute_total_variance_deviance(x.sum()),
        [1.5, 0.5],
        gradient=compute_gradient if has_gradient else None,
        bounds=[(0, None)] * 2,
    )
    assert (verdict.status, verdict.trade_offs) == ("unidentified", ("x[0]", "x[1]"))


@pytest.mark.parametrize("tolerance", [1e-4, 0.01, 0.5])
def test_plateau_that_ends_at_bound(tolerance):
    verdict = check_deviance(
        lambda x: (np.exp(2 * x[0]) - 1) ** 2,
        [-20],
        gradient=lambda x: 4 * np.exp(2 * x) * (np.exp(2 * x) - 1),
        bounds=[(-20, 20)],
        tolerance=tolerance,
    )
    assert (verdict.status, verdict.gap, verdict.notes) == ("not_converged", pytest.approx(1), ())
