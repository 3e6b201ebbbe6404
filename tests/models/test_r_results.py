"""A fit's results against those of lme4 and glmmTMB, which r_results.R stores."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import convlab

R_REFERENCE = json.loads(Path(__file__).with_name("r_results.json").read_text())
pytestmark = [
    pytest.mark.parametrize("name", R_REFERENCE),
    # R's criterion is inaccurate for toenail.
    pytest.mark.filterwarnings("ignore:Converged, but the approximation check failed"),
]


@cache
def get_fit_and_reference(name):
    reference = R_REFERENCE[name]
    table = convlab.datasets.load(reference["data"])
    options = {"quadrature": 1} | reference["options"]
    return convlab.fit(reference["formula"], table, **options), reference


def test_fixed_effects_match_r(name):
    fit, reference = get_fit_and_reference(name)
    assert fit.verdict.status == "converged"
    assert list(fit.fixef.index) == list(reference["fixef"])
    assert np.abs((fit.fixef - list(reference["fixef"].values())) / fit.se).max() < 1e-4
    assert_allclose(fit.se, reference["se"], rtol=1e-3)


def test_deviance_aic_bic_and_dispersion_match_r(name):
    # lme4's quadrature drops the saturated log-likelihood, which is 0 for these binary responses.
    fit, reference = get_fit_and_reference(name)
    expected = [reference[each] for each in ("deviance", "aic", "bic")]
    assert_allclose([fit.deviance, fit.aic, fit.bic], expected, rtol=0, atol=1e-5)
    power = -1 if fit.model.family.name == "negative_binomial" else 2
    assert fit.dispersion == pytest.approx(reference["sigma"] ** power, rel=1e-4)


def test_random_effects_match_r(name):
    fit, reference = get_fit_and_reference(name)
    for each in reference["ranef"]:
        mode, sd = (
            tables[each["grpvar"]].loc[each["grp"], each["term"]]
            for tables in (fit.ranef, fit.ranef_sd)
        )
        assert mode == pytest.approx(each["condval"], abs=1e-3 * sd)
        # glmmTMB's SDs include the uncertainty of the other parameters.
        if reference["source"] == "lme4":
            assert sd == pytest.approx(each["condsd"], rel=1e-4)


def test_fitted_values_and_residuals_match_r(name):
    fit, reference = get_fit_and_reference(name)
    # R leaves σ² and the Gamma's φ out of a Pearson residual's denominator.
    is_unscaled = fit.model.family.name in ("gaussian", "gamma")
    actual = {
        "fitted": fit.fitted,
        "residuals": fit.residuals,
        "pearson": fit.pearson_residuals * (fit.dispersion**0.5 if is_unscaled else 1),
        "deviance_residuals": fit.deviance_residuals,
    }
    for kind, values in actual.items():
        tolerance = 1e-4 * values.std()
        assert_allclose(
            values.iloc[reference["rows"]], reference[kind], 1e-4, tolerance, err_msg=kind
        )
