import io

import numpy as np
import pytest
import torch

from pyg_st_ext import Forecaster, GraphSeries, plots
from pyg_st_ext.plots.layout import layout
from tests.helpers import NODES, make_edge_case_graph, make_ring

IDS = ["$\\oops$", *"bcdefgh"]


@pytest.fixture
def data():
    values = np.random.default_rng(0).normal(size=(60, NODES)) * np.arange(1, NODES + 1)[::-1] ** 2
    values[:, 7] = np.nan
    return GraphSeries(values, *make_edge_case_graph(), node_ids=IDS)


def test_the_plots_show_the_forecasters_numbers(data):
    test, last = data.split()[2], Forecaster("last", 2, 3).fit(data)
    readings, forecast = (line.get_ydata() for line in plots.forecast(last, test, "b").axes[0].lines)
    np.testing.assert_array_equal(readings, test.values[:, 1, 0])
    np.testing.assert_allclose(forecast, data.values[47:59:3, 1, 0].repeat(3))
    scores = last.evaluate(test)
    assert (
        plots.error_by_step({"last": scores}, "rmse").axes[0].lines[0].get_ydata().tolist()
        == scores["rmse"][:3].tolist()
    )
    errors = np.abs([data.values[48 + step : 58 + step] - data.values[47:57] for step in range(3)]).mean(axis=(0, 1, 3))
    np.testing.assert_allclose(last.evaluate(test, by_node=True)["mae"], errors)
    dots = plots.error_by_node(last, test, places=np.arange(16).reshape(8, 2)).axes[0].collections[-2]
    np.testing.assert_allclose(dots.get_array().filled(np.nan), errors[dots.get_offsets().data[:, 0].astype(int) // 2])


@pytest.mark.parametrize(
    ("name", "options"), [("astgcn", {}), ("pdformer", {}), ("staeformer", {"mode": "sparse", "num_groups": 0})]
)
def test_each_nodes_attention_adds_up_to_one_and_is_drawn(data, name, options):
    forecaster = Forecaster(name, 4, 2, **options).fit(data, max_epochs=1, enable_progress_bar=False)
    table = forecaster.edge_attention(data)
    np.testing.assert_allclose(table.groupby("target")["attention"].sum(), 1, rtol=1e-5)
    assert table[table["target"] == "h"]["source"].tolist() == ["h"]
    figure = plots.overview(forecaster, GraphSeries.from_frame(data.to_frame().iloc[:, ::-1]))
    figure.savefig(io.BytesIO())
    assert sum(bool(axes.get_title()) for axes in figure.axes) == 4


def test_a_model_without_attention_says_so(data):
    with pytest.raises(ValueError, match="LastValue has no attention"):
        plots.edge_attention(Forecaster("last", 2, 3).fit(data), data)


def test_the_layout_keeps_neighbours_close_and_components_apart():
    edges = torch.cat([make_ring(200, 1), 200 + make_ring(30, 1)], dim=1).numpy()
    points = layout(edges, 232)
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    assert distances[*edges].max() < distances[:200, :200].mean() / 5
    assert distances[:200, 200:].min() > 0.5


def test_the_overview_rings_the_worst_nodes_at_their_places(data):
    last, places = Forecaster("last", 2, 3).fit(data), np.arange(16).reshape(8, 2)
    worst = [IDS.index(name) for name in last.evaluate(data, by_node=True)["mae"].nlargest(3).index]
    (network,) = (axes for axes in plots.overview(last, data, places=places).axes if "by node" in axes.get_title())
    np.testing.assert_array_equal(network.collections[-1].get_offsets(), places[worst])


@pytest.mark.parametrize("plot", [plots.overview, plots.error_by_node, plots.edge_attention])
def test_a_signal_is_told_how_to_become_a_series(data, plot):
    with pytest.raises(TypeError, match="from_signal"):
        plot(Forecaster("last", 2, 3).fit(data), data.to_signal(2, 3))
