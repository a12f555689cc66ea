"""The facade over building, training, scoring and saving."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any, overload

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from pyg_st_ext._validation import check_choice, check_counts, check_optional_counts
from pyg_st_ext.data import GraphSeries
from pyg_st_ext.data.files import PathLike, check_writable
from pyg_st_ext.data.sequences import ForecastData, Source, check_loader_sizes, to_sequences
from pyg_st_ext.data.series import check_series
from pyg_st_ext.data.snapshots import SnapshotDataset
from pyg_st_ext.models import ForecastModel, model_class
from pyg_st_ext.models.registry import ModelName, get_model_name
from pyg_st_ext.ops import empty_cache
from pyg_st_ext.ops.backends import jit_setting
from pyg_st_ext.training import evaluation, inference
from pyg_st_ext.training.attention import compute_mean_attention
from pyg_st_ext.training.building import build_pipeline, replace_default_graph
from pyg_st_ext.training.config import OptimizerFactory, SchedulerFactory, Switch, TrainConfig, get_inference_batch_size
from pyg_st_ext.training.fitting import TrainingRun
from pyg_st_ext.training.losses import Loss, resolve_loss
from pyg_st_ext.training.matching import DataMetadata
from pyg_st_ext.training.pipeline import ForecastPipeline
from pyg_st_ext.training.record import ForecasterRecord
from pyg_st_ext.training.trainer import normalize_trainer_options


class Forecaster:
    """Trains a model on a :class:`GraphSeries` or PyG-T data, then scores and forecasts in original units.

    Args:
        name: One of :func:`list_models`, or a subclass of :class:`ForecastModel`.
        window: How many recent steps the model reads. The shapes of a signal or an index loader replace it.
        horizon: How many steps it forecasts. Those shapes replace it too.
        features: Whether a signal's 2-D `x` holds the features of one step instead of lags.
        context: Tell the model the node, the time and which values are missing, where it has no such input of its own,
            and give it a shortcut if it needs one. Without it, the model is the paper's alone.
        loss: `"mae"`, `"mse"`, `"huber"`, or a callable `(forecast, target)` that returns a loss per element. It gets
            standardized values. Missing targets are masked.
        **options: The keyword arguments of the model's class.

    Attributes:
        notes: Anything that JSON can hold, to be saved with the model.
        conventions: The options that the training data was read with, for `GraphSeries.read(path, **conventions)`.
    """

    def __init__(
        self,
        name: ModelName,
        window: int = 12,
        horizon: int = 12,
        *,
        features: bool = False,
        context: bool = True,
        loss: Loss = "mae",
        **options: Any,
    ) -> None:
        model_class(name, options)
        check_counts(window=window, horizon=horizon)
        check_choice("context", context, (True, False))
        resolve_loss(loss)
        self.name = get_model_name(name)
        self.features = features
        self.context = context
        self.loss: Loss | None = loss
        self.options = options
        self.window, self.horizon = self._requested_sizes = int(window), int(horizon)
        self.notes: dict[str, Any] = {}
        self.conventions: dict[str, Any] = {}
        self._model_name = name
        self._record: ForecasterRecord | None = None
        self._is_global_zero = True

    @property
    def model(self) -> ForecastModel:
        """The trained model. It works in standardized units, and its inputs end with the context's channels."""
        return self.to_module().model

    @property
    def num_parameters(self) -> int:
        """Of the model and its context."""
        return sum(parameter.numel() for parameter in self.to_module().parameters())

    @property
    def facts(self) -> DataMetadata:
        """The training data's `node_ids`, `channel_names`, `frequency`, `zone` and `coordinates`, if it had them."""
        return self.to_module().metadata

    @property
    def history(self) -> pd.DataFrame:
        """Each epoch's `train_loss` in standardized units, and its lowest `val_mae` in original ones, or NaN."""
        rows = [] if self._record is None else self._record.history
        columns = sorted({name for row in rows for name in row})
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="epoch"), columns)

    def fit(
        self,
        train: ForecastData,
        val: ForecastData | None = None,
        *,
        max_epochs: int = 50,
        max_time: float | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        patience: int | None = 10,
        seed: int | None = None,
        checkpoint: PathLike | None = None,
        loss: Loss | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        warm_start: bool = False,
        num_partitions: int | None = None,
        halo_hops: int = 2,
        num_workers: int = 0,
        cuda_graph: Switch = "auto",
        compile: Switch = "auto",
        edge_index: Any = None,
        edge_weight: Any = None,
        **trainer_options: Any,
    ) -> Forecaster:
        """Train a model, scaled by `train` alone, and keep the weights with the lowest MAE on `val`.

        Args:
            train: A series, a PyG-T signal, a list of either on the same nodes, or a PyG-T index loader.
            val: The validation data. Without it the last weights are kept.
            max_epochs: The most passes over `train`.
            max_time: The most seconds.
            batch_size: Samples per step, over all devices together. By default an index loader's, or else 16, or
                fewer on a large graph.
            lr: The peak learning rate; by default that of `optimizer`, or else the model's own.
            patience: Stop after this many validations without a lower MAE. None disables early stopping.
            seed: Fixes the initial weights and all random draws, and leaves torch's own generators unchanged.
            checkpoint: A file to write after each epoch. If it exists, the same call resumes from it.
            loss: Replaces the forecaster's loss for this run.
            optimizer: A callable `(parameters)` that returns an optimizer; by default Adam.
            lr_scheduler: A callable `(optimizer, total_steps)` that returns a scheduler to step after each optimizer
                step, Lightning's scheduler dictionary, or None for a constant learning rate.
            warm_start: Continue from the present weights and scalers, with a new optimizer and history.
            num_partitions: Train each step on one of this many graph partitions.
            halo_hops: The depth of the neighborhood that each partition reads beyond its own nodes.
            num_workers: Processes that read batches, unless the series is stored on the device.
            cuda_graph: Replay each training and validation step as one CUDA graph. `"auto"` does so for built-in
                models and losses where shapes are static. True includes your own, and raises where it cannot apply.
            compile: Compile the model's cells and blocks for the training steps on CUDA, which takes about a minute.
                `"auto"` does so for a long run with static shapes.
            edge_index: The graph of an index loader, which holds none.
            edge_weight: Its weights.
            **trainer_options: Passed to Lightning's `Trainer`.
        """
        loss = self.loss if loss is None else loss
        if loss is None:
            raise ValueError("This model was trained with a callable loss, which a file cannot hold. Pass `loss=...`.")
        if batch_size is None and isinstance(train, DataLoader):
            batch_size = train.batch_size
        limits = max_epochs, max_time, batch_size, lr, patience, seed
        execution = num_partitions, halo_hops, num_workers, cuda_graph, compile
        config = TrainConfig(*limits, loss, optimizer, lr_scheduler, warm_start, *execution)
        options = normalize_trainer_options(trainer_options, checkpoint is not None)
        checkpoint_path = None if checkpoint is None else check_writable(checkpoint).absolute()
        run_seed = int(torch.randint(2**62, (), device="cpu")) if config.seed is None else config.seed
        with torch.random.fork_rng([]):
            # `torch.manual_seed` would also reseed CUDA, even before it is initialized.
            torch.default_generator.manual_seed(run_seed)
            sequences = to_sequences(train, self.features, edge_index, edge_weight)
            record = self._create_record(train, sequences, warm_start)
            record.loss = loss if isinstance(loss, str) else None
            matcher = record.pipeline.matcher
            model = record.pipeline.model
            check_loader_sizes(train, model.window, model.horizon)
            train_data = matcher.match(sequences)
            if warm_start:
                replace_default_graph(record.pipeline, train_data)
            try:
                check_loader_sizes(val, model.window, model.horizon)
                edges = (edge_index, edge_weight) if isinstance(val, DataLoader) else ()
                val_data = None if val is None else matcher.match(to_sequences(val, self.features, *edges))
            except ValueError as error:
                raise ValueError(f"In the validation data: {error}") from error
            # In a warm start, a frozen model may still have a context to train.
            if not (model.is_trainable or (warm_start and list(model.parameters()))):
                record.batch_size = config.batch_size or record.batch_size
                self._set_record(record)
                return self
            if not any(parameter.requires_grad for parameter in record.pipeline.parameters()):
                raise ValueError("Expected a parameter to train, but all have requires_grad=False.")
            run = TrainingRun(record, train_data, val_data, config, run_seed)
            try:
                run.run(options, checkpoint_path)
            finally:
                empty_cache()
                # A run that fails keeps its best weights; one that has none leaves the earlier model in place.
                if record.history:
                    self._set_record(record, run.is_global_zero)
        return self

    def initialize(self, train: ForecastData, *, edge_index: Any = None, edge_weight: Any = None) -> Forecaster:
        """Fit the scalers and build an untrained model, for your own loop over :meth:`to_module`."""
        sequences = to_sequences(train, self.features, edge_index, edge_weight)
        self._set_record(self._create_record(train, sequences, warm_start=False))
        return self

    def to_module(self) -> ForecastPipeline:
        """The whole pipeline as an `nn.Module`, in original units. Training it changes this forecaster."""
        return self._get_record().pipeline

    def evaluate(
        self,
        data: ForecastData,
        *,
        by_channel: bool = False,
        by_node: bool = False,
        batch_size: int | None = None,
        edge_index: Any = None,
        edge_weight: Any = None,
    ) -> pd.DataFrame:
        """Score every sample in `data`, skipping missing targets.

        `edge_index` and `edge_weight` are the graph of an index loader; by default that of the training data.

        Returns:
            Rows `1..horizon` and `"all"`; columns `mae`, `rmse` and `mape` (in percent, without targets of 0).
            With `by_node`, a row for each node instead. With `by_channel`, those rows for each channel.
        """
        batch_size = self._get_batch_size(batch_size)
        sequences = self._to_evaluation_sequences(data, edge_index, edge_weight)
        return evaluation.compute_scores(self.to_module(), sequences, batch_size, by_channel, by_node)

    def backtest(
        self,
        data: ForecastData,
        stride: int = 1,
        *,
        batch_size: int | None = None,
        edge_index: Any = None,
        edge_weight: Any = None,
    ) -> pd.DataFrame:
        """The forecasts that :meth:`evaluate` scores, from every `stride`-th origin.

        Returns:
            The columns `origin` (the time of the first forecast step), `step` (from 1), `time`, `node`, `channel`,
            `actual` and `forecast`. Without times or names, they hold indices: into `data`, or into an index loader's
            array. Several sequences add `sequence`.
        """
        frames = self.iterate_backtest(
            data, stride, batch_size=batch_size, edge_index=edge_index, edge_weight=edge_weight
        )
        return pd.concat(frames, ignore_index=True)

    def iterate_backtest(
        self,
        data: ForecastData,
        stride: int = 1,
        *,
        batch_size: int | None = None,
        edge_index: Any = None,
        edge_weight: Any = None,
    ) -> Iterator[pd.DataFrame]:
        """As :meth:`backtest`, one batch at a time."""
        check_counts(stride=stride)
        batch_size = self._get_batch_size(batch_size)
        sequences = self._to_evaluation_sequences(data, edge_index, edge_weight)
        return evaluation.iterate_backtest(
            self.to_module(), sequences, batch_size, stride, isinstance(data, DataLoader)
        )

    def edge_attention(self, data: GraphSeries) -> pd.DataFrame:
        """The attention of each `target` to each `source`, as a mean over layers, heads and up to 16 windows of `data`.

        `astgcn`, `pdformer` and sparse `staeformer` have one.
        """
        check_series(data)
        return compute_mean_attention(self.to_module(), data)

    @overload
    def predict(self, history: GraphSeries) -> GraphSeries: ...

    @overload
    def predict(self, history: Data) -> Tensor: ...

    @jit_setting.override(False)  # One forecast takes less time than compiling a kernel.
    def predict(self, history: GraphSeries | Data) -> GraphSeries | Tensor:
        """The `horizon` steps after a series, as a series; or a snapshot's forecast, in the shape of its `y`.

        A snapshot of a subgraph needs `n_id`, the index of each of its nodes in the training graph.
        """
        pipeline = self.to_module()
        if isinstance(history, Data):
            return inference.predict_snapshot(pipeline, history)
        if not isinstance(history, GraphSeries):
            raise TypeError(f"Expected a GraphSeries or one snapshot, as in signal[-1]; got {type(history).__name__}.")
        return inference.predict_series(pipeline, history)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file with all that :meth:`load` needs. It replaces `path` atomically."""
        from pyg_st_ext.training.serialization import save_record

        record = replace(self._get_record(), notes=self.notes, conventions=self.conventions)
        if self._is_global_zero:
            save_record(path, record)

    @classmethod
    def load(cls, path: PathLike) -> Forecaster:
        """Open a saved forecaster or a file of `ModelCheckpoint`, on the CPU. Nothing in the file is run."""
        from pyg_st_ext.training.serialization import load_record

        record = load_record(path)
        model = record.pipeline.model
        options = {name: model.options[name] for name in record.given_options}
        features = record.pipeline.metadata.features
        forecaster = cls(record.name, model.window, model.horizon, features=features, context=record.context, **options)
        forecaster.loss = record.loss
        forecaster.notes = record.notes
        forecaster._set_record(record)
        return forecaster

    def __repr__(self) -> str:
        mode = None if self._record is None else getattr(self.model, "mode", None)
        options = {"window": self.window, "horizon": self.horizon, **self.options}
        options |= {} if self.context else {"context": False}
        options |= {} if self.loss in ("mae", None) else {"loss": self.loss}
        options |= {} if mode is None else {"mode": getattr(mode, "name", mode)}
        return f"Forecaster({self.name!r}, {', '.join(f'{name}={value!r}' for name, value in options.items())})"

    def _create_record(self, train: ForecastData, sequences: list[Source], warm_start: bool) -> ForecasterRecord:
        for sequence in sequences:
            if isinstance(sequence, SnapshotDataset):
                sequence.check_regression_targets()
        conventions = dict(getattr(sequences[0], "conventions", {}))
        if warm_start:
            # A copy, so that a run that fails leaves the present model intact.
            pipeline = deepcopy(self.to_module()).cpu()
            conventions = conventions or self.conventions
        else:
            window, horizon = self._requested_sizes
            if isinstance(train, DataLoader):
                window = horizon = int(train.dataset.horizon)  # type: ignore[attr-defined]
            arguments = window, horizon, self.features, self.context, self.options
            pipeline = build_pipeline(self._model_name, sequences, *arguments)
        loss = self.loss if isinstance(self.loss, str) else None
        return ForecasterRecord(
            self._model_name, pipeline.eval(), [*self.options], self.context, loss, self.notes, conventions
        )

    def _to_evaluation_sequences(self, data: ForecastData, edge_index: Any, edge_weight: Any) -> list[Source]:
        check_loader_sizes(data, self.window, self.horizon)
        return to_sequences(data, self.features, edge_index, edge_weight)

    def _set_record(self, record: ForecasterRecord, is_global_zero: bool = True) -> None:
        self._record = record
        self._is_global_zero = is_global_zero
        self.window = record.pipeline.model.window
        self.horizon = record.pipeline.model.horizon
        self.conventions = record.conventions

    def _get_record(self) -> ForecasterRecord:
        if self._record is None:
            raise RuntimeError(f"This {self.name} forecaster has no model yet: call fit first.")
        return self._record

    def _get_batch_size(self, batch_size: int | None) -> int:
        check_optional_counts(batch_size=batch_size)
        record = self._get_record()
        partitioner = record.pipeline.partitioner
        return batch_size or get_inference_batch_size(
            record.batch_size, partitioner.num_partitions if partitioner else 1
        )
