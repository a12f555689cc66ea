"""The `pyg-st` command. torch is imported only once a command runs, so that `--help` answers at once."""

import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pyg_st_ext.cli.arguments import AsJson, Data, ModelFile, Plot, Reading, Recipe, with_groups
from pyg_st_ext.cli.errors import OneLineErrors

app = typer.Typer(cls=OneLineErrors, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


class DemoData(StrEnum):
    simulated = "simulated"
    los_loop = "los_loop"


@app.callback()
def main() -> None:
    """Sparse spatio-temporal graph networks."""
    # PyG causes this when it is imported, in parts that we do not use.
    warnings.filterwarnings("ignore", "`torch.jit.script` is", FutureWarning)


@app.command()
@with_groups
def fit(
    data: Data,
    reading: Reading,
    recipe: Recipe,
    model: Annotated[str | None, Option(help="One of those that `pyg-st models` lists; dcrnn by default.")] = None,
    warm_start: Annotated[Path | None, Option(help="A saved model to continue training.")] = None,
    out: Annotated[Path, Option(help="Where to save the model.")] = Path("model.safetensors"),
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Train a model, save it, and score it on the test part. If interrupted, the same command resumes."""
    from pyg_st_ext.cli import training

    training.fit(data, reading, recipe, model, warm_start, out, plot, as_json)


@app.command()
@with_groups
def evaluate(
    model: ModelFile,
    data: Data,
    reading: Reading,
    whole: Annotated[bool, Option("--whole", help="Score all of the data that the model was fitted on.")] = False,
    by_node: Annotated[bool, Option("--by-node", help="A row for each node instead of each step.")] = False,
    out: Annotated[Path | None, Option(help="A CSV file for each scored forecast and its actual value.")] = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Score a saved model beside the last value. Of the data that it was fitted on, only the test part counts."""
    from pyg_st_ext.cli import using

    using.evaluate(model, data, reading, whole, by_node, out, plot, as_json)


@app.command()
@with_groups
def predict(
    model: ModelFile,
    data: Data,
    reading: Reading,
    out: Annotated[Path | None, Option(help="The CSV file to write; by default it is printed.")] = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Forecast the steps after the data."""
    from pyg_st_ext.cli import using

    using.predict(model, data, reading, out, plot, as_json)


@app.command()
@with_groups
def compare(
    data: Data,
    reading: Reading,
    recipe: Recipe,
    model: Annotated[
        list[str] | None,
        Option("--model", "--models", help="Repeat it, or join names with commas; dcrnn,stgcn by default."),
    ] = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Train several models and the baselines on one split, and list their test scores, time and size."""
    from pyg_st_ext.cli import training

    training.compare(
        data,
        reading,
        recipe,
        [name.strip() for names in model or ["dcrnn,stgcn"] for name in names.split(",")],
        plot,
        as_json,
    )


@app.command()
def models(
    name: Annotated[str | None, typer.Argument(help="List this model's options instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the models, and what each needs."""
    from pyg_st_ext.cli import listing

    listing.models(name, as_json)


@app.command()
def demo(
    data: Annotated[DemoData, Option(help="The built-in simulation, or real speeds.")] = DemoData.simulated,
    model: Annotated[str, Option(help="Such as dcrnn, astgcn, stsgcn or tgcn.")] = "dcrnn",
    plot: Annotated[Path, Option(help="Where to save the plot.", dir_okay=False)] = Path("demo.png"),
    seconds: Annotated[float, Option(help="The longest that training may take.")] = 60,
) -> None:
    """Train a small model, score it beside the last value, and plot a forecast."""
    from pyg_st_ext.cli import training

    training.demo(data, model, plot, seconds)
