import datetime
import decimal
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from convlab.errors import ConvlabError
from convlab.formula.build import build_design

TRANSFORMS = (
    "scale(x) + poly(age, 3) + ns(x, 3):a + bs(log(x), df=5):b + I(x > median(x)) + I(x/sd(x))"
)


def get_row_labels(term):
    return [term.levels[code] for code in term.codes]


def test_frequencies_are_repeated_rows(table):
    table["n"] = np.random.default_rng(1).integers(0, 5, len(table))
    counted = build_design(f"y ~ {TRANSFORMS} + (1 | g)", table, frequencies="n")
    repeated = build_design(f"y ~ {TRANSFORMS} + (1 | g)", table.loc[table.index.repeat(table.n)])
    assert counted.fixed_names == repeated.fixed_names
    assert counted.weightless_rows == (table.n == 0).sum() > 0
    expanded = counted.fixed.repeat(counted.frequencies.astype(int), axis=0)
    assert_allclose(expanded, repeated.fixed, atol=1e-12)
    assert counted.encoder.predictors["x"] == pytest.approx(repeated.encoder.predictors["x"])


def test_design_is_equivariant_to_row_order(table):
    order = np.random.default_rng(2).permutation(len(table))
    original, permuted = (
        build_design(f"y ~ {TRANSFORMS} + (x | g/a)", t) for t in (table, table.iloc[order])
    )
    assert_allclose(permuted.fixed, original.fixed[order], atol=1e-12)
    for first, second in zip(original.terms, permuted.terms, strict=True):
        assert_array_equal(second.codes, first.codes[order])


def test_dropped_rows_do_not_affect_design(table):
    table["w"] = np.where(table.a == "u", 0, 2)
    table.loc[table.g == 12, "x"] = np.nan
    table["unused"] = np.nan
    formula = "y ~ scale(x) + a + (1 | g)"
    design = build_design(formula, table, weights="w")
    expected_rows = np.flatnonzero((table.a != "u") & (table.g != 12))
    assert (design.missing_rows, design.weightless_rows) == (12, 16)
    assert_array_equal(design.rows, expected_rows)
    assert design.fixed_names == ("(Intercept)", "scale(x)", "aw")
    assert list(design.terms[0].levels) == ["10", "11", "13", "14"]
    assert_array_equal(design.fixed, build_design(formula, table.iloc[expected_rows]).fixed)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow", "object"])
def test_storage_types_agree(table, backend):
    table["flag"] = table.x > 3
    if backend == "object":
        other = table.astype(object)
    else:
        other = table.convert_dtypes(dtype_backend=backend)
    for row, name in enumerate(["y", "age", "a", "flag", "g"]):
        other.loc[row, name] = None
    formula = "y ~ age + a + flag + (x | g)"
    design, expected = build_design(formula, other), build_design(formula, table[5:])
    assert design.fixed_names == ("(Intercept)", "age", "av", "aw", "flagTRUE")
    assert design.missing_rows == 5
    assert_array_equal(design.fixed, expected.fixed)
    assert get_row_labels(design.terms[0]) == get_row_labels(expected.terms[0])


def test_arrow_dictionaries_and_decimals(table):
    coded = pa.DictionaryArray.from_arrays(pa.array([0, 1, 2] * 20), ["w", "u", "v"])
    table["a"] = pd.arrays.ArrowExtensionArray(coded)
    table["price"] = [decimal.Decimal(k) / 4 for k in range(60)]
    design = build_design("y ~ a + price + (1 | g)", table)
    assert design.fixed_names == ("(Intercept)", "au", "av", "price")
    assert_array_equal(design.fixed[:, 3], np.arange(60) / 4)


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "object", "date32[pyarrow]"])
def test_dates_are_days_as_predictors_and_labels_as_groups(table, dtype):
    table["day"] = pd.Series([datetime.date(1970, 1, k) for k in table.g]).astype(dtype)
    design = build_design("y ~ day + I(day > '1970-01-12') + (1 | day)", table)
    assert_array_equal(design.fixed[:, 1:].T, [table.g - 1, table.g > 12])
    assert design.terms[0].levels[0] == "1970-01-10"
    assert design.encoder.predictors == {"day": 11.0}


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        ([10, 9, -3], ["-3", "9", "10"]),
        ([2**62 + 1, 2**62, 0], ["0", str(2**62), str(2**62 + 1)]),
        (np.array([127, -128, 0], np.int8), ["-128", "0", "127"]),
        (np.array([2, 1, 255], np.uint8), ["1", "2", "255"]),
        ([0.3, 0.1 + 0.2, 100000.0], ["0.3", "100000"]),
        (["7", "007", " "], ["007", "7"]),
        (np.array([7, "7", "x"], dtype=object), ["7", "x"]),
    ],
)
def test_group_labels(values, levels):
    table = pd.DataFrame({"g": np.tile(values, 30), "y": 1.0})
    assert list(build_design("y ~ (1 | g)", table).terms[0].levels) == levels


@pytest.mark.parametrize("levels", [7, 3000])
def test_crossed_groups_dense_and_sparse(levels):
    draws = np.random.default_rng(3).integers(0, levels, size=(5000, 3))
    draws[-2, 0] = levels + 1
    table = pd.DataFrame(draws, columns=["i", "j", "k"]).assign(y=1.0)
    crossed, single = build_design("y ~ (1 | i:j:k) + (1 | i)", table).terms
    assert_array_equal(crossed.codes, np.unique(draws, axis=0, return_inverse=True)[1].ravel())
    assert get_row_labels(crossed) == [":".join(map(str, row)) for row in draws]
    assert len(single.levels) == table.i.nunique()


def test_response_types_are_encoded(table):
    assert build_design("b ~ (1 | g)", table).response_levels == ("p", "q")
    assert_array_equal(build_design("x > 3 ~ (1 | g)", table).response, table.x > 3)
    pair = build_design("cbind(age, 70 - age) ~ 0 + (1 | g)", table)
    assert_array_equal(pair.response.T, [table.age, 70 - table.age])
    assert pair.fixed.shape == (60, 0)
    assert_array_equal(build_design("age ~ (1 | g)", table.astype(str)).response, table.age)


def test_memory_is_shared_within_the_design_but_not_with_the_table(table):
    design = build_design("y ~ x + a + (x || g) + (0 + x | g) + (1 | b)", table)
    leading, other, intercept_only = design.terms
    assert leading.structure == "diag" and leading.columns == ("(Intercept)", "x")
    assert np.shares_memory(leading.values, design.fixed)
    assert leading.codes is other.codes
    assert intercept_only.values.strides == (0, 0) and (intercept_only.values == 1).all()
    assert not np.shares_memory(design.response, table.y.to_numpy())


def test_custom_contrasts_are_matched_by_level_name(table):
    coding = pd.DataFrame({"last": [2, -1, -1]}, index=["w", "u", "v"])
    design = build_design("y ~ a + (1 | g)", table, contrasts={"a": coding})
    assert design.fixed_names == ("(Intercept)", "alast")
    assert_array_equal(design.fixed[:3, 1], [-1, -1, 2])


def replace_cell(table, name, value):
    changed = table.astype({name: object if isinstance(value, str) else float})
    changed.loc[4, name] = value
    return changed


@pytest.mark.parametrize(
    ("formula", "name", "value", "message"),
    [
        ("y ~ x", "x", "oops", r"'x' is mostly numbers, but row 5 \(index 4\) has the text 'oops'"),
        ("y ~ g", "g", "1O", "row 5.*'1O'"),
        ("y ~ (x | b)", "x", "n/a", "row 5.*'n/a'"),
        ("y ~ log(x)", "x", "oops", "'x' has the text 'oops' in row 5"),
        ("y ~ x", "y", "oops", "'y' has the text 'oops' in row 5"),
        ("y ~ x", "x", "2.5", "numbers as text"),
        ("y ~ x", "x", np.inf, "'x' is infinite in row 5"),
        ("log(x) ~ 1", "x", 0, r"log\(x\) is infinite in row 5"),
        ("y ~ scale(sqrt(x))", "x", -1, r"sqrt\(x\) is undefined in row 5"),
        ("y ~ I(log(x) > 1)", "x", -1, r"log\(x\) is undefined in row 5"),
        ("y ~ offset(log(x))", "x", 0, "infinite in row 5"),
        ("y ~ x", "x", 1e200, "too large"),
    ],
)
def test_error_locates_invalid_cell(table, formula, name, value, message):
    with pytest.raises(ConvlabError, match=message):
        build_design(f"{formula} + (1 | a)", replace_cell(table, name, value))


def test_labels_that_look_like_numbers_are_still_factors(table):
    table["children"] = np.tile(["0", "1", "2", "3+"], 15)
    table["period"] = table.g.astype(str)
    for term, last in [("children", "children3+"), ("period", "period14")]:
        assert build_design(f"y ~ {term} + (1 | a)", table).fixed_names[-1] == last
    declared = build_design("y ~ factor(g) + (1 | a)", replace_cell(table, "g", "x"))
    assert declared.fixed_names[-1] == "factor(g)x"


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ Agee + (1 | g)", {}, "no column 'Agee'. Did you mean 'age'"),
        ("y ~ lgo(x) + (1 | g)", {}, "Did you mean 'log'"),
        ("y ~ x", {}, "no random term"),
        ("y ~ (1 | same)", {}, "'same' has only one level"),
        ("y ~ same + (1 | g)", {}, "'same' has only one level"),
        ("y ~ gone + (1 | g)", {}, "No rows are left of 60: 'gone' is missing in 60"),
        ("y ~ factor(x) + (1 | g)", {}, "like an identifier"),
        ("a ~ (1 | g)", {}, "numbers or have two levels"),
        ("y ~ poly(g, 5) + (1 | a)", {}, "distinct values"),
        ("y ~ ns(x, 1000000000) + (1 | a)", {}, "the limit is 5,000"),
        ("y ~ scale(x, centre=1) + (1 | a)", {}, "centre"),
        ("y ~ log(factor(g)) + (1 | a)", {}, "is a factor"),
        ("y ~ (1 | g)", {"weights": "y"}, "not negative, but 'y' is -0.13.* in row 2"),
        ("y ~ (1 | g)", {"frequencies": "x"}, "whole numbers"),
        ("y ~ (1 | g)", {"weights": [1, 2]}, "column's name"),
        ("y ~ x + (1 | g)", {"contrasts": {"x": "sum"}}, "not a factor"),
        ("y ~ a + (1 | g)", {"contrasts": {"a": "summ"}}, "Did you mean 'sum'"),
        ("y ~ a + (1 | g)", {"contrasts": {"a": [1, -1]}}, "each of its 3 levels"),
    ],
)
def test_invalid_formula_or_option_is_rejected(table, formula, options, message):
    with pytest.raises(ConvlabError, match=message):
        build_design(formula, table.assign(same="s", gone=np.nan), **options)


@pytest.mark.parametrize(
    ("levels", "right_side", "message"),
    [
        (100_000, "id", "'id' has 100,000 levels"),
        (2, "a * b", "GiB"),
        (500, "(id | g)", "random term for 'g' needs 500 columns"),
    ],
)
def test_oversized_matrix_is_rejected_before_allocation(levels, right_side, message):
    rows = np.arange(500_000)
    table = pd.DataFrame({"y": 1.0, "id": pd.Categorical(rows % levels), "g": rows % 7})
    for name, codes in ("a", rows % 67), ("b", rows // 67 % 67):  # polynomial contrasts are dense
        table[name] = pd.Categorical(codes, ordered=True)
    tracemalloc.start()
    with pytest.raises(ConvlabError, match=message):
        build_design(f"y ~ {right_side} + (1 | g)", table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


def test_namespace_prefix_integer_conversion_and_index_hint(table):
    design = build_design("y ~ stats::poly(x, 2) + as.integer(-3 * x) + (1 | g)", table)
    assert_array_equal(design.fixed[:, :3], build_design("y ~ poly(x, 2) + (1 | g)", table).fixed)
    assert_array_equal(design.fixed[:, 3], [int(-3 * x) for x in table.x])
    with pytest.raises(ConvlabError, match="reset_index"):
        build_design("y ~ x + (1 | g)", table.set_index("g"))


@pytest.mark.parametrize(
    ("term", "structure"),
    [("(x | g)", "us"), ("(x || g)", "diag"), ("us(x | g)", "us"), ("diag(x | g)", "diag")],
)
def test_random_term_records_covariance_structure(table, term, structure):
    design = build_design(f"y ~ I(x > 4 | age > 60) + {term}", table)
    (random_term,) = design.terms
    assert (random_term.structure, random_term.columns) == (structure, ("(Intercept)", "x"))
    assert_array_equal(design.fixed[:, 1], (table.x > 4) | (table.age > 60))


@pytest.mark.parametrize("term", ["us(x || g)", "cs(x | g, hom = 1)", "x:us(1 | g)"])
def test_malformed_covariance_structure_is_rejected(table, term):
    with pytest.raises(ConvlabError, match=r"takes|only be added"):
        build_design(f"y ~ {term}", table)


def test_rows_without_trials_are_dropped_before_transforms(table):
    table["trials"] = np.where((table.a == "u") | (table.g == 12), 0, table.age)
    formula = "cbind(trials %/% 3, trials - trials %/% 3) ~ scale(x) + a + (1 | g)"
    design, expected = (build_design(formula, data) for data in (table, table[table.trials > 0]))
    assert (design.weightless_rows, design.missing_rows) == (28, 0)
    assert_array_equal(design.rows, np.flatnonzero(table.trials))
    assert_array_equal(design.response, expected.response)
    assert_array_equal(design.fixed, expected.fixed)
    assert list(design.terms[0].levels) == ["10", "11", "13", "14"]
    with pytest.raises(ConvlabError, match="No rows are left"):
        build_design(formula, table.assign(trials=0))


def test_pi_is_constant_unless_table_has_that_column(table):
    formula = "y ~ sin(2 * pi * x) + (1 | g)"
    design = build_design(formula, table)
    assert design.fixed_names[1] == "sin(2 * pi * x)"
    assert_allclose(design.encoder.encode(table).fixed[:, 1], np.sin(2 * np.pi * table.x))
    assert_allclose(build_design(formula, table.assign(pi=3)).fixed[:, 1], np.sin(6 * table.x))


@pytest.mark.parametrize(
    ("formula", "expanded"),
    [
        ("y ~ .", "y ~ x + age + a + b + g"),
        ("y ~ . - g - b", "y ~ x + age + a"),
        ("I(y/age) ~ (. - g)^2", "I(y/age) ~ (x + a + b)^2"),
    ],
)
def test_dot_expands_to_columns_outside_response(table, formula, expanded):
    actual = build_design(f"{formula} + (1 | g)", table.assign(n=1), frequencies="n")
    assert actual.fixed_names == build_design(f"{expanded} + (1 | g)", table).fixed_names


def test_misspelled_column_removed_from_dot_is_rejected(table):
    with pytest.raises(ConvlabError, match="no column 'agee'"):
        build_design("y ~ . - agee + (1 | g)", table)


def test_formula_with_600_long_names():
    names = [f"concentration_of_metabolite_in_plasma_at_baseline_{k}" for k in range(600)]
    table = pd.DataFrame(np.random.default_rng(4).normal(size=(700, 601)), columns=["y", *names])
    table["g"] = np.arange(700) % 7
    design = build_design(f"y ~ {' + '.join(names)} + (1 | g)", table)
    assert_array_equal(design.fixed[:, 1:], table[names])
