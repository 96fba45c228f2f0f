"""Where the model looks: raw attention, and its rollout and flow through the layers (Abnar and Zuidema 2020).

None has a sign, or depends on the class or the foil. Those are recorded so that the result can be checked.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice
from mechx.features.case import Case, open_case
from mechx.features.flow import max_flows
from mechx.features.patterns import Look, Patterns, look
from mechx.features.prompt import Prompt, Text, Units
from mechx.features.steps import Request, Runner, Steps, method
from mechx.features.targets import Answer

MOST_FLOW_WORK = 2e9  # edges, summed over all the problems solved


@method
def attention(
    model: Model,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    layers: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    combine: Literal["mean", "max"] = "mean",
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The attention that the answer's positions pay to each unit, combined over `layers` and `heads`.

    Both default to all, and −1 is the last. An encoder-decoder gives its cross-attention. `.elsewhere` is the
    weight on fixed tokens and on the answer itself. Other options are as for `occlusion`.
    """
    check_choice("way to combine", combine, ("mean", "max"))
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, one_pass=True
    )
    _check_numbers("heads", heads, model.config.num_attention_heads)

    def summarise(patterns: Patterns) -> np.ndarray:
        _check_numbers("layers", layers, len(patterns.reading))
        chosen = patterns.reading if layers is None else patterns.reading[list(layers)]
        return chosen.mean(axis=0) if combine == "mean" else chosen.max(axis=0)

    return (yield from _explain(case, summarise, heads, combine))


@method
def attention_rollout(
    model: Model,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The product over layers of ½ attention + ½ identity, read at the answer's positions.

    An encoder-decoder's mean cross-attention is rolled out through its encoder. Options are as for
    `occlusion`.
    """
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, one_pass=True
    )

    def summarise(patterns: Patterns) -> np.ndarray:
        rows, layers = _graph(patterns)
        for layer in layers[::-1]:
            rows = rows @ layer
        return rows

    return (yield from _explain(case, summarise))


@method
def attention_flow(
    model: Model,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    by_token: bool = False,
    max_new_tokens: int = 1,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """The maximum flow from the answer's positions to each token, in the graph that rollout multiplies out.

    Flows are scaled to sum to 1 over all tokens. Each token of the answer costs as much again, so without a
    target only the next one is explained. Other options are as for `occlusion`.
    """
    runner = Runner(model, batch_size, progress)
    if target is None and isinstance(model, Model):  # before the model is run for its answer
        _check_flow(model, len(Prompt.divide(model.tokenizer, text, units, fixed, None).ids), 1)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, one_pass=True
    )
    _check_flow(model, len(case.queries(case.prompt.ids)[0].ids), len(case.target.answer))

    def summarise(patterns: Patterns) -> np.ndarray:
        sources, layers = _graph(patterns)
        flows = np.array([max_flows(source, layers) for source in sources])
        return flows / flows.sum(axis=1, keepdims=True)

    return (yield from _explain(case, summarise))


def _check_flow(model: Model, length: int, reads: int) -> None:
    each = reads * model.config.num_hidden_layers / (6 if model.kind == "causal" else 1)
    if each * length**3 > MOST_FLOW_WORK:
        raise MechxError(
            f"Attention flow from {reads} answer token(s) over {length:,} tokens is too slow; the most is "
            f"{int((MOST_FLOW_WORK / each) ** (1 / 3)):,} tokens. Shorten either, or use attention_rollout."
        )


def _graph(patterns: Patterns) -> tuple[np.ndarray, np.ndarray]:
    """The step down from each answer position, [read, to], and the layers below that step."""
    layers = patterns.layers / 2
    layers += np.eye(layers.shape[1], dtype=layers.dtype) / 2
    if patterns.outputs is None:
        return patterns.reading.mean(axis=0), layers
    return layers[-1, patterns.outputs], layers[:-1]


def _explain(
    case: Case,
    summarise: Callable[[Patterns], np.ndarray],
    heads: Sequence[int] | None = None,
    combine: str = "mean",
) -> Steps[Scores]:
    query = case.queries(case.prompt.ids)[0]
    query = query._replace(positions=query.positions[: len(case.target.answer)], picks=case.target.answer)
    ((rows, picks),) = yield Request(look, case.runner, [Look(query, summarise, heads, combine)])
    case.calls += 1
    case.settle(picks)
    per_token = (rows if case.by_token else rows.mean(axis=0, keepdims=True)).T.astype(float)
    values = case.prompt.shares @ per_token[case.places(query)]
    elsewhere = float(np.mean(per_token.sum(axis=0) - values.sum(axis=0)))
    return case.scores(values, elsewhere=elsewhere, signed=False)


def _check_numbers(what: str, given: Sequence[int] | None, count: int) -> None:
    if given is None:
        return
    if not isinstance(given, Sequence) or not given or not all(n in range(-count, count) for n in given):
        raise MechxError(
            f"{what} must be a list of numbers from 0 to {count - 1}, or −1 for the last; got {given!r}."
        )
