"""Benchmark records and their validity rules. Field names are the keys of speed.json."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

MAX_ALTERNATED_ROW_COUNT, ROUND_COUNT = 1000, 3
DEVIANCE_TOLERANCE = 1e-4
"""Deviances within this difference are equal. It is the default tolerance, 0.01 SE, squared."""


@dataclass(frozen=True)
class Measurement:
    """The time, memory and result of one program on one task."""

    seconds: float | None = None
    megabytes: float | None = None
    capped: bool = False
    """Whether the process reached its timeout, which is then `seconds`."""
    absent: str | None = None
    """The reason why there is no measurement, if there is none."""
    deviances: list[float | None] = field(default_factory=list)
    """NaN for a fit without an optimum, which the results file stores as None."""
    ok: bool = True
    """Whether every fit converged. The verdict's other checks do not affect a timing's validity."""
    integration_method: str | None = None

    @property
    def is_valid(self) -> bool:
        return self.ok and not self.capped and not self.absent


@dataclass(frozen=True)
class Metric:
    """A quantity to compare with a target. `value` is None if its measurements are invalid."""

    value: float | None
    unit: str
    lower_bound: bool = False


@dataclass(frozen=True)
class Target:
    """A lower bound on `figure`, or an upper bound if `at_most`."""

    figure: Metric
    bound: float
    at_most: bool = False

    @property
    def is_met(self) -> bool | None:
        """Whether the bound is satisfied, or None if the measurements are inconclusive."""
        value = self.figure.value
        if value is None or (self.figure.lower_bound and value < self.bound):
            return None
        return value <= self.bound if self.at_most else value >= self.bound


@dataclass(frozen=True)
class Row:
    """Measurements by program, the speedup over each peer, and required and desired targets."""

    runs: dict[str, Measurement]
    ratios: dict[str, Metric] = field(default_factory=dict)
    floors: list[Target] = field(default_factory=list)
    aims: list[Target] = field(default_factory=list)


def compute_speedup(
    convlab_run: Measurement, peer_run: Measurement, name: str, same_criterion: bool = True
) -> Metric:
    """Return the peer's time over convlab's, if convlab converged and no deviance is worse."""
    pairs = zip(convlab_run.deviances, peer_run.deviances, strict=False)  # empty after a timeout
    is_worse = same_criterion and any(
        deviance > peer_deviance + DEVIANCE_TOLERANCE + 1e-10 * abs(deviance)
        for deviance, peer_deviance in pairs
    )
    is_valid = convlab_run.is_valid and not peer_run.absent and not is_worse
    return Metric(
        peer_run.seconds / convlab_run.seconds if is_valid else None, f"× {name}", peer_run.capped
    )


def measure_alternately(
    row_count: int, measure_round: Callable[[], dict[str, Measurement]]
) -> dict[str, Measurement]:
    """Return each program's fastest run, from several rounds if the data have few rows.

    A shared machine can be slow for all of one program's timings, and fast for the next program's.
    """
    round_count = ROUND_COUNT if row_count <= MAX_ALTERNATED_ROW_COUNT else 1
    rounds = [measure_round() for _ in range(round_count)]
    return {
        name: min((each[name] for each in rounds), key=lambda run: run.seconds or math.inf)
        for name in rounds[0]
    }


def compute_growth_factors(small: Measurement, large: Measurement) -> dict[str, Metric]:
    """Return the ratios of the time and memory of `large` to those of `small`."""
    is_valid = small.is_valid and large.is_valid
    memory = large.megabytes / small.megabytes if is_valid and small.megabytes else None
    return {
        "time": Metric(large.seconds / small.seconds if is_valid else None, "× time"),
        "memory": Metric(memory, "× memory"),
    }


def compare_with_peers(
    convlab_run: Measurement,
    peer_runs: dict[str, Measurement],
    floor: float = 2,
    aim: float = 4,
    same_criterion: bool = True,
) -> Row:
    """Return the row whose targets are speedups over the fastest of `peer_runs`."""
    ratios = {
        name: compute_speedup(convlab_run, run, name, same_criterion)
        for name, run in peer_runs.items()
    }
    figure = ratios[find_fastest(peer_runs)]
    runs = {"convlab": convlab_run} | peer_runs
    return Row(runs, ratios, [Target(figure, floor)], [Target(figure, aim)])


def find_fastest(runs: dict[str, Measurement]) -> str:
    """Return the name of the fastest of `runs`. One that finished precedes one that timed out."""
    return min(
        runs,
        key=lambda name: (runs[name].seconds is None, runs[name].capped, runs[name].seconds or 0),
    )
