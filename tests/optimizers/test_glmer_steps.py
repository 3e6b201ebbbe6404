"""The scaling of Nelder–Mead's steps in a generalized model."""

import numpy as np
import pytest

import convlab
from convlab.optimizers import NelderMead
from tests.optimizers.objectives import R_ANSWERS

FORMULA = "cbind(incidence, size - incidence) ~ factor(period) + size + (1 | herd)"


def test_initial_simplex_matches_glmer():
    """glmer's first stage optimizes β on another criterion, so the two starts differ slightly."""
    expected = R_ANSWERS["glmer_steps"]
    fit = convlab.fit(
        FORMULA,
        convlab.datasets.load("cbpp"),
        family="binomial",
        optimizer=NelderMead(max_evaluations=len(expected) + 1),
        start=R_ANSWERS["glmer_start"],
    )
    vertices = fit.trace.drop(columns="deviance").to_numpy()
    assert vertices[1:] - vertices[0] == pytest.approx(np.diag(expected), rel=0.01)


def test_result_is_invariant_to_covariate_units():
    data = convlab.datasets.load("cbpp")
    fits = [
        convlab.fit(
            FORMULA.replace("+ size", "+ x"),
            data.assign(x=data["size"] * unit),
            family="binomial",
            optimizer="nelder_mead",
        )
        for unit in (1.0, 1e6)
    ]
    assert [fit.verdict.status for fit in fits] == ["converged"] * 2
    assert 1e6 * fits[1].fixef["x"] == pytest.approx(fits[0].fixef["x"], abs=1e-3 * fits[0].se["x"])
