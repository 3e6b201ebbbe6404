"""Drawing the data set of one row of fits.csv again, and a script that repeats its fit."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pandas as pd

from convlab.errors import ConvlabError
from convlab.models.model import Model
from convlab.study.fitters import ExternalFitter, RSessionPool
from convlab.study.fitters.python_function import copy_definition, format_table_reader
from convlab.study.plan import Plan, Treatment, make_plan
from convlab.study.sample import Sample
from convlab.study.settings import ModelSettings, Study
from convlab.version import __version__

_DEVIANCE_TOLERANCE = 1e-6
"""The relative difference in deviance above which a row is not from the data set drawn."""


class _LocatedFit(NamedTuple):
    sample: Sample
    settings: ModelSettings


def draw_row_table(study: Study, base_directory: Path, row: Mapping[str, Any]) -> pd.DataFrame:
    """Return the data set of `row`, with the formula that fits it in `attrs["formula"]`."""
    # The data do not depend on the fitters, so none of them needs to be installed.
    study = msgspec.structs.replace(study, optimizers=["newton"], arithmetics=["stable"])
    sample, settings = _locate_fit(make_plan(study, base_directory), row)
    table, formula = sample.build_table(settings.formula)
    table.attrs["formula"] = formula
    return table


def build_reproduction(
    study: Study, base_directory: Path, row: Mapping[str, Any]
) -> dict[str, str]:
    """Return the text of the files that repeat the fit of `row`, by file name."""
    plan = make_plan(study, base_directory)
    sample, settings = _locate_fit(plan, row)
    treatments = {
        f"{treatment.specification.label} ({treatment.arithmetic})": treatment
        for treatment in plan.treatments
        if treatment.model == settings
    }
    label = f"{_get_entry(row, 'optimizer')} ({_get_entry(row, 'arithmetic')})"
    treatment = list(treatments.values())[_find_index(list(treatments), label, "optimizer")]
    fitter, model = treatment.specification.optimizer, sample.build_model(settings)
    if isinstance(fitter, ExternalFitter):
        with RSessionPool() as sessions:
            files = fitter.write_script(model, sample, sessions)
    else:
        files = _write_optimizer_script(treatment, model, sample)
    script_name = next(name for name in files if name.startswith("reproduce."))
    files[script_name] = _describe_result(row, settings) + files[script_name]
    return files


def _get_entry(row: Mapping[str, Any], name: str) -> Any:
    if name not in row:
        raise ConvlabError(f"The row has no `{name}`. Give one row of the study's fits.")
    return row[name]


def _find_index(candidates: list[Any], value: Any, name: str) -> int:
    """Return the index of `value`, which may have been rounded or converted by a CSV reader."""
    for index, candidate in enumerate(candidates):
        are_numbers = all(map(pd.api.types.is_number, (candidate, value)))
        if str(candidate) == str(value) or (
            are_numbers and math.isclose(candidate, value, rel_tol=1e-14)
        ):
            return index
    raise ConvlabError(
        f"The study has no {name} {value}. It has: {', '.join(map(str, candidates))}."
    )


def _locate_fit(plan: Plan, row: Mapping[str, Any]) -> _LocatedFit:
    """Draw the data set of `row`, and verify that it gives the row's optimal deviance."""

    def select(candidates: list[Any], name: str) -> Any:
        return candidates[_find_index(candidates, _get_entry(row, name), name)]

    models = {model.label: model for model in plan.models}
    settings = models[select(list(models), "model")]
    condition = {
        name: select(list(dict.fromkeys(each[name] for each in plan.conditions)), name)
        for name in plan.conditions[0]
    }
    size, replicate = select(list(plan.sizes), "size"), int(_get_entry(row, "rep"))
    sample = plan.draw_sample(size, replicate, plan.conditions.index(condition))
    expected = row.get("optimum_deviance", row.get("deviance", math.nan) - row.get("gap", math.nan))
    if math.isfinite(expected):
        model = sample.build_model(settings)
        theta = [row.get(f"best_{name}", math.nan) for name in model.theta_names]
        deviance = model.deviance(theta) if all(map(math.isfinite, theta)) else math.nan
        if not math.isclose(deviance, expected, rel_tol=_DEVIANCE_TOLERANCE):
            raise ConvlabError(
                f"The row is not from this study: its optimum has the deviance {expected:.6f}, and "
                f"the data set drawn now gives {deviance:.6f}. Has `seed` or `data` changed?"
            )
    return _LocatedFit(sample, settings)


def _describe_result(row: Mapping[str, Any], settings: ModelSettings) -> str:
    """Return comment lines, valid in R and Python, with what the study recorded."""
    lines = [f"Model: {settings.formula!r}"]
    for name, value in row.items():
        is_listed = name in ("error", "engine_warning", "deviance", "optimum_deviance")
        is_listed |= name == "optimum_distance" or name.startswith(("theta_", "best_"))
        if is_listed and pd.notna(value):
            lines.append(f"{name}: {value}")
    # Python looks for an encoding declaration in the first two lines, so they hold no user text.
    header = f"# Recorded by convlab {__version__}.\n# best_* is θ at the best optimum known.\n"
    return header + "".join(f"#   {' '.join(line.split())}\n" for line in lines)


def _write_optimizer_script(treatment: Treatment, model: Model, sample: Sample) -> dict[str, str]:
    """Return the files that run one of convlab's optimizers, or the user's, on `sample`."""
    optimizer, formula = treatment.specification.optimizer, treatment.model.formula
    files: dict[str, str] = {}
    table, options = sample.attach_counts(treatment.model)
    if sample.response is not None:
        table, formula = sample.build_table(formula)
    optimizer_class = type(optimizer)
    if not optimizer_class.__module__.startswith("convlab."):
        files, import_statement = copy_definition(optimizer_class)
        if not is_dataclass(optimizer) and vars(optimizer):
            raise ConvlabError(
                f"A reproduction needs {optimizer_class.__name__} to be a dataclass."
            )
        expression = repr(optimizer) if is_dataclass(optimizer) else f"{optimizer_class.__name__}()"
    elif function := getattr(optimizer, "function", None):
        (files, import_statement), expression = copy_definition(function), function.__name__
    else:
        import_statement = f"from {optimizer_class.__module__} import {optimizer_class.__name__}"
        expression = repr(optimizer)
    imports = ["import pandas as pd\n", "import convlab"]
    imports += ["from convlab.models.fitting import run_optimizer", import_statement]
    deviance = "None"
    if treatment.arithmetic == "sequential":
        files["order.csv"] = pd.Series(sample.compute_row_order(model), name="row").to_csv(
            index=False
        )
        imports.append("from convlab.study.arithmetic import SequentialDeviance")
        deviance = 'SequentialDeviance(model, pd.read_csv("order.csv")["row"].to_numpy())'
    lines = [
        "# Run in this directory: python reproduce.py",
        *imports,
        "",
        *format_table_reader(table),
        f"model = convlab.Model({formula!r}, data, **{options!r})",
        f"run = run_optimizer(model, {expression}, deviance={deviance})",
        'print(run.outcome, f"deviance {run.estimate.deviance!r}", sep="\\n")',
        "print(convlab.diagnose(model, theta=run.estimate.theta).verdict)\n",
    ]
    return files | {"reproduce.py": "\n".join(lines), "data.csv": table.to_csv(index=False)}
