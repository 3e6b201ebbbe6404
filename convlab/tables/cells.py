"""Type inference for a text column: numbers, booleans, dates, text or categories."""

import unicodedata

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from convlab.tables.dates import COMPACT_DATE, InvalidDateError, has_date_syntax, parse_dates
from convlab.tables.missing import mask_placeholders
from convlab.tables.numbers import MAX_EXACT_DIGITS, DecimalContext, parse_numbers
from convlab.tables.request import ReadRequest
from convlab.tables.strings import (
    SAMPLE_SIZE,
    TextColumn,
    all_match,
    any_true,
    get_first_bytes,
    get_lengths,
    has_only_digits,
    map_non_ascii,
    mask_cells,
    match_cells,
)

_ASCII_SPACES = str.maketrans("\u00a0\u202f", "  ")
_PLAIN_NUMBER = r"-?\d+([.,]\d+)?"
_ROUNDED_IDENTIFIER = r"\d[.,]\d{4,}E\+1[1-5]|\d([.,]\d+)?[eE]\+(1[6-9]|[2-9]\d)"
"""Excel's notation for 12 or more digits, or any number too large for a double to hold exactly."""


def parse_column(column: TextColumn, context: DecimalContext, request: ReadRequest) -> pd.Series:
    """Convert a text column to booleans, dates or numbers, or else to normalized text.

    Parameters
    ----------
    column
        The column to convert.
    context
        The evidence for the file's decimal mark.
    request
        Provides `date_order`, and whether a formula uses the column.

    Returns
    -------
    pandas.Series
        One value for each cell.

    Raises
    ------
    ConvlabError
        If a cell is invalid or ambiguous for the type of the other cells.
    """
    text = column.text
    if text.null_count < len(text) and all_match(text, "(?i)true|false"):
        flags = pc.equal(pc.utf8_lower(text), "true").to_pandas()
        return flags.astype("boolean" if text.null_count else bool)
    if (dates := parse_date_column(column, request)) is not None:
        return dates
    numbers = parse_numbers(column, context)
    return parse_text(text) if numbers is None else numbers


def parse_text(text: pa.Array) -> pd.Series:
    """Return `text` as strings in which visually identical values are equal."""
    return _normalize_text(text).to_pandas()


def parse_labels(column: TextColumn) -> pd.Series:
    """Return `column` as a categorical, sorted numerically if possible and otherwise as in R."""
    encoded = column.text.dictionary_encode()
    if any_true(is_rounded := match_cells(encoded.dictionary, _ROUNDED_IDENTIFIER)):
        raise column.build_error(
            is_rounded.take(encoded.indices),
            "is an identifier that was rounded to a floating-point number, which can merge "
            "groups. Export the column as text.",
        )
    labels = _normalize_text(mask_cells(encoded.dictionary, pc.equal(encoded.dictionary, "")))
    numbers = mask_placeholders(labels)
    if numbers.null_count < len(numbers) and all_match(numbers, r"[+-]?\d+([.,]\d+)?"):
        labels = numbers
        if all_match(labels, r"[+-]?\d+([.,]0)?"):
            # Programs write 308 as 308.0 in a column that has a missing value.
            labels = pc.replace_substring_regex(labels, r"[.,]0$", "")
        levels = labels.unique().drop_null()
        keys = [pc.replace_substring(levels, ",", ".").cast(pa.float64()), levels]
    else:
        levels = labels.unique().drop_null()
        keys = [pc.utf8_lower(levels), pc.utf8_swapcase(levels)]
    key_table = pa.table(keys, names=["primary", "secondary"])
    sort_keys = [(name, "ascending") for name in key_table.column_names]
    levels = levels.take(pc.sort_indices(key_table, sort_keys=sort_keys))
    codes = pc.index_in(labels, levels).take(encoded.indices).fill_null(-1)
    return pd.Series(pd.Categorical.from_codes(codes.to_numpy(), pd.Index(levels.to_pandas())))


def is_identifier_column(text: pa.Array) -> bool:
    """Return whether `text` is all digits, with leading zeros or more than a double can hold."""
    if not has_only_digits(text):
        return False
    lengths = get_lengths(text := text.drop_null())
    has_leading_zero = (get_first_bytes(text) == ord("0")) & (lengths > 1)
    return bool((has_leading_zero | (lengths > MAX_EXACT_DIGITS)).any())


def parse_date_column(column: TextColumn, request: ReadRequest) -> pd.Series | None:
    """Return `column` as timestamps, or None if it does not hold dates."""
    text, is_variable = column.text, column.name in request.variables
    sample = mask_placeholders(text.drop_null()[:SAMPLE_SIZE]).unique().drop_null()
    is_compact = request.date_order == "ymd" and len(sample) > 0 and all_match(sample, COMPACT_DATE)
    candidates = sample.filter(pc.invert(match_cells(sample, _PLAIN_NUMBER)))
    if not (is_compact or any(map(has_date_syntax, candidates.to_pylist()))):
        return None
    text = mask_placeholders(text)
    if is_compact:
        if not all_match(text, COMPACT_DATE):
            return None
        text = pc.replace_substring_regex(text, COMPACT_DATE, r"\1-\2-\3")
    encoded = text.dictionary_encode()
    try:
        dates = parse_dates(encoded.dictionary.to_pylist(), request.date_order)
    except InvalidDateError as error:
        if not is_variable:
            return None  # the error recurs if a formula uses the text as a predictor
        advice = f"If the column holds categories, write factor({column.name})."
        invalid = pa.array(error.invalid).take(encoded.indices)
        raise column.build_error(invalid, f"{error} {advice}") from None
    return None if dates is None else pa.array(dates).take(encoded.indices).to_pandas()


def _normalize_text(text: pa.Array) -> pa.Array:
    """Compose accents (NFC) and replace no-break spaces with ASCII spaces."""
    return map_non_ascii(
        text, lambda cell: unicodedata.normalize("NFC", cell).translate(_ASCII_SPACES)
    )
