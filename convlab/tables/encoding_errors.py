"""Validation of a used column's text, which a wrong encoding can split or merge into groups."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from convlab.tables.strings import TextColumn

_REPLACEMENT_CHARACTER = "\ufffd"


def check_decoded_text(column: TextColumn, encoding: str | None) -> None:
    """Raise `ConvlabError` if a cell of `column` is not in the encoding of the rest of its file.

    `encoding` is the encoding that the user stated, or None.
    """
    cells = column.text.filter(pc.invert(pc.string_is_ascii(column.text))).unique().to_pylist()
    if encoding is not None and (invalid := [c for c in cells if _REPLACEMENT_CHARACTER in c]):
        reason = f"is not valid {encoding}. Save the file in one encoding, and give its name."
    else:
        distinct = set(cells)
        invalid = [
            cell
            for cell in cells
            if (encoding is None and _reinterpret_as_utf8(cell))
            # The last byte of "à" is a no-break space in Windows-1252, so it has been trimmed.
            or {_reinterpret_as_utf8(cell), _reinterpret_as_utf8(cell + "\u00a0")} & distinct
        ]
        reason = (
            "is UTF-8 that was read as Windows-1252, so the file mixes encodings. Save it in one "
            "encoding or, if only unused columns are in another, give the encoding option utf-8."
        )
    if invalid:
        raise column.build_error(pc.is_in(column.text, pa.array(invalid, column.text.type)), reason)


def _reinterpret_as_utf8(cell: str) -> str | None:
    """Return the Windows-1252 or Latin-1 bytes of `cell` as UTF-8, or None if they are invalid."""
    for encoding in ("cp1252", "latin_1"):
        with suppress(UnicodeError):
            return cell.encode(encoding).decode("utf_8")
    return None
