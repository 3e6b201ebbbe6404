"""The public function `diagnose`."""

from typing import Any

from convlab.api.diagnose_objective import diagnose_objective
from convlab.convergence.assessment import TOLERANCE
from convlab.convergence.python_function import Function
from convlab.errors import ConvlabError, translate_memory_error
from convlab.linalg.threads import single_threaded_blas
from convlab.models.diagnostics.diagnose import Diagnostics, compute_diagnostics
from convlab.models.diagnostics.verdict import validate_verdict_settings
from convlab.models.estimate import Estimate
from convlab.models.fitting import run_optimizer
from convlab.models.model import Model, require_finite
from convlab.models.values import Values


@single_threaded_blas
@translate_memory_error("the diagnostics of this fit")
def diagnose(
    fit: Estimate | Model | Function,
    theta: Values | None = None,
    *,
    tolerance: float = TOLERANCE,
    **options: Any,
) -> Diagnostics:
    """Compute gradients, three Hessians, the published rules and the exact distance at one point.

    Parameters
    ----------
    fit : Fit, Model or callable
        Without `theta`, the point is the fit's estimate or the model's optimum. A callable is an
        objective, as in `check_objective`.
    theta : array_like or mapping, optional
        θ at the point. All other parameters are optimized for this θ. For an objective, it is the
        whole point, and is required.
    tolerance : float
        The verdict's tolerance, in standard errors.
    **options
        For an objective: `scale`, `gradient`, `hessian`, `bounds` and `names`, as in
        `check_objective`.

    Returns
    -------
    Diagnostics

    Raises
    ------
    ConvlabError
        If an argument is invalid, or the deviance is not finite at `theta`.
    """
    validate_verdict_settings(tolerance, 0)
    if not isinstance(fit, Model | Estimate):
        if not callable(fit):
            raise ConvlabError(
                f"diagnose takes a Model or a Fit, or a function, not {type(fit).__name__}."
            )
        if theta is None:
            raise ConvlabError("A function needs its point: diagnose(objective, x, scale=...).")
        return diagnose_objective(fit, theta, tolerance, options)
    if options:
        raise ConvlabError(f"{next(iter(options))} is not an option for a Model or a Fit.")
    if theta is not None:
        model = fit if isinstance(fit, Model) else fit.model
        evaluation = require_finite(model.evaluate_likelihood(theta))
        estimate = Estimate(model, evaluation, theta=model.read_theta(theta))
    elif isinstance(fit, Model):
        estimate = run_optimizer(fit).estimate
    else:
        estimate = fit
    return compute_diagnostics(estimate, tolerance=tolerance)
