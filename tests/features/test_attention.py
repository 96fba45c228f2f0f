from functools import reduce

import networkx
import numpy as np
import pytest
import torch
from tiny import DECODERS, ENCODERS, pretrained, tiny_model

import mechx
from mechx import MechxError
from mechx.features.flow import max_flows

TEXT = "When Mary and John went to the store"


def plain_weights(family, text, **inputs):
    """transformers' own output, from a model of its own since asking leaves hooks behind."""
    model = tiny_model(family)
    model.hf.set_attn_implementation("eager")
    if family == "t5":
        model = mechx.Model(type(model.hf)(model.hf.config).eval(), model.tokenizer)
        model.hf.load_state_dict(tiny_model(family).hf.state_dict())
    with torch.no_grad():
        return model.hf(torch.tensor([model.encode(text)]), output_attentions=True, **inputs)


def mixed(weights):
    return [(layer[0].mean(dim=0).numpy() + np.eye(layer.shape[-1])) / 2 for layer in weights]


def networkx_flows(source, layers):
    graph = networkx.DiGraph()
    graph.add_edges_from(("source", (len(layers), i), {"capacity": float(c)}) for i, c in enumerate(source))
    for level, layer in enumerate(layers):
        graph.add_edges_from(
            ((level + 1, i), (level, j), {"capacity": float(c)}) for (i, j), c in np.ndenumerate(layer)
        )
    return np.array([networkx.maximum_flow_value(graph, "source", (0, j)) for j in range(len(source))])


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_raw_rollout_and_flow_equal_their_definitions(family):
    model = tiny_model(family)
    text = "[MASK]" + TEXT if model.kind == "masked" else TEXT
    weights, shown = plain_weights(family, text).attentions, slice(model.kind == "masked", None)
    row, layers = -1 if model.kind == "causal" else 0, mixed(weights)
    options = {"units": "token", "max_new_tokens": 1}
    assert mechx.attention(model, text, **options).values == pytest.approx(
        torch.cat(weights)[:, :, row, shown].mean(dim=(0, 1)), abs=1e-5
    )
    assert mechx.attention(model, text, layers=[-1], heads=[0, 2], combine="max", **options).values == (
        pytest.approx(weights[-1][0, [0, 2], row, shown].amax(dim=0), abs=1e-5)
    )
    rolled = mechx.attention_rollout(model, text, **options)
    assert rolled.values == pytest.approx(reduce(np.matmul, layers[::-1])[row, shown], abs=1e-5)
    assert rolled.values.sum() + rolled.elsewhere == pytest.approx(1, abs=1e-5)
    flows = networkx_flows(layers[-1][row], layers[:-1])
    assert mechx.attention_flow(model, text, **options).values == pytest.approx(
        (flows / flows.sum())[shown], abs=1e-5
    )


def test_each_answer_token_has_its_own_row():
    scores = mechx.attention(tiny_model(), TEXT, target=" at all,", units="token", by_token=True)
    weights = torch.cat(plain_weights("gpt2", TEXT + " at all").attentions).mean(dim=(0, 1))
    assert scores.values == pytest.approx(weights[-3:, : len(scores)].T.numpy(), abs=1e-5)


def test_an_encoder_decoder_starts_from_its_cross_attention():
    output = plain_weights("t5", TEXT, decoder_input_ids=torch.tensor([[1, 300]]))
    cross, layers = (
        torch.cat(output.cross_attentions).mean(dim=(0, 1)).numpy(),
        mixed(output.encoder_attentions),
    )
    model, options = tiny_model("t5"), {"target": [300, 7], "units": "token", "by_token": True}
    assert mechx.attention(model, TEXT, **options).values == pytest.approx(cross.T, abs=1e-5)
    assert mechx.attention_rollout(model, TEXT, **options).values == pytest.approx(
        (cross @ layers[1] @ layers[0]).T, abs=1e-5
    )
    flows = networkx_flows(cross[1], layers)
    assert mechx.attention_flow(model, TEXT, **options).values[:, 1] == pytest.approx(
        flows / flows.sum(), abs=1e-5
    )


@pytest.mark.parametrize("seed", range(12))
def test_max_flow_equals_networkx_on_random_graphs(seed):
    random = np.random.default_rng(seed)
    layers = random.random((seed % 6 + 1, 7, 7)) ** 6 + 1e-3 * np.eye(7)
    layers = np.tril(layers) if seed >= 6 else layers
    layers /= layers.sum(axis=2, keepdims=True)
    assert max_flows(layers[-1, 5], layers[:-1]) == pytest.approx(
        networkx_flows(layers[-1, 5], layers[:-1]), abs=1e-7
    )


def test_no_attention_reaches_later_tokens():
    from mechx.features.forward import Query
    from mechx.features.patterns import Look, look
    from mechx.features.steps import Runner

    model = pretrained("EleutherAI/pythia-70m")
    ids = tuple(model.encode("The rain in Spain stays mainly in the plain, they say. " * 20)[:256])
    ((layers, _),) = look(Runner(model), [Look(Query(ids, (255,), (0,)), lambda patterns: patterns.layers)])
    assert layers.shape == (6, 256, 256) and not np.triu(layers, 1).any()


def test_what_is_too_long_or_unknown_is_refused():
    with pytest.raises(MechxError, match=r"over 1,001 tokens.*attention_rollout"):
        mechx.attention_flow(pretrained("gpt2"), " word" * 1000, target=" a word")
    with pytest.raises(MechxError, match="20,000 tokens take 22 GB"):
        mechx.attention(tiny_model("llama", max_position_embeddings=2**15), " Mary" * 20_000, target=" at")
    for options in ({"layers": [2]}, {"heads": [4]}, {"heads": []}, {"layers": 1}):
        with pytest.raises(MechxError, match="must be a list of numbers from 0"):
            mechx.attention(tiny_model(), TEXT, target=" at", **options)
