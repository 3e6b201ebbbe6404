"""Rejection of predictors whose values denote dates or quantities but would not be fitted as such.

The checks apply to the columns of a table, so they are the same for every file format.
"""

import re

import numpy as np

from convlab.errors import ConvlabError
from convlab.formula.columns import MISSING_WORDS, Column
from convlab.formula.factors import Factor, format_label
from convlab.formula.syntax import Node
from convlab.tables.dates import COMPACT_DATE, InvalidDateError, has_date_syntax, parse_dates

_NUMBER = r"[-+−]?[\d.,]*\d"
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_YEAR = r"(19|20)\d\d"
_MONTH_NUMBER = r"(0?[1-9]|1[0-2])"
_CLOCK_TIME = r"\+?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?( ?[ap]m)?"
_QUANTITY_PATTERNS = {
    "dates without a day or a year": (
        rf"{_MONTH}[-/, ]*'?({_YEAR}|\d\d?)|({_YEAR}|\d\d?)[-/. ]*{_MONTH}"
        rf"|{_YEAR}[-/m]{_MONTH_NUMBER}|{_MONTH_NUMBER}[-/]{_YEAR}"
    ),
    "dates with month names that are not English": r"\d\d?[-. ]+[^\W\d_]{3,9}[-. ]+\d\d",
    "durations or times of day": rf"-?\d+ days?(,? {_CLOCK_TIME})?|-?{_CLOCK_TIME}",
    "percentages": rf"{_NUMBER}\s?[%‰]",
    "amounts of money": rf"-?[$€£¥]\s?{_NUMBER}|{_NUMBER}\s?[$€£¥]",
}
"""Text that a spreadsheet or a typed format stores as a number, a date or a duration."""
_NUMBER_FUNCTIONS = ("as.numeric", "I")
"""The functions with which a formula states that YYYYMMDD values are plain numbers."""


def check_not_compact_dates(column: Column, name: str, predictor: Node) -> None:
    """Raise `ConvlabError` if every value of `column`, which `predictor` uses, is a YYYYMMDD."""
    if any(node.function in _NUMBER_FUNCTIONS for node in predictor.iterate_nodes()):
        return
    if isinstance(column, Factor):
        is_compact = column.source == "text" and all(map(_is_compact_date, column.levels))
    else:
        # The first value excludes almost every column without a sort.
        is_compact = _is_compact_date(column[0]) and all(map(_is_compact_date, np.unique(column)))
    if is_compact:
        raise ConvlabError(
            f"Every value of '{name}' could be a date written as YYYYMMDD. If they are dates, give "
            "the date_order option ymd to read a file, or convert a data frame's column with "
            f"pandas.to_datetime. Otherwise write as.numeric({name}) or factor({name})."
        )


def check_levels_are_categories(factor: Factor, name: str) -> None:
    """Raise `ConvlabError` if all levels of column `name` are dates or quantities of one kind.

    A declared factor is accepted unless it is unordered and holds complete dates, because
    Arrow's dictionary encoding turns a column of text into such a factor.
    """
    levels = [
        text for level in factor.levels if (text := level.strip()).casefold() not in MISSING_WORDS
    ]
    if not levels:
        return
    if factor.source == "text":
        for description, pattern in _QUANTITY_PATTERNS.items():
            if all(re.fullmatch(pattern, level, re.IGNORECASE) for level in levels):
                raise ConvlabError(
                    f"'{name}' holds {description} as text, such as '{levels[0]}'. Write them as "
                    f"plain numbers or YYYY-MM-DD dates, or write factor({name}) for a level each."
                )
    elif not factor.ordered and _are_dates(levels):
        raise ConvlabError(
            f"'{name}' is a categorical or dictionary-encoded column of dates, such as "
            f"'{levels[0]}'. Store it as dates or plain text to fit days, or write factor({name})."
        )


def _is_compact_date(value: object) -> bool:
    return re.fullmatch(COMPACT_DATE, format_label(value)) is not None


def _are_dates(levels: list[str]) -> bool:
    try:
        return has_date_syntax(levels[0]) and parse_dates(levels) is not None
    except InvalidDateError:  # dates in an ambiguous order, or with an invalid one
        return True
