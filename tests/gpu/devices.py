import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU: make gpu-check")
