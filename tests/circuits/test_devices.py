"""Every mechanistic method in half precision, and on a GPU where there is one, against fp32 on the CPU."""

import numpy as np
import pytest
import torch
from tiny import tiny_hf, tiny_model, tiny_task, tokenizer

import mechx

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SETTINGS = [
    ("cpu", torch.bfloat16),
    *(pytest.param("cuda", d, marks=GPU) for d in (torch.float32, torch.bfloat16)),
]


def results(model, task, circuit):
    yield model.run([pair.clean for pair in task], cache="a1.h0.k").last_logits.float().cpu()
    for method in (mechx.patch, mechx.attribution_patch, mechx.path_patch, mechx.logit_lens, mechx.eap):
        yield method(model, task).values
    yield mechx.necessity(model, task, circuit).values
    yield [mechx.evaluate(model, task, circuit, ablation=kind) for kind in ("corrupt", "mean", "zero")]
    for found in (mechx.acdc(model, task, threshold=0.005), mechx.discover(model, task, edges=60, steps=60)):
        yield [1 + mechx.evaluate(model, task, found)]


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "bloom"])
@pytest.mark.parametrize(("device", "dtype"), SETTINGS)
def test_other_devices_and_precisions_agree(family, device, dtype):
    task, plain = tiny_task(uneven=True), tiny_model(family)
    model = mechx.Model(tiny_hf(family).to(device, dtype), tokenizer())
    circuit = mechx.Circuit.from_scores(mechx.eap(plain, task), edges=40)
    for ours, expected in zip(results(model, task, circuit), results(plain, task, circuit), strict=True):
        assert np.asarray(ours) == pytest.approx(
            np.asarray(expected), abs=0.1 * float(abs(np.asarray(expected)).max()) + 0.02
        )
