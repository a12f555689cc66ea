"""numba kernels for the CPU. Each is compiled on its first call, and then cached on disk."""
