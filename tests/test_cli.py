"""The command line, from the checkout and from a wheel."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from conftest import HAS_GPU
from softfuse import cli, compiler

ROOT = Path(__file__).parents[1]


def test_info_says_what_is_missing(capsys, monkeypatch):
    monkeypatch.setattr(compiler.pathfinder, "find_nvidia_header_directory", lambda _: None)
    monkeypatch.setattr(compiler, "toolkit_headers", compiler.toolkit_headers.__wrapped__)
    assert cli.main(["info"]) == 0
    report = capsys.readouterr().out
    assert "NVRTC 13" in report and "cuda_fp16.h is missing" in report and compiler.INSTALL_HINT in report


def test_a_compile_error_is_a_message(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SOFTFUSE_JIT", "0")
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    assert cli.main(["demo"]) == 1
    assert "forbids compiling" in capsys.readouterr().err


def test_no_command_prints_usage(capsys):
    with pytest.raises(SystemExit):
        cli.main([])
    assert "usage: softfuse" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["classifier_head", "clip_loss", "lc0_attention", "moe_router", "score_mods"])
def test_examples(device, name, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_snippets_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text(encoding="utf-8")
    for snippet in re.findall(r"```python\n(import .*?)```", text, re.S):
        exec(snippet, {})
    for target in re.findall(r"\]\(([\w./-]+)\)", text):
        assert (ROOT / page).parent.joinpath(target).exists(), target


def test_demo_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("gen", "templates"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(site)
    assert (site / "softfuse/templates/include/softfuse/stats.cuh").is_file()

    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "SOFTFUSE_CACHE_DIR": str(tmp_path / "cache")}
    run = subprocess.run(
        [sys.executable, "-m", "softfuse", "demo"], cwd=site, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "compiling" in run.stderr and ("speed-up" if HAS_GPU else "nothing was run") in run.stdout
