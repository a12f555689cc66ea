"""The command line on CSV files: training, evaluation and prediction."""

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from pyg_st_ext import Forecaster, GraphSeries, list_models
from pyg_st_ext.cli.main import app
from pyg_st_ext.cli.progress import EpochProgress
from pyg_st_ext.training import storage

IDS = ["=A1", "[bold]b", "7", "d"]
DATA = "speed.csv --graph roads.csv --window 4 --horizon 2"
FIT = f"fit {DATA} --model astgcn --option hidden_channels=4 --epochs 2 --missing 0 --out m.safetensors"


def run_command(command, code=0):
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == code, (result.output, result.exception)
    return result


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = 50 + 10 * np.sin(np.arange(100)[:, None] + np.arange(4))
    values[-1, 0] = values[85, 1] = 0
    frame = pd.DataFrame(values, pd.date_range("2024-01-01", periods=100, freq="h"), IDS)
    frame.to_csv("speed.csv")
    pd.DataFrame({"from": IDS, "to": IDS[1:] + IDS[:1]}).to_csv("roads.csv", index=False)
    return frame


def test_fit_evaluate_and_predict_match_python_api(frame):
    fitted = json.loads(run_command(f"{FIT} --json --plot fit.png").stdout)
    data = GraphSeries.from_frame(frame, missing=0)
    forecaster = Forecaster.load("m.safetensors")
    assert fitted["scores"]["astgcn"]["all"] == pytest.approx(forecaster.evaluate(data.split()[2]).loc["all"].to_dict())
    assert json.loads(run_command("evaluate m.safetensors speed.csv --json").stdout)["scores"] == fitted["scores"]
    whole = run_command("evaluate m.safetensors speed.csv --whole").stdout
    assert f"{forecaster.evaluate(data).loc['all', 'mae']:.3f}" in whole

    frame.iloc[-9:, ::-1].to_csv("latest.csv", sep=";", decimal=",")
    run_command("predict m.safetensors latest.csv --out forecast.csv --plot forecast.png")
    written = pd.read_csv("forecast.csv", index_col="time")
    expected = forecaster.predict(data).values[:, ::-1, 0]
    assert list(written.columns) == ["d", "7", "[bold]b", "'=A1"]
    assert list(written.index) == ["2024-01-05 04:00:00", "2024-01-05 05:00:00"]
    np.testing.assert_allclose(written, expected)
    np.testing.assert_allclose(
        json.loads(run_command("predict m.safetensors latest.csv --json").stdout)["values"], expected
    )
    assert run_command("predict m.safetensors latest.csv").stdout == Path("forecast.csv").read_text()
    assert all(matplotlib.image.imread(name).std() > 0 for name in ("fit.png", "forecast.png"))
    assert len(list(Path().iterdir())) == 7


@pytest.mark.parametrize("source", ["file", "frame", "format 1"])
def test_predict_applies_missing_value_of_model_fitted_in_python(frame, source, monkeypatch):
    data = GraphSeries.read("speed.csv", missing=0) if source == "file" else GraphSeries(frame, missing=0)
    Forecaster("last", 4, 1).fit(data.split()[0]).save("m.safetensors")
    if source == "format 1":
        content = storage.read("m.safetensors", "forecaster").content
        content["about"]["notes"] = {"data": {}, "reading": content["about"].pop("conventions")}
        monkeypatch.setattr(storage, "FORMAT_VERSION", 1)
        storage.write("m.safetensors", "forecaster", content)
    forecast = json.loads(run_command("predict m.safetensors speed.csv --json").stdout)["values"]
    assert forecast[0][0] == pytest.approx(frame.iloc[-2, 0])


def test_predict_reads_value_columns_of_training_file(frame):
    long = (
        frame.rename_axis("when")
        .melt(var_name="where", value_name="speed", ignore_index=False)
        .assign(flow=1.5, other=2)
    )
    long.to_csv("long.csv")
    run_command("fit long.csv --node where --values speed --values flow --model last --window 2 --horizon 1")
    run_command("predict model.safetensors long.csv --out forecast.csv")
    assert pd.read_csv("forecast.csv").iloc[0].tolist() == [
        "2024-01-05 04:00:00",
        "7",
        pytest.approx(frame["7"].iloc[-1]),
        1.5,
    ]


def test_fit_resumes_after_keyboard_interrupt(frame, monkeypatch):
    def interrupt(self, trainer, *_):
        if trainer.current_epoch:
            raise KeyboardInterrupt

    expected = run_command(FIT).stdout
    with monkeypatch.context() as patched:
        patched.setattr(EpochProgress, "on_train_batch_end", interrupt)
        assert "The same command resumes" in run_command(FIT, 130).stderr
    resumed = run_command(FIT)
    assert (resumed.stdout, "Resuming after epoch 1" in resumed.stderr) == (expected, True)
    assert not list(Path().glob("*checkpoint"))


def test_compare_sorts_models_and_baselines_by_mae(frame):
    command = f"compare {DATA} --model tgcn,stgcn --option hidden_channels=4 --epochs 1"
    rows = json.loads(run_command(f"{command} --json --plot compare.png").stdout)["models"]
    assert {row["model"] for row in rows} == {"tgcn", "stgcn", "last", "average", "stid"}
    assert [row["mae"] for row in rows] == sorted(row["mae"] for row in rows)
    assert all((row["parameters"] > 0) == (row["epochs"] == 1) for row in rows)
    assert f"{rows[0]['mae']:.3f}" in run_command(command).stdout


def test_models_lists_names_and_options():
    assert list(json.loads(run_command("models --json").stdout)) == list_models()
    assert "evolvegcnh" in run_command("models").stdout
    assert "sampling_decay" in run_command("models dcrnn").stdout


INVALID_COMMANDS = {
    "fit absent.csv": "There is no file absent.csv",
    "fit speed.csv": "dcrnn needs a graph. Give one with --graph,",
    "fit speed.csv --graph unsure.csv": "Give --edge-values weights or --edge-values distances",
    f"fit {DATA} --model astgnc": "Did you mean 'astgcn'",
    f"fit {DATA} --option hidden=3": "no option 'hidden'",
    f"fit {DATA} --option hidden_channels": "name=value",
    f"fit {DATA} --option hidden_channels=many": "whole number",
    f"fit {DATA} --out speed.csv": "also reads or writes speed.csv",
    f"fit {DATA} --out absent/m.safetensors": "no folder absent",
    f"fit {DATA} --split 70 10": "fractions above 0",
    f"fit {DATA} --split 0.7 2024-01-04": "two fractions or two ISO 8601 times",
    f"fit {DATA} --split 01/03/2024 01/04/2024": "two fractions or two ISO 8601 times",
    f"fit {DATA} --split 2024-01-03 2025-01-01": "parts of 48, 52 and 0 steps",
    f"fit {DATA} --loss l1": "'l1' is not one of 'mae', 'mse', 'huber'",
    f"fit {DATA} --warm-start speed.csv": "is no saved forecaster",
    "evaluate m.safetensors speed.csv --out speed.csv": "also reads or writes speed.csv",
    "evaluate m.safetensors speed.csv --out rows.parquet": "Call it rows.csv",
    f"fit {DATA} --window 500": "500 steps of history",
    f"fit {DATA} --windw 5": "No such option",
    f"fit {DATA} --precision half": "half",
    "fit simulated --graph roads.csv": "takes no --graph",
    "fit": "Missing argument",
    "predict speed.csv speed.csv": "is no saved forecaster",
    f"compare {DATA} --model dcrnn,nope": "no model 'nope'",
    "models nope": "no model 'nope'",
}


@pytest.mark.parametrize("command", INVALID_COMMANDS)
def test_invalid_command_prints_one_line_and_modifies_no_file(frame, command):
    Path("unsure.csv").write_text("7,d,3.5\nd,7,4")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code in (1, 2)
    assert INVALID_COMMANDS[command] in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_help_does_not_import_torch_pandas_or_numpy():
    code = "import sys; from pyg_st_ext.cli.main import app; print({'torch', 'pandas', 'numpy'} & set(sys.modules))"
    code += "; app(['fit', '--help'])"
    out = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert out.startswith("set()")
    assert "timezone" in out


@pytest.mark.slow
def test_command_suppresses_import_warnings():
    code = "from pyg_st_ext.cli.main import app; app(['models'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ("dcrnn" in result.stdout, result.stderr) == (True, "")


def run_predict(name):
    return json.loads(run_command(f"predict m.safetensors {name} --json").stdout)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
def test_predict_converts_times_to_training_zone(frame, zone):
    frame = frame.tz_localize("Europe/Berlin")
    frame.to_csv("speed.csv")
    frame.tail(6).tz_convert(zone).to_csv("latest.csv")
    run_command(f"fit {DATA} --model average --out m.safetensors")
    assert run_predict("latest.csv") == run_predict("speed.csv")


def test_predict_keeps_local_time_of_day_in_daylight_saving_time(frame):
    frame.tz_localize("Europe/Berlin").to_csv("speed.csv")
    frame.shift(182, freq="D").tz_localize("Europe/Berlin").to_csv("latest.csv")
    run_command(f"fit {DATA} --model average --out m.safetensors")
    assert run_predict("latest.csv")["values"] == run_predict("speed.csv")["values"]


def test_predict_applies_training_conventions_to_short_file(frame):
    frame = pd.DataFrame(17800, pd.bdate_range(end="2024-01-02", periods=100), ["1", "5"])
    frame.to_csv("speed.csv", sep=";", date_format="%m.%d.%Y")
    run_command("fit speed.csv --decimal , --window 1 --horizon 1 --model last --out m.safetensors")
    Path("latest.csv").write_text(";1;5\n01.03.2024;1;1\n01.05.2024;17.800;2.500\n")
    forecast = run_predict("latest.csv")
    assert forecast["times"] == ["2024-01-08T00:00:00"]
    np.testing.assert_allclose(forecast["values"], [[17800, 2500]], rtol=1e-5)


def test_predict_rejects_short_or_all_missing_window(frame):
    run_command(f"fit {DATA} --model last --out m.safetensors")
    frame.tail(3).to_csv("latest.csv")
    assert "needs 4 steps of history" in run_command("predict m.safetensors latest.csv", 1).stderr
    for missing_steps, code, message in ((3, 0, "75% of the readings"), (4, 1, "hold no reading")):
        frame.iloc[-missing_steps:] = np.nan
        frame.to_csv("latest.csv")
        assert message in run_command("predict m.safetensors latest.csv", code).stderr


def test_fit_does_not_overwrite_data_file(frame):
    before = Path("roads.csv").read_text()
    assert "name of a data file" in run_command("fit speed.csv --model last --out roads.csv", 1).stderr
    assert Path("roads.csv").read_text() == before


SMALL_FIT = f"fit {DATA} --model gcrn --option hidden_channels=4 --epochs 1"
FIT_OPTIONS = {"max_epochs": 1, "seed": 0, "enable_progress_bar": False}


def assert_same_model(path, expected):
    actual = Forecaster.load(path).to_module().state_dict()
    torch.testing.assert_close(actual, expected.to_module().state_dict(), check_device=False)


@pytest.mark.parametrize(
    ("flags", "split", "options"),
    [
        ("--loss huber", (0.7, 0.1), {"loss": "huber"}),
        ("--num-partitions 2", (0.7, 0.1), {"num_partitions": 2}),
        ("--split 2024-01-03 2024-01-04T06:00", (0.48, 0.3), {}),
        ("--split 0.8 0.2", (0.8, 0.2), {}),
    ],
)
def test_fit_with_training_flag_matches_python_api(frame, flags, split, options):
    scores = json.loads(run_command(f"{SMALL_FIT} {flags} --json").stdout)["scores"]["gcrn"]
    parts = GraphSeries.read("speed.csv", "roads.csv").split(*split)
    expected = Forecaster("gcrn", 4, 2, hidden_channels=4).fit(*parts[:2], **FIT_OPTIONS | options)
    assert_same_model("model.safetensors", expected)
    assert scores["all"]["mae"] == pytest.approx(expected.evaluate(parts[-1]).mae["all"])


def test_fit_and_evaluate_without_test_part_name_scored_data(frame):
    assert "Errors on the validation part" in run_command(f"fit {DATA} --model last --split 0.8 0.2").stdout
    assert "Errors on all of the data" in run_command("evaluate model.safetensors speed.csv").stdout


def test_fit_with_warm_start_reuses_saved_graph_loss_and_conventions(frame):
    run_command(f"{SMALL_FIT} --loss mse --missing 0")
    (2 * frame.iloc[:, ::-1]).to_csv("later.csv")
    command = "fit later.csv --warm-start model.safetensors --epochs 1"
    run_command(f"{command} --out tuned.safetensors")
    train, val, _ = GraphSeries(2 * frame, missing=0).split()
    expected = Forecaster.load("model.safetensors").fit(train, val, loss="mse", warm_start=True, **FIT_OPTIONS)
    assert_same_model("tuned.safetensors", expected)
    assert "also reads or writes model.safetensors" in run_command(command, 1).stderr
    for flag, message in {
        "--model tgcn": "model, 'gcrn'; got 'tgcn'",
        "--horizon 3": "horizon, 2; got 3",
        "--option hidden_channels=8": "hidden_channels, 4; got 8",
    }.items():
        assert message in run_command(f"{command} {flag} --out other.safetensors", 1).stderr


def test_evaluate_by_node_labels_scores_of_reordered_columns(frame):
    run_command("fit speed.csv --model average --window 1 --horizon 1")
    frame.iloc[:, ::-1].to_csv("reversed.csv")
    command = "evaluate model.safetensors reversed.csv --by-node"
    scores = json.loads(run_command(f"{command} --json").stdout)["scores"]
    means = frame[:70].groupby(frame.index.hour[:70]).mean()
    errors = {"last": frame.diff()[80:], "average": frame[80:] - means.loc[frame.index.hour[80:]].to_numpy()}
    for name, error in errors.items():
        assert {node: row["mae"] for node, row in scores[name].items()} == pytest.approx(error.abs().mean().to_dict())
    assert all(node in run_command(command).stdout for node in IDS)


@pytest.mark.parametrize("has_times", [True, False])
def test_evaluate_out_writes_test_forecasts_with_formula_ids_as_text(frame, has_times):
    frame.columns = ["=A1", "+b", "@c", "-d"]
    frame.to_csv("speed.csv", index=has_times)
    run_command("fit speed.csv --model last --window 1 --horizon 2 --missing 0 --batch-size 1")
    result = run_command("evaluate model.safetensors speed.csv --out rows.csv --json")
    table = pd.read_csv("rows.csv")
    assert list(table) == ["origin", "step", "time", "node", "channel", "actual", "forecast"]
    assert table.node.tolist() == ["'=A1", "'+b", "'@c", "'-d"] * 2 * 19
    assert "152 rows" in result.stderr
    origins = np.arange(80, 99).repeat(2)
    steps = origins + np.tile([0, 1], 19)
    labels = frame.index.strftime("%Y-%m-%d %H:%M:%S") if has_times else np.arange(100)
    assert table.origin[::4].tolist() == labels[origins].tolist()
    assert table.time[::4].tolist() == labels[steps].tolist()
    np.testing.assert_allclose(table.actual, frame.replace(0, np.nan).iloc[steps].to_numpy().ravel())
    expected_mae = json.loads(result.stdout)["scores"]["last"]["all"]["mae"]
    assert (table.forecast - table.actual).abs().mean() == pytest.approx(expected_mae)
