"""Sites, edits and gradients against the plain model, its hooks and autograd."""

import copy

import pytest
import torch
import transformers
from tiny import DECODERS, ENCODERS, pretrained, snapshot, tiny_hf, tiny_model, tokenizer
from torch.testing import assert_close

import mechx

TEXTS = [
    "When Mary and John went to the store, John gave a drink to",
    "The capital of",
    "This movie was not bad at all",
]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
REAL = ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
EVERY_KIND = [
    "embed",
    "r0.pre",
    "a0.h1.q",
    "a0.h2.k",
    "a0.h3.v",
    "a0.h1.query",
    "a0.key",
    "a0.h0.value",
    "a0.pattern",
]
EVERY_KIND += ["a0.h1.pattern", "a0.h1.z", "a0.h2", "a0", "r0.mid", "m0.in", "m0", "r1.post", "logits"]


def plain(model, text):
    with torch.no_grad():
        return model.hf(torch.tensor([model.encode(text)])).logits[0]


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
@pytest.mark.parametrize("cache", [[], EVERY_KIND])
def test_a_batch_gives_the_plain_logits_of_each_text(family, cache):
    model = tiny_model(family)
    run = model.run(TEXTS, cache=cache)
    assert list(run.cache) == cache
    for row, text in enumerate(TEXTS):
        expected = plain(model, text)
        assert_close(run.logits[row, : len(expected)], expected, **CLOSE)
        assert_close(run.last_logits[row], expected[-1] if expected.ndim == 2 else expected, **CLOSE)


def parts_and_stream(model):
    layers = range(model.config.num_hidden_layers)
    heads = [f"a{i}.h{h}" for i in layers for h in range(model.config.num_attention_heads)]
    parts = ["embed", *heads, *(f"m{i}" for i in layers)]
    run = model.run(TEXTS[0], cache=parts)
    network = model.network()
    biases = [block.attention.out.bias for block in network.blocks]
    seen = []
    with network.final_norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        plain(model, TEXTS[0])
    return sum(run.cache.values()) + sum(bias.detach() for bias in biases if bias is not None), seen[0]


@pytest.mark.parametrize("family", DECODERS)
def test_parts_add_up_to_the_stream(family):
    assert_close(*parts_and_stream(tiny_model(family)), **CLOSE)


@pytest.mark.parametrize("name", REAL)
def test_real_models(name):
    model = pretrained(name)
    assert_close(*parts_and_stream(model), atol=0.05, rtol=1e-3)
    run = model.run(TEXTS, cache=["a1.h2.k"])
    for row, text in enumerate(TEXTS):
        assert_close(
            run.last_logits[row].log_softmax(-1), plain(model, text)[-1].log_softmax(-1), atol=0.02, rtol=0
        )


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_patterns_are_the_models_own(family):
    model = tiny_model(family)
    ours = model.run(TEXTS[0], cache="a1.pattern").cache["a1.pattern"]
    model.hf.set_attn_implementation("eager")
    theirs = model.hf(torch.tensor([model.encode(TEXTS[0])]), output_attentions=True).attentions[1]
    assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_the_model_is_left_as_found(family):
    hf = tiny_hf(family).train()
    next(hf.parameters()).requires_grad_(False)
    model = mechx.Model(hf, tokenizer())
    before = snapshot(model)
    first = model.run(TEXTS, cache="m0", grad=lambda run: run.last_logits[:, 1])
    with pytest.raises(ZeroDivisionError):
        model.run(TEXTS, edits={"m1": lambda x: 1 / 0})
    assert snapshot(model) == before and hf.training
    assert_close(first.last_logits, model.run(TEXTS).last_logits, **CLOSE)  # no dropout
    assert not (first.logits.requires_grad or first.cache["m0"].requires_grad)


def test_edits_match_hooks_on_the_plain_model():
    model = tiny_model("llama")
    block = model.hf.model.layers[0]

    def zero(part):
        return lambda _, args: args[0].index_fill(-1, torch.tensor(part), 0)

    def double_head_one(_, args, output):
        return torch.cat(
            [output[..., :8], block.self_attn.q_proj.forward(args[0].flip(-2))[..., 8:16], output[..., 16:]],
            -1,
        )

    cases = {
        "m0": (0.0, lambda: block.mlp.register_forward_hook(lambda *a: a[2] * 0)),
        "m0.n5": (0.0, lambda: block.mlp.down_proj.register_forward_pre_hook(zero([5]))),
        "a0.h2": (0.0, lambda: block.self_attn.o_proj.register_forward_pre_hook(zero(range(16, 24)))),
        "a0.h2.pattern": (0.0, lambda: block.self_attn.o_proj.register_forward_pre_hook(zero(range(16, 24)))),
        "a0.h1.q": (
            lambda x: x.flip(1),
            lambda: block.self_attn.q_proj.register_forward_hook(double_head_one),
        ),
    }
    for site, (edit, hook) in cases.items():
        with hook():
            expected = plain(model, TEXTS[0])
        assert not torch.allclose(expected, plain(model, TEXTS[0]), atol=1e-2)
        assert_close(model.run(TEXTS[0], edits={site: edit}).logits[0], expected, **CLOSE)


@pytest.mark.parametrize("site", [*EVERY_KIND, "m0.n3", "m1.neurons", "a1.heads"])
def test_gradients_match_finite_differences(site):
    model = mechx.Model(tiny_hf("gpt2").double(), tokenizer())
    run = model.run(TEXTS, cache=site, grad=lambda run: run.last_logits[:, 7])
    step = 1e-6 * torch.randn(run.cache[site].shape, generator=torch.Generator().manual_seed(0)).double()
    moved = model.run(TEXTS, edits={site: lambda x: x + step})
    change = (moved.last_logits - run.last_logits)[:, 7].sum()
    assert_close((run.grads[site] * step).sum(), change, rtol=1e-3, atol=1e-11)


def test_no_start_token_is_added():
    model = pretrained("gpt2")
    run = model.run("2 + 2 =")
    assert run.tokens == [["2", " +", " 2", " ="]]
    assert torch.equal(run.logits, model.run(model.tokenizer("2 + 2 =").input_ids).logits)


def test_no_attention_above_the_diagonal_in_a_long_text():
    run = pretrained(REAL[1]).run(list(range(100, 356)), cache=[f"a{i}.pattern" for i in range(6)])
    assert all(pattern.triu(1).count_nonzero() == 0 for pattern in run.cache.values())


def test_later_changes_to_the_model_are_seen():
    model = tiny_model("gpt2")
    model.run(TEXTS[0], cache="m0")
    with torch.no_grad():
        model.hf.transformer.h[0].attn.c_attn.weight.mul_(2)
    assert_close(model.run(TEXTS[0], cache="m0").logits[0], plain(model, TEXTS[0]), **CLOSE)
    model.hf.transformer.h[0].register_forward_hook(lambda *a: a[2] + torch.arange(32))
    with pytest.raises(mechx.MechxError, match="do not add up"):
        model.run(TEXTS[0], cache="m0")


def test_a_model_with_offloaded_layers(tmp_path):
    model = tiny_model("llama")
    model.hf.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    spread = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map={**places, "model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    ours, expected = (
        m.run(TEXTS, cache=["a1.h1", "a1.h0.k"]) for m in (mechx.Model(spread, tokenizer()), model)
    )
    assert_close((ours.cache, ours.last_logits), (expected.cache, expected.last_logits), **CLOSE)


def test_a_folder_loads(tmp_path):
    model = tiny_model("bert-classifier")
    model.hf.save_pretrained(tmp_path)
    with pytest.raises(mechx.MechxError, match="tokenizer"):
        mechx.Model(tmp_path).run("a")
    tokenizer().save_pretrained(tmp_path)
    assert_close(mechx.Model(tmp_path, device="cpu").run(TEXTS).logits, model.run(TEXTS).logits)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("a", {"cache": ["a1.h9"]}, "heads 0 to 3. Did you mean 'a1.h3'"),
        ("a", {"cache": ["m7"]}, "layers 0 to 1"),
        ("a", {"cache": ["a1.h2.patern"]}, "Did you mean 'a1.h2.pattern'"),
        ("a", {"edits": {"m0": lambda x: None}}, "edit at m0"),
        ("a", {"edits": {"m0": torch.zeros(5)}}, r"got shape \[5\]"),
        ("a", {"edits": {"m0": float("nan")}}, "NaN"),
        ([], {}, "Give a text"),
        (["a", ""], {}, "Text 2 has no tokens"),
        ([[1, 4000]], {}, "token ids from 0 to 399"),
        (" to" * 300, {}, "300 tokens.*at most 256"),
    ],
)
def test_bad_input_is_named(texts, options, message):
    with pytest.raises(mechx.MechxError, match=message):
        tiny_model().run(texts, **options)


def test_unsupported_models_are_refused_by_name(tmp_path):
    with pytest.raises(mechx.MechxError, match="GPT2Model is not supported"):
        mechx.Model(tiny_hf("gpt2").transformer)
    with pytest.raises(mechx.MechxError, match="Cannot load"):
        mechx.Model(tmp_path)
    with pytest.raises(mechx.MechxError, match=r"T5ForConditionalGeneration.*encoder-decoder"):
        tiny_model("t5").run("a", cache="m0")
    with pytest.raises(mechx.MechxError, match="mixture of experts"):
        tiny_model("mixtral").run("a", cache="m0.n1")
    shape = {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.HeliumConfig(
        **shape, num_key_value_heads=4, head_dim=8, intermediate_size=8, initializer_range=0.2
    )
    with pytest.raises(mechx.MechxError, match=r"Helium.*do not add up"):  # Llama's names, another rotation
        mechx.Model(transformers.HeliumForCausalLM(config), tokenizer()).run("a", cache="m0")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("filler", ["<pad>", "<|endoftext|>"])
def test_padded_ids_need_their_mask(side, filler):
    model, words = tiny_model(), copy.deepcopy(tokenizer())
    words.pad_token, words.padding_side = filler, side
    padded = words(TEXTS, padding=True, return_tensors="pt")
    assert_close(model.run(padded, cache=None).last_logits, model.run(TEXTS).last_logits)
    with pytest.raises(mechx.MechxError, match="Text 2 is padded"):
        model.run(padded.input_ids)


@pytest.mark.parametrize("ids", [[0], [[0, 5, 6], [7, 8, 9]], [[5, 0], [6, 0]], [[5, 0, 0], [6]]])
def test_start_and_end_tokens_are_not_padding(ids):
    assert mechx.Model(tiny_hf("gpt2")).run(ids).ids[0, 0] in (0, 5)
