"""The benchmark's rows: each one's measurement, required target (floor) and desired one (aim)."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.speed import (
    certification,
    designs,
    integration,
    r_checks,
    reading,
    residuals,
    sampling_hard,
    structures,
    wide_crossings,
)
from experiments.speed.convlab_worker import OPERATIONS
from experiments.speed.job import Case
from experiments.speed.records import (
    Measurement,
    Metric,
    Row,
    Target,
    compare_with_peers,
    compute_growth_factors,
    compute_speedup,
)
from experiments.speed.runner import BenchmarkRunner, stage_case, time_process

SMALL_CASES = ("sleepstudy", "Penicillin", "cbpp")
REFIT_COUNTS = {"bootstrap": 1000, "refits": 1000, "study": 256}
"""A study has fewer fits, because its numerical derivatives, which are not timed, are slow."""
DEFAULT_COST_PREFIX = "the default's cost: "
DEFAULT_COST_CASES = {
    **{
        name: designs.CASES[name]
        for name in (
            "cbpp",
            "VerbAgg",
            "grouseticks",
            "poisson, 50 fixed effects",
            "binomial, 10,000 groups × 10",
        )
    },
    "toenail": partial(designs.load_bundled_case, "toenail"),
}
THREAD_CASES = {
    "50 groups × 100,000": partial(designs.simulate_grouped, 50, 100_000, slopes=1, fixed=3),
    "500,000 groups × 10, slope": partial(designs.simulate_grouped, 500_000, 10, slopes=1),
    "60 fixed effects, 300,000 rows": partial(designs.simulate_grouped, 15_000, 20, fixed=60),
    "nested 20,000 × 10 × 10": partial(designs.simulate_nested, (20_000, 10, 10)),
    "binomial, 50,000 groups × 20": partial(
        designs.simulate_grouped, 50_000, 20, family="binomial"
    ),
}
MAX_DEFAULT_COST = 1.5
"""The target for the default fit's time over the bare fit's, where Laplace is adequate."""
SAME_CRITERION = {
    "glmm": ("gaussian", "binomial", "poisson", "negative_binomial", "gamma"),
    "lme4": ("gaussian", "binomial", "poisson"),  # otherwise it uses expected information
    "statsmodels": ("gaussian",),
}
LME4_CALLS = {
    "gaussian": "lmer(formula, data)",
    "binomial": "glmer(formula, data, binomial)",
    "poisson": "glmer(formula, data, poisson)",
    "negative_binomial": "glmer.nb(formula, data)",
    "gamma": "glmer(formula, data, Gamma('log'))",
}
LME4_WARM_UP = "invisible(lmer(Yield ~ (1 | Batch), Dyestuff))"
LME4_COMMAND = """
suppressMessages(library(lme4))
print(summary(lmer(as.formula(commandArgs(TRUE)[2]), read.csv(commandArgs(TRUE)[1]))))
"""


def measure_fit(name: str, runner: BenchmarkRunner) -> Row:
    """Time one fit of the case `name` with each program, on one thread and on all cores."""
    if name == "InstEval" and not runner.versions["lme4"]:
        return Row({"convlab": Measurement(absent="no data without lme4")})
    case = designs.CASES[name](runner.rng)
    with stage_case(case) as directory:
        runs = {"convlab": runner.measure_convlab("fit", directory)}
        runs["glmm"] = runner.measure_peer("glmm", "fit", directory)
        call = LME4_CALLS[case.family]
        runs["lme4"] = runner.measure_r_call("lme4", call, directory, 1, LME4_WARM_UP)
        if name in SMALL_CASES and case.family == "gaussian":  # it takes minutes on the others
            runs["statsmodels"] = runner.measure_peer("statsmodels", "fit", directory, 1)
    ratios = {
        peer: compute_speedup(runs["convlab"], runs[peer], peer, case.family in families)
        for peer, families in SAME_CRITERION.items()
        if peer in runs
    }
    if name in SMALL_CASES:
        return Row(runs, ratios, [Target(ratios["lme4"], 5)], [Target(ratios["glmm"], 1)])
    return Row(runs, ratios, [Target(ratios["glmm"], 2)], [Target(ratios["glmm"], 4)])


def measure_default_cost(make_case: Callable[..., Case], runner: BenchmarkRunner) -> Row:
    """Time the default fit against the Laplace fit with only the optimizer's verdict."""
    with stage_case(make_case(runner.rng)) as directory:
        bare, default = (
            runner.measure_convlab(task, directory) for task in ("bare fit", "default fit")
        )
    ratio = compute_growth_factors(bare, default)["time"]
    is_laplace = default.integration_method == "laplace"
    floors = [Target(ratio, MAX_DEFAULT_COST, at_most=True)] if is_laplace else []
    return Row({"bare": bare, "convlab": default}, {"time": ratio}, floors)


def measure_refits(task: str, name: str, runner: BenchmarkRunner) -> Row:
    """Time many fits in a new process, and report the time per fit."""
    rng, count = runner.rng, REFIT_COUNTS[task]
    case = designs.add_simulated_responses(designs.load_bundled_case(name, rng), count, rng)
    with stage_case(case) as directory:
        convlab_run = runner.measure_convlab(task, directory)
        runs = convlab_run, runner.measure_peer("glmm", "refits", directory)
    per_fit = [replace(run, seconds=run.seconds and run.seconds / count) for run in runs]
    return compare_with_peers(per_fit[0], {"glmm": per_fit[1]}, floor=2, aim=5)


def measure_lme4_operation(task: str, call: str, name: str, runner: BenchmarkRunner) -> Row:
    """Time convlab's `task` against lme4's `call`, which is given a finished `fit`."""
    case = designs.load_bundled_case(name, runner.rng)
    with stage_case(case) as directory:
        convlab_run, setup = runner.measure_convlab(task, directory), LME4_CALLS[case.family]
        peer_run = runner.measure_r_call("lme4", call, directory, setup=f"fit <- {setup}")
    return compare_with_peers(convlab_run, {"lme4": peer_run}, floor=10, aim=30)


def measure_threads(make_case: Callable[..., Case], runner: BenchmarkRunner) -> Row:
    """Time a large fit on all cores against the same fit on one thread."""
    with stage_case(make_case(runner.rng)) as directory:
        one_thread = runner.measure_convlab("fit", directory)
        all_cores = runner.measure_convlab("fit", directory, all_cores=True)
    return compare_with_peers(all_cores, {"one thread": one_thread}, floor=1.4, aim=1.8)


def _prepare_fit_command(case: Case, directory: str) -> list[str]:
    case.data.to_csv(file := Path(directory, "data.csv"), index=False)
    return [str(Path(sys.executable).with_name("convlab")), "fit", str(file), case.formula]


def measure_command(runner: BenchmarkRunner) -> Row:
    """Time the command `convlab fit` against an equivalent Rscript process."""
    with TemporaryDirectory() as directory:
        command = _prepare_fit_command(
            designs.load_bundled_case("sleepstudy", runner.rng), directory
        )
        convlab_run, peer_run = time_process(command, repeats=4), Measurement(absent="missing")
        if runner.versions["lme4"]:
            peer_run = time_process(["Rscript", "-e", LME4_COMMAND, *command[-2:]], repeats=4)
    return compare_with_peers(convlab_run, {"lme4": peer_run}, floor=1, aim=2)


def measure_first_run(make_case: Callable[..., Case], runner: BenchmarkRunner) -> Row:
    """Time the command `convlab fit` with an empty compilation cache."""
    with TemporaryDirectory() as directory:
        command = _prepare_fit_command(make_case(runner.rng), directory)
        runs = [
            time_process(command, 1, NUMBA_CACHE_DIR=f"{directory}/{repeat}") for repeat in range(3)
        ]
    run = min(runs, key=lambda measurement: measurement.seconds or 0)
    return Row({"convlab": run}, floors=[Target(Metric(run.seconds, " s"), 15, at_most=True)])


def measure_scaling(make_case: Callable[..., Case], tenth: slice, runner: BenchmarkRunner) -> Row:
    """Compare a case with its subset `tenth`, which has the same true parameters."""
    runs, large = {}, make_case(runner.rng)
    for name, case in {"small": designs.select_rows(large, tenth), "convlab": large}.items():
        with stage_case(case) as directory:
            runs[name] = runner.measure_convlab("fit", directory)
    metrics = compute_growth_factors(runs["small"], runs["convlab"]).values()
    return Row(runs, floors=[Target(metric, 12, at_most=True) for metric in metrics])


def measure_largest_fit(runner: BenchmarkRunner) -> Row:
    """Measure the peak memory of a fit to 10^7 rows, relative to the size of its input."""
    case = designs.simulate_grouped(10**6, 10, runner.rng, slopes=1)
    with stage_case(case) as directory:
        run = runner.measure_convlab("fit", directory)
    input_megabytes = int(case.data.memory_usage(index=False).sum()) / 2**20
    metric = Metric(run.megabytes / input_megabytes if run.is_valid else None, "× input")
    floor, aim = (Target(metric, bound, at_most=True) for bound in (4, 2))
    return Row({"convlab": run}, floors=[floor], aims=[aim])


def measure_operation(task: str, runner: BenchmarkRunner) -> Row:
    """Measure how the cost of `task` grows from 1,000 to 10,000 groups."""
    runs = {}
    for name, group_count in {"small": 1_000, "convlab": 10_000}.items():
        case = designs.simulate_grouped(group_count, 10, runner.rng, slopes=1)
        with stage_case(case) as directory:
            case.data.to_csv(directory / "data.csv", index=False)
            runs[name] = runner.measure_convlab(task, directory)
    metrics = compute_growth_factors(runs["small"], runs["convlab"])
    return Row(runs, metrics, [Target(metrics["time"], 12, at_most=True)])


ROWS: dict[str, Callable[[BenchmarkRunner], Row]] = {
    **{name: partial(measure_fit, name) for name in designs.CASES},
    **wide_crossings.ROWS,
    **structures.ROWS,
    **residuals.ROWS,
    **{
        f"{label}, per fit: {name}": partial(measure_refits, task, name)
        for label, task in [("bootstrap", "bootstrap"), ("refit", "refits"), ("study", "study")]
        for name in SMALL_CASES
    },
    **{
        f"{label}: {name}": partial(measure_lme4_operation, task, call, name)
        for label, task, call, names in [
            ("agree beside allFit", "agree", "allFit(fit, verbose = FALSE)", SMALL_CASES),
            ("profile intervals", "profile intervals", "confint(fit)", ("sleepstudy", "cbpp")),
        ]
        for name in names
    },
    **integration.ROWS,
    **certification.ROWS,
    **r_checks.ROWS,
    **reading.ROWS,
    **sampling_hard.ROWS,
    **{f"all cores: {name}": partial(measure_threads, make) for name, make in THREAD_CASES.items()},
    "whole process: convlab fit": measure_command,
    "first run: one factor": partial(measure_first_run, designs.CASES["sleepstudy"]),
    "first run: crossed": partial(
        measure_first_run, partial(designs.simulate_crossed, 600, (100, 60))
    ),
    "ten times the rows: 1,000 groups × 3,000": partial(
        measure_scaling,
        partial(designs.simulate_grouped, 1_000, 3_000, slopes=1),
        slice(None, None, 10),
    ),
    "ten times the groups: nested 20,000 × 10 × 10": partial(
        measure_scaling, partial(designs.simulate_nested, (20_000, 10, 10)), slice(200_000)
    ),
    "10^7 rows, 10^6 groups, slope": measure_largest_fit,
    **{task: partial(measure_operation, task) for task in OPERATIONS},
    **{
        DEFAULT_COST_PREFIX + name: partial(measure_default_cost, make_case)
        for name, make_case in DEFAULT_COST_CASES.items()
    },
}
