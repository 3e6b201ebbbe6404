"""The location and scales of the default prior.

None depends on the number of rows, so equivalent layouts of the same data have the same prior. For
a Gaussian response the scales of the variances do not depend on the fixed effects, and the estimate
is always well inside the prior of the fixed effects. Otherwise the posterior could attribute a
large fixed effect to a large variance.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from convlab.arrays import Matrix, Vector
from convlab.bayes.centring import HierarchicalCentring
from convlab.bayes.classical import ClassicalFit
from convlab.bayes.variance_transform import build_centred_whitening
from convlab.models.likelihood.generalized import GeneralizedLikelihood

_FIXED_EFFECT_SCALE = 2.5
"""The prior SD of η along each orthonormal predictor, in units of the link or of a Gaussian
response's variation. It is the usual weakly informative scale of a logistic coefficient (Gelman,
Jakulin, Pittau and Su, 2008)."""
_SD_CONFIDENCE = 0.9
"""A half-t scale is the SD's upper confidence limit at this level. With the estimate itself as the
scale, a 95% interval for a contrast of 4 groups would cover in fewer than 90% of samples."""


class DefaultScales(NamedTuple):
    """The parameters of the default prior, in the units of the data."""

    covariance_factor: Matrix
    """F such that FF' = s²(X'WX/ΣW)⁻¹ is the prior covariance of the fixed effects."""
    sd_scales: Vector
    """The half-t scale of each random-effect SD, and then of √dispersion."""


def compute_default_mean(classical: ClassicalFit) -> Vector:
    """Return γ such that Xγ is the null model's intercept in every row, or 0 if there is none."""
    constant = _find_constant_coefficients(classical)
    # Adding 0.0 turns -0.0 into 0.0.
    return constant * classical.null_intercept + 0.0 if constant.any() else constant


def compute_default_scales(classical: ClassicalFit) -> DefaultScales:
    """Return the scales of the default prior for the model of `classical`."""
    likelihood, family = classical.model.likelihood, classical.model.family
    # The RMS of each whitened column of X and Z, under the observations' weights.
    if isinstance(likelihood, GeneralizedLikelihood):
        total_weight = likelihood.glm.information.sum()
    else:
        total_weight = _get_total_weights(classical).sum()
    column_rms = np.sqrt(likelihood.observation_count / total_weight)
    predictor_rms = column_rms * np.linalg.norm(build_centred_whitening(likelihood.random), axis=0)

    eta_scales, dispersion_scale = np.full(len(predictor_rms), classical.eta_scale), 1.0
    if family.is_linear:
        eta_scales, dispersion_scale = column_rms * eta_scales, classical.eta_scale
    elif family.dispersion_is_residual_variance:
        dispersion_scale = np.sqrt(
            _get_total_weights(classical).sum() / likelihood.observation_count
        )

    # Binary data can put the estimated SDs and the empirical logits at infinity.
    fixed_scale = _FIXED_EFFECT_SCALE
    if not family.mean_is_probability:
        has_optimum = classical.verdict and classical.verdict.status in ("converged", "boundary")
        if has_optimum and classical.model.design.residual is None:
            limits = predictor_rms * _compute_sd_upper_limits(classical)
            eta_scales = limits if family.is_linear else np.maximum(eta_scales, limits)
            if family.is_linear:
                factor, dispersion = classical.variances
                dispersion_scale = float(np.sqrt(dispersion + (factor**2).sum()))
        variation = max(eta_scales.max(initial=0), _compute_response_variation(classical))
        if isinstance(likelihood, GeneralizedLikelihood):
            # A wider prior is nearly flat in the log of a mean with few counts, whose posterior is
            # then too low. With this one the estimate is still within about one prior SD.
            fixed_scale = max(fixed_scale * likelihood.glm.eta_unit, variation)
        else:
            fixed_scale *= variation
    return DefaultScales(
        fixed_scale / column_rms * likelihood.fixed_basis.inverse,
        np.append(eta_scales / predictor_rms, dispersion_scale),
    )


def _compute_sd_upper_limits(classical: ClassicalFit) -> Vector:
    """Return an approximate upper confidence limit for the SD of each coefficient across levels.

    That SD includes a level's sampling error, so it is positive at a singular fit. Its square is
    treated as a scaled χ² on the between-level degrees of freedom.
    """
    model, (factor, dispersion) = classical.model, classical.variances
    random = model.likelihood.random
    level_counts = random.pattern.level_counts
    centring = HierarchicalCentring(model.design, random)
    df = np.maximum(level_counts - centring.count_predictors(), 1)
    scale = dispersion if model.family.is_linear else 1.0
    sampling_sds = np.sqrt(scale * level_counts / model.likelihood.observation_count)
    centred = np.linalg.solve(
        build_centred_whitening(random), np.hstack([factor, np.diag(sampling_sds)])
    )
    sums_of_squares = (df if model.reml else level_counts) * (centred**2).sum(axis=1)
    return np.sqrt(sums_of_squares / chdtri(df, _SD_CONFIDENCE))


def _compute_response_variation(classical: ClassicalFit) -> float:
    """Return the RMS difference between the response, on the link scale, and its mean or 0."""
    model = classical.model
    eta = model.family.compute_initial_eta(model.likelihood.observations)
    eta = eta - (0 if model.design.offset is None else model.design.offset)
    weights = _get_total_weights(classical)
    if _find_constant_coefficients(classical).any():
        eta = eta - np.average(eta, weights=weights)
    return float(np.sqrt(np.average(eta**2, weights=weights)))


def _find_constant_coefficients(classical: ClassicalFit) -> Vector:
    """Return γ such that Xγ is 1 in every row, or 0 if there is none."""
    design = classical.model.design
    constant = np.array([name == "(Intercept)" for name in design.fixed_names], dtype=float)
    if constant.any():
        return constant
    solution = np.linalg.lstsq(np.asarray(design.fixed), np.ones(len(design.fixed)))[0]
    return solution if np.allclose(design.fixed @ solution, 1) else constant


def _get_total_weights(classical: ClassicalFit) -> Vector:
    observations = classical.model.likelihood.observations
    weights = observations.total_weights
    return np.ones(len(observations.y)) if weights is None else weights
