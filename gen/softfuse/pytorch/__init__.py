"""The PyTorch layer, and the only part of softfuse that imports torch."""
