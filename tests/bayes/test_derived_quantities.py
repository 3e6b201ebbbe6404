import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import convlab
from convlab import ConvlabError, bayes
from convlab.bayes import draws
from tests.bayes.dense_reference import simulate_crossed_data

pytestmark = pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")  # short chains


@pytest.fixture(scope="module")
def posterior(cbpp):
    return bayes.sample(cbpp, draws=601, seed=1)


def test_formula_and_data_replace_fit(cbpp):
    formula, data = cbpp.model.design.formula, convlab.datasets.load("cbpp")
    expected = bayes.mode(cbpp, 0.1).fixef
    np.testing.assert_allclose(bayes.mode(formula, data, 0.1, family="binomial").fixef, expected)
    actual = bayes.mode(formula=formula, data=data, prior_weight=0.1, family="binomial")
    np.testing.assert_allclose(actual.fixef, expected)
    with pytest.raises(ConvlabError, match="needs data"):
        bayes.sample(formula)
    with pytest.raises(ConvlabError, match="famly"):
        bayes.sample(formula, data, famly="binomial")


def test_mode_predicts_from_its_coefficients(cbpp):
    mode = bayes.mode(cbpp)
    rows = pd.DataFrame({"period": ["2", "2", None], "herd": ["3", "new", "3"]}, list("abc"))
    eta = mode.fixef.iloc[:2].sum() + np.array([mode.ranef["herd"].loc["3"].iloc[0], 0, np.nan])
    predicted = mode.predict(rows, new_groups="population")
    pd.testing.assert_series_equal(
        predicted, pd.Series(special.expit(eta), rows.index, name="estimate")
    )
    np.testing.assert_allclose(mode.predict(rows[:1], groups=False, scale="link"), eta[1])
    with pytest.raises(ConvlabError, match="new level 'new'"):
        mode.predict(rows)


def test_extension_continues_each_chain(cbpp, posterior):
    expected = posterior.extend(399)
    actual = posterior.extend(1).extend(200).extend(198)
    assert len(posterior) == 601
    pd.testing.assert_frame_equal(expected.parameters[:601], posterior.parameters)
    pd.testing.assert_frame_equal(actual.parameters, expected.parameters)
    pd.testing.assert_frame_equal(actual.group_draws("herd"), expected.group_draws("herd"))
    np.testing.assert_allclose(actual.ranef["herd"].iloc[:, 0], actual.group_draws("herd").mean())
    assert actual.summary()["ess_bulk"].sum() > 1.3 * posterior.summary()["ess_bulk"].sum()
    with pytest.raises(ConvlabError, match="from 1 to"):
        posterior.extend(0)


@pytest.mark.parametrize(
    ("name", "method"), [("sleep", "exact"), ("sleep", "gibbs"), ("cbpp", "auto")]
)
def test_extension_adds_new_independent_draws(name, method, request, monkeypatch):
    fit = request.getfixturevalue(name)
    first = bayes.sample(fit, None, "fixed", method, 50, seed=1, tolerance=0.2)
    unthinned = first.extend(150)
    monkeypatch.setattr(draws, "MAX_KEPT_EFFECTS", 1000)
    thinned = first.extend(150)
    assert thinned.fixef.iloc[:, 0].nunique() == 200
    assert thinned.stride > 1
    np.testing.assert_allclose(
        thinned.predict_draws(), unthinned.predict_draws()[:: thinned.stride]
    )


def test_marginal_means_and_comparisons_transform_each_draw(posterior):
    fixef = posterior.fixef.to_numpy()
    eta = fixef[:, :1] + fixef * [0, 1, 1, 1]
    means = posterior.marginal_means("period")
    assert means.columns.name == "probability"
    np.testing.assert_allclose(means["mean"], special.expit(eta).mean(axis=0))
    ratios = posterior.pairwise("period", control="1", scale="ratio", level=0.8)
    np.testing.assert_allclose(ratios["lower"], np.quantile(np.exp(fixef[:, 1:]), 0.1, axis=0))
    np.testing.assert_allclose(ratios["p_above_one"], (fixef[:, 1:] > 0).mean(axis=0))
    differences = posterior.pairwise("period", scale="response").loc["2 - 4"]
    assert differences["sd"] == pytest.approx((special.expit(eta) @ [0, 1, 0, -1]).std(ddof=1))
    contrast = posterior.contrast({"period2": 1, "period4": -1})
    np.testing.assert_allclose(contrast.iloc[0], posterior.pairwise("period").loc["2 - 4"])


def test_effects_match_classical_ones_under_flat_prior():
    data = simulate_crossed_data().assign(a=lambda d: d["h"].astype(str), b=lambda d: d["x"] > 2)
    data = data[(data["h"] != 2) | data["b"]]
    fit = convlab.fit("y ~ a * b + b * weight + (1 | g)", data)
    posterior = bayes.sample(fit, 1e-9, "fixed", draws=20_000, seed=1)
    for method, arguments, options in [
        ("marginal_means", ["a"], {}),
        ("pairwise", ["a"], {"by": "b"}),
        ("slopes", ["weight", "b"], {}),
        ("pairwise", ["b"], {"slope": "weight"}),
    ]:
        actual, expected = (getattr(x, method)(*arguments, **options) for x in (posterior, fit))
        assert actual.columns.name == expected.columns.name
        pd.testing.assert_index_equal(actual.index, expected.index)
        np.testing.assert_allclose(actual["mean"], expected["estimate"], atol=0.02)
        np.testing.assert_allclose(actual["sd"], expected["se"], rtol=0.03)
    assert posterior.marginal_means("a").loc["2"].isna().all()


def test_log_likelihood_has_one_column_for_each_occurrence(posterior):
    data = convlab.datasets.load("cbpp")
    expected = stats.binom.logpmf(data["incidence"], data["size"], posterior.predict_draws())
    np.testing.assert_allclose(posterior.log_likelihood(), expected)

    data = simulate_crossed_data(row_count=40)
    options = {"weights": "weight", "frequencies": "count", "draws": 40, "seed": 1}
    posterior = bayes.sample("y ~ x + (1 | h)", data, **options)
    sds = np.sqrt(posterior.variances[["Residual"]].to_numpy() / data["weight"].to_numpy())
    expected = stats.norm.logpdf(data["y"], posterior.predict_draws(), sds)
    np.testing.assert_allclose(posterior.log_likelihood(), expected.repeat(data["count"], axis=1))


def test_arviz_loo_matches_exact_leave_one_out():
    arviz = pytest.importorskip("arviz")
    data = simulate_crossed_data(row_count=80)
    fit = convlab.fit("y ~ x + (1 | h)", data)
    posterior = bayes.sample(fit, variances="fixed", seed=1)
    x, (group_variance, residual_variance) = fit.model.design.fixed, posterior.mode.variances
    covariance = x @ posterior.prior.covariance.to_numpy() @ x.T + residual_variance * np.eye(80)
    covariance += group_variance * np.equal.outer(*[data["h"].to_numpy()] * 2)
    precision = np.linalg.inv(covariance)
    errors = precision @ (data["y"] - x @ posterior.prior.mean) / precision.diagonal()
    expected = stats.norm.logpdf(errors, 0, precision.diagonal() ** -0.5).sum()
    assert arviz.loo(posterior.to_arviz()).elpd == pytest.approx(expected, abs=0.3)


def test_thinned_export_keeps_chains_apart(posterior, monkeypatch):
    pytest.importorskip("arviz")
    monkeypatch.setattr(draws, "MAX_KEPT_EFFECTS", 5000)
    thinned = posterior.extend(1)
    assert "log_likelihood" not in thinned.to_arviz(groups=False)
    exported = thinned.to_arviz(log_likelihood=True)
    chain = exported["posterior"]["period2"].sel(chain=1)
    indices = np.flatnonzero(thinned.fixef["period2"].isin(chain.to_numpy()))
    assert set(indices % thinned.chains) == {thinned.stride % thinned.chains}
    actual = exported["log_likelihood"]["response"].sel(chain=1)
    np.testing.assert_allclose(actual, thinned.log_likelihood().loc[indices])


def test_icm_comparison_is_shown_only_as_self_test(sleep, posterior):
    exact = bayes.sample(sleep, variances="fixed", draws=100, seed=1)
    assert "ICM value" in str(exact)
    assert exact.to_dict()["comparison"]
    assert "ICM" not in str(posterior)
    assert posterior.to_dict()["comparison"] is None
