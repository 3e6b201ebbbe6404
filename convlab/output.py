"""Atomic file output: a reader sees the previous content or the new content, never a part."""

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from convlab.errors import ConvlabError


def check_output_file(
    path: Path, input_paths: Iterable[Path] = (), suffixes: Sequence[str] = ()
) -> None:
    """Check, before any computation, that `path` can be written and is not an input file.

    Parameters
    ----------
    path
        The output file, which may exist.
    input_paths
        The files that the caller reads. They are compared with `path` by inode, so links and
        other spellings of one file are equal.
    suffixes
        The permitted suffixes of `path`, in lower case. By default any suffix is permitted.

    Raises
    ------
    ConvlabError
        If `path` is one of `input_paths`, is a directory, has another suffix, or cannot be written.
    """
    for input_path in input_paths:
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise ConvlabError(f"{path} is the input file {input_path}. Choose another output.")
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise ConvlabError(f"{path} cannot be written: name a file in a directory that exists.")
    if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        raise ConvlabError(f"{path} cannot be written: permission denied.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise ConvlabError(f"{path} must have a name that ends in {' or '.join(suffixes)}.")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file beside `path`, then rename that file to `path`.

    A symbolic link is followed and remains a link. An existing file keeps its permissions, and its
    owner and group where the process may set them. A device, a pipe or an open file descriptor,
    such as /dev/stdout, cannot be replaced by renaming, so it is written directly.

    Parameters
    ----------
    path
        The output file. Its directory must exist.
    content
        The complete new content.

    Raises
    ------
    OSError
        If `path` is read-only or the write fails. The error names `path`, and a regular file keeps
        its previous content.
    """
    try:
        try:
            previous_status = path.stat()
        except FileNotFoundError:
            _replace_file(path.resolve(), content, None)
            return
        if (descriptor := _find_descriptor(path)) is not None:
            with os.fdopen(descriptor, "wb", closefd=False) as stream:
                stream.write(content)
        elif not stat.S_ISREG(previous_status.st_mode):
            path.write_bytes(content)
        elif os.access(path, os.W_OK):  # a rename would ignore the file's own permissions
            _replace_file(path.resolve(), content, previous_status)
        else:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that an existing `path` denotes (1 for /dev/stdout), or None."""
    descriptor_directory = Path("/dev/fd").resolve()
    while path.parent.resolve() != descriptor_directory:
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)


def _replace_file(path: Path, content: bytes, previous_status: os.stat_result | None) -> None:
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.tmp")
    # A replacement stays private until it has the permissions of the previous file.
    temporary_path.touch(0o666 if previous_status is None else 0o600, exist_ok=False)
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # otherwise a power failure can leave an empty renamed file
        if previous_status is not None:
            _copy_permissions(previous_status, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    """Give `path` the group, owner and mode in `status`, where the process and file system can."""
    if os.name == "posix":
        with suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    with suppress(PermissionError):  # FAT and some network file systems have no modes
        path.chmod(stat.S_IMODE(status.st_mode))
