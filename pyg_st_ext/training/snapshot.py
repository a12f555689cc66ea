"""Any model, called with PyG-T's snapshots."""

from typing import Any

from torch import Tensor, nn

from pyg_st_ext._validation import check_tensor
from pyg_st_ext.data.snapshots import SnapshotDataset
from pyg_st_ext.graph.pygt import Signal
from pyg_st_ext.graph.steps import Graphs, Weights
from pyg_st_ext.models import model_class
from pyg_st_ext.models.registry import ModelName
from pyg_st_ext.training.batching import resolve_snapshot_graph
from pyg_st_ext.training.building import build_for_snapshots, initialize_from_data


class SnapshotModel(nn.Module):
    """A model for your own loop over a PyG-T signal, with a static or a changing graph, or over batches.

    Args:
        name: One of :func:`list_models`, or a subclass of :class:`ForecastModel`.
        signal: Gives the graph, the lags, the channels and the horizon.
        features: Whether a 2-D `x` holds the features of one step instead of lags.
        **options: The keyword arguments of the model's class.

    Shapes:
        `x` is `[N, lags]` or `[N, F, lags]`. The output has the shape of `y`: `[N]`, `[N, H]` or `[N, F, H]`.
    """

    def __init__(self, name: ModelName, signal: Signal, *, features: bool = False, **options: Any) -> None:
        super().__init__()
        snapshots = SnapshotDataset(signal, features)
        self.layout = snapshots.layout
        self.num_nodes = snapshots.num_nodes
        if model_class(name).uses_calendar and options.get("steps_per_day") is None:
            # The usual call passes no calendar, so only the option steps_per_day turns it on.
            snapshots.steps_per_day = None
        self.model = build_for_snapshots(name, snapshots, options)
        initialize_from_data(self.model, [snapshots])

    def forward(
        self,
        x: Tensor,
        edge_index: Graphs | None = None,
        edge_weight: Weights = None,
        batch: Tensor | None = None,
        n_id: Tensor | None = None,
        calendar: Tensor | None = None,
        present: Tensor | None = None,
    ) -> Tensor:
        """Forecast one snapshot, or a batch of them.

        Args:
            x: The snapshot's features.
            edge_index: Its graph; by default a static signal's. A list gives one for each lag.
            edge_weight: Its weights, or a list of them.
            batch: The graph of each node in a batch. Graphs of the signal's size are recognised without it.
            n_id: For a subgraph, the number that each node has in the signal's graph.
            calendar: The snapshot's, for a model that reads it and was given `steps_per_day`.
            present: `[N]`, 0 for the nodes that do not exist in this snapshot.
        """
        check_tensor("x", x)
        model, layout = self.model, self.layout
        if calendar is not None and type(model).uses_calendar and not model.uses_calendar:
            raise ValueError("Got a calendar for a model that was built without one. Build it with steps_per_day.")
        if n_id is None:
            edge_index, nodes = resolve_snapshot_graph(
                model, self.num_nodes, len(x), edge_index, edge_weight, batch, present
            )
            edge_weight = None
        elif present is not None:
            raise ValueError("Got both n_id and present. Leave the absent nodes out of the subgraph.")
        inputs = layout.inputs(x, nodes if n_id is None else len(x))
        calendar = layout.calendar(calendar, len(inputs))
        return layout.outputs(model(inputs, edge_index, edge_weight, calendar=calendar, n_id=n_id))
