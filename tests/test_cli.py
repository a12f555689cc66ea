import re

import matplotlib.image
import pytest
from typer.testing import CliRunner

from pyg_st_ext.cli.main import app


def test_the_demo_beats_the_last_value_and_leaves_only_its_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyg_st_ext.cli.training.DEMO.max_epochs", 1)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.output
    assert "Simulated" in result.output
    ours, last = map(float, re.search(r"all\s+([\d.]+)\s+([\d.]+)", result.output).groups())
    assert ours < last
    assert [path.name for path in tmp_path.iterdir()] == ["demo.png"]
    assert matplotlib.image.imread("demo.png").std() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "dcrn"], "Did you mean 'dcrnn'"),
        (["--plot", "absent/demo.png"], "no folder absent"),
        (["--plot", "demo.txt"], "got 'txt'"),
        (["--seconds", "0"], "above 0"),
    ],
)
def test_a_mistake_in_the_demo_gives_one_line(arguments, message):
    result = CliRunner().invoke(app, ["demo", *arguments])
    assert result.exit_code == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
