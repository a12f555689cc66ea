"""Which column is which, by its name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from pyg_st_ext.data.ids import listed

# In order of preference, and without case, spaces or a unit in brackets.
TIME = ("timestamp", "datetime", "date", "time", "ds", "day", "month", "week", "period", "timestep", "step", "epoch")
PLACES = ("node", "sensor", "station", "detector", "entity", "site", "location", "region", "zone", "geo", "unique")
NODE = (*(f"{place}{suffix}" for place in PLACES for suffix in ("id", "")), "id")
ROW_NUMBER = ("", "index", "unnamed0", "level0")
VALUE = ("value", "y")
SOURCE = ("from", "source", "src", "origin", "originid", "fromid", "sourceid", "fromnode", "start", "u", "node1")
TARGET = (
    "to",
    "target",
    "dst",
    "destination",
    "destinationid",
    "toid",
    "targetid",
    "tonode",
    "dest",
    "end",
    "v",
    "node2",
)
WEIGHT = ("weight", "weights", "edgeweight", "similarity", "connection", "linkweight", "w")
DISTANCE = (
    "distance",
    "distances",
    "dist",
    "cost",
    "length",
    "km",
    "distancekm",
    "distancem",
    "meters",
    "metres",
    "miles",
)
LATITUDE = ("latitude", "lat")
LONGITUDE = ("longitude", "lon", "lng", "long")


def simplified(name: Any) -> str:
    return re.sub(r"[(\[].*|[\W_]", "", str(name)).casefold()


def named(columns: Iterable[Any], usual: Sequence[str]) -> list[Any]:
    """The columns with one of the usual names, the preferred ones first."""
    simple = {column: name for column in columns if (name := simplified(column)) in usual}
    return sorted(simple, key=lambda column: usual.index(simple[column]))


def find(columns: Sequence[Any], name: Any) -> Any:
    """The column that the user has named."""
    for same in (str, lambda text: str(text).strip().casefold()):
        if found := [column for column in columns if same(column) == same(name)]:
            return found[0]
    raise ValueError(f"Found no {name!r} among {listed(columns)}.")
