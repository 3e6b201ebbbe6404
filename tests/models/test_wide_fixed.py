"""Models with a fixed factor of many levels, whose sparse computations must match dense ones."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.formula import sparsity
from convlab.formula.build import build_design
from convlab.formula.limits import MAX_BYTES
from convlab.models.diagnostics.separation import find_separation
from convlab.models.likelihood.row_vectors import SparseVectors
from convlab.optimizers import hessian
from convlab.optimizers.predicted_hessian import correct_prediction


def simulate_table(row_count, level_count, group_count):
    rng = np.random.default_rng(0)
    f, g, h = (rng.integers(count, size=row_count) for count in (level_count, group_count, 8))
    x, weights = rng.normal(size=row_count), rng.uniform(0.5, 2, row_count)
    eta = 0.5 * (np.sin(f) + np.cos(g) * x + np.sin(h)) + np.sin(g)
    return pd.DataFrame(
        {
            "gaussian": eta + rng.normal(size=row_count),
            "binomial": 1.0 * (rng.logistic(size=row_count) < eta),
            "poisson": rng.poisson(np.exp(eta)),
            "gamma": rng.gamma(5, np.exp(eta) / 5),
            "x": x,
            "time": x + 1e6,
            "f": pd.Categorical(f),
            "coarse": pd.Categorical(f // 4),
            "g": g,
            "h": h,
            "w": weights,
        }
    )


@pytest.fixture(scope="module")
def data():
    return simulate_table(600, 12, 30)


@pytest.fixture
def run_dense_and_sparse(monkeypatch):
    """Return a function that calls its argument before and after small matrices become sparse."""

    def run(function):
        dense = function()
        for name in "_MIN_SIZE", "MIN_SPARSE_STORAGE_SIZE":
            monkeypatch.setattr(sparsity, name, 0)
        monkeypatch.setattr(sparsity, "_MIN_COLUMN_COUNT", 8)
        monkeypatch.setattr(sparsity, "_MAX_DENSITY", 0.6)
        return dense, function()

    return run


@pytest.mark.parametrize(
    ("fixed", "contrasts"),
    [("x * f", None), ("0 + f + coarse:poly(x, 2)", None), ("time + f + coarse", {"f": "sum"})],
)
def test_sparse_design_equals_dense_design(data, fixed, contrasts, run_dense_and_sparse):
    dense, sparse = run_dense_and_sparse(
        lambda: build_design(f"gamma ~ {fixed} + (x | g)", data, weights="w", contrasts=contrasts)
    )
    assert isinstance(dense.fixed, np.ndarray) and not isinstance(sparse.fixed, np.ndarray)
    assert (sparse.fixed_names, sparse.aliased) == (dense.fixed_names, dense.aliased)
    np.testing.assert_array_equal(sparse.fixed, dense.fixed)
    np.testing.assert_array_equal(sparse.terms[0].values, dense.terms[0].values)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("gaussian ~ x + f + (x | g) + (1 | h)", {"weights": "w"}),
        ("gaussian ~ f * time + (1 | g)", {}),
        ("binomial ~ time + f + (1 | g)", {"quadrature": "accurate"}),
        ("binomial ~ x + f + (1 | g)", {"quadrature": "accurate", "link": "probit"}),
        ("poisson ~ x + f + coarse + (1 | g) + (1 | h)", {}),
        ("gamma ~ x + f + (x | g)", {"link": "log", "quadrature": 1}),
    ],
)
def test_sparse_fit_matches_dense_fit(data, formula, options, run_dense_and_sparse):
    def compute_results():
        fit = convlab.fit(formula, data, family=formula.split()[0], **options)
        table = fit.coefficients().to_numpy(float)[:, :3]
        return fit, table, fit.predict(data[:3], interval="confidence").to_numpy()

    (dense, *expected), (sparse, *actual) = run_dense_and_sparse(compute_results)
    assert not isinstance(sparse.model.design.fixed, np.ndarray)
    assert sparse.deviance == pytest.approx(dense.deviance, abs=1e-6)
    assert sparse.verdict.checks["result"].equals(dense.verdict.checks["result"])
    tolerance = max(dense.model.likelihood.max_hessian_error, 1e-4)
    for own, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("fixed", ["time + f", "x * f"])
def test_sparse_separation_matches_dense_separation(data, family, fixed, run_dense_and_sparse):
    response = data[family].mask(data["f"].isin([0, 5]), 0).mask(data["f"] == 7, 1 * (data.x > 0))

    def find():
        model = convlab.Model(f"y ~ {fixed} + (1 | g)", data.assign(y=response), family=family)
        return find_separation(model.design, model.family, model.likelihood.observations)

    dense, sparse = run_dense_and_sparse(find)
    assert "f = 5" in sparse.description
    assert (sparse.description, sparse.coefficients) == (dense.description, dense.coefficients)
    np.testing.assert_array_equal(sparse.row_indices, dense.row_indices)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("binomial ~ x + f + (x | g)", {}),
        ("gamma ~ x + f + (1 | g)", {"link": "log", "information": "expected"}),
    ],
)
def test_predicted_hessian_is_exact_for_one_factor(data, formula, options, run_dense_and_sparse):
    def evaluate():
        likelihood = convlab.Model(formula, data, family=formula.split()[0], **options).likelihood
        return likelihood.evaluate(likelihood.build_default_start())

    dense, sparse = run_dense_and_sparse(evaluate)
    indices = dense.likelihood.locate_coordinates(fixef=True, dispersion=False)
    differenced = hessian.compute_hessian(
        dense.likelihood, dense, stencil=hessian.FORWARD_SECOND_ORDER, step=np.array([1e-4])
    )[0][np.ix_(indices, indices)]
    inverse = dense.unconstrained_basis.inverse[0, : len(indices), : len(indices)]
    expected = inverse.T @ differenced @ inverse
    np.testing.assert_allclose(sparse.predict_fixed_hessian(), expected, atol=1e-6 * expected.max())


@pytest.mark.parametrize(("error_rank", "max_product_count"), [(0, 4), (3, 10), (60, 60)])
def test_correct_prediction_finds_errors_of_any_rank(error_rank, max_product_count):
    rng, directions = np.random.default_rng(0), []
    predicted, errors = np.diag(rng.uniform(10, 1000, 60)), rng.normal(size=(60, error_rank))
    expected = predicted + errors @ errors.T

    def multiply(direction):
        directions.append(direction)
        return expected @ direction

    np.testing.assert_allclose(correct_prediction(predicted, multiply, 1e-9), expected, atol=1e-6)
    assert len(directions) <= max_product_count
    assert correct_prediction(predicted, lambda direction: np.nan * direction, 1e-9) is None


def test_generalized_summary_never_forms_the_dense_matrix(monkeypatch):
    table = simulate_table(30_000, 150, 40)
    monkeypatch.setattr(sparsity, "MIN_SPARSE_STORAGE_SIZE", 0)
    convlab.fit("poisson ~ x + (1 | g)", table[:300], family="poisson").summary()  # loads modules
    import scipy.sparse  # noqa: F401

    tracemalloc.start()
    fit = convlab.fit("poisson ~ x + f + (1 | g)", table, family="poisson")
    fit.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(fit.model.likelihood.fixed_values, SparseVectors) and fit.verdict.ok
    assert peak < 8 * 30_000 * 150


def test_dense_generalized_model_keeps_the_smaller_memory_limit(data):
    model = convlab.Model("binomial ~ x + (1 | g)", data, family="binomial")
    fixed = np.broadcast_to(1.0, (MAX_BYTES // 8 // 400 + 1, 400))
    with pytest.raises(convlab.ConvlabError, match=r"limit is 4 GiB\. .* not sparse"):
        convlab.Model.from_design(replace(model.design, fixed=fixed), model.family)
