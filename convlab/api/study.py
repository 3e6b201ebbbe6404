"""Running a study, and reproducing one of its fits."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from convlab.errors import ConvlabError, emit_convergence_warning, translate_memory_error
from convlab.output import write_atomically
from convlab.report.progress import show_progress
from convlab.study.faults import RETRYABLE_OUTCOMES
from convlab.study.reproduction import build_reproduction, draw_row_table
from convlab.study.runner import open_study
from convlab.study.settings import StudySource, read_study

QUICK_REPLICATES = 3


@translate_memory_error("this study")
def run(
    study: StudySource,
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    replicates: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    report: bool = True,
) -> pd.DataFrame:
    """Run or resume a study, and return its fits.

    Parameters
    ----------
    study
        A TOML file, the name of a built-in study, or a mapping with a study file's keys.
    out
        The output directory. It must be absent, be empty, or contain this study.
    quick
        Run only the first three replicates.
    replicates
        Overrides the study's replicate count.
    workers
        The maximum number of worker processes. The default is one for each core.
    scheduler
        The address of a Dask scheduler, to run on its cluster.
    report
        Whether to write the report, tables and figures as well as the fits.

    Returns
    -------
    pandas.DataFrame
        One row per fit, with the columns of fits.csv.

    Raises
    ------
    ConvlabError
        If the study is invalid or too large for memory, or `out` cannot be used.

    Warns
    -----
    ConvergenceWarning
        If any fit has the outcome `fault` or `crash`. Calling `run` again retries those fits.
    """
    settings, base_directory = read_study(study, replicates)
    if quick and settings.replicates > QUICK_REPLICATES:
        settings = msgspec.structs.replace(settings, replicates=QUICK_REPLICATES)
    with open_study(settings, base_directory, Path(out), workers, scheduler) as session:
        if report:  # a conflict with the user's files is reported before any fit runs
            from convlab.report.study import check_report_directory, write_report

            check_report_directory(Path(out))
        fits = session.run_pending_fits(partial(_show_progress, settings.title))
        if len(errors := select_retryable_fits(fits)["error"]):
            emit_convergence_warning(
                f"{len(errors)} of {len(fits)} fits have no result because of a fault of the "
                "environment or of convlab. Run the study again to retry them. The first error: "
                f"{errors.iloc[0]}"
            )
        if report:
            record = session.record
            description = {"replicates": int(fits["rep"].max()), **record["settings"]}
            description["bad"] = record["bad"]
            description["versions"] = record["versions"]
            write_report(fits, Path(out), settings.title, description)
    return fits


@translate_memory_error("this data set")
def draw_data(study: StudySource, row: Any) -> pd.DataFrame:
    """Return the data set that one fit of a study was made on.

    Parameters
    ----------
    study
        The study, as it was given to `run`.
    row
        One row of its fits, or a mapping with `model`, `size`, `rep` and each condition.

    Returns
    -------
    pandas.DataFrame
        The rows in the order drawn. `attrs["formula"]` is the formula that fits them.

    Raises
    ------
    ConvlabError
        If the row is not from this study, or the study no longer gives the row's deviance.
    """
    return draw_row_table(*read_study(study), _convert_row(row))


@translate_memory_error("this reproduction")
def write_reproduction(study: StudySource, row: Any, out: str | os.PathLike[str]) -> Path:
    """Write the data and a script that repeat one fit, for a bug report.

    The script for another package needs only that package.

    Parameters
    ----------
    study
        The study, as it was given to `run`.
    row
        One row of its fits.
    out
        The output directory, which must be absent or empty.

    Returns
    -------
    pathlib.Path
        The script, reproduce.R or reproduce.py, which is run in its own directory.

    Raises
    ------
    ConvlabError
        If the row is not from this study, or `out` is not empty.
    """
    directory = Path(out)
    if directory.is_file() or any(directory.glob("*")):
        raise ConvlabError(f"{directory} is not an empty directory. Nothing was written.")
    files = build_reproduction(*read_study(study), _convert_row(row))
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_atomically(directory / name, text.encode())
    return next(directory.glob("reproduce.*"))


def _convert_row(row: Any) -> dict[str, Any]:
    if isinstance(row, pd.DataFrame) and len(row) == 1:
        row = row.iloc[0]
    if not isinstance(row, Mapping | pd.Series):
        raise ConvlabError("`row` is one row of a study's fits, such as fits.iloc[0].")
    return {str(name): value for name, value in row.items()}


def select_retryable_fits(fits: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `fits` that resuming the study would run again."""
    return fits[fits["outcome"].isin(RETRYABLE_OUTCOMES)]


@contextmanager
def _show_progress(title: str, total_count: int, done_count: int) -> Iterator[Callable[[], None]]:
    if done_count:
        print(f"{done_count} of {total_count} fits already done", flush=True)
    with show_progress(title, total_count, done_count) as advance_progress:
        yield advance_progress
