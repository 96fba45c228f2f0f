"""The masked-edge engine: the model, with each receiver hearing only the senders that a mask keeps.

A receiver's input is the ablated stream plus, for each kept edge, the sender's difference: its present
output less its ablated one. A run recomputes only the live nodes that a change reaches.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mechx.circuits.ablation import Ablation
from mechx.circuits.plan import Plan, Stage
from mechx.core.attention import KEY, QUERY, VALUE, with_prefix
from mechx.core.batching import memory_budget, variants_at_once, wide
from mechx.core.kernels import Mixture, stack
from mechx.core.network import Network, Point, Trace, prefix_of
from mechx.tasks.batch import Batch

RESIDENT_BUDGETS = 2.5
ADDS_PER_SENDER = 4  # beyond this, one matrix product beats adding edge by edge


@dataclass
class State:
    """Results of earlier runs, each [variant, token, width]."""

    differences: dict[int, Tensor] = field(default_factory=dict)  # by sender
    known: dict[int, Tensor] = field(default_factory=dict)  # by receiver: a query, key or value, or an input

    @property
    def final(self) -> Tensor:
        return self.known[max(self.known)]

    def adopt(self, other: "State", variant: int) -> None:
        for ours, theirs in ((self.differences, other.differences), (self.known, other.known)):
            ours.update(
                {key: x if len(x) == 1 else x[variant : variant + 1].clone() for key, x in theirs.items()}
            )


class Engine:
    """For one batch."""

    def __init__(self, ablation: Ablation, batch: Batch, clean: Iterable[Point] = ()) -> None:
        self.network, self.batch = ablation.study.network, batch
        self.runs, self.ablated = ablation.runs(batch, clean)
        self.frame = self.runs.clean_frame
        self.tokens_for = (0, batch.layout.reads, batch.layout.moving)  # for each level of need

    def start(self) -> State:
        """Before any run, only the embedding is known."""
        moving = self.batch.layout.moving
        return State({0: wide(self.frame.embedding[:, :moving]) - self.ablated["embed", 0][:, :moving]})

    def differences(self, trace: Trace, stage: Stage) -> Tensor:
        """Of a stage's senders in a run of the whole model, as [sender, 1, token, width]."""
        attention = self.network.blocks[stage.layer].attention
        point = ("mlp" if stage.kind == "mlp" else "head" if attention.coupled else "z", stage.layer)
        tokens = min(trace[point].shape[-2], self.batch.layout.moving)
        present, ablated = trace[point][..., :tokens, :], self.ablated[point][..., :tokens, :]
        if point[0] == "z":
            return wide(attention.shares(present - ablated, range(attention.heads)))
        return (wide(present) - ablated).reshape(-1, *present.shape[-3:])

    def run(
        self,
        plan: Plan,
        state: State,
        inputs: Mapping[int, Tensor] | None = None,
        gates: Tensor | None = None,
        neurons: Mapping[int, Tensor] | None = None,
    ) -> State:
        """What differs from `state`, which is left as it is.

        `inputs` overrides some receivers' inputs, with any number of variants. `gates` weighs each edge,
        as [receiver, sender]. `neurons` weighs the neurons of some layers' MLPs, as [variant, neuron].
        """
        return _Pass(self, plan, state, inputs or {}, gates, neurons or {}).run()

    def variants_at_once(self, tokens: int) -> int:
        """How many alternatives for an input of that many tokens fill a batch."""
        return variants_at_once(self.batch.device, tokens, bytes_per_token(self.network))

    def stream(self, stage: Stage) -> Tensor:
        """What a stage's receivers hear when no edge is kept."""
        if stage.kind == "logits":
            return self.ablated["final", 0]
        serial = stage.kind == "mlp" and not self.network.parallel
        return self.ablated["resid_mid" if serial else "resid_pre", stage.layer]

    def hear(self, stage: Stage, differences: Iterable[Tensor], tokens: int) -> Tensor:
        """One receiver's input."""
        total = wide(self.stream(stage)[:, :tokens])
        owned = False
        for difference in sorted(differences, key=len):
            if owned and len(difference) == len(total):
                total += difference[:, :tokens]
            else:
                total, owned = total + difference[:, :tokens], True
        return total


def engine_streams(network: Network) -> int:
    """Vectors held for each token and layer: a difference for each sender, and the ablated run."""
    return network.heads + 12


def bytes_per_token(network: Network, streams: int | None = None) -> int:
    return 4 * (streams or engine_streams(network)) * len(network.blocks) * network.config.hidden_size


def residents(network: Network, batches: Sequence[Batch], streams: int) -> int:
    """How many of the first batches may keep their engines. The others are rebuilt at each visit."""
    held = np.cumsum([bytes_per_token(network, streams) * batch.layout.total for batch in batches])
    return max(1, int((held <= RESIDENT_BUDGETS * memory_budget(network.device)).sum()))


class _Pass:
    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        state: State,
        inputs: Mapping[int, Tensor],
        gates: Tensor | None,
        neurons: Mapping[int, Tensor],
    ) -> None:
        self.engine, self.plan, self.inputs, self.gates, self.neurons = engine, plan, inputs, gates, neurons
        self.new = State()
        self.differences, self.known = dict(state.differences), dict(state.known)

    def run(self) -> State:
        for stage in self.plan.stages:
            if stale := [receiver for receiver in stage.receivers if self._is_stale(receiver)]:
                (self._attention if stage.kind == "attention" else self._single)(stage, stale)
                self.differences.update(self.new.differences)
        return self.new

    def _is_stale(self, receiver: int) -> bool:
        if receiver not in self.plan.sources:
            return False
        changed = not self.new.differences.keys().isdisjoint(self.plan.sources[receiver])
        return changed or receiver in self.inputs or receiver not in self.known

    def _hear(self, stage: Stage, receivers: Sequence[int], tokens: int) -> Sequence[Tensor] | Tensor:
        """The input of each receiver."""
        sources = [self.plan.sources[receiver] for receiver in receivers]
        distinct = set(sources)
        senders = sorted(set().union(*distinct))
        is_dense = sum(map(len, distinct)) > ADDS_PER_SENDER * len(senders)
        if senders and not self.inputs and (is_dense or self.gates is not None):
            stacked = torch.stack([_first(self.differences[sender], tokens) for sender in senders])
            if self.gates is None:
                weights = torch.tensor([[s in kept for s in senders] for kept in map(set, sources)])
            else:
                weights = self.gates[list(receivers)][:, senders]
            stream = wide(self.engine.stream(stage)[0, :tokens])
            mixed = Mixture.apply(stream.flatten(), weights.to(stacked), stacked.flatten(1))
            return mixed.view(-1, 1, *stream.shape)
        own = {kept for receiver, kept in zip(receivers, sources, strict=True) if receiver not in self.inputs}
        heard = {
            kept: self.engine.hear(stage, map(self.differences.__getitem__, kept), tokens) for kept in own
        }
        return [
            self.inputs[receiver][:, :tokens] if receiver in self.inputs else heard[kept]
            for receiver, kept in zip(receivers, sources, strict=True)
        ]

    def _single(self, stage: Stage, stale: list[int]) -> None:
        """An MLP, or the logits."""
        engine, layer = self.engine, stage.layer
        tokens = engine.tokens_for[self.plan.input_need[stale[0]]]
        heard = self.new.known[stale[0]] = self._hear(stage, stale, tokens)[0]
        if stage.kind == "mlp":
            mlp = engine.network.blocks[layer].mlp
            neurons = mlp.neurons(heard.to(engine.frame.embedding.dtype))
            if layer in self.neurons:
                weights = self.neurons[layer][:, None].to(neurons.dtype)
                neurons = torch.lerp(engine.ablated["neuron", layer][:, :tokens], neurons, weights)
            self.new.differences[stage.senders[0]] = (
                wide(mlp.output(neurons)) - engine.ablated["mlp", layer][:, :tokens]
            )

    def _attention(self, stage: Stage, stale: list[int]) -> None:
        engine, plan, layer = self.engine, self.plan, stage.layer
        attention, positions = engine.network.blocks[layer].attention, engine.frame.positions[layer]
        first, count = stage.receivers.start, attention.heads
        prefix = prefix_of(engine.ablated, layer, engine.batch.layout)
        for need, receivers in _grouped(stale, plan.input_need[stale].tolist()).items():
            heard = self._hear(stage, receivers, engine.tokens_for[need])
            kinds = _grouped(receivers, [(receiver - first) // count for receiver in receivers])
            for (kind, members), inputs in zip(
                kinds.items(), _split(heard, map(len, kinds.values())), strict=True
            ):
                heads = [(receiver - first) % count for receiver in members]
                vectors = attention.project(kind, inputs, heads, positions)
                if prefix and kind != QUERY:
                    vectors = with_prefix(vectors, stack([prefix[kind - 1][head] for head in heads]))
                self.new.known.update(zip(members, vectors.unbind(), strict=True))
        self.known.update(self.new.known)
        touched = list(range(count)) if attention.coupled else sorted({(r - first) % count for r in stale})
        for need, heads in _grouped(touched, [plan.need[stage.senders[head]] for head in touched]).items():
            qkv = [
                stack([self.known[first + kind * count + h] for h in heads]) for kind in (QUERY, KEY, VALUE)
            ]
            z, tokens = attention.attend(qkv, heads, positions), engine.tokens_for[need]
            if attention.coupled:
                differences = (
                    wide(attention.shares(z, heads)) - engine.ablated["head", layer][..., :tokens, :]
                )
            else:
                ablated = stack([engine.ablated["z", layer][head, :, :tokens] for head in heads])
                differences = wide(attention.shares(z - ablated, heads))
            self.new.differences.update(
                zip((stage.senders[h] for h in heads), differences.unbind(), strict=True)
            )


def _first(x: Tensor, tokens: int) -> Tensor:
    """Autograd fills and copies a whole tensor for each slice, even one that drops nothing."""
    return x if x.shape[1] == tokens else x[:, :tokens]


def _grouped(items: Sequence[int], keys: Sequence[int]) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    return groups


def _split(heard: Sequence[Tensor] | Tensor, sizes: Iterable[int]) -> Iterable[Tensor]:
    if isinstance(heard, Tensor):
        return heard.split(list(sizes))
    rest = iter(heard)
    return (stack([next(rest) for _ in range(size)]) for size in sizes)
