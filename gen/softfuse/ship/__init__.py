"""Kernels that travel without the generator: lists of calls, bundles, wheels, emitted source and C libraries."""
