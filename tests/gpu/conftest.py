"""These tests run on a GPU where there is one, and otherwise under Triton's interpreter. They need no PyG-T."""

import pytest
import torch


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
