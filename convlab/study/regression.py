"""The differences from a baseline, and the test that tells a regression from rounding error."""

from collections.abc import Iterator, Sequence
from math import comb
from typing import NamedTuple

from convlab.study.agreement import NOISE_MULTIPLIER, Comparison
from convlab.study.baseline import CaseBaseline, OptimizerBaseline
from convlab.study.repetition import Event, RunSummary

_DISTANCE_FACTOR = 3.0
"""An optimizer's final distance is sensitive to rounding, so only this much growth is reported."""
_MAX_DISTANCE_INCREASE = 1.0
"""A larger increase is always reported: a distant stopping point does not move with rounding."""
_EXTRA_EVALUATIONS = 3
"""Added to the relative slack, which is less than one evaluation for a short run."""
_SIGNIFICANCE_LEVEL = 0.001
"""It is low because a suite tests several symptoms of each optimizer on each case, on every run."""
_EVENT_TEXTS: dict[Event, str] = {
    "error": "now fails with {message}",
    "not_reached": "now misses the optimum more often",
    "false_success": "now claims success without reaching the optimum",
    "reported_failure": "now reports failure ({message})",
    "warning": "now warns ({warning})",
    "result_outside_bounds": "now returns a point outside its bounds",
    "trial_outside_bounds": "now evaluates the deviance outside its bounds",
}


class Change(NamedTuple):
    """A difference in `quantity`, which is a key that identifies it across runs."""

    quantity: str
    text: str
    is_regression: bool = True


def compare_optimum(baseline: CaseBaseline, comparison: Comparison) -> Iterator[Change]:
    """Yield the changes in the data, the model, the verdict and the best optimum."""
    row_count = round(comparison.model.likelihood.observation_count)
    if row_count != baseline.rows:
        yield Change("rows", f"the data had {baseline.rows} rows, and now have {row_count}")
    if baseline.status != comparison.status:
        text = f"the verdict was {baseline.status}, and is now {comparison.status}"
        yield Change("status", text)
    elif comparison.verdict is None:
        yield Change("status", "every optimizer failed, so no fit was compared")
    if baseline.optimum is None or not comparison.optima:
        return
    recorded, best = baseline.optimum, comparison.optima[0]
    if {*recorded.theta} != {*best.theta.index} or {*recorded.fixef} != {*best.fixef.index}:
        old_names = [*recorded.theta, *recorded.fixef]
        new_names = [*best.theta.index, *best.fixef.index]
        yield Change("model", f"the parameters were {old_names}, and are now {new_names}")
        return
    # The deviance is compared in place of θ because it is invariant to units, signs and ridges.
    # Both the recorded and the current deviance have rounding error.
    tolerance = comparison.tolerance**2 + 2 * NOISE_MULTIPLIER * best.deviance_error
    transition = f"was {recorded.deviance:.6f}, and is now"
    reevaluated_deviance = comparison.model.deviance(recorded.theta, recorded.fixef)
    if not abs(reevaluated_deviance - recorded.deviance) <= tolerance:
        text = f"the deviance at the recorded optimum {transition} {reevaluated_deviance:.6f}"
        yield Change("deviance", f"{text}: the data, the model or the likelihood has changed")
    elif best.deviance > recorded.deviance + tolerance:
        text = f"the optimum is lost: the best deviance {transition} {best.deviance:.6f}"
        yield Change("deviance", text)
    elif best.deviance < recorded.deviance - tolerance:
        text = f"there is a better optimum: the best deviance {transition} {best.deviance:.6f}"
        yield Change("deviance", text, is_regression=False)


def find_symptoms(
    baseline: OptimizerBaseline, run: RunSummary, tolerance: float, slack: float
) -> dict[str, str]:
    """Describe each event of `run` and each limit that it exceeds, keyed by quantity.

    `tolerance` is in standard errors, and `slack` is the fraction by which counts may grow.
    """
    events = run.events & baseline.events.keys()
    if not baseline.events.get("not_reached"):  # the limit on the distance covers these
        events -= {"not_reached", "false_success"}
    symptoms: dict[str, str] = {
        event: text.format(message=run.message or "no message", warning=run.warning)
        for event, text in _EVENT_TEXTS.items()
        if event in events
    }
    if baseline.distance is not None and "not_reached" in run.events:
        max_distance = min(
            _DISTANCE_FACTOR * baseline.distance, baseline.distance + _MAX_DISTANCE_INCREASE
        )
        if run.distance > max(tolerance, max_distance):
            old_text = f"was {baseline.distance:g} short"
            if baseline.result == "reached":
                old_text = "reached the optimum"
            new_text = f"now falls short by {run.distance:.2g} standard errors"
            if run.result == "other_optimum":
                new_text = f"now converges to another, {run.gap:.3g} of deviance higher"
            symptoms["result"] = f"{old_text}, and {new_text}"
    for name, old_count, count in (
        ("evaluations", baseline.evaluations, run.evaluation_count),
        ("gradients", baseline.gradients, run.gradient_count),
    ):
        if old_count is not None and (count or 0) > (1 + slack) * old_count + _EXTRA_EVALUATIONS:
            symptoms[name] = f"took at most {old_count} {name}, and now takes {count}"
    return symptoms


class Frequency(NamedTuple):
    """The number of runs that show a symptom, and of all runs, now and in the baseline."""

    symptom_count: int
    run_count: int
    baseline_count: int
    baseline_run_count: int

    @property
    def has_increased(self) -> bool:
        return self.symptom_count * self.baseline_run_count > self.baseline_count * self.run_count

    @property
    def is_significant(self) -> bool:
        """Whether Fisher's one-sided exact test rejects that all runs differ only in rounding."""
        total = self.symptom_count + self.baseline_count
        tail = sum(
            comb(self.run_count, count) * comb(self.baseline_run_count, total - count)
            for count in range(self.symptom_count, total + 1)
        )
        return tail / comb(self.run_count + self.baseline_run_count, total) <= _SIGNIFICANCE_LEVEL


def count_symptoms(
    baseline: OptimizerBaseline, symptoms_by_run: Sequence[dict[str, str]]
) -> dict[str, Frequency]:
    """Return the frequency of each symptom that has become more frequent than in `baseline`."""
    baseline_counts: dict[str, int] = {**baseline.events}  # type: ignore[dict-item]
    frequencies = {
        quantity: Frequency(
            sum(quantity in symptoms for symptoms in symptoms_by_run),
            len(symptoms_by_run),
            baseline_counts.get(quantity, 0),  # no run of the baseline exceeds its own limits
            baseline.runs,
        )
        for quantity in dict.fromkeys(key for symptoms in symptoms_by_run for key in symptoms)
    }
    return {quantity: each for quantity, each in frequencies.items() if each.has_increased}
