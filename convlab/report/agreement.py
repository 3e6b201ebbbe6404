"""Text reports on a comparison of optimizers, and on a suite of comparisons."""

import math
import textwrap
from collections.abc import Iterator

import pandas as pd

from convlab.report.grouping import format_count
from convlab.report.tables import escape_control_characters, format_table
from convlab.study.agreement import Attempt, Comparison
from convlab.study.consensus import select_panel
from convlab.study.suite_run import Difference, SuiteRun

_LINE_WIDTH = 96
_HEADING_AND_FORMAT = {
    "deviance": ("deviance", ".6f"),
    "gap": ("above best", ".3g"),
    "distance": ("distance (SE)", ".2g"),
    "consensus_error": ("consensus error", ".2g"),
    "evaluations": ("evaluations", "d"),
    "gradients": ("gradients", "d"),
}


def describe_comparison(comparison: Comparison) -> str:
    """Return the conclusions of `comparison`, and tables of each optimizer's result and θ."""
    model, labels, rows = comparison.model, list(comparison.attempts), comparison.rows
    result_headings = ["optimizer", "result", *(name for name, _ in _HEADING_AND_FORMAT.values())]
    result_rows = [
        [label, row["result"].replace("_", " ")]
        + [_format_finite(row[key], spec) for key, (_, spec) in _HEADING_AND_FORMAT.items()]
        for label, row in zip(labels, rows, strict=True)
    ]
    theta_rows = [
        [name, *(_format_finite(value, ".6g") for value in values)]
        for name, values in zip(model.theta_names, comparison.theta_values.T, strict=True)
    ]
    members = ", ".join(select_panel(labels))
    consensus_note = f"Consensus error is θ's relative distance from the others of {members}."
    if undefined_count := sum(math.isnan(row["consensus_error"]) for row in rows):
        consensus_note += (
            f" It is undefined for {undefined_count} of {len(rows)}: it needs two others that"
            " agree to 1% on every parameter, and none of those at zero."
        )
    blocks = [
        _wrap_paragraph(f"{model.design.formula}  ({model.family.name})"),
        "\n".join(map(_wrap_paragraph, describe_conclusions(comparison))),
        format_table(pd.DataFrame(result_rows, columns=result_headings, dtype=object)),
        _wrap_paragraph(consensus_note),
        format_table(pd.DataFrame(theta_rows, columns=["theta", *labels], dtype=object)),
    ]
    return "\n\n".join(blocks)


def _wrap_paragraph(text: str) -> str:
    return textwrap.fill(escape_control_characters(text), _LINE_WIDTH)


def _format_finite(value: float | None, format_spec: str) -> str:
    return format(value, format_spec) if value is not None and math.isfinite(value) else ""


def describe_conclusions(comparison: Comparison) -> Iterator[str]:
    """Yield sentences on which optimizers reached the optimum, and on the optimum's properties."""
    verdict, reached, total = comparison.verdict, comparison.reached, len(comparison.attempts)
    optimum = f"the {'best ' * (len(comparison.optima) > 1)}optimum"
    tolerance = f"to within {comparison.tolerance:g} standard errors"
    if verdict is None:
        yield "Every optimizer failed."
    elif not comparison.optima:
        yield f"There is no optimum to agree on. {verdict.cause}"
    elif len(reached) == total > 1:
        yield f"All {total} optimizers reached {optimum}, {tolerance}."
    elif reached:
        names = ", ".join(reached)
        yield f"{len(reached)} of {total} optimizers reached {optimum}, {tolerance}: {names}."
    else:
        yield f"No optimizer reached {optimum}, {tolerance}."
    for label, attempt in comparison.attempts.items():
        if attempt.result not in ("reached", "no_optimum"):
            yield f"{label} {_describe_failure(attempt)}"
        elif attempt.result == "reached" and attempt.run and not attempt.run.outcome.claims_success:
            yield f"{label} reached it, yet reported failure ({attempt.message or 'no message'})."
        if attempt.observation and attempt.observation.is_outside_bounds:
            yield f"{label} returned a point outside its bounds."
        if attempt.observation and attempt.observation.warning:
            yield f"{label} warned: {attempt.observation.warning.rstrip('.')}."
    if verdict and comparison.optima:
        if verdict.singular:
            yield f"At {optimum} {' and '.join(verdict.singular)}. No optimizer is at fault."
        if verdict.trade_offs:
            yield f"That optimum is a ridge, which leaves open {', '.join(verdict.trade_offs)}."
        yield _describe_optima(comparison)


def _describe_failure(attempt: Attempt) -> str:
    """Return the predicate of a sentence on why `attempt` did not reach the best optimum."""
    if attempt.run is None or attempt.verdict is None:
        return f"failed with {attempt.message}"
    gap = f"{attempt.gap:.3g} of deviance above the best"
    if attempt.result == "other_optimum":
        return f"converged to another optimum, {gap}."
    claim = "yet claimed success" if attempt.run.outcome.claims_success else "and said so"
    claim += f" ({attempt.message})." if attempt.message else "."
    if attempt.gap != attempt.verdict.gap:
        return f"stopped {gap} optimum and outside its basin, {claim}"
    return f"fell short by {attempt.distance:.2g} standard errors, {claim}"


def _describe_optima(comparison: Comparison) -> str:
    best, *others = comparison.optima
    search = "minimizing from each fit"
    if comparison.starts:
        search += f" and from {format_count(comparison.starts, 'further start')}"
    if not others:
        return f"No other optimum was found by {search}."
    gaps = ", ".join(f"{optimum.deviance - best.deviance:.3g}" for optimum in others)
    return (
        f"There are several optima: {search} found {len(others) + 1}. The best has a deviance of "
        f"{best.deviance:.6f}, and the other{'s are' if others[1:] else ' is'} higher by {gaps}."
    )


def describe_suite(run: SuiteRun) -> str:
    """Return a line for each case of `run`, its differences from the baseline, and the outcome."""
    lines = []
    for case, comparison in run.comparisons.items():
        reached = f"{len(comparison.reached)} of {len(comparison.attempts)} reached the optimum"
        lines.append(f"{case}: {comparison.status.replace('_', ' ')}; {reached}")
        lines += [
            _format_difference(difference)
            for difference in run.differences
            if difference.case == case
        ]
    for difference in run.differences:
        if difference.case not in run.comparisons:
            lines += [f"{difference.case}:", _format_difference(difference)]
    lines += [f"Note: {note}." for note in run.notes]
    if run.recorded:
        outcome = f"Recorded the baseline {run.baseline}."
    elif run.regressions:
        outcome = (
            f"{format_count(len(run.regressions), 'regression')} against {run.baseline}. If the "
            "change is intended, record it with `convlab agree SUITE --update`."
        )
    else:
        outcome = f"No regression against {run.baseline}."
    return "\n".join(map(escape_control_characters, [*lines, "", outcome]))


def _format_difference(difference: Difference) -> str:
    return f"  {'REGRESSION' if difference.regression else 'note':<10}  {difference.text}"
