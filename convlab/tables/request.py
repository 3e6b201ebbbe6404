"""The arguments of one `read_table` call, and the matching of its variables to column headings."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from convlab.errors import ConvlabError
from convlab.tables.dates import DATE_ORDERS


@dataclass(frozen=True)
class ReadRequest:
    """The validated arguments of `read_table`. `variables` includes `labels`."""

    variables: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()
    sheet: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] | None = None
    encoding: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ConvlabError(f"The decimal mark must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise ConvlabError(
                f"date_order must be 'dmy', 'mdy' or 'ymd', not {self.date_order!r}."
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise ConvlabError(
                    f"encoding must name a text encoding, such as 'cp1250', not {self.encoding!r}."
                ) from None

    def uses_column(self, name: str) -> bool:
        """Return whether column `name` is validated. If `variables` is empty, every column is."""
        return not self.variables or name in self.variables

    def resolve_heading(self, heading: object) -> str:
        """Return the variable that `heading` names, or else `heading` with normalized spacing."""
        normalized = _normalize_heading(heading)
        return self._variables_by_heading.get(normalized, normalized)

    def count_matches(self, headings: Iterable[object]) -> tuple[int, int]:
        """Count the variables among `headings`: exactly, and ignoring case and punctuation."""
        normalized = set(map(_normalize_heading, headings))
        folded = set(map(_fold_heading, normalized))
        return (
            len(normalized & self._variables_by_heading.keys()),
            sum(name in folded for name in self._folded_variables),
        )

    def select_table(self, headings: Mapping[str, Iterable[object]], kind: str) -> str:
        """Return the name of the table that `sheet` names or that best matches `variables`.

        `headings` maps each table's name to its column headings. `kind` is the term for a table
        in error messages, such as "sheet".
        """
        if not headings:
            raise ConvlabError(f"There is no {kind} with a table in it.")
        if self.sheet is not None:
            if self.sheet not in headings:
                choices = ", ".join(map(repr, headings))
                raise ConvlabError(f"There is no {kind} {self.sheet!r}. Choose from {choices}.")
            return self.sheet
        scores = {name: self.count_matches(row) for name, row in headings.items()}
        best_score = max(scores.values())
        candidates = [name for name, score in scores.items() if score == best_score]
        if len(candidates) > 1 and best_score[0] == len(self.variables):
            raise ConvlabError(
                f"More than one {kind} matches: {', '.join(map(repr, candidates))}. "
                "Name one with the sheet option."
            )
        return candidates[0]

    @cached_property
    def _variables_by_heading(self) -> dict[str, str]:
        return {_normalize_heading(name): name for name in self.variables}

    @cached_property
    def _folded_variables(self) -> list[str]:
        return [_fold_heading(name) for name in self.variables]


def _normalize_heading(heading: object) -> str:
    return unicodedata.normalize("NFC", " ".join(str(heading).strip("\ufeff").split()))


def _fold_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold()) or heading
