from copy import deepcopy

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

from pyg_st_ext import Forecaster
from pyg_st_ext.data import simulate_traffic
from pyg_st_ext.training import CudaGraphWarning, capture_step, masked_mae
from tests.gpu.devices import needs_cuda
from tests.training.capturing import (
    SPARSE_VARIANTS,
    TRAINABLE_MODELS,
    create_forecaster,
    fit_forecaster,
    make_series,
    split_series,
)

pytestmark = pytest.mark.filterwarnings("error::pyg_st_ext.training.capture.step.CudaGraphWarning")

CASES = {
    "partitions": ("dcrnn", {"num_partitions": 2}),
    "transductive partitions": ("astgcn", {"num_partitions": 2}),
    "mixed precision": ("gcrn", {"precision": "16-mixed"}),
    "averaging and workers": ("tgcn", {"callbacks": [EMAWeightAveraging(decay=0.5)], "num_workers": 1}),
}


@needs_cuda
@pytest.mark.parametrize("case", CASES)
def test_fit_on_gpu_returns_validated_weights_and_keeps_cuda_generator(case):
    name, options = CASES[case]
    if "num_partitions" in options:
        pytest.importorskip("pymetis")  # GPU images lack it.
    train, val, _ = simulate_traffic(side=4, days=1).split()
    state = torch.cuda.get_rng_state()
    forecaster = Forecaster(name, 4, 2).fit(train, val, max_epochs=2, seed=7, enable_progress_bar=False, **options)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert forecaster.to_module().step.is_cuda
    assert forecaster.evaluate(val).loc["all", "mae"] == pytest.approx(forecaster.history["val_mae"].min(), rel=1e-5)


def assert_fit_matches_eager(name, tolerance=2e-3, compile=False, **options):
    captured, observer = fit_forecaster(name, compile=compile, **options)
    for step in (observer.module.train_step, observer.module.val_step):
        assert step.fallback_reason is None
        assert step.replay_count >= 4
    eager, _ = fit_forecaster(name, cuda_graph=False, **options)
    assert captured.history.to_numpy() == pytest.approx(eager.history.to_numpy(), rel=tolerance)
    score = captured.evaluate(split_series()[1]).loc["all", "mae"]
    assert score == pytest.approx(captured.history["val_mae"].min(), rel=1e-4)


@needs_cuda
@pytest.mark.parametrize("name", [*TRAINABLE_MODELS, *SPARSE_VARIANTS])
def test_captured_fit_matches_eager_fit(name):
    assert_fit_matches_eager(name)


@needs_cuda
@pytest.mark.parametrize("name", ["dcrnn", "stgcn", "staeformer"])
def test_captured_fit_matches_eager_fit_in_bfloat16(name):
    assert_fit_matches_eager(name, 2e-2, precision="bf16-mixed")


@needs_cuda
def test_captured_fit_copies_batches_of_series_that_is_not_resident(monkeypatch):
    monkeypatch.setattr("pyg_st_ext.training.loading.MAX_RESIDENT_MEMORY_FRACTION", 0)
    assert_fit_matches_eager("dcrnn")


@needs_cuda
@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, torch.optim.SGD])
def test_captured_fit_takes_other_optimizers(optimizer):
    assert_fit_matches_eager("stid", optimizer=lambda parameters: optimizer(parameters, lr=1e-3, momentum=0.5))


@needs_cuda
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_checkpoint_moves_between_cpu_and_captured_run(first, second, tmp_path):
    pytest.importorskip("pydantic")  # GPU images lack it.
    options = {"checkpoint": tmp_path / "run", "lr_scheduler": lambda *_: None}
    fit_forecaster("gconvgru", max_epochs=1, accelerator=first, **options)
    resumed, _ = fit_forecaster("gconvgru", accelerator=second, **options)
    expected, _ = fit_forecaster("gconvgru", lr_scheduler=options["lr_scheduler"])
    assert resumed.history.to_numpy() == pytest.approx(expected.history.to_numpy(), rel=2e-3)


def train_in_own_loop(model, compute_loss, batches, is_captured):
    """Return the losses and the step."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def run_step(*batch):
        optimizer.zero_grad()
        loss = compute_loss(model, *batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    step = capture_step(run_step, model, optimizer) if is_captured else run_step
    torch.manual_seed(1)
    losses = []
    for batch in batches:
        losses.append(step(*(tensor.cuda() for tensor in batch)))
        scheduler.step()
    return torch.stack(losses), step


@needs_cuda
def test_captured_own_loop_matches_eager_loop():
    def compute_loss(pipeline, x, y, calendar):
        return masked_mae(pipeline(x, calendar=calendar, y=y), y)

    data = make_series()
    pipeline = create_forecaster("dcrnn").initialize(data).to_module().cuda().train()
    batches = [data.windows(5, 2).read_tensors(range(first, first + 4 - (first == 5))) for first in range(8)]
    expected, _ = train_in_own_loop(deepcopy(pipeline), compute_loss, batches, False)
    losses, step = train_in_own_loop(pipeline, compute_loss, batches, True)
    assert step.replay_count == 5
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)


@needs_cuda
@pytest.mark.parametrize("name", ["gconvgru", "mstgcn"])
def test_compiled_and_captured_fit_matches_eager_fit(name):
    assert_fit_matches_eager(name, compile=True)


@needs_cuda
@pytest.mark.parametrize("failure", ["synchronization", "exception in capture", "invalidated capture"])
def test_training_with_dropout_continues_after_failed_capture(failure):
    def compute_loss(model, x):
        loss = model(x).square().mean()
        if failure == "synchronization":
            loss.item()
        elif torch.cuda.is_current_stream_capturing():
            if failure == "exception in capture":
                raise RuntimeError("Not capturable.")
            torch.cuda.current_stream().synchronize()
        return loss

    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.5), nn.Linear(32, 1)).cuda()
    batches = [[torch.randn(16, 8)] for _ in range(6)]
    expected, _ = train_in_own_loop(deepcopy(model), compute_loss, batches, False)
    with pytest.warns(CudaGraphWarning) as caught:
        losses, _ = train_in_own_loop(deepcopy(model), compute_loss, batches, True)
    assert [warning.category for warning in caught].count(CudaGraphWarning) == 1
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    losses, step = train_in_own_loop(model, lambda model, x: model(x).square().mean(), batches, True)
    assert step.is_captured
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
