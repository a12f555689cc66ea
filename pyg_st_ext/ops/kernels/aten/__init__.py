"""Kernels composed of ATen operations, for the backends `"torch"` and `"dense"`."""
