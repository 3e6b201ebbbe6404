import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convlab.errors import ConvlabError
from convlab.formula.build import build_design


def test_groups_are_matched_by_label(table):
    design = build_design("y ~ x + offset(log(x)) + (x | g/b)", table)
    new = pd.DataFrame({"x": [1, 2, None, 4], "g": ["11", "99", "10", "99"], "b": list("qppq")})
    encoded = design.encoder.encode(new)
    inner, outer = encoded.terms
    assert encoded.rows.tolist() == [0, 1, 3]
    assert_allclose(encoded.offset, np.log([1, 2, 4]))
    assert inner.codes.tolist() == [design.terms[0].levels.index("q:11"), -1, -1]
    assert outer.codes.tolist() == [1, -1, -1]
    assert [outer.new_levels[code] for code in outer.new_codes] == ["11", "99", "99"]
    assert_array_equal(outer.values, [[1, 1], [1, 2], [1, 4]])


def test_the_fixed_part_needs_no_group_columns(table):
    encoder = build_design("y ~ a + (x | g)", table).encoder
    encoded = encoder.encode(pd.DataFrame({"a": ["w"]}), groups=())
    assert encoded.fixed.tolist() == [[1, 0, 1]]
    assert encoded.terms == (None,)


@pytest.mark.parametrize(
    ("a", "x", "message"), [("z", 1, "level 'z' in row 2"), ("u", "many", "'many' in row 2")]
)
def test_invalid_new_data_is_rejected(table, a, x, message):
    encoder = build_design("y ~ a + x + (1 | g)", table).encoder
    with pytest.raises(ConvlabError, match=message):
        encoder.encode(pd.DataFrame({"a": ["u", a], "x": [1, x]}), groups=())


@pytest.mark.parametrize("empty", [("u", "p"), ("w", "q")])
def test_only_an_empty_cell_is_not_estimable(table, empty):
    observed = table[(table.a != empty[0]) | (table.b != empty[1])]
    encoder = build_design("y ~ a * b + x + (1 | g)", observed).encoder
    assert_array_equal(
        encoder.is_estimable(encoder.build_full_matrix(table)), table.index.isin(observed.index)
    )
    with pytest.raises(ConvlabError, match="not estimable"):
        encoder.encode(table)


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_collinear_columns_must_stay_collinear(table, origin):
    table["start"] = origin + table.age
    table["end"] = table.start + table.g
    design = build_design("y ~ start + end + g + (1 | a)", table)
    assert design.aliased == ("g",)
    new = pd.DataFrame({"start": origin + 500.0, "end": origin + 540.0, "g": [40, 41]})
    assert design.encoder.is_estimable(design.encoder.build_full_matrix(new)).tolist() == [
        True,
        False,
    ]


def test_predictors_define_reference_grid(table):
    table["old"] = table.age > 40
    encoder = build_design("y ~ log(x) * old + factor(g) + (1 | a)", table).encoder
    reference_values = encoder.predictors
    assert reference_values == {
        "x": pytest.approx(table.x.mean()),
        "old": (False, True),
        "g": (10, 11, 12, 13, 14),
    }
    last = encoder.fixed_terms[-1]
    assert (last.variables, last.predictors, last.columns) == (
        ("log(x)", "old"),
        ("x", "old"),
        (7,),
    )
    grid = pd.DataFrame({"x": reference_values["x"], "old": True, "g": reference_values["g"]})
    assert_array_equal(encoder.build_full_matrix(grid)[:, 3:7], np.eye(5)[:, 1:])
