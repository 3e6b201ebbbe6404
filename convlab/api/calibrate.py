"""Calibration of warning thresholds on a table of fits."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from convlab.errors import translate_memory_error
from convlab.report.calibration import build_calibration_page, format_calibration, write_calibration
from convlab.study import calibration
from convlab.study.calibration import DEFAULT_MISS_RATE, Rule


class Calibration(calibration.Calibration):
    """Thresholds for each statistic, with their error rates and those of the fixed rules."""

    @translate_memory_error("the calibration's report")
    def write(self, output_directory: str | Path) -> None:
        """Write calibration.html and calibration.json, with tables and figures.

        Parameters
        ----------
        output_directory
            The directory, which is created if necessary. An earlier calibration in it is
            replaced, and other files are kept.

        Raises
        ------
        ConvlabError
            If a file there has the name of an output and is not unmodified output of convlab.
            Nothing is written in that case.
        """
        write_calibration(self, Path(output_directory))

    def __str__(self) -> str:
        return format_calibration(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return build_calibration_page(self).render_fragment()


@translate_memory_error("the calibration of this table of fits")
def calibrate(
    fits: Any,
    *,
    bad: str | None = None,
    tolerance: float | None = None,
    miss_rate: float = DEFAULT_MISS_RATE,
    rules: Mapping[str, Rule] | None = None,
    only: Mapping[str, Any] | None = None,
    panel: Sequence[str] | None = None,
    leave_out: str | Sequence[str] | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    missing: str | Collection[str] | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
) -> Calibration:
    """Choose a warning threshold for each statistic, and test it on held-out replicates.

    Parameters
    ----------
    fits
        A study's directory, a file or a table, with a row for each fit; or a list of those,
        whose fits are pooled.
    bad
        The error measure that classifies a fit: "distance" (in standard errors), "relative_error",
        "fixef_error", "se_error" or "consensus". The default is the study's own definition.
    tolerance
        The error above which a fit is bad. The default is the study's own, or else 0.01.
    miss_rate
        The proportion of bad fits that a threshold may miss.
    rules
        Additional rules by name. Each is a function of the table, or an expression in its columns
        such as "max_gradient / rows". A numeric result is calibrated, with high values flagged; a
        boolean result is evaluated as it is.
    only
        Column values that select a subset of the fits, such as {"arithmetic": "sequential"}.
    panel
        The optimizers that form the consensus.
    leave_out
        The columns whose values are left out in turn, to test how a threshold transfers to them.
        The default is "model" and "study", where there are several.
    sheet, decimal, missing, encoding, date_order
        The options of `convlab.read_table`, if `fits` is a file.

    Returns
    -------
    Calibration
        The thresholds, error rates and ROC curves.

    Raises
    ------
    ConvlabError
        If `fits` cannot be read or lacks the required columns, or if an option is invalid.
    """
    return Calibration.of(
        fits,
        bad=bad,
        tolerance=tolerance,
        miss_rate=miss_rate,
        rules=rules,
        only=only,
        panel=panel,
        leave_out=leave_out,
        sheet=sheet,
        decimal=decimal,
        missing=missing,
        encoding=encoding,
        date_order=date_order,
    )
