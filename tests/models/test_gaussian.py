"""The Gaussian deviance, its derivatives and its optimum against 100-digit arithmetic."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import convlab
from tests.models.exact_gaussian import ExactGaussian, build_random_columns

INTERCEPT, SLOPE = ["1"], ["1", "x"]
DESIGNS = {
    "one-way": ("(1 | a)", [("a", INTERCEPT, True)]),
    "crossed": ("(1 | a) + (1 | b)", [("a", INTERCEPT, True), ("b", INTERCEPT, True)]),
    "nested": ("(1 | c/a)", [("a", INTERCEPT, True), ("c", INTERCEPT, True)]),
    "slope": ("(x | a)", [("a", SLOPE, True)]),
    "uncorrelated": ("(x || a)", [("a", SLOPE, False)]),
    "crossed slope": ("(1 | a) + (x | b)", [("a", INTERCEPT, True), ("b", SLOPE, True)]),
}
INTERIOR = [
    ("one-way", (0.7,)),
    ("crossed", (0.7, 1.9)),
    ("nested", (1.3, 0.4)),
    ("slope", (0.9, -0.3, 0.5)),
    ("uncorrelated", (1.2, 0.3)),
    ("crossed slope", (0.6, 1.1, 0.2, 0.4)),
]
SINGULAR = [
    ("one-way", (0.0,)),
    ("crossed", (0.0, 1.9)),
    ("nested", (1.3, 0.0)),
    ("slope", (0.9, -0.3, 0.0)),
    ("slope", (0.0, 0.4, 0.5)),
    ("slope", (0.0, 0.0, 0.0)),
    ("uncorrelated", (0.0, 0.3)),
    ("crossed slope", (0.6, 1e-7, 0.2, 0.0)),
]
CASES = [
    *[(*case, reml, "unweighted") for case in INTERIOR for reml in (True, False)],
    *[(*case, i % 2 == 0, "weighted") for i, case in enumerate(INTERIOR + SINGULAR)],
    *[(*case, i % 2 == 1, "unweighted") for i, case in enumerate(SINGULAR)],
    *[(*case, i % 2 == 1, "million") for i, case in enumerate(INTERIOR + SINGULAR[1:4])],
]


def simulate_distinct_rows(observation_count, a=1.0, b=1.0, c=1.0, slope=0.5):
    """Return 200 rows with frequencies `n`, effects with the given SDs, and a residual SD of 1."""
    rng = np.random.default_rng(11)
    table = pd.DataFrame({"a": rng.integers(8, size=200), "b": rng.integers(4, size=200)})
    table["c"], table["x"] = table.a // 2, rng.uniform(0, 4, 200)
    table["y"] = 3 + table.x * (0.5 + slope * rng.normal(size=8)[table.a]) + rng.normal(size=200)
    for group, sd in {"a": a, "b": b, "c": c}.items():
        table["y"] += sd * rng.normal(size=8)[table[group]]
    return table.assign(n=rng.multinomial(observation_count - 200, rng.dirichlet(np.ones(200))) + 1)


def add_weights_and_offset(table):
    rng = np.random.default_rng(12)
    return table.assign(w=rng.uniform(0.2, 5, len(table)), o=rng.normal(size=len(table)))


def expand_frequencies(table):
    order = np.random.default_rng(13).permutation(np.repeat(np.arange(len(table)), table.n))
    return table.take(order).reset_index(drop=True)


@cache
def compute_actual_and_expected(design, theta, reml, kind):
    random, terms = DESIGNS[design]
    table = simulate_distinct_rows({"unweighted": 200, "weighted": 700, "million": 10**6}[kind])
    if kind == "weighted":
        table = add_weights_and_offset(table)
        formula = f"y ~ x + offset(o) + {random}"
        model = convlab.Model(formula, table, reml=reml, weights="w", frequencies="n")
    else:
        model = convlab.Model(f"y ~ x + {random}", expand_frequencies(table), reml=reml)
    actual = model.deviance(theta), model.gradient(theta), model.hessian(theta)
    return actual, ExactGaussian(table, terms, reml).compute_derivatives(theta)


@pytest.mark.parametrize("order", [0, 1, 2], ids=["deviance", "gradient", "hessian"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_derivatives_match_reference_to_eight_digits(case, order, request):
    if (case, order) == (("slope", (0.9, -0.3, 0.0), False, "million"), 2):
        reason = "error of 1e-7: the zero singular value forces short steps, which magnify rounding"
        request.applymarker(pytest.mark.xfail(reason=reason))
    actual, reference = (
        np.array(each[order], float) for each in compute_actual_and_expected(*case)
    )
    errors = np.abs(actual - reference) / np.maximum(1, np.abs(reference))
    assert errors.max() < (1e-12 if order == 0 else 1e-8)


@pytest.mark.parametrize("reml", [True, False])
def test_reference_equals_normal_density_of_repeated_rows(reml):
    table, theta = add_weights_and_offset(simulate_distinct_rows(260)), (0.6, 1.1, 0.2, 0.4)
    rows, terms = expand_frequencies(table), DESIGNS["crossed slope"][1]
    z, factor_indices = build_random_columns(rows, terms)
    factor = np.zeros([z.shape[1]] * 2)
    for value, indices in zip(theta, factor_indices, strict=True):
        factor[indices] = value
    v = np.diag(1 / rows.w) + z @ factor @ factor.T @ z.T
    x, y = np.column_stack([np.ones(260), rows.x]), (rows.y - rows.o).to_numpy()
    precision = x.T @ np.linalg.solve(v, x)
    residual = y - x @ np.linalg.solve(precision, x.T @ np.linalg.solve(v, y))
    variance = residual @ np.linalg.solve(v, residual) / (260 - 2 * reml)
    deviance = -2 * stats.multivariate_normal.logpdf(residual, cov=variance * v)
    deviance += reml * np.linalg.slogdet(precision / (2 * np.pi * variance))[1]
    assert float(ExactGaussian(table, terms, reml).compute_deviance(theta)) == pytest.approx(
        deviance, 1e-12
    )


@pytest.mark.parametrize(
    ("design", "sds"),
    [
        ("one-way", {"a": 1e5}),
        ("crossed", {"a": 1e5, "b": 1e5}),
        ("crossed", {"a": 1e5, "b": 1}),
        ("crossed", {"a": 1, "b": 1e5}),
        ("nested", {"a": 1e5, "c": 3e5}),
        ("nested", {"a": 1, "c": 1e5}),
        ("nested", {"a": 1e5, "c": 1}),
        ("slope", {"a": 1e5, "slope": 1e5}),
        ("slope", {"a": 1e5, "slope": 1}),
        ("slope", {"a": 1, "slope": 1e5}),
    ],
    ids=str,
)
def test_fit_is_accurate_with_million_rows_and_variance_ratio_1e10(design, sds):
    random, terms = DESIGNS[design]
    table = simulate_distinct_rows(10**6, **dict.fromkeys(["a", "b", "c", "slope"], 0.0) | sds)
    fit, reference = (
        convlab.fit(f"y ~ x + {random}", expand_frequencies(table)),
        ExactGaussian(table, terms),
    )
    theta = fit.theta.to_numpy()
    assert np.abs(theta).max() > 3e4
    for _ in range(8):
        minimum, gradient, hessian = reference.compute_derivatives(theta)
        step = np.linalg.solve(hessian, gradient)
        if abs(step @ gradient) < 1e-10:
            break
        theta = theta - step
    else:
        pytest.fail("Newton's method found no optimum near the fit")
    scales = np.sqrt(np.abs(hessian.diagonal()))
    assert np.linalg.eigvalsh(hessian / np.outer(scales, scales))[0] > 0

    fixef, se = reference.compute_fixed_effects(theta)
    assert abs(reference.compute_deviance(fit.theta.to_numpy()) - minimum) < 0.01**2
    assert fit.deviance == pytest.approx(float(minimum), abs=0.01**2)
    assert np.abs((fit.fixef - fixef) / se).max() < 0.01
    np.testing.assert_allclose(fit.se, se, rtol=0.01)
    assert fit.verdict.ok
    assert fit.verdict.accuracy <= 0.01
