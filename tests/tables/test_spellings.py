import pytest

import convlab

PREDICTOR_FORMULA, GROUP_FORMULA = "y ~ arm + (1 | g)", "y ~ (1 | arm)"


@pytest.fixture
def read_levels(tmp_path):
    def read_levels(formula, arms):
        rows = [f"{y},{arm},{y % 2}" for y, arm in enumerate(arms)]
        (tmp_path / "data.csv").write_text("\n".join(["y,arm,g", *rows]), encoding="utf-8")
        return convlab.read_table(tmp_path / "data.csv", formula)["arm"]

    return read_levels


@pytest.mark.parametrize("formula", [PREDICTOR_FORMULA, GROUP_FORMULA])
@pytest.mark.parametrize(
    "misspelling", ["low dose", "LOW DOSE", "Low dose.", "Low  dose", "Ｌｏｗ dose"]
)
def test_error_locates_misspelled_level(read_levels, formula, misspelling):
    with pytest.raises(convlab.ConvlabError, match=r"line 4: .* another spelling of 'Low dose'"):
        read_levels(formula, ["None", "", misspelling, *["Low dose"] * 4])


def test_factor_call_allows_similar_levels(read_levels):
    arms = ["AABB", "aabb"] * 3
    with pytest.raises(convlab.ConvlabError, match=r"write factor\(arm\)"):
        read_levels(PREDICTOR_FORMULA, arms)
    assert list(read_levels("y ~ factor(arm) + (1 | g)", arms)) == arms


@pytest.mark.parametrize(
    ("formula", "arms"),
    [
        (PREDICTOR_FORMULA, ["AA"] * 5 + ["Aa", "aa"]),
        (GROUP_FORMULA, ["x7Kq", "x7kQ"] * 4),
        (GROUP_FORMULA, ["1.1", "11"]),
    ],
)
def test_genotypes_and_identifiers_are_kept(read_levels, formula, arms):
    assert list(read_levels(formula, arms)) == arms
