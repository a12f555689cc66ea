"""The files that a command reads and writes."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from pyg_st_ext.cli.arguments import Reading
from pyg_st_ext.data import GraphSeries, load_dataset
from pyg_st_ext.data.datasets import DATASETS
from pyg_st_ext.data.files import check_writable

STEPS_COMPARED = 16


def read(name: str, reading: Reading, **defaults: Any) -> GraphSeries:
    """A file, or else a data set of that name."""
    given = {option: value for option, value in vars(reading).items() if value is not None}
    if Path(name).is_file() or name.lower().replace("-", "_") not in DATASETS or any(Path(name).glob("*.dyna")):
        return GraphSeries.read(name, **defaults | given)
    if flags := [option for option, value in given.items() if value is not False]:
        raise ValueError(f"The data set {name} comes with its graph and times, and takes no `{flags[0]}=...`.")
    return load_dataset(name)


def check_outputs(inputs: list[Any], plot: Path | None, *others: Path | None) -> None:
    """Before the work starts, so that none is lost."""
    if plot is not None:
        from pyg_st_ext.plots.canvas import check_plot_file

        check_plot_file(plot)
    taken = [Path(path).expanduser().resolve() for path in inputs if path is not None]
    for path in filter(None, (plot, *others)):
        if (target := check_writable(path).resolve()) in taken:
            raise ValueError(f"This command also reads or writes {path}. Give the result another name.")
        taken.append(target)


def fingerprint(data: GraphSeries, steps: int) -> str:
    """Of some of the first `steps` steps, whatever the order of the nodes."""
    sample = data.values[np.linspace(0, min(steps, len(data)) - 1, STEPS_COMPARED).astype(int)].astype(np.float32)
    return hashlib.sha256(np.sort(np.nan_to_num(sample).reshape(STEPS_COMPARED, -1)).tobytes()).hexdigest()


def described(data: GraphSeries) -> str:
    span = "" if data.times is None else f" from {data.times[0]} to {data.times[-1]}"
    channels = f", {data.num_channels} channels" if data.num_channels > 1 else ""
    graph = "no graph" if data.graphs is None else "a changing graph"
    if data.graph is not None:
        edges = data.graph.edge_index
        alone = data.num_nodes - len(edges[:, edges[0] != edges[1]].unique())
        graph = f"{data.graph.num_edges:,} edges" + (f", {alone:,} nodes without a neighbour" if alone > 1 else "")
    return f"{len(data):,} steps{span}, {data.num_nodes:,} nodes{channels}, {graph}"
