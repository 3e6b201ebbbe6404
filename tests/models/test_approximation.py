"""The verdict's measurement of the error of the Laplace approximation."""

import json

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.models.deviance_function import DevianceFunction
from convlab.models.diagnostics import approximation, findings
from convlab.models.diagnostics.verdict import assess_estimate
from convlab.models.fitting import run_optimizer

load = convlab.datasets.load
TOENAIL = "outcome ~ treatment * time + (1 | patientID)"
CBPP = "cbind(incidence, size - incidence) ~ period + (1 | herd)"


def assess_toenail_fit(quadrature):
    with pytest.warns(convlab.ConvergenceWarning, match="approximation check failed"):
        fit = convlab.fit(TOENAIL, load("toenail"), family="binomial", quadrature=quadrature)
    return fit.verdict


def test_toenail_is_converged_with_shift_of_two_standard_errors():
    verdict = assess_toenail_fit(quadrature=1)
    result = verdict.approximation
    assert (verdict.status, result.parameter) == ("converged", "(Intercept)")
    assert result.settled and result.matters
    assert (round(result.value, 2), round(result.quadrature_value, 2)) == (-2.52, -1.62)
    assert result.shift == pytest.approx(2.08, abs=0.01)
    assert "Approximation: failed" in str(verdict) and 'quadrature="auto"' in str(verdict)
    assert json.loads(json.dumps(verdict.to_dict()))["approximation"]["shift"] == result.shift


def test_shift_in_sd_is_measured_in_its_standard_errors():
    fit = convlab.fit(CBPP, load("cbpp"), family="binomial")
    quadrature_fit = convlab.fit(CBPP, load("cbpp"), family="binomial", quadrature=25)
    hessian = DevianceFunction(quadrature_fit.model.likelihood).compute_hessian(
        np.r_[quadrature_fit.theta, quadrature_fit.fixef]
    )
    shift = abs(quadrature_fit.theta - fit.theta).iloc[0] / np.sqrt(
        2 * np.linalg.inv(hessian)[0, 0]
    )
    result = fit.verdict.approximation
    assert (result.kind, result.parameter, result.matters) == ("sd", "herd.(Intercept)", False)
    assert result.shift == pytest.approx(shift, rel=0.01)
    distance = np.sqrt(
        quadrature_fit.model.deviance(fit.theta, fit.fixef) - quadrature_fit.deviance
    )
    assert fit.verdict.integration_error.distance == pytest.approx(distance, rel=0.1)
    assert "Approximation: passed. The Laplace approximation moves" in str(fit.verdict)


def test_quadrature_fit_is_compared_with_more_points():
    verdict = assess_toenail_fit(quadrature=5)
    assert verdict.approximation.points > 5
    assert "Approximation: failed. Quadrature with 5 points moves" in str(verdict)


def test_shift_excludes_distance_from_optimum():
    verdict = convlab.check(CBPP, load("cbpp"), family="binomial", theta=[2.0])
    assert verdict.status == "not_converged"
    assert verdict.approximation.shift == pytest.approx(0.029, abs=0.001)


def test_shift_uses_replaced_response():
    table = load("cbpp")
    model = convlab.Model(CBPP, table.assign(incidence=table["size"] // 2), family="binomial")
    model = model.with_response(convlab.Model(CBPP, table, family="binomial").design.response)
    result = assess_estimate(run_optimizer(model).estimate).approximation
    assert result.shift == pytest.approx(0.029, abs=0.001)


def test_shift_is_computed_lazily_and_cached(monkeypatch):
    calls, minimize = [], findings.minimize_accurately
    monkeypatch.setattr(findings, "minimize_accurately", lambda *a: calls.append(1) or minimize(*a))
    verdict = convlab.fit(CBPP, load("cbpp"), family="binomial", quadrature=1).verdict
    assert verdict.ok and str(verdict) and not calls
    assert verdict.approximation.settled and len(calls) == 1
    verdict.to_dict()
    assert len(calls) == 1


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_shift_is_zero_at_zero_variance(family):
    table = pd.DataFrame({"g": np.arange(60) // 6, "y": [2, 1, 3, 2, 1, 4] * 10})
    verdict = convlab.fit("y ~ 1 + (1 | g)", table, family=family).verdict
    assert verdict.status == "boundary"
    assert verdict.approximation.settled and verdict.approximation.shift < 1e-4


def test_shift_is_measured_for_nested_factors():
    formula, table = "TICKS ~ 1 + (1 | BROOD) + (1 | LOCATION)", load("grouseticks")[:100]
    verdict = convlab.fit(formula, table, family="poisson", quadrature=1).verdict
    result = verdict.approximation
    assert result.settled and 0 < result.shift < verdict.integration_error.distance * 1.1
    assert result.points is None and verdict.checks.loc["approximation", "result"] == "passed"


def test_gaussian_verdict_text_omits_approximation():
    verdict = convlab.fit("Yield ~ 1 + (1 | Batch)", load("Dyestuff")).verdict
    assert "exact" in verdict.approximation.reason and "Laplace" not in str(verdict)


def test_no_point_count_is_recommended_beyond_work_limit(monkeypatch):
    monkeypatch.setattr(approximation, "_WORK_LIMIT", 0)
    result = assess_toenail_fit(quadrature=1).approximation
    assert result.points is None and result.shift == pytest.approx(2.08, abs=0.01)
