"""Jinja templates, and in include/ the CUDA headers that they configure."""
