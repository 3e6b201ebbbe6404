"""Recognition and parsing of dates in text."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from convlab.arrays import Mask

DATE_ORDERS = ("dmy", "mdy", "ymd")
COMPACT_DATE = r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(?:\.0)?"
"""YYYYMMDD, which is also a number. Programs append .0 in a column that has a missing value."""

_DATE = re.compile(
    r"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?
    (?P<first>\d{4}|\d{1,2}|[^\W\d_]{3,9})(?:st|nd|rd|th)?(?:[-/.,\s年]+|(?<=\d)(?=[a-z]))
    (?P<second>\d{1,2}|[^\W\d_]{3,9})(?:st|nd|rd|th)?(?:[-/.,\s月]+|(?<=[a-z])(?=\d))
    (?P<third>\d{4}|\d{1,2})[.日]?
    (?:[T:,\s]+(?P<time>\d{1,2}:\d\d.*))?""",
    re.VERBOSE | re.IGNORECASE,
)
_UNAMBIGUOUS_FORMATS = (
    "%Y %m %d",
    *("%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y"),
    *("%Y %B %d", "%d %B %Y", "%B %d %Y", "%d %B %y", "%B %d %y"),
)
_FORMATS_BY_ORDER = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
_FOUR_DIGIT_YEAR = r"\b(?:19|20)\d\d\b"
_MAX_TWO_DIGIT_YEAR_RANGE = np.timedelta64(50 * 366, "D")
"""Two-digit years map to 1969–2068. A wider range than this suggests that they wrapped around."""
_ORDER_ADVICE = (
    "Give the date_order option (dmy, mdy or ymd) to read a file, convert a data frame's column "
    "with pandas.to_datetime, or write dates as YYYY-MM-DD."
)


class InvalidDateError(ValueError):
    """A column of dates has values, marked by `invalid`, that have no unique interpretation."""

    def __init__(self, invalid: Mask, reason: str) -> None:
        super().__init__(reason)
        self.invalid = invalid


def has_date_syntax(value: str) -> bool:
    """Return whether `value` has three date fields, which need not form a valid date."""
    return _DATE.fullmatch(value) is not None


def parse_dates(values: Sequence[str], order: str | None = None) -> np.ndarray | None:
    """Parse the distinct values of a text column as dates, with optional times.

    Parameters
    ----------
    values
        The column's distinct values, without missing ones.
    order
        The field order of dates such as 01/02/2021. If None, it is the only order under which
        all `values` are valid.

    Returns
    -------
    numpy.ndarray or None
        A `datetime64` in UTC for each value, or None if fewer than half of them are dates.

    Raises
    ------
    InvalidDateError
        If most `values` are dates and one is not, or if the order or century is ambiguous.
    """
    matches = [_DATE.fullmatch(value.strip()) for value in values]
    if not matches or 2 * matches.count(None) > len(matches):
        return None
    fields = pd.Index(
        [" ".join(match.group("first", "second", "third")) if match else "" for match in matches]
    ).str.replace(r"(?i)\bsept\b", "sep", regex=True)
    unambiguous = _parse_fields(fields, _UNAMBIGUOUS_FORMATS)
    candidates = {
        name: np.where(np.isnat(unambiguous), _parse_fields(fields, formats), unambiguous)
        for name, formats in _FORMATS_BY_ORDER.items()
    }
    has_full_year = np.asarray(fields.str.contains(_FOUR_DIGIT_YEAR))
    is_valid = np.any([~np.isnat(dates) for dates in candidates.values()], axis=0)
    # Month names in another language must be an error, not the levels of a factor.
    has_month_name = np.asarray(fields.str.fullmatch(r"\d\d? \D+ \d{4}"))
    if 2 * np.count_nonzero(is_valid | (has_full_year & has_month_name)) < len(values):
        return None

    dates = candidates[order or min(candidates, key=lambda name: np.isnat(candidates[name]).sum())]
    timestamps = dates + _parse_times([match["time"] if match else None for match in matches])
    if (invalid := np.isnat(timestamps)).any():
        in_order = f" in {order} order" if order else " in the format of the other values"
        raise InvalidDateError(invalid, f"is not a date{in_order}. Correct it or leave it empty.")
    if order is None:
        _check_order_is_unique(dates, candidates, ~np.isnat(unambiguous))
    if not has_full_year.any() and np.ptp(dates) > _MAX_TWO_DIGIT_YEAR_RANGE:
        raise InvalidDateError(
            dates == dates.max(), "has an ambiguous century. Write years with four digits."
        )
    return timestamps


def _check_order_is_unique(
    dates: np.ndarray, candidates: dict[str, np.ndarray], is_unambiguous: Mask
) -> None:
    """Raise `InvalidDateError` if another field order gives valid dates other than `dates`."""
    if is_unambiguous.any() and not is_unambiguous.all():
        # A spreadsheet in the wrong locale converts 01/03 with day and month swapped, and
        # leaves 13/03 as text.
        raise InvalidDateError(
            ~is_unambiguous,
            f"is in another format than the other dates, whose day and month may have been "
            f"swapped. {_ORDER_ADVICE}",
        )
    for alternative in candidates.values():
        if np.isnat(alternative).any() or (alternative == dates).all():
            continue
        differs = alternative != dates
        first, second = (each[differs][0].astype("datetime64[D]") for each in (dates, alternative))
        raise InvalidDateError(differs, f"could be {first} or {second}. {_ORDER_ADVICE}")


def _parse_fields(fields: pd.Index, formats: Sequence[str]) -> np.ndarray:
    """Parse each of `fields` with the first of `formats` that accepts it, or return NaT for it."""
    codes, distinct = fields.factorize()
    dates = np.full(len(distinct), np.datetime64("NaT", "us"))
    for date_format in formats:
        pending = np.isnat(dates)
        dates[pending] = pd.to_datetime(distinct[pending], format=date_format, errors="coerce")
    return dates[codes]


def _parse_times(times: list[str | None]) -> np.ndarray:
    """Return each time of day as a duration since midnight UTC, or NaT if it is invalid."""
    codes, distinct = pd.Index([time or "00:00" for time in times]).factorize()
    timestamps = [f"1970-01-01 {time}" for time in distinct]
    parsed = pd.to_datetime(timestamps, format="mixed", utc=True, errors="coerce")
    return parsed.to_numpy("datetime64[us]").view("timedelta64[us]")[codes]
