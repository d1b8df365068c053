"""Kernel lists, bundles and wheels."""

import os
import random
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import softfuse
from routes import meta
from softfuse import driver, lookup
from softfuse.cli import main
from softfuse.kernel import MissingKernel
from softfuse.operations import choose
from softfuse.problem import HOPPER
from softfuse.pytorch.api import describe_call
from softfuse.pytorch.lower import lower
from softfuse.ship import bundle, kernel_list
from softfuse.ship.select import select

FIRST = Path(__file__).with_name("bundle-format-1")
SMALL = '[[kernel]]\nop = "softmax"\nm = 100\nn = 77\n'


def problem_of(op, *inputs, **options):
    return lower(describe_call(op, inputs, options), HOPPER).pieces[0].problem


def first_calls(device):
    """What bundle-format-1 was built for."""
    q = torch.randn(2, 3, 300, 64, device=device).half()
    return [
        ("matmul_softmax", (q, q.mT), {}),
        ("attention", (q, q, q), {}),
        ("softmax", (q,), {"score_mod": softfuse.mods.soft_cap(9)}),
    ]


@pytest.fixture
def no_jit(monkeypatch, tmp_path):
    monkeypatch.setenv("SOFTFUSE_JIT", "0")
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path / "no cache"))
    lookup._generated.cache_clear()


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_BUNDLES", str(tmp_path / "first"))
    return shutil.copytree(FIRST, tmp_path / "first")


def entries(tmp_path, text):
    (tmp_path / "list.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return kernel_list.read(tmp_path / "list.toml")[1]


def test_the_first_format_still_opens_and_plans(first, no_jit, capsys):
    assert main(["inspect", str(first)]) == 0 and "All 3 kernels are intact" in capsys.readouterr().out
    for op, inputs, options in first_calls("meta"):
        problem = problem_of(op, *inputs, **options)
        kernel = lookup.find(problem, HOPPER, "auto")
        known = {
            *kernel.plan.resolve(problem.values(HOPPER)),
            "scale",
            "bias_scale",
            "workspace.address",
            "number0",
            "number1",
        }
        assert {member for *_, member in kernel.plan.slots if member.replace(".", "").isidentifier()} <= known


@pytest.mark.gpu
def test_a_bundle_runs_without_a_compiler(first, no_jit, tmp_path):
    if driver.gpu(0).device.architecture != "sm_90a":
        pytest.skip("the bundle is for Hopper")
    script = """
import sys, softfuse
from softfuse.pytorch import accuracy
q = __import__("torch").randn(2, 3, 300, 64, device="cuda").half()
calls = [(softfuse.matmul_softmax, (q, q.mT), {}), (softfuse.attention, (q, q, q), {})]
calls += [(softfuse.softmax, (q,), {"score_mod": softfuse.mods.soft_cap(9)})]
results = [op(*inputs, **options) for op, inputs, options in calls]
assert not {"jinja2", "softfuse.compiler"} & set(sys.modules)
for result, (op, inputs, options) in zip(results, calls):
    accuracy.check(result, op, *inputs, **options)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"HOME": os.devnull})


def test_a_wheel_is_found_once_installed_and_needs_no_jinja(tmp_path, monkeypatch):
    entries(tmp_path, f'name = "my_model"\n{SMALL}')
    assert main(["build", str(tmp_path / "list.toml"), "-o", str(tmp_path / "out"), "--wheel"]) == 0
    (wheel,) = (tmp_path / "out").glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", tmp_path / "site", wheel], check=True
    )
    script = """
import sys
from softfuse import launch, problem
from softfuse.ship.call import Call
assert launch.find(Call("softmax", m=100, n=77).problem(problem.HOPPER), problem.HOPPER, "auto").cubin
sys.exit(bool({"jinja2", "softfuse.compiler", "torch"} & set(sys.modules)))
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"SOFTFUSE_JIT": "0"}, cwd=tmp_path / "site"
    )


def awkward_calls():
    q, x = meta(4, 200, 3, 8, 64).permute(2, 0, 3, 1, 4), meta(9, 50, 333)
    return [
        ("softmax", (meta(100, 77),), {}),
        ("softmax", (x, 1), {"out_dtype": torch.float32}),
        ("softmax", (x[..., 1:],), {"mask": meta(332, dtype=torch.bool), "causal": True, "log": True}),
        ("matmul_softmax", (meta(8, 999, 41), meta(41, 3000)), {"bias": meta(3000, dtype=torch.float32)}),
        ("matmul_softmax", (q[0], q[1].mT), {"strategy": "two_pass", "score_mod": softfuse.mods.alibi(meta(8))}),
        ("attention", (q[0], q[1, :, :2], q[2, :, :2, :, :32]), {"bias": meta(8, 200, 200), "return_probs": True}),
    ]


@pytest.mark.parametrize("index", range(len(awkward_calls())))
def test_a_missing_kernel_gives_the_lines_that_build_it(no_jit, tmp_path, monkeypatch, index):
    op, inputs, options = awkward_calls()[index]
    problem, strategy = problem_of(op, *inputs, **options), options.get("strategy", "auto")
    monkeypatch.setenv("SOFTFUSE_RECORD", str(tmp_path / "recorded.toml"))
    for _ in range(2):
        with pytest.raises(MissingKernel, match="SOFTFUSE_JIT=0") as caught:
            lookup.find(problem, HOPPER, strategy)
    lines = str(caught.value).split("\n\n")[1]
    assert tomllib.loads(lines) == tomllib.loads((tmp_path / "recorded.toml").read_text())
    ((config, kernel),) = select(entries(tmp_path, lines))
    assert config == choose(problem, HOPPER, strategy)[0] and kernel.suits(problem.values(HOPPER))


@pytest.mark.parametrize("op", ["matmul_softmax", "softmax", "attention"])
def test_a_range_serves_every_size_in_it_and_mostly_with_the_best_kernel(tmp_path, op):
    ranges = "batch = { min = 1, max = 40 }\nm = { min = 1, max = 600 }\nn = { min = 1, max = 1500 }\n"
    kernels = [
        kernel
        for _, kernel in select(entries(tmp_path, f'[[kernel]]\nop = "{op}"\n{ranges}{"k = 64" * (op != "softmax")}'))
    ]
    rng, best = random.Random(0), 0
    for _ in range(100):
        batch, m, n = (round(top ** rng.random()) for top in (40, 600, 1500))
        q, k = meta(batch, 1, m, 64), meta(batch, 1, n, 64)
        problem = problem_of(op, *{"softmax": (meta(batch, m, n),), "attention": (q, k, k)}.get(op, (q, k.mT)))
        found = next(kernel for kernel in kernels if kernel.suits(problem.values(HOPPER)))
        best += found.strategy == choose(problem, HOPPER)[0].strategy
    assert best >= 85


@pytest.mark.parametrize(
    ("strategy", "widest"), [("direct", 512), ("resident", 256), ("resweep", 999), ("exchange", 999)]
)
def test_a_range_serves_every_size_with_a_named_strategy(tmp_path, strategy, widest):
    ranges = f"m = {{ min = 1, max = 600 }}\nn = {{ min = 1, max = {widest} }}\nk = {{ min = 8, max = 128 }}\n"
    chosen = select(entries(tmp_path, f'[[kernel]]\nop = "matmul_softmax"\nstrategy = "{strategy}"\n{ranges}'))
    rng = random.Random(0)
    for _ in range(200):
        m, n, k = rng.randint(1, 600), rng.randint(1, widest), rng.randint(8, 128)
        values = problem_of("matmul_softmax", meta(m, k), meta(n, k).mT, strategy=strategy).values(HOPPER)
        assert any(kernel.serves(values) for _, kernel in chosen), (m, n, k)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"at least one \[\[kernel\]\]"),
        (SMALL.replace("[[kernel]]", "[kernel]"), r"at least one \[\[kernel\]\]"),
        (SMALL + "dtpye = 1", "number 1: 'dtpye' is not a key. Did you mean 'dtype'"),
        (SMALL + 'dtype = "fp16"', "dtype must be one of \"float16\", .* not 'fp16'"),
        (SMALL + "log = 1", "log must be one of false, true"),
        (SMALL + "batch = []", "batch must be a whole number"),
        (SMALL + "batch = { min = 9, max = 2 }", "batch must be .* range"),
        (SMALL + "k = 64", "softmax has no k"),
        (SMALL.replace("softmax", "attention"), "k is missing"),
        (SMALL + 'architectures = ["sm_75"]', 'architectures must be one of "sm_80"'),
        ('name = "../up"\n' + SMALL, "name must be"),
        ('name = "a(); int b"\n' + SMALL, "name must be"),
        (SMALL + 'score_mod = { steps = [["score; asm()", "float", [], 0]], captures = [] }', "score_mod must be"),
        (SMALL + "layouts = { x = [1, 2] }", "layouts must give"),
        (SMALL + "m = 2\n", "not valid TOML.*line 5"),
        (SMALL.encode("utf-16"), "not UTF-8"),
        (SMALL + f"batch = {list(range(1, 100))}\nheads = {list(range(1, 100))}", "more than 2000 kernels"),
    ],
)
def test_a_mistake_in_a_list_is_named(tmp_path, text, message):
    with pytest.raises(kernel_list.ListError, match=message):
        entries(tmp_path, text)


def test_a_list_saved_on_windows_reads_the_same(tmp_path):
    assert entries(tmp_path, SMALL.replace("\n", "\r\n").encode("utf-8-sig")) == entries(tmp_path, SMALL)


def test_vast_ranges_are_refused_before_any_is_tried(tmp_path, monkeypatch):
    monkeypatch.setattr("softfuse.ship.select.choose", None)
    ranges = "".join(f"{key} = {{ min = 1, max = 40000 }}\n" for key in ("batch", "m", "n", "k"))
    with pytest.raises(kernel_list.ListError, match="more than 50000 trial sizes"):
        select(entries(tmp_path, f'[[kernel]]\nop = "matmul_softmax"\n{ranges}'))


def edit_manifest(folder, old, new):
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_manifest(folder, '"format": 1', '"format": 2'), "manifest.json has format 2"),
        (lambda folder: edit_manifest(folder, "n <=", "n >="), "manifest.json is damaged"),
        (lambda folder: (folder / "manifest.json").write_text("[1"), "manifest.json is damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "is not a bundle"),
        (lambda folder: next(folder.glob("*.cubin")).write_bytes(b"x"), ".cubin is damaged"),
        (lambda folder: next(folder.glob("*.cubin")).unlink(), ".cubin is missing"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(first, capsys, damage, message):
    damage(first)
    assert main(["inspect", str(first)]) == 1 and message in capsys.readouterr().err


def test_a_recalled_kernel_is_compiled_again_or_refused(first, no_jit, monkeypatch):
    op, inputs, options = first_calls("meta")[2]
    problem = problem_of(op, *inputs, **options)
    shipped = lookup.find(problem, HOPPER, "auto")
    monkeypatch.setattr(
        bundle, "RECALLS", (bundle.Recall((bundle.Bundle(first).generator,), "^softmax", "it is wrong"),)
    )
    with pytest.raises(MissingKernel, match=r"recalled .* it is wrong"):
        lookup.find(problem, HOPPER, "auto")
    monkeypatch.delenv("SOFTFUSE_JIT")
    assert lookup.find(problem, HOPPER, "auto") is not shipped


def test_build_leaves_a_strangers_manifest_alone(tmp_path, capsys):
    entries(tmp_path, SMALL)
    (tmp_path / "manifest.json").write_text("{}")
    assert main(["build", str(tmp_path / "list.toml"), "-o", str(tmp_path)]) == 1
    assert "was not written by softfuse" in capsys.readouterr().err and (tmp_path / "manifest.json").read_text() == "{}"


def test_a_c_library_with_gradients_is_refused_before_compiling(tmp_path, capsys, no_jit):
    entries(tmp_path, SMALL.replace("softmax", "softmax_backward"))
    assert main(["build", str(tmp_path / "list.toml"), "-o", str(tmp_path / "out"), "--library"]) == 1
    assert "the C interface has no softmax_backward" in capsys.readouterr().err


def test_clearing_the_cache_leaves_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    for name in ("a" * 64 + ".kernel", "a" * 64 + ".lock", "thesis.draft"):
        (tmp_path / name).touch()
    assert main(["cache", "--clear"]) == 0 and os.listdir(tmp_path) == ["thesis.draft"]
