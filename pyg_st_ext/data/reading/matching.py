"""From what a graph file holds to weighted edges between a series' nodes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from pyg_st_ext.data.ids import as_id, listed, positions
from pyg_st_ext.data.reading.graph_files import Coordinates, EdgeList, GraphFile, Matrix
from pyg_st_ext.data.reading.options import EdgeValues, Options, option
from pyg_st_ext.graph.distances import build_knn_graph, compute_gaussian_weights


class Network(NamedTuple):
    """`node_ids` are the series' own, or else the graph file's."""

    edge_index: np.ndarray
    edge_weight: np.ndarray
    node_ids: list[Any] | None
    coordinates: np.ndarray | None = None


def matched(file: GraphFile, node_ids: list[Any] | None, num_nodes: int, options: Options) -> Network:
    coordinates = None
    if options.by_position and not isinstance(file, EdgeList):
        file = Matrix(file.values, holds=file.holds) if isinstance(file, Matrix) else Coordinates(file.degrees, None)
    if isinstance(file, Coordinates):
        file = _without_repeats(file)
        coordinates, node_ids = (
            file.degrees[_order(file.ids, len(file.degrees), node_ids, num_nodes)],
            node_ids or file.ids,
        )
        edges, distances = build_knn_graph(coordinates, options.neighbours)
        width = options.kernel_width or (distances.mean() if distances.any() else 1)
        # A far neighbour stays one, however small its weight.
        weights = compute_gaussian_weights(distances, width, options.threshold or 0) + (
            0 if options.threshold else 1e-30
        )
    else:
        if isinstance(file, Matrix):
            edges, values, holds = _matrix_entries(file, node_ids, num_nodes, options)
            node_ids = node_ids or file.targets
        else:
            edges, values, holds = _listed_entries(file, node_ids, num_nodes, options)
        weights = values if holds == "weights" else _from_distances(edges, values, options)
    matrix = scipy.sparse.csr_array((weights, tuple(edges)), shape=(num_nodes, num_nodes), dtype=np.float32)
    matrix = (matrix.maximum(matrix.T) if options.undirected else matrix).tocoo()
    matrix.eliminate_zeros()
    return Network(np.stack(matrix.coords).astype(np.int64), matrix.data, node_ids and list(node_ids), coordinates)


def _order(ids: list[Any] | None, count: int, node_ids: list[Any] | None, num_nodes: int) -> np.ndarray:
    """Where each node of the series is in a file that describes `count` nodes, and may describe more."""
    if ids is None or node_ids is None:
        if count != num_nodes:
            hint = "" if ids is None else f" To match them by id, give the series' ids with {option('node_ids')}."
            raise ValueError(f"Expected the series' {num_nodes} nodes, got {count}.{hint}")
        return np.arange(count)
    order = positions(node_ids, ids)
    if (order < 0).any():
        lacking = listed(node_ids[place] for place in np.flatnonzero(order < 0))
        raise ValueError(
            f"It lacks the series' nodes {lacking}; its own are {listed(ids)}. If those only number its rows, give "
            f"{option('by_position', 'True')}."
        )
    return order


def _without_repeats(file: Coordinates) -> Coordinates:
    if file.ids is None:
        return file
    ids = [as_id(name) for name in file.ids]
    kept = ~pd.DataFrame(file.degrees).assign(id=ids).duplicated().to_numpy()
    return Coordinates(file.degrees[kept], [name for name, keep in zip(ids, kept, strict=True) if keep])


def _matrix_entries(
    file: Matrix, node_ids: list[Any] | None, num_nodes: int, options: Options
) -> tuple[np.ndarray, np.ndarray, EdgeValues]:
    matrix = file.values
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind not in "biuf":
        raise ValueError(f"Expected a square matrix of numbers, got {matrix.dtype} {list(matrix.shape)}.")
    columns = _order(file.targets, matrix.shape[1], node_ids, num_nodes)
    rows = _order(file.sources, matrix.shape[0], node_ids or file.targets, num_nodes)
    entries = scipy.sparse.csr_array(
        matrix if scipy.sparse.issparse(matrix) else np.nan_to_num(matrix, posinf=np.inf, neginf=-np.inf).astype(float)
    )
    entries = entries[rows][:, columns].tocoo()
    edges, values = np.stack(entries.coords), entries.data.astype(float)
    holds = _kind(file.holds, edges, values, options)
    if holds == "distances":
        # Off the diagonal, 0 means that there is no road.
        others, nodes = edges[0] != edges[1], np.arange(num_nodes)
        edges, values = np.hstack([edges[:, others], [nodes, nodes]]), np.append(values[others], np.zeros(num_nodes))
    return edges, values, holds


def _listed_entries(
    file: EdgeList, node_ids: list[Any] | None, num_nodes: int, options: Options
) -> tuple[np.ndarray, np.ndarray, EdgeValues]:
    ends = file.ends
    values = np.ones(ends.shape[-1]) if file.values is None else file.values.astype(float).ravel()
    if ends.shape != (2, len(values)):
        raise ValueError(
            f"Expected edges [2, E] and a value for each, got {list(ends.shape)} and {len(values)} values."
        )
    codes, names = pd.factorize(ends.ravel(), use_na_sentinel=False)
    by_id = node_ids is not None and file.has_ids and not options.by_position
    found = positions(names, node_ids if node_ids and by_id else range(num_nodes))
    if (found < 0).any() and not (options.skip_unknown and (found >= 0).any()):
        unknown = listed(names[found < 0])
        raise ValueError(
            f"The series has no nodes {unknown}. Give {option('skip_unknown', 'True')} to leave their edges out, or "
            f"{option('by_position', 'True')} if they count from 0."
            if by_id
            else f"Expected nodes 0 to {num_nodes - 1}, got {unknown}. If those are ids, give the series' ids with "
            f"{option('node_ids')}."
        )
    source, target = found[codes].reshape(2, -1)
    table = pd.DataFrame({"source": source, "target": target, "value": values})[
        (source >= 0) & (target >= 0)
    ].drop_duplicates()
    for faulty, fault in (
        (table.duplicated(["source", "target"]), "is listed with two values"),
        (table["value"].isna(), "has no value"),
    ):
        if faulty.any():
            raise ValueError(f"The edge from {ends[0, faulty.idxmax()]!s} to {ends[1, faulty.idxmax()]!s} {fault}.")
    edges, values = table[["source", "target"]].to_numpy().T, table["value"].to_numpy()
    return edges, values, _kind(file.holds, edges, values, options)


def _kind(stated: EdgeValues | None, edges: np.ndarray, values: np.ndarray, options: Options) -> EdgeValues:
    """What the values are: as the user or the file says, or as only one of the two could be."""
    holds, loops = options.edge_values or stated, values[edges[0] == edges[1]]
    if holds is None and np.isinf(values).any() and not loops.any():
        holds = "distances"
    # A node is at no distance from itself, so it is most similar to itself. A larger number may mean "no road".
    elif holds is None and (
        np.isin(values, (0, 1)).all() or (len(loops) and (loops > 0).all() and loops.max() == values.max() <= 1 + 1e-6)
    ):
        holds = "weights"
    if holds is None:
        ways = option("edge_values", "'weights'"), option("edge_values", "'distances'")
        raise ValueError(
            f"It does not say whether its values, from {values.min():g} to {values.max():g}, are weights (larger is "
            f"closer) or distances. Give {ways[0]} or {ways[1]}."
        )
    if holds == "weights" and (bad := ~np.isfinite(values) | (values < 0)).any():
        raise ValueError(f"Expected finite weights of 0 or more, got {values[bad][0]}.")
    return holds


def _from_distances(edges: np.ndarray, distances: np.ndarray, options: Options) -> np.ndarray:
    weights = compute_gaussian_weights(
        distances, options.kernel_width, 0.1 if options.threshold is None else options.threshold
    )
    roads = (edges[0] != edges[1]) & np.isfinite(distances)
    if roads.any() and not weights[roads].any():
        raise ValueError(
            f"The kernel's threshold would leave no edge of these distances, from {distances[roads].min():g} to "
            f"{distances[roads].max():g}. Give a {option('kernel_width')} near them, or {option('threshold', '0')}."
        )
    return weights
