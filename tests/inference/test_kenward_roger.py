import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import convlab
from convlab.covariance import STRUCTURES
from tests.covariance.test_custom_structure import load_documented_structure
from tests.inference import cases
from tests.inference.cases import HERDS, SLOPES, assert_close, get_fit, load_table
from tests.inference.dense_working_model import DenseModel, build_covariance_terms
from tests.inference.test_wald import assert_same_tests

METHOD = {"df": "kenward-roger"}
R_CASES = json.loads(Path(__file__).with_name("kenward_roger.json").read_text())


def load_subset(name, row_count, period):
    data = load_table(name).head(row_count)
    return data[np.arange(1, len(data) + 1) % period != 0]


@pytest.mark.parametrize("case", R_CASES, ids=lambda case: case["formula"])
def test_results_match_pbkrtest(case):
    fit = convlab.fit(
        case["formula"], load_subset(case["table"], case["row_count"], case["period"])
    )
    assert_same_tests(fit.coefficients(**METHOD), case["coefficients"])
    assert_same_tests(fit.anova(**METHOD), case["terms"])
    joint = fit.contrast(np.eye(len(fit.fixef))[:2], joint=True, **METHOD)
    assert_same_tests(joint, case["joint"])


@pytest.mark.parametrize("structure", ["us", "iso"])
def test_weighted_and_structured_models_match_dense_formula(structure, monkeypatch):
    monkeypatch.setitem(STRUCTURES, "iso", load_documented_structure())
    data = load_subset("sleepstudy", 80, 3)
    fit = convlab.fit(f"Reaction ~ Days + {structure}(Days | Subject)", data, weights="w")
    values, matrices = build_covariance_terms(fit)
    if structure == "iso":
        values, matrices = values[:1], [matrices[0] + matrices[2]]
    dense = DenseModel(
        fit.model.design.fixed, [*values, fit.dispersion], [*matrices, np.diag(1 / data["w"])]
    )
    table = fit.coefficients(**METHOD)
    assert_close(table["se"] ** 2, dense.compute_kenward_roger_covariance().diagonal(), 1e-6)
    assert_close(table["df"], dense.compute_df(), 1e-6)


def test_frequencies_match_repeated_rows():
    frequency_fit, repeated_fit = cases.fit_with_frequencies_and_repeated_rows(*cases.FAMILIES[0])
    assert_same_tests(frequency_fit.coefficients(**METHOD), repeated_fit.coefficients(**METHOD))


@pytest.mark.parametrize(("cluster_count", "sd"), [(4, 5), (5, 5), (7, 5), (9, 1e5), (30_000, 5)])
def test_balanced_design_gives_exact_f_test_of_cluster_means(cluster_count, sd):
    """The general formula is singular at 2 and 4 df, and V would not fit in memory at 30,000."""
    rng, g = np.random.default_rng(1), np.arange(3 * cluster_count) // 3
    y = sd * rng.normal(size=cluster_count)[g] + rng.normal(size=len(g))
    fit = convlab.fit("y ~ factor(arm) + (1 | g)", {"y": y, "g": g, "arm": g % 3})
    means = y.reshape(-1, 3).mean(axis=1)
    statistic, p_value = stats.f_oneway(*(means[arm::3] for arm in range(3)))
    assert_same_tests(fit.anova(**METHOD), [2, cluster_count - 3, statistic, p_value])


def test_ml_fit_is_refitted_by_reml():
    data = load_subset("sleepstudy", 70, 4)
    ml_fit, reml_fit = (convlab.fit(SLOPES, data, reml=reml) for reml in (False, True))
    assert_same_tests(ml_fit.coefficients(**METHOD), reml_fit.coefficients(**METHOD))
    expected = reml_fit.contrast({"Days": 1}, **METHOD)[["lower", "upper"]]
    assert_close(ml_fit.confint(parameters="Days", **METHOD), expected)
    assert "from a refit by REML" in ml_fit.summary(**METHOD).methods()


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_results_do_not_depend_on_units(scale):
    data = load_subset("sleepstudy", 70, 4)
    rescaled = data.assign(Reaction=scale * data["Reaction"], Days=1e9 + 86400 * data["Days"])
    actual, expected = (convlab.fit(SLOPES, each).anova(**METHOD) for each in (rescaled, data))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


def test_invalid_method_raises():
    with pytest.raises(convlab.ConvlabError, match="for Gaussian models, not binomial"):
        get_fit(HERDS, "cbpp", family="binomial").coefficients(**METHOD)
    with pytest.raises(convlab.ConvlabError, match="df is one of"):
        get_fit(SLOPES, "sleepstudy").anova(df="KR")
