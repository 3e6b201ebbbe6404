"""The `fit` function and its result."""

from collections.abc import Callable
from typing import Any, Literal

import pandas as pd

from convlab.api.advice import FitAdvice
from convlab.api.display import Display
from convlab.api.effects import FitEffects
from convlab.api.fit_collection import FitCollection, collect_fits
from convlab.api.intervals import FitIntervals
from convlab.api.options import create_model
from convlab.api.prediction import FitPrediction
from convlab.api.refit_many import ManyRefitter
from convlab.api.response_fitter import convert_to_response_frame
from convlab.convergence.assessment import TOLERANCE
from convlab.covariance.evaluation import SpectralParameters
from convlab.errors import emit_convergence_warning, translate_memory_error
from convlab.inference.group_coefficients import compute_group_coefficients
from convlab.inference.refit import (
    replace_response,
)
from convlab.inference.wald import DfMethod, validate_df_method
from convlab.linalg.threads import single_threaded_blas
from convlab.models.cached_table import cached_table
from convlab.models.criterion import Quadrature
from convlab.models.default_fit import FitSettings, fit_model
from convlab.models.diagnostics.verdict import (
    Certify,
    Verdict,
    validate_verdict_settings,
)
from convlab.models.fitting import Run, resolve_optimizer
from convlab.models.model import Model
from convlab.models.newton import Newton
from convlab.models.values import Values
from convlab.optimizers import Optimizer, Outcome, Problem
from convlab.optimizers.solver import compute_function_tolerance


class Fit(Display, FitEffects, FitIntervals, FitPrediction, FitAdvice):
    """A fitted mixed model at the optimizer's final point, with its convergence verdict.

    Attributes
    ----------
    model : Model
        The model that was fitted, with its data.
    run : Run
        The optimizer's result and evaluation history.
    verdict : Verdict
        The assessment of whether the final point is an optimum.
    """

    def __init__(self, run: Run, verdict: Verdict, settings: FitSettings) -> None:
        estimate = run.estimate
        super().__init__(
            estimate.model,
            estimate.evaluation,
            estimate.solver_hessian,
            theta=estimate.theta_values,
        )
        self.run, self.verdict, self._settings = run, verdict, settings

    @property
    def integration_method(self) -> str:
        """One of "exact", "laplace", "quadrature" and "expectation_propagation"."""
        return self.model.integration_method

    @cached_table
    def trace(self) -> pd.DataFrame:
        """The deviance and parameters at each of the optimizer's evaluations."""
        return self.run.trace.to_frame()

    @cached_table
    def coef(self) -> dict[str, pd.DataFrame]:
        """The fixed plus random effects, as a levels × coefficients table per grouping factor."""
        return compute_group_coefficients(self)

    @translate_memory_error("this call of refit")
    @single_threaded_blas
    def refit(self, response: Any) -> Fit:
        """Fit the same model to a new response, starting from the current estimates.

        Parameters
        ----------
        response : array-like
            One value for each used row, each row of the table, or each repeated row, such as a
            column from `simulate`. A Series is aligned by its index.

        Returns
        -------
        Fit
            The new fit. A `ConvergenceWarning` is issued if its verdict is not ok.

        Raises
        ------
        ConvlabError
            If `response` has the wrong shape, or a missing or invalid value.
        """
        model, start = replace_response(self, response)
        return build_fit(model, self._create_refit_optimizer(), self._settings, start)

    @translate_memory_error("this call of refit_many")
    @single_threaded_blas
    def refit_many(
        self, responses: Any, *, df: DfMethod = "auto", workers: int | None = None
    ) -> FitCollection:
        """Do what `refit` does for many responses at once, at a small fraction of its cost.

        Parameters
        ----------
        responses : table or array
            A column for each response, such as the result of `simulate`. Rows are as in `refit`.
        df, workers
            As in `convlab.fit_many`.

        Returns
        -------
        FitCollection
            A response with a missing or invalid value has the status "failed" and a cause. One
            `ConvergenceWarning` is issued if any verdict is not ok.

        Raises
        ------
        ConvlabError
            If `responses` has the wrong number of rows, or an option is invalid.
        """
        validate_df_method(df, self.model.family)
        frame, optimizer = convert_to_response_frame(responses), self._create_refit_optimizer()
        labels = frame.index if isinstance(responses, pd.DataFrame | pd.Series) else None
        fitter = ManyRefitter((frame,), optimizer, self._settings, df, self, self.refit, labels)
        return collect_fits(fitter, workers)

    def _create_refit_optimizer(self) -> Newton:
        decrease = compute_function_tolerance(self._settings.tolerance)
        # The guard's starts lie at large variances, where accurate integration is slow.
        return Newton(guard=isinstance(self.model.quadrature, int), decrease=decrease)


@translate_memory_error("this fit")
@single_threaded_blas
def fit(
    formula: str,
    data: Any,
    *,
    optimizer: str | Optimizer | Callable[[Problem], Outcome] = "newton",
    start: Values | None = None,
    tolerance: float = TOLERANCE,
    starts: int = 0,
    quadrature: Quadrature | Literal["auto"] | None = None,
    certify: Certify | None = None,
    **options: Any,
) -> Fit:
    """Fit a mixed model and assess its convergence.

    Parameters
    ----------
    formula : str
        The model, in lme4's syntax.
    data : table
        The columns that `formula` names.
    optimizer : str, Optimizer or callable
        The name of a built-in optimizer, a configured optimizer, or a function from a `Problem` to
        an `Outcome`.
    start : mapping or sequence, optional
        The initial θ.
    tolerance : float
        The largest distance from the optimum that counts as converged, in standard errors.
    starts : int
        The number of additional starting points from which to search for other optima. The fit
        moves to a better one.
    quadrature : int or str, optional
        "auto" keeps the Laplace approximation where it is within 0.2 standard errors of the exact
        optimum, and otherwise integrates accurately. That is the default with the default
        optimizer, and 1 is the default with any other. For the other values, see `Model`.
    certify : bool or "quick", optional
        Whether to prove by branch and bound that a Gaussian fit is the global optimum. True allows
        about a minute's work, and "quick" about two seconds'. The fit moves to a better optimum.
    **options
        Passed to `Model`, such as `family`, `reml` or `residual`.

    Returns
    -------
    Fit
        The fitted model. One `ConvergenceWarning` is issued if its verdict is not ok.

    Raises
    ------
    ConvlabError
        If the formula, the data or an option is invalid.
    """
    validate_verdict_settings(tolerance, starts, certify)
    resolved_optimizer = resolve_optimizer(optimizer)
    if isinstance(optimizer, str) and isinstance(resolved_optimizer, Newton):
        resolved_optimizer = Newton(decrease=compute_function_tolerance(tolerance))
    if quadrature is None:
        quadrature = "auto" if isinstance(resolved_optimizer, Newton) else 1
    is_automatic = quadrature == "auto"
    model = create_model(formula, data, options | {"quadrature": 1 if is_automatic else quadrature})
    settings = FitSettings(tolerance, starts, certify or False, is_automatic)
    return build_fit(model, resolved_optimizer, settings, start)


def build_fit(
    model: Model,
    optimizer: Optimizer,
    settings: FitSettings,
    start: Values | SpectralParameters | None,
) -> Fit:
    """Fit `model`, and warn if the verdict is not ok."""
    run, verdict = fit_model(model, optimizer, settings, start)
    if not verdict.ok:
        emit_convergence_warning(" ".join(verdict.format_lines(only_failures=True)))
    return Fit(run, verdict, settings)
