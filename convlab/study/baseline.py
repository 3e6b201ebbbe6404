"""Suite baselines, and their file format."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from convlab.errors import ConvlabError
from convlab.output import write_atomically
from convlab.study.agreement import Comparison
from convlab.study.repetition import EVENTS, Event, RunSummary
from convlab.version import __version__

FORMAT = 2
_FILE_KIND = "convlab agreement baseline"
_FORMAT_1_RUN_COUNT = 5


@dataclass(frozen=True)
class OptimizerBaseline:
    """An optimizer's behavior over `runs` row orders.

    `distance`, `evaluations` and `gradients` are maxima, or None if no run had one.
    """

    result: str
    distance: float | None
    evaluations: int | None
    gradients: int | None
    runs: int
    events: dict[Event, int]
    """The number of runs with each event. An event that is absent was not recorded."""
    deterministic: bool
    """Whether identical input gave identical results."""

    def __post_init__(self) -> None:
        if self.runs < 1 or not all(0 <= count <= self.runs for count in self.events.values()):
            raise ValueError(f"The event counts {self.events} do not fit runs = {self.runs}.")

    @classmethod
    def from_runs(cls, runs: Sequence[RunSummary], deterministic: bool) -> Self:
        results = {run.result for run in runs}
        distance = _find_maximum(run.distance for run in runs if math.isfinite(run.gap))
        return cls(
            runs[0].result if len(results) == 1 else "varies",
            None if distance is None else float(f"{distance:.3g}"),
            _find_maximum(run.evaluation_count for run in runs),
            _find_maximum(run.gradient_count for run in runs),
            len(runs),
            {event: sum(event in run.events for run in runs) for event in EVENTS},
            deterministic,
        )


def _find_maximum[T: float](values: Iterable[T | None]) -> T | None:
    return max((value for value in values if value is not None), default=None)


@dataclass(frozen=True)
class OptimumBaseline:
    """The deviance and parameters at the best optimum of a case."""

    deviance: float
    theta: dict[str, float]
    fixef: dict[str, float]


@dataclass(frozen=True)
class CaseBaseline:
    """The best optimum of one case, and the behavior of each optimizer on it."""

    rows: int
    status: str
    optimum: OptimumBaseline | None
    optimizers: dict[str, OptimizerBaseline]

    @property
    def is_complete(self) -> bool:
        """Whether every event was recorded, which is not so in format 1."""
        return all(len(each.events) == len(EVENTS) for each in self.optimizers.values())

    @classmethod
    def from_comparison(
        cls, comparison: Comparison, optimizers: dict[str, OptimizerBaseline]
    ) -> Self:
        optimum = None
        if comparison.optima:
            best = comparison.optima[0]
            theta, fixef = dict(best.theta.items()), dict(best.fixef.items())
            optimum = OptimumBaseline(best.deviance, theta, fixef)  # type: ignore[arg-type]
        row_count = round(comparison.model.likelihood.observation_count)
        return cls(row_count, comparison.status, optimum, optimizers)


def write_baseline(path: Path, baselines: Mapping[str, CaseBaseline]) -> None:
    """Write `baselines`, keyed by case name, atomically to `path`."""
    cases = {name: asdict(baseline) for name, baseline in baselines.items()}
    content = {"kind": _FILE_KIND, "format": FORMAT, "convlab": __version__, "cases": cases}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def read_baseline(path: Path) -> dict[str, CaseBaseline]:
    """Return the cases in `path`. Raises `ConvlabError` unless it is a baseline in a known format.

    The decoder rejects NaN and infinity, against which no regression could be detected.
    """
    try:
        content = msgspec.json.decode(path.read_bytes())
        version = content["format"] if content["kind"] == _FILE_KIND else None
        if version == 1:
            _migrate_format_1(content["cases"])
        if version in (1, FORMAT):
            return msgspec.convert(content["cases"], dict[str, CaseBaseline])
    except msgspec.DecodeError, ValueError, TypeError, KeyError, AttributeError:
        version = None
    if version is None:
        raise ConvlabError(f"{path} is not a baseline, or is damaged. Restore it, or move it away.")
    raise ConvlabError(
        f"{path} is a baseline in format {version}, and convlab {__version__} reads formats up to "
        f"{FORMAT}. Use the version that wrote it, or move it away and record another."
    )


def _migrate_format_1(cases: dict[str, Any]) -> None:
    """Add the fields of format 2 in place. Of the events, format 1 recorded only errors."""
    for case in cases.values():
        for fields in case["optimizers"].values():
            events = {"error": _FORMAT_1_RUN_COUNT * (fields["result"] == "failed")}
            fields.update(
                gradients=None, runs=_FORMAT_1_RUN_COUNT, events=events, deterministic=True
            )
