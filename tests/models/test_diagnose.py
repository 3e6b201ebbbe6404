import dataclasses

import numpy as np
import pytest

import convlab

PENICILLIN = "diameter ~ 1 + (1 | plate) + (1 | sample)"


@pytest.fixture(scope="module")
def model():
    return convlab.Model(PENICILLIN, convlab.datasets.load("Penicillin"))


def compute_balanced_reml(theta):
    """Compute Penicillin's REML criterion, up to a constant, from its two-way ANOVA."""
    data = convlab.datasets.load("Penicillin")
    y = data.pivot(index="plate", columns="sample", values="diameter").to_numpy(float)
    y = y - y.mean()
    plate_squares, sample_squares = 6 * (y.mean(1) ** 2).sum(), 24 * (y.mean(0) ** 2).sum()
    a, b = 1 + 6 * theta[0] ** 2, 1 + 24 * theta[1] ** 2
    penalized_squares = (
        (y**2).sum() - plate_squares - sample_squares + plate_squares / a + sample_squares / b
    )
    return 23 * np.log(a) + 5 * np.log(b) + 143 * np.log(penalized_squares)


def test_derivatives_and_distance_match_the_closed_form(model):
    theta, steps = np.array([1.2, 3.0]), 1e-4 * np.eye(2)

    def compute_gradient(point):
        return np.array(
            [compute_balanced_reml(point + 1e-20j * unit).imag / 1e-20 for unit in np.eye(2)]
        )

    hessian = np.array(
        [(compute_gradient(theta + h) - compute_gradient(theta - h)) / 2e-4 for h in steps]
    )
    diagnostics = convlab.diagnose(model, theta)
    np.testing.assert_allclose(diagnostics.gradient, compute_gradient(theta), rtol=1e-9)
    np.testing.assert_allclose(diagnostics.fd_gradient, compute_gradient(theta), rtol=1e-6)
    np.testing.assert_allclose(diagnostics.exact.matrix, hessian, rtol=1e-6)
    np.testing.assert_allclose(diagnostics.richardson.matrix, hessian, rtol=1e-6)
    np.testing.assert_allclose(diagnostics.fd.matrix, hessian, atol=1e-3)
    gap = compute_balanced_reml(theta) - compute_balanced_reml(
        diagnostics.verdict.witness.to_numpy()
    )
    assert diagnostics.distance == pytest.approx(gap**0.5)
    assert (diagnostics.fd.evaluations, diagnostics.richardson.evaluations) == (9, 25)
    assert [rule for rule, warns in diagnostics.flags.items() if not warns] == ["size-scaled"]
    assert "warns: the max-min gradient is above 0.002" in str(diagnostics)


def test_model_is_diagnosed_at_optimum(model):
    diagnostics = convlab.diagnose(model)
    assert diagnostics.distance < 1e-4 and not any(diagnostics.flags.values())
    with pytest.raises(dataclasses.FrozenInstanceError):
        diagnostics.deviance = 0


def test_generalized_fit_is_diagnosed_in_theta_and_beta():
    cbpp = convlab.datasets.describe("cbpp")
    fit = convlab.fit(cbpp.formula, convlab.datasets.load("cbpp"), family="binomial")
    diagnostics = convlab.diagnose(fit)
    assert diagnostics.names == (*fit.theta.index, *fit.fixef.index)
    errors = np.sqrt(2 * np.linalg.inv(diagnostics.exact.matrix).diagonal()[1:])
    glmmtmb_errors = [0.23247205, 0.30664249, 0.32663781, 0.42743660]
    np.testing.assert_allclose(errors, glmmtmb_errors, rtol=1e-5)
    np.testing.assert_allclose(diagnostics.fd.eigenvalues, diagnostics.exact.eigenvalues, rtol=1e-3)


def test_glmer_check_has_no_separate_fixed_effects_test():
    """The expected reasons are the two Hessian warnings that glmer 2.0-6 gives for this model."""
    data = convlab.datasets.load("cbpp").assign(x=lambda table: 1000.0 * table["size"])
    formula = "cbind(incidence, size - incidence) ~ x + (1 | herd)"
    reasons = convlab.diagnose(convlab.Model(formula, data, family="binomial")).lme4.reasons
    assert [reason for reason in reasons if "Hessian" in reason] == [
        "the Hessian has a very large eigenvalue",
        "the Hessian has a large eigenvalue ratio",
    ]


def test_lme4_check_is_skipped_for_singular_fit():
    fit = convlab.fit("Yield ~ 1 + (1 | Batch)", convlab.datasets.load("Dyestuff2"))
    assert "skips its check: the fit is singular" in str(convlab.diagnose(fit))


def test_invalid_arguments_are_rejected(model):
    with pytest.raises(convlab.ConvlabError, match="needs 2 values"):
        convlab.diagnose(model, [1.0])
    with pytest.raises(convlab.ConvlabError, match="not str"):
        convlab.diagnose(PENICILLIN)
