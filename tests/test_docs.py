"""The manual's code runs, page by page, and its figures are those of the results."""

import functools
import pickle
import shlex
import shutil
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from benchmarks import page as results_page
from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.cli.main import app
from pyg_st_ext.data import datasets, simulate_traffic
from pyg_st_ext.graph import GraphSequence
from pyg_st_ext.models import DCRNN, register_model
from pyg_st_ext.models.registry import MODELS
from pyg_st_ext.nn import DiffusionConv
from tests.pages import PAGES, ROOT, code_blocks

# Several processes would each run the whole test session. `test_distributed.py` covers that page's call.
RUNNABLE = [page for page in PAGES if page.name != "gpu.md" and code_blocks(page)]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """The files and names that the pages take the reader to have."""
    monkeypatch.chdir(tmp_path)
    data = simulate_traffic(side=2, days=1)
    frame, edges = data.to_frame(), data.edge_index
    roads = pd.DataFrame(np.array(data.node_ids)[edges.T], columns=["from", "to"])
    data.to_csv("speeds.csv")
    data[-20:].to_csv("latest.csv")
    roads.to_csv("roads.csv", index=False)
    pd.DataFrame(edges.T, columns=["from", "to"]).to_csv("edges.csv", index=False)
    frame.to_hdf("metr-la.h5", key="df")
    np.savez("flow.npz", data=data.values)
    (tmp_path / "adj_mx.pkl").write_bytes(pickle.dumps([data.node_ids, {}, np.eye(4)]))

    fit, short = Forecaster.fit, {"max_epochs": 1, "limit_train_batches": 1, "limit_val_batches": 1}
    monkeypatch.setattr(Forecaster, "fit", lambda *given, **options: fit(*given, **options | short))
    monkeypatch.setattr("pyg_st_ext.data.simulate_traffic", lambda side, days: simulate_traffic(min(side, 4), days))
    monkeypatch.setitem(datasets.DATASETS, "pems08", lambda: data)
    # `test_compile.py` covers the code generation, which is slow.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with patch.dict(MODELS):
        del MODELS["gcnlstm"], MODELS["diffusion_mlp"]
        yield {
            **{"values": data.values, "times": data.times, "ids": data.node_ids, "weather": np.ones((len(data), 1))},
            **{"edge_index": edges, "edge_weight": data.edge_weight, "num_nodes": 4, "frame": frame, "edges": roads},
            **{"signal": data.to_signal()[:2], "graphs": GraphSequence.from_graphs([edges] * 5), "t": 4},
            **{"torch": torch, "layer": DiffusionConv(1, 2, K=2), "x": torch.ones(4, 1)},
        }


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_the_code_of_a_page_runs(page, reader):
    for language, code in code_blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), reader)
        for command in (line for line in code.splitlines() if line.startswith("pyg-st ")):
            result = CliRunner().invoke(app, shlex.split(command)[1:])
            assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", results_page.PAGES, ids=lambda page: page.stem)
def test_the_figures_are_those_of_the_results(page, tmp_path):
    results_page.update(copy := shutil.copyfile(page, tmp_path / page.name), ROOT / "benchmarks" / "results")
    assert copy.read_text("utf-8") == page.read_text("utf-8")


def test_a_registered_model_is_saved_and_loaded_and_keeps_its_name(reader):
    (_, example), _ = code_blocks(ROOT / "docs" / "architecture.md")
    exec(example, reader)
    assert MODELS["gcnlstm"] is reader["GCNLSTM"]
    data = GraphSeries.read("speeds.csv", "roads.csv")
    forecaster = Forecaster("gcnlstm", hidden_channels=5).fit(data)
    forecaster.save("own.safetensors")
    assert np.array_equal(Forecaster.load("own.safetensors").predict(data).values, forecaster.predict(data).values)
    with pytest.raises(ValueError, match="'gcnlstm' is taken by GCNLSTM"):
        register_model("gcnlstm", DCRNN)
    with pytest.raises(TypeError, match="subclass of ForecastModel"):
        register_model("other", torch.nn.Linear)
    del MODELS["gcnlstm"]
    with pytest.raises(ValueError, match=r"no model 'gcnlstm'.*register_model"):
        Forecaster.load("own.safetensors")
