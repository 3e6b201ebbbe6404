"""Ratios, back-transformed means, slopes, nested factors and adjustments, against emmeans."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import convlab
from tests.inference import cases
from tests.inference.cases import assert_close

EMMEANS = json.loads(Path(__file__).with_name("effects_answers.json").read_text())
LOGISTIC = "cbind(incidence, size - incidence) ~ period + x + (1 | herd)"
CURVES = "angle ~ recipe * poly(x, 2) + temperature + log(temp):recipe"


@cache
def load_cake():
    """Return the table of effects_answers.R. Trays are nested in batches, and those in recipes."""
    data = convlab.datasets.load("cake")
    i, recipe = np.arange(1, len(data) + 1), data["recipe"].astype(str)
    oven = i % 11 % np.where(recipe == "A", 2, 3)
    batch = recipe + oven.astype(str)
    return data.assign(
        temp=data["temperature"].astype(int),
        x=2 + np.sin(i),
        z=(i % 4 == 0).astype(int),
        oven=pd.Categorical(oven),
        batch=batch,
        tray=batch + np.where(oven == 0, i % 13 % 2, 0).astype(str),
    )[i % 7 != 0]


@cache
def fit_cake(formula):
    return convlab.fit(f"{formula} + (1 | recipe:replicate)", load_cake())


def fit_herds(formula=LOGISTIC, family="binomial"):
    return cases.get_fit(formula, "cbpp", family=family, quadrature=1)


def assert_matches_emmeans(table, key, columns=None, rtol=2e-4):
    for column in table.columns if columns is None else columns:
        assert_close(table[column], EMMEANS[key][column], rtol=rtol, atol=1e-6)


@pytest.mark.parametrize(
    "response",
    [
        "log(angle)",
        "log10(angle)",
        "log2(angle)",
        "log1p(angle)",
        "log(angle + 5)",
        "sqrt(angle)",
        "2 * sqrt(angle)",
    ],
)
def test_back_transformed_means_match_emmeans(response):
    fit = fit_cake(f"{response} ~ recipe + temperature")
    means = fit.marginal_means("recipe")
    assert_matches_emmeans(means, response)
    assert means.columns.name == "angle (back-transformed)"
    assert fit.marginal_means("recipe", scale="link").columns.name == response


@pytest.mark.parametrize(
    ("response", "invert", "name"),
    [
        ("I(-1000/angle)", lambda eta: -1000 / eta, "angle"),
        ("I(angle^-0.5)", lambda eta: eta**-2, "angle"),
        ("I((angle^0.3 - 1)/0.3)", lambda eta: (1 + 0.3 * eta) ** (1 / 0.3), "angle"),
        ("log(100 - angle, base = 3)", lambda eta: 100 - 3**eta, "angle"),
        ("asin(sqrt(angle/100))", lambda eta: 100 * np.sin(eta) ** 2, "angle"),
        ("qlogis(angle/100)", lambda eta: 100 * special.expit(eta), "angle"),
        ("log(angle/x)", np.exp, "angle/x"),
        ("I(angle/10)", lambda eta: eta, None),
        ("I((angle - 30)^2)", lambda eta: eta, None),
        ("I(1/(angle - 30.5))", lambda eta: eta, None),
    ],
)
def test_response_is_inverted_as_far_as_it_is_monotone(response, invert, name):
    fit = fit_cake(f"{response} ~ recipe")
    link, means = (fit.marginal_means("recipe", scale=scale) for scale in ("link", "response"))
    eta = link["estimate"]
    assert_close(means["estimate"], invert(eta))
    assert_close(means[["lower", "upper"]], np.sort(invert(link[["lower", "upper"]].to_numpy())))
    assert_close(means["se"], link["se"] * abs(invert(eta + 1e-6) - invert(eta - 1e-6)) / 2e-6)
    assert means.columns.name == (f"{name} (back-transformed)" if name else response)


def test_standardized_logarithm_gives_the_same_means_and_ratios():
    fit = fit_cake("scale(log(angle)) ~ recipe + temperature")
    assert_matches_emmeans(fit.marginal_means("recipe"), "log(angle)")
    assert_matches_emmeans(fit.pairwise("recipe", scale="ratio"), "log(angle) ratios")


def test_interval_of_reciprocal_that_contains_zero_is_unbounded():
    fit = fit_cake("I(1/angle) ~ temp")
    mean = fit.marginal_means("temp", at={"temp": 370}).iloc[0]
    assert 0 < mean["lower"] < mean["estimate"] < mean["upper"] == np.inf


@pytest.mark.parametrize("response", ["log(angle)", "log10(angle)"])
def test_ratios_of_geometric_means_match_emmeans(response):
    ratios = fit_cake(f"{response} ~ recipe + temperature").pairwise("recipe", scale="ratio")
    assert_matches_emmeans(ratios, f"{response} ratios")
    assert list(ratios.index) == ["A / B", "A / C", "B / C"]
    assert ratios.columns.name == "ratio of geometric mean angle"


def test_odds_and_rate_ratios_match_emmeans():
    odds, rates = fit_herds(), fit_herds(cases.RATES, "poisson")
    for fit, key, name in (odds, "odds_ratios", "odds ratio"), (rates, "rate_ratios", "rate ratio"):
        ratios = fit.pairwise("period", scale="ratio", df="asymptotic")
        assert_matches_emmeans(ratios, key, rtol=5e-4)
        assert ratios.columns.name == name
    assert_matches_emmeans(odds.ratios(df="asymptotic").iloc[1:4], "coefficient_ratios", rtol=5e-4)
    assert_close(odds.ratios()["p_value"], odds.coefficients()["p_value"])
    assert_close(odds.slopes("x", scale="ratio"), odds.ratios().loc[["x"]])


def test_differences_of_probabilities_match_emmeans():
    differences = fit_herds().pairwise("period", scale="response", df="asymptotic")
    assert_matches_emmeans(differences, "risk_differences", rtol=5e-4)
    assert differences.columns.name == "difference in probability"
    assert fit_herds().pairwise("period").columns.name == "difference in log odds"


def test_slopes_and_their_comparisons_match_emmeans():
    slopes = fit_cake(CURVES).slopes("x", "recipe")
    assert_matches_emmeans(slopes, "slopes")
    assert slopes.columns.name == "slope of angle in x"
    assert_matches_emmeans(fit_cake(CURVES).pairwise("recipe", slope="x"), "slope_pairs")
    at_values = fit_cake("angle ~ recipe * log(x)").slopes(
        "x", "recipe", by="x", at={"x": [1.5, 3]}
    )
    assert_matches_emmeans(at_values, "slopes_at")


def test_slope_of_logarithm_is_accurate_near_zero():
    fit = fit_cake("angle ~ recipe * log(x)")
    slope = fit.slopes("x", at={"x": 1e-9, "recipe": "A"})
    assert_close(slope["estimate"], fit.fixef["log(x)"] / 1e-9, rtol=1e-9)


def test_slope_is_nan_only_in_the_group_whose_covariate_is_constant():
    data = load_cake().assign(x=lambda d: d["x"].where(d["recipe"] != "B", 2.5))
    fit = convlab.fit("angle ~ recipe * x + (1 | recipe:replicate)", data)
    assert list(fit.slopes("x", "recipe")["estimate"].isna()) == [False, True, False]


@pytest.mark.parametrize("fixed", ["recipe / oven", "recipe / batch", "recipe + batch"])
def test_nested_factors_match_emmeans(fixed):
    fit, inner = fit_cake(f"angle ~ temperature + {fixed}"), fixed.split()[-1]
    for name in "recipe", "temperature", inner:
        assert_matches_emmeans(fit.marginal_means(name), f"{fixed} {name}")
    labels = EMMEANS[f"{fixed} {inner}"]["labels"]
    cells = fit.marginal_means(inner).index.to_frame().astype(str)
    assert list(cells["recipe"]) == labels["recipe"]
    assert list(cells[inner]) == labels[inner]
    assert_matches_emmeans(fit.pairwise("recipe"), f"{fixed} pairs")
    assert_matches_emmeans(fit.pairwise(inner, by="recipe"), f"{fixed} within")


def test_three_nested_factors_match_emmeans():
    fit = fit_cake("angle ~ recipe + batch + tray")
    assert_matches_emmeans(fit.marginal_means("recipe"), "three_levels")


def test_at_selects_levels_of_a_nested_factor():
    fit = fit_cake("angle ~ temperature + recipe + batch")
    batches = fit.marginal_means("batch")["estimate"].droplevel("recipe")
    selected = fit.marginal_means("recipe", at={"batch": ["A1", "C0", "C2"]})["estimate"]
    assert selected.to_dict() == pytest.approx(
        {"A": batches["A1"], "C": batches[["C0", "C2"]].mean()}
    )
    with pytest.raises(convlab.ConvlabError, match="do not occur together"):
        fit.marginal_means("temperature", at={"batch": "A1", "recipe": "B"})


def test_two_valued_covariate_has_a_row_for_each_value():
    fit = fit_cake("angle ~ recipe * temperature + z")
    means = fit.marginal_means("z", by="recipe")
    assert_matches_emmeans(means, "binary")
    assert list(means.index[:2]) == [("A", 0), ("A", 1)]
    assert_matches_emmeans(fit.pairwise("z"), "binary_pairs")
    at_mean = fit.marginal_means("recipe", at={"z": load_cake()["z"].mean()})
    assert_close(fit.marginal_means("recipe"), at_mean)


def test_holm_and_kenward_roger_match_emmeans():
    fit = fit_cake("angle ~ recipe * temperature + z")
    assert_matches_emmeans(fit.pairwise("temperature", by="recipe", adjust="holm"), "holm")
    assert_matches_emmeans(fit.pairwise("recipe", df="kenward-roger"), "kenward_roger")


def test_dunnett_matches_emmeans_within_its_monte_carlo_error():
    cake = cases.get_fit("angle ~ recipe + temperature + (1 | recipe:replicate)", "cake")
    tables = {
        "dunnett": fit_herds().pairwise("period", control=2, scale="ratio", df="asymptotic"),
        "dunnett_t": cake.pairwise("temperature", adjust="dunnett"),
    }
    for key, table in tables.items():
        assert_matches_emmeans(table, key, ["estimate", "se", "df", "statistic"], rtol=5e-4)
        assert_close(table["p_value"], EMMEANS[key]["p_value"], atol=1e-3)
        assert_close(table["upper"], EMMEANS[key]["upper"], rtol=3e-3)
    assert list(tables["dunnett"].index) == ["1 / 2", "3 / 2", "4 / 2"]


@pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")
def test_separated_cell_leaves_the_other_effects():
    data = cases.load_table("cbpp").assign(
        incidence=lambda d: d["incidence"] * (d["period"] != "4")
    )
    full, subset = (
        convlab.fit(cases.RATES, rows, family="poisson", quadrature=1)
        for rows in (data, data[data["period"] != "4"])
    )
    assert full.verdict.status == "no_optimum"
    at = {"size": 10}
    for method, options in [
        ("marginal_means", {}),
        ("pairwise", {"scale": "ratio"}),
        ("pairwise", {"scale": "response", "adjust": "dunnett"}),
    ]:
        actual, expected = (
            getattr(fit, method)("period", at=at, **options) for fit in (full, subset)
        )
        assert expected.notna().all(axis=None)
        assert_close(actual.dropna(how="all"), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("method", "arguments", "options", "message"),
    [
        ("pairwise", ["recipe"], {"scale": "ratio"}, "Differences in angle do not correspond"),
        ("pairwise", ["recipe"], {"control": "D"}, "as in control='A'"),
        ("pairwise", ["recipe"], {"control": "A", "adjust": "tukey"}, "use 'dunnett'"),
        ("pairwise", ["recipe"], {"slope": "x", "scale": "response"}, "scale is one of"),
        ("pairwise", [[]], {"adjust": "dunnett"}, "at least one predictor"),
        ("slopes", ["recipe"], {}, "'recipe' is a factor"),
        ("slopes", ["X"], {}, "Did you mean 'x'"),
        ("marginal_means", ["x"], {"at": [1, 2]}, "at maps predictors"),
        ("slopes", ["x"], {"at": {"x": "high"}}, "a number is expected"),
        ("plot_effects", ["x"], {}, "No mean for 'x' is estimable"),
    ],
)
def test_invalid_arguments_are_rejected(method, arguments, options, message):
    with pytest.raises(convlab.ConvlabError, match=message):
        getattr(fit_cake(CURVES), method)(*arguments, **options)


def test_plot_draws_the_means_and_their_intervals():
    fit = fit_cake("log(angle) ~ recipe + temperature")
    means = fit.marginal_means("temperature", by="recipe").loc["B"]
    axes = fit.plot_effects("temperature", by="recipe").axes[1]
    assert axes.get_title("left") == "recipe: B"
    assert_close(axes.lines[0].get_ydata(), means["estimate"])
    assert_close(np.array(axes.collections[0].get_segments())[..., 1], means[["lower", "upper"]])
    assert "angle (back-transformed)" in axes.figure.get_supylabel()


def test_plot_draws_a_covariate_over_its_range():
    fit = fit_cake("angle ~ recipe * log(x)")
    figure = fit.plot_effects(["x", "recipe"])
    x, y = figure.axes[0].lines[2].get_data()
    assert_close(x[[0, -1]], load_cake()["x"].agg(["min", "max"]))
    assert_close(y, fit.marginal_means("x", at={"x": x, "recipe": "C"})["estimate"])
    assert [text.get_text() for text in figure.legends[0].texts] == ["A", "B", "C"]
    with pytest.raises(convlab.ConvlabError, match="30 series"):
        fit.plot_effects(["recipe", "x"], at={"x": range(1, 31)})


def test_slopes_that_the_model_makes_equal_have_no_test():
    fit = fit_cake("angle ~ scale(temp)")
    differences = fit.pairwise("temp", slope="temp", at={"temp": [175, 191.3, 225]})
    assert (differences["estimate"] == 0).all()
    assert differences["p_value"].isna().all()
