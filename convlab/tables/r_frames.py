"""Reader for the data frames in rds and rda files."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from convlab.errors import ConvlabError
from convlab.tables.frames import convert_masked_array
from convlab.tables.missing import mask_missing_values
from convlab.tables.r_serialization import RValue, parse_r_file
from convlab.tables.request import ReadRequest
from convlab.tables.typed import normalize_frame
from convlab.tables.value_labels import apply_value_labels

_INTEGER64_NA = np.iinfo(np.int64).min
_MICROSECONDS_PER_UNIT = {"Date": 86_400e6, "POSIXct": 1e6}
_SECONDS_PER_DIFFTIME_UNIT = {"secs": 1, "mins": 60, "hours": 3600, "days": 86400, "weeks": 604800}


def read_r(content: bytes, request: ReadRequest) -> pd.DataFrame:
    """Return the requested data frame in the rds or rda file `content`.

    A column of an unsupported type is omitted, unless it is one of `request.variables`.
    """
    with warnings.catch_warnings():
        # rdata warns about undecodable strings and unusual objects, which may be unused.
        warnings.simplefilter("ignore")
        frames = _find_data_frames(parse_r_file(content, request.encoding or "utf_8"))
        headings = {name: frame.get_attribute("names") for name, frame in frames.items()}
        if list(frames) == [""]:  # the only object of an rds file has no name to select by
            frame = frames[""]
        else:
            frame = frames[request.select_table(headings, "R object")]
        columns = []
        for name, column in zip(frame.get_attribute("names"), frame.elements, strict=True):
            try:
                columns += _convert_column(str(name), column, request)
            except (TypeError, ValueError, OverflowError) as error:
                if request.resolve_heading(name) in request.variables:
                    raise ConvlabError(f"Column {name!r} cannot be read: {error}.") from error
    return normalize_frame(pd.concat(columns, axis=1) if columns else pd.DataFrame(), request)


def _find_data_frames(root: RValue) -> dict[str, RValue]:
    """Return `root` if it is a data frame, or else the data frames among its named elements."""
    if _is_data_frame(root):
        return {"": root}
    objects = dict(root.iterate_pairlist())
    if names := root.get_attribute("names"):
        objects = dict(zip(names, root.elements, strict=True))
    return {name: value for name, value in objects.items() if _is_data_frame(value)}


def _is_data_frame(value: Any) -> bool:
    return isinstance(value, RValue) and "data.frame" in value.get_attribute("class")


def _convert_column(name: str, column: RValue, request: ReadRequest) -> list[pd.Series]:
    """Convert a vector to one Series, and a matrix to one Series for each of its columns."""
    values = _convert_vector(column, request)
    shape = column.get_attribute("dim")
    column_count = int(np.prod(shape[1:]))
    if column_count == 1:
        return [values.rename(name)]
    return [
        values.iloc[rows].reset_index(drop=True).rename(f"{name}.{number}")
        for number, rows in enumerate(np.arange(len(values)).reshape(column_count, -1), 1)
    ]


def _convert_vector(vector: RValue, request: ReadRequest) -> pd.Series:
    classes, elements = vector.get_attribute("class"), vector.elements
    if "factor" in classes:
        # A level that is NA, as addNA() creates, is a category in R's models.
        levels = _convert_strings(vector.get_attribute("levels")).fillna("<NA>")
        level_codes, categories = levels.factorize()
        codes = np.append(-1, level_codes)[elements.filled(0).astype(int)]
        return pd.Series(
            pd.Categorical.from_codes(codes, pd.Index(categories), "ordered" in classes)
        )
    if "integer64" in classes:  # bit64 stores each integer in the bits of a double
        return convert_masked_array(np.ma.masked_equal(elements.data.view(np.int64), _INTEGER64_NA))
    for class_name, scale in _MICROSECONDS_PER_UNIT.items():
        if class_name in classes:
            microseconds = np.rint(elements.astype(float).filled(np.nan) * scale)
            return pd.Series(pd.to_datetime(microseconds, unit="us"))
    if "difftime" in classes:  # includes hms
        (unit,) = vector.get_attribute("units")
        seconds = elements.astype(float).filled(np.nan) * _SECONDS_PER_DIFFTIME_UNIT[unit]
        return pd.Series(pd.to_timedelta(seconds, unit="s"))
    if "POSIXlt" in classes:
        raise TypeError("it is a POSIXlt; convert it with as.POSIXct")
    is_numeric = isinstance(elements, np.ndarray)
    values = convert_masked_array(elements) if is_numeric else _convert_strings(elements)
    # haven's attributes for the user-defined missing values of SPSS.
    if len(missing_codes := vector.get_attribute("na_values")):
        values = values.mask(values.isin(list(missing_codes)))
    if len(missing_range := vector.get_attribute("na_range")):
        values = values.mask(values.between(*missing_range).fillna(False))
    if "haven_labelled" in classes and (labels := vector.attributes.get("labels")):
        names_by_code = dict(zip(labels.elements, labels.get_attribute("names"), strict=True))
        return apply_value_labels(mask_missing_values(values, request.missing), names_by_code)
    return values


def _convert_strings(elements: list[Any]) -> pd.Series:
    types = set(map(type, elements))
    if RValue in types:
        raise TypeError("it is a list")
    if bytes in types:
        raise ValueError("its text is in another encoding; give the encoding option")
    return pd.Series(elements, dtype="str")
