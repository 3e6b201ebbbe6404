"""Likelihood profiles, and confidence intervals from them or from the Hessian at the optimum."""

from convlab.inference.profile.intervals import Profiles
from convlab.inference.profile.wald import compute_wald_intervals

__all__ = ["Profiles", "compute_wald_intervals"]
