"""One training run, from a pipeline and its data to the best weights."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from pyg_st_ext.graph.partitioning import Partition, unite_graphs
from pyg_st_ext.models.registry import get_model_name
from pyg_st_ext.training.accelerated_module import AcceleratedModule
from pyg_st_ext.training.acceleration import find_dynamic_shapes, should_capture
from pyg_st_ext.training.callbacks import BestWeights, EpochSeeder, RunEarlyStopping, RunTimer
from pyg_st_ext.training.checkpoint import ResumeCheckpoint, SafetensorsCheckpointIO
from pyg_st_ext.training.config import TrainConfig, get_default_batch_size
from pyg_st_ext.training.interrupts import SigtermHandler, handle_signals
from pyg_st_ext.training.loading import ForecastDataModule
from pyg_st_ext.training.matching import MatchedData
from pyg_st_ext.training.module import ForecastModule
from pyg_st_ext.training.partitioner import Partitioner
from pyg_st_ext.training.pipeline import ForecastPipeline
from pyg_st_ext.training.record import ForecasterRecord
from pyg_st_ext.training.trainer import open_trainer


class TrainingRun:
    """Trains `record.pipeline` in place, and sets the record's history and batch size."""

    def __init__(
        self, record: ForecasterRecord, train: MatchedData, val: MatchedData | None, config: TrainConfig, seed: int
    ) -> None:
        self.record = record
        self.train = train
        self.val = val
        self.config = config
        self.seed = seed
        self.is_global_zero = True

    def run(self, options: dict[str, Any], checkpoint_path: Path | None) -> None:
        """However it ends, the pipeline has the best weights so far, on the training device."""
        record = self.record
        config = self.config
        partitions = _partition_graph(record.pipeline, self.train, config)
        module = AcceleratedModule(
            record.pipeline,
            loss=config.loss,
            lr=config.lr,
            optimizer=config.optimizer,
            lr_scheduler=config.lr_scheduler,
        )
        best_weights = BestWeights()
        sigterm_handler = SigtermHandler()
        timer = RunTimer(None if config.max_time is None else timedelta(seconds=config.max_time), verbose=False)
        callbacks: list[Callback] = [EpochSeeder(self.seed), timer, *options["callbacks"], best_weights]
        callbacks += [RunEarlyStopping(config.patience), sigterm_handler]
        checkpoint_io = SafetensorsCheckpointIO(record)
        options = options | {"max_epochs": config.max_epochs} | ({} if self.val else {"limit_val_batches": 0})
        # Lightning's `overfit_batches` disables shuffling only in a `DataLoader`.
        overfit_batches = options.pop("overfit_batches", 0)
        if overfit_batches:
            options["limit_train_batches"] = overfit_batches
        batch_size = config.batch_size
        resume_callback = None
        if checkpoint_path is not None:
            resume_callback, state = self._prepare_resume(checkpoint_path, module)
            callbacks.append(resume_callback)
            if state is not None:
                checkpoint_io.resume_states[str(checkpoint_path)] = state
                batch_size = state["run"]["identity"]["batch_size"]
                # Lightning rejects an epoch count above `max_epochs`, which SWA's batch statistics epoch also causes.
                resume_callback.is_finished = state["run"]["epoch_count"] > config.max_epochs
                state["run"]["epoch_count"] = min(state["run"]["epoch_count"], config.max_epochs)
        with open_trainer(options, callbacks, checkpoint_io) as trainer:
            record.batch_size = batch_size or self._get_default_batch_size(trainer)
            if resume_callback is not None:
                resume_callback.identity["batch_size"] = record.batch_size
            module.set_hyperparameters(self._collect_hyperparameters())
            is_captured = should_capture(config, trainer, options, record.pipeline, self.train)
            module.cuda_graph = is_captured and config.cuda_graph
            module.compile_option = config.compile
            module.has_static_shapes = find_dynamic_shapes(record.pipeline, self.train) is None
            # Padding would change the batch statistics.
            pad = not any(isinstance(child, _BatchNorm) for child in record.pipeline.modules())
            data = ForecastDataModule(
                self.train, self.val, record.batch_size, partitions, not overfit_batches, pad, config.num_workers
            )
            # Lightning casts only after it has loaded a checkpoint, and only the copy in a spawned process.
            trainer.precision_plugin.convert_module(module)
            try:
                with handle_signals(trainer, sigterm_handler):
                    trainer.fit(module, datamodule=data, ckpt_path=next(iter(checkpoint_io.resume_states), None))
            finally:
                module.release_graphs()
                best_weights.restore(record.pipeline)
                record.pipeline.to(trainer.strategy.root_device).eval().zero_grad()
                record.history = module.history
                self.is_global_zero = trainer.is_global_zero

    def _prepare_resume(self, path: Path, module: ForecastModule) -> tuple[ResumeCheckpoint, dict[str, Any] | None]:
        from pyg_st_ext.training.resuming import compute_identity, read_checkpoint

        callback = ResumeCheckpoint(path)
        callback.identity = compute_identity(self.record, self.config, self.train, self.val)
        if not path.exists():
            return callback, None
        state = read_checkpoint(path, callback.identity, self.record, module, (self.train, self.val))
        callback.batch_count = state["run"]["batch_count"]
        return callback, state

    def _get_default_batch_size(self, trainer: Trainer) -> int:
        gpu_count = 0 if trainer.strategy.root_device.type == "cpu" else trainer.num_devices * trainer.num_nodes
        return get_default_batch_size(self.record.pipeline.model, self.train.sources[0].num_nodes, gpu_count)

    def _collect_hyperparameters(self) -> dict[str, Any]:
        model = self.record.pipeline.model
        values = {"model": get_model_name(self.record.name), "window": model.window, "horizon": model.horizon}
        values |= model.options | {"context": self.record.context} | vars(self.config)
        values["batch_size"] = self.record.batch_size
        if self.config.optimizer is None:
            values["lr"] = self.config.lr or model.learning_rate
        return {name: _format_hyperparameter(value) for name, value in values.items()}


def _format_hyperparameter(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor | np.ndarray):
        return f"{type(value).__name__}{list(value.shape)}"
    return value if isinstance(value, str | int | float | None) else getattr(value, "__name__", repr(value))


def _partition_graph(pipeline: ForecastPipeline, train: MatchedData, config: TrainConfig) -> list[Partition]:
    """Set the pipeline's partitioner, and return the partitions to train on."""
    pipeline.partitioner = None
    if config.num_partitions is None or config.num_partitions == 1:
        return []
    graph = train.graph
    if pipeline.model.uses_graph and train.sources[0].graphs is not None:
        graph = unite_graphs([each for source in train.sources for each in source.graphs or []])
    graph = pipeline.get_partitioned_graph(graph, train.sources[0].num_nodes)
    pipeline.partitioner = Partitioner.from_graph(graph, config.num_partitions, config.halo_hops)
    return pipeline.partitioner.get_partitions(graph)
