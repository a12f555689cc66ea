"""Every registered kernel against its operator's native form, and every operator under `torch.library.opcheck`.

Kernels run on a GPU if there is one, except those for the CPU. Without a GPU, Triton's interpreter runs its kernels.
"""

from importlib.util import find_spec

import pytest
import torch
from torch.utils._pytree import tree_leaves

import pyg_st_ext.models  # noqa: F401  The layers import, and so register, every operator.
from pyg_st_ext.ops import Pattern, SparseMatrix, use_backend
from pyg_st_ext.ops.basis import IDENTITY, Basis
from pyg_st_ext.ops.dispatch import OPERATORS
from pyg_st_ext.ops.library import flatten_args
from pyg_st_ext.ops.stacked_conv import get_stacked_basis
from tests.gpu.devices import DEVICE
from tests.helpers import assert_same_function

NODES = 9
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
# The larger cases are for the branches of CPU kernels, and would take the interpreter minutes.
MAX_INTERPRETED_NUMEL = 10_000
RANDOM_OPERATORS = ("dropout", "rrelu")


class Inputs:
    """Creates the same values in any dtype, as functions of float64 leaves."""

    def __init__(self, dtype, device, leaves=None):
        self.dtype, self.device, self.leaves = dtype, device, [] if leaves is None else leaves
        self.count = 0
        self.generator = torch.Generator().manual_seed(0)

    def make_constant(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def make_tensor(self, *shape):
        values = self.make_constant(*shape)
        if self.count == len(self.leaves):
            self.leaves.append(values.double().requires_grad_())
        self.count += 1
        return self.leaves[self.count - 1].to(self.dtype)

    def make_pattern(self, sources=NODES, targets=NODES, fill_rows=False):
        source, target = (torch.randint(size, (2 * targets,), generator=self.generator) for size in (sources, targets))
        if fill_rows:
            target[:targets] = torch.arange(targets)
        return Pattern.from_pairs(source.to(self.device), target.to(self.device), sources, targets)[0]

    def make_matrix(self, *samples, constant=False, **options):
        pattern = self.make_pattern(**options)
        return SparseMatrix(
            pattern, (self.make_constant if constant else self.make_tensor)(*samples, pattern.num_entries)
        )

    def make_bases(self):
        first, second = (self.make_matrix(constant=True) for _ in range(2))
        first, second = (SparseMatrix(matrix.pattern, matrix.weight / 2) for matrix in (first, second))
        return [Basis([first, second], 3), Basis([first], 4, True), Basis([second], 2, has_identity=False), IDENTITY]


def make_cases(name, inputs):
    """Return argument lists with odd sizes, absent options, and sizes on both sides of a kernel's branches."""
    tensor = inputs.make_tensor
    match name:
        case "spmm":
            return [
                (inputs.make_matrix(targets=7), tensor(NODES, 5), False),
                (inputs.make_matrix(targets=7, constant=True), tensor(7, 3), True),
                (inputs.make_matrix(3, sources=5), tensor(3, NODES, 2), True),
            ]
        case "sddmm":
            return [(inputs.make_pattern(5), tensor(*s, 5, 3), tensor(*s, NODES, 3)) for s in [(), (3,)]]
        case "stacked_spmm":
            return [
                (inputs.make_matrix(targets=3 * 37, sources=37), tensor(37, 2, 5), False, 3),
                (inputs.make_matrix(targets=2 * 7, constant=True), tensor(7, 3, 2 * 4), True, 2),
                (inputs.make_matrix(3, targets=2 * NODES), tensor(3, NODES, 2, 2 * 3), True, 2),
            ]
        case "stacked_sddmm":
            return [(inputs.make_pattern(5, 21), tensor(*s, 5, 2, 37), tensor(*s, 7, 2, 111), 3) for s in [(), (3,)]]
        case "stacked_conv":
            return [
                (*get_stacked_basis(basis), tensor(NODES, 2, 3), tensor(basis.num_terms, 3, 4), bias, None)
                for basis, bias in zip(inputs.make_bases(), [tensor(4), None], strict=False)
            ]
        case "edge_softmax":
            pattern = inputs.make_pattern()
            return [(pattern, tensor(*samples, pattern.num_entries)) for samples in [(), (2, 3)]]
        case "spmm_max":
            pattern = inputs.make_pattern()
            return [(tensor(NODES, 4), pattern.rowptr.long(), pattern.source.long(), tensor(pattern.num_entries))]
        case "sparse_attention":
            bias = inputs.make_matrix(constant=True, sources=37, targets=35, fill_rows=True)
            return [(bias, tensor(35, 1, 2, 4), tensor(37, 1, 2, 4), tensor(37, 1, 2, 4))]
        case "dense_attention":
            bias = inputs.make_constant(2, 5, 37)
            biases = [(4, bias.masked_fill(bias < 0, -torch.inf)), (8, bias[:1]), (3, None)]
            return [(tensor(5, 2, 3, d), tensor(37, 2, 3, d), tensor(37, 2, 3, d), bias) for d, bias in biases]
        case "packed_attention":
            return [(tensor(2, 5, 3, 3, 2, 3),), (tensor(1, 35, 1, 3, 2, 38),)]
        case "polynomial_conv":
            return [
                (
                    basis,
                    tensor(NODES, *batch, width),
                    tensor(basis.num_terms, width, out),
                    tensor(out) if batch else None,
                )
                for basis in inputs.make_bases()
                for batch, width, out in [((2,), 3, 7), ((), 17, 16), ((229,), 16, 35)]
            ]
        case "graph_gru":
            return [
                (
                    *(basis, tensor(NODES, 2, 3), tensor(NODES, 2, width)),
                    *(tensor(basis.num_terms, 3 + width, 2 * width) / 4, tensor(2 * width) if width > 2 else None),
                    *(tensor(basis.num_terms, 3 + width, width) / 4, tensor(width)),
                )
                for basis in inputs.make_bases()
                for width in (2, 17)
            ]
        case "graph_lstm":
            return [
                (
                    *(basis, tensor(NODES, 2, 5), tensor(NODES, 2, width), tensor(NODES, 2, width)),
                    *(tensor(basis.num_terms, 5 + width, 4 * width) / 4, tensor(4 * width)),
                    tensor(3, width) if width > 2 else None,
                )
                for basis in inputs.make_bases()
                for width in (2, 17)
            ]
        case "edge_lstm":
            pattern = inputs.make_pattern(targets=5)
            return [(pattern, tensor(2, 2, pattern.num_entries), tensor(12 + 10 * rank, NODES)) for rank in (1, 0)]
        case "gru_gates":
            return [(tensor(67, 2, 74), tensor(67, 2, 37))]
        case "gru_update":
            return [(tensor(67, 37), tensor(37, 67).T, tensor(67, 37))]
        case "lstm_update":
            return [(tensor(131, 148), tensor(131, 37), tensor(3, 37)), (tensor(2, 4 * 4099), tensor(2, 4099), None)]
        case "glu_max":
            return [(tensor(2, slices, 67, 10), tensor(2, 67, 5)) for slices in (1, 3)]
        case "layer_norm":
            return [(tensor(3, 7, 5), tensor(*shape), tensor(*shape), 2, 1e-3) for shape in [(7, 5), (5,)]]
        case "linear":
            return [
                (tensor(3, 7, 3), tensor(5, 3), None),
                *((tensor(n, 3), tensor(5, 3), tensor(5)) for n in (2051, 2052)),
            ]
        case "temporal_conv":
            return [
                (
                    tensor(2, 4, steps, 3).movedim(2, axis),
                    tensor(2, 3, size),
                    tensor(2) if padding else None,
                    axis,
                    stride,
                    padding,
                )
                for steps, size, stride, padding in [(1, 3, 1, 1), (6, 3, 2, 1), (8, 3, 4, 1), (5, 2, 1, 0)]
                for axis in (1, 2)
            ]
        case "node_linear":
            return [(tensor(n, batch, 30), tensor(n, 4), tensor(4, 30, 50)) for n, batch in [(7, 3), (1500, 12)]]
        case "node_product":
            return [(tensor(7, 3, 4), tensor(7, 4, 5), tensor(7, 1, 5))]
        case "forward_fill_nan":
            is_missing = inputs.make_constant(2, 4, 3, 2) > 0
            return [(tensor(2, 4, 3, 2),), (tensor(2, 4, 3, 2).masked_fill(is_missing, torch.nan),)]
        case "concatenate":
            return [([tensor(2, 3), tensor(2, 1)], 1), ([tensor(600, 1000), tensor(500, 1000)], 0)]
        case "split":
            return [(tensor(3, 7), 3, 1), (tensor(1100, 1000), 600, 0)]
        case "dropout":
            return [(tensor(30_001, 4), probability) for probability in (0.1, 0.5, 0.9)]
        case "rrelu":
            return [(tensor(30_001, 4),)]
    raise NotImplementedError(f"Add cases for the operator {name}.")


def count_elements(args):
    return max(arg.numel() for arg in args if torch.is_tensor(arg))


def flatten_outputs(outputs):
    return torch.cat([output.flatten().double() for output in tree_leaves(outputs)])


def compute_penalty_gradient(output, leaves):
    """Return the gradient of a loss, as a differentiable function of the leaves."""
    grads = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True, allow_unused=True)
    return torch.cat([grad.flatten() for grad in grads if grad is not None])


def find_used_leaves(output, leaves):
    grads = torch.autograd.grad(output.sum(), leaves, retain_graph=True, allow_unused=True)
    return [leaf for leaf, grad in zip(leaves, grads, strict=True) if grad is not None]


def assert_same_distribution(actual, expected, x):
    """Both multiply `x` by random factors."""
    leaf, x = x, x.flatten()
    factors = [(output / x).detach() for output in (actual, expected)]
    for subset in (x > 0, x < 0):
        statistics = [torch.stack(torch.std_mean(factor[subset])) for factor in factors]
        torch.testing.assert_close(*statistics, rtol=0.05, atol=1e-3)
    assert (factors[0].view(-1, 4).T.corrcoef() - torch.eye(4, device=x.device)).abs().max() < 0.03
    assert_same_function(actual, x * factors[0], [leaf], 1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("operator", "kernel"),
    [pytest.param(op, kernel, id=f"{op.name}-{kernel}") for op in OPERATORS.values() for kernel in op.kernels],
)
def test_kernel_matches_native_form(operator, kernel, dtype):
    if kernel.backend in ("numba", "triton") and not find_spec(kernel.backend):
        pytest.skip(f"needs {kernel.backend}")
    device = "cpu" if kernel.backend == "numba" or kernel.name == "onednn" else DEVICE
    inputs = Inputs(dtype, device)
    cases = make_cases(operator.name, inputs)
    exact_cases = make_cases(operator.name, Inputs(torch.float64, device, inputs.leaves))
    supported = [
        pair for pair in zip(cases, exact_cases, strict=True) if not kernel.supports or kernel.supports(*pair[0])
    ]
    if kernel.backend == "triton" and device == "cpu":
        supported = [pair for pair in supported if count_elements(pair[0]) <= MAX_INTERPRETED_NUMEL]
    assert supported or dtype == torch.float64
    for args, exact_args in supported:
        with (
            use_backend("triton" if kernel.backend == "triton" else "torch"),
            torch.backends.cudnn.flags(True, allow_tf32=False),
        ):
            actual = flatten_outputs(operator.run_kernel(kernel, *args))
            with use_backend("reference"):
                expected = flatten_outputs(operator.native(*exact_args))
            if operator.name in RANDOM_OPERATORS:
                assert_same_distribution(actual, expected, find_used_leaves(expected, inputs.leaves)[0])
                continue
            leaves = find_used_leaves(expected, inputs.leaves)
            assert_same_function(actual, expected, leaves, TOLERANCES[dtype])
            gradients = (compute_penalty_gradient(output, leaves) for output in (actual, expected))
            assert_same_function(*gradients, leaves, 100 * TOLERANCES[dtype])


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_passes_opcheck(name):
    operator = OPERATORS[name]

    def to_leaf(value):
        if isinstance(value, list):
            return list(map(to_leaf, value))
        return value.detach().clone().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value

    args = make_cases(name, Inputs(torch.float64, DEVICE))[0]
    values = [*to_leaf(flatten_args(args)), *["auto"] * (operator.gradient is not None)]
    # A random operator has no value to compare.
    tests = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(operator.library_op, values, test_utils=tests[: 3 if name in RANDOM_OPERATORS else 4])
    if name not in RANDOM_OPERATORS:
        torch.testing.assert_close(
            flatten_outputs(operator.library_op(*values)), flatten_outputs(operator.native(*args))
        )
