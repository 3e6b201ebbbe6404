"""Fitters: convlab's optimizers, other packages and users' functions, behind one interface."""

from convlab.study.fitters.base import ExternalFitter, run_fitter
from convlab.study.fitters.mixedlm import Statsmodels
from convlab.study.fitters.python_function import PythonFunction
from convlab.study.fitters.r_packages import GlmmTMB, Lme4, Nlme, RCode, RFitter, RFunction
from convlab.study.fitters.r_session import RSessionPool
from convlab.study.fitters.result import FitterResult

PACKAGES: dict[str, type[ExternalFitter]] = {
    fitter.arithmetic.lower(): fitter for fitter in (Lme4, GlmmTMB, Nlme, Statsmodels)
}
"""The fitters that a study file can name, by lower-case name."""

__all__ = [
    "PACKAGES",
    "ExternalFitter",
    "FitterResult",
    "GlmmTMB",
    "Lme4",
    "Nlme",
    "PythonFunction",
    "RCode",
    "RFitter",
    "RFunction",
    "RSessionPool",
    "Statsmodels",
    "run_fitter",
]
