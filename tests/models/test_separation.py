from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from convlab.families import resolve_family
from convlab.formula.build import build_design
from convlab.formula.design import RandomTerm
from convlab.models.diagnostics.separation import (
    find_group_separation,
    find_separation,
    has_group_separation,
)
from tests.families.designs import make_design

pytestmark = pytest.mark.filterwarnings("error")

LEVEL_CODES = np.repeat([0, 1, 2], 3)
FACTOR_COLUMNS = {"(Intercept)": np.ones(9), "gb": LEVEL_CODES == 1, "gc": LEVEL_CODES == 2}


def detect_separation(y, fixed=None, family="binomial", link=None, **fields):
    design, family = make_design(y, fixed, **fields), resolve_family(family, link)
    return find_separation(design, family, family.build_observations(design))


def make_linear_columns(x):
    return {"(Intercept)": np.ones(len(x)), "x": x}


def test_level_without_failures():
    result = detect_separation(
        [0, 1, 0, 1, 1, 1, 0, 0, 1], FACTOR_COLUMNS, response_levels=("no", "yes")
    )
    assert (result.coefficients, list(result.row_indices), result.is_complete) == (
        ("gb",),
        [3, 4, 5],
        False,
    )
    assert result.description == "y is always 'yes' in the 3 rows where gb = 1"


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("link", ["log", "inverse"])
def test_all_zero_reference_level_affects_every_coefficient(family, link):
    result = detect_separation([0, 0, 0, 2, 0, 1, 0, 5, 0], FACTOR_COLUMNS, family, link)
    assert result.coefficients == tuple(FACTOR_COLUMNS)
    assert result.description == "every count is 0 in the 3 rows where gb = 0 & gc = 0"


def test_no_separation_without_supremum_at_infinite_eta():
    y = [0, 0, 0, 2, 0, 1, 0, 5, 0]
    assert detect_separation(y, FACTOR_COLUMNS, "poisson", "identity") is None
    assert detect_separation(y, FACTOR_COLUMNS, "gaussian") is None
    assert detect_separation(np.add(y, 1), FACTOR_COLUMNS, "gamma", "log") is None
    assert detect_separation([1, 1], {}) is None


def test_constant_response():
    assert detect_separation([0, 0, 0]).description == "every trial is a failure in all rows"


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (0, 1e-30), (0, -1e30), (1.7e9, 1)])
def test_detection_is_invariant_to_units(origin, unit):
    fixed = make_linear_columns(origin + unit * np.array([1.0, 2, 3, 3, 4, 5]))
    assert detect_separation([0, 0, 0, 0, 1, 1], fixed).is_complete
    assert list(detect_separation([0, 0, 0, 1, 1, 1], fixed).row_indices) == [0, 1, 4, 5]
    assert detect_separation([0, 1, 0, 1, 1, 1], fixed) is None


def test_narrow_overlap_is_detected_despite_outlier():
    y = [0, 0, 1, 0, 1, 1]
    assert detect_separation(y, make_linear_columns([1, 2, 3, 3 + 1e-7, 4, 1e13])) is None
    assert detect_separation(y, make_linear_columns([1, 2, 3, 3 - 1e-7, 4, 1e13])).is_complete


def test_mixed_rows_constrain_hyperplane_and_empty_rows_do_not():
    result = detect_separation(
        [(0, 4), (0, 2), (1, 1), (3, 0), (0, 0)], make_linear_columns([1, 2, 3, 4, 5])
    )
    assert result.description == (
        "every trial is a failure in the 2 rows where x <= 2; "
        "every trial is a success in the 1 row where x = 4"
    )
    assert detect_separation([(1, 2)] * 6 + [(0, 0)] * 3, FACTOR_COLUMNS) is None


def test_random_designs_match_one_linear_program_per_row_and_coefficient():
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(40):
        x = np.column_stack([np.ones(12), rng.integers(-1, 2, (12, 2)), np.arange(12) < 3])
        successes = rng.binomial(trials := rng.integers(1, 3, 12), 1 / (1 + np.exp(-2 * x[:, 1])))
        y = np.column_stack([successes, trials - successes])
        cone = np.vstack([-x[y[:, 0] > 0], x[y[:, 1] > 0]])

        def is_unbounded(vector, cone=cone):
            costs = (vector, -vector)
            return any(linprog(c, cone, 0 * cone[:, 0], bounds=(-1, 1)).fun < -1e-6 for c in costs)

        row_indices = [i for i in range(12) if is_unbounded(x[i])]
        names = tuple(
            name for name, axis in zip("abcd", np.eye(4), strict=True) if is_unbounded(axis)
        )
        order = rng.permutation(12)
        scaled = x[order] * 10.0 ** rng.uniform(-8, 8, 4)
        result = detect_separation(y[order], dict(zip("abcd", scaled.T, strict=True)))
        assert (sorted(order[result.row_indices]) if result else []) == row_indices
        assert (result.coefficients if result else ()) == names
        outcomes.add(result and result.is_complete)
    assert outcomes == {None, False, True}


def test_single_row_determines_result_in_large_design():
    rng = np.random.default_rng(1)
    x, z = rng.normal(size=(2, 50_000))
    y, fixed = x + z > 0.3, make_linear_columns(x) | {"z": z}
    assert detect_separation(y, fixed).is_complete
    y[np.argmin(np.hypot(x - 1, z))] = False
    assert detect_separation(y, fixed) is None
    result = detect_separation(y, fixed | {"rare": np.arange(len(x)) == 777})
    assert (result.coefficients, list(result.row_indices)) == (("rare",), [777])


STAGES = ["seedling", "sapling", "mature", "old"]
CONTRASTS = ["treatment", "SAS", "sum", "helmert", "poly"]
DATA = pd.MultiIndex.from_product(
    [STAGES, ["north", "south"], range(-2, 4), [1, 2]], names=["stage", "site", "x", "g"]
).to_frame(index=False)
DATA["stage"] = pd.Categorical(DATA.stage, STAGES)


def describe_zero_counts(fixed_formula, condition, contrasts, data=DATA, has_encoder=True):
    """Describe Poisson counts that are 0 exactly in the rows that meet `condition`."""
    data = data.assign(y=3 * ~data.eval(condition))
    contrasts = {name: contrasts for name in ("stage", "site") if name in fixed_formula}
    design = build_design(f"y ~ {fixed_formula} + (1 | g)", data, contrasts=contrasts)
    design, family = (
        design if has_encoder else replace(design, encoder=None),
        resolve_family("poisson"),
    )
    description = find_separation(design, family, family.build_observations(design)).description
    return description.removeprefix("every count is 0 in ")


@pytest.mark.parametrize("contrasts", CONTRASTS)
@pytest.mark.parametrize("level", STAGES)
@pytest.mark.parametrize(
    "formula", ["stage", "0 + site + stage", "x + site * stage", "stage * poly(x, 2)", "site:stage"]
)
def test_separation_names_the_level(formula, level, contrasts):
    description = describe_zero_counts(formula, f"stage == '{level}'", contrasts)
    assert description == f"the 24 rows where stage = {level}"


@pytest.mark.parametrize("contrasts", CONTRASTS)
@pytest.mark.parametrize("formula", ["stage * site", "stage / site", "stage:site + x"])
@pytest.mark.parametrize(("stage", "site"), [("seedling", "north"), ("mature", "south")])
def test_separation_names_the_interaction_cell(formula, stage, site, contrasts):
    condition = f"stage == '{stage}' and site == '{site}'"
    with_empty_cell = DATA.query("stage != 'sapling' or site != 'south'")
    for data in (DATA, with_empty_cell):
        description = describe_zero_counts(formula, condition, contrasts, data)
        assert description == f"the 12 rows where stage = {stage} & site = {site}"


@pytest.mark.parametrize("contrasts", CONTRASTS)
@pytest.mark.parametrize(
    ("formula", "data", "condition", "expected"),
    [
        ("stage * x", DATA, "x > -2", "the 20 rows where stage = mature & x >= -1"),
        ("stage / x", DATA, "x < 3", "the 20 rows where stage = mature & x <= 2"),
        ("x + x:stage", DATA.query("x >= 0"), "x > 0", "the 12 rows where stage = mature & x >= 1"),
    ],
)
def test_separation_names_the_covariate_range_within_level(
    formula, data, condition, expected, contrasts
):
    condition = f"stage == 'mature' and {condition}"
    assert describe_zero_counts(formula, condition, contrasts, data) == expected


def test_separation_under_incomplete_contrast_matrix():
    condition = "stage != 'seedling'"
    assert describe_zero_counts("stage", condition, [0, 1, 2, 4]) == (
        "the 24 rows where stage = sapling, and in the 24 rows where stage = mature, "
        "and in the 24 rows where stage = old"
    )
    # This coding does not distinguish three of the levels.
    assert describe_zero_counts("stage", condition, [1, 0, 0, 0]) == "the 72 rows where stage1 = 0"


@pytest.mark.parametrize(
    ("contrasts", "level", "expected"),
    [
        ("treatment", "mature", "stagemature = 1"),
        ("sum", "old", "stage1 = -1"),
        ("helmert", "sapling", "stage1 = 1"),
        ("poly", "sapling", "stage.C = 0.67082039325"),
    ],
)
def test_design_without_encoder_is_described_by_columns(contrasts, level, expected):
    description = describe_zero_counts("stage", f"stage == '{level}'", contrasts, has_encoder=False)
    assert description == f"the 24 rows where {expected}"


def test_rows_without_condition_are_listed_by_table_row():
    x = np.arange(40.0)
    z = np.tile([-1, 1], 20) * (1 + x / 100) - x
    result = detect_separation(
        x + z > 0, make_linear_columns(x) | {"z": z}, rows=np.arange(40) + 10
    )
    assert result.description.startswith(
        "every trial is a failure in 20 rows set apart by several columns "
        "(rows 11, 13, 15, 17, 19, ...); "
    )


SLOPE = np.array([-1.0, 2, 1, -3, 1, 2])


def make_grouped_design(y, codes=(0, 0, 0, 1, 1, 1), **fields):
    values, levels = np.column_stack([np.ones(6), SLOPE]), [str(code) for code in set(codes)]
    term = RandomTerm("g", ("(Intercept)", "x"), values, np.array(codes), levels)
    return make_design(y, terms=(term,), **fields)


@pytest.mark.parametrize("fields", [{}, {"weights": [0.1, 0.2, 0.3, 0.1, 0.1, 0.7]}])
def test_group_separation_in_batch_and_members(fields):
    responses = np.array([[1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0]])
    design, family = make_grouped_design(responses[0], **fields), resolve_family("binomial")
    batch = family.build_observations(design, responses)
    assert has_group_separation(design, family, batch).tolist() == [True, True, False]
    results = [find_group_separation(design, family, batch.select(index)) for index in range(3)]
    assert results == [("g", "(Intercept)"), ("g", "x"), None]


@pytest.mark.parametrize(
    ("family_name", "y", "codes", "expected"),
    [
        ("binomial", [(2, 0), (0, 0), (1, 0), (0, 3), (0, 1), (0, 1)], [0, 0, 0, 1, 1, 1], True),
        ("binomial", [(2, 1), (1, 0), (1, 0), (0, 3), (0, 1), (0, 1)], [0, 0, 0, 1, 1, 1], False),
        ("binomial", [1, 1, 1, 0, 0, 0], [0, 0, 1, 2, 3, 4], False),
        ("poisson", [0] * 6, [0, 0, 0, 1, 1, 1], False),
    ],
)
def test_group_separation_requires_replicated_constant_trials(family_name, y, codes, expected):
    design, family = make_grouped_design(y, codes), resolve_family(family_name)
    assert has_group_separation(design, family, family.build_observations(design)) == expected
