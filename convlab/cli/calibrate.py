"""`convlab calibrate`."""

from pathlib import Path
from typing import Annotated, Literal

from convlab.cli.exit_codes import ExitCode
from convlab.cli.options import JSON, FileOptions, Repeated
from convlab.cli.shared import print_json, suspend_garbage_collection
from convlab.errors import ConvlabError

_DEFAULT_FILE_OPTIONS = FileOptions()
_ErrorMeasure = Literal["distance", "relative_error", "fixef_error", "se_error", "consensus"]


def calibrate(
    fits: list[Path],
    /,
    *,
    bad: _ErrorMeasure | None = None,
    tolerance: float | None = None,
    miss_rate: float = 0.05,
    rule: Repeated = (),
    only: Repeated = (),
    panel: Repeated = (),
    leave_out: Repeated = (),
    file_options: FileOptions = _DEFAULT_FILE_OPTIONS,
    out: Path | None = None,
    json: Annotated[bool, JSON] = False,
) -> int:
    """Find where warning thresholds should be, and test them on held-out replicates.

    Parameters
    ----------
    fits
        A study's directory, or a file with a row for each fit. Give several to pool them.
    bad
        The error that makes a fit bad. The default is the study's own definition.
    tolerance
        The error above which a fit is bad: a proportion, or standard errors for distance. The
        default is the study's own, or else 0.01.
    miss_rate
        The proportion of bad fits that a threshold may miss.
    rule
        Your own rule or statistic, such as "max_gradient / rows > 1e-6". Repeat it for more.
    only
        Keep some fits, as COLUMN=VALUE, such as arithmetic=sequential. Repeat it for more.
    panel
        An optimizer that takes part in the consensus. Repeat it for each.
    leave_out
        A column whose values are left out in turn, to test how a threshold transfers to them.
        Repeat it for more. The default is model and study.
    out
        The output directory. The default is calibration/ in a study's directory, and in the current
        one NAME-calibration/ for a file or pooled-calibration/ for several sources. Files that
        convlab did not write are never replaced.
    """
    with suspend_garbage_collection():
        from convlab.api.calibrate import calibrate as calibrate_fits
        from convlab.report.calibration import check_calibration_directory

    values_by_column: dict[str, list[str]] = {}
    for condition in only:
        column, separator, value = condition.partition("=")
        if not separator:
            raise ConvlabError(
                f"--only takes COLUMN=VALUE, such as optimizer=bobyqa, not {condition!r}."
            )
        values_by_column.setdefault(column.strip(), []).append(value.strip())
    output_directory = out or _choose_output_directory(fits)
    check_calibration_directory(output_directory)
    calibration = calibrate_fits(
        fits,
        bad=bad,
        tolerance=tolerance,
        miss_rate=miss_rate,
        rules={expression: expression for expression in rule},
        only=values_by_column,
        panel=panel or None,
        leave_out=leave_out or None,
        **file_options.get_reading_keywords(),
    )
    calibration.write(output_directory)
    if json:
        print_json(calibration.to_dict())
    else:
        page_path = output_directory / "calibration.html"
        print(f"{calibration}\nBreakdowns, figures and ROC curves: {page_path}")
    return ExitCode.OK


def _choose_output_directory(sources: list[Path]) -> Path:
    if len(sources) > 1:
        return Path("pooled-calibration")
    source = sources[0].expanduser()
    return source / "calibration" if source.is_dir() else Path(f"{source.stem}-calibration")
