"""Quadrature against direct integration, and its gradient against differences of its deviance."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, SpectralParameters
from convlab.models.deviance_function import DevianceFunction
from convlab.models.likelihood import quadrature
from tests.models.dense_generalized import (
    FAMILIES_AND_LINKS,
    DenseModel,
    compute_numerical_gradient,
)

SLOPE = [("a", ["1", "x"], True)]
TOENAIL = "outcome ~ treatment * time + (1 | patientID)"


def build_likelihood(dense, random, point_count, **options):
    formula = f"y ~ x + offset(o) + {random}"
    return convlab.Model(
        formula, dense.table, quadrature=point_count, **dense.options | options
    ).likelihood


def build_coarse_likelihood(random="(x | a)", **options):
    """Return a likelihood with so few nodes that their orientation affects the deviance."""
    dense = DenseModel("binomial", "logit", SLOPE, row_count=20)
    dense.table["v"] = np.cos(np.arange(20))
    return build_likelihood(dense, random, 3, **options)


def build_rotation(size, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]


@pytest.mark.parametrize(("family", "link"), FAMILIES_AND_LINKS)
def test_one_effect_matches_direct_integration(family, link):
    dense = DenseModel(family, link, [("a", ["1"], True)])
    x, _ = dense.build_parameters([1.0])
    deviance = DevianceFunction(build_likelihood(dense, "(1 | a)", 40))(x)
    assert deviance == pytest.approx(dense.integrate_deviance(x, 0.02), abs=1e-8)


@pytest.mark.parametrize(
    ("family", "link", "random", "theta", "information"),
    [
        ("binomial", "logit", "(x | a)", (1.5, -0.6, 1.0), "observed"),
        ("binomial", "logit", "(x | a)", (0.0, 0.6, 1.0), "observed"),
        ("binomial", "probit", "(x || a)", (1.5, 1.0), "expected"),
        ("gamma", "log", "(x | a)", (0.5, 0.2, 0.3), "expected"),
        ("negative_binomial", "log", "(x | a)", (0.8, 0.3, 0.0), "observed"),
    ],
)
def test_two_effects_match_direct_integration(family, link, random, theta, information):
    dense = DenseModel(family, link, [("a", ["1", "x"], len(theta) == 3)], row_count=20)
    x, _ = dense.build_parameters(theta)
    deviance = DevianceFunction(build_likelihood(dense, random, 30, information=information))(x)
    assert deviance == pytest.approx(dense.integrate_deviance(x, 0.125), abs=1e-8)


def test_toenail_estimates_match_reference_values():
    fit = convlab.fit(TOENAIL, convlab.datasets.load("toenail"), family="binomial", quadrature=50)
    assert fit.verdict.status == "converged"
    assert (round(fit.theta.iloc[0], 2), round(fit.fixef.iloc[0], 2)) == (4.01, -1.62)


@pytest.mark.parametrize("information", ["observed", "expected"])
@pytest.mark.parametrize(("family", "link"), FAMILIES_AND_LINKS)
def test_gradient_matches_differences_and_one_point_equals_laplace(family, link, information):
    dense = DenseModel(family, link, SLOPE, row_count=20)
    x, scales = dense.build_parameters((1.0, -0.3, 0.6))
    for point_count in (4, 1):
        laplace = build_likelihood(dense, "(x | a)", 1, information=information)
        objective = DevianceFunction(
            quadrature.QuadratureLikelihood(
                laplace.design, laplace.family, point_count, laplace.uses_expected_information
            )
        )
        expected = (
            compute_numerical_gradient(objective, x, scales)
            if point_count > 1
            else DevianceFunction(laplace).compute_gradient(x)
        )
        np.testing.assert_allclose(
            objective.compute_gradient(x) * scales, expected * scales, 1e-7, 1e-7
        )
    assert objective(x) == pytest.approx(dense.compute_laplace_deviance(x, information), abs=1e-8)


def test_nodes_outside_link_range_have_zero_weight():
    dense = DenseModel("gamma", "identity", [("a", ["1"], True)], row_count=5)
    objective, x = (
        DevianceFunction(build_likelihood(dense, "(1 | a)", 150)),
        np.array([4, 12, 0.3, 0.8]),
    )
    assert objective(x) == pytest.approx(dense.integrate_deviance(x, 0.005), abs=1e-5)
    np.testing.assert_allclose(
        objective.compute_gradient(x), compute_numerical_gradient(objective, x, x, 1e-4), 1e-6
    )


@pytest.mark.parametrize(
    "scales", [(2, 1, 0.5), (1, 1, 1), (2, 2, ZERO_SINGULAR_VALUE), (2, *[ZERO_SINGULAR_VALUE] * 2)]
)
def test_deviance_and_gradient_are_invariant_to_square_root_of_covariance(scales):
    likelihood, fixef = build_coarse_likelihood("(x + v | a)"), np.array([[0.2, -0.1]])
    parametrization = likelihood.parametrization
    point = SpectralParameters(build_rotation(3)[None], np.array([scales], float), fixef)
    others = [point._replace(eigenvectors=point.eigenvectors * [1, -1, 1])]
    others += [
        parametrization.build_point(point.factor @ build_rotation(3, s), fixef) for s in (1, 2)
    ]
    expected = likelihood.evaluate(point)
    for other in others:
        actual = likelihood.evaluate(other)
        assert actual.value == pytest.approx(expected.value, abs=1e-10)
        transported = np.matvec(parametrization.build_transport(actual, expected), actual.gradient)
        np.testing.assert_allclose(transported, expected.gradient, atol=1e-8)


@pytest.mark.parametrize("small", [ZERO_SINGULAR_VALUE, 1e-12, 1e-7, 1e-5, 1e-3, 1.5])
@pytest.mark.parametrize(
    ("random", "large", "eigenvectors"),
    [
        ("(1 | a)", [], np.eye(1)),
        ("(x | a)", [1.5], build_rotation(2)),
        ("(x | a)", [1.5], np.eye(2)[::-1]),
        ("(x | a)", [], build_rotation(2)),
        ("(x || a)", [1.5], np.eye(2)),
        ("(x + v | a)", [1.5], build_rotation(3)),
        ("(x + v | a)", [2.0, 1.5], build_rotation(3)),
    ],
)
def test_covariance_gradient_at_small_and_equal_singular_values(random, large, eigenvectors, small):
    likelihood, size, fixef = (
        build_coarse_likelihood(random),
        len(eigenvectors),
        np.array([[0.2, -0.1]]),
    )
    parametrization, identity, h = likelihood.parametrization, np.eye(size), 4e-6
    point = SpectralParameters(
        eigenvectors[None], np.array([[*large, *[small] * size][:size]]), fixef
    )
    (gradient,) = likelihood.evaluate(point).covariance_gradient
    for i, j in zip(parametrization.pattern.rows, parametrization.pattern.columns, strict=True):
        v = identity[i] + identity[j]
        deviances = [
            likelihood.evaluate(parametrization.build_point(factor[None], fixef)).value[0]
            for k in range(4)
            for factor in [np.column_stack([point.factor[0], eigenvectors @ v * (k * h) ** 0.5])]
        ]
        derivative = np.dot([-11, 18, -9, 2], deviances) / (6 * h)
        assert v @ gradient @ v == pytest.approx(derivative, rel=1e-6, abs=1e-6)


def test_fit_reaches_boundary_optimum():
    table = pd.DataFrame({"g": np.arange(60) // 6, "y": [0, 1, 0, 0, 1, 1] * 10})
    fit = convlab.fit("y ~ 1 + (1 | g)", table, family="binomial", quadrature=9)
    assert (fit.verdict.status, fit.theta.iloc[0]) == ("boundary", 0)
    assert fit.deviance == pytest.approx(120 * np.log(2))


def test_fit_is_invariant_to_row_order_units_level_names_and_frequencies():
    table = DenseModel("poisson", "log", SLOPE).table
    other = table.loc[table.index.repeat(table.n)].sample(frac=1, random_state=1)
    other = other.assign(x=1000 * (other.x + 2), a="level " + (9 - other.a).astype(str))
    first, second = (
        convlab.fit("y ~ x + (x | a)", data, family="poisson", quadrature=3, frequencies=counts)
        for data, counts in [(table, "n"), (other, None)]
    )
    assert second.deviance == pytest.approx(first.deviance, abs=1e-8)
    assert 1000 * second.se["x"] == pytest.approx(first.se["x"], rel=1e-3)


def test_peak_memory_is_independent_of_node_count():
    table, peaks = convlab.datasets.load("toenail"), []
    formula = "outcome ~ time + (time | patientID)"
    for point_count in (8, 8, 32):
        model = convlab.Model(formula, table, family="binomial", quadrature=point_count)
        tracemalloc.start()
        DevianceFunction(model.likelihood).compute_gradient(np.array([3, 0.1, 0.3, -1, -0.4]))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize(
    ("random", "family", "point_count", "message"),
    [
        ("(1 | a) + (1 | b)", "poisson", 5, "single grouping factor, and the model has a, b"),
        ("(1 | a)", "gaussian", 5, "Gaussian"),
        ("(1 | a)", "poisson", 10**9, "limit of 201"),
        ("(x + o | a)", "poisson", 40, "3 effects of a .* 50,000 nodes"),
        *[
            ("(1 | a)", "poisson", invalid, "number of points")
            for invalid in (0, 2.5, "9", True, None)
        ],
    ],
)
def test_unsupported_quadrature_is_rejected(random, family, point_count, message):
    table = DenseModel("poisson", "log", SLOPE).table
    with pytest.raises(convlab.ConvlabError, match=message):
        convlab.Model(f"y ~ x + {random}", table, family=family, quadrature=point_count)


def test_with_settings_keeps_row_labels_and_other_settings():
    table = DenseModel("poisson", "identity", SLOPE).table.rename(index="row {}".format)
    table.loc["row 3", "x"] = np.nan
    formula, options = "y ~ x + (1 | a)", {"family": "poisson", "link": "identity"}
    for given, changes in [
        ({}, {"reml": False}),
        (options | {"information": "expected"}, {"quadrature": 3}),
    ]:
        model = convlab.Model(formula, table, **given)
        other, direct = (
            model.with_settings(**changes),
            convlab.Model(formula, table, **given | changes),
        )
        assert other.deviance(0.8) == direct.deviance(0.8) != model.deviance(0.8)
        assert other.row_labels.equals(table.index.drop("row 3"))
