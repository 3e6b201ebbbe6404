"""The public function `check`."""

import os
from pathlib import Path
from typing import Any

from convlab.api.options import create_model
from convlab.convergence.assessment import TOLERANCE
from convlab.convergence.function_verdict import ObjectiveVerdict
from convlab.errors import ConvlabError, translate_memory_error
from convlab.interop.exports import read_export
from convlab.interop.external_fit import check_external_fit
from convlab.interop.mixedlm import is_mixedlm, read_mixedlm
from convlab.interop.printed import parse_printed_estimate
from convlab.interop.printed_verdict import check_printed_estimate
from convlab.interop.statsmodels_likelihood import check_statsmodels_result, is_statsmodels_result
from convlab.linalg.threads import single_threaded_blas
from convlab.models.diagnostics.verdict import (
    Certify,
    Verdict,
    search_globally,
    validate_verdict_settings,
)
from convlab.models.estimate import Estimate


@translate_memory_error("this check")
@single_threaded_blas
def check(
    formula: Any,
    data: Any = None,
    *,
    theta: Any = None,
    sd: Any = None,
    corr: Any = None,
    sigma: Any = None,
    fixef: Any = None,
    dispersion: Any = None,
    tolerance: float = TOLERANCE,
    starts: int = 0,
    certify: Certify = "quick",
    **options: Any,
) -> Verdict | ObjectiveVerdict:
    """Assess the convergence of an estimate from any software.

    Parameters
    ----------
    formula : str, path or statsmodels result
        A model formula, the path of an lme4 or glmmTMB fit exported from R, or the result of any
        likelihood model of statsmodels. A path or a result takes only the verdict's settings.
    data : table, optional
        The data for a formula.
    theta : optional
        lme4's θ. This and the other estimates may be numbers or their text, in order or by name.
        Their rounding is allowed for.
    sd, corr, sigma : optional
        In place of `theta`: the random effects' SDs and correlations, and the residual SD.
    fixef, dispersion : optional
        The fixed effects and the dispersion. Those not given are profiled out.
    tolerance : float
        The largest acceptable distance from the optimum, in standard errors.
    starts : int
        The number of additional starting points from which to search for other optima.
    certify : bool or "quick"
        Whether to prove by branch and bound that a Gaussian optimum is global. True allows about a
        minute's work, and "quick" about two seconds'.
    **options
        The options of `Model`.

    Returns
    -------
    Verdict or ObjectiveVerdict
        For a path or a `MixedLM` it also has `restart`, the code that refits from the witness.
        Other statsmodels models give an `ObjectiveVerdict`, whose witness suits `start_params`.

    Raises
    ------
    ConvlabError
        If the arguments are invalid, the model is unsupported, or the other program's deviance
        cannot be reproduced.
    """
    validate_verdict_settings(tolerance, starts, certify)
    numbers = {
        "theta": theta,
        "sd": sd,
        "corr": corr,
        "sigma": sigma,
        "fixef": fixef,
        "dispersion": dispersion,
    }
    given = {name: value for name, value in numbers.items() if value is not None}
    if isinstance(formula, str) and data is not None:
        printed = parse_printed_estimate(create_model(formula, data, options), **given)
        return search_globally(check_printed_estimate(printed, tolerance), starts, certify)

    if isinstance(formula, Estimate):
        raise ConvlabError("convlab's own fit has been checked already: see fit.verdict.")
    is_path = isinstance(formula, str | os.PathLike)
    if not (is_path or is_mixedlm(formula) or is_statsmodels_result(formula)):
        raise ConvlabError(
            "check takes a formula and data, a fitted statsmodels model, or the path of a fit "
            f"exported from R, and not a {type(formula).__name__}."
        )
    if isinstance(formula, str) and "~" in formula and "|" in formula:
        raise ConvlabError("A formula needs its data: check(formula, data, theta=...).")
    if conflicting := [*["data"] * (data is not None), *given, *options]:
        raise ConvlabError(
            f"The fit holds its own model and estimates: drop {', '.join(conflicting)}."
        )
    if not (is_path or is_mixedlm(formula)):
        return check_statsmodels_result(formula, tolerance, starts)
    fit = read_export(Path(formula).expanduser()) if is_path else read_mixedlm(formula)
    return check_external_fit(fit, tolerance, starts, certify)
