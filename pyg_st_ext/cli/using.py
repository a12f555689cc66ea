"""The commands that use a saved model: `evaluate` and `predict`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.cli import files, output
from pyg_st_ext.cli.arguments import Reading
from pyg_st_ext.data.files import write_atomically
from pyg_st_ext.data.ids import as_cell
from pyg_st_ext.data.reading.options import COLUMNS, SPELLING
from pyg_st_ext.data.writing import get_csv_encoding


def evaluate(
    model: Path,
    name: str,
    reading: Reading,
    whole: bool,
    by_node: bool,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    files.check_outputs([model, name, reading.graph, reading.node_ids], plot, out)
    _check_csv_suffix(out)
    forecaster = Forecaster.load(model)
    data, known, part = read_as_in_training(name, reading, forecaster), forecaster.notes.get("data"), "all of the data"
    first_step = 0
    if (
        known
        and not whole
        and len(data) > known["seen"]
        and files.fingerprint(data, known["seen"]) == known["fingerprint"]
    ):
        first_step = known["seen"]
        data = data.since(first_step)
        part = "the test part"
    report_scores(
        forecaster, data, f"Errors on {part}", plot, {"part": part, "steps": len(data)} if as_json else None, by_node
    )
    if out is not None:
        output.note(f"Wrote {out}: {_write_backtest(forecaster, data, first_step, out):,} rows.")


def predict(model: Path, name: str, reading: Reading, out: Path | None, plot: Path | None, as_json: bool) -> None:
    files.check_outputs([model, name, reading.graph, reading.node_ids], plot, out)
    _check_csv_suffix(out)
    forecaster = Forecaster.load(model)
    history = read_as_in_training(name, reading, forecaster)
    forecast = forecaster.predict(history)
    if (share := np.isnan(history.values[-forecaster.window :]).mean()) > 0.5:
        output.note(f"{share:.0%} of the readings in the last {forecaster.window} steps are missing.")
    if out is not None:
        forecast.to_csv(out)
        output.note(f"Wrote {out}: {len(forecast)} steps at {forecast.num_nodes:,} nodes.")
    if as_json:
        times = None if forecast.times is None else [time.isoformat() for time in forecast.times]
        values = forecast.values if forecast.num_channels > 1 else forecast.values[:, :, 0]
        output.print_json(
            {"times": times, "nodes": forecast.node_ids, "channels": forecast.channel_names, "values": values.tolist()}
        )
    elif out is None:
        forecast.to_csv(sys.stdout)
    if plot is not None:
        from pyg_st_ext.plots import canvas, next_steps

        canvas.save(next_steps(history, forecast), plot)


def report_scores(
    forecaster: Forecaster,
    data: GraphSeries,
    title: str,
    plot: Path | None,
    json_facts: dict[str, Any] | None,
    by_node: bool = False,
) -> None:
    """Beside the last value, on the same windows."""
    # So that the baseline's rows have the model's node order.
    aligned = forecaster.to_module().matcher.align_series(data)
    forecasters = {forecaster.name: forecaster}
    if forecaster.name != "last":
        forecasters["last"] = Forecaster("last", -forecaster.model.input_offsets[0], forecaster.horizon).fit(aligned)
    scores = {name: each.evaluate(aligned, by_node=by_node) for name, each in forecasters.items()}
    if json_facts is None:
        output.print_scores(title, scores)
    else:
        output.print_json({"model": forecaster.name, **json_facts, "scores": output.scores_as_json(scores)})
    if plot is not None:
        from pyg_st_ext.plots import canvas, overview

        by_step = {name: each.evaluate(aligned) for name, each in forecasters.items()} if by_node else scores
        canvas.save(overview(forecaster, data, by_step), plot)
        output.note(f"Saved {plot}.")


def _check_csv_suffix(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".csv", ".txt", ""):
        raise ValueError(f"The forecast is a CSV file. Call it {path.stem}.csv.")


def _write_backtest(forecaster: Forecaster, data: GraphSeries, first_step: int, path: Path) -> int:
    """Return the number of rows. `first_step` is the index in the input file at which `data` starts."""
    row_count = 0
    encoding = get_csv_encoding([*(data.node_ids or []), *(data.channel_names or [])])
    with write_atomically(path) as partial, partial.open("w", encoding=encoding, newline="") as file:
        for frame in forecaster.iterate_backtest(data):
            for column in ("node", "channel"):
                codes, names = frame[column].factorize()
                frame[column] = np.array([as_cell(name) for name in names], dtype=object)[codes]
            for column in ("origin", "time"):
                if data.times is None:
                    frame[column] += first_step
                else:
                    # pandas would omit the time of day in a batch whose times are all at midnight.
                    codes, times = frame[column].factorize()
                    frame[column] = np.array([time.isoformat(" ") for time in times], dtype=object)[codes]
            frame.to_csv(file, header=row_count == 0, index=False)
            row_count += len(frame)
    return row_count


def read_as_in_training(name: str, reading: Reading, forecaster: Forecaster) -> GraphSeries:
    """As the training data was read, where these options leave it open."""
    remembered = forecaster.conventions
    step = "B" if forecaster.facts.frequency == "B" else None  # A holiday would hide that these are business days.
    # This file need not have the columns of the training file, nor its spelling.
    with suppress(ValueError):
        return files.read(name, reading, **{"values": forecaster.facts.channel_names, "step": step} | remembered)
    for dropped in (COLUMNS, COLUMNS + SPELLING) if remembered.keys() & SPELLING else (COLUMNS,):
        kept = {option: value for option, value in remembered.items() if option not in dropped}
        try:
            return files.read(name, reading, **kept)
        except ValueError as error:
            if forecaster.facts.node_ids and "`header=True`" in str(error):
                return files.read(name, reading, **kept | {"header": True})
            failure = error
    raise failure
