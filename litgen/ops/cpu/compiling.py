"""Compile kernels through a cache on disk that is only ever an optimisation.

Numba's own cache trusts what it reads, fails when it cannot write, and numbers its files in an index that concurrent
writers mix up. Here an entry is one file, named and checksummed by all that its code depends on. Anything else is
a miss.
"""

import hashlib
import logging
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.core.typing import Signature

from litgen.ops import batch, packed, quantized_kv
from litgen.ops.forking import kernel_setup_lock

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _source_digest() -> str:
    """Hash the kernels' sources, and those of the constants that are compiled into them."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    paths += [Path(batch.__file__), Path(packed.__file__), Path(quantized_kv.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_BUILD = (_source_digest(), numba.__version__, llvmlite.__version__)


@cache
def _announce_compiling() -> None:
    logging.getLogger("litgen").warning("Compiling CPU kernels, which takes some seconds the first time.")


class CacheFiles:
    """The entries of one function. Numba's key holds the signature, the CPU's name and its features."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(repr((_BUILD, key)).encode()).hexdigest()
        return self._folder / f"{self._name}.{digest[:32]}.nbc"

    @staticmethod
    def _checksum(path: Path, payload: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + payload).digest()

    def load(self, key: object) -> object | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        payload = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != self._checksum(path, payload):
            return None
        return pickle.loads(payload)

    def save(self, key: object, entry: object) -> None:
        path = self._path(key)
        payload = serialize.dumps(entry)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            temporary.write_bytes(self._checksum(path, payload) + payload)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


class _DiskCache(FunctionCache):
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._cache_file = CacheFiles(Path(self.cache_path), self._impl.filename_base)

    def load_overload(self, signature: Signature, context: object) -> object | None:
        compiled = super().load_overload(signature, context)
        if compiled is None:
            _announce_compiling()
        return compiled

    def save_overload(self, signature: Signature, compiled: object) -> None:
        with suppress(OSError):  # the disk is full, or has become read-only
            super().save_overload(signature, compiled)


def _cache_for(function: Callable[..., None]) -> _DiskCache | NullCache:
    try:
        return _DiskCache(function)
    except (RuntimeError, OSError):  # there is nowhere to write a cache
        _announce_compiling()
        return NullCache()


def compile_kernel(kernel: Callable[..., None], signature: Signature) -> CFunc:
    """Compile a function for native code to call. Its address is valid as long as the result lives."""
    with kernel_setup_lock:
        compiled = CFunc(kernel, (signature.args, signature.return_type), locals={}, options={"error_model": "numpy"})
        compiled._cache = _cache_for(kernel)  # type: ignore[attr-defined]
        compiled.compile()
    return compiled


def compile_entry_point(function: Callable[..., None], signature: Signature, *, parallel: bool) -> Callable[..., None]:
    """Compile a function for Python to call, which releases the GIL."""
    with kernel_setup_lock:
        dispatcher = numba.njit(function, error_model="numpy", parallel=parallel, nogil=True)
        dispatcher._cache = _cache_for(function)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
    return dispatcher
