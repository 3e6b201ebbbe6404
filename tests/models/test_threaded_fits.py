"""Fits whose loops are divided into tasks agree with undivided ones, on any number of threads."""

import sys

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

import convlab
from convlab.linalg import parallel

SMALL_TASK_SIZES = {
    "_BLOCK_ROW_COUNT": 50,
    "MIN_SPLIT_ROW_COUNT": 100,
    "_MIN_PASS_LENGTH": 20,
    "_MIN_ROWS_PER_PARTIAL_SUM": 1,
    "_MIN_TASK_ENTRY_COUNT": 16,
}


def simulate_data(family):
    rng, row_count = np.random.default_rng(1), 700
    data = pd.DataFrame({"g": rng.integers(67, size=row_count), "h": np.arange(row_count) % 9})
    data[[f"x{index}" for index in range(9)]] = rng.normal(size=(row_count, 9))
    data["sorted"] = np.sort(data.g)
    effects = rng.normal(0, 0.5, (3, 67))
    eta = effects[0, data.g] + (0.3 + effects[1, data.g]) * data.x0 + effects[2, data.h]
    samplers = {
        "gaussian": lambda: rng.normal(eta),
        "binomial": lambda: rng.binomial(4, 1 / (1 + np.exp(-eta))) / 4,
        "negative_binomial": lambda: rng.poisson(rng.gamma(2, np.exp(eta))),
        "gamma": lambda: rng.gamma(3, np.exp(eta)),
    }
    weights = 4 if family == "binomial" else rng.integers(1, 4, row_count)
    return data.assign(y=samplers[family](), w=weights)


@pytest.mark.parametrize(
    ("formula", "family", "quadrature"),
    [
        ("y ~ x0 + (x0 | g)", "gaussian", 1),
        ("y ~ x0 + x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + (1 | g) + (1 | h)", "gaussian", 1),
        ("y ~ x0 + (x0 | sorted)", "gaussian", 1),
        ("y ~ x0 + (x0 | g) + (1 | g:h)", "gaussian", 1),
        ("y ~ x0 + (1 | g/h)", "binomial", 1),
        ("y ~ x0 + (x0 | g)", "binomial", 1),
        ("y ~ x0 + (1 | g)", "binomial", "accurate"),
        ("y ~ x0 + (1 | g) + (1 | h)", "negative_binomial", 1),
        ("y ~ x0 + (1 | g)", "gamma", 1),
    ],
)
@pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
def test_divided_fit_equals_undivided_fit(formula, family, quadrature, monkeypatch):
    data, link = simulate_data(family), "log" if family == "gamma" else None

    def compute_estimates(thread_count):
        with threadpool_limits(thread_count):
            options = {"family": family, "link": link, "weights": "w", "quadrature": quadrature}
            fit = convlab.fit(formula, data, **options)
            return np.r_[fit.deviance, fit.theta, fit.fixef, fit.se]

    undivided = compute_estimates(1)
    for name, module in list(sys.modules.items()):
        for constant in SMALL_TASK_SIZES.keys() & vars(module) if "convlab" in name else ():
            monkeypatch.setattr(module, constant, SMALL_TASK_SIZES[constant])
    monkeypatch.setattr(
        "convlab.models.likelihood.nested_quadrature.integrator._CHUNK_VALUES", 4000
    )
    parallel._get_executor.cache_clear()
    divided = compute_estimates(1)
    assert not parallel._get_executor.cache_info().misses
    assert np.array_equal(compute_estimates(3), divided)
    assert parallel._get_executor.cache_info().misses
    assert divided[0] == pytest.approx(undivided[0], abs=1e-6)
    assert divided == pytest.approx(undivided, abs=1e-5)
