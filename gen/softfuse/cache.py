"""Compiled kernels on disk, safe to share between processes.

An entry is `<fingerprint>.kernel`: a SHA-256 of the fingerprint and the cubin, then the cubin. It
is published by rename, and one that fails its checksum is compiled again.
"""

import hashlib
import logging
import os
import re
import time
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from softfuse import compiler
from softfuse.kernel import MissingKernel, may_compile
from softfuse.operations import Config, describe
from softfuse.render import render

log = logging.getLogger("softfuse")


def directory() -> Path:
    if chosen := os.environ.get("SOFTFUSE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "softfuse"


def entries() -> list[Path]:
    return sorted(directory().glob("*.kernel"))


def clear() -> None:
    """Removes only what the cache itself writes."""
    for path in directory().glob("*"):
        if re.fullmatch(r"[0-9a-f]{64}\.(kernel|lock|draft)", path.name):
            path.unlink(missing_ok=True)


def cubin(config: Config, architecture: str) -> bytes:
    """The config's compiled kernel, from the cache if it is there."""
    source = render(config)
    entry = directory() / f"{compiler.fingerprint(source, architecture)}.kernel"
    if cached := _read(entry):
        return cached
    if not may_compile():
        raise MissingKernel(
            f"SOFTFUSE_JIT=0 forbids compiling, and neither a bundle nor {directory()} has this {architecture} kernel: "
            f"{describe(config)}."
        )
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
        except OSError as error:
            _report_unwritable(error)
            return _compile(config, source, architecture)
        if cached := _read(entry):
            return cached
        compiled = _compile(config, source, architecture)
        _write(entry, compiled)
        return compiled


def _compile(config: Config, source: str, architecture: str) -> bytes:
    # A warning, because logging shows nothing milder unless asked, and the pause needs explaining.
    log.warning("softfuse: compiling %s. This takes a few seconds, once.", describe(config))
    start = time.perf_counter()
    compiled, report = compiler.compile_source(source, architecture)
    log.info("softfuse: compiled in %.1f s", time.perf_counter() - start)
    log.debug(report)
    return compiled


def _checksum(entry: Path, compiled: bytes) -> bytes:
    return hashlib.sha256(entry.stem.encode() + compiled).digest()


def _read(entry: Path) -> bytes | None:
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    checksum, compiled = content[:32], content[32:]
    return compiled if checksum == _checksum(entry, compiled) else None


def _write(entry: Path, compiled: bytes) -> None:
    # The lock makes the draft's name ours alone, and a killed writer's draft is simply overwritten.
    draft = entry.with_suffix(".draft")
    try:
        draft.write_bytes(_checksum(entry, compiled) + compiled)
        draft.replace(entry)
    except OSError as error:
        _report_unwritable(error)


def _report_unwritable(error: OSError) -> None:
    log.warning("softfuse: cannot keep this kernel (%s). Set SOFTFUSE_CACHE_DIR to a writable folder.", error)
