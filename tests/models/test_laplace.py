"""The Laplace deviance and its gradient against a dense implementation."""

import numpy as np
import pytest

import convlab
from convlab.models.deviance_function import DevianceFunction
from tests.models.dense_generalized import (
    FAMILIES_AND_LINKS,
    DenseModel,
    compute_numerical_gradient,
)

FORMULA = "y ~ x + offset(o) + (x | a) + (1 | b)"
TERMS = [("a", ["1", "x"], True), ("b", ["1"], True)]


@pytest.mark.parametrize("theta", [(0.9, -0.2, 0.4, 0.5), (0.9, 0.3, 0.0, 0.0)], ids=str)
@pytest.mark.parametrize("information", ["observed", "expected"])
@pytest.mark.parametrize(("family", "link"), FAMILIES_AND_LINKS)
def test_deviance_and_gradient_match_dense_reference(family, link, information, theta):
    dense = DenseModel(family, link, TERMS)
    model = convlab.Model(FORMULA, dense.table, information=information, **dense.options)
    objective, (x, scales) = DevianceFunction(model.likelihood), dense.build_parameters(theta)
    assert objective(x) == pytest.approx(dense.compute_laplace_deviance(x, information), abs=1e-8)
    expected = compute_numerical_gradient(
        lambda x: dense.compute_laplace_deviance(x, information), x, scales
    )
    np.testing.assert_allclose(
        objective.compute_gradient(x) * scales, expected * scales, 1e-8, 1e-8
    )


def test_negative_binomial_with_zero_dispersion_equals_poisson():
    dense = DenseModel("negative_binomial", "log", TERMS)
    x, _ = dense.build_parameters((0.9, -0.2, 0.4, 0.5))
    x[-1] = 0
    deviance = convlab.Model(FORMULA, dense.table, **dense.options).deviance(x[:4], x[4:6], 0.0)
    assert deviance == pytest.approx(dense.compute_laplace_deviance(x, "observed"), abs=1e-8)


def test_modes_are_found_when_fixed_predictor_is_outside_link_range():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(8), 12)
    table = {"y": rng.gamma(20, (2.0 + group) / 20), "g": group}
    model = convlab.Model("y ~ 1 + (1 | g)", table, family="gamma", link="identity")
    inside, outside = (model.deviance([6.0], [mean], 0.05) for mean in (1e-6, -1e-6))
    assert outside == pytest.approx(inside, abs=1e-4)
