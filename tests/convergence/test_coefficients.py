"""The comparison of reported standard errors with those at the optimum."""

import numpy as np
import pytest

from convlab.convergence.coefficients import (
    CoefficientTable,
    compare_standard_errors,
    format_coefficient_changes,
    tabulate_changes,
)


def build_table(standard_errors, df=np.inf):
    return CoefficientTable(("a", "b"), np.array([1.96, 2.228]), np.array(standard_errors), df)


@pytest.mark.parametrize(
    ("reported", "correct", "expected"),
    [
        ([1.09, 0.91], [1, 1], "passed"),
        ([1, 1.11], [1, 1], "failed"),
        ([1, 0.89], [1, 1], "failed"),
        ([1, np.nan], [1, 1], "failed"),
        ([1, 500], [1, np.nan], "passed"),
        ([1, 1], [np.nan, np.nan], "not_checked"),
    ],
)
def test_standard_errors_over_ten_percent_apart_fail(reported, correct, expected):
    check = compare_standard_errors(build_table(reported), build_table(correct))
    assert check.result == expected
    assert ("That of b" in check.detail) == (expected == "failed")


def test_p_values_match_normal_and_t_quantiles():
    reported = build_table([0.5, 0.5], df=np.array([np.inf, 10]))
    changes = tabulate_changes(reported, build_table([1.0, 1.0]))
    assert changes["p_value"].tolist() == pytest.approx([0.05, 0.05], abs=2e-5)
    assert changes.loc["a", "reported_p_value"] == pytest.approx(8.85e-5, rel=0.01)


def test_text_shows_both_tables():
    text = format_coefficient_changes(build_table([0.5, np.nan]), build_table([1.0, 1.0]))
    rows = [line.split() for line in text.splitlines()]
    assert rows[2] == ["a", "1.96", "0.5", "3.92", "8.9e-05", "1.96", "1", "1.96", "0.05"]
    assert rows[3][:5] == ["b", "2.228", "-", "-", "-"]
