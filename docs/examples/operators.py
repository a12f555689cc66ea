"""The three main operators on a small directed graph, and CCRNN's convolution, which needs none."""

import torch

from pyg_st_ext.graph import Graph, generate_graph
from pyg_st_ext.nn import AttentionChebConv, CoupledConv, CoupledGraphs, DiffusionConv, LocalizedSTConv
from pyg_st_ext.ops import edge_dot, edge_softmax

edge_index = torch.tensor([[0, 1, 2, 3, 3], [1, 2, 3, 0, 1]])
edge_weight = torch.tensor([1.0, 0.5, 2.0, 1.0, 0.2])
x = torch.randn(2, 12, 4, 8)  # batch, steps, nodes, channels

diffused = DiffusionConv(8, 16, K=3)(x, edge_index, edge_weight)

conv = AttentionChebConv(8, 16, K=3)
pairs = conv.pairs(edge_index, num_nodes=4)
attention = edge_softmax(pairs, edge_dot(pairs, x[:, -1], x[:, -1]))  # batch, pairs
attended = conv(x, edge_index, edge_weight, attention=attention)

graph = Graph(edge_index, edge_weight, num_nodes=4)
localized = LocalizedSTConv(8, 16, graph=graph)(x, graph)

graphs = CoupledGraphs(num_nodes=4, rank=2, num_levels=3)
graphs.start_from(*generate_graph(x[0].numpy(), rank=2))
coupled = CoupledConv(8, 16, num_nodes=4)(x, graphs())

print(diffused.shape, attended.shape, localized.shape, coupled.shape)
