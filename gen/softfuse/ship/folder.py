"""Writes a command's output folder without ever replacing a file that softfuse did not write."""

import hashlib
from pathlib import Path

RECORD = ".softfuse-files"


def check(folder: Path, files: dict[str, bytes | None]) -> set[tuple[str, str]]:
    """Raises FileExistsError if a file is in the way. Returns the digest and name of each that was written before."""
    record = folder / RECORD
    lines = record.read_text(encoding="utf-8").splitlines() if record.is_file() else []
    written = {(line[:64], line[66:]) for line in lines}
    for name, content in files.items():
        path = folder / name
        if not path.exists(follow_symlinks=False):
            continue
        found = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        if found is None or (found != content and _line(found, name) not in written):
            raise FileExistsError(
                f"{path} was not written by softfuse, or has been edited. Move it, or choose another folder"
            )
    return written


def write(folder: Path, files: dict[str, bytes]) -> None:
    """Also removes what an earlier run wrote and this one does not, unless it has been edited."""
    before = check(folder, dict(files))
    now = {_line(content, name) for name, content in files.items()}
    # Recorded first, so that a run that is interrupted can be repeated.
    _write_record(folder, before | now)
    for name, content in files.items():
        _replace(folder / name, content)
    for digest, name in before:
        path = folder / name
        stale = name not in files and path.resolve().is_relative_to(folder.resolve()) and path.is_file()
        if stale and _line(path.read_bytes(), name) == (digest, name):
            path.unlink()
    _write_record(folder, now)


def _line(content: bytes, name: str) -> tuple[str, str]:
    return hashlib.sha256(content).hexdigest(), name


def _write_record(folder: Path, lines: set[tuple[str, str]]) -> None:
    text = "".join(f"{digest}  {name}\n" for digest, name in sorted(lines, key=lambda line: line[::-1]))
    _replace(folder / RECORD, text.encode())


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".softfuse-draft")
    draft.write_bytes(content)
    draft.replace(path)
