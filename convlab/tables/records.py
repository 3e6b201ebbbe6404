"""Tokenization of delimited text into records of varying width, by Arrow's CSV parser."""

import re
from collections import defaultdict
from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from convlab.arrays import Indices, Mask
from convlab.tables.strings import is_nonempty, trim_whitespace

_MAX_BLOCK_SIZE = 1 << 30
"""Text up to this many bytes is parsed as one block, so that no cell spans a block boundary."""
_QUOTED_CELL = r'"(?:[^"]|"")*"?'


@dataclass(frozen=True)
class Records:
    """Records of trimmed cells. Cell j of record i is `cells[starts[i] + j * strides[i]]`."""

    cells: pa.Array
    starts: Indices
    strides: Indices
    widths: Indices
    nonempty_counts: Indices
    content_widths: Indices
    """Each record's width without its trailing empty cells."""
    line_numbers: Indices
    """The line on which each record starts, counted from 1."""
    is_multiline: Mask

    def __len__(self) -> int:
        return len(self.starts)

    def select(self, rows: slice | Mask) -> Records:
        """Return the records that `rows` selects."""
        if isinstance(rows, np.ndarray) and rows.all():
            return self
        names = (field.name for field in fields(self) if field.name != "cells")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def get_rows(self, rows: slice = slice(None)) -> list[list[str]]:
        """Return the cells of each record in `rows`."""
        records = self.select(rows)
        offsets = np.concatenate([[0], np.cumsum(records.widths)])
        owners = np.repeat(np.arange(len(records)), records.widths)
        columns = np.arange(len(owners)) - offsets[owners]
        cells = self.cells.take(records.starts[owners] + columns * records.strides[owners])
        return pa.LargeListArray.from_arrays(offsets, cells).to_pylist()

    def get_column(self, index: int) -> pa.Array:
        """Return cell `index` of each record, or the empty string if the record is shorter."""
        indices, is_absent = self.starts + index * self.strides, self.widths <= index
        if len(indices) and not is_absent.any() and (np.diff(indices) == 1).all():
            return self.cells.slice(indices[0], len(indices))
        return self.cells.take(pa.array(indices, mask=is_absent)).fill_null("")


def parse_records(text: str, separator: str, typical_width: int = 1) -> Records:
    """Split delimited text into records.

    Arrow requires records of one width, so each width is read as a table of its own.

    Parameters
    ----------
    text
        The text, whose lines end in "\\n".
    separator
        The delimiter. A space means any run of spaces and tabs.
    typical_width
        The width to read first. It affects only the speed, and the width of an empty line.
    """
    content = _remove_padding(text, separator)
    table, skipped_rows = _read_table(content, separator, typical_width)
    record_count = len(table) + len(skipped_rows)
    rows_by_width = defaultdict(list)
    for row in skipped_rows:
        rows_by_width[row.actual_columns].append(row)
    is_typical = np.ones(record_count, bool)
    tables = []
    for width, rows in rows_by_width.items():
        indices = np.array([row.number - 1 for row in rows])
        is_typical[indices] = False
        lines = "".join(f"{row.text}\n" for row in rows)
        tables.append((indices, _read_table(lines.encode(), separator, width)[0]))
    line_count = content.count(b"\n") if b'"' in content else record_count
    return _merge_tables([(np.flatnonzero(is_typical), table), *tables], line_count)


def _remove_padding(text: str, separator: str) -> bytes:
    """Encode `text` without the leading spaces of cells, after which Arrow would keep quotes."""
    text = text if text.endswith("\n") else f"{text}\n"
    if separator == " ":
        text = "\n".join(map(str.strip, text.replace("\t", " ").split("\n")))
    if ("  " in text) if separator == " " else (" " in text and ' "' in text):
        # Matching a quoted cell whole protects the separators and spaces inside it.
        pattern = rf"(?m)(^|{re.escape(separator)}) *({_QUOTED_CELL})?"
        text = re.sub(pattern, r"\1\2", text)
    return text.encode()


def _read_table(
    content: bytes, separator: str, width: int
) -> tuple[pa.Table, list[csv.InvalidRow]]:
    """Return the records that have `width` cells as a table of text, and the other records."""
    skipped_rows = []

    def skip_row(row: csv.InvalidRow) -> str:
        skipped_rows.append(row)
        return "skip"

    names = list(map(str, range(width)))
    block_size = min(len(content) + 1, _MAX_BLOCK_SIZE)
    table = csv.read_csv(
        pa.py_buffer(content),
        # Skipped rows are numbered only in single-threaded reads.
        csv.ReadOptions(column_names=names, use_threads=False, block_size=block_size),
        csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=len(content) >= block_size,
            ignore_empty_lines=False,
            invalid_row_handler=skip_row,
        ),
        csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())),
    )
    return table, skipped_rows


def _merge_tables(tables: list[tuple[Indices, pa.Table]], line_count: int) -> Records:
    """Merge `tables`, each with the record indices of its rows, that span `line_count` lines."""
    chunks = [chunk for _, table in tables for column in table.columns for chunk in column.chunks]
    raw_cells = pa.chunked_array(chunks, pa.large_string()).combine_chunks()
    cells = trim_whitespace(raw_cells)
    has_text = is_nonempty(cells)
    record_count = sum(len(indices) for indices, _ in tables)
    starts, strides, widths, nonempty_counts, content_widths, newline_counts = np.zeros(
        (6, record_count), np.int32 if len(cells) < 2**31 else np.int64
    )
    offset = 0
    for record_indices, table in tables:
        indices = record_indices if len(table) < record_count else slice(None)
        row_count, width = table.shape
        size = row_count * width
        starts[indices] = np.arange(offset, offset + row_count)
        strides[indices], widths[indices] = row_count, width
        is_filled = has_text[offset : offset + size].reshape(width, row_count)
        nonempty_counts[indices] = is_filled.sum(axis=0, dtype=np.int32)
        column_numbers = np.arange(1, width + 1, dtype=np.min_scalar_type(width))
        content_widths[indices] = (is_filled * column_numbers[:, None]).max(axis=0)
        if line_count > record_count:
            counts = np.asarray(pc.count_substring(raw_cells.slice(offset, size), "\n"))
            newline_counts[indices] = counts.reshape(width, row_count).sum(axis=0)
        offset += size
    line_numbers = np.cumsum(newline_counts + 1, dtype=np.int64) - newline_counts
    is_multiline = newline_counts > 0
    return Records(
        cells, starts, strides, widths, nonempty_counts, content_widths, line_numbers, is_multiline
    )
