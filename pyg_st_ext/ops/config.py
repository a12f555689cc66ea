"""Every performance threshold. None of them changes a model's function or its parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import is_cpu


class Thresholds(NamedTuple):
    # Elements of a chunk's largest activation. On the CPU it stays in cache, and below glibc's mmap threshold.
    chunk_numel: int
    # A dense matrix replaces a sparse one up to this many elements, and this many multiplications per product.
    max_dense_elements: int
    max_dense_work: int
    # Elements of the dense scores that replace an SDDMM, for all samples together.
    max_dense_scores: int
    # The activations of a default batch. On the CPU, larger ones are recomputed.
    activation_bytes: int


CPU = Thresholds(
    chunk_numel=2**21,
    max_dense_elements=2**13,
    max_dense_work=2**26,
    max_dense_scores=2**20,
    activation_bytes=5 * 10**9,
)
GPU = Thresholds(
    chunk_numel=2**28,
    max_dense_elements=2**20,
    max_dense_work=2**28,
    max_dense_scores=2**23,
    activation_bytes=16 * 10**9,
)

# Chunking. A block widens a narrow input, so the input counts as at least this many channels.
MIN_CHUNK_CHANNELS = 64

# Checkpointing. Passes over fewer rows (samples · steps · nodes) are not measured, and fewer bytes always fit.
MIN_MEASURED_ROWS = 2**15
MIN_ACTIVATION_BYTES = 2**28
FREE_MEMORY_FRACTION = 0.5
# A cell on large CUDA inputs saves up to twice as much as on the small input that is measured.
CUDA_FREE_MEMORY_FRACTION = 1 / 3
# On the CPU, the activations of a graph partition share the memory with the whole graph and its embeddings.
MAX_PARTITION_ACTIVATION_BYTES = 10**9
# Compiled code cannot measure, and recomputes a block whose input has this many times `chunk_numel` elements.
COMPILED_CHECKPOINT_CHUNKS = 4

# Smaller tensors gain little from numba, and so never wait for its compiler.
MIN_NUMBA_NUMEL = 2**15
# Gates without a graph take their native form on smaller tensors.
MIN_LOCAL_KERNEL_NUMEL = 2**13
# On CUDA, a layer norm over at least this many elements uses parallel reductions.
MIN_LONG_ROW = 2**14
# Tensors from this size on draw their random numbers 16 bits at a time.
MIN_RANDOM_NUMEL = 2**13
# CPU kernels reuse the memory of results from this size on, which is in huge pages.
MIN_CACHED_BYTES = 2**22
MAX_CACHE_BYTES = 10**9
# A pass that recomputes trims the heap whenever the process has grown by this many bytes.
MAX_HEAP_GROWTH = 2 * 10**9

# cuSPARSE launches sooner than Triton, but our kernel runs faster.
MAX_CUSPARSE_NUMEL = 2**20
# Triton reduces longer rows in stages, so that a hub does not delay the other rows.
MAX_TRITON_ROW = 256
# The fused edge LSTM gives each entry of a row one thread, whose registers hold this many bytes of weights.
MAX_EDGE_LSTM_ROW = 256
MAX_EDGE_LSTM_WEIGHT_BYTES = 288

# The blocks of the tensor-core kernels.
SPMM_TILE_ROWS = 16
SPMM_TILE_COLUMNS = 16
MAX_BLOCKS_PER_TILE = 256
# The fraction of a tile's cells that must hold an entry. SpMM needs more while CSR finds its sources in the L2 cache.
MIN_TILE_FILL = 0.12
MIN_CACHED_TILE_FILL = 0.2
MAX_CACHED_SOURCES = 2**16
# Smaller features do not repay the tiles of a graph that is used for one step only.
MIN_TILED_COLUMNS = 256
MIN_TILED_NUMEL = 2**18
# The terms of a polynomial are precomputed if each takes at most this many multiplications per node and edge.
MAX_PATHS_PER_ENTRY = 48
MAX_PATHS = 2**27
# Up to this many nodes, one launch for all terms is faster at any tile fill.
MAX_LAUNCH_BOUND_NODES = 1024
# Up to this many rows (samples · nodes), the host time of an eager CUDA call exceeds its device time.
MAX_HOST_BOUND_ROWS = 4096
# Compiled cells multiply by a learned graph of up to this many nodes as one dense matrix.
MAX_DENSE_LEARNED_NODES = 320
# Tensor cores need rows of a multiple of this many channels.
CHANNEL_ALIGNMENT = 8

# The weight gradient of a product with this many rows is split among threads or thread blocks.
MIN_SPLIT_ROWS = 2048
# cuBLAS does not split the sum of a batched product, so on CUDA the rows of a group form up to this many batches.
MAX_ROW_SPLITS = 48
# Multiplications from which a time convolution's weight gradient is computed by taps, and a product by oneDNN.
MIN_TAP_WORK = 2**22
MIN_ONEDNN_WORK = 2**22
# With AVX-512, oneDNN is about twice as fast as MKL on AMD processors. With AVX2, its weight gradients are slow.
CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()

# Narrower terms of a polynomial are concatenated for one product.
MIN_SEPARATE_CHANNELS = 16
# A polynomial convolution whose output is more than this many times as wide as its input saves its terms.
MAX_GRADIENT_EXPANSION = 2

# Reading a node's own weights takes as long as this many of the weight pool's products with one sample.
POOL_PRODUCTS_PER_SAMPLE = 4
MAX_NODE_WEIGHTS = 2**25

# Attention. A score costs this many times as much in the sparse operators as in a dense kernel.
SPARSE_SCORE_COST = 10
MAX_MASKED_ATTENTION_NODES = 1024
# The fraction of all pairs above which masked dense attention is faster than the fused kernel on a GPU.
MIN_MASKED_ATTENTION_DENSITY = 0.25
TILE_TARGETS = 32
# On the CPU, batched products attend to fewer keys faster than a fused kernel does.
MIN_FUSED_ATTENTION_KEYS = 32
MAX_NARROW_ATTENTION_SCORES = 2**18
# Triton's dense attention: the widest head that fits its registers, the positions that a program holds and those that
# it reads per iteration, and the stages of its software pipeline.
MAX_FLASH_WIDTH = 48
FLASH_BLOCK_SHAPE = (64, 32)
FLASH_STAGES = 2
# Wider heads would spill registers in the backward pass or with a bias, and there read 16 positions per iteration.
MAX_FLASH_FULL_BLOCK_WIDTH = 16

# CUDA graphs. A graph holds its step's memory, and the validation graph and an eager step must fit beside it.
MAX_CAPTURE_MEMORY_FRACTION = 0.25
# The fraction of the device's free memory that a copy of the training or validation series may take.
MAX_RESIDENT_MEMORY_FRACTION = 0.1
# `fit` compiles a run of this many steps or rows (samples · steps · nodes), unless its time limit is shorter.
MIN_COMPILED_STEPS = 10_000
MIN_COMPILED_ROWS = 2 * 10**9
MIN_COMPILED_SECONDS = 600


def get_thresholds(tensor: Tensor) -> Thresholds:
    return CPU if is_cpu(tensor) else GPU
