"""The attention of a Leela Chess Zero network: 64 squares, 12 heads of depth 64, and a bias for each head.

    python examples/lc0_attention.py --batch 128

Checks softfuse against the unfused GEMM, softmax, GEMM, and on a GPU times both.
"""

import argparse
from functools import partial

import torch

import softfuse
from softfuse.pytorch.timing import gpu_microseconds

SQUARES, HEADS, DEPTH = 64, 12, 64


def split(packed):
    """Q, K and V as views of one projection of [batch, square, 3 * heads * depth]."""
    return packed.unflatten(-1, (3, HEADS, DEPTH)).permute(2, 0, 3, 1, 4)


def fused(packed, bias):
    return softfuse.attention(*split(packed), bias=bias).transpose(1, 2).flatten(2)


def unfused(packed, bias):
    q, k, v = split(packed)
    weights = torch.add(bias, q @ k.mT, alpha=DEPTH**-0.5).softmax(-1)
    return (weights @ v).transpose(1, 2).flatten(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=128, help="positions evaluated at once")
    batch = parser.parse_args().batch
    if batch < 1:
        parser.error(f"--batch must be at least 1, not {batch}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes = (batch, SQUARES, 3 * HEADS * DEPTH), (batch, HEADS, SQUARES, SQUARES)

    def inputs():
        return [torch.randn(shape, dtype=torch.float16, device=device) for shape in shapes]

    packed, bias = inputs()
    exact = unfused(packed.double(), bias.double())
    ours, theirs = (float((layer(packed, bias) - exact).abs().max()) for layer in (fused, unfused))
    print(f"Largest error against float64: softfuse {ours:.1e}, unfused {theirs:.1e}.")
    if not ours <= 2 * theirs:
        raise SystemExit("softfuse's error is more than twice the unfused one.")
    if device == "cpu":
        print("There is no GPU here, so softfuse ran its PyTorch definition and nothing was timed.")
        return
    sets = [inputs() for _ in range(8)]
    ours, theirs = (gpu_microseconds([partial(layer, *each) for each in sets]) for layer in (fused, unfused))
    print(f"On {torch.cuda.get_device_name()}: softfuse {ours:.1f} us, unfused {theirs:.1f} us.")


if __name__ == "__main__":
    main()
