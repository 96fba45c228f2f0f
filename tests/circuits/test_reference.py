"""GPT-2 against answers from other implementations; tests/reference/README.md says how each was made."""

import json
from pathlib import Path

import numpy as np
import pytest
from tiny import pretrained

import mechx

FOLDER = Path(__file__).parent.parent / "reference"


def reference(name):
    return json.loads((FOLDER / f"ioi32_{name}.json").read_text())


@pytest.fixture(scope="module")
def ioi():
    return pretrained("gpt2"), mechx.Task.from_file(FOLDER / "ioi32.jsonl")


def test_acdc(ioi):
    expected = reference("acdc")
    circuit = mechx.acdc(*ioi, threshold=expected["threshold"])
    assert circuit.edges == pytest.approx(expected["edges"], abs=1e-4)
    assert circuit.info["trials"] == expected["trials"]
    fine = mechx.Circuit.from_edges(ioi[0], reference("acdc_fine")["edges"])
    assert mechx.evaluate(*ioi, [circuit, fine]) == pytest.approx(
        [expected["kl"], reference("acdc_fine")["kl"]], abs=2e-3
    )


def test_eap_and_its_circuits(ioi):
    expected = reference("eap")
    for name, steps in (("eap", 1), ("eap_ig", 5)):
        scores = mechx.eap(*ioi, steps=steps)
        ours = dict(zip(scores.labels, scores.values, strict=True))
        assert len(ours) == 32_491
        assert {edge: ours[edge] for edge in expected[name]} == pytest.approx(expected[name], abs=1e-4)
    circuits = [mechx.Circuit.from_scores(scores, edges=n) for n in (100, 300, 1000, 0)]
    theirs = list(expected["circuits"].values())
    assert [set(circuit.edges) for circuit in circuits] == [set(circuit["edges"]) for circuit in theirs]
    for metric in ("kl", "logit_diff"):
        assert mechx.evaluate(*ioi, circuits, metric=metric) == pytest.approx(
            [c[metric] for c in theirs], abs=1e-3
        )


def test_head_patching(ioi):
    scores = mechx.patch(*ioi, "head", layers=[8, 9, 11])
    assert scores.values == pytest.approx(np.array(reference("heads")["gain"])[[8, 9, 11]], abs=1e-3)
