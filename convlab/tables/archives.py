"""Decompression of data files."""

import io
from importlib import import_module
from pathlib import PurePath
from zipfile import ZipFile

from convlab.errors import ConvlabError

_CODECS = {
    ".gz": ("gzip", b"\x1f\x8b"),
    ".bz2": ("bz2", b"BZh"),
    ".xz": ("lzma", b"\xfd7zXZ"),
    ".zst": ("zstd", b"\x28\xb5\x2f\xfd"),
}
"""For each extension, the module of the `compression` package and the file signature."""


def decompress_file(name: str, content: bytes) -> tuple[str, bytes]:
    """Return the name and content of the file inside, or the arguments if it is uncompressed."""
    path = PurePath(name)
    if path.suffix.lower() in _CODECS:
        return path.stem, decompress_by_signature(content)
    if path.suffix.lower() != ".zip":
        return name, content
    with ZipFile(io.BytesIO(content)) as archive:
        # macOS adds a hidden metadata file for each member.
        members = [
            member.filename
            for member in archive.infolist()
            if not (member.is_dir() or PurePath(member.filename).name.startswith("."))
        ]
        if len(members) != 1:
            raise ConvlabError(
                f"The archive has {len(members)} files instead of one. Extract the data file."
            )
        return members[0], archive.read(members[0])


def decompress_by_signature(content: bytes) -> bytes:
    """Decompress `content` with the codec that its signature identifies, if any."""
    for module_name, signature in _CODECS.values():
        if content.startswith(signature):
            return import_module(f"compression.{module_name}").decompress(content)
    return content
