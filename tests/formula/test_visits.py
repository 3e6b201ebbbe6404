"""The order and spacing of the visits of an ar1 or toep term."""

import numpy as np
import pandas as pd
import pytest

from convlab.errors import ConvlabError
from convlab.formula.build import build_design


def build_term(visits, term="ar1(0 + v | g)"):
    data = pd.DataFrame({"v": visits}).merge(pd.DataFrame({"g": [1, 2]}), how="cross")
    return build_design(f"y ~ {term}", data.assign(y=np.arange(len(data)))).terms[0]


@pytest.mark.parametrize(
    ("visits", "expected"),
    [
        (["v1", "v10", "v2"], [0, 2, 1]),
        (pd.Categorical(["v1", "v10", "v2"]), [0, 2, 1]),
        (pd.Categorical(["a", "b", "d"], list("zabcde")), [0, 1, 3]),
        (pd.Categorical(["pre", "mid", "post"], ["pre", "mid", "post"]), [0, 1, 2]),
        (["baseline", "week2", "week10"], [0, 1, 2]),
        ([8, 0, 2], [4, 0, 1]),
        ([0, 0.3333, 1], [0, 1, 3]),
        (["2020-01-01", "2020-01-08", "2020-01-22"], [0, 1, 3]),
    ],
)
def test_rows_get_column_of_their_position_in_time(visits, expected):
    assert build_term(visits).values[::2].argmax(axis=1).tolist() == expected


def test_visit_whose_responses_are_all_missing_stays_gap():
    data = pd.DataFrame({"v": ["v1", "v2", "v3"] * 2, "y": [1, None, 2, 3, None, 5], "g": 1})
    (term,) = build_design("y ~ ar1(0 + v | g)", data).terms
    assert term.values.sum(axis=0).tolist() == [2, 0, 2]


def test_unevenly_numbered_levels_are_reported():
    assert "unevenly spaced" in build_term(["w0", "w2", "w8"]).lag_description
    assert "unevenly spaced" not in build_term(["w0", "w2", "w4"]).lag_description


@pytest.mark.parametrize(
    ("visits", "term", "message"),
    [
        (["pre", "mid", "post"], "ar1(0 + v | g)", "alphabetical order"),
        ([0, 1, np.pi], "ar1(0 + v | g)", "multiples of one step"),
        ([0, 1, 500], "toep(0 + v | g)", "needs 501 columns"),
    ],
)
def test_visits_without_known_lags_are_rejected(visits, term, message):
    with pytest.raises(ConvlabError, match=message):
        build_term(visits, term)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("cs(0 + v | g, hom = TRUE)", "homcs"),
        ("cs(0 + v | g, hom = F)", "cs"),
        ("ar1(0 + v | g, hom = TRUE)", "ar1"),
        ("ar1(0 + v | g, hom = FALSE)", "hetar1"),
    ],
)
def test_hom_is_part_of_structure_name(term, expected):
    assert build_term(["a", "b"], term).structure == expected
