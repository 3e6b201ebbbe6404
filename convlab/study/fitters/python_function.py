"""A user's Python function as a fitter."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from convlab.errors import ConvlabError
from convlab.models.model import Model
from convlab.study.fitters.base import ExternalFitter, call_with_warnings
from convlab.study.fitters.r_session import RSessionPool
from convlab.study.fitters.result import FitterResult, build_result
from convlab.study.sample import Sample


@dataclass(frozen=True)
class PythonFunction(ExternalFitter):
    """Calls `function(data, **arguments)`, which returns a mapping of estimates.

    A function with a parameter `formula` also receives the model's formula. One with a parameter
    `start` can be restarted: it then receives the mapping that it returned.
    """

    function: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)

    arithmetic = "function"

    def __post_init__(self) -> None:
        if not callable(self.function) or not isinstance(self.arguments, dict):
            raise ConvlabError("A fitter's `function` must be callable, and `arguments` a table.")
        try:
            self._signature.bind(None, **self._build_arguments("", None))
        except TypeError as error:
            raise ConvlabError(f"The fitter {self.name} cannot be called: {error}.") from None

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "function")

    @property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function, annotation_format=Format.STRING)

    def _build_arguments(self, formula: str, start: Any) -> dict[str, Any]:
        optional, parameters = {"formula": formula, "start": start}, self._signature.parameters
        return {name: optional[name] for name in optional if name in parameters} | self.arguments

    def fit(
        self, model: Model, sample: Sample, sessions: RSessionPool, restart_state: Any = None
    ) -> FitterResult:
        table, formula = sample.build_table(model.design.formula)
        arguments = self._build_arguments(formula, restart_state)
        report, raised, seconds = call_with_warnings(lambda: self.function(table, **arguments))
        if not isinstance(report, Mapping):
            raise ConvlabError(
                f"The fitter {self.name} must return a mapping, not {type(report).__name__}."
            )
        messages = report.get("warnings") or []
        messages = [messages] if isinstance(messages, str) else list(messages)
        can_restart = "start" in arguments and "start" not in self.arguments
        return build_result(
            model,
            {**report, "warnings": messages + raised},
            seconds,
            restart_state=report if can_restart else None,
        )

    def write_script(self, model: Model, sample: Sample, sessions: RSessionPool) -> dict[str, str]:
        table, formula = sample.build_table(model.design.formula)
        arguments = self._build_arguments(formula, None)
        files, import_statement = copy_definition(self.function)
        lines = [
            "# Run in this directory: python reproduce.py",
            f"import pandas as pd\n\n{import_statement}\n",
            *format_table_reader(table),
            f"print({self.name}(data, **{arguments!r}))\n",
        ]
        return files | {"reproduce.py": "\n".join(lines), "data.csv": table.to_csv(index=False)}


def copy_definition(definition: Any) -> tuple[dict[str, str], str]:
    """Return the source file of a user's function or class, and the statement that imports it."""
    try:
        if definition.__module__ == "__main__" or not definition.__qualname__.isidentifier():
            raise TypeError
        source = inspect.getsource(inspect.getmodule(definition))  # type: ignore[arg-type]
    except OSError, TypeError, AttributeError:
        raise ConvlabError(
            f"A reproduction needs {definition!r} to be defined at the top level of a module file."
        ) from None
    return {"fitter.py": source}, f"from fitter import {definition.__name__}"


def format_table_reader(table: pd.DataFrame) -> list[str]:
    """Return the Python statements that read `table` from data.csv, with its types and levels."""
    text_columns = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    lines = [
        f'data = pd.read_csv("data.csv", dtype={dict.fromkeys(text_columns, "str")!r}, '
        'keep_default_na=False, na_values="")'
    ]
    for name, column in table.select_dtypes("category").items():
        levels = column.cat.categories.astype(str).tolist()
        lines.append(
            f"data[{name!r}] = pd.Categorical(data[{name!r}], {levels!r}, {column.cat.ordered})"
        )
    return lines
