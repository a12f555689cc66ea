"""The Lightning module of :meth:`Forecaster.fit`, which replays CUDA graphs in place of its steps."""

from typing import Any

import torch
from torch import Tensor, nn

from pyg_st_ext.data.resident import ResidentBatch, ResidentWindows
from pyg_st_ext.data.samples import Batch
from pyg_st_ext.nn.modules import is_builtin
from pyg_st_ext.ops import use_compilation, use_recompute
from pyg_st_ext.training.acceleration import should_compile
from pyg_st_ext.training.capture.optimizer import is_capturable
from pyg_st_ext.training.capture.step import CapturedStep
from pyg_st_ext.training.config import Switch
from pyg_st_ext.training.module import ForecastModule


class AcceleratedModule(ForecastModule):
    """A captured `training_step` includes the backward pass and usually the update, so Lightning's are skipped.

    Attributes:
        cuda_graph: False if the run is not captured, and otherwise the option of `fit`.
        compile_option: The option `compile` of `fit`.
        has_static_shapes: Whether all full batches have the same shapes and graph.
    """

    cuda_graph: Switch = False
    compile_option: Switch = False
    has_static_shapes = False
    is_compiled = False
    train_step: CapturedStep | None = None
    val_step: CapturedStep | None = None
    # The step that runs the current batch, or None if Lightning does.
    _active_step: CapturedStep | None = None
    _recomputes: bool | None = None

    def on_fit_start(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.cuda_graph:
            # Decided once, because the decision reads the free memory, which a capture changes.
            batch_size = min(data.batch_size, len(data.train_data.dataset))
            self._recomputes = self.pipeline.model.recomputes(batch_size, data.train_data.sources[0].num_nodes)
        # A step that recomputes has no memory to spare, and is too large for its launches to matter.
        data.is_captured = bool(self.cuda_graph) and not (self._recomputes and self.cuda_graph == "auto")
        if data.is_captured:
            self.val_step = CapturedStep(self._compute_val_sums, self.pipeline, warn_if_unsupported=False)

    def on_train_start(self) -> None:
        super().on_train_start()
        loader: Any = self.trainer.train_dataloader
        row_count = loader.batch_size * len(self.pipeline.model.input_offsets) * loader.data.sources[0].num_nodes
        # A user's model may differentiate a pass twice, which compiled code cannot.
        is_eligible = self.has_static_shapes and is_builtin(self.pipeline)
        self.is_compiled = should_compile(self.compile_option, self.trainer, is_eligible, row_count)
        if self.val_step is not None:
            self.train_step = self._create_train_step()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        step = self.train_step
        is_active = (
            step is not None
            and step.fallback_reason is None
            and self._is_static(batch)
            # Callbacks such as SWA change these during a run.
            and self.trainer.accumulate_grad_batches == 1
            and step.optimizer in (None, self.trainer.optimizers[0])
        )
        self._active_step = step if is_active else None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # A smaller last batch would be compiled again.
        with use_compilation(self.is_compiled and not self._is_ragged(batch_idx)):
            if self._active_step is None:
                return super().training_step(batch, batch_idx)
            clipping = self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm
            with use_recompute(self._recomputes):
                loss = self._active_step(self._unpack_batch(batch), *clipping)
        if self._active_step.fallback_reason is not None and self.val_step is not None:
            # Validation would fail for the same reason, or hold memory that the eager steps need.
            self.val_step.release()
            self.val_step = None
        self.train_loss.mark_updated()
        self.log_train_loss(loss, batch_idx)
        return loss

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._active_step is None:
            super().optimizer_zero_grad(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        if self._active_step is None:
            super().backward(*args, **kwargs)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        if self._active_step is None or self._active_step.optimizer is None:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        else:
            optimizer_closure()

    def update_val_metrics(self, batch: Any) -> None:
        with use_compilation(False):
            if self.val_step is None or not self._is_static(batch):
                super().update_val_metrics(batch)
            else:
                with torch.autocast(self.device.type, enabled=False):
                    self.val_metrics.add_sums(self.val_step(self._unpack_batch(batch)))

    def release_graphs(self) -> None:
        self.zero_grad()
        for step in filter(None, (self.train_step, self.val_step)):
            step.release()

    def __getstate__(self) -> dict[str, Any]:
        """Weight averaging copies the module, and a graph cannot be copied."""
        return super().__getstate__() | dict.fromkeys(("train_step", "val_step", "_active_step"))

    def _create_train_step(self) -> CapturedStep:
        optimizer = self.trainer.optimizers[0]
        # A momentum schedule changes a constant of the optimizer's kernel at every step.
        cycles = any(getattr(each.scheduler, "cycle_momentum", False) for each in self.trainer.lr_scheduler_configs)
        is_captured = is_capturable(optimizer) and not cycles
        optimized = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return CapturedStep(
            self._run_train_step,
            nn.ModuleList([self.pipeline, *([self.loss] if isinstance(self.loss, nn.Module) else [])]),
            optimizer if is_captured else None,
            get_other_state=lambda: [self.train_loss.total, self.train_loss.count, *optimized],
            warn_if_unsupported=self.cuda_graph != "auto",
        )

    def _run_train_step(self, inputs: tuple[Any, ...], clip_value: float | None, clip_algorithm: Any) -> Tensor:
        assert self.train_step is not None
        loss, count = self.compute_loss(self._pack_batch(inputs, self.trainer.train_dataloader))
        self.train_loss.update(loss.detach() * count, count)
        # Lightning runs `training_step` under autocast, but not what follows it.
        with torch.autocast(self.device.type, enabled=False):
            loss.backward()
            if (optimizer := self.train_step.optimizer) is not None:
                self.clip_gradients(optimizer, clip_value, clip_algorithm)
                optimizer.step()
        return loss

    def _compute_val_sums(self, inputs: tuple[Any, ...]) -> Tensor:
        batch = self._pack_batch(inputs, self.trainer.val_dataloaders)
        return self.val_metrics.compute_sums(self.pipeline.forecast_batch(batch), batch.y)

    def _is_static(self, batch: Batch) -> bool:
        return batch.graphs is None or not self.pipeline.model.uses_graph

    def _is_ragged(self, batch_idx: int) -> bool:
        loader: Any = self.trainer.train_dataloader
        return self.has_static_shapes and not loader.pad and batch_idx == len(loader.data.dataset) // loader.batch_size

    @staticmethod
    def _unpack_batch(batch: Batch) -> tuple[Any, ...]:
        # A callback that has read the tensors may also have changed them.
        if isinstance(batch, ResidentBatch) and not batch.is_gathered:
            return batch.graph, batch.n_id, batch.indices
        return batch.graph, batch.n_id, batch.x, batch.y, batch.calendar

    @staticmethod
    def _pack_batch(inputs: tuple[Any, ...], loader: Any) -> Batch:
        graph, n_id, *tensors = inputs
        windows: ResidentWindows = loader.windows
        x, y, calendar = windows.gather(*tensors) if len(tensors) == 1 else tensors
        return Batch(x, y, calendar, graph=graph, n_id=n_id)
