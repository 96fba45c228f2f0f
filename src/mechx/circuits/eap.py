"""Edge attribution patching: every edge's effect to first order, from a few backward passes."""

from collections.abc import Sequence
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
from mechx.core.kernels import large_zeros, linear
from mechx.core.model import Model
from mechx.core.network import PROJECTED, Trace
from mechx.core.pullback import Pullback, Shared
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count
from mechx.progress import progress_bar
from mechx.tasks.gradients import AUTOGRAD_STREAMS, gradients_at
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Study
from mechx.tasks.task import Task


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
    options |= {"mlps": mlps} if split else {}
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
    stream = edges.new_empty(network.config.hidden_size, dtype=study.model.dtype)
    pullbacks = [Pullback(block.attention, stream) for block in network.blocks]
    with progress_bar("EAP", len(study.task), progress) as advance:
        for batch in ablation.batches(streams=graph.heads + AUTOGRAD_STREAMS):
            engine = Engine(ablation, batch, clean=ablation.outputs)
            _add_batch(engine, ablation, graph, steps, pullbacks, edges, neurons)
            del engine
            advance(len(batch))

    def mean(total: Tensor) -> np.ndarray:
        return check_finite(total, "the gradients of EAP").cpu().double().numpy() / (steps * len(study.task))

    return mean(edges) * graph.full, {layer: mean(total) for layer, total in neurons.items()}


def _add_batch(
    engine: Engine,
    ablation: Ablation,
    graph: Graph,
    steps: int,
    pullbacks: Sequence[Pullback],
    edges: Tensor,
    neurons: dict[int, Tensor],
) -> None:
    """A score is linear in the gradient, so the steps' are summed first, and meet the senders once."""
    network, tokens = engine.network, engine.batch.layout.moving
    points = [*network.every("resid_pre", *PROJECTED, "mlp_in"), *ablation.outputs]
    *stages, logits = stages_of(graph)
    attention, singles = stages[::2], [*stages[1::2], logits]
    at_singles = large_zeros(edges, len(singles), tokens, network.config.hidden_size)
    at_heads = [edges.new_zeros(()) for _ in attention]
    for step in range(steps):
        cleanness = 1.0 if steps == 1 else step / steps
        values, gradients = gradients_at(engine.runs, engine.ablated["embed", 0], cleanness, points)
        if step == 0:
            clean = values if steps == 1 else engine.runs.clean
            differences = _all_differences(engine, graph, clean)
        for total, point in zip(at_singles, [*network.every("mlp_in"), ("final", 0)], strict=True):
            total[: gradients[point].shape[1]] += gradients[point][0]
        shared = []
        for layer, (stage, pullback) in enumerate(zip(attention, pullbacks, strict=True)):
            tapped = ([trace[kind, layer][:, 0] for kind in PROJECTED] for trace in (values, gradients))
            own, terms = pullback.factors(values["resid_pre", layer][0], *tapped)
            at_heads[layer] = own.add_(at_heads[layer])
            shared += [(stage, term) for term in terms]
        _subtract_shared(edges, differences, shared)
        for layer, total in neurons.items():
            gradient = gradients["neuron", layer]
            gap = wide(clean["neuron", layer]) - engine.ablated["neuron", layer][:, : gradient.shape[1]]
            total += (gap * gradient).sum(dim=(0, 1))
        del values, gradients
    differences = differences.flatten(1)
    edges[[stage.receivers[0] for stage in singles]] += linear(at_singles.flatten(1), differences)
    heard = large_zeros(edges, len(attention[0].receivers), *at_singles.shape[1:])
    for stage, pullback, own in zip(attention, pullbacks, at_heads, strict=True):
        torch.bmm(own, pullback.weights(), out=heard)
        earlier = differences[: stage.senders.start]
        _block(edges, stage).add_(linear(earlier, heard.flatten(1)).T)


def _all_differences(engine: Engine, graph: Graph, clean: Trace) -> Tensor:
    """[sender, token, width], and zero at tokens that a sender was not run at."""
    embedding = engine.start().differences[0]
    differences = large_zeros(embedding, len(graph.senders), *embedding.shape[1:])
    differences[:1] = embedding
    for stage in stages_of(graph)[:-1]:
        own = engine.differences(clean, stage)[:, 0]
        differences[stage.senders.start : stage.senders.stop, : own.shape[1]] = own
    return differences


def _subtract_shared(edges: Tensor, differences: Tensor, shared: Sequence[tuple[Stage, Shared]]) -> None:
    if shared:
        directions = torch.stack([term.direction for _, term in shared], dim=1)
        overlaps = directions @ differences.permute(1, 2, 0)  # [token, direction, sender]
        for (stage, term), overlap in zip(shared, overlaps.unbind(1), strict=True):
            _block(edges, stage).sub_(term.amounts @ overlap[:, : stage.senders.start])


def _block(edges: Tensor, stage: Stage) -> Tensor:
    """The edges into a layer's heads."""
    return edges[stage.receivers.start : stage.receivers.stop, : stage.senders.start]
