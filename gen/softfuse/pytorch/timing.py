"""How softfuse times GPU work. docs/performance.md explains the method."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch


def gpu_microseconds(calls: Sequence[Callable[[], object]], replays: int = 11) -> float:
    """The time of one call: the median over replays of a CUDA graph that makes them all.

    Results stay alive during capture, so that each call writes memory of its own.
    """
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    del results
    return float(statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))) * 1000 / len(calls)


def host_microseconds(call: Callable[[], object], rounds: int = 9, calls: int = 200) -> float:
    """The time that a warm call keeps the CPU, without waiting for the GPU."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)
