"""Running a model on several graphs at once, so that each gets the result that it would get alone."""

import torch
from torch import Tensor

from pyg_st_ext.graph import Graph, fold_copies
from pyg_st_ext.graph.batching import assign_uniform_batch, batch_graphs, is_block_diagonal, make_uniform_batch
from pyg_st_ext.graph.steps import Graphs, Weights, as_graphs, is_dynamic
from pyg_st_ext.models import ForecastModel


def run_on_sample_graphs(model: ForecastModel, x: Tensor, graphs: list[list[Graph]], y: Tensor | None) -> Tensor:
    """Each sample of `x` has its own graph, or one per step. The samples run as one, on all their graphs."""
    unions = [batch_graphs(step) for step in zip(*graphs, strict=True)]
    y = None if y is None else y.transpose(0, 1).flatten(1, 2)[None]
    out = model(x.transpose(0, 1).flatten(1, 2)[None], unions if unions[1:] else unions[0], y=y)
    return out[0].unflatten(1, (len(x), -1)).transpose(0, 1)


def resolve_snapshot_graph(
    model: ForecastModel,
    num_nodes: int,
    num_rows: int,
    edge_index: Graphs | None,
    edge_weight: Weights,
    batch: Tensor | None,
    present: Tensor | None,
) -> tuple[Graph | list[Graph] | None, int]:
    """The graph to run a snapshot on, and its nodes. A batch of equal graphs is folded into samples on one copy."""
    if batch is not None and batch.shape != (num_rows,):
        raise ValueError(f"Expected batch to name a graph for each of {num_rows} nodes, got {list(batch.shape)}.")
    if edge_index is None:
        if num_rows % num_nodes or edge_weight is not None:
            raise ValueError(
                f"Without edge_index, expected x for {num_nodes} nodes and no weights; got {num_rows} rows."
            )
        return None, num_nodes
    graphs = as_graphs(edge_index, edge_weight, len(model.input_offsets), num_rows)
    if present is not None:
        graphs = [graph.with_present(present != 0) for graph in graphs]
    copies = max(1, num_rows // num_nodes) if batch is None else int(batch.max()) + 1
    if batch is None:
        is_uniform = (
            copies > 1
            and num_rows % num_nodes == 0
            and all(g.derive_from_structure(is_block_diagonal, copies) for g in graphs)
        )
    else:
        is_uniform = num_rows % copies == 0 and torch.equal(batch, make_uniform_batch(num_rows, copies, batch.device))
    if is_uniform and not model.uses_graph:
        return None, num_rows // copies
    if copies > 1 and (is_uniform or batch is not None):
        # An explainer's mask lies on the edges of the whole batch.
        is_explained = any(getattr(module, "explain", False) for module in model.modules())
        single = fold_copies(graphs[0], copies) if is_uniform and not is_explained and not graphs[1:] else None
        if single is not None:
            return single, single.num_nodes
        description = "under an explainer" if is_explained else "of unequal graphs"
        model.require_inductive(f"a batch {description if graphs[0].is_constant else 'of learned edge weights'}")
        graphs = [
            g.derive(assign_uniform_batch, copies) if is_uniform or batch is None else g.with_batch(batch)
            for g in graphs
        ]
    return graphs if is_dynamic(edge_index) else graphs[0], num_rows
