"""Times softfuse beside its peers. docs/performance.md explains the method.

python benchmarks/run.py gemm rows --autotune --json results.json
"""

import argparse
import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
import torch._inductor.config

import softfuse
from softfuse.pytorch.timing import host_microseconds
from workloads import BACK_ENDS, MODES, Attention, Gemm, Rows, load

PEERS = ("eager", *MODES, *BACK_ENDS)


def sweep():
    """Rows of every scale from 1 to 2**20, at 256 MB moved."""
    lengths = {1, 2, 3, 5, 10, 24, 49, 77, 100, 197, 384, 781, 1370, 3000, 12345, 50257, 151936, 600001}
    lengths |= {2**power for power in range(2, 21)} | {2**power + 1 for power in (4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18)}
    return [Rows(f"n={n}", 2**26 // n, n) for n in sorted(lengths)]


def shapes():
    """Rows that the sweep does not have: llama.cpp's float32 sizes, and axes other than the last."""
    llama = [Rows(f"{rows}x{n}", rows, n, "float32") for rows, n in [(20480, 77), (20480, 4096), (10240, 1024)]]
    return [*llama, Rows("dim=0", 1, 32, inner=150 * 128 * 128), Rows("dim=1", 32, 150, inner=128 * 128)]


def random_gemms(seed, count=40):
    rng, drawn = random.Random(seed), []
    while len(drawn) < count:
        batch, m, n = (round(2 ** rng.uniform(low, high)) for low, high in [(-3, 9), (3, 13), (4, 16)])
        k = rng.choice([32, 64, 64, 80, 128, 128, 256, 512, 1024, 4096])
        n = n if rng.random() < 0.4 else -(-n // 8) * 8
        name = f"{max(1, batch)}x{m}x{n}x{k}"
        gemm = Gemm(name, max(1, batch), m, n, k, "bfloat16")
        if gemm.floor < 150:
            drawn.append(gemm)
    return drawn


def random_attention(seed, count=20):
    rng, drawn = random.Random(seed), []
    while len(drawn) < count:
        batch, queries, keys = (round(2 ** rng.uniform(low, high)) for low, high in [(0, 9), (4, 11), (4, 9)])
        sizes = batch, rng.choice([4, 8, 12, 16, 32]), rng.choice([keys, keys, queries]), keys
        depth = rng.choice([32, 40, 64, 64, 64, 72, 80, 128, 128, 256])
        bias, mask = rng.choice([(None, None), (None, None), ("full", None), (None, "lengths"), (None, "causal")])
        name = " ".join(["x".join(map(str, (*sizes, depth))), *["bias"] * bool(bias), *[mask] * bool(mask)])
        attention = Attention(name, *sizes, depth, "bfloat16", bias, mask)
        if attention.floor < 100:
            drawn.append(attention)
    return drawn


def attention_extremes():
    """A chess engine's batches, and keys up to where FlashAttention is at home."""
    engine = [replace(load()["lc0-128"], name=f"lc0-{batch}", batch=batch) for batch in (1, 8)]
    sizes = [(keys, depth) for depth in (64, 128) for keys in (512, 1024, 4096)]
    return engine + [
        Attention(f"{keys} keys, depth {depth}", 16384 // keys, 16, keys, keys, depth) for keys, depth in sizes
    ]


def float32():
    return [replace(load()[name], dtype="float32") for name in ("bmm-4096", "vit-197", "match-4800")]


def score_mods():
    names = ("bmm-4096", "dino-1370", "vit-attend", "swin-49")
    kinds = ("alibi", "soft cap", "window")
    return [replace(load()[name], name=f"{name}, {kind}", mod=kind) for name in names for kind in kinds]


def suites(seed):
    listed = load().values()
    return {
        "gemm": [workload for workload in listed if isinstance(workload, Gemm)],
        "rows": [workload for workload in listed if isinstance(workload, Rows)],
        "sweep": sweep(),
        "shapes": shapes(),
        "training": [load()["bmm-4096"], *(workload for workload in listed if isinstance(workload, Rows))],
        "float32": float32(),
        "score_mod": score_mods(),
        "random": random_gemms(seed),
        "attention": [workload for workload in listed if isinstance(workload, Attention)],
        "attention-random": random_attention(seed),
        "attention-extremes": attention_extremes(),
    }


def variants(workload, sets):
    """What an option, a layout or an odd N costs."""
    times = {name: workload.time_softfuse(sets, **{name: True}) for name in ("log", "return_lse")}
    others = {"b row-major": replace(workload, layout="tt"), "a column-major": replace(workload, layout="nn")}
    if workload.n % 8:
        others = {"N % 8 == 0": replace(workload, n=-(-workload.n // 8) * 8)}
        padded = replace(workload, n=-(-workload.n // 64) * 64)
        times = {"bare, N % 64 == 0": padded.time(padded.bare, padded.input_sets())}
    return times | {name: other.time_softfuse(other.input_sets()) for name, other in others.items()}


def strategies(workload, sets):
    times = {}
    for strategy in softfuse.STRATEGIES[1:]:
        try:
            times[strategy] = workload.time_softfuse(sets, strategy=strategy)
        except ValueError:
            continue  # it cannot serve this shape
    return times


def measure(workload, args):
    sets = workload.input_sets()
    times = {"softfuse": workload.time_softfuse(sets), "floor": workload.floor}
    times |= workload.time_peers(sets, args.modes)
    if isinstance(workload, Gemm):
        times |= strategies(workload, sets) if args.strategies else {}
        times |= variants(workload, sets) if args.variants else {}
    return times


def compile_peers(workload, modes, precision):
    """Leaves torch.compile's code in its cache on disk, but not the block sizes it picks on a busy GPU."""
    torch.backends.cuda.matmul.fp32_precision = precision
    torch._inductor.config.autotune_local_cache = False
    for name in modes[: bool(workload.mod)] if isinstance(workload, Attention) else modes:
        workload.compiled(MODES[name])(*workload.inputs())


def host_times():
    gemm, rows = load()["bmm-tiny"], Rows("tiny", 16, 24)
    (a, b, *_), (x,) = gemm.inputs(), rows.inputs()
    q, k, v, bias, *_ = replace(load()["lc0-128"], batch=1).inputs()
    unused = a.new_empty(())
    alibi = softfuse.mods.alibi(a.new_ones(len(a)), row_offset=0)
    calls = {
        "matmul_softmax": lambda: softfuse.matmul_softmax(a, b, scale=0.125),
        "with a traced score_mod": lambda: softfuse.matmul_softmax(a, b, scale=0.125, score_mod=alibi),
        "with a plain score_mod": lambda: softfuse.matmul_softmax(a, b, scale=0.125, score_mod=alibi.function),
        "baddbmm + softmax": lambda: torch.baddbmm(unused, a, b, beta=0, alpha=0.125).softmax(-1),
        "softmax": lambda: softfuse.softmax(x),
        "torch.softmax": lambda: torch.softmax(x, -1),
        "attention": lambda: softfuse.attention(q, k, v, bias=bias),
        "scaled_dot_product_attention": lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, bias),
    }
    # In rotation, since a CPU's speed drifts.
    laps = [{name: host_microseconds(call) for name, call in calls.items()} for _ in range(5)]
    return {name: median(lap[name] for lap in laps) for name in calls}


def speedup(times):
    return min(times[peer] for peer in PEERS if peer in times) / times["softfuse"]


def line(name, times):
    return f"{name:<22}" + "  ".join(f"{key} {value:.1f}" for key, value in times.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=[*suites(0), "host"])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these workloads")
    parser.add_argument("--autotune", action="store_true", help="also time torch.compile with max-autotune")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--strategies", action="store_true", help="also time every strategy that can serve")
    parser.add_argument("--variants", action="store_true", help="also time other options, layouts and alignments")
    parser.add_argument("--precision", choices=["ieee", "tf32"], default="ieee", help="of float32 products")
    parser.add_argument("--seed", type=int, default=0, help="draws the random suite")
    parser.add_argument("--jobs", type=int, default=1, help="first run torch.compile in this many processes")
    parser.add_argument("--json", type=Path, help="write the times to this new file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    if args.json and args.json.exists():
        parser.error(f"{args.json} exists. Remove it, or name another file")
    torch.backends.cuda.matmul.fp32_precision = args.precision
    args.modes = [] if args.no_compile else list(MODES)[: 1 + args.autotune]

    chosen = {
        suite: [workload for workload in workloads if not args.only or workload.name in args.only]
        for suite, workloads in suites(args.seed).items()
        if suite in args.suites
    }
    if args.jobs > 1:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            job = partial(compile_peers, modes=args.modes, precision=args.precision)
            list(pool.map(job, [workload for suite in chosen.values() for workload in suite]))

    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(f"{results['gpu']}, torch {results['torch']}, microseconds. `bare` is the GEMM alone, or a copy.")
    if "host" in args.suites:
        results["host"] = host_times()
        print(line("host", results["host"]))
    for suite, workloads in chosen.items():
        rows = results[suite] = []
        for workload in workloads:
            times = workload.time_training(workload.input_sets()) if suite == "training" else measure(workload, args)
            rows.append(asdict(workload) | {"times": {key: round(value, 2) for key, value in times.items()}})
            print(f"{line(workload.name, times)}  => {speedup(times):.2f}x", flush=True)
            if args.json:
                args.json.write_text(json.dumps(results), encoding="utf-8")
        if rows:
            print(
                f"{suite}: {geometric_mean(speedup(row['times']) for row in rows):.2f}x the best peer, geometric mean"
            )


if __name__ == "__main__":
    main()
