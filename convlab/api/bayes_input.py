"""The conversion of a formula and data to the classical fit from which an analysis starts."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import signature
from typing import Any, Protocol, cast, overload

from convlab.api.fit import Fit, fit
from convlab.api.options import create_model
from convlab.errors import ConvergenceWarning, ConvlabError, NoOptimumError
from convlab.models.model import Model


class AcceptsFormula[**P, R](Protocol):
    """A function of a fit that also takes a formula and data in its place."""

    @overload
    def __call__(self, formula: str, data: Any, *args: Any, **options: Any) -> R: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


def accept_formula[**P, R](function: Callable[P, R]) -> AcceptsFormula[P, R]:
    """Let `function(fit, ...)` be called as `function(formula, data, ...)`.

    Keywords that `function` does not have are then passed to `fit_if_possible`.
    """
    own_names, untyped = signature(function).parameters, cast(Callable[..., R], function)

    def call_with_formula(formula: str, data: Any = None, *args: Any, **keywords: Any) -> R:
        if data is None:
            raise ConvlabError(f"A formula needs data: {function.__name__}(formula, data).")
        options = {name: keywords.pop(name) for name in list(keywords) if name not in own_names}
        return untyped(fit_if_possible(formula, data, options), *args, **keywords)

    @wraps(function)
    def dispatch(*args: Any, **keywords: Any) -> R:
        has_formula = isinstance(args[0] if args else keywords.get("formula"), str)
        return (call_with_formula if has_formula else untyped)(*args, **keywords)

    return dispatch


def fit_if_possible(formula: str, data: Any, options: dict[str, Any]) -> Fit | Model:
    """Return `convlab.fit` with `options`, or the unfitted model if it has no optimum.

    The classical fit's warnings are suppressed, as a posterior needs no classical optimum.
    """
    with suppress(NoOptimumError), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return fit(formula, data, **options)
    fit_names = signature(fit).parameters
    return create_model(
        formula, data, {name: value for name, value in options.items() if name not in fit_names}
    )
