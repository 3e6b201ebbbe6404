"""Summaries of repeated runs of an optimizer, which are small enough to keep by the hundred."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from convlab.study.agreement import (
    NOISE_MULTIPLIER,
    Attempt,
    AttemptResult,
    Comparison,
    classify_observation,
    try_optimizer,
)
from convlab.study.observation import FitProblem, Fitter, Observation

type Event = Literal[
    "error",
    "not_reached",
    "false_success",
    "reported_failure",
    "warning",
    "result_outside_bounds",
    "trial_outside_bounds",
]
EVENTS: tuple[Event, ...] = get_args(Event.__value__)


@dataclass(frozen=True)
class RunSummary:
    """What a baseline records of one run. `message` is the exception's if the run raised one."""

    result: AttemptResult
    gap: float
    events: frozenset[Event]
    message: str
    warning: str = ""
    evaluation_count: int | None = None
    gradient_count: int | None = None
    parameters: tuple[float, ...] = ()

    @property
    def distance(self) -> float:
        return math.sqrt(self.gap)


def summarize_attempt(attempt: Attempt) -> RunSummary:
    if attempt.observation is None:
        return RunSummary("failed", math.inf, frozenset(["error"]), attempt.message)
    return _summarize_observation(attempt.observation, attempt.result, attempt.gap)


def repeat_run(problem: FitProblem, optimizer: Fitter, comparison: Comparison) -> RunSummary:
    """Run `optimizer` on `problem`, which has the model of `comparison` in any row order."""
    observation = try_optimizer(problem, optimizer)
    if isinstance(observation, Attempt):
        return summarize_attempt(observation)
    if not comparison.optima:
        return _summarize_observation(observation, "no_optimum", math.inf)
    best, estimate = comparison.optima[0], observation.run.estimate
    gap = estimate.deviance - best.deviance
    rounding_error = NOISE_MULTIPLIER * (estimate.deviance_error + best.deviance_error)
    if abs(gap) + rounding_error <= comparison.tolerance**2:  # no minimization is needed
        return _summarize_observation(observation, "reached", max(gap, 0.0))
    return summarize_attempt(
        classify_observation(observation, observation.assess(comparison.tolerance), best)
    )


def _summarize_observation(
    observation: Observation, result: AttemptResult, gap: float
) -> RunSummary:
    outcome, is_short = observation.run.outcome, result in ("short", "other_optimum")
    has_event: dict[Event, bool] = {
        "not_reached": is_short,
        "false_success": is_short and outcome.claims_success,
        "reported_failure": not outcome.claims_success,
        "warning": bool(observation.warning),
        "result_outside_bounds": observation.is_outside_bounds,
        "trial_outside_bounds": observation.has_trial_outside_bounds,
    }
    return RunSummary(
        result,
        gap,
        frozenset(event for event, has_occurred in has_event.items() if has_occurred),
        str(outcome.message),
        observation.warning,
        observation.evaluation_count,
        observation.gradient_count,
        tuple(np.ravel(outcome.x).tolist()),
    )
