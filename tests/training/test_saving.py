"""Saving and loading a forecaster."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from pyg_st_ext import Forecaster, GraphSeries, list_models
from pyg_st_ext.training import storage
from tests.helpers import NODES, make_edge_case_graph, make_relay_series, make_ring, make_signal
from tests.models.registered import EXAMPLES, build_variant

FIT_OPTIONS = {"enable_progress_bar": False, "seed": 0}
ROOT = Path(__file__).parents[2]
FORMAT_1 = Path(__file__).with_name("format_1")


def make_series():
    """The training data of the files in `format_1` and `format_2`."""
    values = 50 + 10 * np.sin(np.arange(40)[:, None] + np.arange(NODES))
    edges = [[0, 1, 2, 3, 4, 5, 6, 2], [1, 2, 3, 4, 5, 6, 0, 5]], np.linspace(0.5, 2, 8)
    return GraphSeries(values, *edges, times=pd.date_range("2024-01-01", periods=40, freq="6h"), node_ids="abcdefgh")


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_load_in_new_process_gives_same_forecast_for_every_model(tmp_path):
    expected = {}
    for name in EXAMPLES:
        forecaster = build_variant(Forecaster, name, 5, 2).fit(make_series(), max_epochs=1, **FIT_OPTIONS)
        forecaster.save(tmp_path / f"{name}.safetensors")
        expected[name] = forecaster.predict(make_series()).values
    process = run_python(
        "import sys, pathlib, numpy; from pyg_st_ext import *; from tests.training.test_saving import make_series\n"
        "latest = GraphSeries.from_frame(make_series().to_frame())\n"
        "for file in list(pathlib.Path(sys.argv[1]).iterdir()):\n"
        "    numpy.save(file.with_suffix('.npy'), Forecaster.load(file).predict(latest).values)",
        tmp_path,
    )
    assert process.returncode == 0, process.stderr
    for name, values in expected.items():
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), values, name)


@pytest.mark.parametrize("name", list_models()[:22])
def test_load_reads_format_1(name):
    forecaster = Forecaster.load(FORMAT_1 / f"{name}.safetensors")
    forecast = forecaster.predict(make_series())
    assert (forecast.node_ids, str(forecast.times[0]), forecaster.name) == (
        list("abcdefgh"),
        "2024-01-11 00:00:00",
        name,
    )
    np.testing.assert_allclose(forecast.values, forecaster.notes["forecast"], rtol=1e-5)


@pytest.mark.parametrize("name", ["tgcn", "stid", "pdformer"])
def test_load_reads_format_2(name):
    forecaster = Forecaster.load(FORMAT_1.with_name("format_2") / f"{name}.safetensors")
    data = make_series()
    data.values[-2, 0] = np.nan
    assert forecaster.context
    np.testing.assert_allclose(forecaster.predict(data).values, forecaster.notes["forecast"], rtol=1e-5)


@pytest.mark.parametrize("case", ["signal", "dynamic graph", "periodic", "tensor option", "float64"])
def test_save_and_load_preserve_metadata_and_scores(case, tmp_path):
    forecaster, data = {
        "signal": (Forecaster("stgcn", features=True, block_channels=(4,)), make_signal((3,), (2,))),
        "dynamic graph": (Forecaster("gclstm", 3, 1), make_relay_series(20)),
        "periodic": (Forecaster("mstgcn", 4, 2, daily=1), make_series()),
        "tensor option": (Forecaster("astgcn", 4, 2, support=make_ring(NODES, 3)), make_series()),
        "float64": (
            Forecaster("dcrnn", 2, 1),
            GraphSeries(make_series().values, *make_edge_case_graph(), node_ids=[(n, "x") for n in range(8)]),
        ),
    }[case]
    forecaster.fit(
        data, data, max_epochs=2, batch_size=7, precision="64-true" if case == "float64" else "32-true", **FIT_OPTIONS
    )
    forecaster.notes["unit"] = ["km/h", 1]
    forecaster.save(tmp_path / "model")
    state = torch.get_rng_state()
    loaded = Forecaster.load(tmp_path / "model")
    assert torch.equal(torch.get_rng_state(), state)
    assert (repr(loaded), loaded.notes, loaded.facts) == (repr(forecaster), forecaster.notes, forecaster.facts)
    pd.testing.assert_frame_equal(loaded.history, forecaster.history)
    pd.testing.assert_frame_equal(loaded.evaluate(data), forecaster.evaluate(data), check_exact=True)
    assert all(parameter.requires_grad for parameter in loaded.model.parameters())


def test_load_rejects_corrupt_foreign_or_newer_file(tmp_path, monkeypatch):
    content = (FORMAT_1 / "dcrnn.safetensors").read_bytes()
    path = tmp_path / "model"
    contents_by_message = {
        "damaged, or is no saved forecaster": [b"", content[:-9], content[:100], b"time,a\n1,2\n3,4\n"],
        "does not match its checksum": [content[:-1] + bytes([content[-1] ^ 1]), content.replace(b"6h", b"7h")],
        "another program's file": [safetensors.torch.save({"weight": torch.ones(2)})],
    }
    for message, contents in contents_by_message.items():
        for damaged in contents:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=message):
                Forecaster.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 4)
        Forecaster.load(FORMAT_1 / "dcrnn.safetensors").save(path)
    with pytest.raises(ValueError, match=r"has format 4.*up to 3"):
        Forecaster.load(path)


def test_failed_or_killed_save_preserves_existing_file(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(old := (FORMAT_1 / "last.safetensors").read_bytes())
    forecaster = Forecaster.load(path)
    forecaster.notes["bad"] = object()
    with pytest.raises(TypeError, match=r"Cannot save about\.notes\.bad"):
        forecaster.save(path)
    assert list(tmp_path.iterdir()) == [path]
    # SIGXFSZ kills the process when the partial file exceeds RLIMIT_FSIZE.
    process = run_python(
        "import sys, resource, signal; from pyg_st_ext import Forecaster; model = Forecaster.load(sys.argv[1])\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); model.save(sys.argv[2])",
        FORMAT_1 / "dcrnn.safetensors",
        path,
    )
    assert (process.returncode, path.read_bytes()) == (-signal.SIGXFSZ, old)


@pytest.mark.parametrize("name", ["astgcn", "dcrnn", "stid"])
def test_predict_and_evaluate_match_nodes_and_channels_by_name(name):
    data = make_series()
    order = np.random.default_rng(0).permutation(NODES)
    data = GraphSeries(data.values * [1, 3], data.graph, times=data.times, node_ids=range(NODES), channel_names="xy")
    forecaster = Forecaster(name, 4, 2).fit(data, max_epochs=1, **FIT_OPTIONS)
    without_graph = GraphSeries(
        data.values[:, order, ::-1], times=data.times, node_ids=map(str, order), channel_names="yx"
    )
    for reordered in (without_graph, data.reordered(order, np.array([1, 0]))):
        np.testing.assert_allclose(
            forecaster.predict(reordered).values, forecaster.predict(data).values[:, order, ::-1], rtol=1e-5
        )
        np.testing.assert_allclose(forecaster.evaluate(reordered), forecaster.evaluate(data), rtol=1e-5)
    with pytest.raises(ValueError, match="lacks '0' and has the unknown '8'"):
        forecaster.predict(GraphSeries(data.values, times=data.times, node_ids=range(1, 9)))
