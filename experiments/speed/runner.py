"""Detection of the peers, and execution of each measurement in a separate process."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from convlab.study.fitters.r_session import build_r_environment
from experiments.speed.job import Case
from experiments.speed.records import Measurement

ROOT = Path(__file__).parents[2]
PYTHON_PEERS, R_PEERS = (
    ("glmm", "statsmodels", "gpboost"),
    ("lme4", "glmmTMB", "nlme", "mmrm", "ordinal"),
)
THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OPENBLAS", "MKL", "OMP", "NUMBA", "RAYON")]
CONVLAB_TIMEOUT_SECONDS = 120
TIMEOUT_MULTIPLIER = 5
"""Scales the timeout of a peer whose time determines whether a required target is met."""


def build_environment(all_cores: bool = False) -> dict[str, str]:
    """Return environment variables for one thread, or each library's default if `all_cores`."""
    variables = build_r_environment()
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode, as in R
    inherited = {name: value for name, value in variables.items() if name not in THREAD_VARIABLES}
    return inherited if all_cores else inherited | dict.fromkeys(THREAD_VARIABLES, "1")


def get_peer_versions(python: str) -> dict[str, str | None]:
    """Return each peer's version, or None if it is not installed."""
    code = "import importlib.metadata as m; print(m.version('{}'))"
    commands = {name: [python, "-c", code.format(name)] for name in PYTHON_PEERS}
    commands |= {
        name: ["Rscript", "-e", f"cat(format(packageVersion('{name}')))"] for name in R_PEERS
    }
    versions = dict.fromkeys(commands)
    for name, command in commands.items():
        try:
            process = subprocess.run(
                command, capture_output=True, text=True, check=True, env=build_environment()
            )
        except OSError, subprocess.CalledProcessError:
            print(f"{name} is not installed for {command[0]}.", file=sys.stderr)
        else:
            versions[name] = process.stdout.strip()
    return versions


@contextmanager
def stage_case(case: Case) -> Iterator[Path]:
    """Write `case` to a temporary directory and yield its path."""
    with TemporaryDirectory() as name:
        case.write(Path(name))
        yield Path(name)


def _report_failure(stderr: str) -> Measurement:
    """Return the record of a failed process. `stderr` ends in "n/a" for an unsupported model."""
    if stderr.strip().endswith("n/a"):
        return Measurement(absent="n/a")
    print(stderr, file=sys.stderr)
    return Measurement(absent="failed")


def _run_measurement(
    command: list[str], directory: Path, timeout: float, variables: dict[str, str]
) -> Measurement:
    """Run `command` on the case in `directory`. `timeout` starts when the child prints "ready"."""
    with (
        (directory / "errors.txt").open("w") as stderr,
        subprocess.Popen(
            [*command, directory],
            cwd=ROOT,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as child,
    ):
        try:
            child.stdout.readline()
            child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return Measurement(seconds=timeout, capped=True)
        finally:
            child.kill()
    if child.returncode:
        return _report_failure((directory / "errors.txt").read_text())
    return Measurement(**json.loads((directory / "result.json").read_text()))


def time_process(command: list[str], repeats: int, **variables: str) -> Measurement:
    """Return the minimum wall-clock time of `repeats` runs of `command`, on one thread."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        process = subprocess.run(
            command, cwd=ROOT, env=build_environment() | variables, capture_output=True, text=True
        )
        times.append(time.perf_counter() - start_time)
        if process.returncode:
            return _report_failure(process.stderr)
    return Measurement(seconds=min(times))


@dataclass(frozen=True)
class BenchmarkRunner:
    """Runs measurements with one peer interpreter, seed and timeout."""

    python: str
    versions: dict[str, str | None]
    seed: int
    timeout: float

    @property
    def rng(self) -> np.random.Generator:
        """A new generator, so that a row's data do not depend on which other rows are run."""
        return np.random.default_rng(self.seed)

    def measure_convlab(
        self, task: str, directory: Path, all_cores: bool = False, worker: str = "convlab_worker"
    ) -> Measurement:
        """Measure convlab on `task` of the module `worker`, for the case in `directory`."""
        command = [sys.executable, "-m", f"experiments.speed.{worker}", task]
        return _run_measurement(
            command, directory, CONVLAB_TIMEOUT_SECONDS, build_environment(all_cores)
        )

    def measure_peer(
        self,
        name: str,
        task: str,
        directory: Path,
        timeout_multiplier: float = TIMEOUT_MULTIPLIER,
        worker: str = "peer_worker",
    ) -> Measurement:
        """Measure the Python package `name` on `task`, for the case in `directory`."""
        if not self.versions[name]:
            return Measurement(absent="missing")
        command = [self.python, "-m", f"experiments.speed.{worker}", name, task]
        timeout = self.timeout * timeout_multiplier
        return _run_measurement(command, directory, timeout, build_environment())

    def measure_r_call(
        self,
        package: str,
        call: str,
        directory: Path,
        timeout_multiplier: float = TIMEOUT_MULTIPLIER,
        setup: str = "NULL",
    ) -> Measurement:
        """Measure the R code `call` after `setup`. Both can use the case's `data` and `formula`."""
        if not self.versions[package]:
            return Measurement(absent="missing")
        command = ["Rscript", str(Path(__file__).with_name("peer.R")), package, setup, call]
        timeout = self.timeout * timeout_multiplier
        return _run_measurement(command, directory, timeout, build_environment())
