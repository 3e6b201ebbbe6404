"""`convlab agree`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from convlab.cli.exit_codes import ExitCode
from convlab.cli.options import (
    DEFAULT_MODEL,
    FORMULA,
    JSON,
    STARTS,
    TOLERANCE,
    ModelOptions,
    Repeated,
    drop_omitted_options,
)
from convlab.cli.shared import print_json, suspend_garbage_collection
from convlab.errors import ConvlabError


def agree(
    data: str,
    formula: Annotated[str | None, FORMULA] = None,
    /,
    *,
    model: ModelOptions = DEFAULT_MODEL,
    optimizer: Repeated = (),
    # These are None unless given, so that a suite can refuse them.
    tolerance: Annotated[float | None, TOLERANCE, Parameter(show_default=lambda _: "0.01")] = None,
    starts: Annotated[int | None, STARTS, Parameter(show_default=lambda _: "4")] = None,
    baseline: Path | None = None,
    update: bool = False,
    json: Annotated[bool, JSON] = False,
) -> int:
    """Report which optimizers reach the optimum, or compare a suite with its baseline.

    The exit code is 1 if a suite has regressed or has no baseline, and 2 for bad input.

    Parameters
    ----------
    data
        A data file or a bundled data set; or a suite's TOML file, with no formula.
    optimizer
        An optimizer to compare, or lme4, glmmTMB, nlme or statsmodels. Repeat it for more. The
        default is all of convlab's optimizers.
    baseline
        A suite's baseline file. The default is SUITE.baseline.json.
    update
        Record the suite's baseline from this run.
    """
    with suspend_garbage_collection():
        from convlab.api import agree as api

    settings = drop_omitted_options(
        optimizers=optimizer or None, tolerance=tolerance, starts=starts
    )
    result: api.Agreement | api.SuiteResult
    if formula is not None:
        if baseline or update:
            raise ConvlabError("--baseline and --update are for a suite file, with no formula.")
        result = api.agree(
            formula, model.read_data(data, formula), **settings, **model.get_model_keywords()
        )
    elif not data.lower().endswith(".toml"):
        raise ConvlabError(f"Give a formula after {data}, or a suite file that ends in .toml.")
    elif settings or model != DEFAULT_MODEL:
        raise ConvlabError(f"A suite's models, optimizers and settings belong in {data}.")
    else:
        result = api.run_suite(data, baseline=baseline, update=update)
    if json:
        print_json(result.to_dict())
    else:
        print(result)
    return ExitCode.NOT_OK if formula is None and not result.ok else ExitCode.OK
