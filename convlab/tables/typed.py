"""Readers for formats that store column types (Parquet, Feather, Stata and SPSS)."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from convlab.errors import ConvlabError
from convlab.tables import cells
from convlab.tables.frames import convert_to_frame
from convlab.tables.layout import deduplicate_names
from convlab.tables.missing import mask_missing_text, mask_missing_values
from convlab.tables.numbers import MAX_EXACT_INTEGER, DecimalContext
from convlab.tables.request import ReadRequest
from convlab.tables.strings import TextColumn, trim_whitespace
from convlab.tables.value_labels import apply_value_labels


def read_parquet(content: bytes, request: ReadRequest) -> pd.DataFrame:
    """Return the table in the Parquet file `content`."""
    from pyarrow import parquet

    return _convert_arrow_table(parquet.ParquetFile(pa.BufferReader(content)).read(), request)


def read_feather(content: bytes, request: ReadRequest) -> pd.DataFrame:
    """Return the table in the Feather (Arrow IPC) file `content`."""
    return _convert_arrow_table(pa.ipc.open_file(content).read_all(), request)


def read_stata(content: bytes, request: ReadRequest) -> pd.DataFrame:
    """Return the table in the Stata file `content`."""
    from pyreadstat import read_dta

    return _read_labelled(read_dta, content, request)


def read_spss(content: bytes, request: ReadRequest) -> pd.DataFrame:
    """Return the table in the SPSS file `content`."""
    from pyreadstat import read_sav

    return _read_labelled(read_sav, content, request)


def normalize_frame(frame: pd.DataFrame, request: ReadRequest) -> pd.DataFrame:
    """Apply a request to a table whose columns already have types.

    Parameters
    ----------
    frame
        The table as stored in the file. Its column names may repeat.
    request
        The variables and the reading options.

    Returns
    -------
    pandas.DataFrame
        The table with rows numbered from 1, `request.labels` as categoricals, and dates and
        fractional numbers that were stored as text parsed.

    Raises
    ------
    ConvlabError
        If the table is empty, or a column that `request` uses is repeated or invalid.
    """
    if not len(frame):
        raise ConvlabError("The table has no rows.")
    names = deduplicate_names([request.resolve_heading(name) for name in frame.columns], request)
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    for name in filter(request.uses_column, names):
        values = mask_missing_values(frame[name], request.missing)
        if pd.api.types.infer_dtype(values) == "string":
            values = _parse_text_column(name, values, request)
        elif name in request.labels and not isinstance(values.dtype, pd.CategoricalDtype):
            values = _convert_to_labels(name, values)
        elif request.date_order == "ymd" and pd.api.types.is_any_real_numeric_dtype(values):
            text = pa.array(values, from_pandas=True).cast(pa.string())
            dates = cells.parse_date_column(_build_text_column(name, text), request)
            values = values if dates is None else dates
        frame[name] = values
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def _convert_arrow_table(table: pa.Table, request: ReadRequest) -> pd.DataFrame:
    """Convert `table`, with each named level of a stored pandas index as a column."""
    frame = convert_to_frame(table)
    index_names = [name for name in frame.index.names if name is not None and name not in frame]
    return normalize_frame(frame.reset_index(index_names) if index_names else frame, request)


def _read_labelled(
    reader: Callable[..., Any], content: bytes, request: ReadRequest
) -> pd.DataFrame:
    # pyreadstat returns user-defined missing values as NaN.
    table, metadata = reader(io.BytesIO(content), encoding=request.encoding)
    frame = table.replace("", None).infer_objects()
    for name, labels in metadata.variable_value_labels.items():
        if name in frame:
            values = mask_missing_values(frame[name], request.missing)
            frame[name] = apply_value_labels(values, labels)
    return normalize_frame(frame, request)


def _convert_to_labels(name: str, values: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(values) and (values.abs() >= MAX_EXACT_INTEGER).any():
        raise ConvlabError(
            f"Column {name!r} stores identifiers as floating-point numbers above 2^53, where "
            "rounding can merge groups. Store them as integers or text."
        )
    return values.astype("category").cat.rename_categories(
        lambda value: str(value).removesuffix(".0").removesuffix(" 00:00:00")
    )


def _build_text_column(name: str, text: pa.Array) -> TextColumn:
    return TextColumn(name, text, lambda row: f"row {row + 1}")


def _parse_text_column(name: str, values: pd.Series, request: ReadRequest) -> pd.Series:
    text = trim_whitespace(pa.array(values.to_numpy(object), from_pandas=True))
    column = _build_text_column(name, text)
    if name in request.labels:
        return cells.parse_labels(column)
    column = replace(column, text=mask_missing_text(text, request.missing))
    parsed = cells.parse_column(column, DecimalContext(request.decimal, None, set), request)
    # Integers that the file stores as text are codes, whereas fractions are measurements.
    has_fractions = pd.api.types.is_float_dtype(parsed) and (parsed % 1 > 0).any()
    return parsed if has_fractions or pd.api.types.is_datetime64_dtype(parsed) else values
