"""Operations on Arrow string arrays, and a text column that can locate its cells in errors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from convlab.arrays import Indices, Mask
from convlab.errors import ConvlabError

SAMPLE_SIZE = 1000
"""The number of leading cells that are inspected to infer a column's format."""
WHITESPACE = " \t\r\n\0\u00a0\u2007\u2009\u200b\u202f\u3000\ufeff"
_MAX_QUOTED_LENGTH = 60


@dataclass(frozen=True)
class TextColumn:
    """A named column of trimmed text, with null for each missing value."""

    name: str
    text: pa.Array
    describe_location: Callable[[int], str]
    """Maps a row index to the cell's location in the file, such as "line 7"."""
    codes: Indices | None = None
    """If the column is dictionary-encoded, each row's index in `text`."""
    cells: pa.ChunkedArray | None = None
    """If it is available, each row's cell of `text`."""

    def expand(self, values: pd.Series) -> pd.Series:
        """Return a value for each row, from `values`, which has one for each cell of `text`."""
        if self.codes is None:
            return values
        is_text = isinstance(values.dtype, pd.StringDtype)
        if self.cells is not None and is_text and values.equals(self.text.to_pandas()):
            return self.cells.to_pandas()  # without a copy
        return pd.Series(values.array.take(self.codes), copy=False)

    def count_rows(self, flags: pa.Array) -> int:
        """Return the number of rows whose cell of `text` is true in `flags`."""
        return pc.sum(flags if self.codes is None else flags.take(self.codes), min_count=0).as_py()

    def build_error(self, invalid: pa.Array, reason: str) -> ConvlabError:
        """Return an error that quotes the first cell where `invalid` is true, then `reason`."""
        row = pc.index(invalid if self.codes is None else invalid.take(self.codes), True).as_py()
        other_count = self.count_rows(invalid) - 1
        others = f" ({other_count} more like it)" if other_count else ""
        value = self.text[row if self.codes is None else self.codes[row]].as_py()
        location = self.describe_location(row)
        quoted = repr(value[:_MAX_QUOTED_LENGTH])
        return ConvlabError(f"Column {self.name!r}, {location}: {quoted}{others} {reason}")


def trim_whitespace(text: pa.Array) -> pa.Array:
    """Remove leading and trailing whitespace from each cell."""
    content = get_bytes(text)
    is_visible_ascii = content.min(initial=255) > ord(" ") and content.max(initial=0) < 128
    return text if is_visible_ascii else pc.utf8_trim(text, WHITESPACE)


def get_bytes(text: pa.Array) -> np.ndarray:
    """Return the concatenated cells as UTF-8 bytes, which are quicker to scan than each cell."""
    offsets = _get_offsets(text)
    return np.frombuffer(text.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def get_lengths(text: pa.Array) -> Indices:
    """Return the number of bytes in each cell. The length of a null cell is unspecified."""
    return np.diff(_get_offsets(text))


def is_nonempty(text: pa.Array) -> Mask:
    """Return whether each cell has at least one character. `text` must have no nulls."""
    offsets = _get_offsets(text)
    return offsets[1:] > offsets[:-1]


def _get_offsets(text: pa.Array) -> np.ndarray:
    """Return the boundaries of the cells in the data buffer of `text`."""
    if not len(text):
        return np.zeros(1, np.int64)
    offset_type = np.int64 if pa.types.is_large_string(text.type) else np.int32
    return np.frombuffer(text.buffers()[1], offset_type, text.offset + len(text) + 1)[text.offset :]


def has_only_digits(text: pa.Array) -> bool:
    """Return whether every non-null cell consists of ASCII digits."""
    if text.null_count:
        return pc.all(pc.ascii_is_decimal(text), min_count=0).as_py()
    content = get_bytes(text)
    is_in_range = content.min(initial=255) >= ord("0") and content.max(initial=0) <= ord("9")
    return bool(is_in_range and is_nonempty(text).all())


def get_first_bytes(text: pa.Array) -> np.ndarray:
    """Return the first byte of each cell. `text` must have no null or empty cells."""
    return np.frombuffer(text.buffers()[2] or b"", np.uint8).take(_get_offsets(text)[:-1])


def match_cells(text: pa.Array, pattern: str) -> pa.Array:
    """Return whether each whole cell matches the regular expression `pattern`."""
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def all_match(text: pa.Array, pattern: str) -> bool:
    """Return whether every non-null cell matches `pattern`, testing a sample first."""
    parts = (text[:SAMPLE_SIZE], text[SAMPLE_SIZE:])
    return all(
        pc.all(match_cells(part, pattern), min_count=0).as_py() for part in parts if len(part)
    )


def any_true(flags: pa.Array) -> bool:
    """Return whether any element of the boolean array `flags` is true."""
    return bool(pc.any(flags).as_py())


def mask_cells(text: pa.Array, mask: pa.Array) -> pa.Array:
    """Replace the cells where `mask` is true with null."""
    return pc.if_else(mask, None, text) if any_true(mask) else text


def map_non_ascii(text: pa.Array, transform: Callable[[str], str]) -> pa.Array:
    """Apply `transform`, which must leave ASCII text unchanged, to each cell."""
    if not any_true(pc.invert(pc.string_is_ascii(text))):
        return text
    encoded = text.dictionary_encode()
    transformed = pa.array(map(transform, encoded.dictionary.to_pylist()), text.type)
    return transformed.take(encoded.indices)
