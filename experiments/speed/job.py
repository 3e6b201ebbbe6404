"""The file format of a benchmark case, and the timing loop of a measurement process.

The peers' interpreter also imports this module, so it depends only on NumPy and pandas. A case is a
directory with one file of raw doubles per column, which R can read directly.
"""

import ctypes
import gc
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Workload = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    """A model and its data. Products and nested labels are precomputed, which favours the peers."""

    formula: str
    data: pd.DataFrame
    family: str = "gaussian"
    settings: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `convlab.fit`, such as `residual`."""

    @property
    def options(self) -> dict[str, Any]:
        """The family and link, as keyword arguments of a fit."""
        return {"family": self.family, "link": "log" if self.family == "gamma" else None}

    @property
    def draw_columns(self) -> list[str]:
        """The names of the columns that hold simulated responses."""
        return [name for name in self.data if name.startswith("draw")]

    def write(self, directory: Path) -> None:
        kinds = {}
        for name, column in self.data.items():
            if column.dtype == "category":
                kinds[name], column = "category", column.cat.codes
            elif column.dtype.kind in "if":
                kinds[name] = "integer" if column.dtype.kind == "i" else "number"
            else:
                kinds[name], column = "text", pd.factorize(column, sort=True)[0]
            np.asarray(column, float).tofile(directory / f"{name}.column")
        lines = [self.formula, self.family, " ".join(kinds), " ".join(kinds.values())]
        lines.append(json.dumps(self.settings))
        (directory / "case.txt").write_text("\n".join(lines) + "\n")

    @classmethod
    def read(cls, directory: Path) -> Case:
        formula, family, names, kinds, settings = (directory / "case.txt").read_text().splitlines()
        decoders = {
            "number": lambda values: values,
            "integer": lambda values: values.astype(int),
            "category": lambda values: pd.Categorical(values.astype(int)),
            "text": lambda values: [f"P{value:08.0f}" for value in values],
        }
        columns = {
            name: decoders[kind](np.fromfile(directory / f"{name}.column"))
            for name, kind in zip(names.split(), kinds.split(), strict=True)
        }
        return cls(formula, pd.DataFrame(columns), family, json.loads(settings))


def _read_memory_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_workload(
    directory: Path, prepare: Callable[[], Workload], describe: Callable[[Any], dict]
) -> None:
    """Write result.json: the minimum time, and the first call's peak memory and description.

    `prepare` runs untimed before each call, so that no cached result is reused. Calls repeat for 1
    s, or for 0.3 s once there are three. A call of under 0.1 s repeats for 2 s, because a shared
    machine can be slow for longer than a shorter window. peer.R follows the same rule.
    """
    workload, times = prepare(), []

    def time_call(workload: Workload) -> Any:
        start_time = time.perf_counter()
        result = workload()
        times.append(time.perf_counter() - start_time)
        return result

    def choose_window() -> float:
        return 2 if min(times) < 0.1 else 1 if len(times) < 3 else 0.3

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # so that reuse of freed memory counts towards the peak
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline_megabytes = _read_memory_megabytes("VmRSS")
    print("ready", flush=True)
    start_time, result = time.perf_counter(), time_call(workload)
    record = {"megabytes": _read_memory_megabytes("VmHWM") - baseline_megabytes} | describe(result)
    del result
    while time.perf_counter() - start_time < choose_window():
        time_call(prepare())
    (directory / "result.json").write_text(json.dumps({"seconds": min(times)} | record))
