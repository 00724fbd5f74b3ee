"""Kernel sources. The Python ones are Triton kernels, compiled at build time and not installed."""
