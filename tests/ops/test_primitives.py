import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_st_ext.ops import Pattern, SparseMatrix, edge_dot, edge_softmax, use_backend, weighted_sum
from tests.helpers import assert_same_function, make_leaf, make_ring, to_dense_matrix

parametrize_backends = pytest.mark.parametrize("backend", ["torch", "dense", "reference"])
samples = st.sampled_from([(), (1,), (3,)])
channels = st.integers(1, 19)


@st.composite
def draw_patterns(draw):
    """Rectangular, from empty to full."""
    sources, targets, count = draw(st.integers(1, 9)), draw(st.integers(1, 9)), draw(st.integers(0, 60))
    torch.manual_seed(draw(st.integers(0, 99)))
    return Pattern.from_pairs(torch.randint(sources, (count,)), torch.randint(targets, (count,)), sources, targets)[0]


def make_ring_pattern(nodes=6):
    return Pattern.from_pairs(*make_ring(nodes), nodes, nodes)[0]


def attend(pattern, query, key, value):
    return weighted_sum(SparseMatrix(pattern, edge_softmax(pattern, edge_dot(pattern, key, query))), value)


@parametrize_backends
@given(draw_patterns(), samples, channels)
def test_weighted_sum_is_the_matrix_product(backend, pattern, samples, channels):
    weight, x = make_leaf(*samples, pattern.num_entries), make_leaf(*samples, pattern.num_sources, channels)
    with use_backend(backend):
        out = weighted_sum(SparseMatrix(pattern, weight), x)
    assert_same_function(out, to_dense_matrix(pattern, weight) @ x, [weight, x])


@parametrize_backends
@given(draw_patterns(), samples, channels)
def test_edge_dot_samples_the_matrix_product(backend, pattern, samples, channels):
    sources, targets = (
        make_leaf(*samples, pattern.num_sources, channels),
        make_leaf(*samples, pattern.num_targets, channels),
    )
    with use_backend(backend):
        out = edge_dot(pattern, sources, targets)
    assert_same_function(out, (targets @ sources.mT)[..., pattern.target, pattern.source], [sources, targets])


@parametrize_backends
@given(draw_patterns(), samples, st.sampled_from([-1e4, 0, 1e4]))
def test_edge_softmax_is_the_masked_softmax(backend, pattern, samples, shift):
    scores = make_leaf(*samples, pattern.num_entries)
    with use_backend(backend):
        out = edge_softmax(pattern, scores + shift)
    absent = to_dense_matrix(pattern, torch.ones(pattern.num_entries)) == 0
    expected = to_dense_matrix(pattern, scores).masked_fill(absent, -1e9).softmax(-1)
    assert_same_function(out, expected[..., pattern.target, pattern.source], [scores])


@pytest.mark.parametrize("trailing", [(), (2, 3)])
def test_weighted_sum_takes_any_trailing_axes_and_strides(trailing):
    pattern = make_ring_pattern()
    weight, x = make_leaf(12, 2), make_leaf(*trailing, 6)
    out = weighted_sum(SparseMatrix(pattern, weight[:, 0]), x.movedim(-1, 0))
    assert_same_function(out, (x @ to_dense_matrix(pattern, weight[:, 0]).T).movedim(-1, 0), [weight, x])


def test_second_derivatives():
    pattern = make_ring_pattern()
    assert torch.autograd.gradgradcheck(lambda *inputs: attend(pattern, *inputs), [make_leaf(6, 2) for _ in range(3)])


@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_float32_and_autocast(half, tolerance):
    pattern, inputs = make_ring_pattern(), [make_leaf(2, 6, 5) for _ in range(3)]
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        out = attend(pattern, *(tensor.float() for tensor in inputs))
    assert out.dtype == (torch.bfloat16 if half else torch.float32)
    assert_same_function(out.double(), attend(pattern, *inputs), inputs, tolerance)


def test_gradients_stay_on_input_device():
    pattern = Pattern(*make_ring(6).to("meta"), 6, 6)
    inputs = [torch.empty(2, 6, 5, device="meta", requires_grad=True) for _ in range(3)]
    gradients = torch.autograd.grad(attend(pattern, *inputs).sum(), inputs)
    assert [(gradient.device.type, gradient.shape) for gradient in gradients] == [("meta", (2, 6, 5))] * 3


def test_primitives_reject_wrong_shapes():
    pattern = make_ring_pattern()
    with pytest.raises(ValueError, match=r"weights \[12\].*got \[11\]"):
        SparseMatrix(pattern, torch.ones(11))
    with pytest.raises(ValueError, match=r"starts with \[6\], got \[5, 2\]"):
        weighted_sum(SparseMatrix(pattern, torch.ones(12)), torch.ones(5, 2))
    with pytest.raises(ValueError, match=r"got \[6, 2\] and \[6, 3\]"):
        edge_dot(pattern, torch.ones(6, 2), torch.ones(6, 3))
    with pytest.raises(ValueError, match=r"12\], got \[12, 2\]"):
        edge_softmax(pattern, torch.ones(12, 2))
