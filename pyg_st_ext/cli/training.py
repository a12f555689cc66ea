"""The commands that train: `fit`, `compare` and `demo`."""

import ast
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext._validation import check_counts
from pyg_st_ext.cli import files, output
from pyg_st_ext.cli.arguments import Reading, Recipe
from pyg_st_ext.cli.progress import EpochProgress
from pyg_st_ext.cli.using import read_as_in_training, report_scores
from pyg_st_ext.data import load_dataset
from pyg_st_ext.data.reading.sources import GRAPH_READERS, SERIES_READERS
from pyg_st_ext.models import model_class

BASELINES = ("last", "average", "stid")
DEMO = Recipe(horizon=3, max_epochs=4)
DEMO_WIDTH = 32
DEMO_TITLES = {"simulated": "Simulated road network, km/h", "los_loop": "Los-loop (Zhao et al., 2019), mph"}


def fit(
    name: str,
    reading: Reading,
    recipe: Recipe,
    model: str | None,
    warm_start: Path | None,
    out: Path,
    plot: Path | None,
    as_json: bool,
) -> None:
    if warm_start is None:
        forecaster = _forecaster(model or "dcrnn", recipe, _model_options(recipe))
    else:
        forecaster = _load_for_warm_start(warm_start, model, recipe)
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    files.check_outputs([name, reading.graph, reading.node_ids, warm_start], plot, out, checkpoint)
    if out.suffix.lower() in SERIES_READERS | GRAPH_READERS:
        raise ValueError(f"{out} is the name of a data file. Call the model {out.stem}.safetensors.")
    data = read_as_in_training(name, reading, forecaster) if warm_start else _read(name, reading, [forecaster.name])
    train, val, *_ = parts = _split_series(data, recipe)
    forecaster.notes["data"] = {
        "seen": len(train) + len(val),
        "fingerprint": files.fingerprint(data, len(train) + len(val)),
    }
    try:
        seconds = _train(forecaster, parts, recipe, checkpoint, warm_start is not None)
    except KeyboardInterrupt:
        output.note(
            "Interrupted." + (" The same command resumes from the last finished epoch." if checkpoint.exists() else "")
        )
        raise
    if output.is_first_process():
        forecaster.save(out)
        checkpoint.unlink(missing_ok=True)
        output.note(f"Saved {out}.")
        facts = {"file": str(out), "epochs": len(forecaster.history), "seconds": seconds}
        report_scores(forecaster, parts[-1], f"Errors on {_name_last_part(parts)}", plot, facts if as_json else None)


def compare(name: str, reading: Reading, recipe: Recipe, models: list[str], plot: Path | None, as_json: bool) -> None:
    options, names = _model_options(recipe), list(dict.fromkeys([*models, *BASELINES]))
    for option in options.keys() - {option for model in models for option in model_class(model).get_option_names()}:
        model_class(models[0], [option])  # Names the options that there are.
    forecasters = {
        model: _forecaster(model, recipe, _known(model, options) if model in models else {}) for model in names
    }
    files.check_outputs([name, reading.graph, reading.node_ids], plot)
    parts, rows = _split_series(_read(name, reading, models), recipe), []
    scores: dict[str, Any] = {}
    for model, forecaster in forecasters.items():
        try:
            seconds = _train(forecaster, parts, recipe, None)
        except (ValueError, FloatingPointError) as error:
            if not scores:
                raise
            # The models before it have taken their time.
            output.note(f"{model} is left out: {error}")
            continue
        scores[model] = forecaster.evaluate(parts[-1])
        rows.append(
            {
                "model": model,
                **scores[model].loc["all"],
                "epochs": len(forecaster.history),
                "seconds": seconds,
                "parameters": forecaster.num_parameters,
            }
        )
    if not output.is_first_process():
        return
    rows.sort(key=lambda row: row["mae"])
    if as_json:
        output.print_json({"models": rows, "scores": output.scores_as_json(scores)})
    else:
        shown = (
            (row | {"seconds": f"{row['seconds']:.1f}", "parameters": f"{row['parameters']:,}"}).values()
            for row in rows
        )
        output.print_table(
            f"Errors on {_name_last_part(parts)}, over all steps",
            [output.METRICS.get(key, key) for key in rows[0]],
            shown,
        )
    if plot is not None:
        from pyg_st_ext.plots import canvas, error_by_step

        canvas.save(error_by_step(scores), plot)
    if len(scores) < len(names):
        raise SystemExit(1)


def demo(name: str, model: str, plot: Path, seconds: float) -> None:
    forecaster = _forecaster(model, DEMO, _known(model, {"hidden_channels": DEMO_WIDTH}))
    files.check_outputs([], plot)
    parts = _split_series(load_dataset(name), DEMO)
    _train(forecaster, parts, replace(DEMO, max_time=seconds), None)
    report_scores(forecaster, parts[2], f"{DEMO_TITLES[name]}: test errors", plot, None)


def _forecaster(model: str, recipe: Recipe, options: dict[str, Any]) -> Forecaster:
    return Forecaster(model, **_get_explicit_options(recipe, "window", "horizon", "context") | options)


def _get_explicit_options(recipe: Recipe, *names: str) -> dict[str, Any]:
    return {name: getattr(recipe, name) for name in names if getattr(recipe, name) is not None}


def _load_for_warm_start(path: Path, model: str | None, recipe: Recipe) -> Forecaster:
    forecaster = Forecaster.load(path)
    saved = forecaster.model.options | {name: getattr(forecaster, name) for name in ("window", "horizon", "context")}
    saved["model"] = forecaster.name
    requested = {"model": model or forecaster.name} | _get_explicit_options(recipe, "window", "horizon", "context")
    for name, value in (requested | _model_options(recipe)).items():
        if saved.get(name) != value:
            raise ValueError(f"A warm start keeps the saved model's {name}, {saved.get(name)!r}; got {value!r}.")
    return forecaster


def _split_series(data: GraphSeries, recipe: Recipe) -> tuple[GraphSeries, ...]:
    try:
        fractions = [float(text) for text in recipe.split]
    except ValueError:
        return data.split(*(_parse_split_time(text, recipe) for text in recipe.split))
    return data.split(*fractions)


def _parse_split_time(text: str, recipe: Recipe) -> pd.Timestamp:
    """Only ISO 8601 is accepted, because 01/02/2024 would be read month first even with --day-first."""
    try:
        return pd.to_datetime(text, format="ISO8601")
    except ValueError:
        raise ValueError(
            "Expected --split to be two fractions or two ISO 8601 times, such as 2024-03-01 or 2024-03-01T12:00; "
            f"got {' '.join(recipe.split)}."
        ) from None


def _name_last_part(parts: tuple[GraphSeries, ...]) -> str:
    return "the test part" if len(parts) == 3 else "the validation part"


def _read(name: str, reading: Reading, models: list[str]) -> GraphSeries:
    data = files.read(name, reading)
    for model in models:
        if model_class(model).uses_graph and data.graph is None and data.graphs is None:
            raise ValueError(
                f"{model} needs a graph. Give one with `graph=...`, or take a model that needs none, such as stid."
            )
    return data


def _train(
    forecaster: Forecaster,
    parts: tuple[GraphSeries, ...],
    recipe: Recipe,
    checkpoint: Path | None,
    warm_start: bool = False,
) -> float:
    """Return the elapsed seconds."""
    if recipe.devices is not None:
        check_counts(devices=recipe.devices)
    limits = "max_epochs", "max_time", "batch_size", "lr", "patience", "seed", "num_partitions", "devices", "precision"
    options = _get_explicit_options(recipe, *limits)
    options |= {"loss": recipe.loss and recipe.loss.value, "warm_start": warm_start}
    start, progress = (
        time.monotonic(),
        EpochProgress(forecaster.name, f"Training {forecaster.name} on {files.described(parts[0])}."),
    )
    forecaster.fit(
        parts[0], parts[1], checkpoint=checkpoint, enable_progress_bar=False, callbacks=[progress], **options
    )
    return time.monotonic() - start


def _model_options(recipe: Recipe) -> dict[str, Any]:
    options = {}
    for given in recipe.option or []:
        name, equals, text = given.partition("=")
        if not equals:
            raise ValueError(f"Expected an option as name=value, such as hidden_channels=32; got {given!r}.")
        value: Any = {"true": True, "false": False, "none": None}.get(text.lower(), text)
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text)
        options[name.replace("-", "_")] = value
    return options


def _known(model: str, options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in model_class(model).get_option_names()}
