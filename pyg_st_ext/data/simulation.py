"""A small simulated road network, for the demo and for tests."""

import numpy as np
import pandas as pd

from pyg_st_ext.data.series import GraphSeries

STEPS_PER_DAY = 144
JAM_STEPS = 8


def simulate_traffic(side: int = 6, days: int = 14, seed: int = 0) -> GraphSeries:
    """Simulated speeds in km/h, every 10 minutes, on a `side` × `side` grid of one-way streets.

    Speeds dip in the morning and evening. Jams start at random, more often at those times, and spread
    upstream. Sensors are noisy, and drop out for an hour now and then.
    """
    random = np.random.default_rng(seed)
    nodes, steps = side * side, days * STEPS_PER_DAY
    source, target = edge_index = _one_way_grid(side)
    hour = np.arange(steps) % STEPS_PER_DAY * 24 / STEPS_PER_DAY
    rush = np.exp(-(((hour - 8) / 1.5) ** 2)) + np.exp(-(((hour - 17.5) / 2) ** 2))

    starts = random.random((steps, nodes)) < 0.001 + 0.006 * rush[:, None]
    congestion = np.zeros((steps, nodes))
    for step in range(1, steps):
        blocked = starts[max(0, step - JAM_STEPS) : step].any(axis=0)
        ahead = np.zeros(nodes)
        np.maximum.at(ahead, source, congestion[step - 1, target])
        congestion[step] = 0.4 * congestion[step - 1] + 0.6 * np.maximum(blocked, 0.8 * ahead)

    free_flow = random.uniform(55, 70, nodes)
    speed = free_flow * (1 - 0.3 * rush[:, None]) * (1 - 0.75 * congestion) + random.normal(0, 1.5, (steps, nodes))
    for step, node in np.argwhere(random.random((steps, nodes)) < 0.002):
        speed[step : step + 6, node] = np.nan
    times = pd.date_range("2024-01-01", periods=steps, freq=pd.Timedelta(days=1) / STEPS_PER_DAY)
    node_ids = [f"sim-{node}" for node in range(nodes)]
    return GraphSeries(speed.astype(np.float32), edge_index, times=times, node_ids=node_ids)


def _one_way_grid(side: int) -> np.ndarray:
    """Streets along the rows and columns, in alternating directions."""
    grid = np.arange(side * side).reshape(side, side)
    streets = [line[::-1] if number % 2 else line for lines in (grid, grid.T) for number, line in enumerate(lines)]
    return np.concatenate([np.stack([street[:-1], street[1:]]) for street in streets], axis=1)
