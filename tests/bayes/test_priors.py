import numpy as np
import pandas as pd
import pytest
from scipy import stats

import convlab
from convlab import ConvlabError, bayes
from convlab.bayes.classical import ClassicalFit
from convlab.bayes.variance_transform import VarianceTransform, build_centred_whitening
from tests.bayes.dense_reference import simulate_crossed_data


def test_prior_weight_scales_classical_covariance():
    data = simulate_crossed_data()
    fit = convlab.fit("y ~ x + w + (x | g)", data)
    prior = bayes.prior(fit, 1 / 151)
    np.testing.assert_allclose(prior.covariance, 150 * fit.vcov, rtol=1e-9)
    np.testing.assert_allclose(prior.mean, [convlab.fit("y ~ (1 | g)", data).fixef.iloc[0], 0, 0])


def test_weights_means_and_sds_by_coefficient(sleep):
    prior = bayes.prior(sleep, {"Days_c": 0.2})
    np.testing.assert_allclose(prior.sd, [bayes.prior(sleep).sd.iloc[0], 2 * sleep.se.iloc[1]])
    prior = bayes.prior(sleep, 0.5, mean={"Days_c": 7}, sd={"Days_c": 3})
    np.testing.assert_allclose(prior.sd, [sleep.se.iloc[0], 3])
    assert prior.mean["Days_c"] == 7
    assert all(text in str(prior) for text in ("Days_c", "half-t", "Residual", "0.5"))


def test_cell_means_are_centred_on_overall_mean():
    fit = convlab.fit(
        "y ~ 0 + factor(h) + (1 | g)", simulate_crossed_data().assign(y=lambda d: d.y + 50)
    )
    np.testing.assert_allclose(bayes.prior(fit).mean, 51, atol=1.5)


def test_large_effects_do_not_inflate_variances():
    rng = np.random.default_rng(1)
    g, x = np.divmod(np.arange(30), 5)
    y = (100 + rng.normal(size=6)[g]) * x + rng.normal(size=6)[g] + rng.normal(size=30)
    fit = convlab.fit("y ~ x + (x || g)", pd.DataFrame({"g": g, "x": x, "y": y}))
    posterior = bayes.sample(fit, draws=2000, seed=1)
    assert "conflict" not in str(posterior.prior)
    assert abs(posterior.mean["x"] - fit.fixef["x"]) < 0.5 * fit.se["x"]
    assert "conflict" in str(bayes.prior(fit, 0.01))


def test_conflict_is_checked_when_fit_has_no_covariance(monkeypatch):
    data = simulate_crossed_data()
    data["events"] = np.random.default_rng(0).poisson(100 * (1 + data.g) * np.exp(data.x))
    fit = convlab.fit("events ~ x + (1 | g)", data, family="poisson")
    monkeypatch.setattr(ClassicalFit, "covariance_factor", None)
    prior = bayes.prior(fit, 0.5)
    assert "intercept-only" in str(prior)
    difference = fit.fixef - prior.mean
    distance = np.sqrt(difference @ np.linalg.solve(prior.covariance, difference))
    assert f"is {distance:.3g} prior SDs" in " ".join(prior.notes)


def test_transformed_density_matches_stated_priors():
    """By importance sampling. In 3 dimensions an LKJ(η) correlation has variance 1/(2η + 2)."""
    likelihood = convlab.Model("y ~ (x + weight | g)", simulate_crossed_data()).likelihood
    priors = [bayes.HalfT(2, 5), bayes.InverseGamma(3, 2), bayes.HalfT(1), bayes.HalfT(1)]
    transform = VarianceTransform(likelihood, priors, lkj=2)
    positions = np.random.default_rng(0).logistic(0, 0.7, (100_000, transform.dimension))
    log_weights = transform.compute_log_prior(positions) - stats.logistic.logpdf(
        positions, 0, 0.7
    ).sum(1)
    weights = np.exp(log_weights) / np.exp(log_weights).sum()
    batch = transform.constrain(positions)
    factors = np.linalg.inv(build_centred_whitening(likelihood.random)) @ batch.factor
    sds = np.linalg.norm(factors, axis=2)
    correlations = factors @ factors.swapaxes(1, 2) / sds[:, :, None] / sds[:, None, :]
    np.testing.assert_allclose(
        weights @ correlations[:, [1, 2, 2], [0, 0, 1]] ** 2, 1 / 6, atol=0.01
    )
    medians = 2 * stats.t.ppf(0.75, 5), stats.invgamma.median(3, scale=2) ** 0.5
    np.testing.assert_allclose(weights @ (sds[:, :2] < medians), 0.5, atol=0.025)
    round_trip = transform.unconstrain(batch.factor[0] @ batch.factor[0].T, batch.dispersion[0])
    np.testing.assert_allclose(round_trip, positions[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_weight": 1}, "between 0 and 1"),
        ({"prior_weight": {"Dayz": 0.1}}, "'Dayz'"),
        ({"prior_weight": [0.1, 0.1, 0.1]}, "needs 2 values"),
        ({"sd": {"Days_c": 0}}, "'Days_c' must be positive"),
        ({"mean": np.nan}, "nan"),
        ({"variances": {"Subject": bayes.HalfT(1)}}, "no variance 'Subject'"),
        ({"variances": 3}, "HalfT or InverseGamma"),
        ({"lkj": 0}, "lkj"),
    ],
)
def test_invalid_prior_options_raise(sleep, options, message):
    with pytest.raises(ConvlabError, match=message):
        bayes.prior(sleep, **options)


def test_prior_for_another_model_raises(sleep, cbpp):
    with pytest.raises(ConvlabError, match="other parameters"):
        bayes.mode(sleep, prior=bayes.prior(cbpp))
    larger = convlab.Model("y ~ x + (x || g) + (1 | h)", simulate_crossed_data())
    with pytest.raises(ConvlabError, match="other parameters"):
        bayes.mode(
            larger, prior=bayes.prior(convlab.Model("y ~ x + (1 | g)", simulate_crossed_data()))
        )
    with pytest.raises(ConvlabError, match="in place of prior_weight"):
        bayes.mode(sleep, 0.1, prior=bayes.prior(sleep))
