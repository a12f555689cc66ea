"""PDFormer. Features are `[N, B, T, C]`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, gelu, pad

from pyg_st_ext._validation import check_counts, check_heads, check_optional_counts, check_tensor
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.neighborhoods import build_list_graph
from pyg_st_ext.graph.positions import compute_laplacian_eigenvectors
from pyg_st_ext.graph.warping import find_dtw_neighbors
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.models.delay_patterns import compute_delay_patterns
from pyg_st_ext.models.history import History
from pyg_st_ext.models.mode import Mode, ModeName
from pyg_st_ext.nn import GraphAttention, block
from pyg_st_ext.nn.attention.self_attention import attend_over_graph, attend_over_lists, attend_over_steps
from pyg_st_ext.nn.calendar import CalendarEmbedding
from pyg_st_ext.nn.layers import Linear
from pyg_st_ext.nn.memory import get_chunk_numel
from pyg_st_ext.nn.modules import get_parameters
from pyg_st_ext.ops.linear import linear
from pyg_st_ext.ops.stacked_spmm import prefers_one_launch

SEMANTIC_NEIGHBORS, WARPING_BAND, SHORTLIST = 5, 6, 50
PATTERNS, PATTERN_STEPS, PATTERN_DAYS = 16, 3, 14
EIGENVECTORS = 8
SPARSE_NEIGHBORS = 128
UNDATED_PROFILE_STEPS = 288
NORM_EPS = 1e-6

# For one layer and input channel: the map from the recent values and a 1 to the patterns' scores, and their values.
type DelayWeights = tuple[Tensor, Tensor]
type SpatialHeads = Callable[[Sequence[Tensor], Tensor], list[Tensor]]


class DelayTerm(nn.Module):
    """The parameters of one channel's attention from each node's latest values to the typical patterns."""

    def __init__(self, channels: int, out_channels: int, head_channels: int) -> None:
        super().__init__()
        self.scale = head_channels**-0.5
        self.query, self.key, self.value = (nn.Linear(channels, out_channels) for _ in range(3))


def compute_delay_weights(terms: Sequence[DelayTerm], embedding: nn.Linear, patterns: Tensor) -> list[DelayWeights]:
    """The scores are affine in the few recent values, so the weights are multiplied out, for all layers at once."""
    query_weight, query_bias = _concatenate_parameters([term.query for term in terms])
    key_value_parameters = _concatenate_parameters([layer for term in terms for layer in (term.key, term.value)])
    embedded = linear(embedding(patterns), *key_value_parameters)
    keys, values = embedded.unflatten(1, (len(terms), 2, -1)).transpose(0, 1).unbind(2)
    queries = query_weight @ torch.cat([embedding.weight, embedding.bias[:, None]], dim=1)
    queries = queries + pad(query_bias[:, None], (patterns.size(1), 0))
    score_weights = terms[0].scale * keys @ queries.unflatten(0, (len(terms), -1))
    return list(zip(score_weights.unbind(), values.mT.unbind(), strict=True))


def _concatenate_parameters(layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor]:
    parameters = [get_parameters(layer, "weight", "bias") for layer in layers]
    return torch.cat([weight for weight, _ in parameters]), torch.cat([bias for _, bias in parameters])


class DelayAwareLayer(nn.Module):
    """A pre-norm transformer layer whose heads attend over steps, over nearby nodes and over similar nodes.

    Args:
        channels: The width of all heads together.
        heads: How many are temporal, geographic and semantic.
        geographic: The attention of the geographic heads.
        delay_channels: How many input channels add a :class:`DelayTerm` to the geographic keys.
        drop_path: The probability that a sample skips a branch in training.
    """

    def __init__(
        self, channels: int, heads: tuple[int, ...], geographic: GraphAttention, delay_channels: int, drop_path: float
    ) -> None:
        super().__init__()
        head_channels = channels // sum(heads)
        self.heads, self.geographic, self.drop_path = heads, geographic, drop_path
        self.widths = [count * head_channels for count in heads for _ in ("query", "key", "value")]
        self.first_norm, self.second_norm = nn.LayerNorm(channels, NORM_EPS), nn.LayerNorm(channels, NORM_EPS)
        self.projection, self.output = Linear(channels, 3 * channels), Linear(channels, channels)
        self.widen, self.narrow = Linear(channels, 4 * channels), Linear(4 * channels, channels)
        sizes = channels, geographic.in_channels, head_channels
        self.delays = nn.ModuleList(DelayTerm(*sizes) for _ in range(delay_channels))

    def forward(self, z: Tensor, recent: Tensor, delays: list[DelayWeights], graph: Graph, similar: Graph) -> Tensor:
        """`recent` is `[N, B, T, channel, steps + 1]`, and `similar` connects the semantic neighbors."""
        attend = partial(self._attend_spatially, delays=delays, graph=graph, similar=similar)
        drops_paths = self.training and self.drop_path > 0
        masks = [dropout(z.new_ones(z.size(1), 1, 1), self.drop_path) if drops_paths else None for _ in range(2)]
        if prefers_one_launch(z) and 4 * z.numel() <= get_chunk_numel(z):
            return self.update_whole(z, recent, attend=attend, masks=masks)
        return self.update_nodes(z, self.attend_to_nodes(z, recent, attend=attend), masks=masks)

    @block()
    def update_whole(self, z: Tensor, recent: Tensor, *, attend: SpatialHeads, masks: list[Tensor | None]) -> Tensor:
        """Both blocks below, with one norm and one projection, for an input that needs no chunks."""
        temporal, *spatial = self._project(z, 0, 9).split([sum(self.widths[:3]), *self.widths[3:]], dim=3)
        return self._add_branches(z, temporal, attend(spatial, recent), masks)

    @block(1, 2, expansion=3)
    def attend_to_nodes(self, z: Tensor, recent: Tensor, *, attend: SpatialHeads) -> Tensor:
        return torch.cat(attend(self._project(z, 3, 9).split(self.widths[3:], dim=3), recent), dim=3)

    @block(0, expansion=3)
    def update_nodes(self, z: Tensor, spatial: Tensor, *, masks: list[Tensor | None]) -> Tensor:
        return self._add_branches(z, self._project(z, 0, 3), [spatial], masks)

    def _attend_spatially(
        self, projections: Sequence[Tensor], recent: Tensor, delays: list[DelayWeights], graph: Graph, similar: Graph
    ) -> list[Tensor]:
        """The geographic and the semantic heads."""
        query, key, value, *semantic = projections
        for values, (score_weight, pattern_values) in zip(recent.unbind(3), delays, strict=True):
            key = key + linear(linear(values, score_weight, None).softmax(dim=3), pattern_values, None)
        geographic = attend_over_graph([query, key, value], self.geographic, graph)
        return [geographic, attend_over_lists(semantic, self.heads[2], similar)]

    def _add_branches(self, z: Tensor, temporal: Tensor, spatial: list[Tensor], masks: list[Tensor | None]) -> Tensor:
        """The temporal heads on their projections, the output projection and the feed-forward network."""
        attended = torch.cat([attend_over_steps([temporal], self.heads[0]), *spatial], dim=3)
        z = _add_branch(z, self.output(attended), masks[0])
        return _add_branch(z, self.narrow(gelu(self.widen(self.second_norm(z)))), masks[1])

    def _project(self, z: Tensor, start: int, stop: int) -> Tensor:
        """Return a range of the nine queries, keys and values, concatenated."""
        weight, bias = get_parameters(self.projection, "weight", "bias")
        rows = slice(sum(self.widths[:start]), sum(self.widths[:stop]))
        return linear(self.first_norm(z), weight[rows], bias[rows])


def _add_branch(z: Tensor, branch: Tensor, mask: Tensor | None) -> Tensor:
    return z + branch if mask is None else torch.addcmul(z, branch, mask)


class PDFormer(ForecastModel):
    """Jiang et al., "PDFormer: Propagation Delay-aware Dynamic Long-range Transformer for Traffic Flow Prediction"
    (AAAI 2023), in the pre-norm form of the authors' code.

        U = Z + [temporal, geographic, semantic attention](norm(Z)) W    layer(Z) = U + feed_forward(norm(U))

    The geographic keys also get a term that compares a node's latest readings with typical delay patterns.

    Its Laplacian features come from its graph, and :meth:`learn_from` finds its similar nodes and delay patterns in
    the training series. All three are saved with the weights. Without timestamps it has no calendar embeddings,
    and compares nodes by their last 288 training steps instead of their mean day.

    Args:
        hidden_channels: Width of the layers.
        skip_channels: Width of the head.
        num_layers: The number of layers.
        heads: How many are temporal, geographic and semantic.
        hops: How far the geographic heads reach, along edges of positive weight in both directions.
        drop_path: Of the last layer; it rises to this from 0.
        mode: `"sparse"` stops a node's geographic set at the last hop that keeps it within 128 nodes (but never before
            the first), and seeks its similar nodes in a shortlist.
        max_neighbours: Another number for those 128.
        similar: Each node's semantic neighbors `[N, k]`, if you have them.
        positions: The Laplacian features `[N, k]`, if you have them.
        patterns: The delay patterns `[count, steps, out_channels]`, if you have them.
        steps_per_day: By default, from the data's times.
    """

    uses_calendar = True
    uses_history = True
    needs_shortcut = True
    independent_samples = True
    compiles_whole = True
    fixed_weights = True
    learning_rate = 2e-3
    node_lists = ("similar",)
    similar: Tensor
    positions: Tensor
    patterns: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        skip_channels: int = 256,
        num_layers: int = 6,
        heads: tuple[int, int, int] = (2, 4, 2),
        hops: int = 6,
        drop_path: float = 0.3,
        mode: ModeName = "auto",
        max_neighbours: int | None = None,
        similar: Tensor | None = None,
        positions: Tensor | None = None,
        patterns: Tensor | None = None,
        steps_per_day: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_counts(hidden_channels=hidden_channels, skip_channels=skip_channels, num_layers=num_layers)
        if np.shape(heads) != (3,) or min(heads) < 1:
            raise ValueError(f"Expected heads as three counts, temporal, geographic and semantic; got {heads!r}.")
        if not 0 <= drop_path < 1:
            raise ValueError(f"Expected drop_path from 0 to below 1, got {drop_path!r}.")
        check_optional_counts(max_neighbours=max_neighbours)
        check_heads(hidden_channels, sum(heads))
        self.require_target_history()
        self.mode = Mode("sparse" if max_neighbours and mode == "auto" else mode, self.own_graph().num_nodes)
        if max_neighbours is not None and not self.mode.is_sparse:
            raise ValueError("max_neighbours belongs to the sparse mode; got it with mode='exact'.")
        self.uses_calendar, self.steps_per_day = steps_per_day is not None, steps_per_day
        self._register_prepared(similar, positions, patterns)

        width, max_size = hidden_channels, (max_neighbours or SPARSE_NEIGHBORS) if self.mode.is_sparse else None
        geographic = GraphAttention(width // sum(heads) * heads[1], heads[1], hops, max_size, symmetric=True)
        geographic.get_neighborhoods(self.own_graph())  # Rejects sets that are too large at construction.
        self.input_layer, self.position_layer = Linear(in_channels, width), Linear(self.positions.size(1), width)
        self.calendar = None if steps_per_day is None else CalendarEmbedding(steps_per_day, width)
        self.pattern_embeddings = nn.ModuleList(nn.Linear(self.patterns.size(1), width) for _ in range(out_channels))
        rates = np.linspace(0, drop_path, num_layers).tolist()
        self.layers = nn.ModuleList(DelayAwareLayer(width, heads, geographic, out_channels, rate) for rate in rates)
        self.skip = Linear(num_layers * width, skip_channels)
        self.over_time, self.output = nn.Linear(window, horizon), Linear(skip_channels, out_channels)

    def _register_prepared(self, similar: Tensor | None, positions: Tensor | None, patterns: Tensor | None) -> None:
        nodes = self.own_graph().num_nodes
        self.node_axes, self.finds_similar, self.finds_patterns = {"positions": 0}, similar is None, patterns is None
        if similar is None:
            similar = torch.arange(nodes)[:, None].repeat(1, min(nodes, SEMANTIC_NEIGHBORS))
        else:
            build_list_graph(_check_shape("similar", similar, nodes, "k"))  # Rejects invalid node indices.
        if positions is None:
            positions = torch.from_numpy(compute_laplacian_eigenvectors(self.own_graph(), EIGENVECTORS))
        if patterns is None:
            patterns = torch.zeros(PATTERNS, PATTERN_STEPS, self.out_channels)
        _check_shape("positions", positions, nodes, "k")
        _check_shape("patterns", patterns, "count", "steps", self.out_channels)
        self.register_buffer("similar", torch.empty(similar.shape, dtype=torch.long).copy_(similar))
        self.register_buffer("positions", torch.empty(positions.shape).copy_(positions.detach()))
        self.register_buffer("patterns", torch.empty(patterns.shape).copy_(patterns.detach()))

    def learn_from(self, history: History) -> None:
        steps_per_day = self.steps_per_day if history.day_fraction is not None and self.steps_per_day != 1 else None
        if self.finds_similar:
            if steps_per_day:
                profiles = history.daily_profile(steps_per_day)
            else:
                profiles = history.scaled(history.values[-UNDATED_PROFILE_STEPS:])
                profiles = np.where(np.isnan(profiles), history.daily_profile(1), profiles)
            shortlist = SHORTLIST if self.mode.is_sparse else None
            result = find_dtw_neighbors(profiles, self.similar.size(1), WARPING_BAND, shortlist)
            self.similar.copy_(torch.from_numpy(result))
            self.clear_buffer_graph()
        if self.finds_patterns:
            first_days = history.values[: PATTERN_DAYS * steps_per_day if steps_per_day else None]
            result = compute_delay_patterns(first_days, PATTERNS, PATTERN_STEPS)
            if not result.any():
                result = compute_delay_patterns(history.values, PATTERNS, PATTERN_STEPS)
            self.patterns.copy_(torch.from_numpy(result))

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        x = x.permute(2, 0, 1, 3)
        steps = self.patterns.size(1)
        recent = pad(x[..., : self.out_channels], (0, 0, steps - 1, 0)).unfold(2, steps, 1)
        # A constant input replaces the scores' bias, whose gradient would be another reduction over all rows.
        recent = pad(recent, (0, 1), value=1)
        layers: Any = self.layers
        channels: Any = zip(self.pattern_embeddings, self.patterns.unbind(2), strict=True)
        delays = [
            compute_delay_weights([layer.delays[channel] for layer in layers], embedding, patterns)
            for channel, (embedding, patterns) in enumerate(channels)
        ]
        similar = self.get_buffer_graph("similar", build_list_graph)
        outputs = [self._embed(x, extras.calendar)]
        for index, layer in enumerate(self.layers):
            outputs.append(layer(outputs[-1], recent, [weights[index] for weights in delays], graph, similar))
        return self._apply_head(*outputs[1:]).permute(1, 2, 0, 3)

    def _embed(self, x: Tensor, calendar: Tensor | None) -> Tensor:
        positions, width = self.positions, self.input_layer.out_features
        if self.training:
            positions = positions * (2 * torch.randint_like(positions[0], 2) - 1)
        channel = torch.arange(width, dtype=x.dtype, device=x.device)
        angle = torch.arange(x.size(2), device=x.device)[:, None] / 10000 ** (channel // 2 * 2 / width)
        time_embedding = torch.where(channel % 2 == 0, angle.sin(), angle.cos())
        if self.calendar is not None:
            time_embedding = time_embedding + sum(self.calendar(calendar))
        return self.input_layer(x) + time_embedding + self.position_layer(positions)[:, None, None]

    @block(0, expansion=2)
    def _apply_head(self, *outputs: Tensor) -> Tensor:
        skip = self.skip(torch.cat(outputs, dim=3)).relu()
        weight, bias = get_parameters(self.over_time, "weight", "bias")
        return self.output((weight.expand(*skip.shape[:2], -1, -1) @ skip + bias[:, None]).relu_())


def _check_shape(name: str, tensor: Tensor, *shape: int | str) -> Tensor:
    check_tensor(name, tensor)
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or any(size == 0 or (isinstance(n, int) and n != size) for size, n in sizes):
        raise ValueError(f"Expected {name} of shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}.")
    return tensor
