import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import convlab
from convlab.inference.profile.objective import ProfileObjective
from tests.inference import cases
from tests.inference.cases import HERDS, R_REFERENCE, SLOPES, assert_close, get_fit, load_table

pytestmark = pytest.mark.filterwarnings("error::convlab.ConvergenceWarning")
CRITICAL_DEVIANCE = stats.chi2.ppf(0.95, 1)


def assert_same_limits(actual, expected, tolerance=2e-4):
    """Compare to within `tolerance` times each interval's width."""
    expected = np.asarray(expected, dtype=float)
    assert_close((actual.to_numpy() - expected) / np.diff(expected), 0 * expected, atol=tolerance)


@pytest.mark.parametrize("case", R_REFERENCE["profiles"], ids=cases.format_case_id)
def test_gaussian_profiles_match_lme4(case):
    assert_same_limits(cases.get_case_fit(case).confint("profile"), case["limits"])


@pytest.mark.parametrize("case", R_REFERENCE["generalized"], ids=cases.format_case_id)
def test_generalized_intervals_match_glmmtmb(case):
    assert_same_limits(cases.get_case_fit(case).confint("profile"), case["limits"])
    assert_same_limits(cases.get_case_fit(case).confint("wald"), case["wald"])


def simulate_small_study(seed):
    rng = np.random.default_rng(seed)
    group, x = np.repeat(np.arange(8), 5), np.tile(np.arange(5.0) - 1, 8)
    effects = rng.normal(size=(8, 2)) * rng.choice([0, 0.4, 1.5], 2)
    y = effects[group, 0] + effects[group, 1] * x + rng.normal(size=40)
    return pd.DataFrame({"y": y, "x": x, "g": group})


def compute_dense_profile(data, index, value):
    """Minimize the dense deviance with entry `index` of (β₀, β₁, SD, ρ, SD, σ) at `value`."""
    y, x = data["y"].to_numpy().reshape(8, 5), np.column_stack([np.ones(5), data["x"][:5]])

    def compute_deviance(free):
        b0, b1, s0, r, s1, sigma = np.insert(free, index, value)
        v = x @ [[s0**2, r * s0 * s1], [r * s0 * s1, s1**2]] @ x.T + sigma**2 * np.eye(5)
        residuals = y - x @ [b0, b1]
        return (
            8 * np.linalg.slogdet(2 * np.pi * v)[1]
            + (residuals @ np.linalg.inv(v) * residuals).sum()
        )

    bounds = [(None, None)] * 2 + [(0, None), (-1, 1), (0, None), (0.1, None)]
    del bounds[index]
    starts = (np.delete([0, 0, 1, r, 0.5, 1], index) for r in (-0.8, 0.8))
    return min(optimize.minimize(compute_deviance, s, bounds=bounds, tol=1e-11).fun for s in starts)


@pytest.mark.parametrize("seed", range(5))
def test_limits_near_boundaries_match_dense_profile(seed):
    data = simulate_small_study(seed)
    fit = convlab.fit("y ~ x + (x | g)", data, reml=False)
    for index, limits in enumerate(fit.confint("profile").to_numpy()):
        for value in limits:
            increase = compute_dense_profile(data, index, value) - fit.deviance
            if value in (0, -1, 1):
                assert increase < CRITICAL_DEVIANCE
            else:
                assert increase == pytest.approx(CRITICAL_DEVIANCE, abs=2e-3)


def test_limits_are_equivariant_under_covariate_scale_and_shift():
    data, formula = load_table("Sitka89"), "size ~ Time + (Time | tree)"
    limits = convlab.fit(formula, data).confint()
    years = convlab.fit(formula, data.assign(Time=data["Time"] / 365)).confint()
    assert_same_limits(limits, years.mul([1, 1 / 365, 1, 1, 1 / 365, 1], axis=0))
    invariant_names = ["Time", "tree.Time", "Residual"]
    shifted = convlab.fit(formula, data.assign(Time=data["Time"] + 1e6)).confint()
    assert_same_limits(shifted.loc[invariant_names], limits.loc[invariant_names])


def test_limits_are_invariant_to_order_of_correlated_effects():
    first, second = (
        get_fit(f"Reaction ~ Days + ({terms} | Subject)", "sleepstudy").confint()
        for terms in ("Days + I(Days^2)", "I(Days^2) + Days")
    )
    assert_same_limits(first, second.iloc[[0, 1, 2, 4, 3, 7, 6, 5, 8]])


@pytest.mark.parametrize("model", cases.FAMILIES)
def test_frequencies_match_repeated_rows(model):
    weighted, repeated = cases.fit_with_frequencies_and_repeated_rows(*model)
    assert_same_limits(weighted.confint(), repeated.confint())


def test_curves_are_monotone_and_interpolate_estimates_and_limits():
    fit = get_fit(SLOPES, "sleepstudy", reml=False)
    curves, limits = fit.profile(), fit.confint("profile", 0.9)
    estimates = pd.concat([fit.fixef, fit.variance_components["sd_or_corr"]])
    assert list(curves["parameter"].unique()) == list(limits.index) == list(estimates.index)
    for name, curve in curves.groupby("parameter"):
        assert (curve[["value", "zeta"]].diff().iloc[1:] > 0).all(axis=None)
        zetas = np.interp([estimates[name], *limits.loc[name]], curve["value"], curve["zeta"])
        assert_close(zetas, [0, -1.645, 1.645], atol=0.02)


def test_evaluation_count_is_bounded(monkeypatch):
    batch_sizes, evaluate = [], ProfileObjective.evaluate

    def count_points(self, points, warm_start=None):
        batch_sizes.append(len(points))
        return evaluate(self, points, warm_start)

    monkeypatch.setattr(ProfileObjective, "evaluate", count_points)
    convlab.fit(SLOPES, load_table("sleepstudy")).confint("profile")
    assert 12 < sum(batch_sizes) < 12 * 15


def test_wald_limits_of_a_balanced_design_and_at_a_boundary():
    fit = get_fit("Yield ~ 1 + (1 | Batch)", "Dyestuff")
    expected = fit.sigma * np.exp(np.array([-1, 1]) * np.sqrt(CRITICAL_DEVIANCE / (2 * 24)))
    assert_close(fit.confint("wald", parameters="Residual"), expected)
    singular = get_fit("Yield ~ 1 + (1 | Batch)", "Dyestuff2").confint("wald")
    assert singular["lower"].isna().tolist() == [False, True, False]


def test_quadrature_is_profiled_as_fitted():
    fit = get_fit(HERDS, "cbpp", family="binomial", quadrature=9)
    for sd in fit.confint("profile", parameters="herd.(Intercept)").iloc[0]:
        assert fit.model.deviance([sd]) - fit.deviance == pytest.approx(CRITICAL_DEVIANCE, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "boot"}, "method is one of"),
        ({"level": 1}, "probability"),
        ({"parameters": ["days"]}, "Did you mean 'Days'"),
        ({"seed": 1}, "no option 'seed'"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(convlab.ConvlabError, match=message):
        get_fit(SLOPES, "sleepstudy").confint(**options)


@pytest.mark.parametrize("seed", [5, 9, 13])
def test_profiles_with_one_effect_per_row_find_global_minimum(seed):
    rng = np.random.default_rng(seed)
    g, x, z = np.arange(40) // 2, rng.normal(size=40), rng.normal(size=40)
    y = rng.normal(size=20)[g] + x * rng.normal(size=20)[g] + 0.1 * rng.normal(size=40)
    fit = convlab.fit("y ~ z + (x | g)", {"y": y, "g": g, "x": x, "z": z}, reml=False)
    rows = np.column_stack([x**0, x]).reshape(20, 2, 2)

    def compute_deviance(p, slope):
        factor = rows @ np.array([[p[0], 0], [p[1], p[2]]])
        covariance = factor @ factor.mT + (p[3] ** 2 + 1e-12) * np.eye(2)
        residuals = (y - p[4] - slope * z).reshape(20, 2, 1)
        squares = (residuals * np.linalg.solve(covariance, residuals)).sum()
        return squares + np.linalg.slogdet(2 * np.pi * covariance)[1].sum()

    limits = fit.confint("profile", parameters=["z", "Residual"])
    assert np.isfinite(limits.to_numpy()).all()
    for slope in limits.loc["z"]:
        starts = [[1, 0, 1, sigma, 0] for sigma in (0.0, 0.1, 0.5)]
        minimum = min(optimize.minimize(compute_deviance, start, slope).fun for start in starts)
        assert minimum - fit.deviance == pytest.approx(CRITICAL_DEVIANCE, abs=0.01)


@pytest.mark.parametrize("start", [None, [5.0]])
@pytest.mark.parametrize("mean_count", [1e5, 1e7, 1e9])
def test_limits_with_large_counts_match_linear_model_of_log_means(mean_count, start):
    """Large counts determine each group's log mean, so the model tends to a linear regression."""
    rng, group_count = np.random.default_rng(1), 20
    group, treated = np.repeat(np.arange(group_count), 6), np.arange(group_count) % 2
    x = np.tile(np.linspace(-1, 1, 6), group_count)
    eta = (0.3 * treated + 0.5 * rng.normal(size=group_count))[group] + 0.2 * x
    y = rng.poisson(mean_count * np.exp(eta))
    data = {"y": y, "x": x, "treated": treated[group], "g": group}
    fit = convlab.fit("y ~ x + treated + (1 | g)", data, family="poisson", start=start)

    regression = stats.linregress(treated, np.log(y.reshape(group_count, -1).sum(axis=1)))
    t_squared = (group_count - 2) * np.expm1(CRITICAL_DEVIANCE / group_count)
    signs = np.array([-1, 1])
    expected = regression.slope + signs * regression.stderr * np.sqrt(t_squared)
    assert_same_limits(fit.confint("profile", parameters="treated"), [expected])
    sd = regression.stderr * np.sqrt((group_count - 2) / 4)
    expected = sd * np.exp(signs * np.sqrt(CRITICAL_DEVIANCE / (2 * group_count)))
    assert_same_limits(fit.confint("wald", parameters="g.(Intercept)"), [expected])
    expected = fit.confint("wald", parameters="x")
    assert_same_limits(fit.confint("profile", parameters="x"), expected, 1e-3)

    # The default intervals are that regression's t interval and REML profile.
    residual_df = group_count - 2
    limits = fit.confint(parameters=["treated", "g.(Intercept)"])
    half_width = regression.stderr * stats.t.ppf(0.975, residual_df)
    assert_same_limits(limits.iloc[:1], [regression.slope + signs * half_width])
    ratios = group_count * (regression.stderr / limits.iloc[1]) ** 2 / 4
    assert_close(residual_df * (ratios - 1 - np.log(ratios)), [CRITICAL_DEVIANCE] * 2, rtol=2e-3)
