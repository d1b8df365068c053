"""GEMM + softmax: its configs, the rules that choose one, and its launch plans."""
