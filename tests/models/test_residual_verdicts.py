"""Boundaries, ridges and second optima of residual covariances."""

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.models.fitting import OPTIMIZERS, run_optimizer
from convlab.models.likelihood.residual.likelihood import ResidualLikelihood
from convlab.models.newton import Newton
from convlab.optimizers.hessian import compute_hessian
from tests.models.residual_cases import RESIDUALS, build_dense_model, simulate_visits

pytestmark = pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
DATA = simulate_visits(24)


def build_wide_data(values):
    subject, visit = np.indices(values.shape).reshape(2, -1)
    return pd.DataFrame({"y": values.ravel(), "subject": subject, "visit": visit}).dropna()


@pytest.mark.parametrize("level", [0, 2])
def test_zero_variance_beside_intercept_is_boundary(level):
    """One factor with a zero uniqueness, whose ML estimates have a closed form."""
    rng = np.random.default_rng(3)
    values = rng.normal(size=(30, 1)) * np.where(np.arange(3) == level, 1, 1.3)
    values += rng.normal(size=(30, 3)) * (np.arange(3) != level)
    data = build_wide_data(values)
    fit = convlab.fit("y ~ factor(visit) + (1 | subject)", data, residual="diag(visit)", reml=False)
    assert fit.verdict.status == "boundary"
    assert fit.verdict.singular == (f"the residual variance for visit {level} is zero",)
    variances = np.where(np.arange(3) == level, values.var(0), (values.T - values[:, level]).var(1))
    assert fit.deviance == pytest.approx(30 * np.log(2 * np.pi * np.e * variances).sum(), abs=1e-7)
    assert fit.model.deviance(fit.theta) == pytest.approx(fit.deviance, abs=1e-7)
    assert "simplify" not in str(fit.verdict)
    assert np.isfinite(fit.coefficients()).all(axis=None)


def test_unit_correlation_under_reml_is_boundary():
    """At ρ = 1 the criterion is that of the differences, which are then independent."""
    y = np.random.default_rng(0).normal(size=40).cumsum().cumsum()
    fit = convlab.fit("y ~ 1", {"y": y, "time": np.arange(40)}, residual="ar1(time)")
    assert fit.verdict.singular == ("the correlation for the residuals of the series is +1",)
    expected = 39 * np.log(2 * np.pi * np.e * np.mean(np.diff(y) ** 2))
    assert fit.deviance == pytest.approx(expected, abs=1e-5)


def test_singular_unstructured_matrix_without_complete_subjects_is_boundary():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(45, 1)) + 0.4 * rng.normal(size=(45, 3))
    values[:15, 0] = values[15:30, 1] = values[30:, 2] = np.nan
    values[:15, 1] *= -1  # the three pairwise correlations then form no valid matrix
    fit = convlab.fit("y ~ 1", build_wide_data(values), residual=RESIDUALS["us"])
    assert fit.verdict.status == "boundary"
    assert "has rank 2" in fit.verdict.singular[0]
    assert np.linalg.eigvalsh(fit.residual_covariance)[0] < 1e-7


@pytest.mark.parametrize("structure", ["us", "homcs", "homtoep"])
def test_ridge_with_intercept_names_term_to_drop(structure):
    verdict = convlab.fit("y ~ x + (1 | subject)", DATA, residual=RESIDUALS[structure]).verdict
    assert verdict.status == "unidentified"
    assert {"subject.(Intercept)", "Residual"} < set(verdict.trade_offs)
    assert "random term for 'subject' adds. Drop that term" in str(verdict)


def test_search_that_stalls_on_ridge_is_unidentified(monkeypatch):
    monkeypatch.setattr(ResidualLikelihood, "max_steps", 0)
    arguments = "y ~ x + (1 | subject)", DATA
    assert convlab.fit(*arguments, residual=RESIDUALS["homcs"]).verdict.trade_offs
    assert convlab.fit(*arguments, residual=RESIDUALS["ar1"]).verdict.status == "no_optimum"


def test_visits_that_never_occur_together_are_unidentified():
    data = DATA[DATA["visit"] != np.where(DATA["arm"] == 0, 0, 3)]
    verdict = convlab.fit("y ~ x", data, residual=RESIDUALS["us"]).verdict
    assert (verdict.status, verdict.trade_offs) == ("unidentified", ("Residual.3.0",))


@pytest.mark.parametrize(
    ("term", "advice"),
    [
        ("(0 + week | subject)", 'residual="us(week | subject)"'),
        ("toep(0 + week | subject, hom = TRUE)", 'residual="toep(week | subject, hom = TRUE)"'),
        ("cs(0 + week | subject, hom = TRUE)", 'residual="cs(week | subject, hom = TRUE)"'),
    ],
)
def test_mmrm_as_random_term_is_told_to_use_residual(term, advice):
    verdict = convlab.fit(
        f"y ~ x + {term}", DATA.assign(week=pd.Categorical(DATA["visit"]))
    ).verdict
    assert verdict.status == "unidentified"
    assert advice in str(verdict)


@pytest.mark.parametrize("structure", ["us", "diag", "hetar1"])
def test_constant_baseline_has_no_optimum(structure):
    data = DATA.assign(y=DATA["y"] * (DATA["visit"] > 0))
    verdict = convlab.fit("y ~ factor(visit)", data, residual=RESIDUALS[structure]).verdict
    assert verdict.status == "no_optimum"
    assert "without error where visit is 0" in verdict.cause


def test_fewer_subjects_than_visits_have_no_optimum():
    data = simulate_visits(4, 5, missing=0)
    verdict = convlab.fit("y ~ factor(visit)", data, residual=RESIDUALS["us"]).verdict
    assert verdict.status == "no_optimum"
    assert "structure with fewer parameters" in verdict.cause


def test_guard_finds_other_sign_of_correlation():
    data = simulate_visits(30, 6, missing=0)
    data = data[(data["visit"] % 2 == 0) | (data["subject"] == 0)]
    options = {"residual": RESIDUALS["ar1"], "start": [-0.8]}
    local = convlab.fit("y ~ x", data, optimizer=Newton(guard=False), **options)
    guarded = convlab.fit("y ~ x", data, **options)
    assert local.theta.iloc[0] < 0 < guarded.theta.iloc[0]
    dense = build_dense_model(guarded.model, data)
    grid = [dense.compute_deviance([rho]) for rho in np.linspace(-0.98, 0.98, 50)]
    assert guarded.deviance <= min(grid) < local.deviance


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_reaches_optimum(optimizer):
    fit = convlab.fit("y ~ x + (1 | site)", DATA, residual=RESIDUALS["ar1"], optimizer=optimizer)
    assert fit.verdict.status == "converged"


@pytest.mark.parametrize("theta", [[1.0, 0.2], [0.0, 1.0], [0.5, -1.0]])
def test_check_gives_witness_with_lower_dense_deviance(theta):
    verdict = convlab.check("y ~ x + (1 | site)", DATA, theta=theta, residual=RESIDUALS["ar1"])
    assert verdict.status == "not_converged"
    dense = build_dense_model(verdict.estimate.model, DATA)
    lower = dense.compute_deviance(verdict.witness.to_numpy())
    assert verdict.estimate.deviance - lower == pytest.approx(verdict.gap, rel=1e-6)


@pytest.mark.parametrize("residual", ["ar1(visit | subject)", "cs(visit | subject, hom = TRUE)"])
@pytest.mark.parametrize("seed", range(3))
def test_scan_bounds_the_hessian_and_inference_gets_the_exact_one(residual, seed):
    rng = np.random.default_rng(seed)
    data = build_wide_data(rng.normal(size=(40, 4)) + 0.7 * rng.normal(size=(40, 1)))
    model = convlab.Model("y ~ 1", data, residual=residual)
    estimate = run_optimizer(model).estimate
    assert estimate.solver_hessian.is_lower_bound.all()
    exact = compute_hessian(model.likelihood, estimate.evaluation)[0, -1, -1]
    assert estimate.solver_hessian.matrix[0, -1, -1] == pytest.approx(exact / 2, rel=1e-3)
    assert estimate.coordinate_hessian.matrix[0, -1, -1] == pytest.approx(exact, rel=1e-3)
