import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_forecast():
    names = run("forecast")
    assert names["scores"].loc["all", "mae"] < names["baseline"].loc["all", "mae"]


def test_experiment_beats_last_value_and_logs_each_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = run("experiment")["table"]
    assert table.index.tolist() == [3, 6, 12]
    assert (table["mean"] < table["last value"]).all()
    assert (table["std"] > 0).all()
    logs = [pd.read_csv(path) for path in tmp_path.glob("logs/diffusion_mlp/seed_*/metrics.csv")]
    assert [log["val_mae"].count() for log in logs] == [4, 4, 4]


def test_own_loop():
    losses = run("own_loop")["losses"]
    assert np.mean(losses[-10:]) < 0.6 * np.mean(losses[:5])


def test_operators():
    names = run("operators")
    torch.testing.assert_close(names["attention"].sum(dim=1), torch.full((2,), 4.0))
    assert [names[name].size(1) for name in ("diffused", "attended", "localized", "coupled")] == [12, 12, 10, 12]


def test_migration():
    names = run("migration")
    assert names["our_costs"] == pytest.approx(names["their_costs"], rel=1e-4)
    assert names["our_costs"][-1] < names["our_costs"][0]


def test_explain():
    names = run("explain")
    assert names["edge_index"][:, names["importance"].argmax()].tolist() == [1, 0]


def test_england_covid(real_data):
    real_data("pygt")
    scores = run("england_covid")["scores"]
    assert max(scores["gclstm"], scores["evolvegcno"]) < scores["last"]


def test_twitter_links(real_data):
    real_data("pygt")
    baseline, *learned = run("twitter_links")["scores"].values()
    assert all(score["auc"] > baseline["auc"] > 0.5 for score in learned)
