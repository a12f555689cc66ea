"""The rows of the accuracy table, each with its number of optimiser steps."""

from typing import Any, NamedTuple

import torch

from benchmarks.accuracy_tasks import SENSORS


class Case(NamedTuple):
    data: str
    model: str
    form: str = "default"
    seed: int = 0


BASELINES = {"last": 0, "average": 0, "linear": 0}
DEFAULT_STEPS = {
    "los_loop": BASELINES
    | {"stid": 1320, "dcrnn": 264, "astgcn": 528, "mstgcn": 528, "stsgcn": 264, "dgcn": 176, "ccrnn": 352}
    | {"stgcn": 880, "agcrn": 176, "staeformer": 60, "pdformer": 60}
    | dict.fromkeys(["tgcn", "a3tgcn", "gcrn", "evolvegcno", "evolvegcnh"], 880)
    | dict.fromkeys(["gconvgru", "gconvlstm", "gclstm", "dygrae"], 704),
    "pems08": BASELINES
    | {"stid": 4005, "dcrnn": 400, "astgcn": 1335, "stsgcn": 534, "dgcn": 267, "ccrnn": 534}
    | {"stgcn": 1068, "agcrn": 267, "staeformer": 30, "pdformer": 30},
    "nyc_bike": BASELINES | {"stid": 975, "ccrnn": 1300},
    "metr_la_20": {"last": 0, "average": 0, "stid": 1500, "dcrnn": 375, "gcrn": 1500},
}
ABLATED = "dcrnn", "astgcn", "stsgcn"

ALL_PAIRS = {"support": torch.cartesian_prod(*[torch.arange(SENSORS)] * 2).T, "rank": SENSORS}
# The steps, and the options of the exact and the approximate form. The transformers' default limits would cut nothing
# off so small a graph, so they are lowered.
APPROXIMATIONS: dict[str, tuple[int, dict[str, Any], dict[str, Any]]] = {
    "astgcn": (801, ALL_PAIRS, {}),
    "dgcn": (267, ALL_PAIRS, {}),
    "agcrn": (400, {"mode": "exact"}, {"mode": "sparse"}),
    "staeformer": (80, {"mode": "exact"}, {"mode": "sparse", "num_groups": 8}),
    "pdformer": (80, {"mode": "exact"}, {"mode": "sparse", "max_neighbours": 12}),
}
SEEDS = range(3)

STEPS = {Case(data, model): steps for data, models in DEFAULT_STEPS.items() for model, steps in models.items()}
STEPS[Case("los_loop", "tgcn", "no context")] = DEFAULT_STEPS["los_loop"]["tgcn"]
STEPS[Case("pems08", "astgcn", "longer")] = 4806
STEPS[Case("pems08", "astgcn", "daily")] = 1000
STEPS[Case("pems08", "astgcn", "weekly")] = 420
STEPS[Case("nyc_bike", "gcrn", "no edges")] = 1300
STEPS |= {
    Case("pems08", model, form): DEFAULT_STEPS["pems08"][model]
    for model in ABLATED
    for form in ("no context", "no edges")
}
STEPS |= {
    Case("pems08_40", model, form, seed): steps
    for model, (steps, _, _) in APPROXIMATIONS.items()
    for form in ("exact", "approximate")
    for seed in SEEDS
}


def options_of(case: Case) -> dict[str, Any]:
    forms: dict[str, dict[str, Any]] = {
        "no context": {"context": False},
        "daily": {"daily": 1},
        "weekly": {"weekly": 1},
    }
    if case.model in APPROXIMATIONS:
        _, forms["exact"], forms["approximate"] = APPROXIMATIONS[case.model]
    return forms.get(case.form, {})
