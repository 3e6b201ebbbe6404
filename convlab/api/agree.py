"""Optimizer agreement for one model and for a suite of models, with assertions for tests."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, overload

from convlab.api.agree_objective import ObjectiveAgreement, agree_on_objective
from convlab.api.options import create_model
from convlab.convergence.assessment import TOLERANCE
from convlab.convergence.python_function import Function
from convlab.errors import translate_memory_error
from convlab.linalg.threads import single_threaded_blas
from convlab.models.diagnostics.verdict import validate_verdict_settings
from convlab.report.agreement import describe_comparison, describe_conclusions, describe_suite
from convlab.study.agreement import (
    START_COUNT,
    Comparison,
    Optimizers,
    check_fitters,
    compare_optimizers,
    label_optimizers,
)
from convlab.study.fitters import RSessionPool
from convlab.study.observation import FitProblem
from convlab.study.suite import read_suite
from convlab.study.suite_run import SuiteRun, check_suite, resolve_baseline_path
from convlab.tables.frames import convert_to_frame


class Agreement(Comparison):
    """The result of `agree`: each optimizer's distance from the best optimum, and the optima."""

    def to_dict(self) -> dict[str, Any]:
        """Return the agreement as numbers, strings, lists and dicts."""
        optimizers: dict[Any, Any] = self.table.to_dict("index")
        for label, row in optimizers.items():
            row["theta"] = self.theta.loc[label].to_dict()
            row["fixef"] = self.fixef.loc[label].to_dict()
        optima = [
            {"deviance": optimum.deviance, "theta": optimum.theta.to_dict()}
            for optimum in self.optima
        ]
        names = ("ok", "status", "reached", "tolerance", "starts")
        summary = {name: getattr(self, name) for name in names}
        text = " ".join(describe_conclusions(self))
        return summary | {"optimizers": optimizers, "optima": optima, "text": text}

    def __repr__(self) -> str:
        return describe_comparison(self)


class SuiteResult(SuiteRun):
    """The result of `run_suite`: each case's comparison, and the differences from the baseline."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as numbers, strings, lists and dicts."""
        return {
            "ok": self.ok,
            "baseline": str(self.baseline),
            "recorded": self.recorded,
            "notes": list(self.notes),
            "differences": [asdict(difference) for difference in self.differences],
            "cases": {
                name: _convert_to_agreement(comparison).to_dict()
                for name, comparison in self.comparisons.items()
            },
        }

    def __repr__(self) -> str:
        return describe_suite(self)


def _convert_to_agreement(comparison: Comparison) -> Agreement:
    return Agreement(
        comparison.model,
        comparison.attempts,
        comparison.optima,
        comparison.verdict,
        comparison.tolerance,
        comparison.starts,
    )


@overload
def agree(
    formula: str,
    data: Any,
    *,
    optimizers: Optimizers = ...,
    tolerance: float = ...,
    starts: int = ...,
    **options: Any,
) -> Agreement: ...
@overload
def agree(
    formula: Function,
    data: Any,
    *,
    optimizers: Optimizers = ...,
    tolerance: float = ...,
    starts: int = ...,
    **options: Any,
) -> ObjectiveAgreement: ...
@single_threaded_blas
@translate_memory_error("the comparison of optimizers")
def agree(
    formula: str | Function,
    data: Any,
    *,
    optimizers: Optimizers = None,
    tolerance: float = TOLERANCE,
    starts: int = START_COUNT,
    **options: Any,
) -> Agreement | ObjectiveAgreement:
    """Fit one model with several optimizers, and report which of them reached the best optimum.

    Parameters
    ----------
    formula, data
        The model formula and its table, as for `Model`; or an objective, as for
        `check_objective`, and the point from which the optimizers start.
    optimizers
        Optimizers or other fitters as a study lists them, such as "bobyqa", "lme4" or
        {"name": "lme4", "optimizer": "bobyqa"}; or a mapping from labels to those. The default is
        all built-in optimizers.
    tolerance
        The largest distance from the optimum, in standard errors, that counts as reaching it.
    starts
        The number of further starting points from which other optima are sought.
    **options
        The options of `Model`. For an objective: `scale`, `gradient`, `hessian`, `bounds` and
        `names`.

    Returns
    -------
    Agreement or ObjectiveAgreement
        Each optimizer's result, and the distinct optima.

    Raises
    ------
    ConvlabError
        If the model, the optimizers or a setting is invalid.
    """
    validate_verdict_settings(tolerance, starts)
    if callable(formula):
        return agree_on_objective(formula, data, optimizers, tolerance, starts, options)
    table, fitters = convert_to_frame(data), label_optimizers(optimizers)
    with RSessionPool() as sessions:
        problem = FitProblem(create_model(formula, table, options), table, sessions)
        check_fitters(problem, fitters)
        return _convert_to_agreement(compare_optimizers(problem, fitters, tolerance, starts))


@single_threaded_blas
@translate_memory_error("the cases of this suite")
def run_suite(
    suite: str | Path, *, baseline: str | Path | None = None, update: bool = False
) -> SuiteResult:
    """Run the cases of a suite file and compare them with its baseline.

    Parameters
    ----------
    suite
        The suite's TOML file.
    baseline
        The baseline file. The default is NAME.baseline.json beside the suite.
    update
        Record the baseline from this run. Without it, nothing is written.

    Returns
    -------
    SuiteResult
        Its `ok` is False after a regression, and if there is no baseline and `update` is not set.

    Raises
    ------
    ConvlabError
        If the suite is invalid, or `baseline` is an existing file that is not a baseline.
    """
    cases = read_suite(Path(suite))
    run = check_suite(cases, resolve_baseline_path(suite, baseline), update)
    comparisons: dict[str, Comparison] = {
        name: _convert_to_agreement(comparison) for name, comparison in run.comparisons.items()
    }
    return SuiteResult(comparisons, run.differences, run.baseline, run.recorded, run.notes)


def assert_agreement(formula: str, data: Any, **settings: Any) -> None:
    """Assert that every optimizer reaches the best optimum.

    Parameters
    ----------
    formula, data, **settings
        The arguments of `agree`.

    Raises
    ------
    AssertionError
        With the full report, if the agreement is not `ok`.
    """
    __tracebackhide__ = True
    agreement = agree(formula, data, **settings)
    if not agreement.ok:
        raise AssertionError(str(agreement))


def assert_no_regression(suite: str | Path, *, baseline: str | Path | None = None) -> None:
    """Assert that a suite has a baseline and has not regressed from it.

    Parameters
    ----------
    suite, baseline
        The arguments of `run_suite`.

    Raises
    ------
    AssertionError
        With the differences, if the result is not `ok`.
    """
    __tracebackhide__ = True
    result = run_suite(suite, baseline=baseline)
    if not result.ok:
        raise AssertionError(str(result))
