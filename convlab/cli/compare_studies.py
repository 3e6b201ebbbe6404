"""`convlab compare-studies`."""

from pathlib import Path
from typing import Annotated

from convlab.cli.exit_codes import ExitCode
from convlab.cli.options import JSON
from convlab.cli.shared import print_json, suspend_garbage_collection


def compare_studies(
    first: Path,
    second: Path,
    /,
    *,
    bad: str | None = None,
    tolerance: float | None = None,
    json: Annotated[bool, JSON] = False,
) -> int:
    """Compare two studies of the same data sets, fit by fit.

    The exit code is 1 if significantly more fits are bad or fail in the second study.

    Parameters
    ----------
    first
        The output directory of the reference study, or its fits.csv.
    second
        That of the study to compare with it.
    bad
        The error measure: distance, relative_error, fixef_error, se_error or consensus. The
        default is the first study's.
    tolerance
        The error above which a fit is bad.
    """
    with suspend_garbage_collection():
        from convlab.api.compare_studies import compare

    comparison = compare(first, second, bad=bad, tolerance=tolerance)
    if json:
        print_json(comparison.to_dict())
    else:
        print(comparison)
    return ExitCode.OK if comparison.ok else ExitCode.NOT_OK
