"""The disk cache of compiled kernels.

numba chooses the directory and serializes the machine code. Its file format is replaced, for three
reasons: it has no checksum, so a damaged file raises an error or is executed; it is invalidated
only by a change to the kernel's own source file; and its index can be left pointing at the wrong
specialization when two processes write at once. Here each specialization is one file, written
atomically, that starts with a digest of the sources and of its own payload.
"""

import hashlib
import inspect
import logging
import pickle
import sys
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps

from convlab.output import write_atomically

COMPILE_MESSAGE = "Compiling numerical kernels (first run only, about 10 s)."
_DIGEST_SIZE = hashlib.sha256().digest_size


@cache
def _hash_sources(directory: Path) -> bytes:
    """Return a digest of the Python files in `directory`."""
    sources = sorted(directory.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


@cache
def _log_compile_message() -> None:
    """Log `COMPILE_MESSAGE`, once in a process."""
    logging.getLogger("convlab").warning(COMPILE_MESSAGE)


class _ChecksummedFiles:
    """Stores the specializations of `function` in `directory`, for numba's `FunctionCache`.

    A file is valid only if it was written with the same `stamp`.
    """

    def __init__(self, function: Any, directory: Path, variant: str, stamp: bytes) -> None:
        self._directory, self._variant, self._stamp = directory, variant, stamp
        self._name = function.__qualname__
        self._prefix = f"{Path(inspect.getfile(function)).stem}.{function.__name__}"

    def load(self, key: Any) -> Any:
        """Return the entry for `key`, or None if it is missing, stale or damaged."""
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        digest, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        return pickle.loads(payload) if digest == self._compute_digest(payload) else None

    def save(self, key: Any, entry: Any) -> None:
        """Write the entry for `key`, replacing any previous file."""
        payload = dumps(entry)
        write_atomically(self._get_path(key), self._compute_digest(payload) + payload)

    def _compute_digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._stamp + payload).digest()

    def _get_path(self, key: Any) -> Path:
        """`key` holds the argument types, the processor's features and a hash of the bytecode."""
        checks_bounds = numba.config.BOUNDSCHECK  # type: ignore[attr-defined]
        identity = self._name, key, self._variant, checks_bounds, sys.implementation.cache_tag
        suffix = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        return self._directory / f"{self._prefix}-{suffix}.nbc"


class KernelCache(NullCache):
    """The cache of one dispatcher. A file that cannot be read or written costs a compilation.

    Parameters
    ----------
    function
        The Python function that the dispatcher compiles.
    variant
        Distinguishes compiler configurations, whose machine code must not be mixed.
    needs_runtime
        Whether the machine code calls numba's memory manager. If not, loading it skips the
        initialization of numba's library, which takes a sixth of a short command's time.
    """

    def __init__(self, function: Any, variant: str, needs_runtime: bool) -> None:
        self._function, self._variant, self._needs_runtime = function, variant, needs_runtime
        # Hashed on import, so that a later edit cannot label the old code with the new digest.
        directories = Path(__file__).parent, Path(inspect.getfile(function)).parent
        versions = f"{numba.__version__} {llvmlite.__version__}".encode()
        self._stamp = versions + b"".join(map(_hash_sources, directories))

    @cached_property
    def _storage(self) -> Any:
        """numba's cache on our file format, or None if no cache directory is writable."""
        try:
            storage: Any = FunctionCache(self._function)
        except RuntimeError:
            return None
        storage._cache_file = _ChecksummedFiles(
            self._function, Path(storage.cache_path), self._variant, self._stamp
        )
        return storage

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached specialization for the signature `sig`, or None if there is none."""
        result = None
        if storage := self._storage:
            load = storage.load_overload if self._needs_runtime else storage._load_overload
            result = load(sig, target_context)
        if result is None:
            _log_compile_message()
        return result

    def save_overload(self, sig: Any, cres: Any) -> None:
        """Store the compile result `cres`, unless the disk is full or has become read-only."""
        if self._storage:
            with suppress(OSError):
                self._storage.save_overload(sig, cres)
