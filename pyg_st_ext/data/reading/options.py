"""What a user can say about files that do not say it themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from pyg_st_ext._validation import check_choice, format_suggestion

EdgeValues = Literal["weights", "distances"]
# The options that hold for every file of one kind, whatever span and graph it has.
COLUMNS, SPELLING = ("time", "node", "values"), ("day_first", "decimal", "header")
CONVENTIONS = (*COLUMNS, *SPELLING, "missing", "timezone")


@dataclass(frozen=True)
class Options:
    """The options of :meth:`GraphSeries.read`.

    Attributes:
        time: The column of the times.
        node: The column of the node ids, in a long table.
        values: The columns to read, or the arrays in an `.npz` or HDF5 file.
        node_ids: For a series without ids: a list of them, or a file with one per line.
        start: For a series without times: its first time. Needs `step`.
        step: The time between steps, such as `"5min"`.
        timezone: The zone of the local clock, such as `"Europe/Berlin"`.
        day_first: Whether 01/02/2024 is the 1st of February.
        header: Whether a first row of whole numbers holds node ids.
        decimal: The decimal mark, `"."` or `","`.
        encoding: Of text files.
        missing: A value that stands for a missing reading, such as 0.
        edge_values: Whether the graph holds `"weights"` or `"distances"`.
        edge_column: The column of an edge list that holds them.
        kernel_width: With `threshold`, turns distances into weights: see :func:`compute_gaussian_weights`.
        threshold: By default 0.1, and 0 for coordinates.
        neighbours: How many nearest nodes each one receives from, for coordinates.
        undirected: Give each edge its reverse, and both the larger of their weights.
        by_position: The graph counts or lists the nodes in the series' order, although the series has ids.
        skip_unknown: Leave out the edges whose ids the series lacks.
    """

    time: str | None = None
    node: str | None = None
    values: str | Sequence[str] | None = None
    node_ids: Any = None
    start: Any = None
    step: Any = None
    timezone: str | None = None
    day_first: bool | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    missing: float | None = None
    edge_values: EdgeValues | None = None
    edge_column: str | None = None
    kernel_width: float | None = None
    threshold: float | None = None
    neighbours: int = 8
    undirected: bool = False
    by_position: bool = False
    skip_unknown: bool = False
    # What the file has shown of `day_first` and `decimal`, which a shorter file of its kind may not.
    found: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        known = [given.name for given in fields(cls) if given.init]
        for name in given.keys() - known:
            raise TypeError(
                f"There is no option {name!r}. {format_suggestion(name, known)}Choose from: {', '.join(known)}."
            )
        options = cls(**given)
        check_choice("decimal", options.decimal, (".", ",", None))
        check_choice("edge_values", options.edge_values, ("weights", "distances", None))
        return options

    @property
    def conventions(self) -> dict[str, Any]:
        """Given or found, in a form that can be saved."""
        plain = {"values": self.chosen or None, "timezone": self.timezone and str(self.timezone)}
        given = {name: plain.get(name, getattr(self, name)) for name in CONVENTIONS}
        return self.found | {name: value for name, value in given.items() if value is not None}

    @property
    def chosen(self) -> list[Any]:
        return [self.values] if isinstance(self.values, str) else list(self.values or [])


class Readings(NamedTuple):
    """What a series file holds."""

    values: np.ndarray
    times: pd.DatetimeIndex | None = None
    node_ids: list[Any] | None = None
    channel_names: list[str] | None = None


def option(name: str, value: str = "...") -> str:
    """An option as a message names it. The command line rewrites this form to its own."""
    return f"`{name}={value}`"
