"""A fit with no optimum reports its final estimates, with no standard errors or tests."""

import numpy as np
import pytest

import convlab


@pytest.fixture(scope="module")
def separated_fit():
    x = np.linspace(-1, 1, 40)
    data = {"y": x > 0, "x": x, "arm": list("ab") * 20, "g": np.arange(40) % 5}
    with pytest.warns(convlab.ConvergenceWarning):
        fit = convlab.fit("y ~ x + arm + (1 | g)", data, family="binomial")
    assert fit.verdict.status == "no_optimum"
    return fit


def test_tables_keep_columns_with_nan_except_estimates(separated_fit):
    table = separated_fit.coefficients()
    converged_table = convlab.fit(
        "Yield ~ (1 | Batch)", convlab.datasets.load("Dyestuff")
    ).coefficients()
    assert list(table.columns) == list(converged_table.columns)
    assert table.pop("estimate").equals(separated_fit.fixef)
    exported = separated_fit.to_dict()
    for values in table, separated_fit.se, separated_fit.vcov, list(exported["se"].values()):
        assert np.isnan(np.asarray(values)).all()
    assert np.isnan(exported["coefficients"]["x"]["p_value"])


@pytest.mark.parametrize(
    "operation",
    [
        lambda fit: fit.anova(),
        lambda fit: fit.contrast({"x": 1}),
        lambda fit: fit.marginal_means("arm"),
        lambda fit: fit.pairwise("arm"),
        lambda fit: fit.confint("wald"),
        lambda fit: fit.confint("profile"),
        lambda fit: fit.predict(interval="confidence"),
    ],
)
def test_inference_raises_no_optimum_error(separated_fit, operation):
    with pytest.raises(convlab.NoOptimumError, match="no optimum"):
        operation(separated_fit)


def test_predict_and_summary_work_without_optimum(separated_fit):
    assert separated_fit.predict().round().tolist() == [0] * 20 + [1] * 20
    assert "Where the search stopped" in str(separated_fit.summary(tests=3, intervals="wald"))


def test_noiseless_gamma_warning_names_residual_variance():
    rng, g = np.random.default_rng(0), np.arange(60) % 10
    x = rng.normal(size=60)
    data = {"g": g, "x": x, "y": np.exp(0.3 * (x + rng.normal(size=10)[g]))}
    with pytest.warns(convlab.ConvergenceWarning, match="residual variance|without error"):
        convlab.fit("y ~ x + (1 | g)", data, family="gamma", link="log")
