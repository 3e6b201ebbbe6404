import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import convlab
from convlab import ConvergenceWarning, ConvlabError, datasets
from convlab.api import response_fitter
from convlab.inference.parameters import compute_parameter_values
from tests.models.unbalanced import find_local_minimum, simulate_unbalanced

pytestmark = pytest.mark.filterwarnings("ignore::convlab.ConvergenceWarning")

INTERCEPT = "y ~ x + (1 | g)"


def simulate_responses(family="gaussian", count=4, means=0.0, level_count=12, sd=0.7):
    """Return an unbalanced table, and responses with the intercepts `means`."""
    rng = np.random.default_rng(0)
    g = np.arange(level_count).repeat(rng.integers(2, 9, level_count))
    table = pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "h": np.arange(len(g)) % 5})
    eta = means + 0.4 * table[["x"]].to_numpy() + sd * rng.normal(size=(level_count, count))[g]
    draw = {
        "gaussian": lambda: rng.normal(eta),
        "binomial": lambda: rng.binomial(1, 1 / (1 + np.exp(-eta))),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negative_binomial": lambda: rng.poisson(rng.gamma(4, np.exp(eta) / 4)),
        "gamma": lambda: rng.gamma(4, np.exp(eta) / 4),
    }[family]
    return table, pd.DataFrame(draw()).add_prefix("gene")


def assert_matches_fit(fits, name, fit, df="auto"):
    verdict = fits.verdicts.loc[name]
    assert (verdict["status"], verdict["ok"]) == (fit.verdict.status, fit.verdict.ok)
    assert verdict[fit.verdict.checks.index].tolist() == fit.verdict.checks["result"].tolist()
    deviance, observation_count, method = fits.criteria.loc[name]
    assert deviance == pytest.approx(fit.deviance, abs=1e-6)
    assert (observation_count, method) == (fit.n_observations, fit.integration_method)
    expected = fit.coefficients(df)
    assert fits.coefficients.loc[name].index.tolist() == expected.index.tolist()
    assert_allclose(fits.coefficients.loc[name], expected, rtol=2e-3, atol=1e-5)
    values = compute_parameter_values(fit)
    assert_allclose(fits.estimates.loc[name].dropna(), values[~np.isnan(values)], 1e-3, 1e-4)


def assert_matches_single_fits(formula, table, responses, df="auto", **options):
    fits = convlab.fit_many(formula, table, responses, df=df, **options)
    for name, column in responses.items():
        assert_matches_fit(fits, name, convlab.fit(formula, table.assign(y=column), **options), df)
    return fits


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (INTERCEPT, {}),
        ("y ~ x + (x | g)", {}),
        ("y ~ x + (1 | g) + (1 | h)", {"df": "kenward-roger"}),
        (INTERCEPT, {"df": "kenward-roger", "reml": False}),
        ("y ~ x + cs(x | g)", {"df": "asymptotic"}),
        ("log(y + 9) ~ x + (1 | g)", {"certify": True}),
    ],
)
def test_gaussian_responses_match_single_fits(formula, options):
    assert_matches_single_fits(formula, *simulate_responses(), **options)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gamma"])
def test_responses_of_very_different_sizes_match_single_fits(family):
    table, responses = simulate_responses(family, means=np.array([1, 1.2, 11, 11.2]))
    assert_matches_single_fits(INTERCEPT, table, responses, family=family, link="log")


def test_each_response_gets_the_integration_that_it_needs():
    table, responses = simulate_responses("binomial", level_count=60, sd=np.array([0, 0, 4, 4]))
    fits = assert_matches_single_fits(INTERCEPT, table, responses, family="binomial")
    assert set(fits.criteria["integration_method"]) == {"laplace", "quadrature"}
    laplace = assert_matches_single_fits(
        INTERCEPT, table, responses, family="binomial", quadrature=1
    )
    assert set(laplace.verdicts["approximation"]) == {"passed", "failed"}


def test_guard_applies_to_each_response():
    table = simulate_unbalanced(0, 100, 100, 0.6)
    rng, g = np.random.default_rng(1), table["g"].to_numpy()
    effects = 0.6 * rng.normal(size=(g.max() + 1, 16)) * (np.arange(g.max() + 1) > 1)[:, None]
    responses = effects[g] + rng.normal(size=(len(g), 16))
    fit = convlab.fit("y ~ 1 + (1 | g)", table.assign(y=np.arange(len(g)) % 2))
    assert fit.theta.iloc[0] == 0
    fits, higher_count = fit.refit_many(responses), 0
    for y, deviance in zip(responses.T, fits.criteria["deviance"], strict=True):
        model = convlab.Model("y ~ 1 + (1 | g)", table.assign(y=y))
        minima = [find_local_minimum(model, start).value[0] for start in ([0.0], [0.8])]
        assert deviance == pytest.approx(min(minima), abs=1e-6)
        higher_count += minima[0] > deviance + 0.01
    assert higher_count


def test_each_response_omits_its_own_missing_rows():
    table, responses = simulate_responses(count=5)
    responses.iloc[3:6, :2] = responses.iloc[7, 4] = table.loc[0, "x"] = np.nan
    responses.loc[table["h"] == 2, "gene3"] = np.nan
    fits = assert_matches_single_fits("y ~ x + factor(h) + (1 | g)", table, responses)
    assert (len(table) - fits.criteria["observations"]).tolist()[:3] == [4, 4, 1]
    assert np.isnan(fits.estimates.loc["gene3", "factor(h)2"])


def test_invalid_responses_are_reported_with_one_warning():
    table, responses = simulate_responses()
    causes = {"constant": "constant", "empty": "No rows", "infinite": "finite", "text": "levels"}
    invalid = responses.assign(
        constant=3.0, empty=np.nan, infinite=responses["gene0"].mask(table.index == 4, np.inf)
    )
    for frame in invalid, invalid.assign(text=table["h"].map("level {}".format)):
        with pytest.warns(ConvergenceWarning, match="failed") as record:
            fits = convlab.fit_many(INTERCEPT, table, frame)
        assert len(record) == 1
        assert fits.verdicts["ok"].tolist() == [name in responses for name in frame]
        for name in frame.columns.difference(responses.columns):
            assert fits.verdicts.loc[name, "status"] == "failed"
            assert causes[name] in fits.verdicts.loc[name, "cause"]
        assert fits.coefficients.index.unique("response").tolist() == list(responses)
    with pytest.raises(ConvlabError, match="constant"):
        fits["constant"]
    assert convlab.fit_many(INTERCEPT, table, invalid[["empty"]]).counts == {"failed": 1}


def test_separated_response_keeps_the_coefficients_that_have_a_limit():
    table, responses = simulate_responses("poisson", count=3, means=1.0)
    responses.loc[table["h"] == 1, "gene1"] = 0
    formula, responses = "y ~ I(h == 1) + (1 | g)", responses.assign(zero=0, negative=-1)
    fits = convlab.fit_many(formula, table, responses, family="poisson")
    assert fits.verdicts["status"].tolist()[1::2] == ["no_optimum"] * 2
    assert "separated" in fits.verdicts.loc["gene1", "cause"]
    assert "row 1 (-1)" in fits.verdicts.loc["negative", "cause"]
    table = fits.coefficients.loc["gene1"]
    assert_allclose(table.iloc[0], fits["gene1"].coefficients().iloc[0], rtol=1e-4)
    assert table.iloc[1].isna().all() and fits.estimates.loc["gene1"].isna().all()


def test_all_forms_of_responses_agree(monkeypatch):
    table, responses = simulate_responses()
    expected = convlab.fit_many(INTERCEPT, table, responses).coefficients
    monkeypatch.setattr(response_fitter, "_MAX_BLOCK_SIZE", 3)
    for formula, data, argument in [
        ("~ x + (1 | g)", table.join(responses), list(responses)),
        ("y ~ . - g - h + (1 | g)", table.join(responses), responses.columns),
        (INTERCEPT, table, responses.iloc[::-1]),
        (INTERCEPT, table.set_axis(table.index[::-1]), responses.to_dict("list")),
        (INTERCEPT, table.assign(y="unused"), responses.astype("Float64")),
    ]:
        assert_frame_equal(convlab.fit_many(formula, data, argument).coefficients, expected)


def test_tuple_supplies_successes_and_failures():
    table, successes = simulate_responses("poisson", count=3, means=1.0)
    failures, formula = successes.iloc[::-1].set_axis(table.index), "cbind(s, f) ~ x + (1 | g)"
    fits = convlab.fit_many(formula, table, (successes, failures), family="binomial")
    for name in fits:
        data = table.assign(s=successes[name], f=failures[name])
        assert_matches_fit(fits, name, convlab.fit(formula, data, family="binomial"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: {"responses": y.T}, "Transpose"),
        (lambda y: {"responses": y.to_numpy().T}, "has 4 rows.*Transpose"),
        (lambda y: {"responses": y.iloc[1:]}, "lacks the data's label 0"),
        (lambda y: {"responses": y[["gene0", "gene0"]]}, "two columns named 'gene0'"),
        (lambda y: {"responses": y[[]]}, "no columns"),
        (lambda y: {"responses": ["z"]}, "'z' is not a column"),
        (lambda y: {"formula": "y ~ z + (1 | g)"}, "'z'"),
        (lambda y: {"formula": "cbind(y, n - y) ~ (1 | g)"}, "The data lack y, n"),
        (lambda y: {"formula": "y ~ x + (y | g)"}, "cannot be a predictor"),
        (lambda y: {"famly": "poisson"}, "family"),
        (lambda y: {"family": "poisson", "df": "kenward-roger"}, "Gaussian"),
        (lambda y: {"workers": 0}, "workers"),
    ],
)
def test_faults_that_concern_every_response_raise(change, message):
    table, responses = simulate_responses()
    arguments = {"formula": INTERCEPT, "data": table, "responses": responses}
    with pytest.raises(ConvlabError, match=message):
        convlab.fit_many(**arguments | change(responses))


@pytest.mark.parametrize(
    ("name", "formula", "family"),
    [
        ("sleepstudy", "Reaction ~ Days + (Days | Subject)", "gaussian"),
        ("cbpp", "cbind(incidence, size - incidence) ~ period + (1 | herd)", "binomial"),
    ],
)
def test_refit_many_matches_refit(name, formula, family):
    fit = convlab.fit(formula, datasets.load(name), family=family)
    responses = fit.simulate(5, seed=1)
    responses.iloc[2, 4] = np.nan
    with warnings.catch_warnings(record=True):
        fits = fit.refit_many(responses.iloc[::-1])
    for draw in range(4):
        assert_matches_fit(fits, draw, fit.refit(responses[draw]))
    assert fits[3].deviance == fit.refit(responses[3]).deviance
    assert fits.verdicts.loc[4, "cause"] == "The response is missing or infinite at index 2."
    with pytest.raises(ConvlabError, match="The response needs"):
        fit.refit_many(responses.to_numpy().T)


def test_residual_covariance_applies_to_each_response():
    table, residual = datasets.load("sleepstudy"), "ar1(Days | Subject)"
    fit = convlab.fit("Reaction ~ Days", table, residual=residual)
    responses = fit.simulate(3, seed=1)
    assert_matches_fit(fit.refit_many(responses), 1, fit.refit(responses[1]))
    assert_allclose(fit.bootstrap(3, seed=1).estimates, fit.refit_many(responses).estimates, 1e-3)
    responses.iloc[5, 0] = np.nan
    assert_matches_single_fits("y ~ Days", table, responses, residual=residual)


def test_long_series_applies_to_each_response():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"time": np.arange(400) % 200, "g": np.arange(400) // 200})
    noise = rng.normal(size=(400, 2))
    responses = pd.DataFrame(noise + np.sin(table[["time"]].to_numpy() / 5))
    assert_matches_single_fits("y ~ 1 + ar1(0 + factor(time) | g)", table, responses)


def test_fitters_can_be_sent_to_worker_processes():
    table, responses = simulate_responses()
    fits = convlab.fit_many(INTERCEPT, table, responses)
    for collection in fits, fits["gene0"].refit_many(responses):
        restored = pickle.loads(pickle.dumps(collection))
        assert restored["gene1"].deviance == pytest.approx(fits.criteria.loc["gene1", "deviance"])
