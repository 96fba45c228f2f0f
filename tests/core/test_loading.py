"""Models that would load as something other than what the user has."""

import peft
import pytest
from safetensors.torch import load_file, save_file
from tiny import tiny_hf, tiny_model, tokenizer

import mechx
from mechx import MechxError
from mechx.features import scalarizers


@pytest.fixture
def weights(tmp_path):
    tiny_hf("gpt2").save_pretrained(tmp_path)  # without its tied output layer
    tokenizer().save_pretrained(tmp_path)
    return tmp_path / "model.safetensors"


def test_a_checkpoint_must_hold_every_weight(weights):
    mechx.Model(weights.parent)
    save_file({f"_orig_mod.{key}": value.clone() for key, value in load_file(weights).items()}, weights)
    with pytest.raises(MechxError, match=r"would be random.*_orig_mod"):
        mechx.Model(weights.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_damaged_weights_are_named(weights, name):
    whole = weights.read_bytes()
    weights.unlink()
    for content in (whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n", b""):
        weights.with_name(name).write_bytes(content)
        with pytest.raises(MechxError, match="Cannot load the model"):
            mechx.Model(weights.parent)


def test_a_tokenizer_may_be_a_path(weights):
    assert mechx.Model(tiny_hf("gpt2"), weights.parent).run("When Mary").tokens == [["When", " Mary"]]


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_learned_prompts_are_refused(config):
    tuned = peft.get_peft_model(tiny_hf("gpt2"), config(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(MechxError, match="Tuning is not supported"):
        mechx.Model(tuned, tokenizer())


def test_a_judge_needs_no_pooler_and_runs_where_the_model_does(tmp_path, monkeypatch):
    tiny_hf("bert").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    devices, load = [], scalarizers.load_model
    monkeypatch.setattr(scalarizers, "load_model", lambda *a, **k: devices.append(a[1]) or load(*a, **k))
    mechx.occlusion(tiny_model(), "When Mary", scalarizer=f"cosine:{tmp_path}", max_new_tokens=2)
    assert devices == ["cpu"]
