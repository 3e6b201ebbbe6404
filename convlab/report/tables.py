"""Rounding and alignment of tables, shared by the text and HTML output."""

import math
import re
from collections.abc import Iterable

import pandas as pd
from rich.cells import cell_len

_NUMERIC_CELL = re.compile(r"(<|[-+ ])?(\d[\d.,]*(e[-+]\d+)?%?|inf)?( +[-+]?[\d.]+| +NaN)* *|NaN")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# Beyond these, scientific notation is narrower than fixed-point notation.
_MAX_DECIMALS, _MAX_FIXED_POINT_DIGITS = 6, 10
_MIN_P_VALUE = 1e-16  # about machine epsilon, below which a tail probability is not meaningful


def format_numbers(values: Iterable[float], digits: int = 4) -> list[str]:
    """Format `values` with equal decimals, so that the smallest has about `digits` digits.

    Scientific notation is used if fixed-point notation would be too wide. NaN becomes "".
    """
    values = list(values)
    exponents = [math.floor(math.log10(abs(x))) for x in values if x and math.isfinite(x)] or [0]
    smallest, largest = min(exponents), max(exponents)
    decimals = max(digits - 1 - max(smallest, largest - 2), 1 - smallest, 0)
    is_fixed_point = decimals <= _MAX_DECIMALS and decimals + largest < _MAX_FIXED_POINT_DIGITS
    format_spec = f".{decimals}f" if is_fixed_point else f".{digits - 1}e"
    return ["" if math.isnan(x) else f"{x + 0.0:{format_spec}}" for x in values]


def format_p_value(p_value: float) -> str:
    """Format `p_value` to four decimals, or in scientific notation below 0.001. NaN becomes ""."""
    if math.isnan(p_value):
        return ""
    if p_value < _MIN_P_VALUE:
        return f"<{_MIN_P_VALUE:g}"
    return f"{p_value:.4f}" if p_value >= 1e-3 else f"{p_value:.1e}"


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` as strings. Its index becomes columns, unless it is an unnamed range."""
    if not isinstance(table.index, pd.RangeIndex) or table.index.name:
        index_names = [name or "" for name in table.index.names]
        table = table.reset_index(names=index_names, allow_duplicates=True)
    columns = [_format_column(str(name), column) for name, column in table.items()]
    headings = [escape_control_characters(str(name)) for name in table.columns]
    return pd.DataFrame(list(zip(*columns, strict=True)), columns=headings, dtype=object)


def _format_column(name: str, column: pd.Series) -> list[str]:
    if pd.api.types.is_float_dtype(column):
        values = column.astype(float)
        return list(map(format_p_value, values)) if name == "p_value" else format_numbers(values)
    return ["" if pd.isna(cell) else escape_control_characters(str(cell)) for cell in column]


def is_numeric_text(cells: Iterable[str]) -> bool:
    """Return whether all `cells` are formatted numbers. Such a column is aligned on the right."""
    return all(map(_NUMERIC_CELL.fullmatch, cells))


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text` by escapes, so that no terminal executes them."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def format_table(table: pd.DataFrame) -> str:
    """Return `table` as lines of plain text, indented by one space and aligned by display width."""
    columns = []
    for heading, column in format_cells(table).items():
        cells = [str(heading), *column]
        width = max(map(cell_len, cells))
        align = str.rjust if is_numeric_text(column) else str.ljust
        columns.append([align(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    return "\n".join((" " + "  ".join(row)).rstrip() for row in zip(*columns, strict=True))
