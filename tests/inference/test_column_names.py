"""Names of interactions match regardless of the order of their variables."""

from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.inference.column_names import resolve_name
from tests.inference.cases import assert_close


@cache
def build_data():
    rng, g = np.random.default_rng(0), np.arange(240) % 12
    data = pd.DataFrame(rng.normal(size=(240, 4)), columns=["x", "z", "w", "x:w"])
    data = data.assign(g=g, a=rng.choice(["p", "q:z", "r"], 240), b=rng.choice(["u", "v"], 240))
    data["o"] = pd.Categorical(data["a"], ordered=True)
    slopes = 1 + data["x"] * data["z"] * (1 + data["w"]) + data["z"] * (data["a"] != "p")
    return data.assign(y=rng.normal(size=12)[g] * slopes + rng.normal(size=240))


@cache
def get_fit(terms):
    return convlab.fit(f"y ~ {terms}", build_data())


@pytest.mark.parametrize(
    "terms",
    [
        "x * z + (1 | g) + (0 + z:x | g)",
        "x * z * w + (0 + w:x:z | g)",
        "a:z + (0 + z:a | g)",
        "o * z + (z + z:o || g)",
        "a:b + (0 + b:a || g)",
        "poly(x, 2):z + (0 + z:poly(x, 2) | g)",
        "`x:w` * z + (0 + z:`x:w` | g)",
    ],
)
def test_group_coefficients_reproduce_fitted_values(terms):
    fit = get_fit(terms)
    design, coefficients = fit.model.design, fit.coef["g"]
    fixed_names = list(design.fixed_names)
    assert len(coefficients.columns) == len(fixed_names) + len(design.aliased)
    row_coefficients = coefficients.to_numpy()[build_data()["g"]]
    columns = pd.DataFrame(design.encoder.build_full_matrix(build_data()))
    columns.columns = design.encoder.layout.names
    assert_close((row_coefficients * columns[coefficients.columns]).sum(axis=1), fit.fitted)


def test_random_interactions_are_summed_without_fixed_effect():
    with pytest.warns(convlab.ConvergenceWarning, match="identifi"):
        fit = convlab.fit("y ~ 1 + (0 + x:z | g) + (0 + z:x | g)", build_data())
    assert len(fit.coef["g"].columns) == 2
    assert_close(fit.coef["g"].iloc[:, 0], fit.ranef["g"].sum(axis=1))


def test_contrast_and_confint_accept_every_variable_order():
    fit = get_fit("x * z * w + (0 + w:x:z | g)")
    expected = fit.confint("wald").loc[["x:z:w", "g.w:x:z"]]
    for name in map(":".join, permutations("xzw")):
        assert_close(fit.contrast({name: 2})["estimate"], 2 * fit.fixef["x:z:w"])
        actual = fit.confint("wald", parameters=[name, f"g.{name}"])
        pd.testing.assert_frame_equal(actual, expected)


def test_colon_in_level_is_not_a_separator():
    fit = get_fit("a:z + (0 + z:a | g)")
    assert_close(fit.contrast({"z:aq:z": 1})["estimate"], fit.fixef["aq:z:z"])
    with pytest.raises(convlab.ConvlabError, match="no fixed effect 'z:z:aq'"):
        fit.contrast({"z:z:aq": 1})
    correlation = fit.confint("wald", parameters="g.aq:z:z.ap:z")
    assert correlation.index.tolist() == ["g.z:aq:z.z:ap"]


def test_contrast_rejects_two_spellings_of_one_effect():
    with pytest.raises(convlab.ConvlabError, match="two weights for the fixed effect 'x:z'"):
        get_fit("x * z + (1 | g) + (0 + z:x | g)").contrast({"x:z": 1, "z:x": 1})


def test_ambiguous_name_is_rejected():
    patterns = {"a:b:c": [("a:b", "c")], "b:c:a": [("b", "c:a")]}
    with pytest.raises(convlab.ConvlabError, match="ambiguous"):
        resolve_name("c:a:b", patterns, "fixed effect")


def test_posterior_mode_coefficients_do_not_depend_on_variable_order():
    reordered, expected = (
        convlab.bayes.mode(get_fit(f"x * z + (1 | g) + (0 + {term} | g)")).coef["g"]
        for term in ("z:x", "x:z")
    )
    assert_close(reordered, expected)
