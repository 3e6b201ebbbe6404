"""Conversion of in-memory tables to pandas DataFrames."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from convlab.errors import ConvlabError
from convlab.tables.numbers import MAX_EXACT_INTEGER

_POLARS_TYPES_WITHOUT_ARROW_EQUIVALENT = ("Int128", "Object")


def convert_to_frame(data: Any) -> pd.DataFrame:
    """Convert a table to a DataFrame, preserving level order and every digit of integers.

    Parameters
    ----------
    data
        A pandas, polars or Arrow table, or a mapping from names to columns.

    Returns
    -------
    pandas.DataFrame
        `data` itself if it is a DataFrame.

    Raises
    ------
    ConvlabError
        If `data` is not a table, or the columns of a mapping cannot be aligned.
    """
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, Mapping):
        return _convert_mapping(data)
    if hasattr(data, "iter_columns"):  # polars
        return _convert_mapping({column.name: column for column in data.iter_columns()})
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pd.Series):
        return _convert_arrow_stream(data)
    hint = " Call its collect() first." if hasattr(data, "collect") else ""
    if isinstance(data, str | PathLike):
        hint = " The formula comes first, and convlab.read_table reads a file."
    raise ConvlabError(
        "The data must be a pandas, polars or Arrow table, or a dict of columns, "
        f"not {type(data).__name__}.{hint}"
    )


def convert_masked_array(values: np.ndarray) -> pd.Series:
    """Convert `values` to a Series, with a nullable type for masked integers or booleans."""
    if np.ma.is_masked(values) and values.dtype.kind in "biu":
        return pd.Series(pd.array(np.ma.getdata(values))).mask(np.ma.getmaskarray(values))
    return pd.Series(values)


def _convert_mapping(data: Mapping[Any, Any]) -> pd.DataFrame:
    columns = {name: _convert_sequence(name, values) for name, values in data.items()}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise ConvlabError(f"The columns differ in length: {lengths}.")
    # Alignment by position and by index must agree, because the caller could intend either.
    series_names = [name for name, values in data.items() if isinstance(values, pd.Series)]
    for name in series_names[1:]:
        if not data[name].index.equals(data[series_names[0]].index):
            raise ConvlabError(
                f"Columns {series_names[0]!r} and {name!r} are Series with different indexes. "
                "Pass a DataFrame to pair rows by index, or arrays to pair them by position."
            )
    return pd.DataFrame({name: column.reset_index(drop=True) for name, column in columns.items()})


def _convert_sequence(name: Any, values: Any) -> pd.Series:
    if not pd.api.types.is_list_like(values, allow_sets=False) or isinstance(values, Mapping):
        raise ConvlabError(f"Column {name!r} must be a sequence, not {type(values).__name__}.")
    if getattr(values, "ndim", 1) != 1:
        raise ConvlabError(f"Column {name!r} must have one dimension, not {values.ndim}.")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _convert_arrow_column(values)
    if hasattr(values, "to_arrow"):  # polars
        if not any(kind in str(values.dtype) for kind in _POLARS_TYPES_WITHOUT_ARROW_EQUIVALENT):
            return _convert_arrow_stream(values.to_frame()).iloc[:, 0]
        values = values.to_list()
    if isinstance(values, np.ndarray):
        return convert_masked_array(values)
    if hasattr(values, "dtype"):
        return pd.Series(values)
    # The default inference converts integers to doubles if one of them is missing.
    objects = pd.Series(values, dtype=object)
    if pd.api.types.infer_dtype(objects) == "integer" and objects.hasnans:
        return objects
    return objects.infer_objects()


def _convert_arrow_stream(data: Any) -> pd.DataFrame:
    try:
        table = pa.table(data)
    except (pa.ArrowException, TypeError) as error:
        raise ConvlabError(f"This {type(data).__name__} is not a table: {error}") from error
    stored_index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    index_names = [name for name in table.column_names if name in stored_index]
    names, columns = [], []
    for field, column in zip(table.schema, table.columns, strict=True):
        if field.name not in index_names:
            values = _convert_arrow_column(column)
            # polars exports an Enum as ordered, although it only fixes the set of levels.
            is_enum = any(key.startswith(b"_PL_ENUM") for key in field.metadata or ())
            names.append(field.name)
            columns.append(values.cat.as_unordered() if is_enum else values)
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False).set_axis(names, axis=1)
    return frame.set_axis(table.select(index_names).to_pandas().index) if stored_index else frame


def _convert_arrow_column(column: pa.Array | pa.ChunkedArray) -> pd.Series:
    """Convert `column`. One that has no NumPy equivalent keeps its Arrow storage."""
    if pa.types.is_integer(column.type) and column.null_count:
        mask = np.asarray(column.is_null())
        return convert_masked_array(np.ma.array(np.asarray(column.fill_null(0)), mask=mask))
    if pa.types.is_decimal(column.type):
        # Arrow's direct cast converts 0.3 to 0.30000000000000004.
        doubles = column.cast(pa.string()).cast(pa.float64()).to_pandas()
        return column.to_pandas() if doubles.abs().max() >= MAX_EXACT_INTEGER else doubles
    try:
        return column.cast(_get_pandas_compatible_type(column.type)).to_pandas()
    except pa.ArrowException, ValueError, OverflowError, KeyError:
        return pd.Series(pd.arrays.ArrowExtensionArray(column))


def _get_pandas_compatible_type(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    if pa.types.is_dictionary(arrow_type):
        value_type = _get_pandas_compatible_type(arrow_type.value_type)
        return pa.dictionary(pa.int32(), value_type, arrow_type.ordered)
    return arrow_type
