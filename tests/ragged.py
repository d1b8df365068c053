"""Every kind of kernel on ragged shapes, for compute-sanitizer. docs/architecture.md has the commands."""

import torch

import softfuse
from routes import ROUTES, shifted
from softfuse.pytorch import accuracy


def run(op, inputs, options):
    result = op(*inputs, **options)
    # On the CPU, so that the sanitizer has only softfuse's kernels to slow down.
    moved = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in options.items()}
    results = tuple(tensor.cpu() for tensor in (result if isinstance(result, tuple) else [result]))
    accuracy.check(results, op, *(tensor.cpu() for tensor in inputs), **moved)


def main():
    for route in (route for route in ROUTES if route.device == "cuda"):
        for batch, m, n, k in [(3, 70, 81, 64), (2, 130, 781, 64), (40, 650, 200, 40), (1, 250, 600, 2056)]:
            n, k = route.fit(n), min(k, 200) if route.strategy == "resweep" else k
            a, b = route.operands((batch,), m, n, k)
            masks = {"mask": route.randn(m, n) > -1, "lengths": route.tensor([n - 50] * batch), "causal": True}
            run(*route.call(a, b, scale=0.1))
            if batch < 10:
                run(*route.call(a, b, scale=0.1, bias=shifted(route.randn(batch, m, n), 1), **masks))
    for shape, dim in [
        ((301, 10), 1),
        ((7, 1025), 1),
        ((3, 70001), 1),
        ((140, 17001), 1),
        ((1, 600001), 1),
        ((70, 33), 0),
    ]:
        x = torch.randn(shape, device="cuda", dtype=torch.float16)
        run(softfuse.softmax, (x,), {"dim": dim})
        torch.autograd.grad(softfuse.softmax(x.requires_grad_(), dim), x, x.detach())
    for m, n, depth in [(70, 49, 32), (150, 333, 72), (1700, 17, 8)]:
        q, k, v = (torch.randn(8, 16 if m > 1000 else 1, size, depth, device="cuda").half() for size in (m, n, n))
        run(softfuse.attention, (q, k, v), {})
        if m < 1000:
            options = {"bias": shifted(k.new_ones(m, n), 1), "lengths": torch.arange(0, 320, 40, device="cuda")}
            run(softfuse.attention, (q, k, v), options | {"causal": True, "return_probs": True})
    a, b = ROUTES[-1].operands((3,), 70, 333, 40, torch.float32)
    run(softfuse.matmul_softmax, (a, b), {})
    run(softfuse.attention, (a[None], b.mT[None], b.mT[None]), {})
    print("all results are right")


if __name__ == "__main__":
    main()
