"""The most faithful circuit of a given size that we know how to find: gradient scores, then learned masks."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mechx.circuits import selection
from mechx.circuits.ablation import Ablation, AblationName
from mechx.circuits.circuit import Circuit, named
from mechx.circuits.eap import attribute
from mechx.circuits.engine import Engine, engine_streams, residents
from mechx.circuits.evaluation import plan_for
from mechx.circuits.gates import learn_gates
from mechx.circuits.graph import Graph
from mechx.circuits.scope import SearchGranularity, search_graph
from mechx.circuits.screening import Screen, is_worth_screening
from mechx.circuits.variants import variants_of
from mechx.core.model import Model
from mechx.errors import MechxError, check_count
from mechx.progress import progress_bar
from mechx.tasks.batch import Batch, first_difference
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Study
from mechx.tasks.task import Task

SCORING_STEPS = 5
MOST_STEPS = 1_000_000
LESSON_STREAMS = 9  # what a lesson holds for each token and layer, in widths of the stream
TOKENS_PER_STEP = 48  # from each pair's first difference on


@dataclass(frozen=True)
class Reach:
    """How far the search strays from the gradient scores."""

    spare_gates: int  # beyond eight for each wanted edge
    leak: float


WIDE, NARROW = Reach(32_000, 0.5), Reach(2000, 0)


def discover(
    model: Model,
    task: Task,
    *,
    edges: int,
    metric: MetricLike = "kl",
    ablation: AblationName = "corrupt",
    granularity: SearchGranularity = "qkv",
    neurons: int | None = None,
    steps: int = 400,
    pairs_per_step: int | None = None,
    vary: bool = True,
    shortcuts: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Circuit:
    """At most `edges` edges, none dangling, that behave as much like the whole model as can be found.

    It minimises KL or, for another metric, each pair's distance from the whole model's value, so it does
    not overshoot. With granularity="neuron" it then keeps `neurons` of the neurons in the circuit's MLPs.
    With KL and `vary`, pairs that follow a template are topped up with variants that have other words.
    `shortcuts` also seeks edges that the whole model has little use for; some tasks do better without.
    The effects are EAP-IG scores; `necessity` measures them by intervention.
    """
    check_count("edges", edges)
    check_count("steps", steps, most=MOST_STEPS)
    check_count("seed", seed, least=0)
    study = Study(model, task, metric)
    graph, split = search_graph(study, granularity)
    if edges > len(graph):
        raise MechxError(
            f"edges={edges:,} is more than the {len(graph):,} that {model.name} has. Ask for fewer."
        )
    if bool(split) != (neurons is not None):
        raise MechxError("Give granularity='neuron' and neurons=n together.")
    if split:
        check_count("neurons", neurons)
    if pairs_per_step is None:
        moving = np.mean([len(pair.clean) - first_difference(pair) for pair in study.pairs])
        pairs_per_step = max(2, round(TOKENS_PER_STEP / moving))
    check_count("pairs_per_step", pairs_per_step)
    with study.running():
        ablated = Ablation(study, ablation, split)
        finest, neuron_scores = attribute(ablated, graph.finest, SCORING_STEPS, progress)
        scores = graph.coarsen(finest)
        if vary and study.metric.is_kl:  # which needs no answers
            study.pairs += variants_of(model, study.pairs, seed)
        with progress_bar("Learning masks", steps * (1 + bool(split)), progress) as advance:
            lessons = _lessons(ablated, pairs_per_step, seed)
            learner = Learner(graph, ablated, lessons, steps, seed, WIDE if shortcuts else NARROW, advance)
            mask = learner.edges(scores, edges)
            kept = learner.neurons(mask, neuron_scores, neurons) if neurons else {}
    options = {"edges": edges, "metric": study.metric.name, "ablation": ablation, "granularity": granularity}
    options |= {"neurons": neurons, "steps": steps, "pairs_per_step": pairs_per_step}
    options |= {"vary": vary, "shortcuts": shortcuts}
    info = {"task": task.name, "pairs": len(task)}
    return Circuit(named(graph, mask, scores), graph, "discover", model.name, options, seed, kept, info=info)


class Lesson:
    """A few pairs, and how far a run on them is from the whole model's."""

    def __init__(self, ablation: Ablation, batch: Batch) -> None:
        study, self.engine = ablation.study, Engine(ablation, batch)
        clean = self.engine.runs.clean["final", 0]
        self.distance: Callable[[Tensor], Tensor]
        if study.metric.is_kl and is_worth_screening(study.network):
            self.distance = Screen(study.network, batch, clean, self.engine.ablated["final", 0]).kl
        else:
            measure = self.engine.runs.measure
            whole = measure(clean)
            self.distance = lambda final: (measure(final) - whole).abs()


def _lessons(ablation: Ablation, size: int, seed: int) -> Iterator[Lesson]:
    """Every batch once in a random order, again and again."""
    network = ablation.study.network
    batches = list(ablation.batches(engine_streams(network), size))
    room = residents(
        network, batches, LESSON_STREAMS + network.heads * network.coupled + 4 * bool(ablation.split)
    )
    rng, held = random.Random(seed), dict[int, Lesson]()
    while True:
        for index in rng.sample(range(len(batches)), len(batches)):
            with torch.no_grad():
                lesson = held.get(index) or Lesson(ablation, batches[index])
            if index < room:
                held[index] = lesson
            yield lesson


@dataclass
class Learner:
    graph: Graph
    ablation: Ablation
    lessons: Iterator[Lesson]
    steps: int
    seed: int
    reach: Reach
    advance: Callable[[], None]

    def edges(self, scores: np.ndarray, count: int) -> np.ndarray:
        graph, merit = self.graph, np.where(self.graph.full, np.abs(scores), np.nan)
        pool = selection.top(merit, 8 * count + self.reach.spare_gates)
        # Each edge of the finest graph gets its group's gate; 0 is a gate that stays shut.
        gate_of = torch.from_numpy(graph.refine(pool * pool.cumsum().reshape(pool.shape)))
        gate_of = gate_of.to(self.ablation.study.network.device)

        def loss_at(gates: Tensor) -> Tensor:
            mask = np.zeros_like(pool)
            mask[pool] = gates.detach().numpy() > 0
            weights = torch.cat([gates.new_zeros(1), gates]).to(gate_of.device)[gate_of]
            return self._loss(mask, gates=weights)

        merit[~pool] = np.nan
        merit[pool] = learn_gates(merit[pool], count, self.steps, self.seed, loss_at, self.reach.leak)
        return selection.fill(graph, merit, count)

    def neurons(
        self, mask: np.ndarray, scores: Mapping[int, np.ndarray], count: int
    ) -> dict[str, dict[int, float]]:
        layers = [layer for layer in scores if mask[:, self.graph.sender_index[f"m{layer}"]].any()]
        if not layers:
            return {}
        merit, widths = (
            np.abs(np.concatenate([scores[layer] for layer in layers])),
            [len(scores[i]) for i in layers],
        )
        count = min(count, len(merit))

        def loss_at(gates: Tensor) -> Tensor:
            by_layer = gates.to(self.ablation.study.network.device)[None].split(widths, dim=1)
            return self._loss(mask, neurons=dict(zip(layers, by_layer, strict=True)))

        chosen = selection.top(
            learn_gates(merit, count, self.steps, self.seed, loss_at, self.reach.leak), count
        )
        return {
            f"m{layer}": {index: scores[layer][index] for index in np.flatnonzero(own).tolist()}
            for layer, own in zip(layers, np.split(chosen, np.cumsum(widths)[:-1]), strict=True)
        }

    def _loss(
        self, mask: np.ndarray, gates: Tensor | None = None, neurons: Mapping[int, Tensor] | None = None
    ) -> Tensor:
        lesson = next(self.lessons)
        plan = plan_for(self.graph.finest, self.ablation, self.graph.refine(mask))
        final = lesson.engine.run(plan, lesson.engine.start(), gates=gates, neurons=neurons).final
        self.advance()
        return lesson.distance(final).sum().cpu()
