"""LibCity's folders: `config.json`, the nodes in `.geo`, the edges in `.rel` and the readings in `.dyna`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyg_st_ext.data.ids import listed, positions
from pyg_st_ext.data.reading import graph_files, series_files
from pyg_st_ext.data.reading.graph_files import Coordinates, EdgeList, GraphFile
from pyg_st_ext.data.reading.options import Options, Readings
from pyg_st_ext.data.reading.sheets import Sheet


def read_series(folder: Path, options: Options) -> Readings:
    info = _info(folder)
    dyna = _file(folder, info.get("data_files"), ".dyna")
    if dyna is None:
        raise ValueError("Expected a file, or a LibCity folder with a .dyna file in it.")
    channels = options.chosen or info.get("data_col") or Sheet(dyna, options).first[4:]
    readings = series_files.read_csv(dyna, replace(options, time="time", node="entity_id", values=channels))
    if (geo := _geo(folder, options)) is None:
        return readings
    ids, given = geo["geo_id"].tolist(), readings.node_ids or []
    places = positions(given, ids)
    if (places < 0).any():
        raise ValueError(f"The .geo file lacks the nodes {listed(np.array(given)[places < 0])} of {dyna.name}.")
    values = np.full((len(readings.values), len(ids), readings.values.shape[2]), np.nan)
    values[:, places] = readings.values
    return readings._replace(values=values, node_ids=ids)


def read_graph(folder: Path, options: Options, num_nodes: int) -> GraphFile | None:
    info = _info(folder)
    rel = _file(folder, info.get("rel_file"), ".rel")
    if rel is None:
        geo = _geo(folder, options)
        points = (
            [] if geo is None or "coordinates" not in geo else [json.loads(str(cell)) for cell in geo["coordinates"]]
        )
        has_points = bool(points) and all(len(point) == 2 and np.ndim(point[0]) == 0 for point in points)
        return Coordinates(np.array(points, dtype=float)[:, ::-1], geo["geo_id"].tolist()) if has_points else None
    column = options.edge_column or info.get("weight_col") or Sheet(rel, options).first[-1]
    edges = graph_files.read_csv(
        rel, replace(options, edge_column=column if isinstance(column, str) else column[0]), num_nodes
    )
    assert isinstance(edges, EdgeList)
    if info.get("set_weight_link_or_dist") == "link":
        return edges._replace(values=None, holds="weights")
    return edges._replace(holds="distances") if info.get("calculate_weight_adj") else edges


def _info(folder: Path) -> dict[str, Any]:
    config = folder / "config.json"
    return json.loads(config.read_bytes()).get("info", {}) if config.exists() else {}


def _file(folder: Path, stems: str | list[str] | None, suffix: str) -> Path | None:
    wanted = [stems] if isinstance(stems, str) else stems
    found = [path for path in sorted(folder.glob(f"*{suffix}")) if not wanted or path.stem in wanted]
    if len(found) > 1:
        raise ValueError(f"Expected one {suffix} file, got {listed(path.name for path in found)}.")
    return found[0] if found else None


def _geo(folder: Path, options: Options) -> Any:
    path = _file(folder, _info(folder).get("geo_file"), ".geo")
    if path is None:
        return None
    geo = Sheet(path, options).read(True, lambda *_: True).dropna(how="all")
    return geo.set_axis(["geo_id", *(name.lower() for name in geo.columns[1:])], axis=1)
