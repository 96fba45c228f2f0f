"""Running the model with a circuit's edges alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import overload

import numpy as np
import torch
from torch import Tensor

from mechx.circuits.ablation import Ablation, AblationName
from mechx.circuits.circuit import Circuit
from mechx.circuits.engine import Engine, engine_streams
from mechx.circuits.graph import Graph
from mechx.circuits.plan import Plan
from mechx.circuits.scope import check_fits, graph_of
from mechx.core.batching import check_finite
from mechx.core.heads import head_of
from mechx.core.model import Model, check_model
from mechx.core.sites import parse_site
from mechx.errors import MechxError
from mechx.progress import progress_bar
from mechx.tasks.metrics import MetricLike, usable_metrics
from mechx.tasks.study import Study
from mechx.tasks.task import Task


@dataclass
class Wiring:
    """A circuit as the engine takes it: a mask on the finest graph, and one for each split MLP."""

    mask: np.ndarray
    neurons: Mapping[int, Tensor] = field(default_factory=dict)


@overload
def evaluate(
    model: Model,
    task: Task,
    circuit: Circuit,
    *,
    metric: MetricLike = ...,
    ablation: AblationName | None = ...,
    batch_size: int | None = ...,
) -> float: ...
@overload
def evaluate(
    model: Model,
    task: Task,
    circuit: Sequence[Circuit],
    *,
    metric: MetricLike = ...,
    ablation: AblationName | None = ...,
    batch_size: int | None = ...,
) -> list[float]: ...
def evaluate(
    model: Model,
    task: Task,
    circuit: Circuit | Sequence[Circuit],
    *,
    metric: MetricLike = "kl",
    ablation: AblationName | None = None,
    batch_size: int | None = None,
) -> float | list[float]:
    """The metric's mean when every other edge is ablated. Several circuits share the set-up.

    `ablation` defaults to the one that the circuit was found with.
    """
    study = Study(model, task, metric, batch_size=batch_size)
    circuits = list(circuit) if isinstance(circuit, list | tuple) else [circuit]
    wirings = [wiring_of(model, each) for each in circuits]
    values = measure_wirings(study, ablation_of(circuits, ablation), wirings)[:, 0].mean(axis=-1).tolist()
    return values if isinstance(circuit, list | tuple) else values[0]


def assess(
    model: Model,
    task: Task,
    circuit: Circuit,
    *,
    metrics: MetricLike | Sequence[MetricLike] | None = None,
    ablation: AblationName | None = None,
    batch_size: int | None = None,
) -> Circuit:
    """The circuit with its `evidence`: each metric beside the full and the empty model's.

    Give pairs that the search did not see. The metrics default to KL and the logit difference.
    """
    check_model(model)
    metrics = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
    metrics = metrics or [
        name for name in usable_metrics(task, head_of(model.hf)) if name in ("kl", "logit_diff")
    ]
    study = Study(model, task, *metrics, batch_size=batch_size)
    if len({metric.name for metric in study.metrics}) < len(metrics):
        raise MechxError("The evidence is kept by each metric's name, and two have the same. Rename one.")
    wiring, kind = wiring_of(model, circuit), ablation_of([circuit], ablation)
    values = measure_wirings(study, kind, [wiring, *extremes(circuit.graph)]).mean(axis=-1)
    by_metric = {
        metric.name: dict(zip(("circuit", "full", "empty"), values[:, index].tolist(), strict=True))
        for index, metric in enumerate(study.metrics)
    }
    return replace(
        circuit, evidence={"task": task.name, "pairs": len(task), "ablation": kind, "metrics": by_metric}
    )


def measure_wirings(
    study: Study, kind: AblationName, wirings: Sequence[Wiring], progress: bool = False
) -> np.ndarray:
    """Every metric of the study, as [wiring, metric, pair]."""
    graph = graph_of(study.model)
    values = torch.zeros(len(wirings), len(study.metrics), len(study.task), dtype=torch.float64)
    with study.running(), progress_bar("Evaluating", values[:, 0].numel(), progress) as advance:
        ablation = Ablation(study, kind, {layer for wiring in wirings for layer in wiring.neurons})
        for batch in ablation.batches(streams=engine_streams(study.network)):
            engine, rows = Engine(ablation, batch), []
            for wiring in wirings:
                if not wiring.neurons and np.array_equal(wiring.mask, graph.full):
                    final = engine.runs.clean["final", 0]
                else:
                    final = engine.run(
                        plan_for(graph, ablation, wiring.mask), engine.start(), neurons=wiring.neurons
                    ).final
                rows.append(torch.cat([measure(final) for measure in engine.runs.measures]))
                advance(len(batch))
            values[..., batch.numbers] = torch.stack(rows).to(values)
            del engine
    return check_finite(values, "the evaluation of a circuit").numpy()


def plan_for(graph: Graph, ablation: Ablation, mask: np.ndarray) -> Plan:
    """Under corrupt ablation a node that the embedding does not reach is as good as ablated."""
    coupled = ablation.study.network.coupled
    return Plan(graph, graph.prune(mask) if ablation.kind == "corrupt" and not coupled else mask, coupled)


def extremes(graph: Graph) -> list[Wiring]:
    """The full and the empty model."""
    return [Wiring(graph.finest.full), Wiring(np.zeros_like(graph.finest.full))]


def wiring_of(model: Model, circuit: object) -> Wiring:
    if not isinstance(circuit, Circuit):
        raise MechxError(
            f"Expected a Circuit, got {type(circuit).__name__}. See Circuit.from_edges and from_scores."
        )
    check_fits(model, circuit.graph, circuit.model)
    return Wiring(
        circuit.graph.refine(circuit.graph.mask(circuit.edges)), neuron_masks(model, circuit.neurons)
    )


def neuron_masks(model: Model, neurons: Mapping[str, Iterable[int]]) -> dict[int, Tensor]:
    masks = {}
    for mlp, kept in neurons.items():
        network = model.network()
        for extreme in (min(kept, default=0), max(kept, default=0)):
            layer = parse_site(f"{mlp}.n{extreme}", network).layer
        masks[layer] = torch.zeros(1, network.blocks[layer].mlp.width, device=model.device)
        masks[layer][0, list(kept)] = 1
    return masks


def ablation_of(found: Sequence[object], given: AblationName | None) -> AblationName:
    kinds = {getattr(each, "options", {}).get("ablation", "corrupt") for each in found}
    if given is None and len(kinds) != 1:
        raise MechxError(
            "Give at least one circuit and, if they were found with different ablations, ablation=."
        )
    return given or kinds.pop()
