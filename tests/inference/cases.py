"""The data sets and fits that r_answers.R uses, and the reference values that it computes."""

import json
from functools import cache
from pathlib import Path

import numpy as np

import convlab

R_REFERENCE = json.loads(Path(__file__).with_name("r_answers.json").read_text())
SLOPES = "Reaction ~ Days + (Days | Subject)"
SPLIT_PLOT = "angle ~ recipe * temperature + (1 | recipe:replicate)"
HERDS = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
RATES = "incidence ~ period + offset(log(size)) + (1 | herd)"
FAMILIES = [
    (SLOPES, "sleepstudy", {"weights": "w"}),
    (HERDS, "cbpp", {"family": "binomial"}),
    (RATES, "cbpp", {"family": "poisson"}),
    (RATES, "cbpp", {"family": "negative_binomial"}),
    ("Reaction ~ Days + (1 | Subject)", "sleepstudy", {"family": "gamma", "weights": "w"}),
]


def load_table(name):
    """Load a data set with a weight `w` and a covariate `x`; "uneven" and "gappy" subset cake."""
    data = convlab.datasets.load("cake" if name in ("uneven", "gappy") else name)
    i = np.arange(1, len(data) + 1)
    data = data.assign(w=1 + i % 3, x=np.sin(i) + 2 * ("angle" in data))
    if name in ("uneven", "gappy"):
        data = data[(i % 7 != 0) & ((i % 5 != 0) | (data["recipe"] != "A"))]
    if name == "gappy":
        data = data[(data["recipe"] != "B") | (data["temperature"].astype(str) != "195")]
    return data


@cache
def get_fit(formula, name, **options):
    return convlab.fit(formula, load_table(name), **options)


def get_case_fit(case):
    formula, name, options = case["model"]
    return get_fit(formula, name, **{key: value for key, value in options.items() if value})


def format_case_id(case):
    formula, name, options = case["model"]
    return " ".join([name, formula, *filter(None, options.values())])


def fit_with_frequencies_and_repeated_rows(formula, name, options):
    """Return a fit with frequencies, some of them zero, and a fit to the repeated rows."""
    data = load_table(name).assign(n=lambda d: np.arange(len(d)) * 7 % 4)
    repeated = data.loc[data.index.repeat(data["n"])]
    return (
        convlab.fit(formula, data, frequencies="n", **options),
        convlab.fit(formula, repeated, **options),
    )


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    actual = np.asarray(actual, dtype=float)
    expected = np.array(expected, dtype=float).reshape(actual.shape)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
