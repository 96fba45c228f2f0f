"""Faults known from other libraries, where no method's own tests cover them."""

import re
from importlib.metadata import distribution, requires

import pytest
from tiny import tiny_hf, tiny_model, tiny_task, tokenizer
from training_oracle import TEXTS

import mechx


@pytest.mark.parametrize("method", [mechx.eap, mechx.attribution_patch, mechx.direct_attribution])
def test_half_precision_sums_are_kept_wide(method):
    """bf16 has eight bits, so its own sum of thirty equal terms would be far off."""
    model, [pair] = mechx.Model(tiny_hf("llama", num_hidden_layers=1).bfloat16(), tokenizer()), tiny_task(1)
    options = {"steps": 1} if method is mechx.eap else {}
    once, often = (method(model, mechx.Task([pair] * n), batch_size=1, **options).values for n in (1, 30))
    assert often == pytest.approx(once, rel=1e-4, abs=1e-7)


def test_a_run_holds_no_autograd_graph():
    run = tiny_model().run(TEXTS[:2], ["m0", "a1.h0.k", "logits"], grad=lambda run: run.last_logits[:, 0])
    assert not any(x.requires_grad for x in (run.logits, *run.cache.values(), *run.grads.values()))


def test_no_saved_page_fetches_anything(tmp_path):
    model, task = tiny_model(), tiny_task()
    heads, words = mechx.patch(model, task), mechx.occlusion(model, "Mary and John", target=" to")
    results = [
        heads,
        words,
        mechx.influence(model, TEXTS[0], TEXTS, method="dot"),
        mechx.verbatim(TEXTS[0], TEXTS),
        mechx.explore(model, task, mechx.Circuit.from_scores(mechx.eap(model, task), edges=20)),
        mechx.report(model, "Mary and John", target=" to", corrupt="Tom and John"),
    ]
    outside = r"""(?:\bsrc=|href=|url\()(?!["']?(?:data:|#))|@import|\bfetch\(|\bimport\("""
    for result in results:
        result.save(tmp_path / "page.html")
        assert not re.findall(f".{{0,30}}(?:{outside}).{{0,30}}", (tmp_path / "page.html").read_text("utf-8"))


def test_no_dependency_was_compiled_at_install():
    """A wheel that pip compiles here gets a plain `linux` tag, which no published one may have."""
    for name in (re.match(r"[\w.-]+", line)[0] for line in requires("mechx") if "extra ==" not in line):
        found = distribution(name)
        if (found.read_text("INSTALLER") or "").strip() in ("pip", "uv"):
            assert "-linux_" not in found.read_text("WHEEL"), name
