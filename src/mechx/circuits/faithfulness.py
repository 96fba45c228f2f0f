"""Evidence by intervention: how much circuits of each size keep, and what each edge is needed for."""

from dataclasses import asdict, replace

import numpy as np
import torch

from mechx.circuits import selection
from mechx.circuits.ablation import Ablation, AblationName
from mechx.circuits.circuit import Circuit
from mechx.circuits.engine import Engine, engine_streams
from mechx.circuits.evaluation import (
    Wiring,
    ablation_of,
    extremes,
    measure_wirings,
    neuron_masks,
    wiring_of,
)
from mechx.circuits.graph import members
from mechx.circuits.plan import Plan
from mechx.circuits.scope import check_fits
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count
from mechx.progress import progress_bar
from mechx.tasks.metrics import MetricLike
from mechx.tasks.study import Study
from mechx.tasks.tally import Tally
from mechx.tasks.task import Task

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def faithfulness(
    model: Model,
    task: Task,
    scores: Scores,
    *,
    metric: MetricLike = "logit_diff",
    ablation: AblationName | None = None,
    random_orders: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """(circuit − empty) / (full − empty) for the top share of the scored edges or nodes, and for random ones.

    `.cpr` is the area under the curve by signed score, where more is better. `.cmd` is the area between
    1 and the curve by magnitude, where less is better.
    """
    check_count("random_orders", random_orders)
    check_count("seed", seed, least=0)
    graph = selection.graph_of_scores(scores)
    study = Study(model, task, metric, batch_size=batch_size)
    check_fits(model, graph, scores.model)
    rng, kind = np.random.default_rng(seed), ablation_of([scores], ablation)
    orders: list[tuple[Scores, selection.Ranking]] = [(scores, "value"), (scores, "magnitude")]
    orders += [(replace(scores, values=rng.random(len(scores))), "value") for _ in range(random_orders)]
    wirings = extremes(graph)
    for order, by in orders:
        for share in SHARES:
            mask, _, neurons = selection.choose(order, int(share * len(scores)), by)
            wirings.append(Wiring(graph.refine(graph.prune(mask)), neuron_masks(model, neurons)))
    full, empty, *values = measure_wirings(study, kind, wirings, progress)[:, 0].mean(axis=-1)
    if abs(full - empty) < 1e-4:
        raise MechxError(
            f"{study.metric.name} is the same with all edges and none, so there is nothing to keep."
        )
    signed, absolute, *random = ((np.array(values) - empty) / (full - empty)).reshape(len(orders), -1)
    return Scores(
        np.stack([signed, absolute, np.mean(random, axis=0)], axis=1),
        [f"{100 * share:g}%" for share in SHARES],
        "faithfulness",
        model.name,
        {
            "task": task.name,
            "pairs": len(task),
            "metric": study.metric.name,
            "ablation": kind,
            "scores": scores.method,
            "random_orders": random_orders,
        },
        seed,
        axes=[["by signed score", "by magnitude", "random"]],
        cell="{} {}",
        view="curve",
        info={
            "cpr": float(np.trapezoid(signed, SHARES)),
            "cmd": float(np.trapezoid(np.abs(1 - absolute), SHARES)),
            "x": [100 * share for share in SHARES],
            "x_label": f"% of the {'nodes' if scores.options.get('nodes') else 'edges'} kept",
            "y_label": f"share of {study.metric.name} kept",
            "log_x": True,
        },
    )


def necessity(
    model: Model,
    task: Task,
    circuit: Circuit,
    *,
    metric: MetricLike = "kl",
    ablation: AblationName | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """For each edge, how much worse the circuit does without it alone."""
    study = Study(model, task, metric, batch_size=batch_size)
    wiring, graph, kind = wiring_of(model, circuit), circuit.graph, ablation_of([circuit], ablation)
    receivers, senders = map(members, graph.groups)
    plan, tally = Plan(graph.finest, wiring.mask, study.network.coupled), Tally()
    stage_of = {receiver: stage for stage in plan.stages for receiver in stage.receivers}
    edges = [graph.locate(edge) for edge in circuit.edges]
    with study.running(), progress_bar("Necessity", len(edges) * len(task), progress) as advance:
        ablated = Ablation(study, kind, wiring.neurons)
        for batch in ablated.batches(engine_streams(study.network)):
            engine = Engine(ablated, batch)
            state = engine.start()
            state.adopt(engine.run(plan, state, neurons=wiring.neurons), 0)
            whole = engine.runs.measure(state.final)
            without = whole.repeat(len(edges), 1)
            for receiver in {receiver for receiver, _ in edges if plan.input_need[receivers[receiver]].any()}:
                rows, into = receivers[receiver], [i for i, edge in enumerate(edges) if edge[0] == receiver]
                tokens = engine.tokens_for[plan.input_need[rows].max()]
                heard = engine.hear(
                    stage_of[rows[0]], (state.differences[s] for s in plan.sources[rows[0]]), tokens
                )
                at_once = engine.variants_at_once(tokens)
                for some in (into[start : start + at_once] for start in range(0, len(into), at_once)):
                    lost = [[state.differences[s][0, :tokens] for s in senders[edges[i][1]]] for i in some]
                    inputs = dict.fromkeys(
                        rows, heard - torch.stack([torch.stack(x).sum(dim=0) for x in lost])
                    )
                    without[some] = engine.runs.measure(
                        engine.run(plan, state, inputs, neurons=wiring.neurons).final
                    )
                advance(len(into) * len(batch))
            tally.add(study.metric.sign * (whole - without))
            del engine, state
    return tally.scores(
        study, "necessity", [list(circuit.edges)], {"ablation": kind}, info={"graph": asdict(graph)}
    )
