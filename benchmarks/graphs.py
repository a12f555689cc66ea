"""The graphs that the benchmarks run on: real ones from `$PYG_ST_DATA`, or generated ones of the same size."""

import json

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.spatial import KDTree
from torch import Tensor

from pyg_st_ext.data import los_loop
from pyg_st_ext.data.downloads import data_folder

NEIGHBOURS, HUB_NEIGHBOURS = 8, 150
# The real graph of each size.
GRAPHS = {20: "chickenpox", 207: "los_loop", 2000: "pems_11160", 11_160: "pems_11160"}


def load_graph(name: str, nodes: int) -> tuple[str, Tensor, Tensor]:
    """The name of the graph that was found, its `edge_index` and its `edge_weight`."""
    if name == "hub":
        return name, *hub_graph(nodes)
    folder = data_folder() / ("pygt" if name == "chickenpox" else name)
    if name == "generated" or not folder.exists():
        return "generated", *nearest_neighbour_graph(nodes)
    if name == "los_loop":
        data = los_loop()
        return name, data.edge_index, data.edge_weight
    if folder.name == "pygt":
        edge_index = torch.tensor(json.loads((folder / "chickenpox.json").read_text())["edges"]).T
        return "chickenpox", edge_index.contiguous(), torch.ones(edge_index.size(1))
    file = np.load(folder / "adj_coo.npz")
    matrix = scipy.sparse.csr_array((file["edge_weight"], tuple(file["edge_index"])))
    part = (matrix if nodes == matrix.shape[0] else connected_part(matrix, nodes)).tocoo()
    return name, torch.tensor(np.stack(part.coords)).long(), torch.tensor(part.data).float()


def stand_in_notes(name: str, nodes: int) -> list[str]:
    return [] if load_graph(name, nodes)[0] == name else [f"a generated graph stands in for {name}"]


def connected_part(matrix: scipy.sparse.csr_array, nodes: int) -> scipy.sparse.csr_array:
    """The first nodes that a breadth-first search reaches in the largest component."""
    component = connected_components(matrix, connection="weak")[1]
    start = (component == np.bincount(component).argmax()).argmax()
    kept = np.sort(breadth_first_order(matrix, start, directed=False, return_predecessors=False)[:nodes])
    return matrix[kept][:, kept]


def nearest_neighbour_graph(nodes: int) -> tuple[Tensor, Tensor]:
    """Random points in the plane, in random order, each receiving from its nearest neighbours."""
    points = np.random.default_rng(0).random((nodes, 2))
    distance, neighbour = (found[:, 1:].ravel() for found in KDTree(points).query(points, NEIGHBOURS + 1))
    edge_index = np.stack([neighbour, np.arange(nodes).repeat(NEIGHBOURS)])
    return torch.tensor(edge_index), torch.tensor(np.exp(-((distance / distance.mean()) ** 2))).float()


def hub_graph(nodes: int) -> tuple[Tensor, Tensor]:
    """A graph of nearest neighbours, and a last node that is joined both ways to many of the others."""
    edge_index, edge_weight = nearest_neighbour_graph(nodes - 1)
    spokes = torch.stack([torch.arange(HUB_NEIGHBOURS), torch.full((HUB_NEIGHBOURS,), nodes - 1)])
    return torch.cat([edge_index, spokes, spokes.flip(0)], 1), torch.cat([edge_weight, torch.ones(2 * HUB_NEIGHBOURS)])
