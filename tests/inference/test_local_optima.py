"""Inference from a local optimum that is not global emits a warning."""

import numpy as np
import pytest

import convlab
from convlab import ConvergenceWarning
from convlab.inference.profile import minimization

# One outlying group of a single row: zero variance is a local optimum, but not the global one.
DATA = {
    "y": np.array([44, 0, 1, -11, 7, -3, 0, 1, -3, 3, 0, 9, 14, -5, -6, 0, -20, -1]) / 10,
    "x": np.resize([0, 1, -1], 18),
    "g": np.repeat(np.arange(5), [1, 1, 2, 2, 12]),
}


def fit_global_optimum():
    return convlab.fit("y ~ (1 | g)", DATA, reml=False)


def fit_local_optimum(formula):
    unguarded = convlab.Newton(guard=False)
    return convlab.fit(formula, DATA, reml=False, start=[0.01], optimizer=unguarded)


def test_profiles_restart_from_lower_optimum():
    with pytest.warns(ConvergenceWarning, match="another optimum, with a deviance lower by 3.77"):
        limits = fit_local_optimum("y ~ (1 | g)").confint("profile")
    np.testing.assert_allclose(limits, fit_global_optimum().confint("profile"), atol=1e-3)


def test_larger_model_with_higher_deviance_has_no_p_value():
    with pytest.warns(ConvergenceWarning, match="worse than a special case of itself"):
        result = convlab.compare(fit_global_optimum(), fit_local_optimum("y ~ x + (1 | g)")).iloc[
            -1
        ]
    assert result["test"] == "local optimum"
    assert np.isnan(result["p_value"])


def test_failed_minimization_gives_nan_limits(monkeypatch):
    monkeypatch.setattr(minimization, "minimize_constrained", lambda batch: [None] * len(batch))
    with pytest.warns(ConvergenceWarning, match="'Residual' is incomplete"):
        assert fit_global_optimum().confint(parameters="Residual").isna().all(axis=None)
