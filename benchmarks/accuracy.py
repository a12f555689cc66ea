"""Train on real data, and score the test part: `python -m benchmarks.accuracy`.

It skips the rows that `--out` already has from this torch, and an interrupted row goes on from its last finished epoch.
"""

import time
from functools import partial
from math import ceil
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.accuracy_cases import STEPS, Case, options_of
from benchmarks.accuracy_tasks import TASKS
from benchmarks.processes import in_fresh_process
from benchmarks.runner import Row, case_parser, read_rows, run
from pyg_st_ext import Forecaster, GraphSeries, build_model
from pyg_st_ext.training.config import BATCH_SIZE
from pyg_st_ext.training.metrics import ForecastMetrics

WINDOW = 12
TORCH = ".".join(torch.__version__.split(".")[:2])
# The steps of Los-loop that hold the 389 test windows of the T-GCN paper.
PAPER_WINDOWS = slice(1612, 2015)


def linear_scores(train: GraphSeries, test: GraphSeries, horizon: int) -> Row:
    """Of one least-squares map, shared by all nodes, from a node's window to its horizon."""

    def pairs(part: GraphSeries) -> tuple[Tensor, Tensor]:
        windows = part.windows(range(-WINDOW, 0), horizon)
        x, y = (side.movedim(1, -1).flatten(end_dim=-2) for side in windows.read_tensors(range(len(windows)))[:2])
        return pad(x, (0, 1), value=1), y

    (x, y), errors = pairs(test), ForecastMetrics(horizon, 1)
    errors.update((x @ torch.linalg.lstsq(*pairs(train)).solution)[..., None, None], y[..., None, None])
    return {"steps": 0, **errors.to_frame().loc["all"]}


def score(case: Case, checkpoint: Path | None) -> Row:
    torch.set_num_threads(1)  # So that rows can run side by side, and round alike on any number of cores.
    task, steps, options = TASKS[case.data], STEPS[case], options_of(case)
    data = task.load()
    if case.form == "no edges":
        data = GraphSeries(data.values, torch.empty(2, 0, dtype=torch.long), times=data.times)
    train, val, test = data.split(*task.split)
    if case.model == "linear":
        return linear_scores(train, test, task.horizon)
    periodic = {key: options[key] for key in ("daily", "weekly") if key in options}
    offsets = build_model(case.model, train, WINDOW, task.horizon, **periodic).input_offsets if periodic else [-WINDOW]
    epochs = max(1, ceil(steps / ceil(len(train.windows(offsets, task.horizon)) / BATCH_SIZE)))
    recipe = {"max_epochs": epochs, "patience": epochs, "limit_train_batches": steps // epochs, "seed": case.seed}
    start, forecaster = time.process_time(), Forecaster(case.model, WINDOW, task.horizon, **options)
    forecaster.fit(train, val, checkpoint=checkpoint, accelerator="cpu", enable_progress_bar=False, **recipe)
    row = {"steps": steps, **forecaster.evaluate(test).loc["all"]}
    if steps:
        row |= {"val mae": forecaster.history.val_mae.min(), "seconds": round(time.process_time() - start)}
    if case.data == "los_loop":
        row["paper rmse"] = forecaster.evaluate(data[PAPER_WINDOWS]).loc["all", "rmse"]
    return row


def measured_row(case: Case, out: Path | None) -> Row:
    checkpoint = out and out.with_name(f"{' '.join(map(str, case))}.checkpoint")
    row = in_fresh_process(partial(score, case, checkpoint))
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    return row | {"torch": TORCH}


def main() -> None:
    parser = case_parser(__doc__, list(STEPS))
    parser.add_argument("--redo", action="store_true", help="also run the rows that --out has")
    parser.add_argument("--jobs", type=int, default=2, help="how many rows run at once, each on one core")
    arguments = parser.parse_args()
    rows = read_rows(arguments.out) if arguments.out and not arguments.redo else []
    done = {tuple(row.get(column) for column in (*Case._fields, "steps", "torch")) for row in rows}
    with ThreadPool(arguments.jobs) as pool:
        run(
            list(STEPS),
            partial(measured_row, out=arguments.out),
            arguments,
            lambda case: tuple(map(str, (*case, STEPS[case], TORCH))) in done,
            pool.imap_unordered,
        )


if __name__ == "__main__":
    main()
