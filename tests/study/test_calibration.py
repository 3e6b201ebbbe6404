import numpy as np
import pandas as pd
import pytest

from convlab import ConvlabError
from convlab.study import calibrate
from tests.study.synthetic_fits import make_synthetic_fits, mark_as_failed

MINIMAL_COLUMNS = ["log10size", "rep", "optimizer", "outcome", "theta_a", "best_a", "max_gradient"]
FITS = make_synthetic_fits(bad_share=0.6)[MINIMAL_COLUMNS]
BAD = FITS["theta_a"] > 2.02


def test_size_scaled_threshold_removes_false_alarms():
    result = calibrate(FITS)
    rates = result.rates()
    assert rates.loc["Absolute gradient", "false_alarm_rate"] > 0.5
    assert rates.loc["Absolute gradient, by size", "false_alarms"] == 0
    assert 0.6 <= result.thresholds.loc["Absolute gradient, by size", "power"] <= 1.4


def test_error_rates_are_cross_validated():
    is_outlier = BAD & (FITS["rep"] == FITS.loc[BAD, "rep"].iloc[0])
    fits = FITS.assign(mine=np.where(is_outlier, 2.0, np.where(BAD, 100.0, 1.0)))
    result = calibrate(fits, rules={"mine": "mine"}, miss_rate=0.04)
    assert result.thresholds.loc["mine", "threshold"] < 2
    assert result.rates().loc["mine", "missed"] == is_outlier.sum()


def test_2014_column_names_give_expected_counts():
    table = {
        "log10size": [2, 2, 6, 6, 6],
        "maxmingrad": [1e-6, 1e-2, 5e-4, 1e-5, np.nan],
        "mineig": [1.3, 1.3, 1.3, -5, 1.3],
        "theta_g": [1, 1.1, 1.1, 1, 1e-9],
        "best_g": [1, 1, 1, 1, 0],
    }
    rates = calibrate(table, rules={"old name": "maxmingrad > 1e-4"}).rates()
    actual = rates.loc[
        ["2014 rule", "Size-scaled rule", "old name"], ["bad", "caught", "false_alarms"]
    ]
    assert actual.to_numpy().tolist() == [[2, 1, 2], [2, 1, 1], [2, 2, 1]]


def test_eigenvalues_are_flagged_below_threshold():
    rule = calibrate(FITS.assign(min_eig_fd=np.where(BAD, -1.0, 3.0))).thresholds
    assert rule.loc["Finite-difference eigenvalue", ["flag_when", "threshold"]].tolist() == [
        "below",
        1,
    ]


def test_one_step_distance_is_a_statistic_and_distance_is_not():
    fits = FITS.assign(distance=BAD * 1.0, one_step_distance=np.where(BAD, np.inf, 1e-3))
    actual = calibrate(fits, bad="distance").separation
    assert list(actual.index) == ["max_gradient", "one_step_distance"]


def test_rate_tables_count_each_fit_once():
    is_failed = (FITS["rep"] == 3) & (FITS["optimizer"] == "bobyqa")
    result = calibrate(
        mark_as_failed(FITS.assign(model="m", arithmetic=""), is_failed), bad="consensus"
    )
    assert result.counts["failed"] == 3
    assert result.counts["bad"] == (BAD & (FITS["rep"] != 3)).sum()
    for by in ((), ("log10size",), ("optimizer", "log10size")):
        rates = result.rates(*by)
        assert (rates[["bad", "good", "failed", "undefined"]].sum(axis=1) == rates["fits"]).all()
        assert (rates.groupby("rule")["fits"].sum() == len(FITS)).all()


def test_consensus_includes_fits_excluded_by_only():
    result = calibrate(FITS, bad="consensus", only={"optimizer": "nlminb", "log10size": ["2", 4]})
    assert result.counts["fits"] == 40
    assert result.counts["bad"] == (BAD & (FITS["log10size"] < 6)).sum()


def test_rates_are_invariant_to_row_order_and_units():
    transformed_fits = FITS.sample(frac=1, random_state=1).assign(
        max_gradient=FITS["max_gradient"] * 1024
    )
    first, second = (
        calibrate(fits).rates("optimizer").query("calibrated") for fits in (FITS, transformed_fits)
    )
    pd.testing.assert_frame_equal(first, second)


def test_rule_function_result_is_aligned_by_index():
    rules = {"mine": lambda fits: (fits["theta_a"] > 2.02)[::-1]}
    rates = calibrate(FITS, rules=rules).rates().loc["mine"]
    assert (rates["missed"], rates["false_alarms"], rates["calibrated"]) == (0, 0, False)


@pytest.mark.parametrize(
    ("fits", "message"),
    [
        (FITS[FITS["rep"] < 4], "Too few bad fits"),
        (FITS[~BAD], "there are 0"),
        (FITS[BAD], "no good fits"),
        (FITS.assign(rep=1), "only one replicate"),
        (FITS.assign(outcome="crash"), "Too few bad fits"),
        (FITS.assign(outcome="crash", max_gradient=np.nan), "Too few bad fits"),
    ],
)
def test_shortfall_explains_missing_thresholds(fits, message):
    result = calibrate(fits)
    assert result.thresholds.empty
    assert message in " ".join(str(result).split())
    assert message in result.to_dict()["shortfall"]


@pytest.mark.parametrize(
    ("fits", "options", "message"),
    [
        (FITS[:0], {}, "no rows"),
        (FITS[["rep", "max_gradient"]], {}, "which fits are bad"),
        (FITS.drop(columns="max_gradient"), {}, "none of the statistics"),
        (FITS.assign(max_gradient="big"), {}, "'max_gradient' has 'big' in row 1"),
        (FITS, {"bad": "distance"}, "needs the columns gap"),
        (FITS, {"bad": "wrong"}, "not 'wrong'"),
        (FITS, {"miss_rate": 5}, "between 0 and 1"),
        (FITS, {"tolerance": -1}, "positive"),
        (FITS, {"only": {"optimizer": "newton"}}, "No fit has optimizer = newton"),
        (FITS, {"rules": {"x": "max_gradent > 1"}}, "Did you mean 'max_gradient'"),
        (FITS, {"rules": {"x": "open(rep)"}}, "no function open"),
        (FITS, {"rules": {"x": lambda fits: 1}}, "one value for each"),
        (FITS, {"rules": {"Absolute gradient": "rep > 1"}}, "another name"),
    ],
)
def test_invalid_input_is_rejected(fits, options, message):
    with pytest.raises(ConvlabError, match=message):
        calibrate(fits, **options)
