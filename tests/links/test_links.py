"""Link prediction: the models against their dense references, the sampled pairs, and the scores."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_st_ext.graph import Graph, GraphSequence
from pyg_st_ext.links import (
    DyGrAutoencoder,
    EvolveGCNLinks,
    GCLSTMLinks,
    is_edge,
    labelled_pairs,
    link_scores,
    sample_non_edges,
)
from pyg_st_ext.nn import use_chunk_size
from tests import translate_recurrent as translate
from tests.helpers import (
    NODES,
    OpRecorder,
    assert_same_function,
    make_dynamic_graph,
    make_leaf,
    make_ring,
    randomize_parameters,
    to_dense_adjacency,
)
from tests.reference import links as reference

STEPS = 3
ALL_PAIRS = torch.cartesian_prod(torch.arange(NODES), torch.arange(NODES)).T
MODELS = {
    "gclstm": lambda nodes: GCLSTMLinks(nodes),
    "evolvegcno": lambda nodes: EvolveGCNLinks(),
    "evolvegcnh": lambda nodes: EvolveGCNLinks(variant="H"),
    "dygrae": lambda nodes: DyGrAutoencoder(),
}


@pytest.fixture(params=[False, True], ids=["fixed nodes", "nodes come and go"])
def window(request):
    """The graphs with their features; the same for a reference, with the degree features; and who is present."""
    edges, weights, present = make_dynamic_graph(STEPS, absences=request.param)
    x, adjacencies = make_leaf(STEPS, NODES, 2), list(map(to_dense_adjacency, edges, weights))
    counts = torch.stack([torch.stack([(W != 0).sum(0), (W != 0).sum(1)], dim=1) for W in adjacencies])
    inputs = torch.cat([x, torch.ones(STEPS, NODES, 1), counts.double().log1p()], dim=2)
    return GraphSequence.from_graphs(edges, weights, NODES, present=present), x, inputs, adjacencies, present


def test_gclstm(window):
    graphs, x, inputs, adjacencies, present = window
    model = randomize_parameters(GCLSTMLinks(NODES, 2, hidden_channels=16))
    cell = translate.convert_gclstm_gates(model.gates, torch.cat([model.adjacency_weight, model.gates.input_weight]))
    parameters = {"cell": cell, "W_d": model.decoder.weight.T, "b_d": model.decoder.bias}
    expected = reference.gc_lstm(inputs, adjacencies, parameters, present)
    pairs = torch.randint(NODES, (2, 200))
    assert_same_function(model(graphs, pairs, x), expected[*pairs], [x, *model.parameters()])


@pytest.mark.parametrize("variant", ["O", "H"])
@use_chunk_size(100)
def test_evolvegcn(window, variant):
    graphs, x, inputs, adjacencies, present = window
    model = randomize_parameters(EvolveGCNLinks(2, hidden_channels=5, variant=variant)).eval()
    parameters = {"layers": translate.convert_evolving_layers(model.encoder), "b_1": model.of_source.bias}
    parameters |= {"W_1": torch.cat([model.of_source.weight.T, model.of_target.weight.T])}
    parameters |= {"w_2": model.output.weight.T, "b_2": model.output.bias}
    expected = reference.evolvegcn(inputs, adjacencies, parameters, present, variant)
    assert_same_function(model(graphs, ALL_PAIRS, x), expected.flatten(), [x, *model.parameters()])


def test_the_autoencoder(window):
    graphs, x, inputs, _, present = window
    model = randomize_parameters(DyGrAutoencoder(2, hidden_channels=5))
    parameters = dict(zip(("W_s", "W_t"), model.ends.weight.T.chunk(2, dim=1), strict=True))
    parameters |= {"conv": translate.convert_gated_conv(model.conv), "b": model.bias}
    parameters |= {
        "cell": translate.convert_lstm_cell(model.encoder.cells[0]),
        "decoder": translate.convert_lstm_cell(model.decoder.cells[0]),
    }
    edges = [(graph.edge_index, graph.edge_weight) for graph in graphs]
    expected = reference.dygrae(inputs, edges, parameters, present, "weighted_mean")
    assert_same_function(
        torch.stack(model(graphs, [ALL_PAIRS] * STEPS, x)), expected.flatten(1), [x, *model.parameters()]
    )


def loss(model, graphs):
    return model.loss(graphs[:-1]) if isinstance(model, DyGrAutoencoder) else model.loss(graphs[:-1], graphs[-1])


@pytest.mark.parametrize("name", MODELS)
def test_training_learns_who_the_hubs_are(name):
    nodes = 40
    graphs = GraphSequence.from_graphs(
        [torch.stack([torch.randint(nodes, (60,)), torch.randint(5, (60,))]) for _ in range(12)], None, nodes
    )
    model = MODELS[name](nodes)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for first in torch.randint(6, (60,)).tolist():
        optimizer.zero_grad()
        loss(model, graphs[first : first + 3]).backward()
        optimizer.step()
    pairs, labels = labelled_pairs(graphs[-1])
    logits = model.eval()(graphs[-2:], [pairs] * 2)[1] if name == "dygrae" else model(graphs[-3:-1], pairs)
    assert link_scores(logits, labels)["auc"] > 0.8 > link_scores(is_edge(graphs[-2], pairs), labels)["auc"]


@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_per_pair_of_nodes_and_an_empty_graph_has_no_loss(name):
    nodes, model = 5000, MODELS[name](5000)
    with OpRecorder() as recorder:
        loss(model, GraphSequence.from_graphs([make_ring(nodes)] * 3)).backward()
    assert recorder.max_numel < nodes * nodes / 10
    empty = loss(model, GraphSequence.from_graphs([make_ring(nodes)[:, :0]] * 3, num_nodes=nodes))
    empty.backward()
    assert empty == 0


@given(st.lists(st.booleans(), min_size=25, max_size=25), st.lists(st.booleans(), min_size=5, max_size=5))
def test_sampling_draws_exactly_the_free_pairs_and_evenly(listed, present):
    present = torch.tensor(present)
    allowed, listed = present[:, None] & present, torch.tensor(listed).view(5, 5)
    graph = Graph((listed & allowed).nonzero().T.repeat(1, 2), num_nodes=5).with_present(present)
    drawn = sample_non_edges(graph, 20_000, torch.Generator().manual_seed(0))
    free = (allowed & ~listed).double()
    torch.testing.assert_close(
        to_dense_adjacency(drawn, torch.ones(drawn.size(1)).double(), 5),
        20_000 * free / max(1, free.sum()),
        rtol=0.15,
        atol=0,
    )
    pairs, labels = labelled_pairs(graph, 3)
    assert torch.equal(labels, listed[*pairs])
    assert torch.equal(labels, is_edge(graph, pairs))
    assert labels.sum() == (listed & allowed).sum()


def test_scores_by_hand_with_ties_and_large_logits():
    scores = link_scores(torch.tensor([90.0, 80, 70, 70, -5]), torch.tensor([True, False, True, False, False]))
    assert scores == pytest.approx({"auc": 4.5 / 6, "ap": 0.75})


def test_mistakes_are_named():
    graphs = GraphSequence.from_graphs([make_ring(NODES)] * 2)
    mistakes = {
        "built for 2 node features, and got none": lambda: EvolveGCNLinks(2)(graphs, ALL_PAIRS),
        r"x of shape \[2, 8, 2\], got \[3, 8, 2\]": lambda: EvolveGCNLinks(2)(
            graphs, ALL_PAIRS, torch.ones(3, NODES, 2)
        ),
        "parameters for 9 nodes, and got 8": lambda: GCLSTMLinks(9)(graphs, ALL_PAIRS),
        "nodes 0 to 7.*got 8": lambda: EvolveGCNLinks()(graphs, ALL_PAIRS + 1),
        "one or more graphs": lambda: EvolveGCNLinks()(graphs[:0], ALL_PAIRS),
        "pairs for each of the 2 graphs": lambda: DyGrAutoencoder()(graphs, ALL_PAIRS),
        "both edges and other pairs": lambda: link_scores(torch.ones(3), torch.ones(3, dtype=torch.bool)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
