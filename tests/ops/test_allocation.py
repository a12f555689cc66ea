"""The cache of the CPU kernels' large results."""

import tracemalloc

import torch

from pyg_st_ext.ops import empty_cache
from pyg_st_ext.ops.allocation import allocate_like

SHAPE = (1100, 1000)


def test_buffer_is_reused_only_after_its_last_view_is_freed():
    empty_cache()
    view = allocate_like(torch.ones(1), SHAPE).fill_(1)[0]
    address = view.data_ptr()
    other = allocate_like(view, SHAPE).fill_(2)
    assert view.eq(1).all()
    del view
    assert allocate_like(other, SHAPE).data_ptr() == address


def test_cache_holds_at_most_1_gb_until_it_is_emptied():
    tracemalloc.start()
    for index in range(12):
        allocate_like(torch.ones(1), (2**25 + index,))
    cached_bytes = tracemalloc.get_traced_memory()[0]
    empty_cache()
    remaining_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert remaining_bytes < 10**6 < 8 * 10**8 < cached_bytes < 10**9
