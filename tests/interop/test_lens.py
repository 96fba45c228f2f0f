"""Against TransformerLens itself, where the `lens` extra is installed."""

from contextlib import suppress
from functools import cache

import pytest
import torch
from tiny import tiny_hf, tiny_model, tokenizer

import mechx
from mechx.core.bridge import hooks_of

IDS = torch.tensor([[5, 17, 200, 33, 8, 90, 41], [9, 9, 310, 4, 77, 12, 6]])
FAMILIES = ["gpt2", "neox", "neox-serial", "llama", "qwen3", "gemma2", "olmo2", "phi", "opt", "bloom"]


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    bridges = pytest.importorskip("transformer_lens.model_bridge")

    @cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_hf(family).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        return str(folder)

    return lambda family: bridges.TransformerBridge.boot_transformers(saved(family), device="cpu")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_hook_name_gives_the_tensor_that_transformer_lens_gives(boot, family):
    bridge = boot(family)
    model = mechx.Model(bridge)
    for switch in (bridge.set_use_attn_result, bridge.set_use_split_qkv_input, bridge.set_use_hook_mlp_in):
        with suppress(NotImplementedError):  # it lacks these hooks in some families
            switch(True)
    logits, theirs = bridge.run_with_cache(IDS)
    names = [f"blocks.{layer}.{hook}" for layer in (0, 1) for hook in hooks_of(model.network())]
    run = model.run(IDS, cache=names)
    torch.testing.assert_close(run.logits, logits, atol=1e-4, rtol=1e-4)
    shared = [name for name in names if name in theirs.cache_dict]
    assert len(shared) >= 16
    close = {
        n: run.cache[n].shape == theirs[n].shape and torch.allclose(run.cache[n], theirs[n], atol=1e-4)
        for n in shared
    }
    assert [name for name in shared if not close[name]] == []


def test_an_edit_by_hook_name_equals_their_hook_and_leaves_the_bridge_alone(boot):
    bridge, name = boot("gpt2"), "blocks.0.attn.hook_z"
    before = bridge(IDS)
    ours = mechx.Model(bridge).run(IDS, edits={name: lambda z: z.flip(2)}).logits
    theirs = bridge.run_with_hooks(IDS, fwd_hooks=[(name, lambda z, hook: z.flip(2))])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours, before, atol=1e-2) and torch.equal(bridge(IDS), before)
    assert mechx.Model(bridge).encode("When Mary") == tokenizer()("When Mary")["input_ids"]


def test_our_cache_works_as_theirs(boot):
    bridge = boot("gpt2")
    run = mechx.Model(bridge).run(IDS, cache=["r0.pre", "r1.pre", "r1.post", "a0.z", "a1.z", "a1.pattern"])
    ours, theirs = mechx.to_activation_cache(run), bridge.run_with_cache(IDS)[1]
    for read in (
        lambda c: c["pattern", -1],
        lambda c: c.accumulated_resid(),
        lambda c: c.stack_head_results(),
    ):
        torch.testing.assert_close(read(ours), read(theirs), atol=1e-4, rtol=1e-4)
    with pytest.raises(mechx.MechxError, match="Cache whole layers"):
        mechx.to_activation_cache(run.model.run(IDS, cache="a0.h1"))


def test_a_bridge_that_computes_something_else_is_refused(boot):
    bridge = boot("gpt2")
    bridge.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(mechx.MechxError, match="compatibility mode"):
        mechx.Model(bridge)


def test_hook_names_need_no_transformer_lens():
    model = tiny_model("llama")
    run = model.run(IDS, cache=["blocks.1.hook_mlp_out", "m1"])
    assert torch.equal(*run.cache.values())
    for name in ("blocks.0.attn.hook_q", "blocks.0.attn.hook_v", "hook_embed"):  # they differ from our sites
        with pytest.raises(mechx.MechxError, match="Unknown hook"):
            model.run(IDS, cache=name)
    with pytest.raises(mechx.MechxError, match="layers 0 to 1"):
        model.run(IDS, cache="blocks.7.hook_resid_pre")
