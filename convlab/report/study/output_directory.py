"""Writing a report of several files without replacing or deleting any file of the user's.

A hidden manifest in the output directory holds the SHA-256 digest of each file that convlab wrote
there. A file may be replaced or deleted only while its content still has that digest.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from convlab.errors import ConvlabError
from convlab.output import check_output_file, write_atomically
from convlab.report.study.legacy_output import find_legacy_files

_MAX_LISTED_CONFLICTS = 5


class _Manifest(msgspec.Struct):
    sha256: dict[str, list[str]]
    """The digests of each file. While files are being replaced, both the old and the new count."""
    format_version: int = 1


@dataclass(frozen=True)
class OutputDirectory:
    """A directory that receives one kind of report, and may also contain other files.

    Attributes
    ----------
    path
        The directory, which need not exist.
    report_name
        The stem of the report's HTML page, which also identifies its manifest.
    name_pattern
        A regular expression for every relative path that such a report can contain.
    subdirectories
        The directories below `path` that contain files of the report.
    """

    path: Path
    report_name: str
    name_pattern: str
    subdirectories: tuple[str, ...] = ()

    def check(self) -> None:
        """Check, without changing anything, that the report can be written.

        Raises
        ------
        ConvlabError
            If a directory cannot be written, or if a file has the name of one of the report's and
            is not unmodified output of convlab.
        """
        self._verify_existing_files(())

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write a report, and delete the files of the previous one that it does not contain.

        Parameters
        ----------
        files
            The content of each file, by its path relative to the directory.

        Raises
        ------
        ConvlabError
            As for `check`, and before any file is changed.
        """
        old_digests = self._verify_existing_files(files)
        new_digests = {name: _compute_digest(content) for name, content in files.items()}
        self.path.mkdir(parents=True, exist_ok=True)
        # An interrupted run leaves a mixture of old and new files, so both are recorded first.
        self._write_manifest(old_digests, new_digests)
        for name, content in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            write_atomically(self.path / name, content)
        for name in old_digests.keys() - files.keys():
            (self.path / name).unlink(missing_ok=True)
        self._write_manifest(new_digests)

    @property
    def _manifest_path(self) -> Path:
        return self.path / f".convlab-{self.report_name}.json"

    def _verify_existing_files(self, new_names: Iterable[str]) -> dict[str, str]:
        """Return the digests of the previous report's files. Raise for a file of the user's."""
        paths = [self.path / name for name in new_names]
        for directory in (self.path, *(self.path / name for name in self.subdirectories)):
            _check_writable(directory)
            paths += [path for path in directory.glob("*") if self._is_report_path(path)]
        existing = {self._get_name(path): path for path in paths if os.path.lexists(path)}
        # convlab writes only regular files, so a link or a directory is the user's.
        digests = {
            name: _compute_digest(path.read_bytes())
            for name, path in existing.items()
            if path.is_file(follow_symlinks=False)
        }
        if os.path.lexists(self._manifest_path):
            recorded = self._read_manifest().sha256
            owned = {name for name, digest in digests.items() if digest in recorded.get(name, ())}
        else:
            owned = find_legacy_files(self.path, f"{self.report_name}.html", digests)
        if conflicts := sorted(existing.keys() - owned):
            names = ", ".join(conflicts[:_MAX_LISTED_CONFLICTS])
            ellipsis = ", ..." * (len(conflicts) > _MAX_LISTED_CONFLICTS)
            raise ConvlabError(
                f"The output directory {self.path} has files that convlab did not write, or that "
                f"were modified since, under names that it needs: {names}{ellipsis}. They were "
                "left unchanged. Move them, or choose another output directory."
            )
        for path in existing.values():
            check_output_file(path)  # a read-only file is neither replaced nor deleted
        return digests

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _is_report_path(self, path: Path) -> bool:
        return re.fullmatch(self.name_pattern, self._get_name(path)) is not None

    def _read_manifest(self) -> _Manifest:
        try:
            return msgspec.json.decode(self._manifest_path.read_bytes(), type=_Manifest)
        except msgspec.DecodeError as error:
            raise ConvlabError(
                f"{self._manifest_path} is not a manifest of convlab's output: {error}. Move it, "
                "or choose another output directory."
            ) from error

    def _write_manifest(self, *digest_tables: Mapping[str, str]) -> None:
        sha256: dict[str, list[str]] = {}
        for digests in digest_tables:
            for name, digest in digests.items():
                sha256.setdefault(name, []).append(digest)
        content = msgspec.json.encode(_Manifest(sha256), order="sorted")
        write_atomically(self._manifest_path, msgspec.json.format(content, indent=1) + b"\n")


def _check_writable(directory: Path) -> None:
    """Raise `ConvlabError` unless `directory` can be written, or created and then written."""
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise ConvlabError(f"{directory} cannot be written: {ancestor} is not a directory.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise ConvlabError(f"{directory} cannot be written: permission denied.")


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
