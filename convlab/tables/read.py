"""The entry point for reading a data file of any supported format."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path, PurePath
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from convlab.errors import ConvlabError
from convlab.tables import datasets
from convlab.tables.archives import decompress_file
from convlab.tables.missing import mask_missing_values, normalize_spellings
from convlab.tables.request import ReadRequest

_MULTI_TABLE_READERS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls"), "workbook:read_excel"),
    ".ods": "workbook:read_open_document",
    **dict.fromkeys((".rds", ".rda", ".rdata"), "r_frames:read_r"),
}
_READERS = {
    **_MULTI_TABLE_READERS,
    **dict.fromkeys((".parquet", ".pq"), "typed:read_parquet"),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), "typed:read_feather"),
    ".dta": "typed:read_stata",
    **dict.fromkeys((".sav", ".zsav"), "typed:read_spss"),
}
"""The reader for each extension, as `module:function`, so that only one is imported."""
_TEXT_READER = "delimited:read_delimited"


def read_table(
    source: str | Path,
    variables: Collection[str] = (),
    labels: Collection[str] = (),
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    missing: str | Collection[str] | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
) -> pd.DataFrame:
    """Read a data file, or the bundled data set named `source` if no such file exists.

    Parameters
    ----------
    source
        The path of a file, or the name of a bundled data set.
    variables
        The columns that will be used. They identify the header, the separator and the sheet, and
        only their cells are validated. If empty, all columns are. An absent one is not an error.
    labels
        The columns that are used only as groups or factors. They become categoricals of text.
    sheet, decimal, missing, encoding, date_order
        The reading options of `convlab.read_table`.

    Returns
    -------
    pandas.DataFrame
        The table. A file's index, named `line` or `row`, locates each row in the file, and
        `attrs["summary_rows"]` counts any rows of totals or means that were dropped.

    Raises
    ------
    ConvlabError
        If an option is invalid, the file cannot be read, or a validated cell is invalid.
    """
    request = ReadRequest(
        variables=frozenset({*variables, *labels}),
        labels=frozenset(labels),
        sheet=sheet,
        decimal=decimal,
        missing=normalize_spellings(missing),
        encoding=encoding,
        date_order=date_order,
    )
    path = Path(source).expanduser() if str(source).startswith("~/") else Path(source)
    bundled_names = {name.lower(): name for name in datasets.names()}
    try:
        if str(source).lower() in bundled_names and not path.is_file():
            _check_sheet_option(request, "")
            return read_bundled_table(str(source), request.missing)
        if not path.exists():
            hint = _suggest_source(path, bundled_names)
            raise ConvlabError(f"There is no such file or bundled data set.{hint}")
        if path.is_dir():
            raise ConvlabError("This is a directory, not a file.")
        return _parse_file(path.name, path.read_bytes(), request)
    except ConvlabError as error:
        raise ConvlabError(f"{source}: {error}") from error.__cause__
    except OSError as error:
        raise ConvlabError(f"{source}: {error.strerror or error}.") from error


def read_bundled_table(name: str, missing: Any = None) -> pd.DataFrame:
    """Return the bundled data set `name`, with the values in `missing` marked as missing."""
    return datasets.load(name).apply(mask_missing_values, spellings=normalize_spellings(missing))


def _parse_file(name: str, content: bytes, request: ReadRequest) -> pd.DataFrame:
    try:
        name, content = decompress_file(name, content)
        extension = PurePath(name).suffix.lower()
        _check_sheet_option(request, extension)
        if extension in (".json", ".jsonl"):
            raise ConvlabError("JSON is not a supported format. Save the table as CSV or Parquet.")
        reader = resolve_name(f"convlab.tables.{_READERS.get(extension, _TEXT_READER)}")
        return reader(content, request)
    except ConvlabError, ImportError, MemoryError:
        raise
    except Exception as error:  # the libraries have no common exception type for corrupt input
        file_type = PurePath(name).suffix or "text"
        raise ConvlabError(f"This cannot be read as a {file_type} file: {error}") from error


def _check_sheet_option(request: ReadRequest, extension: str) -> None:
    if request.sheet is not None and extension not in _MULTI_TABLE_READERS:
        raise ConvlabError("Only workbooks and R files have sheets to choose from.")


def _suggest_source(path: Path, bundled_names: dict[str, str]) -> str:
    """Return a sentence that names the most similar file or data set, or an empty string."""
    sources = bundled_names | {file.name.lower(): str(file) for file in path.parent.glob("*")}
    matches = get_close_matches(path.name.lower(), sources, n=1)
    return f" Did you mean {sources[matches[0]]!r}?" if matches else ""
