"""Choosing, planning, rendering and compiling. None of it needs a GPU."""

import json
import random
import re
import runpy
import subprocess
import sys
import tomllib
from dataclasses import asdict, replace
from itertools import product
from math import prod
from pathlib import Path

import pytest
import torch
from cutlass_library import DataType

import softfuse
from routes import meta
from softfuse import compiler
from softfuse.expr import evaluate
from softfuse.layout import Strided, fit
from softfuse.operations import choose, plan_of
from softfuse.plan import Plan, divisors
from softfuse.problem import ARCHITECTURES, DEVICES, HOPPER, Spec
from softfuse.pytorch.api import describe_call
from softfuse.pytorch.lower import lower
from softfuse.render import render
from softfuse.ship.call import Call

ROOT = Path(__file__).parents[1]


def gemm(batch, m, n, k, dtype=torch.float16, **options):
    a, b = meta(batch, m, k, dtype=dtype), meta(batch, n, k, dtype=dtype).mT
    return softfuse.explain(softfuse.matmul_softmax, a, b, **options)


def test_emitted_examples_are_current():
    stored = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("emitted/*.cu")}
    assert stored == runpy.run_path(ROOT / "emitted/regenerate.py")["sources"](), "run emitted/regenerate.py"


def test_the_generator_does_not_import_torch():
    script = "import sys, softfuse.cache, softfuse.launch, softfuse.rows.choose; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


OPTIONS = {
    "plain": lambda n: {},
    "bias": lambda n: {"bias": meta(2, 200, n), "log": True},
    "masks": lambda n: {"bias": meta(n, dtype=torch.float32), "mask": meta(200, n, dtype=torch.bool)},
    "strided": lambda n: {"bias": meta(200, 1), "out": meta(2, n, 200, dtype=torch.float32).mT},
}


def compiled(config, architecture="sm_90a"):
    cubin, report = compiler.compile_source(render(config), architecture)
    assert cubin.startswith(b"\x7fELF") and all(launch.entry.encode() in cubin for launch in plan_of(config).launches)
    assert "serialized" not in report
    return report


@pytest.mark.parametrize(("index", "strategy"), list(enumerate(softfuse.STRATEGIES[1:])))
@pytest.mark.parametrize(("turn", "options"), list(enumerate(OPTIONS)))
def test_gemm_kernels_compile(index, strategy, turn, options):
    """Every strategy with every kind of option, rotating through alignments, depths and layouts."""
    n = (200 if strategy in ("direct", "resident") else 1000) - (index + turn) % 2
    k = 64 if strategy == "resweep" or (index + turn) % 4 < 2 else 1024
    a = meta(2, k, 200).mT if turn == 1 else meta(2, 200, k)
    b = meta(2, k, n) if turn >= 2 else meta(2, n, k).mT
    compiled(softfuse.explain("matmul_softmax", a, b, strategy=strategy, **OPTIONS[options](n)).config)


@pytest.mark.parametrize(
    ("options", "n", "depth", "probs"),
    [("plain", 77, 40, False), ("masks", 1000, 80, True), ("plain", 999, 256, True), ("plain", 4096, 128, False)],
)
def test_attention_kernels_compile(options, n, depth, probs):
    q, k = meta(32, 8, 200, depth), meta(32, 2, n, depth)
    compiled(softfuse.explain("attention", q, k, k, return_probs=probs, **OPTIONS[options](n)).config)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize("n", [10, 77, 1024, 50257, 2**24])
@pytest.mark.parametrize("options", OPTIONS)
def test_row_kernels_compile(architecture, n, options):
    report = compiled(softfuse.explain("softmax", meta(2, 200, n), **OPTIONS[options](n)).config, architecture)
    if options == "plain":
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


def workload_calls():
    table = tomllib.loads((ROOT / "benchmarks/workloads.toml").read_text(encoding="utf-8"))
    renamed = {"queries": "m", "keys": "n", "depth": "k", "rows": "m"}
    for kind, op in {"gemm": "matmul_softmax", "rows": "softmax", "attention": "attention"}.items():
        for entry in table[kind]:
            name, hiding = entry.pop("name"), {entry.pop("mask"): True} if "mask" in entry else {}
            yield pytest.param(
                Call(op, **{renamed.get(key, key): value for key, value in entry.items()}, **hiding), id=name
            )


@pytest.mark.parametrize("call", list(workload_calls()))
def test_workload_kernels_fit_their_gpus(call):
    """Each workload on Hopper and on one other GPU."""
    others = [device for device in DEVICES.values() if device != HOPPER]
    for device in (HOPPER, others[(call.m + call.n + call.k + call.batch) % len(others)]):
        problem = call.problem(device)
        config = choose(problem, device)[0]
        report, plan = compiled(config, device.architecture), plan_of(config)
        values = plan.resolve(problem.values(device))
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
        assert all(evaluate(launch.shared_bytes, values) <= device.shared_bytes for launch in plan.launches)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("op", ["matmul_softmax", "attention"])
def test_float32_compiles_for_every_architecture(architecture, op):
    device = ARCHITECTURES[architecture]
    call = Call(op, "float32", batch=9, m=300, n=999, k=64, bias="full", tf32=device.capability in (86, 90, 120))
    code, _ = compiler.compile_source(render(choose(call.problem(device), device)[0]), architecture)
    assert b".version 9.0\n.target sm_80" in code if device.as_ptx else code.startswith(b"\x7fELF")


def test_wide_resident_rows_compile_with_a_row_major_b():
    config = softfuse.explain("matmul_softmax", meta(40, 300, 64), meta(40, 64, 320)).config
    assert config.strategy == "resident"
    compiled(config)


def test_sweeping_n_needs_few_kernels():
    assert len({gemm(8, 512, n, 64).config for n in range(1, 4097, 3)}) <= 36
    assert len({softfuse.explain("softmax", meta(4096, n)).config for n in range(1, 4097)}) <= 36


def test_auto_writes_once_where_it_can():
    assert gemm(1536, 197, 197, 64).strategy == "resident"
    assert gemm(1, 8192, 8192, 768).strategy == "exchange"
    assert gemm(1, 16384, 100_000, 64).strategy == "two_pass"
    assert "two_pass, because" in str(gemm(1, 2048, 128256, 4096))


def test_only_operands_that_tma_cannot_read_are_copied():
    assert gemm(400, 100, 77, 40).copied == ()
    assert gemm(400, 100, 77, 41).copied == ("a", "b")
    assert softfuse.explain("matmul_softmax", meta(40000, 64), meta(64, 77)).copied == ("b",)
    assert gemm(4, 100, 77, 41, strategy="direct").copied == ()


def test_one_row_repeated_over_the_batch_finds_a_kernel():
    assert softfuse.explain("matmul_softmax", meta(1, 1, 64).expand(5, 1, 64), meta(64, 600)).copied == ()
    q, k = meta(1, 1, 1, 64).expand(1, 6, 1, 64), meta(1, 2, 9, 64)
    assert softfuse.explain("attention", q, k, k).copied == ()
    assert softfuse.explain("attention", q[..., :0], k[..., :0], k).copied == ("q", "k")


@pytest.mark.parametrize("seed", range(8))
def test_any_problem_gets_a_plan_that_fits(seed):
    rng = random.Random(seed)
    for _ in range(60):
        batch, m, n, k = (int(2 ** rng.uniform(0, top)) for top in (8, 13, 19, 13))
        hopper = replace(HOPPER, sms=rng.choice([14, 114, 132]), largest_cluster=rng.choice([1, 8, 16]))
        device, dtype = rng.choice([hopper] * 4 + [*DEVICES.values()]), rng.choice([torch.float16, torch.float32])
        options = {"bias": rng.choice([None, meta(m, n, dtype=torch.float32)]), "causal": rng.random() < 0.5}
        options |= {
            "mask": rng.choice([None, meta(m, n, dtype=torch.bool)]),
            "out_dtype": rng.choice([None, torch.float32]),
        }
        x = rng.choice([meta(batch, m, n), meta(n, batch, m).permute(1, 2, 0)])
        calls = [
            ("matmul_softmax", (meta(batch, m, k, dtype=dtype), meta(batch, k, n, dtype=dtype)), options),
            ("softmax", (x,), options),
        ]
        q, keys = (meta(batch, 1, length, 1 + k % 256, dtype=dtype) for length in (m, n))
        calls.append(("attention", (q, keys, keys), {name: options[name] for name in ("bias", "mask", "causal")}))
        for call in [*calls, ("softmax", (x, 1), {})]:
            lowered = lower(describe_call(*call), device)
            problem = lowered.pieces[0].problem
            config = choose(problem, device)[0]
            plan = plan_of(config)
            values = plan.resolve(problem.values(device))
            assert not plan.unmet(values) and Plan.from_data(json.loads(json.dumps(asdict(plan)))) == plan
            for launch in plan.launches:
                threads, blocks = evaluate(launch.threads, values), evaluate(launch.blocks, values)
                assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
                assert blocks % evaluate(launch.cluster, values) == 0
                assert evaluate(launch.shared_bytes, values) <= device.shared_bytes
                assert blocks <= device.sms * getattr(config, "blocks", 1) or not launch.cooperative
            result_bytes = batch * m * n * (4 if call[2].get("out_dtype") else call[1][0].element_size())
            assert evaluate(plan.workspace_bytes, values) <= 0.05 * result_bytes + 2**20


@pytest.mark.parametrize("seed", range(40))
def test_fitted_axes_reach_every_element_once(seed):
    rng = random.Random(seed)
    shape = (*(rng.choice([1, 2, 3]) for _ in range(rng.randint(1, 6))), 1)

    def strides():
        kept = [size if rng.random() < 0.7 else 1 for size in shape]
        return tuple(prod(kept[axis + 1 :]) * (size > 1) for axis, size in enumerate(kept))

    tensors = {name: Strided(DataType.u8, strides(), 0) for name in ("x", "bias", "out")}
    expected = [
        tuple(sum(map(prod, zip(index, t.strides, strict=True))) for t in tensors.values())
        for index in product(*map(range, shape))
    ]
    reached = [
        tuple(
            piece.offsets[name] + sum(map(prod, zip(index, (*view.batch, view.row), strict=True)))
            for name, view in piece.problem.views.items()
        )
        for piece in fit(Spec("softmax", DataType.f16, DataType.f16), shape, 0, seed % 2, tensors)
        for index in product(*map(range, (*piece.problem.batch, piece.problem.m)))
    ]
    assert sorted(reached) == sorted(expected)


def test_divisors_are_exact():
    rng = random.Random(0)
    for d in [1, 2, 3, 7, 2**30 + 1, 2**31 - 1, *(rng.randrange(1, 2 ** rng.randint(1, 31)) for _ in range(300))]:
        _, multiplier, shift = (evaluate(member, {"d": d}) for member in divisors("d")[0].members)
        last = (2**31 - 1) // d * d
        assert multiplier < 2**32
        assert all(x * multiplier >> shift == x // d for x in (0, d - 1, d, last - 1, last, 2**31 - 1))


@pytest.mark.parametrize("text", ["__import__('os')", "m.real.imag", "m ** m", "[m]", "1.5", "open(m)"])
def test_expressions_are_data(text):
    with pytest.raises(ValueError, match="not allowed"):
        evaluate(text, {"m": 2})
