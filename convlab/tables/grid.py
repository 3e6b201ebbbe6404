"""The cells of a text file or worksheet, before type inference."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from convlab.arrays import Indices, Mask
from convlab.tables.missing import mask_missing_text
from convlab.tables.strings import SAMPLE_SIZE, TextColumn


@dataclass(frozen=True)
class Grid:
    """The trimmed text of the cells below a header."""

    names: list[str]
    columns: list[pa.Array]
    line_numbers: Indices
    """Each row's line in a text file, or row number in a worksheet."""
    describe_location: Callable[[int, int], str]
    """Maps a line number and a column index to the cell's location, for error messages."""
    missing: tuple[str, ...] | None
    """The spellings of missing values, or None for the default ones."""
    separator: str | None = None

    def filter_rows(self, mask: Mask) -> Grid:
        """Return the grid of the rows where `mask` is true."""
        if mask.all():
            return self
        columns = [column.filter(mask) for column in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers[mask])

    def take_sample(self) -> Grid:
        """Return the grid of the first `SAMPLE_SIZE` rows."""
        columns = [column[:SAMPLE_SIZE] for column in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers[:SAMPLE_SIZE])

    def get_column(self, index: int) -> TextColumn:
        """Return column `index` with null for each missing value."""
        return TextColumn(
            self.names[index],
            mask_missing_text(self.columns[index], self.missing),
            lambda row: self.describe_location(int(self.line_numbers[row]), index),
        )
