"""A study directory: its metadata record, an append-only journal of fits, and fits.csv."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
from filelock import FileLock, Timeout

from convlab.errors import ConvlabError, translate_memory_error
from convlab.output import write_atomically
from convlab.study.columns import Row
from convlab.study.faults import RETRYABLE_OUTCOMES
from convlab.study.fit_table import build_fit_table

FORMAT = 2
"""Format 2 added conditions and the columns on inference. Format 1 is still read."""
_RECORD_FILE = "study.json"
_JOURNAL_FILE = "journal.jsonl"
_TABLE_FILE = "fits.csv"
_TABLE_DIGEST_FILE = ".convlab-fits.sha256"
_LOCK_FILE = ".lock"
SOURCE_KEY = "convlab source"
_DIGEST_KEYS = ("contents", "function")
_KEY_COLUMNS = ("model", "size", "rep", "optimizer", "arithmetic")


def get_fit_key(row: Row) -> tuple[Any, ...]:
    """Return the values of `row` that identify a fit within its study."""
    return *(row[name] for name in _KEY_COLUMNS), row.get("condition", 0)


class Journal:
    """The rows of the finished fits, by key, and the file to which each new row is appended."""

    def __init__(self, rows: Iterable[Row], file: BinaryIO) -> None:
        self.rows = {get_fit_key(row): row for row in rows}
        self._file, self._lock = file, threading.Lock()

    def add_row(self, row: Row) -> bool:
        """Append and flush `row`, or return False if its key is present. Thread-safe."""
        key = get_fit_key(row)
        with self._lock:
            if key in self.rows:
                return False
            self._file.write(_encode_row(row))
            self._file.flush()
            self.rows[key] = row
        return True


def _encode_row(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


@contextmanager
def open_directory(directory: Path, record: dict[str, Any]) -> Iterator[Journal]:
    """Lock `directory` for the study that `record` describes, and yield its journal.

    The directory must be absent, be empty, or contain the same study. Rows with a retryable outcome
    and a truncated last line are removed from the journal, so that those fits run again.
    """
    _validate_directory(directory, record)  # before the directory and the lock file are created
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise ConvlabError(f"Another run is writing to {directory}.") from None
    with lock:
        replicate_count = max(record["replicates"], _validate_directory(directory, record))
        rows = _read_journal(directory)
        _verify_fit_table(directory)  # before the journal changes
        rows = [row for row in rows if row.get("outcome") not in RETRYABLE_OUTCOMES]
        record_text = json.dumps(record | {"replicates": replicate_count}, indent=2) + "\n"
        write_atomically(directory / _RECORD_FILE, record_text.encode())
        write_atomically(directory / _JOURNAL_FILE, b"".join(map(_encode_row, rows)))
        with (directory / _JOURNAL_FILE).open("ab") as file:
            yield Journal(rows, file)


def _validate_directory(directory: Path, record: dict[str, Any]) -> int:
    """Return the replicate count stored in `directory`, or 0 if it contains no study yet.

    Raises `ConvlabError` if it contains other files, or a study that differs from `record`.
    """
    advice = "Nothing was changed. Choose another output directory."
    if not (directory / _RECORD_FILE).exists():
        if directory.is_file() or any(map(_is_conflicting_entry, directory.glob("*"))):
            raise ConvlabError(f"{directory} is not an empty directory or a study's. {advice}")
        return 0
    stored_record = read_record(directory)
    if stored_record["versions"].get(SOURCE_KEY) != record["versions"].get(SOURCE_KEY):
        stored_record, record = map(_remove_fingerprints, (stored_record, record))
    conflicts = []
    for section, description in (
        ("settings", "a different study"),
        ("versions", "fits made by other code"),
    ):
        stored, current = stored_record[section], record[section]
        if keys := [key for key in stored | current if stored.get(key) != current.get(key)]:
            conflicts.append(
                f"{directory} contains {description}: it differs in {', '.join(keys)}."
            )
    if (directory / _TABLE_FILE).exists() and not has_journal(directory):
        conflicts.append(f"{directory} has no {_JOURNAL_FILE}, so its study cannot be resumed.")
    if conflicts:
        raise ConvlabError(" ".join([*conflicts, advice]))
    return stored_record["replicates"]


def _remove_fingerprints(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` without the settings whose encoding depends on convlab's code."""
    settings = record["settings"]
    data = {key: value for key, value in settings["data"].items() if key not in _DIGEST_KEYS}
    optimizers = sorted(settings["optimizers"])
    return record | {"settings": settings | {"data": data, "optimizers": optimizers}}


def _is_conflicting_entry(path: Path) -> bool:
    """Return whether `path` prevents a new study. Hidden entries, such as .git, do not."""
    if path.name == _LOCK_FILE:  # acquiring the lock would truncate it
        return path.is_symlink() or path.stat().st_size > 0
    return not path.name.startswith(".")


def read_record(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the format, title, replicates, settings, versions and any `bad` of `directory`."""
    path = Path(directory, _RECORD_FILE)
    if not path.is_file():
        raise ConvlabError(f"{directory} contains no study: it has no {_RECORD_FILE}.")
    try:
        record = json.loads(path.read_bytes())
        if record["format"] in (1, FORMAT):
            keys = ["format", "title", "replicates", "settings", "versions"]
            keys += ["bad"] * (record["format"] > 1)
            return {key: record[key] for key in keys}
    except ValueError, TypeError, KeyError:
        raise ConvlabError(f"{path} is not the record of a study.") from None
    raise ConvlabError(
        f"{path} has format {record['format']}, and this convlab reads 1 to {FORMAT}."
    )


def has_journal(directory: Path) -> bool:
    """Return whether `directory` has the record and journal that `load` reads."""
    return (directory / _RECORD_FILE).is_file() and (directory / _JOURNAL_FILE).is_file()


def _read_journal(directory: Path) -> list[Row]:
    """Return the journal's rows, without a last line that an interruption truncated."""
    path = directory / _JOURNAL_FILE
    if not path.exists():
        return []
    rows: dict[tuple[Any, ...], Row] = {}
    with path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                break
            try:
                row = json.loads(line)
                is_duplicate = get_fit_key(row) in rows
            except ValueError, TypeError, KeyError:
                raise ConvlabError(
                    f"Line {line_number:,} of {path} is corrupt. Delete that line to rerun its fit."
                ) from None
            if is_duplicate:
                raise ConvlabError(f"Line {line_number:,} of {path} repeats an earlier fit.")
            rows[get_fit_key(row)] = row
    return list(rows.values())


@translate_memory_error("the fits of this study")
def load(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the fits of a finished or unfinished study, made by any version of convlab.

    Parameters
    ----------
    folder
        The study's output directory.

    Returns
    -------
    pandas.DataFrame
        One row per fit, with the columns of fits.csv.

    Raises
    ------
    ConvlabError
        If the record or journal is missing, corrupt or in a later format.
    """
    record = read_record(folder)
    if not has_journal(Path(folder)):
        raise ConvlabError(
            f"{folder} has no {_JOURNAL_FILE}. Read its {_TABLE_FILE}, if it has one."
        )
    return build_fit_table(_read_journal(Path(folder)), record)


def write_fit_table(table: pd.DataFrame, directory: Path) -> None:
    """Write `table` atomically to fits.csv in `directory`, unless that file was modified."""
    _verify_fit_table(directory)
    content = _encode_fit_table(table)
    write_atomically(directory / _TABLE_FILE, content)
    write_atomically(directory / _TABLE_DIGEST_FILE, _compute_digest(content))


def _verify_fit_table(directory: Path) -> None:
    """Raise `ConvlabError` if fits.csv exists in `directory` and is not convlab's own output.

    The file must have the recorded digest or else equal the table of the journal, in which case
    its digest is recorded. The digest is absent or stale in a directory of convlab 0.1, and after
    an interruption between the two writes.
    """
    table_path, digest_path = directory / _TABLE_FILE, directory / _TABLE_DIGEST_FILE
    if not table_path.exists():
        return
    content = table_path.read_bytes()
    digest = _compute_digest(content)
    if digest_path.exists() and digest_path.read_bytes() == digest:
        return
    if content != _encode_fit_table(load(directory)):
        raise ConvlabError(
            f"{table_path} was modified after convlab wrote it, and was left unchanged. Move or "
            f"rename it, and run the study again: the finished fits are in {_JOURNAL_FILE}."
        )
    write_atomically(digest_path, digest)


def _encode_fit_table(table: pd.DataFrame) -> bytes:
    return escape_spreadsheet_formulas(table).to_csv(index=False).encode()


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def escape_spreadsheet_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with an apostrophe before text that a spreadsheet would run as a formula."""
    return table.infer_objects().replace(r"^(?=\s*[-=+@])", "'", regex=True)
