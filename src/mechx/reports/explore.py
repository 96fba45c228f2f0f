"""What each node of a circuit does on one example, for the explorer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechx.circuits.circuit import Circuit
from mechx.circuits.scope import check_fits
from mechx.core.batching import check_finite, wide
from mechx.core.layout import Layout
from mechx.core.model import Model, check_model
from mechx.core.network import Point, Trace
from mechx.core.sites import parse_site
from mechx.core.text import token_names
from mechx.errors import MechxError, check_count
from mechx.tasks.encoding import encode_task
from mechx.tasks.task import Task, check_is_task
from mechx.views.explorer import Explorer

SHOWN_TOKENS = 6
MOST_PATTERN_CELLS = 4096  # for each head; a long example keeps its last queries


def explore(
    model: Model, task: Task, circuit: Circuit, *, compare: Circuit | None = None, example: int = 0
) -> Explorer:
    """The explorer, with each node's attention and promoted tokens on the clean prompt of pair `example`.

    Both are the whole model's. A node promotes a token by how far that token's logit, less the mean logit,
    falls when the node's output is taken out of the final stream.
    """
    check_model(model)
    check_is_task(task)
    check_count("example", example, least=0)
    if example >= len(task):
        raise MechxError(f"There is no example {example}: the task has {len(task)} pairs, counted from 0.")
    circuits = [circuit] if compare is None else [circuit, compare]
    for each in circuits:
        if not isinstance(each, Circuit):
            raise MechxError(f"Expected a Circuit, got {type(each).__name__}.")
        check_fits(model, each.graph, each.model)
    [pair] = encode_task(model, task[example : example + 1])
    nodes = {node for each in circuits for node in each.nodes} - {"logits"}
    details = _details(model, pair.clean, pair.read, sorted(nodes))
    return Explorer(circuit, compare, token_names(model, pair.clean), details)


def _details(model: Model, ids: tuple[int, ...], read: int, nodes: list[str]) -> dict[str, dict[str, Any]]:
    network = model.network()
    sites = {node: parse_site(node, network) for node in nodes}
    first_query = -max(1, MOST_PATTERN_CELLS // len(ids))
    kept: Trace = {}

    def keep(point: Point, x: Tensor) -> Tensor:
        kept[point] = (x[:, 0, first_query:] if point[0] == "pattern" else x[..., 0, read, :]).clone()
        return x

    points = [site.point for site in sites.values()]
    points += [("pattern", layer) for kind, layer in points if kind == "head"]
    taps = {point: partial(keep, point) for point in points}
    with model.session():
        final = network.forward(network.frame([ids], Layout([ids], model.device)), taps, reads_only=False)[
            0, read
        ]
        logits = wide(network.logits(final[None]))[0]
        details = {"logits": _extremes(model, logits)}
        added = [kept[s.point] if s.index is None else kept[s.point][s.index] for s in sites.values()]
        without = wide(network.logits(final - torch.stack(added))) if added else ()
    for (node, site), remaining in zip(sites.items(), without, strict=True):
        details[node] = _extremes(model, logits - remaining)
        if site.kind == "head":
            details[node]["pattern"] = (
                (100 * wide(kept["pattern", site.layer][site.index])).round().int().tolist()
            )
    return details


def _extremes(model: Model, logits: Tensor) -> dict[str, Any]:
    centred = check_finite(logits - logits.mean(), "a node's effect on the logits")
    found = {}
    for side, sign in (("promotes", 1), ("suppresses", -1)):
        values, ids = (part.tolist() for part in (sign * centred).topk(min(SHOWN_TOKENS, len(centred) // 2)))
        names = (
            [model.hf.config.id2label[i] for i in ids] if model.kind == "classifier" else model.tokens(ids)
        )
        found[side] = [[name, round(sign * value, 4)] for name, value in zip(names, values, strict=True)]
    return found
