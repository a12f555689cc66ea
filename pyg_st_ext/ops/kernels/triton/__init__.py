"""The Triton kernels. They record no gradients, use no atomics, and accumulate in float32 or wider.

Every offset starts from a 64-bit program number or index, so tensors may pass 2³¹ elements.
"""
