"""No state of the kernel cache stops a kernel or changes its code."""

import ctypes
import errno
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba import types

from litgen.ops.cpu import compiling


def triple(x):
    return 3 * x


def run_triple(dtype=types.int64):
    """Compile or load it, check its answer, and say whether it came from the cache."""
    compiled = compiling.compile_kernel(triple, dtype(dtype))
    c_type = ctypes.c_int64 if dtype == types.int64 else ctypes.c_double
    assert ctypes.CFUNCTYPE(c_type, c_type)(compiled.address)(14) == 42
    return compiled.cache_hits == 1


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    yield
    monkeypatch.undo()
    numba.config.reload_config()


def flip_a_bit(stored):
    middle = len(stored) // 2
    return stored[:middle] + bytes([stored[middle] ^ 1]) + stored[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda stored: stored[:-100], flip_a_bit])
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    assert not run_triple()
    (entry,) = tmp_path.rglob("*.nbc")
    entry.write_bytes(damage(entry.read_bytes()))
    assert not run_triple()
    assert run_triple()


def test_an_entry_under_another_name_is_not_run(tmp_path):
    run_triple(types.int64)
    run_triple(types.float64)
    first, second = tmp_path.rglob("*.nbc")
    stored = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(stored)
    assert not run_triple(types.int64)
    assert not run_triple(types.float64)


def test_an_entry_that_can_be_neither_read_nor_replaced(tmp_path):
    run_triple()
    (entry,) = tmp_path.rglob("*.nbc")
    entry.unlink()
    entry.mkdir()
    assert not run_triple()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch, code):
    def fail(path, _):
        path.touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert not run_triple()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_only_a_run_that_compiles_says_so(caplog):
    for expected in (1, 0):
        compiling._announce_compiling.cache_clear()
        caplog.clear()
        run_triple(types.int64)
        run_triple(types.float64)
        assert caplog.text.count("Compiling") == expected


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 CPUs")
def test_another_cpu_has_entries_of_its_own(tmp_path):
    run_triple()
    script = f"from {__name__} import run_triple; assert not run_triple()"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": os.pathsep.join(sys.path)}
    other = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert "Compiling CPU kernels" in other.stderr
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
    assert run_triple()
