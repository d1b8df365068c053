"""Chooses the kernels that a list's entries need, and puts them in the order in which to try them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from math import prod

from softfuse.expr import Values, ceil_div, ceil_pow2, round_up
from softfuse.kernel import Kernel
from softfuse.operations import Config, choose, kernel_of
from softfuse.problem import ARCHITECTURES
from softfuse.ship.call import Call
from softfuse.ship.kernel_list import MOST_KERNELS, Entry, ListError

MOST_SAMPLES = 50_000

Box = dict[str, tuple[int, int]]


@dataclass
class _Choice:
    example: Values
    rank: int  # 0 if `auto` chose it, 1 if only a named strategy did, 2 if it only stands behind a range
    boxes: dict[int, Box] = field(default_factory=dict)  # by entry


def select(entries: list[Entry]) -> list[tuple[Config, Kernel]]:
    """The kernels have no cubins yet."""
    if sum(prod(len(_samples(entry, key)) for key in entry.least) for entry in entries) > MOST_SAMPLES:
        raise ListError(f"the list's ranges need more than {MOST_SAMPLES} trial sizes. Narrow them, or split the list")
    choices: dict[tuple[Config, str, bool], _Choice] = {}
    for number, entry in enumerate(entries):
        device = ARCHITECTURES[entry.architecture]
        for call, least, rank in _trials(entry):
            problem = call.problem(device)
            config = choose(problem, device, call.strategy)[0]
            choice = choices.setdefault((config, entry.architecture, rank == 2), _Choice(problem.values(device), rank))
            choice.rank = min(choice.rank, rank)
            box = {"batch * m": (least.rows, call.rows), "n": (least.n, call.n), "k": (least.k, call.k)}
            known = choice.boxes.get(number, box)
            choice.boxes[number] = {
                key: (min(box[key][0], low), max(box[key][1], high)) for key, (low, high) in known.items()
            }
            if len(choices) > MOST_KERNELS:
                raise ListError(f"the list needs more than {MOST_KERNELS} kernels. Split it in several")

    def place(key: tuple[Config, str, bool]) -> tuple[int, int]:
        """The kernel that serves the fewest of its rivals' examples is the most specialised, and the fastest."""
        rivals = (choice for (config, *_), choice in choices.items() if config.spec == key[0].spec)
        kernel = _kernel(key[0], key[1], choices[key])
        return choices[key].rank, sum(kernel.serves(rival.example) for rival in rivals)

    return [(key[0], _kernel(key[0], key[1], choices[key])) for key in sorted(choices, key=place)]


def _kernel(config: Config, architecture: str, choice: _Choice) -> Kernel:
    tests = (
        " and ".join(f"{low} <= {key} and {key} <= {high}" for key, (low, high) in box.items())
        for box in choice.boxes.values()
    )
    return kernel_of(config, architecture, chosen_for=" or ".join(dict.fromkeys(tests)))


def _trials(entry: Entry) -> Iterator[tuple[Call, Call, int]]:
    """Each call to choose a kernel for, the least call that it stands for, and its rank."""
    call = entry.call

    def sized(sizes: Iterator[int]) -> Call:
        return replace(call, **dict(zip(entry.least, sizes, strict=True)))  # type: ignore[arg-type]

    for samples in product(*(_samples(entry, key) for key in entry.least)):
        yield sized(high for _, high in samples), sized(low for low, _ in samples), int(call.strategy != "auto")
    least = sized(iter(entry.least.values()))
    if least == call:
        return
    # Behind them stands a kernel that serves the whole range: one for odd sizes, and for plenty of rows.
    ranged = [key for key in "mnk" if entry.least.get(key, 0) < getattr(call, key)]
    if call.strategy == "auto":
        odd = {key: getattr(call, key) | 1 for key in ranged if key != "k"}
        yield replace(call, **odd, strategy="two_pass" if call.op == "matmul_softmax" else "auto"), least, 2
    else:
        # A named strategy may serve nothing past the range's end.
        yield replace(call, **{key: (getattr(call, key) - 1) | 1 for key in ranged}), least, 2


def _samples(entry: Entry, key: str) -> list[tuple[int, int]]:
    """Sizes to try, each with the least that it stands for. Kernels change often along N, and seldom along the rows."""
    least, most = entry.least[key], getattr(entry.call, key)
    tops = [least - 1]
    while tops[-1] < most:
        after = tops[-1] + 1
        steps = {
            "n": round_up(after, max(8, ceil_pow2(after) // 16)),
            "k": round_up(after, max(32, ceil_pow2(after) // 2)),
        }
        tops.append(min(most, steps.get(key, 4 ** ceil_div(tops[-1].bit_length(), 2))))
    samples = [(low + 1, high) for low, high in pairwise(tops)]
    # Odd rows take other kernels, and a range's end may hide the aligned ones below it.
    others = [
        (low, size) for low, high in samples for size in (high - 1, high // 8 * 8) if key == "n" and low <= size < high
    ]
    return list(dict.fromkeys(samples + others))
