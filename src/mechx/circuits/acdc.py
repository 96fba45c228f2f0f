"""ACDC (Conmy et al. 2023): one sweep from the logits backwards, removing each edge that costs little."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from mechx.circuits.ablation import Ablation, AblationName
from mechx.circuits.checkpoint import Checkpoint, Settled
from mechx.circuits.circuit import Circuit
from mechx.circuits.evaluation import neuron_masks
from mechx.circuits.graph import Graph, members
from mechx.circuits.plan import Plan, stages_of
from mechx.circuits.scope import SearchGranularity, search_graph
from mechx.circuits.trials import Attempt, Trials
from mechx.core.model import Model
from mechx.errors import MechxError, check_number
from mechx.files import PathLike
from mechx.progress import progress_bar
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Study
from mechx.tasks.task import Task


def acdc(
    model: Model,
    task: Task,
    *,
    threshold: float,
    metric: MetricLike = "kl",
    ablation: AblationName = "corrupt",
    absolute: bool = False,
    granularity: SearchGranularity = "qkv",
    neuron_threshold: float | None = None,
    checkpoint: PathLike | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Circuit:
    """Keep the edges whose removal raises the loss by `threshold` or more; with `absolute`, changes it.

    The loss is KL, or the negated metric. With granularity="neuron" the neurons of the kept MLPs are then
    swept by the same rule at `neuron_threshold`, by default a hundredth of `threshold`.
    A search that is given the same `checkpoint` file again goes on from where it stopped.
    """
    check_number("threshold", threshold)
    study = Study(model, task, metric, batch_size=batch_size)
    graph, split = search_graph(study, granularity)
    options = {
        "threshold": threshold,
        "metric": study.metric.name,
        "ablation": ablation,
        "absolute": absolute,
    }
    options["granularity"] = granularity
    if split:
        options["neuron_threshold"] = neuron_threshold = (
            threshold / 100 if neuron_threshold is None else neuron_threshold
        )
        check_number("neuron_threshold", neuron_threshold)
    elif neuron_threshold is not None:
        raise MechxError("neuron_threshold= needs granularity='neuron'.")
    store = Checkpoint(checkpoint, study, options) if checkpoint else None
    settled = store.read() if store else Settled()
    with study.running(), progress_bar("ACDC", len(graph), progress) as advance:
        trials = Trials(Ablation(study, ablation, split), graph.finest, threshold, absolute)
        sweep = Sweep(graph, trials, settled, advance)
        for _ in sweep.steps(neuron_threshold if split else None):
            if store:
                store.write(settled)
    info = {"task": task.name, "pairs": len(task), "trials": settled.trials}
    return Circuit(settled.edges, graph, "acdc", model.name, options, neurons=settled.neurons, info=info)


class Sweep:
    def __init__(self, graph: Graph, trials: Trials, settled: Settled, advance: Callable[..., None]) -> None:
        self.graph, self.trials, self.settled, self.advance = graph, trials, settled, advance
        self.study = trials.ablation.study
        # Nodes from last to first, a head's receivers as q, k, v.
        self.order = np.argsort(-graph.owner, kind="stable").tolist()
        mask = graph.full.copy()
        mask[self.order[: settled.receivers]] = False
        self.mask = graph.refine(mask | graph.mask(settled.edges))
        self.stages = stages_of(graph.finest)
        self._stage_of = [index for index, stage in enumerate(self.stages) for _ in stage.receivers]
        self._receivers, self._senders = map(members, graph.groups)
        # For the time left: a trial in a lower layer has more to recompute.
        self._cost = 1 + 30 * (1 - graph.owner / len(graph.senders)) ** 3
        self._spent = self._each = 0.0
        self._at_once = 1

    def steps(self, neuron_threshold: float | None) -> Iterator[None]:
        """Yields whenever `settled` is worth saving."""
        settled = self.settled
        yield
        for receiver in self.order[settled.receivers :]:
            before = settled.trials
            self._sweep_receiver(receiver)
            settled.receivers += 1
            if settled.trials > before:
                yield
        if neuron_threshold is not None:
            self.trials.threshold = neuron_threshold
            self.trials.neurons = neuron_masks(self.study.model, settled.neurons)
            for stage in reversed(self.stages):
                mlp = f"m{stage.layer}"
                if (
                    stage.kind == "mlp"
                    and mlp not in settled.neurons
                    and self.mask[:, stage.senders[0]].any()
                ):
                    settled.neurons[mlp] = self._sweep_neurons(stage.layer)
                    yield
        yield

    def _is_heard(self, receiver: int) -> bool:
        owner = self.graph.owner[receiver]
        return owner == len(self.graph.senders) or bool(self.mask[:, self._senders[owner]].any())

    def _sweep_receiver(self, receiver: int) -> None:
        rows = self._receivers[receiver]
        if not self._is_heard(receiver):
            self.mask[rows] = False
            self.trials.move_on(forget=rows)
            return
        self.trials.move_on()
        first = self._stage_of[rows[0]]
        self._expect(self._cost_left(), self._cost[receiver])

        def attempt(senders: Sequence[int]) -> Attempt:
            return Attempt(self.stages[first], rows, [self._senders[sender] for sender in senders])

        for sender, effect in self._decide(range(self.graph.reach[receiver])[::-1], attempt, first):
            if effect is None:
                self.mask[np.ix_(rows, self._senders[sender])] = False
            else:
                self.settled.edges[self.graph.name(receiver, sender)] = effect

    def _sweep_neurons(self, layer: int) -> dict[int, float]:
        stage, width = self.stages[2 * layer + 1], self.study.network.blocks[layer].mlp.width
        present = self.trials.neurons[layer] = torch.ones(1, width, device=self.study.model.device)
        self.trials.move_on()
        self._expect(width, 1)

        def attempt(neurons: Sequence[int]) -> Attempt:
            variants = present.repeat(len(neurons), 1)
            variants[:, list(neurons)] = torch.ones_like(variants[:, : len(neurons)]).triu(1)
            return Attempt(stage, stage.receivers, neurons={layer: variants})

        kept = {}
        for neuron, effect in self._decide(range(width), attempt, 0):
            if effect is None:
                present[0, neuron] = 0
            else:
                kept[neuron] = effect
        return kept

    def _decide(
        self, candidates: Sequence[int], attempt_for: Callable[[Sequence[int]], Attempt], first: int
    ) -> Iterator[tuple[int, float | None]]:
        """Each candidate in turn with its effect, or None if it is removed.

        Most are removed, so several are tried at once, each on top of those before, up to the first keep.
        """
        plan = Plan(self.graph.finest, self.mask, self.study.network.coupled, first)
        receivers = [r for r in attempt_for(candidates[:1]).receivers if r in plan.sources]
        most = self.trials.variants_at_once(plan, receivers)
        while candidates:
            plan.rewire(self.mask, receivers)
            self._at_once = min(self._at_once, most)
            removed, effect = self.trials.remove(plan, attempt_for(candidates[: self._at_once]))
            decided = [None] * removed + ([] if effect is None else [effect])
            yield from zip(candidates, decided, strict=False)
            candidates = candidates[len(decided) :]
            self._at_once = self.trials.next_size(self._at_once, kept=effect is not None)
            self.settled.trials += len(decided)
            self._spent += len(decided) * self._each
            self.advance(len(decided) * self._each, f"{len(self.settled.edges)} edges kept")

    def _cost_left(self) -> float:
        """A guess: nodes that nothing hears yet will be heard as often as the swept ones were."""
        done, left = self.order[: self.settled.receivers], self.order[self.settled.receivers :]
        share = (self.settled.trials + 1) / (self.graph.reach[done].sum() + 1)
        heard = {edge.split("->")[0] for edge in self.settled.edges}
        certain = np.array([name in heard for name in self.graph.senders] + [True])[self.graph.owner[left]]
        return float((self.graph.reach * self._cost)[left] @ np.where(certain, 1, share / 2))

    def _expect(self, left: float, each: float) -> None:
        self._each = each
        self.advance(0, total=self._spent + left)
