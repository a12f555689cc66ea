"""Counts the kernels that a function would launch on a CUDA device, and their bytes, by running it on CPU tensors.

Counted as one kernel each:
- an ATen call that is neither a view nor an allocation, also within a custom operator or the autograd engine;
- a Triton launch;
- in a compiled region, a fused or extern kernel that Inductor's scheduler plans for an H100.

A kernel's bytes are those of its operands and results, each once: caches, repeated loads and partial gathers are
ignored. Omitted are the further launches within one ATen call (cuBLAS's split-K and operand copies, cuDNN's bias and
separate gradients, the fill of `slice_backward`, sorting passes), and Inductor's choices that need a timing.
Composite ATen operators other than dropout and attention decompose as on the CPU (`nn.GRUCell` is not fused).
Large floating-point results are zeros, as their arithmetic is skipped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, decomposition, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from pyg_st_ext.ops import compilation
from pyg_st_ext.ops.backends import ScopedSetting, cuda_emulation_setting
from pyg_st_ext.ops.kernels.triton import launching
from pyg_st_ext.ops.library import NAMESPACE

aten = torch.ops.aten

# Calls on smaller tensors are executed, since graph preparation reads their values.
MIN_SKIPPED_NUMEL = 2**18
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
METADATA_OPS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_", "promote_types"}
# These read at most the metadata of their first argument.
WRITE_ONLY_OPS = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_"}
CUDA_ONLY_OPS = {"_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"}
CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)


class Launch(NamedTuple):
    name: str
    byte_count: int


@dataclass
class CompiledGraph:
    """The kernels of a forward or backward graph in order. A custom operator stands for its launches."""

    name: str
    schedule: list[Launch]
    call_count: int = 0


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def create_empty(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def create_zeros(self) -> Tensor:
        """NumPy's `calloc` commits no memory until the tensor is accessed."""
        byte_count = self.create_empty("meta").untyped_storage().nbytes()
        storage = torch.from_numpy(np.zeros(byte_count, np.uint8)).untyped_storage()
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)


class KernelCounter(TorchDispatchMode):
    """Appends to `launches`. Use it through :func:`count_kernels`."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.graphs: list[CompiledGraph] = []
        self._is_scheduled = False
        self._result_layouts: dict[Any, Any] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def reset_counts(self) -> None:
        self.launches.clear()
        for graph in self.graphs:
            graph.call_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == NAMESPACE:
            with self, patch.object(self, "_is_scheduled", False):
                return func.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        # Within a custom operator, autograd has not decomposed these.
        if func.namespace == "aten" and _is_composite(func):
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags or name in METADATA_OPS:
            return func(*args, **kwargs)
        if name in ALLOCATIONS:
            empty = func(*args, **kwargs)
            return Layout.from_tensor(empty).create_zeros() if empty.is_cpu and empty.numel() else empty
        # Assertions could fail on the values that were skipped.
        result = None if name == "_assert_async" else self._run_operator(func, args, kwargs)
        if not self._is_scheduled and "sparse_c" not in name:
            self.launches += _get_eager_launches(func, args, kwargs, result)
        return result

    def _run_operator(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values, structure = tree_flatten((args, kwargs))
        tensors = [value for value in values if isinstance(value, Tensor)]
        is_large = any(each.is_floating_point() and each.numel() >= MIN_SKIPPED_NUMEL for each in tensors)
        has_meta_result = not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)
        if not (is_large and has_meta_result) and func.overloadpacket.__name__ not in CUDA_ONLY_OPS:
            return func(*args, **kwargs)
        if func._schema.is_mutable and (func.overloadpacket.__name__.endswith("_") or "out" in kwargs):
            return kwargs.get("out", args[0]) if func._schema.returns else None
        if any(tensor.layout != torch.strided for tensor in tensors):
            return func(*args, **kwargs)
        layouts = [Layout.from_tensor(value) if isinstance(value, Tensor) else value for value in values]
        key = (func, structure, *layouts, *map(type, values))
        if key not in self._result_layouts:
            meta_args, meta_kwargs = tree_map_only(
                Tensor, lambda tensor: Layout.from_tensor(tensor).create_empty("meta"), (args, kwargs)
            )
            self._result_layouts[key] = func(
                *meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {})
            )
        return tree_map_only(Tensor, lambda meta: Layout.from_tensor(meta).create_zeros(), self._result_layouts[key])

    def record_triton_launch(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        self.launches.append(Launch(f"triton.{kernel.__name__}", count_bytes([args, kwargs])))

    def compile_graph(self, module: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        is_backward = options.get("is_backward", False)
        compile_fx.view_to_reshape(module)
        module.recompile()
        with _disable_current_modes():
            schedule, output_strides = schedule_graph(module, inputs, is_backward, options.get("is_inference", False))
        graph = CompiledGraph(f"{options['graph_id']} {'backward' if is_backward else 'forward'}", schedule)
        self.graphs.append(graph)
        # The backward graph is compiled for the layouts in which the forward graph saves its activations.
        context = torch._guards.TracingContext.try_get()
        if context is not None and context.output_strides is not None:
            context.output_strides.extend(output_strides)

        def run_graph(args: list[Any]) -> list[Any]:
            graph.call_count += 1
            self.launches += [launch for launch in schedule if not launch.name.startswith(NAMESPACE)]
            # The unfused graph supplies the results, and the arguments from which custom operators select kernels.
            with torch.no_grad(), patch.object(self, "_is_scheduled", True):
                outputs = module(*args)
                args.clear()
                return [_restride_tensor(*pair) for pair in zip(outputs, output_strides, strict=True)]

        run_graph._boxed_call = True  # type: ignore[attr-defined]
        return run_graph


_counter_setting = ScopedSetting[KernelCounter | None]("kernel_counter", None)


def compile_region(module: GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
    """A backend of `torch.compile`: Inductor up to its scheduler. Callers may keep it, so it holds no counter."""
    if (counter := _counter_setting.get()) is None:
        raise RuntimeError("The backend compile_region must run within count_kernels().")
    compile_graph: Any = counter.compile_graph
    # The trace runs on CPU tensors, for which Inductor decomposes neither outer products nor a convolution's bias.
    table: dict[Any, Any] = {aten.mm.default: _decompose_mm, aten.addmm.default: _decompose_addmm}
    with patch.object(decomposition, "is_gpu", lambda _: True):
        return compile_fx.compile_fx(
            module, inputs, compile_graph, options, decomposition.select_decomp_table() | table
        )


@contextmanager
def count_kernels() -> Iterator[KernelCounter]:
    """Within a `with` block, select kernels as on CUDA and record their launches. It resets `torch.compile`."""
    counter = KernelCounter()
    with ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        torch.compiler.reset()
        for kernel_class in (JITFunction, InterpretedFunction, Autotuner):
            stack.enter_context(
                patch.object(kernel_class, "run", lambda *a, **k: counter.record_triton_launch(*a, **k))
            )
        stack.enter_context(patch.object(launching, "check_device", lambda _: None))
        stack.enter_context(patch.object(compilation, "BACKEND", compile_region))
        stack.enter_context(_counter_setting.override(counter))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        # These composite operators would select their CPU implementations.
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("dropout", _run_cuda_dropout, "AutogradCPU")
        library.impl("scaled_dot_product_attention", _run_cuda_attention, "AutogradCPU")
        stack.enter_context(cuda_emulation_setting.override(True))
        yield stack.enter_context(counter)


def count_bytes(values: Any) -> int:
    """Return the bytes of the distinct tensors in `values`. A broadcast axis counts once."""
    total = 0
    for tensor in {id(value): value for value in tree_leaves(values) if isinstance(value, Tensor)}.values():
        if tensor.layout == torch.sparse_csr:
            total += count_bytes([tensor.crow_indices(), tensor.col_indices(), tensor.values()])
        elif tensor.numel():
            sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            total += prod(sizes) * tensor.element_size()
    return total


def _get_eager_launches(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Launch]:
    name = func.overloadpacket.__name__
    is_write_only = name in WRITE_ONLY_OPS or name.endswith("_like") or name.startswith("new_")
    inputs = [*args[is_write_only or kwargs.get("beta") == 0 :], *(kwargs[key] for key in kwargs.keys() - {"out"})]
    byte_count = count_bytes(inputs) + count_bytes(args[0] if name.endswith("_") else result)
    launch_count = 1
    if name.startswith("_foreach_"):
        # The multi-tensor kernel needs dense operands with equal strides. Otherwise each tensor gets a launch.
        lists = [arg for arg in args if isinstance(arg, list) and isinstance(arg[0], Tensor)]
        if not all(_have_one_dense_layout(operands) for operands in zip(*lists, strict=True)):
            launch_count = len(args[0])
    return [Launch(f"{func.namespace}.{name}", byte_count // launch_count)] * launch_count if byte_count else []


def _have_one_dense_layout(tensors: Sequence[Tensor]) -> bool:
    layouts = {tuple(pair for pair in zip(each.shape, each.stride(), strict=True) if pair[0] > 1) for each in tensors}
    return len(layouts) == 1 and aten.is_non_overlapping_and_dense(tensors[0])


def schedule_graph(
    module: GraphModule, inputs: Sequence[Any], is_backward: bool, is_inference: bool
) -> tuple[list[Launch], list[tuple[int, ...] | None]]:
    """Return the kernels that Inductor plans for an ATen graph on an H100, and the strides of its outputs."""
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with _stub_cuda_device(), torch._guards.tracing(None), V.set_fake_mode(fake_mode), torch.no_grad():
        module, inputs = _move_graph_to_cuda(module, inputs, fake_mode)
        compile_fx.fake_tensor_prop(module, inputs)
        compile_fx._recursive_record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
        graph = GraphLowering(module, inputs, fake_mode.shape_env, is_backward=is_backward, is_inference=is_inference)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            strides = [
                tuple(map(int, out.get_stride())) if isinstance(out, ir.IRNode) and out.has_tensor_output() else None
                for out in graph.graph_outputs
            ]
            graph.init_wrapper_code()
            graph._update_scheduler()
            return [launch for node in graph.scheduler.nodes for launch in _get_scheduled_launches(node)], strides


def _get_scheduled_launches(node: Any) -> list[Launch]:
    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return []
    if node.is_extern():
        operator = node.node.op_overload
        if isinstance(node.node, ir.MultiOutput) or getattr(operator, "is_view", False):
            return []
        is_custom = getattr(operator, "namespace", None) == NAMESPACE
        name = str(getattr(operator, "overloadpacket", type(node.node).__name__))
        values = getattr(node.node, "outputs", None) or [node.node]
        operands = [each for each in tree_leaves([node.node.inputs, values]) if isinstance(each, ir.IRNode)]
        byte_count = sum(_count_operand_bytes(each) for each in operands if each.has_tensor_output())
        return [Launch(name if is_custom else f"extern.{name.removeprefix('aten.')}", byte_count)]
    origins = sorted({origin for each in node.get_nodes() for origin in each.node.get_origins()})
    names = dict.fromkeys(
        getattr(origin.meta.get("original_aten") or origin.target, "__name__", "").partition(".")[0]
        for origin in origins
        if origin.op == "call_function" and not getattr(origin.target, "is_view", False)
    )
    kind = "reduction" if node.is_reduction() else "pointwise"
    launches = [Launch(f"{kind}({', '.join(names) or 'copy'})", node.get_read_write_buffers_sizes())]
    if isinstance(node, scheduler.FusedMixOrderReductions):
        # The generated wrapper sums the partial results of each column reduction by an ATen call.
        launches += [Launch("extern.sum", 0) for each in node.node2.get_nodes() if each.is_reduction()]
    return launches


def _count_operand_bytes(operand: ir.IRNode) -> int:
    strides = operand.maybe_get_stride() or [1] * len(operand.get_size())
    sizes = (int(size) for size, stride in zip(operand.get_size(), strides, strict=True) if stride != 0)
    return prod(sizes) * operand.get_dtype().itemsize


def _move_graph_to_cuda(
    module: GraphModule, inputs: Sequence[Any], fake_mode: FakeTensorMode
) -> tuple[GraphModule, list[Any]]:
    """Return a copy on fake CUDA inputs. Autograd cannot trace those without a driver, so this follows the trace."""
    graph = deepcopy(module.graph)
    inputs = list(inputs)
    for node in list(graph.nodes):
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: CUDA if isinstance(value, torch.device) else value
        )
        if node.op == "get_attr" and isinstance(constant := getattr(module, node.target), Tensor):
            with graph.inserting_before(next(iter(graph.nodes))):
                node.replace_all_uses_with(graph.placeholder(f"{node.name}_input"))
            graph.erase_node(node)
            inputs.insert(0, constant)
        node.meta.pop("val", None)
    graph.output_node().meta = dict(module.graph.output_node().meta)
    with fake_mode:
        inputs = tree_map_only(Tensor, lambda tensor: Layout.from_tensor(tensor).create_empty(CUDA), inputs)
    return GraphModule(module, graph), inputs


@contextmanager
def _stub_cuda_device() -> Iterator[None]:
    stubs: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.cuda, "get_device_properties", lambda *_: H100),
        (torch.cuda, "current_device", lambda: 0),
        (CudaInterface, "get_device_properties", lambda *_: H100),
        (CudaInterface.Worker, "get_device_properties", lambda *_: H100),
        (scheduler, "has_triton", lambda: True),
    ]
    with ExitStack() as stack:
        for stub in stubs:
            stack.enter_context(patch.object(*stub))
        yield


def _restride_tensor(value: Any, strides: tuple[int, ...] | None) -> Any:
    if strides is None or not isinstance(value, Tensor) or value.stride() == strides or value.numel() <= 1:
        return value
    result = torch.empty_strided(value.shape, strides, dtype=value.dtype)
    index = tuple(slice(None if stride else 1) for stride in strides)
    result[index].copy_(value[index])
    return result


def _is_composite(func: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = func.name()
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )


def _decompose_mm(left: Tensor, right: Tensor) -> Any:
    return left * right if left.size(1) == 1 and 1 not in (left.size(0), right.size(1)) else NotImplemented


def _decompose_addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = _decompose_mm(left, right) if beta else NotImplemented
    return product if product is NotImplemented else alpha * product + beta * bias


def _run_cuda_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, train)[0] if train and p else x


def _run_cuda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """In float32, CUDA runs the memory-efficient kernel on aligned 4D inputs, and otherwise the unfused form."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    if not all(each.dim() == 4 and each.size(-1) % 4 == 0 and each.stride(-1) == 1 for each in (query, key, value)):
        return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout_p, is_causal, scale=scale)[0]
    if mask is not None:
        if any(stride % 8 for stride in mask.stride()[:-1]):
            mask = pad(mask, (0, 8 - mask.size(-1) % 8))[..., : mask.size(-1)]
        mask = mask.expand(*query.shape[:-1], key.size(-2))
    options = (mask, True, dropout_p, is_causal)
    return aten._scaled_dot_product_efficient_attention(query, key, value, *options, scale=scale)[0]
