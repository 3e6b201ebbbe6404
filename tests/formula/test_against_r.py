"""Names, codings and term order against R's, as stored by r_designs.R."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from convlab.formula.build import build_design

R_REFERENCE = json.loads(Path(__file__).with_name("r_designs.json").read_text(encoding="utf-8"))


def build_frame(columns):
    table = pd.DataFrame(columns)
    for name, levels in R_REFERENCE["levels"].items():
        table[name] = pd.Categorical(table[name], levels, ordered=name == "o")
    return table


DATA, NEW = build_frame(R_REFERENCE["data"]), build_frame(R_REFERENCE["new"])


def assert_checksums(matrix, expected):
    i = np.arange(1, len(matrix) + 1)
    assert_allclose(np.array([np.sin(i), np.cos(i**2)]) @ matrix, expected, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("case", R_REFERENCE["fixed"], ids=lambda case: case["formula"])
def test_fixed_effects_matrix_matches_r(case):
    contrasts = dict.fromkeys("ao", case["scheme"]) if "scheme" in case else None
    design = build_design(f"y ~ {case['formula']} + (1 | g)", DATA, contrasts=contrasts)
    assert list(design.fixed_names) == case["names"]
    assert list(design.aliased) == case["aliased"]
    assert design.fixed.flags.f_contiguous
    assert_checksums(design.fixed, case["sums"])
    if "offset" in case:
        assert_allclose(design.offset, case["offset"], atol=1e-11)

    encoder = pickle.loads(pickle.dumps(design.encoder))
    term_names = ["(Intercept)", *case["terms"]]
    column_terms = [term.name for term in encoder.fixed_terms for _ in term.columns]
    assert column_terms == [term_names[k] for k in case["assign"]]
    if "new" in case:
        assert_checksums(encoder.encode(NEW).fixed, case["new"])
    assert_allclose(encoder.encode(DATA[5:6]).fixed, design.fixed[5:6], atol=1e-13)


@pytest.mark.parametrize("case", R_REFERENCE["random"], ids=lambda case: case["formula"])
def test_random_terms_match_lme4(case):
    terms = build_design(f"y ~ {case['formula']}", DATA).terms
    assert [(term.group, list(term.columns), list(term.levels)) for term in terms] == [
        (term["group"], term["columns"], term["levels"]) for term in case["terms"]
    ]
    for term, expected in zip(terms, case["terms"], strict=True):
        indicators = np.eye(len(term.levels))[term.codes]
        z = indicators[:, :, None] * term.values[:, None, :]
        assert_checksums(z.reshape(len(z), -1), expected["sums"])
        assert term.codes.dtype == np.int32


def test_text_sorts_as_in_an_english_locale():
    table = pd.DataFrame({"g": sorted(R_REFERENCE["sorted"]), "y": 1.0})
    assert list(build_design("y ~ (1 | g)", table).terms[0].levels) == R_REFERENCE["sorted"]


def test_formulaic_agrees_on_an_unbalanced_table():
    formulaic = pytest.importorskip("formulaic")
    table = DATA.sample(60, random_state=1)
    expected = formulaic.model_matrix("a * x + poly(z, 3) + bs(x, df=5)", table).to_numpy()
    design = build_design("y ~ a * x + poly(z, 3) + bs(x, df=5) + (1 | g)", table)
    full = design.encoder.build_full_matrix(table)
    assert_allclose(full, expected, atol=1e-12)
