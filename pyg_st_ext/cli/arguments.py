"""The options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

Data = Annotated[
    str,
    typer.Argument(
        help="A series file, a LibCity folder, or los_loop, pems03, pems04, pems07, pems08 or england_covid."
    ),
]
ModelFile = Annotated[Path, typer.Argument(help="A model that fit has saved.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Plot = Annotated[Path | None, Option(help="Save plots to this image file.")]


class EdgeValues(StrEnum):
    weights = "weights"
    distances = "distances"


class LossName(StrEnum):
    mae = "mae"
    mse = "mse"
    huber = "huber"


def in_panel(panel: str) -> Callable[..., Any]:
    return lambda text, *names: Option(*names, help=text, rich_help_panel=panel)


series, network, training = map(in_panel, ("Reading the series", "Reading the graph", "Training"))


@dataclass
class Reading:
    """Beside `graph`, the options of `GraphSeries.read`."""

    time: Annotated[str | None, series("The column of the times.")] = None
    node: Annotated[str | None, series("The column of the node ids, in a long table.")] = None
    values: Annotated[list[str] | None, series("A column or array to read. Repeat it for several.")] = None
    node_ids: Annotated[Path | None, series("A file with one id per line, for a series without ids.")] = None
    start: Annotated[str | None, series("The first time, for a series without times.")] = None
    step: Annotated[str | None, series("The time between steps, such as 5min.")] = None
    timezone: Annotated[str | None, series("The zone of the local clock, such as Europe/Berlin.")] = None
    day_first: Annotated[bool | None, series("How to read 01/02/2024.", "--day-first/--no-day-first")] = None
    header: Annotated[bool | None, series("Whether a first row of numbers holds ids.", "--header/--no-header")] = None
    decimal: Annotated[str | None, series("The decimal mark.")] = None
    encoding: Annotated[str | None, series("Of text files, if it is not UTF-8.")] = None
    missing: Annotated[float | None, series("A value that stands for a missing reading, such as 0.")] = None
    graph: Annotated[Path | None, network("A matrix, an edge list or coordinates.")] = None
    edge_values: Annotated[EdgeValues | None, network("What the graph's values are.")] = None
    edge_column: Annotated[str | None, network("The column of an edge list that holds them.")] = None
    kernel_width: Annotated[float | None, network("The distance at which a weight is 1/e.")] = None
    threshold: Annotated[float | None, network("The least weight that a distance may become.")] = None
    neighbours: Annotated[int | None, network("For coordinates: how many nearest nodes; 8 by default.")] = None
    undirected: Annotated[bool, network("Give each edge its reverse.", "--undirected")] = False
    by_position: Annotated[bool, network("The graph is in the series' order.", "--by-position")] = False
    skip_unknown: Annotated[bool, network("Leave out edges whose ids the series lacks.", "--skip-unknown")] = False


@dataclass
class Recipe:
    window: Annotated[int | None, training("How many recent steps a model reads; 12 by default.")] = None
    horizon: Annotated[int | None, training("How many steps it forecasts; 12 by default.")] = None
    split: Annotated[
        tuple[str, str],
        training("The fractions for training and validation, or the ISO times at which validation and test start."),
    ] = ("0.7", "0.1")
    loss: Annotated[LossName | None, training("The training loss; mae by default.")] = None
    max_epochs: Annotated[int, training("The most passes over the training part.", "--max-epochs", "--epochs")] = 50
    max_time: Annotated[float | None, training("The most seconds for each model.")] = None
    batch_size: Annotated[int | None, training("Windows per step; by default 16, or fewer on a large graph.")] = None
    lr: Annotated[float | None, training("The peak learning rate; by default the model's own.")] = None
    patience: Annotated[int, training("Stop after this many epochs without a better validation MAE.")] = 10
    seed: Annotated[int, training("Fixes the initial weights and the order of the windows.")] = 0
    option: Annotated[list[str] | None, training("A model's option, such as hidden_channels=32. Repeat it.")] = None
    context: Annotated[
        bool | None,
        training("Tell the model the node, the time and the gaps; on by default.", "--context/--no-context"),
    ] = None
    num_partitions: Annotated[int | None, training("Train each step on one of this many graph partitions.")] = None
    devices: Annotated[int | None, training("How many GPUs, or processes on the CPU.")] = None
    precision: Annotated[str | None, training("Such as bf16-mixed.")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Offers the fields of each `Reading` or `Recipe` parameter as options of the command."""
    parameters = inspect.signature(command).parameters
    groups = {name: given.annotation for name, given in parameters.items() if given.annotation in (Reading, Recipe)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def run(**given: Any) -> None:
        gathered = {
            name: group(**{field: given.pop(field) for field in fields[name]}) for name, group in groups.items()
        }
        command(**given, **gathered)

    offered = [given for name, given in parameters.items() if name not in groups]
    offered += [field for group in fields.values() for field in group.values()]
    run.__signature__ = inspect.Signature([given.replace(kind=given.KEYWORD_ONLY) for given in offered])  # type: ignore[attr-defined]
    run.__annotations__ = {given.name: given.annotation for given in offered}
    return run
