"""`check` on statsmodels' likelihood models."""

import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.tools.numdiff import approx_hess

import convlab
from convlab.errors import ConvlabError

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
X = sm.add_constant(RNG.normal(size=(200, 2)))
ETA = X @ [0.5, 0.5, 0]
COUNTS = RNG.negative_binomial(2, 2 / (2 + np.exp(ETA)))
Y = ETA + RNG.normal(size=200)
TIGHT = {"method": "bfgs", "maxiter": 500, "gtol": 1e-9, "disp": 0}

FITS = {
    "ols": lambda: sm.OLS(Y[:8], X[:8]).fit(),
    "probit": lambda: sm.Probit(Y > 0, X).fit(disp=0),
    "multinomial": lambda: sm.MNLogit(np.digitize(Y, [0, 1]), X).fit(disp=0),
    "negative binomial": lambda: sm.NegativeBinomial(COUNTS, X).fit(**TIGHT),
    "gamma": lambda: sm.GLM(np.exp(Y), X, sm.families.Gamma(sm.families.links.Log())).fit(),
    "quasi-binomial": lambda: sm.GLM(Y > 0, X, sm.families.Binomial()).fit(scale=3.0),
    "state space": lambda: sm.tsa.SARIMAX(Y, order=(1, 0, 0)).fit(disp=0, cov_type="approx"),
}


@pytest.mark.parametrize("name", FITS)
def test_sound_fit_passes_and_its_standard_errors_are_reproduced(name):
    result = FITS[name]()
    verdict = convlab.check(result)
    assert (verdict.status, verdict.ok, verdict.notes) == ("converged", True, ())
    expected = np.ravel(result.bse, order="F")
    assert verdict.coefficients["se"].to_numpy() == pytest.approx(expected, rel=2e-3)


def test_short_fit_shows_p_values_before_and_after():
    model = sm.NegativeBinomial(COUNTS, X)
    early, full = model.fit(method="nm", maxiter=8, disp=0), model.fit(**TIGHT)
    verdict = convlab.check(early)
    assert verdict.gap == pytest.approx(2 * (full.llf - early.llf), rel=1e-4)
    assert verdict.witness.to_numpy() == pytest.approx(full.params, abs=1e-3)
    assert verdict.coefficients["reported_p_value"].to_numpy() == pytest.approx(early.pvalues)
    assert verdict.coefficients["p_value"].to_numpy() == pytest.approx(full.pvalues, abs=1e-3)
    assert "As reported" in str(verdict)


def test_standard_errors_come_from_likelihood_and_not_from_models_hessian():
    """The Hessian of statsmodels' zero-inflated Poisson model omits the cross derivatives."""
    result = sm.ZeroInflatedPoisson(COUNTS, X).fit(**TIGHT)
    expected = np.sqrt(np.linalg.inv(-approx_hess(result.params, result.model.loglike)).diagonal())
    verdict = convlab.check(result)
    assert verdict.coefficients["se"].to_numpy() == pytest.approx(expected, rel=2e-3)
    assert verdict.ok == (np.abs(result.bse / expected - 1).max() <= 0.1)


def test_absent_zero_inflation_is_boundary():
    verdict = convlab.check(sm.ZeroInflatedPoisson(1 + (Y > 0), X).fit(**TIGHT))
    assert verdict.singular == ("inflate_const tends to -infinity",)
    assert verdict.status == "boundary"


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 20])
def test_absent_overdispersion_is_boundary_despite_cancellation(seed):
    """`loglike` is undefined at alpha = 0, and its rounding error grows as 1 / alpha."""
    rng = np.random.default_rng(seed)
    design, counts = sm.add_constant(rng.normal(size=(150, 2))), rng.binomial(4, 0.5, 150)
    verdict = convlab.check(sm.NegativeBinomial(counts, design).fit(disp=0, maxiter=500))
    expected = -2 * sm.Poisson(counts, design).fit(disp=0).llf
    assert verdict.optimum_deviance == pytest.approx(expected, abs=1e-3)
    assert verdict.singular == ("alpha is at its bound of 0",)


@pytest.mark.parametrize("is_complete", [True, False])
def test_separation_has_no_optimum(is_complete):
    design = X if is_complete else np.column_stack([X, X[:, 1] > 1])
    response = X[:, 1] > 0.3 if is_complete else (Y > 0) & (X[:, 1] <= 1)
    verdict = convlab.check(sm.GLM(response, design, sm.families.Binomial()).fit())
    assert verdict.status == "no_optimum"
    assert ("x1 tends to +" if is_complete else "x3 tends to -") in verdict.cause


def test_robust_standard_errors_are_not_checked():
    verdict = convlab.check(sm.OLS(Y, X).fit(cov_type="HC1"))
    assert verdict.checks.loc["standard_errors", "result"] == "not_checked"
    assert "HC1" in str(verdict)


@pytest.mark.parametrize(
    ("fit_model", "message"),
    [
        (lambda: sm.RLM(Y, X).fit(), "M-estimate"),
        (lambda: sm.GEE(Y, X, np.arange(200) % 20).fit(), "estimating equations"),
        (lambda: sm.Logit(Y > 0, X).fit_regularized(alpha=1, disp=0), "penalised"),
        (lambda: sm.RecursiveLS(Y, X).fit(), "recursive least squares"),
        (lambda: sm.tsa.VAR(X[:, 1:]).fit(1), "least squares for each equation"),
        (lambda: sm.GLM(Y, X).fit_constrained("x1=1"), "constrained"),
    ],
)
def test_other_estimators_are_refused(fit_model, message):
    with pytest.raises(ConvlabError, match=message):
        convlab.check(fit_model())
