"""Compile, instead of running, every launch that the operators make, and print what was compiled as JSON.

It is a program of its own because Triton chooses between its interpreter and its compiler when it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from pyg_st_ext.nn import EdgeLSTM
from pyg_st_ext.ops import Pattern, SparseMatrix, config, edge_dot, edge_softmax, use_backend, weighted_sum
from pyg_st_ext.ops.attention import dense_attention, packed_attention, sparse_attention
from pyg_st_ext.ops.kernels.triton import launching, tiled
from pyg_st_ext.ops.stacked_spmm import stacked_spmm

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")

compiled = {}


def get_resource_usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}


def compile_launch(kernel, *arguments, grid, warmup, **constants):
    options = {name: constants.pop(name) for name in LAUNCH_OPTIONS if name in constants}
    named_arguments = dict(zip(kernel.arg_names, arguments, strict=False))
    # As in a real launch, None and 1 become constants, and multiples of 16 are marked.
    specialized = {name: value for name, value in named_arguments.items() if name not in kernel.do_not_specialize}
    constants |= {
        name: value for name, value in specialized.items() if value is None or (type(value) is int and value == 1)
    }
    signature = {
        name: "constexpr" if name in constants else mangle_type(named_arguments[name]) for name in kernel.arg_names
    }
    aligned = [
        name
        for name, value in specialized.items()
        if name not in constants and (torch.is_tensor(value) or value % 16 == 0)
    ]
    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    key = str((kernel.__name__, signature, constants, options, aligned))
    if key not in compiled:
        target = GPUTarget("cuda", int(sys.argv[1]), 32)
        result = triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=options)
        ptx = result.asm["ptx"]
        usage = get_resource_usage(result.asm["cubin"])
        compiled[key] = {
            "kernel": kernel.__name__,
            "variant": f"{signature[kernel.arg_names[0]]} {constants} {options}",
            "registers": usage["REG"],
            "spilled_bytes": usage["STACK"] + usage["LOCAL"],
            "shared_bytes": result.metadata.shared,
            "has_atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
            "has_vector_loads": bool(re.search(r"ld\.global\.v4|cp\.async\.cg", ptx)),
            "has_tensor_cores": "mma" in ptx,
            "int32_products": len(re.findall(r"arith\.muli .* : (?:i32|tensor<[\dx]+xi32>)", result.asm["ttir"])),
        }


def launch_primitives():
    hubs = Pattern.from_pairs(*torch.ones(258, 258).nonzero().T, 258, 258)[0]
    single = Pattern.from_pairs(*torch.zeros(2, 1).long(), 1, 1)[0]
    for pattern, columns, dtype in [
        *product([hubs], [128], [torch.bfloat16, torch.float64]),
        (hubs, 38, torch.float32),
        (single, 1, torch.float16),
    ]:
        x = torch.zeros(2, pattern.num_sources, columns, dtype=dtype, requires_grad=True)
        attention = SparseMatrix(pattern, edge_softmax(pattern, edge_dot(pattern, x, x)))
        heads = weighted_sum(attention, x).transpose(0, 1)[:, :, None]
        sparse_attention(SparseMatrix(pattern, torch.zeros(pattern.num_entries)), heads, heads, heads).sum().backward()


def launch_dense_attention():
    for length in (12, 207):
        packed_attention(torch.zeros(2, length, 2, 3, 4, 38, requires_grad=True)).sum().backward()
    x = torch.zeros(207, 2, 4, 8, requires_grad=True)
    dense_attention(x, x, x, torch.zeros(1, 207, 207)).sum().backward()


def launch_edge_lstm():
    pattern = Pattern.from_pairs(*torch.ones(20, 20).nonzero().T, 20, 20)[0]
    EdgeLSTM(20, 4)(torch.zeros(2, 3, 400, requires_grad=True), pattern).sum().backward()


def launch_stacked(channels, dtype, num_terms=5):
    pattern = Pattern.from_pairs(*torch.ones(64, 64 * num_terms).nonzero().T, 64, 64 * num_terms)[0]
    matrix = SparseMatrix(pattern, torch.zeros(pattern.num_entries, requires_grad=True))
    x = torch.zeros(64, 7 if channels % 8 else 16, channels, dtype=dtype, requires_grad=True)
    stacked_spmm(matrix, x, False, num_terms).sum().backward()


def launch_tiles():
    config.MIN_TILED_NUMEL = config.MIN_TILED_COLUMNS = 1
    launch_stacked(64, torch.float32, num_terms=1)
    launch_stacked(25, torch.float32)
    launch_stacked(72, torch.bfloat16)
    for launch_config in list(tiled.tunable_spmm.configs):
        tiled.tunable_spmm.configs[0] = launch_config
        launch_stacked(80, torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = True
    launch_stacked(80, torch.float32)


JITFunction.run = compile_launch
launching.check_device = lambda _: None
with use_backend("triton"):
    launch_primitives()
    launch_dense_attention()
    launch_edge_lstm()
    launch_stacked(14, torch.float32)
    launch_tiles()
print(json.dumps(list(compiled.values())))
