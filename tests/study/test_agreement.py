import numpy as np
import pandas as pd
import pytest

import convlab
from convlab import ConvlabError, study
from convlab.optimizers import Bobyqa, Outcome

SLEEP = "Reaction ~ Days + (Days | Subject)", convlab.datasets.load("sleepstudy")
LME4_DEVIANCE = 1743.6282720


def format_report(agreement):
    return " ".join(str(agreement).split())


def raise_zero_division(problem):
    raise ZeroDivisionError("no step")


def test_all_optimizers_reach_sleepstudy_optimum():
    agreement = study.agree(*SLEEP)
    assert agreement.ok
    assert agreement.reached == ["newton", "lbfgsb", "nlminb", "nelder_mead", "bobyqa"]
    assert [optimum.deviance for optimum in agreement.optima] == pytest.approx(
        [LME4_DEVIANCE], abs=1e-6
    )
    assert (agreement.table["consensus_error"] < 1e-3).all()
    assert "All 5 optimizers reached the optimum" in format_report(agreement)


def test_fits_equal_standalone_fits():
    formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
    cbpp = convlab.datasets.load("cbpp")
    agreement = study.agree(formula, cbpp, family="binomial")
    for name in ("nlminb", "bobyqa"):
        standalone_fit = convlab.fit(formula, cbpp, family="binomial", optimizer=name)
        np.testing.assert_array_equal(agreement.theta.loc[name], standalone_fit.theta)
        np.testing.assert_array_equal(agreement.fixef.loc[name], standalone_fit.fixef)
        assert agreement.table.loc[name, "evaluations"] == len(standalone_fit.trace)


def test_report_names_short_and_failed_optimizers():
    loose = Bobyqa(function_tolerance=1.0)
    agreement = study.agree(
        *SLEEP, optimizers={"good": "newton", "loose": loose, "bad": raise_zero_division}
    )
    row = agreement.table.loc["loose"]
    assert list(agreement.table["result"]) == ["reached", "short", "failed"]
    assert row["distance"] == pytest.approx((row["deviance"] - LME4_DEVIANCE) ** 0.5, abs=1e-4)
    assert f"short by {row['distance']:.2g} standard errors, yet claimed" in format_report(
        agreement
    )
    assert "bad failed with ZeroDivisionError: no step" in format_report(agreement)
    assert not agreement.ok


def test_consensus_away_from_optimum_is_reported_as_short():
    constant_optimizers = dict.fromkeys("abc", lambda _: Outcome(np.array([1.0, 0.5, 1.0])))
    agreement = study.agree(*SLEEP, optimizers=constant_optimizers)
    assert (agreement.table["consensus_error"] == 0).all()
    assert "No optimizer reached the optimum" in format_report(agreement)


def test_status_is_failed_when_every_optimizer_raises():
    agreement = study.agree(*SLEEP, optimizers=raise_zero_division)
    assert (agreement.ok, agreement.status) == (False, "failed")
    assert "Every optimizer failed" in format_report(agreement)


def test_multiple_optima_match_dense_scan():
    # Two large identical groups favour zero variance; two singleton outliers favour a large one.
    group = np.repeat(range(4), [40, 40, 1, 1])
    y = np.r_[np.tile([-1.0, 1.0], 40), 4.0, -4.0]

    def compute_deviance(theta):
        covariance = np.eye(82) + theta**2 * (group[:, None] == group)
        squares = y @ np.linalg.solve(covariance, y)  # the mean is zero by symmetry
        return np.linalg.slogdet(covariance)[1] + 82 * (1 + np.log(2 * np.pi * squares / 82))

    low, high = min(map(compute_deviance, np.linspace(1, 4, 300))), compute_deviance(0.0)
    assert low < high < compute_deviance(0.05)

    model = "y ~ 1 + (1 | group)", pd.DataFrame({"y": y, "group": group})
    optimizers = {"bobyqa": "bobyqa", "zero": lambda _: Outcome(np.zeros(1))}
    agreement = study.agree(*model, reml=False, optimizers=optimizers, starts=0)
    assert [optimum.deviance for optimum in agreement.optima] == pytest.approx(
        [low, high], abs=1e-4
    )
    assert list(agreement.table["result"]) == ["reached", "other_optimum"]
    assert "There are several optima" in format_report(agreement)

    single_optimizer = study.agree(*model, reml=False, optimizers=optimizers["zero"])
    assert (single_optimizer.reached, single_optimizer.status, len(single_optimizer.optima)) == (
        [],
        "converged",
        2,
    )


def test_unidentified_and_separated_models_are_not_ok():
    data = convlab.datasets.load("Dyestuff").assign(Copy=lambda table: table["Batch"])
    ridge = study.agree("Yield ~ 1 + (1 | Batch) + (1 | Copy)", data)
    assert (ridge.ok, ridge.status, len(ridge.optima)) == (False, "unidentified", 1)
    assert "ridge" in format_report(ridge)

    data["high"] = (data["Yield"] > 1530).astype(int)
    separated = study.agree("high ~ I(Yield / 100) + (1 | Batch)", data, family="binomial")
    assert (separated.ok, separated.status, separated.reached) == (False, "no_optimum", [])
    assert "separated" in format_report(separated)


def test_assert_agreement_raises_with_report():
    study.assert_agreement(*SLEEP)
    with pytest.raises(AssertionError, match="bobyqa fell short by"):
        study.assert_agreement(*SLEEP, optimizers=["newton", Bobyqa(max_evaluations=10)])


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [([], "no optimizers"), (["bobyqa", Bobyqa()], "Two optimizers"), ("bfgs", "Unknown")],
)
def test_invalid_optimizers_are_rejected(optimizers, message):
    with pytest.raises(ConvlabError, match=message):
        study.agree(*SLEEP, optimizers=optimizers)


def test_plain_function_is_minimized_from_the_given_start():
    optimizers = {"bobyqa": "bobyqa", "idle": lambda problem: Outcome(problem.start)}
    agreement = study.agree(
        lambda x: ((x - [3, 4]) ** 2).sum(), [0, 0], scale="deviance", optimizers=optimizers
    )
    assert agreement.reached == ["bobyqa"]
    assert agreement.table.loc["idle", "distance"] == pytest.approx(5)
