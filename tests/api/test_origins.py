"""Results are invariant to the origin of a covariate, even if it is as large as a timestamp."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import convlab

MODELS = [
    ("y ~ a + t + (1 | g)", "gaussian"),
    ("y ~ a * t + (1 | g)", "gaussian"),
    ("y ~ t * a + (t | g)", "gaussian"),
    ("high ~ a * t + (1 | g)", "binomial"),
]
RESULTS = {
    "deviance": lambda fit, new_data: fit.deviance,
    "slope": lambda fit, new_data: fit.coefficients().loc["t"],
    "last test": lambda fit, new_data: fit.anova(2).statistic.iloc[-1],
    "joint test": lambda fit, new_data: (
        fit.contrast([{"(Intercept)": 1}, {"t": 1}], joint=True).statistic
    ),
    "means": lambda fit, new_data: fit.marginal_means("a").select_dtypes("number"),
    "known groups": lambda fit, new_data: fit.predict(new_data, interval="confidence"),
    "new groups": lambda fit, new_data: fit.predict(
        new_data.assign(g=-1), interval="confidence", new_groups="population"
    ),
    "posterior mode": lambda fit, new_data: convlab.bayes.mode(fit).fixef["t"],
}


@cache
def get_fit_and_new_data(formula, family, origin):
    rng, g = np.random.default_rng(0), np.arange(600) % 20
    a, t = rng.choice(list("pqr"), 600), rng.integers(0, 60, 600)
    slopes = 0.02 * (a == "q") + 0.03 * rng.normal(size=20)[g]
    y = rng.normal(size=20)[g] + (t - 30) * slopes + rng.normal(size=600)
    data = pd.DataFrame({"g": g, "a": a, "t": t + origin, "y": y, "high": y > 0.3})
    return convlab.fit(formula, data, family=family, reml=False), data.head(3)


@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model[0])
def test_results_are_invariant_to_unix_timestamp_origin(model, result):
    unshifted, shifted = (
        RESULTS[result](*get_fit_and_new_data(*model, origin)) for origin in (0.0, 1.7e9)
    )
    assert_allclose(shifted, unshifted, rtol=1e-5)


@pytest.mark.parametrize(
    ("fixed", "column_count"),
    [("a + kg + lb", 4), ("a * kg + a * lb", 6), ("a * t + a:I(t / 60)", 6)],
)
def test_rescaled_column_is_aliased_despite_rounding_error(fixed, column_count):
    rng, a = np.random.default_rng(0), np.arange(120) % 3
    kg = 5.0 * 2**a * rng.uniform(0.9, 1.1, 120)
    data = {"kg": kg.astype("f4"), "lb": (2.20462 * kg).astype("f4"), "t": 1.7e9 + 30 * kg}
    data |= {"a": np.array(list("pqr"))[a], "g": np.arange(120) % 8, "y": rng.normal(size=120)}
    assert len(convlab.Model(f"y ~ {fixed} + (1 | g)", data).design.fixed_names) == column_count


@pytest.mark.parametrize("duration", ["wait", "factor(wait)", "wait + factor(wait)"])
def test_a_difference_of_timestamps_is_aliased(duration):
    rng = np.random.default_rng(1)
    start, wait = 1.7e9 + rng.uniform(0, 3e7, 300), rng.integers(1, 4, 300) / 10
    data = pd.DataFrame(
        {"start": start, "end": start + wait, "wait": wait, "g": np.arange(300) % 9}
    )
    data["y"] = rng.normal(size=300)
    model = convlab.Model(f"y ~ start + end + {duration} + (1 | g)", data)
    assert len(model.design.fixed_names) == (3 if duration == "wait" else 4)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_generalized_deviance_is_invariant_to_origin_in_interaction(family):
    rng, g = np.random.default_rng(2), np.arange(90) % 10
    data = pd.DataFrame({"g": g, "a": rng.choice(list("pqr"), 90), "t": rng.normal(size=90)})
    data["y"] = rng.binomial(1, 1 / (1 + np.exp(rng.normal(size=10)[g])))
    unshifted, shifted = (
        convlab.fit("y ~ t * a + (1 | g)", data.assign(t=data.t + origin), family=family)
        for origin in (0.0, 1.7e9)
    )
    assert shifted.deviance == pytest.approx(unshifted.deviance, abs=1e-4)
