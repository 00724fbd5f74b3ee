"""Compiles Triton kernels at build time and renders their C++ launchers. See docs/architecture.md."""
