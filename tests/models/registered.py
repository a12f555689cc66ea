"""Every registered model, and its variants, for the contract tests."""

import numpy as np
import pytest

from pyg_st_ext import GraphSeries, build_model, list_models
from tests.helpers import NODES, make_edge_case_graph, randomize_parameters
from tests.models import documented  # noqa: F401

WINDOW, HORIZON = 5, 3
# Configurations that are not the default on a small graph.
VARIANTS = {
    "agcrn sparse": {"mode": "sparse"},
    "agcrn nearest": {"nearest": 3},
    "staeformer sparse": {"mode": "sparse", "num_groups": 3, "num_layers": 1},
    "pdformer sparse": {"max_neighbours": 6, "num_layers": 2},
    "stgcn inductive": {"norm": "channels", "rollout": True},
    "tgcn coupled": {"cell": "coupled"},
}


def build_variant(factory, name, *arguments, **options):
    return factory(name.split()[0], *arguments, **VARIANTS.get(name, {}), **options)


def make_series(graph=None, nodes=NODES):
    rng = np.random.default_rng(0)
    values, covariates = rng.normal(size=(40, nodes, 2)), rng.normal(size=(40, 1))
    return GraphSeries(values, *(graph or make_edge_case_graph()), covariates=covariates)


def build_default_model(name, graph=None, nodes=NODES):
    return build_variant(build_model, name, make_series(graph, nodes), WINDOW, HORIZON)


def build_random_model(name):
    return randomize_parameters(build_default_model(name), 0.1).eval()


EXAMPLES = {name: build_default_model(name) for name in [*list_models(), *VARIANTS]}

# `average` ignores its inputs, so it has no input gradient.
parametrize_input_dependent_models = pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "average"])


def parametrize_models(**declarations):
    names = [name for name, model in EXAMPLES.items() if all(getattr(model, k) == v for k, v in declarations.items())]
    return pytest.mark.parametrize("name", names)
