"""A small call to every public method that runs a model, each giving numbers to compare between devices."""

import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from tiny import tiny_hf, tiny_task, tokenizer
from training_oracle import records

import mechx

TASK, TEXT = tiny_task(uneven=True), "When Mary and John went to"


@cache
def chat_tokenizer():
    words = copy.deepcopy(tokenizer())
    words.chat_template = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    return words


@cache
def plain(family):
    return mechx.Model(tiny_hf(family), chat_tokenizer())


@cache
def edge_scores(family):
    return mechx.eap(plain(family), TASK, granularity="head")


@dataclass
class Calls:
    """Choices that rounding could tip, such as a circuit to measure, are made on the plain model."""

    family: str
    model: mechx.Model
    folder: Path
    parameters: str = "blocks"

    def __call__(self, name):
        found = getattr(self, name)()
        parts = found if isinstance(found, tuple) else [found]
        return [np.ravel(part.values if isinstance(part, mechx.Scores) else part) for part in parts]

    @property
    def _circuit(self):
        return mechx.Circuit.from_scores(edge_scores(self.family), edges=20)

    def _on_task(self, method, *args, **options):
        return method(self.model, TASK, *args, **options)

    def _on_text(self, method, text=TEXT, **options):
        target, foil = (1, 0) if self.model.kind == "classifier" else (" Mary", " John")
        text += " [MASK]" * (self.model.kind == "masked")
        return method(self.model, text, target=target, foil=foil, **options)

    def _words(self):
        return Calls(self.family, plain(self.family), self.folder).occlusion()

    def _loss(self, circuit):
        """KL as a step from 1, since a search may keep other edges that do as well."""
        return 1 + mechx.evaluate(plain(self.family), TASK, circuit)

    def _influence(self, **options):
        corpus, options = records(self.model), {"parameters": self.parameters, "highlight": 1, **options}
        return mechx.influence(self.model, corpus[0], corpus, **options)

    def run(self):
        texts = [pair.clean for pair in TASK]
        if self.model.kind == "seq2seq":
            return self.model.run(texts).last_logits.tolist()
        edits = {"m0": lambda x: x / 2, "a1.h1": 0.0}
        run = self.model.run(texts, ["a1.h0.k"], edits, lambda run: run.last_logits[:, 1])
        return tuple(x.tolist() for x in (run.last_logits, *run.cache.values(), *run.grads.values()))

    def check_task(self):
        return list(self._on_task(mechx.check_task).clean.values())

    def patch(self):
        return self._on_task(mechx.patch), self._on_task(mechx.patch, "mlp", by_position=True, metric="kl")

    def attribution_patch(self):
        return self._on_task(mechx.attribution_patch, "neuron", steps=2)

    def path_patch(self):
        return self._on_task(mechx.path_patch), self._on_task(mechx.path_patch, receivers=["a1.h0.v", "m1"])

    def logit_lens(self):
        return self._on_task(mechx.logit_lens), mechx.logit_lens(self.model, TEXT, target=" Mary")

    def direct_attribution(self):
        return self._on_task(mechx.direct_attribution)

    def eap(self):
        def own(logits, pairs):
            return logits[:, 5]

        return self._on_task(mechx.eap, steps=2), self._on_task(mechx.eap, steps=1, metric=own, nodes=True)

    def acdc(self):
        options = {"granularity": "neuron", "neuron_threshold": 1e-3, "checkpoint": self.folder / "acdc.json"}
        with patch("mechx.circuits.screening.SAMPLE", 100):  # screens, as on a real vocabulary
            return self._loss(self._on_task(mechx.acdc, threshold=0.02, **options))

    def discover(self):
        return self._loss(self._on_task(mechx.discover, edges=60, steps=3, granularity="neuron", neurons=40))

    def evaluate(self):
        return [self._on_task(mechx.evaluate, self._circuit, ablation=a) for a in ("corrupt", "mean", "zero")]

    def assess(self):
        metrics = self._on_task(mechx.assess, self._circuit).evidence["metrics"]
        return [at["circuit"] for at in metrics.values()]

    def necessity(self):
        return self._on_task(mechx.necessity, self._circuit, metric="logit_diff")

    def faithfulness(self):
        return self._on_task(mechx.faithfulness, edge_scores(self.family), metric="kl")

    def explore(self):
        details = self._on_task(mechx.explore, self._circuit).details
        return [node["promotes"][0][1] for node in details.values()]

    def occlusion(self):
        return self._on_text(mechx.occlusion)

    def shap(self):
        return self._on_text(mechx.shap, f"{TEXT} the store")  # enough tokens to skip the last layers' rest

    def lime(self):
        return self._on_text(mechx.lime, budget=40)

    def multilevel(self):
        return self._on_text(mechx.multilevel)

    def saliency(self):
        return self._on_text(mechx.saliency)

    def gradient_x_input(self):
        return self._on_text(mechx.gradient_x_input)

    def integrated_gradients(self):
        text = f"{TEXT} the store, John gave a"  # with a prefix that is run once
        return self._on_text(mechx.integrated_gradients, text, units=["gave", "a"], tolerance=0.05)

    def attention(self):
        return self._on_text(mechx.attention, heads=[0, 2])

    def attention_rollout(self):
        return self._on_text(mechx.attention_rollout)

    def attention_flow(self):
        return self._on_text(mechx.attention_flow)

    def deletion_curve(self):
        return mechx.deletion_curve(self.model, self._words(), random_orders=2)

    def insertion_curve(self):
        return mechx.insertion_curve(self.model, self._words(), random_orders=2)

    def explain_all(self):
        return tuple(
            mechx.explain_all(self.model, [TEXT, "Tom gave a"], method="occlusion", max_new_tokens=2)
        )

    def compare_methods(self):
        methods = ["occlusion", "saliency"]
        return mechx.compare_methods(self.model, [TEXT, "Tom gave a"], methods=methods, max_new_tokens=1)

    def check_self_explanation(self):
        with patch("mechx.features.self_report.listed_words", lambda reply: ["mary"]):  # its reply is noise
            return self._on_text(mechx.check_self_explanation, words=1, question="Why?", max_new_tokens=1)

    def influence(self):
        tracin = self._influence(method="tracin", checkpoints=[self.model.hf], learning_rates=[0.1])
        return self._influence(by_layer=True), self._influence(method="cosine", parameters="*.0.*"), tracin

    def check_influence(self):
        return mechx.check_influence(self.model, self._influence(fisher="empirical"), examples=1).values[:1]

    def GradientIndex(self):
        corpus, options = records(self.model), {"size": 700, "parameters": self.parameters}
        index = mechx.GradientIndex.build(self.model, corpus[:6], self.folder / "index", **options)
        return index.append(corpus[6:]).query(corpus[0], k=None, highlight=1)

    def report(self):
        found = mechx.report(self.model, TEXT, target=" Mary", corrupt=TEXT.replace("Mary", "Tom"))
        return found["words"], found["heads"], found["mlps"]


NAMES = [name for name, call in vars(Calls).items() if callable(call) and not name.startswith("_")]
