import importlib
import os
import sys
import types

import torch

# Triton reads this when it is imported, which PyG does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch_geometric.typing
from hypothesis import settings

from pyg_st_ext.data.downloads import data_folder
from pyg_st_ext.ops import use_backend
from tests.models import documented  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# PyG-T imports torch-sparse for one annotation only. Supplying that name lets it be tested without a compiler.
if not torch_geometric.typing.WITH_TORCH_SPARSE:
    sys.modules["torch_sparse"] = types.SimpleNamespace(SparseTensor=torch_geometric.typing.SparseTensor)
    importlib.import_module("torch_geometric_temporal")
    del sys.modules["torch_sparse"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def backend(request):
    with use_backend(getattr(request, "param", "auto")):
        yield


@pytest.fixture
def real_data():
    def folder(name):
        if not (data_folder() / name).exists():
            pytest.skip(f"{name} is not in $PYG_ST_DATA")
        return data_folder() / name

    return folder
