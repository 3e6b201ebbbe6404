"""Gamma models under links whose η must be positive."""

import numpy as np
import pandas as pd
import pytest

import convlab

GROUPS = np.arange(120) % 12


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_new_group_prediction_matches_classical_fit():
    rng = np.random.default_rng(1)
    mean = np.exp(rng.normal(1, 0.6, 12))[GROUPS]
    data = pd.DataFrame({"g": GROUPS, "y": rng.gamma(8, mean / 8)})
    fit = convlab.fit("y ~ 1 + (1 | g)", data, family="gamma")
    posterior, new = convlab.bayes.sample(fit, seed=1), {"g": [99]}
    options = {"new_groups": "population", "interval": "prediction", "level": 0.5}
    limits = [result.predict(new, **options)[["lower", "upper"]] for result in (posterior, fit)]
    np.testing.assert_allclose(*limits, rtol=0.15)
    assert posterior.predict(new, new_groups="population", level=0.999)["upper"].item() == np.inf


def test_mode_converges_when_fit_is_at_link_boundary():
    rng = np.random.default_rng(8)
    x = rng.normal(size=120)
    data = {"g": GROUPS, "x": x, "y": rng.gamma(1, np.exp(rng.normal(0, 1.5, 12)[GROUPS] + x))}
    with pytest.warns(convlab.ConvergenceWarning, match="several modes"):
        fit = convlab.fit("y ~ x + (1 | g)", data, family="gamma", link="identity", quadrature=1)
    assert convlab.bayes.mode(fit).converged
