"""Sensitivity of the posterior mode to the prior weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from convlab.bayes.analysis import Analysis, VarianceOption
from convlab.bayes.classical import ClassicalFit
from convlab.bayes.point_estimate import PointEstimate
from convlab.bayes.priors import calibrate_prior
from convlab.errors import ConvlabError
from convlab.models.values import Values

DEFAULT_PRIOR_WEIGHTS = (1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5)


@dataclass(frozen=True, eq=False, repr=False)
class PriorSensitivity:
    """The posterior mode of the fixed effects under each of several prior weights."""

    table: pd.DataFrame
    """Prior weights × fixed effects."""
    converged: pd.Series
    """Whether ICM converged, for each prior weight."""
    classical: pd.DataFrame | None
    """The classical `estimate` and `se` of each fixed effect, if the fit has an optimum."""


def compute_prior_sensitivity(
    classical: ClassicalFit,
    prior_weights: Sequence[float],
    variances: VarianceOption,
    mean: Values | None,
) -> PriorSensitivity:
    """Run ICM under each prior weight, with the parameters of `convlab.bayes.sensitivity`."""
    if np.ndim(prior_weights) != 1 or not len(prior_weights):
        raise ConvlabError(f"prior_weights must be a list of numbers, not {prior_weights!r}.")
    fixefs, converged = [], []
    for weight in prior_weights:
        prior = calibrate_prior(classical, weight, mean)
        mode = PointEstimate(Analysis(classical, prior, variances))
        fixefs.append(mode.fixef)
        converged.append(mode.converged)
    index, estimate = pd.Index(prior_weights, name="prior_weight"), classical.estimate
    reference = None if estimate is None else pd.concat([estimate.fixef, estimate.se], axis=1)
    return PriorSensitivity(pd.DataFrame(fixefs, index), pd.Series(converged, index), reference)
