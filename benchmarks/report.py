"""Prints a results file as Markdown tables, and draws its charts. Needs the `examples` extra.

python benchmarks/report.py results.json --charts docs
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from run import speedup

OURS, PEER_COLOURS = "#0b6e4f", {"eager": "#c8553d", "compiled": "#e0a030", "bare": "#555555"}


def table(rows):
    columns = list(dict.fromkeys(key for row in rows for key in row["times"]))
    lines = [["workload", *columns, "speed-up"], ["---"] + ["---:"] * (len(columns) + 1)]
    for row in rows:
        times = row["times"]
        cells = [f"{times[key]:.{0 if times[key] >= 100 else 1}f}" if key in times else "" for key in columns]
        lines.append([row["name"], *cells, f"{speedup(times):.2f}"])
    mean = geometric_mean(speedup(row["times"]) for row in rows)
    lines.append(["geometric mean", *[""] * len(columns), f"{mean:.2f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def gemm_chart(axes, rows):
    rows = sorted(rows, key=lambda row: speedup(row["times"]))
    bars = axes.barh([row["name"] for row in rows], [speedup(row["times"]) for row in rows], color=OURS)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color=PEER_COLOURS["bare"], linewidth=1)
    axes.set_xlabel("matmul_softmax's speed-up over the fastest of eager PyTorch and torch.compile")


def sweep_chart(axes, rows):
    labels = {"bare": "copy", "softfuse": "softfuse", "compiled": "torch.compile", "eager": "eager PyTorch"}
    for key, label in labels.items():
        if timed := [row for row in rows if key in row["times"]]:
            rates = [4 * row["rows"] * row["n"] / row["times"][key] / 1e6 for row in timed]
            axes.plot([row["n"] for row in timed], rates, ".-", label=label, color=PEER_COLOURS.get(key, OURS))
    axes.set_xscale("log", base=2)
    axes.set(xlabel="row length, float16, 256 MB moved", ylabel="TB/s", ylim=0)
    axes.legend(ncols=4, loc="lower center")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--charts", type=Path, help="the folder for gemm.png and sweep.png")
    args = parser.parse_args()
    results = json.loads(args.results.read_text(encoding="utf-8"))
    for suite, rows in results.items():
        if isinstance(rows, list) and rows:
            print(f"## {suite}\n\n{table(rows)}\n")
    for suite, draw in {"gemm": gemm_chart, "sweep": sweep_chart}.items():
        if args.charts and results.get(suite):
            figure = Figure(figsize=(8, 4.6), layout="constrained")
            axes = figure.subplots()
            axes.set_title(results["gpu"])
            axes.spines[["top", "right"]].set_visible(False)
            draw(axes, results[suite])
            figure.savefig(args.charts / f"{suite}.png", dpi=110)


if __name__ == "__main__":
    main()
