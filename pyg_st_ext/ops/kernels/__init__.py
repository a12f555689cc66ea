"""Kernels by backend, in a module per operator. `dispatch` imports each on first use."""
