"""The kernel cache, with real compiles of a small kernel."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from cutlass_library import DataType

from softfuse import cache, compiler
from softfuse.kernel import MissingKernel
from softfuse.problem import Spec
from softfuse.rows.config import RowConfig

CONFIG = RowConfig(Spec("softmax", DataType.f16, DataType.f16), "held", width=8, vectors=1)
PREAMBLE = f"import sys; sys.path.insert(0, {os.path.dirname(__file__)!r}); from test_cache import *\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "a cache; with $odd 'characters'"
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(folder))
    return folder


def get():
    return cache.cubin(CONFIG, "sm_90a")


def start(script="get()"):
    return subprocess.Popen([sys.executable, "-c", PREAMBLE + script], stderr=subprocess.PIPE, text=True)


def compiles(process):
    log = process.communicate(timeout=120)[1]
    assert process.returncode == 0, log
    return log.count("compiling")


def test_eight_processes_compile_once():
    assert sum(map(compiles, [start() for _ in range(8)])) == 1
    assert len(cache.entries()) == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:500] + b"??" + b[502:]])
def test_a_damaged_entry_is_rebuilt(damage):
    good = get()
    (entry,) = cache.entries()
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert get() == good and entry.read_bytes() == intact


def test_a_process_killed_while_compiling_blocks_nobody():
    killed = start("compiler.compile_source = lambda *_: os.kill(os.getpid(), signal.SIGKILL); get()")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert compiles(start()) == 1 and compiles(start()) == 0


def test_a_changed_header_recompiles_whatever_its_time(tmp_path):
    headers = shutil.copytree(compiler.own_headers(), tmp_path / "include")
    script = f"import pathlib; compiler.own_headers = lambda: pathlib.Path({str(headers)!r}); get()"
    get()
    assert compiles(start(script)) == 0
    header = headers / "softfuse/stats.cuh"
    before = header.stat()
    header.write_bytes(header.read_bytes().replace(b"// The", b"// the", 1))
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiles(start(script)) == 1


def test_architectures_do_not_share_an_entry():
    assert get() != cache.cubin(CONFIG, "sm_80") and len(cache.entries()) == 2


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch, caplog):
    # A file in the folder's place stops root too, which permissions do not.
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("SOFTFUSE_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert get().startswith(b"\x7fELF") and "SOFTFUSE_CACHE_DIR" in caplog.text


def test_compiling_can_be_forbidden(monkeypatch):
    monkeypatch.setenv("SOFTFUSE_JIT", "0")
    with pytest.raises(MissingKernel, match=r"SOFTFUSE_JIT=0 .* softmax f16"):
        get()
    monkeypatch.delenv("SOFTFUSE_JIT")
    cubin = get()
    monkeypatch.setenv("SOFTFUSE_JIT", "0")
    assert get() == cubin
