"""With a separated cell, what remains estimable equals the fit without that cell's rows."""

import numpy as np
import pandas as pd
import pytest

import convlab
from tests.inference.cases import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:No optimum:convlab.ConvergenceWarning")
FORMULA = "y ~ x + species + (1 | g)"


def fit_with_and_without_cell(formula, family, is_separated, constant=0):
    rng, g = np.random.default_rng(0), np.arange(144) // 12
    data = pd.DataFrame({"g": g, "site": g % 3, "species": list("abc") * 48})
    data["x"] = rng.normal(size=144)
    y = rng.poisson(np.exp(0.2 * data["x"] + 0.7 * rng.normal(size=12)[g]))
    mask = data.eval(is_separated)
    data["y"] = np.where(mask, constant, np.minimum(y, 1) if family == "binomial" else y)
    return [convlab.fit(formula, rows, family=family) for rows in (data, data[~mask])]


@pytest.mark.parametrize(
    ("family", "constant"), [("poisson", 0), ("binomial", 1), ("negative_binomial", 0)]
)
def test_other_coefficients_keep_standard_errors_tests_and_intervals(family, constant):
    full, subset = fit_with_and_without_cell(FORMULA, family, "species == 'c'", constant)
    names = subset.fixef.index
    assert full.verdict.status == "no_optimum"
    assert_close(full.vcov.loc[names, names], subset.vcov, 1e-4)
    assert np.isnan(full.se["speciesc"])
    assert_close(full.coefficients().loc[names], subset.coefficients(), 1e-3)
    assert full._separation_limit.optimum.deviance == pytest.approx(subset.deviance, abs=1e-6)
    for method in "auto", "wald":
        limits = full.confint(method)
        assert limits.loc["speciesc"].isna().all()
        assert_close(limits.drop("speciesc"), subset.confint(method), 1e-3)


def test_contrast_of_diverging_coefficients_is_estimable():
    full, subset = fit_with_and_without_cell(FORMULA, "poisson", "species == 'a'")
    assert full.se.notna().tolist() == [False, True, False, False]
    difference = {"speciesc": 1, "speciesb": -1}
    assert_close(full.contrast(difference), subset.contrast({"speciesc": 1}), 1e-3)
    joint = full.contrast([difference, {"x": 1}], joint=True)
    assert_close(joint, subset.contrast([{"speciesc": 1}, {"x": 1}], joint=True), 1e-3)
    assert full.contrast({"speciesb": 1}).isna().all(axis=None)
    assert_close(full.confint("profile", parameters="x"), subset.confint("profile", parameters="x"))
    assert set(full.profile(["speciesb", "x"], level=0.5)["parameter"]) == {"x"}


@pytest.mark.parametrize("test_type", [2, 3])
def test_only_terms_of_separated_cell_have_no_test(test_type):
    formula = "y ~ factor(site) + species * I(x > 0) + (1 | g)"
    full, subset = fit_with_and_without_cell(formula, "poisson", "site == 1")
    table, expected = full.anova(test_type), subset.anova(test_type)
    assert np.isnan(table["p_value"].iloc[0])
    assert_close(table["statistic"].iloc[1:], expected["statistic"].iloc[1:], 1e-3)


def test_summary_reports_estimable_coefficients(tmp_path):
    full, subset = fit_with_and_without_cell(FORMULA, "poisson", "species == 'c'")
    summary = full.summary(tests=2, intervals="auto")
    for text in summary.methods(), " ".join(str(summary).split()):
        assert "no finite estimate of speciesc" in text and "48 separated rows" in text
    assert f"{subset.coefficients()['statistic']['x']:.3f}" in str(summary)
    assert_close(full.tidy("variances")["variance"], subset.variance_components["variance"])
    full.report(tmp_path / "report.html", intervals="profile")
    assert "Fixed effects" in (tmp_path / "report.html").read_text(encoding="utf-8")
