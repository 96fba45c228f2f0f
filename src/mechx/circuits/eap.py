"""Edge attribution patching: every edge's effect to first order, from a few backward passes."""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from mechx.circuits.ablation import Ablation, AblationName
from mechx.circuits.engine import Engine
from mechx.circuits.graph import Graph
from mechx.circuits.plan import Stage, stages_of
from mechx.circuits.scope import SearchGranularity, search_graph
from mechx.core.batching import check_finite, wide
from mechx.core.kernels import linear
from mechx.core.model import Model
from mechx.core.network import VECTORS, Trace
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count
from mechx.progress import progress_bar
from mechx.tasks.gradients import AUTOGRAD_STREAMS, gradients_at
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Study
from mechx.tasks.task import Task

CPU_HEADS_AT_ONCE = 4  # their inputs stay in the processor's cache


def eap(
    model: Model,
    task: Task,
    *,
    metric: MetricLike = "logit_diff",
    steps: int = 5,
    ablation: AblationName = "corrupt",
    granularity: SearchGranularity = "qkv",
    nodes: bool = False,
    mlps: int = 3,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """A score for every edge, or with `nodes` for every node. One step is plain EAP; more are EAP-IG.

    granularity="neuron" scores nodes, with the `mlps` MLPs that score highest split into their neurons.
    """
    check_count("steps", steps)
    check_count("mlps", mlps)
    study = Study(model, task, metric, batch_size=batch_size)
    if study.metric.is_kl and steps == 1:
        raise MechxError(
            "KL has no gradient on the clean run, so one step would score every edge 0. Use steps=5."
        )
    graph, split = search_graph(study, granularity)
    with study.running():
        finest, neurons = attribute(Ablation(study, ablation, split), graph.finest, steps, progress)
    matrix, nodes = graph.coarsen(finest), nodes or bool(split)
    if nodes:
        by_node = dict(zip(graph.senders[1:], matrix.sum(axis=0)[1:], strict=True))
        for layer in sorted(sorted(split, key=lambda layer: -abs(by_node[f"m{layer}"]))[:mlps]):
            del by_node[f"m{layer}"]
            by_node |= {f"m{layer}.n{index}": value for index, value in enumerate(neurons[layer])}
        labels, values = list(by_node), np.array(list(by_node.values()))
    else:
        labels, values = graph.edges, matrix[graph.full]
    options = {"task": task.name, "pairs": len(task), "metric": study.metric.name, "steps": steps}
    options |= {"ablation": ablation, "granularity": granularity, "nodes": nodes}
    return Scores(
        values, labels, "eap" if steps == 1 else "eap-ig", model.name, options, info={"graph": asdict(graph)}
    )


def attribute(
    ablation: Ablation, graph: Graph, steps: int, progress: bool
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Scores on the finest graph as [receiver, sender], and of the neurons that the ablation splits."""
    study, network = ablation.study, ablation.study.network
    edges = wide(torch.zeros(graph.full.shape, dtype=study.model.dtype, device=network.device))
    neurons = {layer: edges.new_zeros(network.blocks[layer].mlp.width) for layer in ablation.split}
    with progress_bar("EAP", len(study.task), progress) as advance:
        for batch in ablation.batches(streams=graph.heads + AUTOGRAD_STREAMS):
            _add_batch(
                Engine(ablation, batch, clean=ablation.outputs), ablation, graph, steps, edges, neurons
            )
            advance(len(batch))

    def mean(total: Tensor) -> np.ndarray:
        return check_finite(total, "the gradients of EAP").cpu().double().numpy() / (steps * len(study.task))

    return mean(edges), {layer: mean(total) for layer, total in neurons.items()}


def _add_batch(
    engine: Engine, ablation: Ablation, graph: Graph, steps: int, edges: Tensor, neurons: dict[int, Tensor]
) -> None:
    points = [*engine.network.every("resid_pre", *VECTORS, "mlp_in"), *ablation.outputs]
    for step in range(steps):
        cleanness = 1.0 if steps == 1 else step / steps
        values, gradients = gradients_at(engine.runs, engine.ablated["embed", 0], cleanness, points)
        if step == 0:
            clean = values if steps == 1 else engine.runs.clean
            differences = _all_differences(engine, graph, clean)
        for stage in stages_of(graph):
            heard, reach = _input_gradients(engine, stage, values, gradients), graph.reach[stage.receivers[0]]
            rows = slice(stage.receivers.start, stage.receivers.stop)
            edges[rows, :reach] += linear(differences[:reach, : heard.shape[1]], heard).T
        for layer, total in neurons.items():
            gradient = gradients["neuron", layer]
            gap = wide(clean["neuron", layer]) - engine.ablated["neuron", layer][:, : gradient.shape[1]]
            total += (gap * gradient).sum(dim=(0, 1))
        del values, gradients


def _all_differences(engine: Engine, graph: Graph, clean: Trace) -> Tensor:
    """[sender, token × width]. Tokens that a sender was not run at are never read."""
    embedding = engine.start().differences[0]
    differences = embedding.new_empty(len(graph.senders), embedding.numel())
    differences[0] = embedding.flatten()
    for stage in stages_of(graph)[:-1]:
        own = engine.differences(clean, stage).flatten(1)
        differences[stage.senders.start : stage.senders.stop, : own.shape[1]] = own
    return differences


def _input_gradients(engine: Engine, stage: Stage, values: Trace, gradients: Trace) -> Tensor:
    """At the input of each of a stage's receivers, before its norm, as [receiver, token × width]."""
    if stage.kind != "attention":
        return wide(gradients[("final", 0) if stage.kind == "logits" else ("mlp_in", stage.layer)]).flatten(1)
    attention, stream = engine.network.blocks[stage.layer].attention, values["resid_pre", stage.layer]
    heard = wide(stream[:0]).new_empty(len(VECTORS), attention.heads, stream.numel())
    at_once = CPU_HEADS_AT_ONCE if stream.is_cpu else attention.heads
    for kind, name in enumerate(VECTORS):
        for first in range(0, attention.heads, at_once):
            heads = range(first, min(first + at_once, attention.heads))
            inputs = stream.expand(len(heads), -1, -1, -1).contiguous().requires_grad_()
            with torch.enable_grad():
                vectors = attention.project(kind, inputs, heads, engine.frame.positions[stage.layer])
            (gradient,) = torch.autograd.grad(
                vectors, inputs, gradients[name, stage.layer][first : heads.stop]
            )
            heard[kind, first : heads.stop] = gradient.flatten(1)
    return heard.flatten(0, 1)
