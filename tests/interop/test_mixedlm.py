"""statsmodels' results, against its own log-likelihood and the same model from a formula."""

import numpy as np
import pytest

import convlab
from convlab import ConvlabError

sm = pytest.importorskip("statsmodels.regression.mixed_linear_model")
pytestmark = pytest.mark.filterwarnings("ignore")


def make_sleepstudy_model(**options):
    data = convlab.datasets.load("sleepstudy").sample(frac=1, random_state=0)
    return sm.MixedLM.from_formula("Reaction ~ Days", data, groups="Subject", **options)


@pytest.mark.parametrize("reml", [True, False])
def test_verdict_ignores_later_changes_to_model(reml):
    model = make_sleepstudy_model(re_formula="~Days")
    result = model.fit(reml=reml, gtol=1e-8)
    model.reml = not reml
    verdict = convlab.check(result)
    assert verdict.status == "converged"
    assert verdict.their_deviance == pytest.approx(1743.6283 if reml else 1751.9393, abs=1e-3)
    assert list(verdict.estimate.theta.index)[:2] == [
        "Subject.(Intercept)",
        "Subject.Days.(Intercept)",
    ]


@pytest.mark.parametrize("use_sqrt", [True, False])
def test_restart_code_reaches_optimum(use_sqrt):
    model = make_sleepstudy_model(re_formula="~Days + I(Days**2 / 10)", use_sqrt=use_sqrt)
    result = model.fit(method="nm", maxiter=1)
    verdict = convlab.check(result)
    assert verdict.status == "not_converged"
    namespace = {"result": result, "np": np}
    exec(verdict.restart, namespace)
    assert -2 * namespace["result"].llf == pytest.approx(-2 * result.llf - verdict.gap, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "formula", "groups", "options"),
    [
        (
            "pastes",
            "strength ~ 1 + (1 | batch/cask)",
            "batch",
            {"re_formula": "1", "vc_formula": {"cask": "0 + C(cask)"}},
        ),
        (
            "penicillin",
            "diameter ~ 1 + (1 | plate) + (1 | sample)",
            "all",
            {"vc_formula": {"p": "0 + C(plate)", "s": "0 + C(sample)"}, "use_sparse": True},
        ),
        (
            "sleepstudy",
            "Reaction ~ Days + (Days || Subject)",
            "Subject",
            {"re_formula": "1", "vc_formula": {"Days": "0 + Days"}},
        ),
    ],
)
def test_variance_components_match_formula_model(name, formula, groups, options):
    data = convlab.datasets.load(name).assign(all=1).sample(frac=1, random_state=1)
    fixed = formula.partition(" + (")[0]
    result = sm.MixedLM.from_formula(fixed, data, groups=groups, **options).fit(maxiter=2)
    verdict = convlab.check(result)
    assert verdict.estimate.deviance == pytest.approx(-2 * result.llf, abs=1e-7)
    assert verdict.optimum.deviance == pytest.approx(convlab.fit(formula, data).deviance, abs=1e-6)


def test_statsmodels_can_evaluate_start_at_singular_optimum():
    data = convlab.datasets.load("dyestuff2").assign(x=10.0 * np.arange(30) % 50)
    model = sm.MixedLM.from_formula("Yield ~ x", data, groups="Batch", re_formula="~x")
    verdict = convlab.check(model.fit(method="nm", maxiter=1))
    assert verdict.singular
    start_deviance = -2 * model.loglike(np.array(verdict.start["start_params"]))
    assert start_deviance == pytest.approx(verdict.optimum.deviance, abs=1e-4)


def test_model_from_arrays_is_supported():
    data = convlab.datasets.load("dyestuff")
    result = sm.MixedLM(data["Yield"].to_numpy(), np.ones(30), np.asarray(data["Batch"])).fit()
    assert convlab.check(result).optimum.deviance == pytest.approx(319.6543, abs=1e-4)


def test_unsupported_feature_is_named_in_error():
    free = sm.MixedLMParams.from_components(np.ones(2), np.eye(2))
    with pytest.raises(ConvlabError, match="fixed by free"):
        convlab.check(make_sleepstudy_model(re_formula="~Days").fit(free=free, maxiter=1))
    with pytest.raises(ConvlabError, match="component 'both'"):
        convlab.check(make_sleepstudy_model(vc_formula={"both": "1 + Days"}).fit(maxiter=1))


def test_penalized_fit_is_rejected():
    data = convlab.datasets.load("dyestuff")
    model = sm.MixedLM(data["Yield"].to_numpy(), np.ones(30), np.asarray(data["Batch"]))
    with pytest.raises(ConvlabError, match="fit_regularized"):
        convlab.check(model.fit_regularized(alpha=0.01))
    penalty = pytest.importorskip("statsmodels.base._penalties").L2()
    with pytest.raises(ConvlabError, match="fe_pen"):
        convlab.check(model.fit(fe_pen=penalty, maxiter=1))


@pytest.mark.parametrize("reml", [True, False])
def test_standard_errors_are_compared_on_the_same_criterion(reml):
    """In unbalanced groups, statsmodels' errors differ from those of least squares given θ."""
    rng = np.random.default_rng(3)
    groups = np.repeat(np.arange(8), [1, 1, 2, 2, 3, 4, 6, 12])
    effects = rng.normal(size=8)[groups]
    design = np.column_stack([np.ones(len(groups)), effects + rng.normal(size=len(groups))])
    model = sm.MixedLM(effects + rng.normal(size=len(groups)), design, groups)
    result = model.fit(reml=reml, gtol=1e-8)
    verdict = convlab.check(result)
    assert verdict.checks.loc["standard_errors", "result"] == "passed"
    assert verdict.coefficients["se"].to_numpy() == pytest.approx(result.bse_fe, rel=1e-3)

    result.normalized_cov_params *= 0.7
    verdict = convlab.check(result)
    assert (verdict.has_converged, verdict.ok) == (True, False)
    assert "At the optimum" in str(verdict)
