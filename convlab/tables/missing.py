"""The spellings of missing values."""

from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from convlab.tables.strings import get_bytes, get_lengths, mask_cells, match_cells

DEFAULT_MISSING = (
    "",
    ".",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "-nan",
    "NULL",
    "null",
)
_PLACEHOLDER = (
    r"(?i)-+|–|—|\?|\.|#?n[./]?a\.?|<NA>|nan|null|missing|\\N|#(div/0|num|value|ref|null)!"
)
"""Missing among numbers or dates only. In text these can be levels: "+" and "-", "Na" and "K"."""


def normalize_spellings(missing: Any) -> tuple[str, ...] | None:
    """Return the `missing` option, which is one value or several, as trimmed strings."""
    if missing is None:
        return None
    values = missing if pd.api.types.is_list_like(missing) else [missing]
    return tuple(str(value).strip() for value in values)


def get_missing_spellings(spellings: tuple[str, ...] | None) -> tuple[str, ...]:
    """Return the cells that are missing in any column, given the `missing` option."""
    return DEFAULT_MISSING if spellings is None else ("", *spellings)


def mask_missing_text(text: pa.Array, spellings: tuple[str, ...] | None) -> pa.Array:
    """Replace empty cells and `spellings` (by default `DEFAULT_MISSING`) with null."""
    # Bounds on the cells' lengths and bytes exclude most spellings from a column of numbers.
    min_length, content = get_lengths(text).min(initial=2**31 - 1), get_bytes(text)
    byte_range = range(content.min(initial=255), int(content.max(initial=0)) + 1)
    candidates = [
        spelling
        for spelling in map(str.encode, get_missing_spellings(spellings))
        if len(spelling) >= min_length and all(byte in byte_range for byte in spelling)
    ]
    if not candidates:
        return text
    return mask_cells(text, pc.is_in(text, pa.array(candidates, text.type)))


def mask_placeholders(text: pa.Array) -> pa.Array:
    """Replace the cells that denote a missing number or date, such as "-" or "?", with null."""
    return mask_cells(text, match_cells(text, _PLACEHOLDER))


def mask_missing_values(values: pd.Series, spellings: tuple[str, ...] | None) -> pd.Series:
    """Mark the `values` in `spellings` as missing. Numbers match by value: -999 equals -999.0."""
    if not spellings:
        return values
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels = values.cat.categories
        return values.cat.remove_categories([level for level in levels if str(level) in spellings])
    if pd.api.types.is_any_real_numeric_dtype(values):
        is_missing = values.isin(pd.to_numeric(pd.Series(spellings), errors="coerce").dropna())
        if pd.api.types.is_integer_dtype(values) and is_missing.any():
            values = values.convert_dtypes()  # a nullable type, so that no digit is lost
        return values.mask(is_missing)
    if pd.api.types.infer_dtype(values) == "string":
        return values.mask(values.str.strip().isin(spellings))
    return values
