"""score_mod against the same Python function run by PyTorch."""

import math
import random
import threading
from types import SimpleNamespace

import pytest
import torch

import softfuse
from routes import heads, verified
from softfuse import compiler, mods
from softfuse.render import render


def by_pytorch(score_mod, scores):
    """The logits, for scores of [batch, heads, M, N]."""
    sizes = enumerate(scores.shape)
    indices = (torch.arange(n, device=scores.device, dtype=torch.int32).view(-1, *[1] * (3 - i)) for i, n in sizes)
    return score_mod(scores, *indices).expand(scores.shape)


def assert_matches(probabilities, logits):
    torch.testing.assert_close(probabilities.double(), logits.double().softmax(-1).nan_to_num(0), rtol=4e-3, atol=2e-7)


def run(route, score_mod, m=70, n=150):
    """Small whole numbers make the scores exact on every route."""
    a, b = (operand.round() for operand in route.operands((2, 3), m, n, 16))
    assert_matches(route(a, b, scale=0.25, score_mod=score_mod), by_pytorch(score_mod, a.double() @ b.double() / 4))


def ready_made(device, n=150):
    ids = torch.randint(4, (2, n), device=device).sort().values
    offsets = torch.tensor([80, 5], device=device)
    return {
        "soft_cap": mods.soft_cap(3.0),
        "alibi": mods.alibi(torch.rand(3, device=device) / 8, row_offset=offsets),
        "sliding_window": mods.sliding_window(20, 3, row_offset=80),
        "t5_bias": mods.t5_bias(torch.randn(32, 3, device=device).half(), max_distance=40, row_offset=offsets[0]),
        "document_mask": mods.compose(mods.soft_cap(5), mods.document_mask(ids, row_offset=80)),
    }


def random_score_mod(seed, device):
    """Comparisons and casts get exact values only, so rounding cannot flip them."""
    floats, integers = torch.randn(3, 7, device=device), torch.randint(-9, 9, (11,), device=device)

    def score_mod(score, *position):
        rng = random.Random(seed)

        def integer(depth):
            if not depth:
                return rng.choice(position) - rng.randint(0, 40)
            a, b, number = integer(depth - 1), integer(0), rng.choice([-7, -3, 2, 5])
            options = [lambda: a + b, lambda: a * number, lambda: a // number, lambda: a % number, lambda: abs(a)]
            options += [lambda: integers[a % 11 - 11], lambda: torch.maximum(a, b), lambda: a ^ b, lambda: -a]
            return rng.choice([*options, lambda: (a.float() * 0.25).int(), lambda: a.clamp(-5, 9).long()])()

        def condition():
            a, b = integer(1) < integer(1), integer(1) % 3 != 0
            return rng.choice([a & b, a | ~b, a ^ b, torch.logical_and(a, b)])

        def real(depth):
            if not depth:
                return rng.choice([score, floats[position[1], position[3] % 7], integer(2) / 64])
            a, b = real(depth - 1), real(depth - 1)
            options = [lambda: a - b, lambda: a.tanh() * b, lambda: torch.where(condition(), a, b), lambda: 1 - a]
            options += [lambda: torch.sigmoid(a) / (1 + b.abs()), lambda: torch.log(1 + a**2), lambda: a.abs().sqrt()]
            return rng.choice([*options, lambda: torch.minimum(a, b), lambda: a.clamp(max=1).exp()])()

        return score + torch.tanh(real(2)) + integer(2) % 3

    return score_mod


@pytest.mark.parametrize("name", ready_made("cpu"))
def test_ready_made(route, name):
    run(route, ready_made(route.device)[name])


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions(route, seed):
    run(route, random_score_mod(f"{route.name} {seed}", route.device), n=route.fit(333))


@pytest.mark.parametrize("name", [*ready_made("cpu"), 0, 1])
def test_attention(device, name):
    q, k, v = (tensor.round() for tensor in heads(device, 70, 150, 16, count=3, key_heads=1))
    score_mod = ready_made(device).get(name) or random_score_mod(name, device)
    _, probabilities = verified(softfuse.attention, q, k, v, score_mod=score_mod, return_probs=True)
    assert_matches(probabilities, by_pytorch(score_mod, q.double() @ k.double().mT / 4))


def test_ready_made_values():
    def logits(score_mod, m=1, n=5):
        return by_pytorch(score_mod, torch.zeros(1, 1, m, n))[0, 0].tolist()

    assert logits(mods.alibi(torch.tensor([0.5]), row_offset=3)) == [[-1.5, -1, -0.5, 0, -0.5]]
    assert logits(mods.sliding_window(1, row_offset=3)) == [[-math.inf, -math.inf, 0, 0, -math.inf]]
    table = torch.arange(32.0)[:, None]
    distances = (-200, -91, -90, -12, -8, -7, 0, 1, 16, 200)
    both_ways = logits(mods.t5_bias(table, row_offset=200), n=401)[0]
    assert [both_ways[200 + d] for d in distances] == [15, 15, 14, 9, 8, 7, 0, 17, 26, 31]
    one_way = logits(mods.t5_bias(table, bidirectional=False, row_offset=200), n=401)[0]
    assert [one_way[200 + d] for d in (-200, -19, -16, -15, 9)] == [31, 17, 16, 15, 0]


def test_batch_counts_every_leading_axis(route):
    a, b = route.operands((2, 1, 3, 2, 2), 3, 30)
    wide = a.expand(2, 2, 3, 2, 2, 3, 64).transpose(1, 3)

    def peak(score, batch, head, row, column):
        return torch.where(column == batch + 2 * head + row, 0.0, -math.inf)

    expected = torch.arange(24).view(2, 2, 3, 2, 1, 1) + 2 * torch.arange(2)[:, None] + torch.arange(3)
    assert torch.equal(route(wide, b, score_mod=peak).argmax(-1).cpu(), expected)


def test_an_index_out_of_range_is_nan_unless_hidden_or_discarded(route):
    a, b = route.operands((), 4, 24)
    table = route.randn(20, dtype=torch.float32)

    def beyond(score, batch, head, row, column):
        return torch.where((row == 0) & (column >= 20), score, score + table[column] + 7 // (row - 3))

    out = route(a, b, scale=0.1, score_mod=beyond, lengths=route.tensor([24, 20, 21, 5]))
    assert out.isnan().any(-1).tolist() == [False, False, True, True]


def test_a_plain_function_is_never_stale(device):
    x, settings = torch.zeros(2, 8, device=device), SimpleNamespace(column=0, table=None)

    def boost(score, batch, head, row, column):
        return score + (column == settings.column) * settings.table[row][0]

    configs = set()
    for settings.column, size in [(3, 2), (6, 5), (1, 2)]:
        settings.table = torch.full((size, 1), 100.0, device=device)
        assert softfuse.softmax(x, score_mod=boost)[:, settings.column].tolist() == [1, 1]
        configs.add(softfuse.trace(boost).form.program)
    assert len(configs) == 1
    traced = softfuse.trace(boost)
    settings.table.zero_()
    assert softfuse.softmax(x, score_mod=traced).unique().tolist() == [0.125]


def test_threads_trace_apart():
    results = {}

    def work(i):
        results[i] = {softfuse.trace(lambda score, *_: score * i + i).numbers for _ in range(200)}

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert results == {i: {(i, i)} for i in range(4)}


TABLE = torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, r, c: s if r > c else -s, "`if`.*torch.where"),
        (lambda s, b, h, r, c: math.exp(s), "math module.*torch's function"),
        (lambda s, b, h, r, c: torch.sin(s), r"sin\(\).*tanh"),
        (lambda s, b, h, r, c: torch.add(s, s, alpha=2), r"add\(\)"),
        (lambda s, b, h, r, c: s.add_(1), r"add_\(\)"),
        (lambda s, b, h, r, c: s + s.shape, "Attribute|attribute"),
        (lambda s, b, h, r, c: s + TABLE, r"shape \[4, 4\].*Index every axis"),
        (lambda s, b, h, r, c: s + TABLE[r], r"shape \[4, 4\].*Index every axis"),
        (lambda s, b, h, r, c: s + TABLE[:, r], "slice"),
        (lambda s, b, h, r, c: s + TABLE[r, s], "float"),
        (lambda s, b, h, r, c: s + [1, 2][r], "indexing of tensors"),
        (lambda s, b, h, r, c: s // 2, "floor_divide on floats"),
        (lambda s, b, h, r, c: s + "1; asm()", "a str as a value"),
        (lambda s, b, h, r, c: None, "NoneType"),
        (lambda s, b, h, r, c: s + b, "unsqueeze"),
        (lambda s, b, h, r, c: sum([s] * 300), "more than 256 steps"),
        (lambda s: s, r"f\(score, batch, head, row, column\)"),
        (mods.compose(mods.soft_cap(1), mods.sliding_window(2)), "sliding_window needs a row_offset.*row_offset=3"),
        ("tanh", "must be a function"),
    ],
)
def test_what_cannot_be_traced_is_named(score_mod, message):
    with pytest.raises((TypeError, ValueError), match=message):
        softfuse.softmax(torch.zeros(2, 1, 4), score_mod=score_mod)


def test_captured_tensors_are_checked_like_inputs():
    x = torch.zeros(4, 4)
    with pytest.raises(ValueError, match="score_mod needs dim=-1"):
        softfuse.softmax(x, 0, score_mod=mods.soft_cap(1))
    with pytest.raises(ValueError, match="score_mod reads is on meta"):
        softfuse.softmax(x, score_mod=mods.alibi(torch.zeros(1, device="meta")))
    with pytest.raises(ValueError, match="overlaps a tensor that score_mod reads"):
        softfuse.softmax(x, out=x, score_mod=lambda s, b, h, r, c: x[c, r])


@pytest.mark.parametrize("op", ["softmax", "matmul_softmax", "attention"])
def test_kernels_compile(op):
    q = torch.empty(40, 3, 150, 64, dtype=torch.float16, device="meta")
    inputs = {"softmax": (q,), "matmul_softmax": (q, q.mT), "attention": (q, q, q)}[op]
    parts = [random_score_mod(seed, "meta") for seed in range(2)] if op == "softmax" else []
    score_mod = mods.compose(ready_made("meta")["t5_bias"], *parts)
    source = render(softfuse.explain(op, *inputs, score_mod=score_mod).config)
    assert compiler.compile_source(source, "sm_90a")[0].startswith(b"\x7fELF")
